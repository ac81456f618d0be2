"""The operators that are a kernel of their own, as ATen calls."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from stageline.backends.base import entries
from stageline.backends.looping import is_settled
from stageline.backends.torch import attention
from stageline.backends.torch.arrays import has_arithmetic, torch_type
from stageline.backends.torch.calls import FAULT, Calls
from stageline.compiler.plan import Kernel
from stageline.ir.dtypes import is_float
from stageline.ir.graph import Node
from stageline.ir.operators import ACCUMULATE, ATTENTION, ATTENTION_GRAD, PUT, STORE, TAKE
from stageline.ir.slices import slice_ranges

Emit = Callable[..., Any]


@dataclass(frozen=True)
class Template:
    """`emit(g, node, *inputs, **attributes)` gives the node's results, or None if it has written them itself."""

    emit: Emit
    takes: Callable[[Node], bool] = lambda node: True
    accumulate: Emit | None = None  # `(g, node, target, *inputs, dtype)` adds the result to a variable instead


def emit_template(g: Calls, kernel: Kernel) -> None:
    node, last = kernel.nodes[0], kernel.nodes[-1]
    template, inputs = TEMPLATES[node.op], [x and g.argument(x) for x in node.inputs]
    if last.op == ACCUMULATE and template.accumulate:
        template.accumulate(g, node, g.argument(last.operands[0]), *inputs, dtype=last.operands[0].dtype)
    elif (results := template.emit(g, node, *inputs, **node.attrs)) is not None:
        for value, result in zip(node.outputs, results if isinstance(results, list) else [results], strict=False):
            g.copy_(g.argument(value), result)


def absorbs(template: Node, node: Node) -> bool:
    fits = template.op == PUT or (template.op == "MatMul" and len(template.output.shape) == 2)
    return fits and node.op == ACCUMULATE


def _floats(node: Node) -> bool:
    return is_float(node.output.dtype)


def _product(g: Calls, node: Node, a: Any, b: Any) -> None:
    (*batch, depth), shape, y = node.operands[0].shape, node.output.shape, g.argument(node.output)
    if len(node.operands[1].shape) == 2:
        rows = math.prod(batch)
        g.mm(g.reshape(a, [rows, depth]), b, out=g.view(y, [rows, shape[-1]]))
        return
    count = math.prod(shape[:-2])
    a, b = (
        g.reshape(g.expand(x, [*shape[:-2], *value.shape[-2:]]), [count, *value.shape[-2:]])
        for x, value in zip((a, b), node.operands, strict=True)
    )
    g.bmm(a, b, out=g.view(y, [count, *shape[-2:]]))


def _add_product(g: Calls, node: Node, target: Any, a: Any, b: Any, *, dtype: np.dtype) -> None:
    """On a GPU the target's type may be wider than the product's."""
    wider = {} if dtype == node.output.dtype else {"out_dtype": torch_type(dtype)}
    g.addmm(target, a, b, **wider, out=target)


def _rows(g: Calls, node: Node, indices: Any) -> Any:
    """An index out of range is recorded, and row 0 stands in for it."""
    size, fault = entries(node), g.argument(FAULT)
    bad = g.logical_or(g.lt(indices, -size if node.attrs.get("wrap", node.op == PUT) else 0), g.ge(indices, size))
    lowest, highest = (pick(g.masked_fill(indices, g.logical_not(bad), 0)) for pick in (g.amin, g.amax))
    record = g.stack([g.argument(np.array(g.lookup_number(node))), g.where(g.lt(lowest, 0), lowest, highest)])
    g.copy_(fault, g.where(g.logical_and(g.any(bad), g.eq(g.select(fault, 0, 0), 0)), record, fault))
    return g.masked_fill(g.where(g.lt(indices, 0), g.add(indices, size), indices), bad, 0)


def _spread(g: Calls, node: Node, indices: Any, width: int) -> Any:
    return g.expand(g.unsqueeze(_rows(g, node, indices), 2), [*node.operands[1].shape, width])


def _take(g: Calls, node: Node, x: Any, indices: Any, **_: Any) -> Any:
    return g.gather(x, 1, _spread(g, node, indices, node.output.shape[2]))


def _add_rows(g: Calls, node: Node, target: Any, updates: Any, indices: Any, **_: Any) -> None:
    g.scatter_add_(target, 1, _spread(g, node, indices, node.output.shape[2]), updates)


def _put(g: Calls, node: Node, *inputs: Any, size: int) -> None:
    _add_rows(g, node, g.zero_(g.argument(node.output)), *inputs)


def _store(g: Calls, node: Node, target: Any, indices: Any, rows: Any) -> None:
    g.index_put_(target, [g.reshape(_rows(g, node, indices), [-1])], rows)


def _has_rows(node: Node) -> bool:
    return all(x.size for x in (*node.operands, *node.outputs))


def runs_backwards(node: Node) -> bool:
    """Whether a Slice does along some axis, which no strides of PyTorch's can say."""
    return any(taken.step < 0 for taken in slice_ranges(node.operands[0].shape, node.inputs[1:]).values())


def _slice(g: Calls, node: Node, x: Any, *_: Any) -> Any:
    for axis, taken in slice_ranges(node.operands[0].shape, node.inputs[1:]).items():
        rising = taken.positions()[:: 1 if taken.step > 0 else -1]
        x = g.slice(x, axis, rising[0], rising[-1] + 1, min(rising.step, rising[-1] + 1))
        x = x if taken.step > 0 else g.flip(x, [axis])
    return x


def _windows(node: Node) -> tuple[list[int], list[int], list[int], list[int]]:
    """The strides, the dilations, and the padding before and after, of a convolution or a pool."""
    image, grid, attrs = np.array(node.operands[0].shape[2:]), np.array(node.output.shape[2:]), node.attrs
    strides, dilations = (np.array(attrs.get(name) or [1] * len(image)) for name in ("strides", "dilations"))
    before, after = np.reshape(attrs.get("pads") or [0] * 2 * len(image), (2, -1))
    if (mode := attrs.get("auto_pad", "NOTSET")).startswith("SAME"):
        kernel = np.array(attrs.get("kernel_shape") or node.operands[1].shape[2:])
        total = np.maximum((grid - 1) * strides + (kernel - 1) * dilations + 1 - image, 0)
        before = total // 2 if mode == "SAME_UPPER" else total - total // 2
        after = total - before
    return strides.tolist(), dilations.tolist(), before.tolist(), after.tolist()


def _conv(g: Calls, node: Node, x: Any, w: Any, bias: Any = None, *, group: int = 1, **_: Any) -> Any:
    strides, dilations, before, after = _windows(node)
    if before != after:
        x, before = (
            g.constant_pad_nd(x, [n for pair in zip(after, before, strict=True) for n in pair][::-1]),
            [0] * len(before),
        )
    # The last argument keeps cuDNN from rounding float32 to TF32.
    return g._convolution(
        x, w, bias, strides, before, dilations, False, [0] * len(before), group, False, False, True, False
    )


def takes_conv(node: Node) -> bool:
    return _floats(node) and _has_rows(node) and 3 <= len(node.output.shape) <= 5


def _max_pool(g: Calls, node: Node, x: Any, *, kernel_shape: Any, **_: Any) -> list[Any]:
    (strides, dilations, padding, _after), (batch, channels, *image) = _windows(node), node.operands[0].shape
    found = g.max_pool2d_with_indices(x, list(kernel_shape), strides, padding, dilations)
    planes = g.reshape(g.mul(g.arange(batch * channels, device=g.device), math.prod(image)), [batch, channels, 1, 1])
    return [g.item(found, 0), *(g.add(g.item(found, 1), planes) for _ in node.outputs[1:])]


def _takes_max_pool(node: Node) -> bool:
    if not (takes_conv(node) and len(node.output.shape) == 4) or any(
        map(node.attrs.get, ("ceil_mode", "storage_order"))
    ):
        return False
    *_, before, after = _windows(node)
    return before == after and all(2 * n <= size for n, size in zip(before, node.attrs["kernel_shape"], strict=True))


def _range(g: Calls, node: Node, start: Any, limit: Any, step: Any, **_: Any) -> Any:
    steps = g.arange(node.output.size, device=g.device, dtype=torch_type(node.output.dtype))
    return g.add(g.mul(steps, step), start)


def _running_sum(g: Calls, node: Node, x: Any, *_: Any, **__: Any) -> Any:
    return g.cumsum(x, node.operands[1].number)


def _triangle(g: Calls, node: Node, x: Any, *diagonal: Any, upper: int = 1) -> Any:
    return (g.triu if upper else g.tril)(x, node.operands[1].number if diagonal else 0)


def _plain(node: Node) -> bool:
    """It has numbers to compute with, and no option that its template lacks."""
    return (
        has_arithmetic(node.output.dtype)
        and is_settled(node)
        and not any(map(node.attrs.get, ("exclusive", "reverse")))
    )


TEMPLATES = {
    "MatMul": Template(_product, _floats, _add_product),
    ATTENTION: Template(attention.forward),
    ATTENTION_GRAD: Template(attention.backward),
    TAKE: Template(_take, _has_rows),
    PUT: Template(_put, _has_rows, _add_rows),
    STORE: Template(_store),
    "Slice": Template(_slice, is_settled),
    "Concat": Template(lambda g, node, *parts, axis: g.cat(list(parts), axis)),
    "Conv": Template(_conv, takes_conv),
    "MaxPool": Template(_max_pool, _takes_max_pool),
    "Range": Template(_range, _plain),
    "CumSum": Template(_running_sum, _plain),
    "Trilu": Template(_triangle, _plain),
}
