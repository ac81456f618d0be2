"""From the arguments of a session, or of a plan without one, to what the compiler is asked."""

import zlib
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Any

import numpy as np

from stageline.backends.base import Backend
from stageline.compiler.hyperparameters import Optimizer
from stageline.compiler.plan import AUTO, OFFLOADS, PADDINGS, Request
from stageline.compiler.schedules import SCHEDULES
from stageline.compiler.targets import Target
from stageline.compiler.training.precision import PRECISIONS
from stageline.frontend.obstacles import check_not_quantised
from stageline.frontend.source import Source
from stageline.ir.errors import Error, as_names, listed, unknown, whole_number
from stageline.ir.limits import MOST_DEVICES
from stageline.runtime.outputs import Mode, tensor_of

Names = str | Iterable[str]
Size = float | str
_REDUCTIONS = ("weighted", "mean", "sum")


def check_training(source: Source, loss: str | None, optimizer: Any) -> None:
    if not isinstance(optimizer, Optimizer | None):
        raise Error(f"optimizer must be one from sl.optim, such as sl.optim.AdamW(), not {optimizer!r}.")
    if not isinstance(loss, str) and (optimizer or loss is not None):
        raise Error(f"Training needs loss=, the name of a scalar tensor. The outputs are {listed(source.outputs)}.")
    if loss is not None and loss not in source.names:
        raise unknown("tensor", loss, source.names)


def purpose(
    source: Source,
    modes: Mapping[str, Mode],
    backend: type[Backend],
    loss: str | None,
    reduction: str | None,
    trainable: Names | None,
    freeze: Names,
    precision: str = "float32",
    padding: str | None = None,
) -> Request:
    """What is to be computed. With a `loss`, that is training."""
    if reduction not in (None, *_REDUCTIONS):
        raise unknown("reduction", reduction, _REDUCTIONS)
    if precision not in list(PRECISIONS):
        raise unknown("precision", precision, PRECISIONS)
    if padding not in (None, *PADDINGS):
        raise unknown("padding", padding, PADDINGS)
    tensors = {name: tensor_of(name, source) for name in modes}
    frozen = set(source.chosen(freeze or (), "freeze"))
    trained = [name for name in source.chosen(trainable, "trainable") if name not in frozen]
    adapted = source.attached and source.attached.adapters
    doubts = source.findings.doubts(settled=frozen) if trainable is None and not adapted else []
    if loss and not (trainable or frozen or adapted):
        check_not_quantised(source, loss)
    return Request(
        source,
        shapes={},
        outputs=[name for name, tensor in tensors.items() if name == tensor],
        gradients=[tensor for name, tensor in tensors.items() if name != tensor],
        lowering=backend.lowering,
        loss=loss,
        trainable=trained,
        warnings=[*source.warnings, *doubts] if loss else [],
        reduction=reduction,
        precision=PRECISIONS[precision],
        padding=padding,
    )


def layout_fields(
    source: Source,
    target: Target,
    devices: int | str | None,
    schedule: str | None,
    recompute: bool | Names | None,
    offload: Names | None,
) -> dict[str, Any]:
    """The request's fields that say how the model is laid out: devices, schedule, recomputation and offloading."""
    chosen = isinstance(devices, str) and devices == AUTO
    if schedule is None:
        schedule = AUTO if chosen or target.is_limited else "1f1b"
    if schedule not in [*SCHEDULES, AUTO]:
        raise unknown("schedule", schedule, [*SCHEDULES, AUTO])
    if not chosen and devices is not None:
        if isinstance(devices, str):
            raise Error(f"devices must be a whole number or 'auto', not {devices!r}.")
        devices = whole_number("devices", devices, most=MOST_DEVICES)
        for name, given, kind in (("memory", target.memory, "sizes"), ("mesh", target.meshes, "meshes")):
            if 1 < len(given) != devices:
                raise Error(f"{name} lists {len(given)} {kind} for {devices} devices. Give one, or one for each.")
    checkpoints: set[str] = set()
    if not isinstance(recompute, int | np.bool_ | None):
        for pattern in as_names("recompute, unless it is True or False,", recompute):
            found = {pattern} & source.names or {name for name in source.names if fnmatchcase(name, pattern)}
            if not found:
                raise unknown("tensor to keep as a checkpoint", pattern, source.names)
            checkpoints |= found
    # A CPU's devices share the host's memory, so there it would only look like a saving.
    kept = None if offload is None and not target.host.threads else frozenset(as_names("offload", offload or ()))
    for name in (kept or set()) - set(OFFLOADS):
        raise unknown("thing to offload", name, OFFLOADS)
    return {
        "devices": devices,
        "schedule": schedule,
        "recompute": None if recompute is None else bool(recompute),
        "checkpoints": checkpoints,
        "offload": kept,
    }


def fingerprints(request: Request) -> dict[str, object]:
    """What the ranks of a job must have in common, by the name that a user knows it by."""
    source, target = request.source, request.target
    arrays = {**source.constants, **source.initial}.values()
    return {
        "model": zlib.crc32(source.skeleton.graph.SerializeToString(deterministic=True)),
        "weights": [zlib.crc32(x.ravel().view(np.uint8).data) for x in arrays if not x.dtype.hasobject],
        **{name: getattr(request, name) for name in ("loss", "trainable", "reduction", "devices", "schedule")},
        "precision": request.precision.name,
        "recompute": (request.recompute, sorted(request.checkpoints)),
        "offload": sorted(request.offload or ()),
        "shard_optimizer": request.shard_optimizer,
        **{name: getattr(target, name) for name in ("replicas", "memory")},
        "mesh": (target.meshes, target.most, sorted(request.choices)),
        "sharding": request.constraints,
    }
