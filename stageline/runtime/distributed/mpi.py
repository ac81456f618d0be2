"""A job under mpiexec. One thread makes all MPI calls, so that transfers go on while devices compute.

It polls, because a blocking call would burn a core, and could never be given up.
"""

import atexit
import math
import os
import queue
import socket
import subprocess
import sys
import threading
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from stageline.ir.errors import Error, missing_extra
from stageline.ir.machine import allowances, cores
from stageline.runtime.distributed.launcher import check_launch
from stageline.runtime.distributed.world import World

try:
    from mpi4py import MPI
except (ImportError, RuntimeError) as error:
    raise missing_extra("Running under mpiexec", f"mpi4py and an MPI ({error})", "mpi") from None

_WORKING, _LEAVING = 0, 1  # tags of empty messages
_LIMIT = "STAGELINE_TIMEOUT"
_PIECE = 2**30  # MPI counts in 32 bits
# Pauses between polls, in seconds. While a rank only sends, its devices compute, and each poll interrupts them.
_SHORTEST, _RECEIVING, _SENDING, _IDLE = 2e-5, 5e-4, 3e-3, 0.05
_ENDS = "error: the job ends, because"
_NOTHING = bytearray()


@dataclass(eq=False)
class _Transfer:
    requests: list[Any]
    rank: int
    done: Future[None]
    since: float
    longest_pause: float


class MpiWorld(World):
    def __init__(self) -> None:
        self._limit = _time_limit()
        check_launch(MPI.COMM_WORLD.Get_rank(), MPI.COMM_WORLD.Get_size(), MPI.get_vendor()[0])
        self._comm = MPI.COMM_WORLD.Dup()
        self.rank, self.size = self._comm.Get_rank(), self._comm.Get_size()
        self._last_tag: Any = MPI.COMM_WORLD.Get_attr(MPI.TAG_UB)
        # Not a SimpleQueue, which can wait for ever once a very short timeout has passed.
        self._asked: queue.Queue[tuple[Any, np.ndarray, int, int, Future[None]] | None] = queue.Queue()
        self._heard = dict.fromkeys(self._others(), time.monotonic())  # when each was last at work
        self._gone: dict[int, float] = {}
        self._callers: list[None] = []
        self._witness = _witness(f"{_ENDS} rank {self.rank} was killed, or crashed.")
        self._thread = threading.Thread(target=self._serve, name="stageline-mpi", daemon=True)
        self._thread.start()
        self._process, self._show_error, sys.excepthook = os.getpid(), sys.excepthook, self._uncaught
        atexit.register(self._leave)
        own = {f"{socket.gethostname()} {name}": count for name, count in allowances().items()}
        users = Counter(name for each in self.gather(own) for name in each)
        self.sharing = max(math.ceil(cores() * users[name] / count) for name, count in own.items())

    def send(self, array: np.ndarray, rank: int, tag: int) -> Future[None]:
        return self._ask(self._comm.Issend, array, rank, tag)

    def receive(self, into: np.ndarray, rank: int, tag: int) -> Future[None]:
        return self._ask(self._comm.Irecv, into, rank, tag)

    def _ask(self, start: Any, array: np.ndarray, rank: int, tag: int) -> Future[None]:
        if tag > self._last_tag:
            raise Error("The plan has more messages in a step than this MPI has tags for. Use fewer micro-batches.")
        assert array.flags.c_contiguous
        self._asked.put((start, array.reshape(-1).view(np.uint8), rank, tag, done := Future[None]()))
        return done

    @contextmanager
    def working(self) -> Iterator[None]:
        self._callers.append(None)
        try:
            yield
        finally:
            self._callers.pop()

    def fail(self, reason: str) -> None:
        if self.size > 1:
            self._abort(f"rank {self.rank} failed. {reason}")

    def _uncaught(self, kind: type[BaseException], error: BaseException, traceback: Any) -> None:
        self._show_error(kind, error, traceback)
        if os.getpid() == self._process:
            self.fail(f"{kind.__name__}: {error}")

    def _abort(self, reason: str) -> None:
        with suppress(OSError, ValueError):
            sys.stdout.flush()
            self._dismiss_witness()
            print(f"{_ENDS} {reason}", file=sys.stderr, flush=True)
        time.sleep(0.2)  # for the launcher to pass that on
        MPI.COMM_WORLD.Abort(1)

    def _leave(self) -> None:
        if os.getpid() == self._process:
            self._asked.put(None)
            self._thread.join()
            self._dismiss_witness()

    def _dismiss_witness(self) -> None:
        if self._witness:
            self._witness.kill()
            self._witness.wait()

    def _serve(self) -> None:
        try:
            self._poll()
        except Exception as error:
            self._abort(f"MPI failed on rank {self.rank}: {error}")

    def _poll(self) -> None:
        transfers: list[_Transfer] = []
        signals: list[Any] = []
        pause, signalled, left = _IDLE, 0.0, math.inf
        while left == math.inf or len(self._gone) < self.size - 1 or signals:
            with suppress(queue.Empty):
                asked = self._asked.get(timeout=pause if transfers else _IDLE)
                pause = _SHORTEST / 2
                if asked is None:
                    left = time.monotonic()
                    signals += [self._comm.Isend(_NOTHING, rank, _LEAVING) for rank in self._others()]
                else:
                    start, content, rank, tag, done = asked
                    pieces = (content[at : at + _PIECE] for at in range(0, max(content.size, 1), _PIECE))
                    longest = _SENDING if start == self._comm.Issend else _RECEIVING
                    transfers.append(
                        _Transfer([start(x, rank, tag) for x in pieces], rank, done, time.monotonic(), longest)
                    )
            pause, now = min([2 * pause, _IDLE, *(x.longest_pause for x in transfers)]), time.monotonic()
            for transfer in [each for each in transfers if MPI.Request.Testall(each.requests)]:
                transfers.remove(transfer)
                transfer.done.set_result(None)
            if now - signalled > min(self._limit / 5, 1) or left < math.inf:
                if (self._callers or transfers) and left == math.inf:
                    staying = (rank for rank in self._others() if rank not in self._gone)
                    signals += [self._comm.Isend(_NOTHING, rank, _WORKING) for rank in staying]
                signals, signalled = [signal for signal in signals if not signal.Test()], now
                self._watch(transfers, now)

    def _watch(self, transfers: list[_Transfer], now: float) -> None:
        """A rank that waits is at work too, so the one that gets the blame is the one that all are waiting for."""
        status = MPI.Status()
        for tag, times in ((_WORKING, self._heard), (_LEAVING, self._gone)):
            while self._comm.Iprobe(MPI.ANY_SOURCE, tag, status):
                self._comm.Recv(_NOTHING, status.source, tag)
                times[status.source] = now
        for transfer in transfers:
            if now - max(self._gone.get(transfer.rank, now), transfer.since) > min(self._limit, 2):
                self._abort(f"rank {transfer.rank} has ended, and rank {self.rank} still needs it.")
            if now - max(self._heard[transfer.rank], transfer.since) > self._limit:
                self._abort(f"rank {transfer.rank} has not answered for {self._limit:g} seconds. {_LIMIT} sets that.")


def _witness(message: str) -> subprocess.Popen[bytes] | None:
    """A process that speaks if this one dies alone. A launcher that ends the other ranks ends their witnesses too."""
    try:
        return subprocess.Popen(["sh", "-c", 'read _; echo "$0" >&2', message], stdin=subprocess.PIPE)
    except OSError:
        return None


def _time_limit() -> float:
    with suppress(ValueError):
        if (seconds := float(os.environ.get(_LIMIT) or 300)) > 0:
            return seconds
    raise Error(f"{_LIMIT} must be a number of seconds above 0, not {os.environ[_LIMIT]!r}.")
