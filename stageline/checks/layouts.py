"""Checking a layout against the plainest one: a single device, with every operator on ONNX Runtime."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

from stageline.compiler.plan import grad
from stageline.compiler.samples import sample_batches, sample_shapes
from stageline.compiler.training.optimizers import SGD
from stageline.frontend.source import Model, Source, as_source
from stageline.ir import protos
from stageline.ir.dtypes import HALF_FLOATS, is_float
from stageline.ir.errors import Error, unknown, whole_number
from stageline.runtime.arrangement import fixed
from stageline.runtime.feeds import check_shapes
from stageline.runtime.reports.report import Report
from stageline.train.predicting import paired
from stageline.train.session import Session

Arrays = dict[str, np.ndarray]
_PLAIN = {"devices": 1, "mesh": {}, "backend": "onnxruntime"}
_SHARED = ("trainable", "freeze", "seed", "reduction", "precision", "padding")  # arguments that change the result
_NORM = "the gradients' norm"
_NOISE = 1e-3  # of the largest change of any weight: a change below it is rounding, as in a gradient that should be 0


@dataclass(frozen=True)
class Difference:
    """`error` is the largest difference, as a share of the tensor's largest element on one device."""

    tensor: str
    step: int
    error: float

    def __str__(self) -> str:
        return (
            f"In step {self.step + 1}, the first tensor that differs is {self.tensor}, by {self.error:.3g} of its size."
        )


def usual_tolerance(precision: object) -> float:
    """Another order of a sum can round a narrow number the other way, and such steps add up: this allows eight."""
    return 2.0**-4 if precision == "bfloat16" else 2.0**-7 if precision == "float16" else 1e-3


def verify(
    model: Model,
    data: Mapping[str, Any] | None = None,
    *,
    shapes: Mapping[str, Sequence[int]] | None = None,
    loss: str | None = None,
    steps: int = 3,
    accumulation: int = 1,
    tolerance: float | None = None,
    **layout: Any,
) -> Difference | None:
    """Runs a session with the arguments `layout` beside a plain one. Returns the first tensor that differs, if any.

    `data` has examples along the first axis, which `shapes` cuts into micro-batches. Without it they are made up.
    """
    tolerance = usual_tolerance(layout.get("precision")) if tolerance is None else tolerance
    if isinstance(tolerance, bool) or not isinstance(tolerance, int | float) or not 0 <= tolerance < 1:
        raise Error(f"tolerance must be at least 0 and below 1, not {tolerance!r}.")
    source, count = as_source(model), whole_number("accumulation", accumulation)
    count *= fixed("replicas", layout.get("replicas", 1))
    layout["accumulation"] = accumulation
    batches = _batches(source, data, shapes, whole_number("steps", steps), count)

    def session(options: Mapping[str, Any], **more: Any) -> Session:
        scale = 256 if layout.get("precision") == "float16" else 1  # a dynamic one would skip the first steps
        optimizer = SGD(0.01, max_grad_norm=1.0, loss_scale=scale) if loss else None
        return Session(
            source.copy(), **{"loss": loss, "optimizer": optimizer, "accumulation": count, **options, **more}
        )

    plain = _PLAIN | {name: layout[name] for name in (*_SHARED, "optimizer", "outputs") if name in layout}
    with session(layout) as chosen, session(plain) as reference:
        for step, feeds in enumerate(batches):
            before = reference.weights()
            for each in (chosen, reference):  # the same, also where sessions keep more digits than the file
                each.set_weights(before)
            found = _first(chosen.run(feeds), expected := reference.run(feeds), step, tolerance)
            _check_numbers(expected | ({_NORM: np.array(reference.gradient_norm)} if loss else {}))
            found = found or _first_weight(chosen.weights(), reference.weights(), before, step, tolerance)
            if found := found or (_norm(chosen, reference, step, tolerance) if loss else None):
                break
        else:
            return None

    # Fetching every tensor changes what is fused and held, which is why it is only a second look.
    unlimited = "cuda" if layout.get("target") == "cuda" else "cpu"
    with suppress(Error, MemoryError):
        names = _tensors(source, loss, reference, feeds, lambda outputs: session(plain, outputs=outputs))
        with (
            session(layout | _choices(chosen.report(), layout), outputs=names, memory=None, target=unlimited) as chosen,
            session(plain, outputs=names) as reference,
        ):
            for each in (chosen, reference):
                each.set_weights(before)
                each.step = step  # which the random masks depend on
            found = _first(chosen.run(feeds), reference.run(feeds), step, tolerance) or found
    return found


def _check_numbers(results: Arrays) -> None:
    """NaN agrees with NaN, whatever a layout does."""
    for name, x in results.items():
        if isinstance(x, np.ndarray) and is_float(x.dtype) and x.size and np.isnan(x).all():
            raise Error(f"Even on one device, {name} is NaN on these feeds. Give data that suits the model.")


def _choices(report: Report, layout: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments that ask for what a limit on memory led the planner to."""
    recompute = layout.get("recompute") or any(stage.recomputes for stage in report.stages)
    return {
        "devices": len(report.devices),
        "schedule": report.schedule,
        "recompute": recompute,
        "offload": report.offloaded,
    }


def _norm(chosen: Session, reference: Session, step: int, tolerance: float) -> Difference | None:
    """Clipping hides from the updates a factor that all gradients share."""
    error = _error(chosen.gradient_norm, reference.gradient_norm)
    return None if error <= tolerance else Difference(_NORM, step, error)


def _tensors(
    source: Source, loss: str | None, reference: Session, feeds: Arrays, opened: Callable[[list[str]], Session]
) -> list[str]:
    """In the order in which they are made: every tensor of the forward pass, and then their gradients."""
    nodes = protos.nodes_needed(source.nodes, [*source.outputs, *filter(None, [loss])])
    names = [node.output[0] for _, node in nodes if node.output[0]]
    with opened(names) as session:
        arrays = session.run(feeds)
    floats = [name for name in names if isinstance(arrays[name], np.ndarray) and is_float(arrays[name].dtype)]
    learnt = set(reference.report().trainable)
    for _, node in nodes:
        learnt.update(() if learnt.isdisjoint(protos.names_read(node)) else node.output)
    return names + [grad(name) for name in reversed(floats) if name in learnt]


def _first(actual: Arrays, expected: Arrays, step: int, tolerance: float) -> Difference | None:
    errors = ((name, _error(actual[name], array)) for name, array in expected.items())
    return next((Difference(repr(name), step, error) for name, error in errors if not error <= tolerance), None)


def _first_weight(actual: Arrays, expected: Arrays, before: Arrays, step: int, tolerance: float) -> Difference | None:
    """Compares changes, less the rounding of the weights that they were added to."""
    changes = {name: expected[name].astype(float) - before[name] for name in before}
    noise = _NOISE * max((_size(change) for change in changes.values()), default=0)
    for name, change in changes.items():
        rounding = 2 * float(np.spacing(np.abs(before[name]).max(initial=0)))
        difference = _size(actual[name].astype(float) - expected[name])
        if not (error := max(difference - rounding, 0) / (max(_size(change), noise) or 1)) <= tolerance:
            return Difference(f"the update of {name!r}", step, error)
    return None


def _error(actual: Any, expected: Any) -> float:
    if isinstance(expected, dict):
        return _error([*actual.values()], [*expected.values()]) if list(actual) == list(expected) else np.inf
    if isinstance(expected, list) and any(isinstance(item, np.ndarray) for item in expected):  # of any shapes
        return _worst(actual, expected) if len(actual) == len(expected) else np.inf
    actual, expected = np.asarray(actual), np.asarray(expected)
    if actual.shape != expected.shape:
        return np.inf
    if expected.dtype.hasobject and expected.size and not isinstance(expected.flat[0], str | bytes | None):
        return _worst(actual.flat, expected.flat)
    if not is_float(expected.dtype):
        return float(np.mean(actual != expected)) if expected.size else 0.0
    # A half float's last digit may round either way.
    last_digit = float(ml_dtypes.finfo(expected.dtype).eps) if expected.dtype in HALF_FLOATS else 0
    actual, expected = actual.astype(float), expected.astype(float)
    differing = ~np.isclose(actual, expected, rtol=last_digit, atol=0, equal_nan=True)
    return _size(actual[differing] - expected[differing]) / (_size(expected[np.isfinite(expected)]) or 1)


def _worst(actual: Iterable[Any], expected: Iterable[Any]) -> float:
    """Python's `max` would pass over a NaN."""
    return _size(np.array(list(map(_error, actual, expected))))


def _size(array: np.ndarray) -> float:
    return float(np.abs(array).max(initial=0))


def _batches(
    source: Source, data: Mapping[str, Any] | None, shapes: Mapping[str, Sequence[int]] | None, steps: int, count: int
) -> list[Arrays]:
    if not isinstance(data, Mapping | None):
        raise Error(f"data must be a dict of input name to array, not {type(data).__name__}.")
    given = paired(data or {}, source.feeds)
    complete = given.keys() >= source.feeds.keys()  # otherwise a stray name may be a misspelt one
    arrays = {name: np.asarray(array) for name, array in given.items() if name in source.feeds or not complete}
    for name, array in arrays.items():
        if name not in source.feeds:
            raise unknown("input", name, source.feeds)
        if array.shape[:1] == (0,):
            raise Error(f"The data for {name!r} has no examples.")
    unranked = {name: (1, *x.shape[1:])[: x.ndim] for name, x in arrays.items() if source.feeds[name].opaque}
    usual = sample_shapes(source, unranked | dict(shapes or {}) if unranked else shapes)
    taken = {name: (*usual[name][:1], *x.shape[1:])[: x.ndim] for name, x in arrays.items()}
    sample = sample_shapes(source, taken | dict(shapes or {}))
    check_shapes(sample, source.feeds)
    for name in (name for name, x in arrays.items() if x.ndim and sample[name][:1] in ((), (0,))):
        raise Error(f"The input {name!r} has the shape {list(sample[name])}, so it can take no examples.")
    feeds = sample_batches(source, sample, steps * count)
    for name, array in arrays.items():
        if not array.ndim:  # one number for all examples
            feeds[name] = np.full(steps * count, array)
            continue
        rows = np.arange(steps * count * sample[name][0]) % len(array)
        feeds[name] = array[rows].reshape(steps * count, sample[name][0], *array.shape[1:])
    return [{name: x[step * count : (step + 1) * count] for name, x in feeds.items()} for step in range(steps)]
