"""Checking and converting what a caller feeds, before anything runs."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from stageline.compiler.plan import Bounds
from stageline.frontend.inputs import LooseName
from stageline.ir.dtypes import OBJECT, as_numpy, convert, is_float
from stageline.ir.errors import Error, listed, unknown
from stageline.ir.graph import Shape, Value
from stageline.ir.operators import agree

_MOST_KINDS = 1024


class Resident:
    """A micro-batch's output that has stayed in its device's memory, to be fed to a later run."""

    array: Any

    @property
    def shape(self) -> Shape:
        return self.array.shape


def checked_array(kind: str, content: Any, name: str, dtype: np.dtype) -> np.ndarray:
    """`content` as `dtype`, if no meaning is lost on the way."""
    try:
        array = as_numpy(content)
    except ValueError as error:
        raise Error(f"The {kind} {name!r} cannot be read as an array: {error}") from None
    # Floats where integers belong are a mistake even when they happen to be whole.
    mistaken = is_float(array.dtype) and dtype.kind in "biu" and array.size
    converted = None if mistaken else convert(array, dtype)
    if converted is None:
        raise Error(f"The {kind} {name!r} must be {dtype}, which cannot hold the {array.dtype} given.")
    return converted


def micro_batch(feed: np.ndarray | list[np.ndarray], number: int) -> np.ndarray:
    """A feed is a list if its micro-batches differ in shape."""
    return feed[number] if isinstance(feed, list) else feed[number, ...]


def stacked(micro_batches: Sequence[np.ndarray]) -> Any:
    """As one feed."""
    return np.stack(micro_batches) if len({x.shape for x in micro_batches}) == 1 else list(micro_batches)


def shapes_of(feeds: Mapping[str, Any], count: int) -> list[tuple[tuple[str, Shape], ...]]:
    """Of each micro-batch, or of just one if all are alike."""
    if list not in map(type, feeds.values()):
        return [tuple((name, array.shape[1:]) for name, array in feeds.items())]
    return [tuple((name, micro_batch(feed, n).shape) for name, feed in feeds.items()) for n in range(count)]


def check_names(given: Any, declared: Mapping[str, Value], needed: Collection[str]) -> None:
    if not isinstance(given, Mapping):
        raise Error(f"Expected a dict keyed by the model's inputs ({listed(declared)}), not {type(given).__name__}.")
    for name in given:
        if name not in declared:
            raise unknown("input", name, declared)
    if missing := [name for name in needed if name not in given]:
        raise Error(f"Missing from the feeds: {', '.join(repr(declared[name]) for name in missing)}.")


class Reader:
    """Arrays with the names, types and shapes of earlier ones, which needed no converting, need no checks either."""

    def __init__(self, declared: Mapping[str, Value], needed: Collection[str], count: int) -> None:
        self._declared, self._needed, self._count = declared, needed, count
        self._known: dict[Any, bool] = {}  # each kind of feeds, and whether they were bare

    def read(self, feeds: Mapping[str, Any]) -> tuple[dict[str, np.ndarray], bool]:
        """As `_read_feeds`."""
        given = feeds.items() if isinstance(feeds, dict) else [("", None)]
        kinds = tuple((name, x.dtype, x.shape) if type(x) is np.ndarray else None for name, x in given)
        if (bare := self._known.get(kinds)) is not None:
            return {name: feeds[name][None] if bare else feeds[name] for name in self._needed}, bare
        arrays, bare = _read_feeds(feeds, self._declared, self._needed, self._count)
        for shapes in shapes_of(arrays, self._count):
            check_shapes(dict(shapes), self._declared)
        if None not in kinds and all(OBJECT != x.dtype == feeds[name].dtype for name, x in arrays.items()):
            self._known = self._known if len(self._known) < _MOST_KINDS else {}
            self._known[kinds] = bare
        return arrays, bare


def _read_feeds(
    feeds: Mapping[str, Any], declared: Mapping[str, Value], needed: Collection[str], count: int
) -> tuple[dict[str, np.ndarray], bool]:
    """The needed feeds, each shaped [count, *micro-batch], and whether the caller left that first axis off."""
    check_names(feeds, declared, needed)
    opaque = [name for name in needed if declared[name].opaque and declared[name].dtype == OBJECT]
    ragged = {x: each for x in needed if x not in opaque and (each := _ragged(feeds[x], declared[x], count))}
    arrays = {x: checked_array("feed", feeds[x], x, declared[x].dtype) for x in needed if x not in (*opaque, *ragged)}
    bare = count == 1 and all(
        declared[name].opaque or x.ndim <= len(declared[name].shape) for name, x in arrays.items()
    )
    for name, array in arrays.items():
        wanted = declared[name].shape if bare else (count, *declared[name].shape)
        if not agree(array.shape[: len(wanted)] if declared[name].opaque else array.shape, wanted):
            reason = "" if bare else f" The first axis counts the run's micro-batches: {count}."
            reason += " It may be left off, but then off every feed." if count == 1 and not bare else ""
            raise Error(f"The feed {name!r} has shape {list(array.shape)}, and should have {list(wanted)}.{reason}")
    arrays = {name: array[None] if bare else array for name, array in arrays.items()}
    objects = {name: _object_array(name, [feeds[name]] if bare else feeds[name], count) for name in opaque}
    found: dict[str, Any] = arrays | objects | ragged
    return {name: found[name] for name in needed}, bare


def _ragged(content: Any, feed: Value, count: int) -> list[np.ndarray] | None:
    """The micro-batches, if they are given as a list and differ in shape."""
    if not isinstance(content, list | tuple) or not 1 < len(content) == count:
        return None
    arrays = [checked_array("feed", each, feed.name, feed.dtype) for each in content]
    return arrays if len({array.shape for array in arrays}) > 1 else None


def _object_array(name: str, contents: Any, count: int) -> np.ndarray:
    """Sequences, maps and optionals go to ONNX Runtime as they are."""
    if not isinstance(contents, Sequence | np.ndarray) or len(contents) != count:
        raise Error(f"The feed {name!r} must be a list with an item for each of the run's micro-batches: {count}.")
    return np.fromiter(contents, object, count)


def check_shapes(shapes: Mapping[str, Shape], declared: Mapping[str, Value], strict: bool = False) -> None:
    """Each shape fits its input, and a named size is the same wherever it stands. A loose name counts if `strict`."""
    named: dict[str, tuple[str, int]] = {}
    for name, shape in shapes.items():
        wanted = declared[name].shape
        if not declared[name].opaque and not agree(shape, wanted):
            raise Error(f"The input {name!r} cannot have shape {list(shape)}. It is declared as {list(wanted)}.")
        for label, size in zip(wanted, shape, strict=False):
            binding = isinstance(label, str) and (strict or not isinstance(label, LooseName))
            if binding and named.setdefault(label, (name, size))[1] != size:
                raise Error(f"The size {label!r} is {named[label][1]} in {named[label][0]!r} but {size} in {name!r}.")


def check_bounds(bounds: Bounds, least: np.ndarray, greatest: np.ndarray) -> None:
    """Takes the extremes of each micro-batch."""
    for micro, (low, high) in enumerate(zip(least.tolist(), greatest.tolist(), strict=True)):
        if bounds.low <= low and high < bounds.high:
            continue
        index = high if high >= bounds.high else low
        origin = f"from {listed(bounds.feeds)} in micro-batch {micro}" if bounds.feeds else "in the model"
        raise Error(f"The index {index} {origin} is out of range: {bounds.node} has {bounds.high} entries.")


def random_keys(seed: int, step: int, updates: int, accumulation: int) -> np.ndarray:
    """Two words for each micro-batch, which depend on nothing but (seed, update number, micro-batch number)."""
    sequences = (np.random.SeedSequence(seed, spawn_key=(step + update,)) for update in range(updates))
    return np.concatenate([sequence.generate_state(2 * accumulation).reshape(-1, 2) for sequence in sequences])
