"""Graphs as text: one node a line, with stable names, so that a diff of two dumps shows what a pass did."""

from typing import Any

import numpy as np
import onnx

from stageline.ir.graph import Graph, Node, Phase, Value


def format_graph(graph: Graph) -> str:
    lines = [f"{value.role.value} {value}" for value in graph.inputs.values()]
    lines += map(format_node, graph.nodes)
    lines += [f"output {name} = {_operand(value)}" for name, value in graph.outputs.items()]
    return "\n".join(lines)


def format_node(node: Node) -> str:
    arguments = [*map(_operand, node.inputs), *(f"{name}={_attribute(value)}" for name, value in node.attrs.items())]
    results = ", ".join(map(repr, node.outputs))
    stage = "" if node.place.stage is None else f"  @stage{node.place.stage}"
    phase = "" if node.place.phase is Phase.FORWARD else f" {node.place.phase.name.lower()}"
    return f"{results}{' = ' if results else ''}{node.op}({', '.join(arguments)}){stage}{phase}"


def format_bytes(count: float) -> str:
    for unit in ("B", "KB", "MB", "GB"):
        if count < 1000 or unit == "GB":
            break
        count /= 1000
    return f"{count:.0f} B" if unit == "B" else f"{count:.1f} {unit}"


def _operand(value: Value | None) -> str:
    if value is None:
        return "_"
    return value.name if value.const is None else _attribute(value.const)


def _attribute(value: Any) -> str:
    if isinstance(value, np.ndarray):
        small = value.size <= 8 and value.ndim <= 1
        return np.array2string(value, separator=",", precision=6) if small else f"<{value.dtype}{list(value.shape)}>"
    return f"<graph of {len(value.node)} nodes>" if isinstance(value, onnx.GraphProto) else repr(value)
