"""Fused attention: the pass that pairs each gradient with what its forward node saves, and the CPU's kernel.

A node that the kernel cannot take is left to attention's definition.
"""

import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import numpy as np

from stageline.backends.torch.calls import Calls
from stageline.builder.emitter import Emitter
from stageline.builder.inference import frozen
from stageline.compiler.views import View
from stageline.ir.dtypes import FLOAT32, HALF_FLOATS
from stageline.ir.graph import Graph, Node, Value
from stageline.ir.operators import ATTENTION, ATTENTION_GRAD, VIEWS
from stageline.ops.attention import AttentionInputs, attention_inputs, attention_scale
from stageline.ops.helpers import counting, expand
from stageline.ops.tensor import Tensor


@dataclass(frozen=True)
class Fused:
    """What the compiler knows of a device's attention kernel."""

    takes: Callable[[Node], bool]
    saving: Callable[[Emitter, Node], tuple[Any, ...]]  # emits the result, and whatever else the gradient reads
    gradient: Callable[..., Any]  # `(emitter, node, *those)` emits the gradients
    reads: Callable[[Node, int, View], bool]  # whether it can read an input through these strides


def use_fused_kernels(graph: Graph, fused: Fused) -> None:
    """The attention that the kernel takes saves what its gradient needs."""
    chosen = [x for x in graph.nodes if x.op in (ATTENTION, ATTENTION_GRAD) and not x.is_dynamic and fused.takes(x)]
    b, nodes, graph.nodes = Emitter(graph), graph.nodes, []
    saved: dict[Hashable, tuple[Any, ...]] = {}
    replaced: dict[Value, Value] = {}
    names = {node: _name(node) for node in chosen}
    for node in nodes:
        node.redirect(replaced)
        if node not in names:
            graph.nodes.append(node)
            continue
        with b.at(node.place, node.name):
            if node.op == ATTENTION or names[node] not in saved:
                saved[names[node]] = fused.saving(b, node)
            results = saved[names[node]][:1] if node.op == ATTENTION else fused.gradient(b, node, *saved[names[node]])
        replaced.update(zip(node.outputs, (x.value for x in results), strict=True))
    graph.outputs = {name: replaced.get(x, x) for name, x in graph.outputs.items()}


def _name(node: Node) -> Hashable:
    """The same for a gradient and its forward node, even if the backward pass views or rounds their inputs anew."""

    def origin(x: Value | None) -> Hashable:
        if x is None or not x.producer or x.producer.op not in (*VIEWS, "Cast"):
            return x
        first, *rest = x.producer.operands
        bounds = tuple(each if each.const is None else frozen(each.const) for each in rest)
        return origin(first), x.producer.op, bounds, frozen(sorted(x.producer.attrs.items()))

    return node.stage, tuple(map(origin, attention_inputs(node))), frozen(sorted(node.attrs.items()))


def _cpu_takes(node: Node) -> bool:
    """PyTorch's kernel for the CPU has no dropout, and takes no packed rows."""
    q, k, v, _, _, key, *_ = attention_inputs(node)
    even = q.dtype in (FLOAT32, *HALF_FLOATS) and q.shape[2] == v.shape[2] and q.size * k.size > 0
    return even and not (key and node.attrs.get("ratio")) and not node.attrs.get("padded")


def _reads(node: Node, position: int, view: View) -> bool:
    *rows, step = view.strides
    is_mask = position == 3 + (node.op == ATTENTION_GRAD)
    return step == 1 and (is_mask or all(n > 0 for n in rows))


def _saving(b: Emitter, node: Node) -> tuple[Any, ...]:
    """The result, the logarithm of each softmax's total, the mask, and which queries that blinds."""
    q, k, v, bias, segments, *_ = (x and b.tensor(x) for x in attention_inputs(node))
    mask, blind = _mask(q, k, bias, segments, node.attrs.get("causal", 0))
    y, totals = b.call(ATTENTION, q, k, v, mask, **_attributes(node, mask))
    return _blinded(y, blind, node), totals, mask, blind


def _gradient(b: Emitter, node: Node, y: Tensor, totals: Tensor, mask: Tensor | None, blind: Tensor | None) -> Any:
    dy, q, k, v = map(b.tensor, node.operands[:4])
    inputs = _blinded(dy, blind, node), *AttentionInputs(q, k, v, mask), y, totals
    return b.call(ATTENTION_GRAD, *inputs, **_attributes(node, mask))


ON_THE_CPU = Fused(_cpu_takes, _saving, _gradient, _reads)


def _attributes(node: Node, mask: Tensor | None) -> dict[str, Any]:
    heads = node.attrs["heads"]
    scale = attention_scale(node.operands[0].shape[2], heads, node.attrs.get("scale"))
    return {"heads": heads, "scale": scale, "causal": node.attrs.get("causal", 0) if mask is None else 0, "saves": 1}


def _mask(q: Tensor, k: Tensor, bias: Any, segments: Any, causal: int) -> tuple[Tensor | None, Tensor | None]:
    """Each row is shifted so that its greatest is 0, which changes no softmax, and lets a narrow type hold it."""
    if bias is None and segments is None:
        return None, None
    op, blind = q.op, None
    mask = q.builder.constant(np.zeros((1,) * 4, FLOAT32)) if bias is None else bias
    mask = mask.reshape([1] * (4 - mask.ndim) + list(mask.shape))
    if segments is not None:
        mask = op.Where(segments[:, None, :, None] == segments[:, None, None, :], mask, -math.inf)
    if causal:
        rows, columns = (counting(q, x.shape[1]) for x in (q, k))
        mask = op.Where(rows[:, None] >= columns, mask, -math.inf)
    if bias is not None:  # only a bias can hide every key from a query
        top = mask.max(-1, keepdims=True)
        blind = top == -math.inf
        mask = op.Where(blind, 0, mask - top)
    return expand(mask.astype(q.dtype), (q.shape[0], mask.shape[1], q.shape[1], k.shape[1])), blind


def _blinded(x: Tensor, blind: Tensor | None, node: Node) -> Tensor:
    if blind is None:
        return x
    return x.op.Where(blind.swapaxes(1, 2), 0, x.reshape(*x.shape[:2], node.attrs["heads"], -1)).reshape(x.shape)


def _by_head(g: Calls, node: Node, *tensors: Any) -> list[Any]:
    return [g.transpose(g.unflatten(x, 2, [node.attrs["heads"], -1]), 1, 2) for x in tensors]


def _joined(g: Calls, results: Any, position: int) -> Any:
    return g.flatten(g.transpose(g.item(results, position), 1, 2), 2)


def forward(g: Calls, node: Node, *inputs: Any, scale: float, causal: int, **_: Any) -> list[Any]:
    qkv, mask = _by_head(g, node, *inputs[:3]), [*inputs, None][3]
    found = g._scaled_dot_product_flash_attention_for_cpu(*qkv, 0.0, bool(causal), attn_mask=mask, scale=scale)
    return [_joined(g, found, 0), g.item(found, 1)]


def backward(g: Calls, node: Node, *inputs: Any, scale: float, causal: int, **_: Any) -> list[Any]:
    mask, (y, totals) = inputs[4], inputs[-2:]
    wide, how = _by_head(g, node, *inputs[:4], y), {"attn_mask": mask, "scale": scale}
    found = g._scaled_dot_product_flash_attention_for_cpu_backward(*wide, totals, 0.0, bool(causal), **how)
    return [_joined(g, found, position) for position in range(3)]
