"""Keeping weights that do not change in the form that the native backend's products read fastest."""

from dataclasses import replace

from stageline.compiler.plan import Kind, Plan, Request
from stageline.ir.dtypes import FLOAT32
from stageline.ir.graph import Role, Value, readers
from stageline.ir.parts import Panels


def keep_in_panels(plan: Plan, request: Request) -> None:
    """In a session that does not train, a weight that is only ever a product's second operand is stored packed.

    With few rows, packing it for each product would take a good part of the time.
    """
    if not request.serves_only or not request.lowering.panel_width or plan.axes:
        return
    graph, reading, width = plan.graph, readers(plan.graph.nodes), request.lowering.panel_width()

    def is_only_multiplied(x: Value) -> bool:
        products = [node for node in reading[x] if node.op == "MatMul" and request.lowering.kind(node) is Kind.TEMPLATE]
        second = sum(node.operands[0] is not x for node in products)
        return second == len(reading[x]) and x not in graph.outputs.values()

    packed: dict[Value, Value] = {}
    for weight in graph.inputs_with(Role.WEIGHT):
        if weight.dtype != FLOAT32 or len(weight.shape) != 2 or not weight.size or not reading[weight]:
            continue
        turns = [node for node in reading[weight] if node.op == "Transpose"]
        transposed = len(turns) == len(reading[weight]) and weight not in graph.outputs.values()
        matrices = [node.output for node in turns] if transposed else [weight]
        if all(map(is_only_multiplied, matrices)) and matrices[0].shape[1] % width == 0:
            packed[weight] = graph.inputs[weight.name] = replace(weight, panels=Panels(width, transposed))
    for node in graph.nodes:
        node.redirect(packed)
