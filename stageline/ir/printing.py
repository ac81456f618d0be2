"""Graphs as text: one node a line, with stable names, so that a diff of two dumps shows what a pass did."""

import math
import re
from typing import Any

import numpy as np
import onnx

from stageline.ir.errors import Error
from stageline.ir.graph import Graph, Node, Phase, Value

_SIZE = re.compile(r"((?:\d+\.?\d*|\.\d+)(?:e[+-]?\d+)?) *(?:([kmgt])(i)?)?b?", re.ASCII)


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
    for unit in ("B", "KB", "MB", "GB", "TB"):
        if count < 1000 or unit == "TB":
            break
        count /= 1000
    return f"{count:.0f} B" if unit == "B" else f"{count:.1f} {unit}"


def parse_bytes(name: str, given: object) -> int:
    """A number of bytes, or text such as "900MB" or "1.5 GiB"."""
    count = math.nan
    if isinstance(given, int | float | np.integer | np.floating) and not isinstance(given, bool):
        count = float(given) if given < 1e30 else math.inf
    elif isinstance(given, str) and (found := _SIZE.fullmatch(given.strip().lower())):
        count = float(found[1]) * (1024 if found[3] else 1000) ** (" kmgt".index(found[2] or " "))
    if not 1 <= count < 1e30:
        raise Error(f"{name} must be a number of bytes above 0, or a size such as '900MB' or '2GiB', not {given!r}.")
    return round(count)


def format_seconds(seconds: float) -> str:
    unit, scale = ("s", 1) if seconds >= 1 else ("ms", 1e3) if seconds >= 1e-3 else ("us", 1e6)
    return f"{seconds * scale:,.{2 if seconds * scale < 10 else 1}f} {unit}"


def _operand(value: Value | None) -> str:
    if value is None:
        return "_"
    return value.name if value.const is None else _attribute(value.const)


def _attribute(value: Any) -> str:
    if isinstance(value, np.ndarray):
        small = value.size <= 8 and value.ndim <= 1
        return np.array2string(value, separator=",", precision=6) if small else f"<{value.dtype}{list(value.shape)}>"
    return f"<graph of {len(value.node)} nodes>" if isinstance(value, onnx.GraphProto) else repr(value)
