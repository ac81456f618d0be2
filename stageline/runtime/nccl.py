"""Taking PyTorch's tensors between ranks: by NCCL from GPU to GPU, or by gloo on the CPU.

These know no tags, and pair sends with receives in the order of the calls. So each pair of workers has a group of its
own, and the receiver chooses the order: over MPI, under the message's tag, it asks for the message as its n-th.
A rank that fails is therefore noticed as it is without them.
"""

import contextlib
import itertools
import socket
import threading
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from datetime import timedelta
from typing import Any

import numpy as np
import torch
from torch import distributed

from stageline.backends.base import Array
from stageline.backends.torch.backend import TorchBackend
from stageline.runtime.transport import Address, Link, Ranks, Wire

_PATIENCE = timedelta(minutes=30)  # the job's own time limit comes first
_SENDER, _RECEIVER = 0, 1


def open_wire(ranks: Ranks, carrier: str, backends: Mapping[Address, TorchBackend]) -> Wire:
    """NCCL cannot join two ranks that share a GPU. In such a job, tensors go through the host."""
    world, devices = ranks.world, {address: backend.device for address, backend in backends.items()}
    gpus = {str(torch.cuda.get_device_properties(x).uuid) for x in devices.values() if x.type == "cuda"}
    with world.working():
        machines, claimed = zip(*world.gather([socket.gethostname(), sorted(gpus)]), strict=True)
        if sum(map(len, claimed)) > len(set(itertools.chain(*claimed))):
            return Wire(ranks)
        host = machines[0] if len(set(machines)) > 1 else "127.0.0.1"
        store = None if world.rank else distributed.TCPStore(host, 0, None, True, _PATIENCE, wait_for_workers=False)
        port = world.gather(store and store.port)[0]
    return _Groups(ranks, carrier, devices, store or distributed.TCPStore(host, port, timeout=_PATIENCE), host)


class _Lane:
    """One end of the way from one worker to another."""

    def __init__(self, device: torch.device, end: int) -> None:
        self.thread = ThreadPoolExecutor(1, "stageline-lane")
        self.stream = torch.cuda.Stream(device) if device.type == "cuda" and end == _SENDER else None
        self.group: Any = None
        self.count = 0
        self.asked: dict[int, tuple[Array, Future[None]]] = {}


class _Groups(Wire):
    def __init__(self, ranks: Ranks, carrier: str, devices: Mapping[Address, Any], store: Any, host: str) -> None:
        super().__init__(ranks)
        self._carrier, self._devices, self._store, self._host = carrier, devices, store, host
        self._lanes: dict[tuple[Address, Address], _Lane] = {}
        self._lock = threading.Lock()

    def _carries(self, link: Link) -> bool:
        """The host's worker has no GPU."""
        return max(link.source.device, link.target.device) < len(self.ranks.shards)

    def _lane(self, link: Link, end: int) -> _Lane:
        with self._lock:
            if (key := (link.source, link.target)) not in self._lanes:
                self._lanes[key] = _Lane(self._devices[key[end]], end)
            return self._lanes[key]

    def _group(self, lane: _Lane, link: Link, end: int) -> Any:
        if lane.group is None:
            store = distributed.PrefixStore(f"{tuple(link.source)}{tuple(link.target)}", self._store.clone())
            if self._carrier == "nccl":
                lane.group = distributed.ProcessGroupNCCL(store, end, 2, distributed.ProcessGroupNCCL.Options())
            else:
                gloo: Any = distributed.ProcessGroupGloo
                options = gloo._Options()
                local = self._host == "127.0.0.1"
                options._devices = [gloo.create_device(self._host) if local else gloo.create_default_device()]
                lane.group = gloo(store, end, 2, options)
        return lane.group

    def send(self, array: Array, link: Link, tag: int) -> Future[None]:
        if not self._carries(link):
            return super().send(array, link, tag)
        lane, number, done = self._lane(link, _SENDER), np.array(0), Future[None]()

        def answer() -> None:
            lane.asked[int(number)] = array, done
            try:
                while lane.count in lane.asked:
                    self._send(lane, link, *lane.asked.pop(lane.count))
            except Exception as error:
                self.ranks.world.fail(f"{self._carrier} could not send: {error}")

        request = self.ranks.world.receive(number, self.ranks.of(link.target), tag)
        request.add_done_callback(lambda _: lane.thread.submit(answer))
        return done

    def _send(self, lane: _Lane, link: Link, array: Array, done: Future[None]) -> None:
        with torch.cuda.stream(lane.stream) if lane.stream else contextlib.nullcontext():
            if array.size:
                self._group(lane, link, _SENDER).send([_bytes(array.taken(lane.stream))], _RECEIVER, 0).wait()
        if lane.stream:
            lane.stream.synchronize()
        lane.count += 1
        done.set_result(None)

    def receive(self, into: Array, link: Link, tag: int) -> None:
        """On a GPU it is the worker's stream that waits for the tensor, and not its thread."""
        if not self._carries(link):
            return super().receive(into, link, tag)
        lane = self._lane(link, _RECEIVER)
        self.ranks.world.send(np.array(lane.count), self.ranks.of(link.source), tag).result()
        lane.count += 1
        if into.size:
            dense = into if into.tensor.is_contiguous() else np.empty_like(into)
            self._group(lane, link, _RECEIVER).recv([_bytes(dense.tensor)], _SENDER, 0).wait()
            if dense is not into:
                into[...] = dense
        return None

    def close(self) -> None:
        for lane in self._lanes.values():
            lane.thread.shutdown()
            if lane.group is not None:
                lane.group.shutdown()
        self._lanes.clear()


def _bytes(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.contiguous().reshape(-1).view(torch.uint8)
