"""Refusing an imported model that differs from its module, on the example, by more than rounding can explain."""

import contextlib
import warnings
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import onnx
import torch

from stageline.compat.pytorch.blaming import culprit
from stageline.compat.pytorch.calls import Call
from stageline.compat.pytorch.differences import distance, length, tolerated
from stageline.compat.pytorch.eager import Reference, as_array
from stageline.compat.pytorch.probing import Results, probe
from stageline.ir.errors import Error

_TRIALS = 8  # jittered runs, at most
_MARGIN = 4  # a difference is rounding unless it is so many times what a jittered run shows

Key = tuple[str, str]  # "tensors" or "gradients", and a name among those


def check_model(
    model: onnx.ModelProto,
    call: Call,
    example: Sequence[torch.Tensor],
    *,
    skipping: str,
    losses: Sequence[str] | None = None,
    trained: Iterable[torch.Tensor] | None = None,
    prefix: str = "",
) -> None:
    """Compares all outputs, and the gradients of `losses` for the `trained` weights. By default those are all too.

    `skipping` tells the user how to do without the check. Names lose their `prefix` in messages.
    """
    kind, chosen = type(call.module).__name__, None if trained is None else set(map(id, trained))
    weights = {name: x for name, x in call.module.named_parameters() if x.requires_grad}
    reference = Reference(call, example, {name: x for name, x in weights.items() if chosen is None or id(x) in chosen})
    feeds = dict(zip(call.tensors, map(as_array, example), strict=True))
    if any(x.device.type != "cpu" for x in (*example, *weights.values())):
        _warn_unchecked(kind, "it is not on the CPU.")
        return
    try:
        expected, found = _both(model, feeds, reference, losses)
    except Exception as error:  # the module's own code may raise anything
        _warn_unchecked(kind, str(error))
        return
    if not (differences := _beyond_rounding(reference, expected, found)):
        if reference.backward_failure and not expected.losses:
            _warn_unchecked(kind, f"its outputs agree, but PyTorch gave no gradients. {reference.backward_failure}")
        return
    if reference.drew:
        _warn_unchecked(kind, "it draws random numbers that cannot be held fixed.")
        return

    (part, name), difference = next(iter(differences.items()))
    what = f"the output {name!r}" if part == "tensors" else f"the gradient of {name.removeprefix(prefix)!r}"
    size = length(getattr(expected, part)[name])
    how = f"is off by {difference / size:.2g} of its size" if size else "should be zero"
    if not np.isfinite(difference):
        ours, theirs = (getattr(each, part)[name].shape for each in (found, expected))
        how = "is not finite" if ours == theirs else f"has shape {list(ours)} instead of {list(theirs)}"
    where = culprit(model, feeds, reference, expected, name if part == "tensors" else None, prefix)
    raise Error(
        f"{kind} would not compute what it does in PyTorch: on the example, {what} {how}. "
        + (f"The difference starts at {where}. Write that another way, or " if where else "You can ")
        + f"{skipping} to accept the difference."
    )


def _warn_unchecked(kind: str, reason: str) -> None:
    warnings.warn(f"{kind} was imported, but could not be compared with PyTorch: {reason}", stacklevel=4)


def _both(
    model: onnx.ModelProto, feeds: Mapping[str, np.ndarray], reference: Reference, losses: Sequence[str] | None
) -> tuple[Results, Results]:
    """The module's results and the model's.

    A module that is only to be served needs no gradients, and an output beside the loss needs none either.
    So if either side has none, the scalar outputs alone are tried, and then no output.
    """
    stored = {x.name for x in model.graph.initializer}

    def run(losses: Sequence[str] | None) -> tuple[Results, Results]:
        expected = reference.run(losses)
        shapes = {name: expected.tensors[name].shape for name in expected.losses}
        found = probe(model, feeds, list(expected.tensors), shapes, [x for x in expected.gradients if x in stored])
        found.gradients |= {name: np.zeros_like(x) for name, x in expected.gradients.items() if name not in stored}
        return expected, found

    with contextlib.suppress(Error, RuntimeError):
        return run(losses)
    if losses is None and (scalars := [x.name for x in model.graph.output if not x.type.tensor_type.shape.dim]):
        with contextlib.suppress(Error, RuntimeError):
            return run(scalars)
    return run([])


def _beyond_rounding(reference: Reference, expected: Results, found: Results) -> dict[Key, float]:
    """The differences that remain, outputs first.

    No fixed tolerance suits all modules: batch norm over two rows has gradients that are all rounding, and a ReLU
    near 0 may fall either way. So a difference counts only if PyTorch's own result stays put when it is jittered.
    """
    allowed = tolerated(expected)
    differences = {key: x for key, x in _distances(found, expected, allowed).items() if x > allowed[key]}
    for seed in range(_TRIALS):
        if not differences:
            break
        with contextlib.suppress(RuntimeError, ValueError):  # a jittered probability may be above 1, for example
            noise = _distances(reference.run(expected.losses, jitter=seed), expected, differences)
            differences = {key: x for key, x in differences.items() if x > _MARGIN * noise[key]}
    return differences


def _distances(found: Results, expected: Results, keys: Iterable[Key]) -> dict[Key, float]:
    return {(part, name): distance(getattr(found, part)[name], getattr(expected, part)[name]) for part, name in keys}
