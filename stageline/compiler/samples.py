"""Shapes and feeds to try a model with when there is no data to take them from."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from stageline.frontend import decoders
from stageline.frontend.source import Source
from stageline.ir.dtypes import is_float
from stageline.ir.errors import Error, unknown, whole_number
from stageline.ir.graph import Shape
from stageline.ir.limits import check_memory

_OTHER = 64
_USUAL_SIZES = (_OTHER, 512, 224, 1024, 32, 1)  # of a length, a height or a width
_SMALL_SIZES = (1, 3)  # of a batch that is not on the first axis, or of colours
_MOST_GUESSES, _MOST_GUESSED_NUMBERS = 64, 2**22


def sample_shapes(source: Source, given: Mapping[str, Sequence[int]] | None, batch: int = 1) -> dict[str, Shape]:
    """The given shapes, and for the other inputs a guess that agrees with them on every named size."""
    if not isinstance(given, Mapping | None) or not all(isinstance(x, Sequence) for x in (given or {}).values()):
        raise Error(f"shapes must be a dict of input name to a list of sizes, not {given!r}.")
    shapes: dict[str, Shape] = {}
    named: dict[str, int] = {}
    for name, shape in (given or {}).items():
        if name not in source.feeds:
            raise unknown("input", name, source.feeds)
        shapes[name] = tuple(whole_number(f"Each size of {name!r}", size, least=0) for size in shape)
        named |= {x: size for x, size in zip(source.feeds[name].shape, shape, strict=False) if isinstance(x, str)}

    def guess(axis: int, size: int | str | None) -> int:
        usual = _OTHER if axis else batch
        return usual if size is None else named.setdefault(size, usual) if isinstance(size, str) else size

    for name, feed in source.feeds.items():
        if name not in shapes:
            if feed.opaque and not feed.dtype.hasobject:
                raise Error(f"The model does not say how many axes {name!r} has. Give its shape.")
            shapes[name] = tuple(guess(axis, size) for axis, size in enumerate(feed.shape))
    caches = [name for name in decoders.caches(source) if not decoders.is_of_encoder(name)]
    if not set(caches) & {*(given or {})} and decoders.MASK not in (given or {}):  # its mask covers the past too
        for feed in (source.feeds[name] for name in caches if not isinstance(source.feeds[name].shape[-2], int)):
            shapes[feed.name] = (*shapes[feed.name][:-2], 0, shapes[feed.name][-1])
    return shapes


def other_shapes(source: Source, given: Mapping[str, Sequence[int]]) -> Iterator[dict[str, Shape]]:
    """Further guesses, for a model that does not run at the first. There are none if `given` leaves nothing open."""
    first = sample_shapes(source, given)
    axes = {
        (name, axis): size or (name, axis)
        for name, feed in source.feeds.items()
        for axis, size in enumerate(feed.shape)
        if not isinstance(size, int)
    }
    known = {label for (name, _), label in axes.items() if name in given}
    settled = known | {label for (_, axis), label in axes.items() if not axis}
    labels = [label for label in dict.fromkeys(axes.values()) if label not in settled]
    batches = [label for (name, axis), label in axes.items() if not axis and label not in known]
    exceptions = [{}, *({label: size} for size in _SMALL_SIZES for label in labels), dict.fromkeys(batches, 2)]
    tried = [first]
    for usual, exception in itertools.product(_USUAL_SIZES, exceptions):
        sizes = dict.fromkeys(labels, usual) | exception
        shapes = {
            name: tuple(sizes.get(axes.get((name, axis), ""), size) for axis, size in enumerate(shape))
            for name, shape in first.items()
        }
        small = sum(map(math.prod, shapes.values())) <= _MOST_GUESSED_NUMBERS
        if small and shapes not in tried and len(tried) <= _MOST_GUESSES:
            tried.append(shapes)
            yield shapes


def sample_feeds(source: Source, shapes: Mapping[str, Shape]) -> dict[str, np.ndarray]:
    """Noise for floats, and otherwise ones, which are valid as tokens, masks and lengths alike."""
    check_memory("Feeds of these shapes", 8 * sum(map(math.prod, shapes.values())))
    random, types = np.random.default_rng(0), {name: source.feeds[name].dtype for name in shapes}
    return {
        name: (random.standard_normal(shape) if is_float(types[name]) else np.ones(shape)).astype(types[name])
        for name, shape in shapes.items()
    }


def sample_batches(source: Source, shapes: Mapping[str, Shape], count: int) -> dict[str, np.ndarray]:
    """So many micro-batches that differ: in rows of integers, the last places of some are zeros, like padding."""
    feeds = sample_feeds(source, {name: (count, *shape) for name, shape in shapes.items()})
    for array in (x for x in feeds.values() if x.ndim > 2 and x.shape[-1] > 4 and x.dtype.kind in "iub"):
        for micro, batch in enumerate(array):
            batch[..., batch.shape[-1] - micro % 4 :] = 0
    return feeds
