"""Sharing out the devices between replicas, shards and stages."""

import math
from collections.abc import Callable
from dataclasses import replace

from stageline.compiler.plan import REPLICAS, SHARDS, Layout, Request
from stageline.ir.meshes import MODEL

_SHARD_COUNTS = (1, 2, 4, 8)  # beyond which a device's links no longer reach all of its mesh


def arranged(request: Request, replicas: int, shards: int | None) -> Request:
    """Replicas that the planner chooses share out the micro-batches."""
    target, batches = request.target, request.micro_batches
    if REPLICAS in request.choices:
        target, batches = replace(target, replicas=replicas), -(-batches // replicas)
    if SHARDS in request.choices and shards:
        target = replace(target, meshes=[{**mesh, MODEL: shards} for mesh in target.meshes])
    return replace(request, target=target, micro_batches=batches, choices=frozenset())


def arranged_as(request: Request, layout: Layout) -> Request:
    return arranged(request, layout.replicas, layout.meshes[0].get(MODEL) if layout.meshes else None)


def arrangements(request: Request, seconds: Callable[[Request], float]) -> list[Request]:
    """The fastest first, by estimate, and last the leanest. `seconds` is infinite for one that does not fit."""
    if request.earlier:
        return [arranged_as(request, request.earlier)]
    if not request.choices:
        return [request]
    target, batches = request.target, request.micro_batches
    stages = request.devices if isinstance(request.devices, int) else target.listed
    room = (target.most or target.usual) // (stages * target.copies)
    times: list[tuple[float, Request]] = []
    for shards in (n for n in _SHARD_COUNTS if n == 1 or (SHARDS in request.choices and n <= room)):
        most, best = max(min(room // shards, batches), 1) if REPLICAS in request.choices else 1, math.inf
        for replicas in (n for n in range(most, 0, -1) if batches % n == 0):
            leanest = arranged(request, replicas, shards)
            times.append((time := seconds(leanest), leanest))
            if time > best:  # fewer replicas would only lengthen the pipeline further
                break
            best = time
    fitting = [x for time, x in sorted(times, key=lambda pair: pair[0]) if time < math.inf]
    return [*fitting[:2], leanest]
