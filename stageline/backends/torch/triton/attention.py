"""Attention on a GPU: which nodes its kernels take, and how they are launched."""

from typing import Any, NamedTuple

import numpy as np
import triton.language as tl

from stageline.backends.torch.attention import Fused
from stageline.backends.torch.triton import attention_kernels as kernels
from stageline.backends.torch.triton.attention_kernels import Rows, Scores
from stageline.backends.torch.triton.launches import Launch, Scratch, is_huge, power_of_two, tiles
from stageline.builder.emitter import Emitter
from stageline.compiler.plan import Program
from stageline.compiler.views import View
from stageline.ir.dtypes import FLOAT32, HALF_FLOATS, INT32, INT64, UINT32
from stageline.ir.graph import Node, Shape, Value
from stageline.ir.operators import ATTENTION, ATTENTION_GRAD
from stageline.ops.attention import attention_inputs, attention_scale, real_count
from stageline.ops.helpers import counting
from stageline.ops.random import drop_threshold
from stageline.ops.tensor import Tensor

_MOST_BYTES = 512  # of one head of one token. Tiles of wider ones do not fit in every GPU's shared memory.
_FILLERS = 128  # programs that share out the rows which fill packed ones up
_BIAS = 3  # its position among the inputs


class Tiling(NamedTuple):
    BLOCK: int  # the tokens that a program has
    STEP: int  # those of the other side that it takes at a time
    num_warps: int
    num_stages: int


# For the forward kernel, the queries' gradient and the keys', by the most bytes of a head.
TILINGS = {
    128: (Tiling(64, 64, 4, 3), Tiling(64, 64, 4, 3), Tiling(64, 64, 4, 3)),
    256: (Tiling(64, 32, 4, 2), Tiling(64, 32, 4, 2), Tiling(64, 32, 4, 2)),
    512: (Tiling(32, 16, 4, 1), Tiling(32, 16, 4, 1), Tiling(32, 16, 4, 1)),
}


def _head_bytes(node: Node) -> int:
    q, _, v, *_ = attention_inputs(node)
    return max(power_of_two(max(q.shape[2], v.shape[2]) // node.attrs["heads"]), 16) * q.dtype.itemsize


def takes(node: Node) -> bool:
    qkv = attention_inputs(node)[:3]
    fits = _head_bytes(node) <= _MOST_BYTES and not is_huge(*(x.shape[1] * x.shape[2] for x in qkv))
    return qkv[0].dtype in (FLOAT32, *HALF_FLOATS) and all(x.size for x in qkv) and fits


def reads(node: Node, position: int, view: View) -> bool:
    position -= node.op == ATTENTION_GRAD
    if position > _BIAS or is_huge(view.base.size):
        return False
    return position == _BIAS or view.strides[2] == 1


def _saving(b: Emitter, node: Node) -> tuple[Any, ...]:
    q, k, v, bias, segments, key, numbers, *places = (x and b.tensor(x) for x in attention_inputs(node))
    if padded := node.attrs.get("padded"):
        asking = _with_starts(places[0], *padded[:2])
        alike = places[0].value is places[1].value and padded[1] == padded[2]
        places = [asking, asking if alike else _with_starts(places[1], *padded[::2])]
    given = bias, None if segments is None else _spans(segments), key, numbers, *places
    return *b.call(ATTENTION, q, k, v, *given, **node.attrs, saves=2), *given


def _gradient(b: Emitter, node: Node, y: Tensor, tops: Tensor, shares: Tensor, *given: Any) -> Any:
    inputs = *map(b.tensor, node.operands[:4]), *given, y, tops, shares
    return b.call(ATTENTION_GRAD, *inputs, **node.attrs, saves=2)


def _spans(segments: Tensor) -> Tensor:
    """Names for the same segments that say where each lies: its first place, plus 2^32 times its last."""
    op, length = segments.op, segments.shape[1]
    same, places = segments[:, :, None] == segments[:, None, :], counting(segments, length, INT32)
    first, last = op.Where(same, places, 2**31 - 1).min(-1), op.Where(same, places, 0).max(-1)
    return first.astype(INT64) + last.astype(INT64) * 2**32


def _with_starts(places: Tensor, batch: int, length: int) -> Tensor:
    """Where each row of the padded batch starts among the packed tokens, where the last ends, and then the places."""
    starts = (places < counting(places, batch + 1)[:, None] * length).astype(INT64).sum(1, keepdims=True)
    return places.op.Concat(places.op.Min(starts.reshape(1, batch + 1), real_count(places)), places, axis=1)


FUSED = Fused(takes, _saving, _gradient, reads)


def attention_workspace(node: Node) -> int:
    return node.operands[-1].nbytes if node.op == ATTENTION_GRAD else 0


def attention_launches(node: Node, program: Program) -> list[Launch]:
    heads, (q, k, v, *_, query_places, key_places) = node.attrs["heads"], attention_inputs(node)
    batch, queries, keys = _padded(node)
    tilings = TILINGS[min(size for size in TILINGS if size >= _head_bytes(node))]

    def rows(x: Value) -> Rows:
        width, (batch_stride, stride, _) = x.shape[2] // heads, program.view(x).strides
        widths = tl.constexpr(width), tl.constexpr(max(power_of_two(width), 16))
        return Rows(x, 0 if query_places else batch_stride, stride, *widths)

    def filling(x: Value, places: Value | None) -> list[Launch]:
        """A result's is copies of its last real row, and a gradient's is zeros."""
        options = {"COPY": node.op == ATTENTION, "WIDTH": power_of_two(x.shape[2])}
        return [Launch(kernels.fill, _FILLERS, (x, places, batch, *x.shape[1:]), options)] if places else []

    def launch(function: Any, tiling: Tiling, length: int, wide: tuple[Value, ...], *saved: Any) -> Launch:
        programs = batch * heads * tiles(length, tiling.BLOCK)
        arguments = *map(rows, wide), *saved, _scores(node, program, max(tiling.BLOCK, tiling.STEP))
        return Launch(function, programs, arguments, tiling._asdict())

    if node.op == ATTENTION:
        y, *saved = node.outputs
        return [launch(kernels.forward, tilings[0], queries, (q, k, v, y), *saved), *filling(y, query_places)]
    dy, (y, tops, shares), (dq, dk, dv) = node.operands[0], node.operands[-3:], node.outputs
    kept = tops, shares, Scratch(tops.shape, FLOAT32)
    return [
        launch(kernels.queries_gradient, tilings[1], queries, (q, k, v, y, dy, dq), *kept),
        launch(kernels.keys_gradient, tilings[2], keys, (q, k, v, dy, dk, dv), *kept),
        *filling(dq, query_places),
        *filling(dk, key_places),
        *filling(dv, key_places),
    ]


def _padded(node: Node) -> Shape:
    q, k, *_ = attention_inputs(node)
    return node.attrs.get("padded") or (*q.shape[:2], k.shape[1])


def _scores(node: Node, program: Program, block: int) -> Scores:
    q, _, _, bias, spans, key, numbers, query_places, key_places = attention_inputs(node)
    attrs, (batch, queries, keys), width = node.attrs, _padded(node), q.shape[2]
    strides = program.view(bias).broadcast((batch, attrs["heads"], queries, keys)).strides if bias else (0,) * 4
    ratio = attrs.get("ratio", 0.0) if key else 0.0
    return Scores(
        batch=batch,
        heads=attrs["heads"],
        queries=queries,
        keys=keys,
        scale=float(attention_scale(width, attrs["heads"], attrs.get("scale"))),
        bias=bias,
        bias_batch_stride=strides[0],
        bias_head_stride=strides[1],
        bias_query_stride=strides[2] or None,
        bias_key_stride=strides[3],
        spans=spans,
        key=key if ratio else None,
        stream=np.array([attrs["stream"], drop_threshold(ratio)], UINT32) if ratio else None,
        gain=1 / (1 - ratio),
        numbers=numbers,
        query_places=query_places,
        key_places=key_places,
        CAUSAL=tl.constexpr(bool(attrs.get("causal"))),
        RAGGED=tl.constexpr(bool(queries % block or keys % block or query_places)),
        IN_STEP=tl.constexpr(query_places is key_places),
    )
