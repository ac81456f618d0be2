"""Building a layout so that it skips dead rows, where it can."""

from dataclasses import replace

from stageline.compiler.passes import Dump, build
from stageline.compiler.plan import Layout, Plan, Request
from stageline.compiler.planning.shortfall import fits
from stageline.compiler.rows.liveness import find_live_rows
from stageline.ir.sizes import Closed, OpenAxes


def build_skipping(
    start: Plan, request: Request, layout: Layout, dump: Dump | None = None, padded: Plan | None = None
) -> Plan:
    """`padded` is the layout's plan with no row skipped, if that has been built already."""
    liveness = find_live_rows(start.graph, request.gradients)
    obstacle = _obstacle(request)
    if not obstacle and (liveness.packed or liveness.masked):
        axes = request.open or OpenAxes()
        given = set(axes.names)  # the feeds' own. The pass adds one for each number of live rows.
        try:
            plan = build(start, replace(request, open=axes, packs=True), layout, dump)
        except Closed as closed:
            if axes.ties.keys() <= given:
                raise
            obstacle = f"{closed.node or 'this layout'} needs a fixed number of rows"
        else:
            plan.open = axes if axes.names else None
            if any(guard.axes - given for guard in axes.guards):
                obstacle = "this layout treats some numbers of rows differently"
            elif fits(plan) or not plan.packings:
                return plan
            else:
                obstacle = "the gathered rows would not fit in the memory"
        axes.forget(axes.names.keys() - given)
    plan = build(start, request, layout, dump) if dump or not padded else padded
    plan.padding = f"computed, as {obstacle}" if liveness.masked else ""
    return plan


def _obstacle(request: Request) -> str:
    if request.padding == "compute":
        return "asked"
    if not request.lowering.takes_packed_rows:
        return "this backend does not skip it"
    if request.target.name not in ("cpu", "cuda"):
        return "only the targets 'cpu' and 'cuda' skip it"
    return (
        "devices are split into shards" if any(size > 1 for x in request.target.meshes for size in x.values()) else ""
    )
