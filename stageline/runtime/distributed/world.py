"""The processes of a job. Outside mpiexec there is one, and MPI is never loaded."""

import functools
import hashlib
import importlib
import json
import threading
from collections.abc import Callable, Collection, Iterator, Mapping
from concurrent.futures import Future
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any

import numpy as np

from stageline.ir.errors import Error
from stageline.runtime.distributed.launcher import is_alone

_TEXT, _ARRAY, _THROUGH, FIRST_TAG = 2, 3, 4, 5  # tags; the first two are the watch's


class World:
    """All ranks make the same calls in the same order. Only arrays and JSON travel between them."""

    rank, size = 0, 1
    sharing = 1  # how many ranks share this one's cores

    def send(self, array: np.ndarray, rank: int, tag: int) -> Future[None]:
        """Done once the other rank has taken the array."""
        raise NotImplementedError

    def receive(self, into: np.ndarray, rank: int, tag: int) -> Future[None]:
        raise NotImplementedError

    def fail(self, reason: str) -> None:
        """Ends the whole job, if there are other ranks, which would otherwise wait for this one."""

    def working(self) -> AbstractContextManager[None]:
        """Inside, this rank tells the others that it is worth waiting for."""
        return nullcontext()

    @contextmanager
    def together_with(self, ranks: Collection[int]) -> Iterator[None]:
        """Ends when those ranks are through too. One that falls silent is noticed, though MPI carries nothing else."""
        others, nothing = [rank for rank in ranks if rank != self.rank], np.empty(0)
        heard = [self.receive(nothing, rank, _THROUGH) for rank in others]
        try:
            yield
            for each in [*(self.send(nothing, rank, _THROUGH) for rank in others), *heard]:
                each.result()
        except KeyboardInterrupt:
            self.fail("It was interrupted in the middle of a step.")
            raise

    def broadcast(self, array: np.ndarray, root: int) -> None:
        if self.rank != root:
            return self.receive(array, root, _ARRAY).result()
        for sent in [self.send(array, rank, _ARRAY) for rank in self._others()]:
            sent.result()
        return None

    def gather(self, data: Any) -> list[Any]:
        """Each rank's JSON data."""
        if self.size == 1:
            return [data]
        text = np.frombuffer(json.dumps(data).encode(), np.uint8)
        sent = [self.send(part, rank, _TEXT) for rank in self._others() for part in (np.array(text.size), text)]
        lengths = {rank: np.array(0) for rank in self._others()}
        for received in [self.receive(length, rank, _TEXT) for rank, length in lengths.items()]:
            received.result()
        texts = {rank: np.empty(length, np.uint8) for rank, length in lengths.items()}
        for each in [*(self.receive(into, rank, _TEXT) for rank, into in texts.items()), *sent]:
            each.result()
        return [json.loads(texts.get(rank, text).tobytes()) for rank in range(self.size)]

    def agree(self, what: str, parts: Callable[[], Mapping[str, object]]) -> None:
        """Refuses on every rank, unless all are at the same call, with `parts` that print alike."""
        if self.size > 1:
            own = {name: hashlib.sha256(repr(part).encode()).hexdigest()[:16] for name, part in parts().items()}
            first, *others = self.gather({"agree": what, **own})
            for rank, other in enumerate(others, start=1):
                if not all(isinstance(x, dict) and x.get("agree") == what for x in (first, other)):
                    raise Error(f"Ranks 0 and {rank} make different calls, at {what}. All must run the same script.")
                if differing := [name for name in first if first[name] != other.get(name)]:
                    raise Error(f"At {what}, ranks 0 and {rank} differ in their {' and '.join(differing)}.")

    def alone(self, action: Callable[[], Any]) -> Any:
        """Rank 0 acts, as to write a shared file. All get its JSON result, or its error."""
        if self.size == 1:
            return action()
        with self.working():
            try:
                outcome = {"result": action()} if self.rank == 0 else {}
            except Error as error:
                outcome = {"error": str(error)}
            outcome = self.gather(outcome)[0]
        if "result" not in outcome:
            raise Error(outcome.get("error", "The ranks make different calls. All must run the same script."))
        return outcome["result"]

    def in_turn(self, action: Callable[[], None]) -> None:
        """Rank 0 acts first, so that the others find what it has stored."""
        self.alone(action)
        if self.rank:
            with self.working():
                action()

    def _others(self) -> list[int]:
        return [rank for rank in range(self.size) if rank != self.rank]


ALONE = World()
_ON_ITS_OWN: ContextVar[bool] = ContextVar("on its own")
_separate = threading.Event()  # whether that is so by default


def make_sessions_separate() -> None:
    """From now on a session involves other ranks only if it is opened and used inside `together`."""
    _separate.set()


@contextmanager
def on_its_own(alone: bool = True) -> Iterator[None]:
    """Sessions that are opened and used inside involve no other rank."""
    token = _ON_ITS_OWN.set(alone)
    try:
        yield
    finally:
        _ON_ITS_OWN.reset(token)


def together() -> AbstractContextManager[None]:
    return on_its_own(False)


def world() -> World:
    return ALONE if _ON_ITS_OWN.get(_separate.is_set()) else launched_world()


@functools.cache
def launched_world() -> World:
    if is_alone():
        return ALONE
    return importlib.import_module("stageline.runtime.distributed.mpi").MpiWorld()
