"""Keeping weights that do not change in the form that the native backend's products read fastest."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

from stageline.builder.emitter import Emitter
from stageline.compiler.graph.rewriting import drop_dead_nodes
from stageline.compiler.plan import Kind, Plan, Request
from stageline.compiler.views import View
from stageline.ir.dtypes import FLOAT32
from stageline.ir.graph import Node, Role, Value, readers
from stageline.ir.operators import CONVOLVE
from stageline.ir.parts import Panels
from stageline.ir.sizes import is_open


def keep_in_panels(plan: Plan, request: Request) -> None:
    """In a session that does not train, a weight that is only ever a product's second operand is stored packed.

    With few rows, packing it for each product would take a good part of the time.
    """
    if not request.serves_only or not request.lowering.panel_width or plan.axes:
        return
    graph, reading, width = plan.graph, readers(plan.graph.nodes), request.lowering.panel_width()
    given = set(graph.outputs.values())

    def wanted(node: Node, x: Value, view: View) -> Panels | None:
        if node.op not in ("MatMul", CONVOLVE) or request.lowering.kind(node) is not Kind.TEMPLATE:
            return None
        if node.operands[0] is x or is_open(view.shape):
            return None
        fills = view.shape[-1] % width == 0
        if node.op == "MatMul":
            return Panels(width, view.shape, view.strides) if fills and len(view.shape) == 2 else None
        is_plain = node.attrs["groups"] == 1 and not node.attrs["transposed"]
        return Panels(width if fills and is_plain else None, view.shape, view.strides)

    packed: dict[Node, Value] = {}
    for weight in graph.inputs_with(Role.WEIGHT):
        uses = list(_uses(weight, View.of(weight), reading, given))
        forms = {node and wanted(node, x, view) for node, x, view in uses}
        if weight.dtype == FLOAT32 and weight.size and len(forms) == 1 and (panels := forms.pop()):
            graph.inputs[weight.name] = replace(weight, panels=panels)
            packed |= {node: graph.inputs[weight.name] for node, _, _ in uses if node}
    if not packed:
        return
    b, nodes, graph.nodes = Emitter(graph), graph.nodes, []
    for node in nodes:
        if (stored := packed.get(node)) and stored.shape != node.operands[1].shape:
            with b.at(node.place, node.name):
                stored = b.tensor(stored).reshape(node.operands[1].shape).value
        node.inputs = (node.inputs[0], stored) if stored else node.inputs
        graph.nodes.append(node)
    drop_dead_nodes(graph)


def _uses(
    x: Value, view: View, reading: Mapping[Value, list[Node]], outputs: set[Value]
) -> Iterator[tuple[Node | None, Value, View]]:
    """What reads x or a rearrangement of it. None stands for the caller."""
    if x in outputs:
        yield None, x, view
    for node in reading[x]:
        if node.op in ("Transpose", "Reshape") and not node.is_dynamic and (moved := view.through(node)):
            yield from _uses(node.output, moved, reading, outputs)
        else:
            yield node, x, view
