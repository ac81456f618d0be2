"""Compiling one plan for every size of some of the feeds' axes, and finding whether it serves a micro-batch."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from stageline.compiler.passes import no_collection, read
from stageline.compiler.plan import Layout, Plan, Request
from stageline.compiler.planning.arranging import arranged_as
from stageline.compiler.planning.shortfall import fits
from stageline.compiler.planning.skipping import build_skipping
from stageline.ir.errors import MISFITS
from stageline.ir.graph import Shape
from stageline.ir.limits import OutOfRoom
from stageline.ir.sizes import FIXED, Closed, OpenAxes, Size, Sizes, serves

Axis = tuple[str, int]  # a feed, and the number of one of its axes
Shapes = tuple[tuple[str, Shape], ...]  # of one micro-batch of each feed


class StaysClosed(Exception):
    """No axis can be left open."""


def compile_open(
    request: Request,
    shapes: Sequence[Shapes],
    capacities: Mapping[Axis, int],
    layout: Layout,
    load: Callable[[Plan], None],
    closed: dict[Axis, str],
) -> Plan | None:
    """A loaded plan that serves all these shapes, or None if it would not fit. The request's own are its example.

    An axis that some node needs as a number stays fixed, and `closed` is told which node that is.
    """
    axes, request = OpenAxes(), arranged_as(request, layout)
    formulas = _open(axes, request, shapes, capacities)

    def blame(numbers: Sequence[int], reason: str) -> None:
        closed.update({axis: reason for axis, size in formulas.items() if size.axes & {*numbers}})

    if not request.lowering.takes_open_sizes:
        blame(list(axes.names), "this backend")
        raise StaysClosed
    while still_open := [x for size in formulas.values() for x in size.axes if x not in axes.ties]:
        tied, ties = start_again(axes, formulas, request.shapes), len(axes.ties)
        try:
            with no_collection():
                asked = replace(request, shapes=tied, open=axes)
                plan = build_skipping(read(asked), asked, layout)
            if len(axes.ties) > ties:  # a library has swallowed the exception
                raise Closed
            if not fits(plan):
                return None
            if not all(sizes_of(axes, tuple(tied.items()), each) for each in shapes):
                blame(still_open, "a node that treats some of these sizes differently")
                raise StaysClosed
            load(plan)
        except OutOfRoom:
            return None
        except StaysClosed:
            raise
        except Exception as error:
            if len(axes.ties) > ties:
                blame(axes.fixed, getattr(error, "node", "") or "this layout")
                continue
            # Some rule needs numbers. Or the feeds are at fault, which a plan for their own shapes will then say.
            blame(still_open, str(error).partition(": ")[0] if isinstance(error.__cause__, MISFITS) else "this model")
            raise StaysClosed from error
        axes.settled = True
        return plan
    raise StaysClosed


def start_again(axes: OpenAxes, formulas: Mapping[Axis, Size], shapes: Mapping[str, Shape]) -> dict[str, Shape]:
    """Forgets all that the last attempt assumed but its ties. Returns the shapes in the axes that are still open."""
    axes.guards.clear()
    axes.fixed.clear()
    return {
        name: tuple(axes.tied(formulas.get((name, n), size)) for n, size in enumerate(shape))
        for name, shape in shapes.items()
    }


def _open(
    axes: OpenAxes, request: Request, shapes: Sequence[Shapes], capacities: Mapping[Axis, int]
) -> dict[Axis, Size]:
    """Axes that stand in one position and are equal are one. Others become one if a node turns out to need that."""
    opened: dict[object, Size] = {}
    formulas = {}
    for (feed, number), capacity in capacities.items():
        label = next(iter(request.source.feeds[feed].shape[number:]), None)
        name = str(label) if isinstance(label, str) else f"{feed}[{number}]"
        key = number, capacity, tuple(dict(each)[feed][number] for each in shapes)
        if key not in opened:
            opened[key] = axes.open(name, request.shapes[feed][number], capacity)
        formulas[feed, number] = opened[key]
    return formulas


def sizes_of(axes: OpenAxes | None, planned: Shapes, given: Shapes) -> Sizes | None:
    """The values of a plan's open axes for a micro-batch, or None if the plan does not serve it."""
    if axes is None:
        return FIXED if planned == given else None
    pairs = [(a, b) for (_, a), (_, b) in zip(planned, given, strict=True)]
    if any(len(a) != len(b) for a, b in pairs):
        return None
    bound = [pair for a, b in pairs for pair in zip(a, b, strict=True)]
    values = {size.axis: value for size, value in bound if isinstance(size, Size) and size.axis is not None}
    sizes = Sizes(axes, values)
    return sizes if serves(sizes, bound) else None
