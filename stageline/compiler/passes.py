"""The one way through the compiler, and the driver that runs, verifies and prints it."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from stageline.compiler.autodiff import differentiate
from stageline.compiler.fusion import fuse
from stageline.compiler.instructions import check_deadlock, format_instruction, schedule
from stageline.compiler.memory import allocate
from stageline.compiler.partition import lower, partition
from stageline.compiler.placement import place
from stageline.compiler.plan import Plan, Program, Request
from stageline.compiler.prelude import add_prelude
from stageline.compiler.reading.importer import import_model
from stageline.compiler.recognition import recognise
from stageline.compiler.recompute import recompute
from stageline.compiler.simplify import simplify
from stageline.compiler.totals import split_totals
from stageline.compiler.updates import add_updates
from stageline.ir.graph import Graph, Role, Value
from stageline.ir.printing import format_bytes, format_graph, format_node

Pass = Callable[[Plan, Request], None]

GRAPH_PASSES: list[Pass] = [
    import_model,
    simplify,
    recognise,
    split_totals,
    place,
    add_prelude,
    differentiate,
    recompute,
    add_updates,
]
PLAN_PASSES: list[Pass] = [lower, partition, fuse, schedule, allocate, check_deadlock]
PASSES = GRAPH_PASSES + PLAN_PASSES


def compile_plan(request: Request, dump: Callable[[str, str], object] | None = None) -> Plan:
    """`dump` is called after each pass with its name and the plan as text."""
    plan = Plan(Graph(request.source.opset))
    _run(PASSES, plan, request, dump)
    if plan.prelude:
        _run(PLAN_PASSES, plan.prelude, replace(request, micro_batches=1), None)
    return plan


def _run(passes: Sequence[Pass], plan: Plan, request: Request, dump: Callable[[str, str], object] | None) -> None:
    for step in passes:
        before = len(plan.graph.nodes)
        step(plan, request)
        _verify(plan.graph, step.__name__)
        if dump:
            title = f"# after {step.__name__}: {before} -> {len(plan.graph.nodes)} nodes"
            dump(step.__name__, f"{title}\n{format_plan(plan)}\n")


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
        lines.append(f"device {number}, arena of {format_bytes(device.arena_bytes)}:")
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
