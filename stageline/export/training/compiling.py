"""The compiler's own passes, up to the updates, on feeds whose dynamic axes are all open and have no capacity."""

import warnings
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import TypeVar

from stageline.compiler.feed_values import FeedValues, NoFeeds
from stageline.compiler.passes import no_collection
from stageline.compiler.plan import Request
from stageline.compiler.planning.open_sizes import Axis, start_again
from stageline.compiler.samples import other_shapes, sample_shapes
from stageline.compiler.targets import TYPICAL_CPU
from stageline.frontend.source import Source
from stageline.ir.errors import Error, printable
from stageline.ir.graph import Shape
from stageline.ir.limits import MOST_AXES
from stageline.ir.meshes import Constraints
from stageline.ir.sizes import Closed, OpenAxes, Size, Sizes, fix

Made = TypeVar("Made")

_BATCH, _FEW_TOKENS = 2, 8


def with_open_axes(request: Request, known: Mapping[str, Shape], make: Callable[[Request], Made]) -> Made:
    """What `make` gives for one device. `known` has shapes at which the model runs, of some feeds or of none.

    An axis that some node needs as a number is fixed at its known size, with a warning. Without one it is refused.
    """
    wanted = [*request.outputs, *request.gradients, *filter(None, [request.loss])]
    feeds, failures = request.source.feeds_for(wanted), []
    request = replace(request, target=TYPICAL_CPU, constraints=Constraints(), checkpoints=(), held_here=False)
    for shapes, most_open in _attempts(request.source, known):
        example = {name: shapes[name] for name in feeds}
        try:
            made, closed = _compiled(replace(request, shapes=example, values=FeedValues()), make, most_open)
        except NoFeeds as error:
            raise Error(f"{str(error).partition(', so')[0]}, which a step with gradients cannot leave open.") from None
        except Error as error:
            failures.append(error)
            continue
        if any(name in known and known[name][number] != example[name][number] for name, number in closed):
            continue
        if any(name not in known for name, _ in closed):
            lines = [f"  axis {n} of {name!r} must be fixed for {node}" for (name, n), node in closed.items()]
            advice = "Say what sizes to fix them at, with shapes= or --shape."
            raise Error("\n".join(["These axes cannot stay dynamic:", *lines, advice]))
        if lines := [f"  axis {n} of {name!r} is {known[name][n]}, for {node}" for (name, n), node in closed.items()]:
            warnings.warn(printable("\n".join(["These axes now have a fixed size:", *lines])), stacklevel=2)
        return made
    if known or not _dynamic_axes(request.source, example):
        raise failures[0]
    raise Error(f"{failures[0]}\nThe sizes were guessed. If the model needs others, give them with shapes= or --shape.")


def _attempts(source: Source, known: Mapping[str, Shape]) -> Iterator[tuple[dict[str, Shape], int]]:
    """Shapes, and how many of each feed's first axes may be open. The last keep to what is known to run."""
    yield from ((shapes, MOST_AXES) for shapes in _examples(source, known))
    yield from ((sample_shapes(source, known, _BATCH), most_open) for most_open in (1, 0) if known)


def _dynamic_axes(source: Source, shapes: Mapping[str, Shape]) -> list[Axis]:
    return [
        (name, number)
        for name, shape in shapes.items()
        for number, size in enumerate(shape)
        if source.feeds[name].shape[number : number + 1] != (size,)
    ]


def _examples(source: Source, known: Mapping[str, Shape]) -> Iterator[dict[str, Shape]]:
    """A size of 1 may broadcast, so it is not tried first. Tokens start few, to stay within any table of positions."""
    first = sample_shapes(source, known, _BATCH)
    dynamic = _dynamic_axes(source, first)

    def changed(sizes: Mapping[Axis, int]) -> dict[str, Shape]:
        return {name: tuple(sizes.get((name, n), x) for n, x in enumerate(shape)) for name, shape in first.items()}

    def short(size: int) -> dict[str, Shape]:
        return changed({(name, n): size for name, n in dynamic if n and name not in known})

    if not known and not _has_floats(source):
        yield short(_FEW_TOKENS)
    yield changed({(name, n): max(first[name][n], _BATCH) for name, n in dynamic})
    yield first
    yield from map(short, (_FEW_TOKENS, _BATCH))
    for shapes in other_shapes(source, known):
        yield changed({(name, n): shapes[name][n] for name, n in dynamic if n})


def _has_floats(source: Source) -> bool:
    return any(feed.dtype.kind == "f" and len(feed.shape) > 2 for feed in source.feeds.values())


def _compiled(request: Request, make: Callable[[Request], Made], most_open: int) -> tuple[Made, dict[Axis, str]]:
    """Also gives the node for which each axis was closed."""
    axes, opened, formulas = OpenAxes(is_bounded=False), dict[object, Size](), dict[Axis, Size]()
    closed: dict[Axis, str] = {}
    for name, shape in request.shapes.items():
        feed = request.source.feeds[name]
        for number, (label, size) in enumerate(zip(feed.shape or [None] * len(shape), shape, strict=True)):
            if not isinstance(label, int) and number >= most_open:
                closed[name, number] = "this model"
            elif not isinstance(label, int) and size:
                key = label or (name if number else None, number), size
                if key not in opened:
                    is_new = label and label not in axes.names.values()
                    opened[key] = axes.open(str(label) if is_new else f"{name}_{number}", size, size)
                formulas[name, number] = opened[key]
    while True:
        tied, ties = start_again(axes, formulas, request.shapes), len(axes.ties)
        try:
            with no_collection():
                made = make(replace(request, shapes=tied, open=axes))
            if len(axes.ties) > ties:  # a library has swallowed the exception
                raise Closed
            if pinned := [x for x in axes.names if x not in axes.ties and _is_pinned(axes, x)]:
                fix(Size(axes, {(x,): 1}) for x in pinned)
            return made, closed
        except Exception as error:
            if len(axes.ties) == ties:
                raise
            node = getattr(error, "node", "") or "this model"
            closed |= {axis: node for axis, size in formulas.items() if size.axes & {*axes.fixed}}


def _is_pinned(axes: OpenAxes, axis: int) -> bool:
    """Whether its guards leave it no other size than the example's, even if all axes of that size change with it."""
    own = axes.example.axes

    def is_served(size: int, changing: Collection[int]) -> bool:
        sizes = Sizes(axes, own | dict.fromkeys(changing, size))
        with suppress(ZeroDivisionError):
            return all(sizes(guard) >= 0 for guard in axes.guards)
        return False

    others = [size for size in range(1, 2 * own[axis] + 1) if size != own[axis]]
    alike = [each for each, size in own.items() if size == own[axis]]
    return not any(is_served(size, changing) for changing in ([axis], alike) for size in others)
