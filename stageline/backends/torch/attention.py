"""Attention on PyTorch's fused kernels.

Their gradients read what the forward kernel saved, so a pass pairs the two. Segments and a bias become one mask. A node
that no kernel can take is left to attention's definition.
"""

import math
from collections import Counter
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
import torch

from stageline.backends.torch.calls import Calls
from stageline.builder.definitions import attention_scale
from stageline.builder.emitter import Emitter
from stageline.builder.inference import frozen
from stageline.builder.tensor import Tensor
from stageline.compiler.simplify import expand
from stageline.compiler.views import View
from stageline.ir.dtypes import FLOAT32, HALVES
from stageline.ir.graph import Graph, Node, Value
from stageline.ir.operators import ATTENTION, ATTENTION_GRAD, DROP, VIEWS

_ALIGNMENT = 8  # elements, of every row that a GPU's kernel reads
_WIDEST_HEAD = 128
_FAR = -30_000.0


def _inputs(node: Node) -> list[Any]:
    """q, k, v, bias, segments, key and numbers."""
    return [*node.inputs[node.op == ATTENTION_GRAD :], *[None] * 4][:7]


def _ratio(node: Node) -> float:
    return node.attrs.get("ratio", 0.0) if _inputs(node)[5] else 0.0


def _is_even(node: Node) -> bool:
    q, k, v, *_ = _inputs(node)
    return q.dtype in (FLOAT32, *HALVES) and q.shape[2] == v.shape[2] and q.size * k.size > 0


def cpu_takes(node: Node) -> bool:
    return _is_even(node) and not _ratio(node)


def gpu_takes(node: Node) -> bool:
    """Only cuDNN's kernel keeps the seed of its dropout on the device, where a CUDA graph can replay it."""
    aligned = node.operands[0].shape[2] // node.attrs["heads"] % _ALIGNMENT == 0
    return _is_even(node) and aligned and (_suits_cudnn(node) or not _ratio(node))


def _suits_cudnn(node: Node) -> bool:
    q, k, *_ = _inputs(node)
    sized = q.shape[2] // node.attrs["heads"] <= _WIDEST_HEAD and not q.shape[1] % 64 and not k.shape[1] % 64
    return q.dtype in HALVES and sized and torch.cuda.get_device_capability() >= (8, 0)


def draws(node: Node) -> bool:
    """Whether a kernel takes its mask from PyTorch's generator."""
    return node.op == ATTENTION and bool(_ratio(node))


def reads(node: Node, position: int, view: View) -> bool:
    *rows, step = view.strides
    is_mask = position == 3 + (node.op == ATTENTION_GRAD)
    return step == 1 and (is_mask or all(n > 0 for n in rows)) and not any(n % _ALIGNMENT for n in (*rows, view.offset))


def use_fused_kernels(graph: Graph, takes: Callable[[Node], bool]) -> None:
    """The attention that a kernel `takes` saves what its gradient needs."""
    chosen = [x for x in graph.nodes if x.op in (ATTENTION, ATTENTION_GRAD) and not x.is_dynamic and takes(x)]
    chosen = _drawing_once(graph, chosen)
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
                saved[names[node]] = _saving(b, node)
            results = saved[names[node]][2:3] if node.op == ATTENTION else _gradient(b, node, *saved[names[node]])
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

    return node.stage, tuple(map(origin, _inputs(node))), frozen(sorted(node.attrs.items()))


def _drawing_once(graph: Graph, nodes: list[Node]) -> list[Node]:
    """A kernel cannot draw a mask again: to recompute, for a bias's gradient, or as a part of a whole tensor's."""
    drawing = [node for node in nodes if _ratio(node)]
    forward = {_name(node) for node in drawing if node.op == ATTENTION}
    uses = Counter(x.attrs["stream"] for x in graph.nodes if x.op in (ATTENTION, DROP) and "stream" in x.attrs)
    barred = {
        x.attrs["stream"] for x in drawing if uses[x.attrs["stream"]] > 1 or _name(x) not in forward or _inputs(x)[6]
    }
    return [node for node in nodes if not (_ratio(node) and node.attrs["stream"] in barred)]


def _saving(b: Emitter, node: Node) -> tuple[Any, ...]:
    """The mask, which queries it blinds, the result, and what else the kernel saves."""
    q, k, v, bias, segments, key, _ = (x and b.tensor(x) for x in _inputs(node))
    mask, blind = _mask(q, k, bias, segments, node.attrs.get("causal", 0))
    y, *rest = b.call(ATTENTION, q, k, v, mask, None, key, **_attributes(node, mask))
    return mask, blind, _blinded(y, blind, node), *rest


def _gradient(b: Emitter, node: Node, mask: Tensor | None, blind: Tensor | None, *saved: Tensor) -> Any:
    dy, q, k, v = map(b.tensor, node.operands[:4])
    inputs = _blinded(dy, blind, node), q, k, v, mask, None, None, None, *saved
    return b.call(ATTENTION_GRAD, *inputs, **_attributes(node, mask))


def _attributes(node: Node, mask: Tensor | None) -> dict[str, Any]:
    heads = node.attrs["heads"]
    scale = attention_scale(node.operands[0].shape[2], heads, node.attrs.get("scale"))
    causal = node.attrs.get("causal", 0) if mask is None else 0
    return {"heads": heads, "scale": scale, "causal": causal, "ratio": _ratio(node), "saves": 1}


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
        rows, columns = (q.builder.constant(np.arange(x.shape[1])) for x in (q, k))
        mask = op.Where(rows[:, None] >= columns, mask, -math.inf)
    if bias is not None:  # only a bias can hide every key from a query
        top = mask.max(-1, keepdims=True)
        blind = top == -math.inf
        mask = op.Where(blind, 0, mask - top)
    if q.dtype in HALVES:  # cuDNN can make NaN of a block of keys that are all infinitely far
        mask = op.Max(mask, _FAR)
    return expand(mask.astype(q.dtype), (q.shape[0], mask.shape[1], q.shape[1], k.shape[1])), blind


def _blinded(x: Tensor, blind: Tensor | None, node: Node) -> Tensor:
    if blind is None:
        return x
    return x.op.Where(blind.swapaxes(1, 2), 0, x.reshape(*x.shape[:2], node.attrs["heads"], -1)).reshape(x.shape)


def _by_head(g: Calls, node: Node, *tensors: Any) -> list[Any]:
    return [g.transpose(g.unflatten(x, 2, [node.attrs["heads"], -1]), 1, 2) for x in tensors]


def _joined(g: Calls, results: Any, position: int) -> Any:
    return g.flatten(g.transpose(g.item(results, position), 1, 2), 2)


def _for_each_head(g: Calls, node: Node, mask: Any) -> Any:
    """As the memory-efficient kernel wants it: with every row aligned."""
    if mask is None:
        return None
    batch, _, queries, keys = _inputs(node)[3].shape
    if keys % _ALIGNMENT:
        mask = g.slice(g.constant_pad_nd(mask, [0, -keys % _ALIGNMENT]), 3, 0, keys)
    return g.expand(mask, [batch, node.attrs["heads"], queries, keys])


def forward(g: Calls, node: Node, *inputs: Any, scale: float, causal: int, ratio: float, **_: Any) -> list[Any]:
    qkv, mask = _by_head(g, node, *inputs[:3]), [*inputs, None][3]
    if g.device.type == "cpu":
        found = g._scaled_dot_product_flash_attention_for_cpu(*qkv, 0.0, bool(causal), attn_mask=mask, scale=scale)
        return [_joined(g, found, 0), g.item(found, 1)]
    if _suits_cudnn(node):
        found = g._scaled_dot_product_cudnn_attention(*qkv, mask, True, ratio, bool(causal), scale=scale)
        seeds = [g.stack([g.item(found, 6), g.item(found, 7)])] if ratio else []
        return [_joined(g, found, 0), g.reshape(g.item(found, 1), node.outputs[1].shape), *seeds]
    mask = _for_each_head(g, node, mask)
    found = g._scaled_dot_product_efficient_attention(*qkv, mask, True, 0.0, bool(causal), scale=scale)
    return [_joined(g, found, 0), g.slice(g.item(found, 1), 2, 0, node.output.shape[1])]


def backward(g: Calls, node: Node, *inputs: Any, scale: float, causal: int, ratio: float, **_: Any) -> list[Any]:
    mask, (y, totals, seeds), queries = inputs[4], inputs[-3:], node.operands[0].shape[1]
    *wide, y = _by_head(g, node, *inputs[:4], y)
    if g.device.type == "cpu":
        how = {"attn_mask": mask, "scale": scale}
        found = g._scaled_dot_product_flash_attention_for_cpu_backward(*wide, y, totals, 0.0, bool(causal), **how)
    elif _suits_cudnn(node):
        saved = y, g.unsqueeze(totals, 3), g.select(seeds, 0, 0), g.select(seeds, 0, 1)
        lengths = None, None, queries, node.operands[2].shape[1]
        found = g._scaled_dot_product_cudnn_attention_backward(
            *wide, *saved, mask, *lengths, ratio, bool(causal), scale=scale
        )
    else:
        unread = g.select(seeds, 0, 0)  # without dropout
        saved = y, g.constant_pad_nd(totals, [0, -queries % 32], math.inf), unread, unread
        arguments = *wide, _for_each_head(g, node, mask), *saved, 0.0, [True, True, True, False], bool(causal)
        found = g._scaled_dot_product_efficient_attention_backward(*arguments, scale=scale)
    return [_joined(g, found, position) for position in range(3)]
