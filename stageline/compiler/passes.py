"""The one way through the compiler, and the driver that runs, verifies and prints it."""

import copy
import gc
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from stageline.compiler.graph.channels import put_channels_last
from stageline.compiler.graph.recognition import recognise
from stageline.compiler.graph.rewriting import copied
from stageline.compiler.graph.simplify import simplify
from stageline.compiler.importing.importer import import_model
from stageline.compiler.lowering.clearing import skip_clearing
from stageline.compiler.lowering.fusion import fuse
from stageline.compiler.lowering.instructions import format_instruction, schedule
from stageline.compiler.lowering.memory import allocate
from stageline.compiler.lowering.panels import keep_in_panels
from stageline.compiler.lowering.partition import lower, partition
from stageline.compiler.lowering.simulation import check_deadlock
from stageline.compiler.placement import place
from stageline.compiler.plan import Layout, Plan, Program, Request
from stageline.compiler.prelude import add_prelude
from stageline.compiler.rows.packing import pack_rows
from stageline.compiler.rows.zeroing import zero_padding
from stageline.compiler.sharding.shard import shard
from stageline.compiler.training.autodiff import differentiate
from stageline.compiler.training.deferring import defer_weights
from stageline.compiler.training.means import weigh_batches
from stageline.compiler.training.pieces import cut_into_pieces
from stageline.compiler.training.precision import narrow
from stageline.compiler.training.recompute import recompute
from stageline.compiler.training.updates import add_updates
from stageline.ir.graph import Graph, Role, Value
from stageline.ir.printing import format_bytes, format_graph, format_node

Pass = Callable[[Plan, Request], None]
Dump = Callable[[str, str], object]  # is called after each pass, with its name and the plan as text

READING: list[Pass] = [import_model, simplify, weigh_batches, recognise, zero_padding]
FORWARD: list[Pass] = [add_prelude, pack_rows, put_channels_last, cut_into_pieces]
TRAINING: list[Pass] = [*FORWARD, differentiate, recompute, defer_weights, add_updates]
SCHEDULING: list[Pass] = [lower, keep_in_panels, skip_clearing, partition, fuse, schedule, check_deadlock, allocate]
BUILDING: list[Pass] = [place, *TRAINING, shard, narrow, *SCHEDULING]


def read(request: Request, dump: Dump | None = None) -> Plan:
    """The part of a plan that is the same on any layout."""
    plan = Plan(Graph(request.source.opset), shapes=request.shapes)
    _run(READING, plan, request, dump)
    return plan


def build(
    start: Plan, request: Request, layout: Layout, dump: Dump | None = None, passes: Sequence[Pass] = BUILDING
) -> Plan:
    """The plan for one layout. `start` is left as it is, for the next."""
    plan = Plan(**{name: copy.copy(part) for name, part in vars(start).items()})
    layout = replace(layout, replicas=request.target.replicas, meshes=request.target.meshes)
    plan.graph, plan.layout, plan.micro_batches = copied(start.graph), layout, request.micro_batches
    plan.replicas, plan.open = request.target.replicas, request.open
    _run(passes, plan, request, dump)
    if plan.prelude:
        plan.prelude.chips, plan.prelude.meshes = [request.target.host], [()]
        _run(SCHEDULING, plan.prelude, replace(request, micro_batches=1), None)
    return plan


def _run(passes: Sequence[Pass], plan: Plan, request: Request, dump: Dump | None) -> None:
    with no_collection():
        for step in passes:
            before = list(plan.graph.nodes)
            step(plan, request)
            if plan.graph.nodes != before:
                _verify(plan.graph, step.__name__)
            if dump:
                title = f"# after {step.__name__}: {len(before)} -> {len(plan.graph.nodes)} nodes"
                dump(step.__name__, f"{title}\n{format_plan(plan)}\n")


@contextmanager
def no_collection() -> Iterator[None]:
    """Passes make many objects that last, and the garbage collector would walk all of them again and again."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


def _verify(graph: Graph, name: str) -> None:
    made: set[Value] = set()
    for node in graph.nodes:
        for value in node.operands:
            assert value.role is not Role.RESULT or value in made, f"after {name}, {node} reads {value} too early"
        made.update(node.outputs)


def format_plan(plan: Plan) -> str:
    """As much of the plan as the passes have made so far."""
    if not plan.programs:
        prelude = ["prelude:", format_graph(plan.prelude.graph), "main:"] if plan.prelude else []
        return "\n".join([*prelude, format_graph(plan.graph)])
    lines = [line for program in plan.programs for line in _format_program(program)]
    for number, device in enumerate(plan.devices):
        lines.append(f"device {number}, arena of {format_bytes(device.memory.arena)}:")
        lines += [f"  {format_instruction(instruction)}" for instruction in device.instructions]
    return "\n".join(lines)


def _format_program(program: Program) -> Iterator[str]:
    yield f"{program}, on device {program.device}:"
    yield f"  takes {', '.join(value.name for value in program.inputs) or 'nothing'}"
    for value, view in program.views.items():
        yield f"  {value} views {view.base.name} from {view.offset} by {list(view.strides)}"
    for kernel in program.kernels:
        yield f"  {kernel.kind.value}:"
        yield from (f"    {format_node(node)}" for node in kernel.nodes)
    if not program.kernels:
        yield from (f"  {format_node(node)}" for node in program.nodes)
    yield f"  gives {', '.join(value.name for value in program.outputs) or 'nothing'}"
    for value, extent in program.extents.items():
        yield f"  {value.name} at {extent.offset}" + (f", {extent.slots} slots" if extent.stride else "")
