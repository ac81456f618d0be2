"""The kernels that are written out in c/: which nodes each takes, which strides it reads, and its arguments."""

import ctypes
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from stageline.backends.native.blas import LARGE, gemm_address, is_faster
from stageline.backends.native.calls import C_TYPES, Call, threads_for
from stageline.backends.native.toolchain import c_file, find_toolchain
from stageline.compiler.lowering.cost import PER_ELEMENT
from stageline.compiler.plan import Kernel, Program
from stageline.compiler.views import View, coalesce
from stageline.ir.dtypes import FLOAT32, FLOAT64, HALF_FLOATS, INT64
from stageline.ir.graph import Node, viewed_through
from stageline.ir.operators import ACCUMULATE, ATTENTION, ATTENTION_GRAD, PUT, STORE, TAKE, VIEWS
from stageline.ir.sizes import capacity, computed, is_open, room
from stageline.ops.attention import attention_inputs, attention_scale
from stageline.ops.markers import adds
from stageline.ops.random import drop_threshold

_BLAS_LIMIT = 2**31
_WORTH_TRANSPOSING = 4096  # elements
_SPARSE = 8  # times as many elements in a table as are taken from it
_PAIRS = ("__AVX512BF16__", "__ARM_FEATURE_BF16_VECTOR_ARITHMETIC")
_WIDEST_PANEL = 64  # columns, on any processor


@dataclass(frozen=True)
class Template:
    takes: Callable[[Node], bool]
    reads: Callable[[Node, int, View], bool]
    call: Callable[[Kernel, Program, int], Call]
    absorbs: Callable[[Node, Node], bool] = lambda template, node: False
    finishes: Callable[[Sequence[Node], Node], bool] = lambda nodes, node: False
    workspace: Callable[[Node], int] = lambda node: 0


def source_of(dtype: np.dtype, *files: str) -> str:
    return "\n".join([f"typedef {C_TYPES[dtype]} real;", *map(c_file, files)])


def products_source() -> str:
    """All that uses the register tiles is one library, so that they are compiled once."""
    return source_of(FLOAT32, "blas.h", "product.h", "thin.h", "matmul.c", "attention.c", "transposing.c")


def panel_width() -> int:
    """In columns. It follows from this processor's vectors."""
    toolchain = find_toolchain()
    assert toolchain
    return ctypes.c_int64.in_dll(toolchain.library(products_source()), "panel_width").value


def _panels(depth: int, columns: int) -> int:
    """No fewer floats than c/product.h packs a matrix into."""
    return (depth + 2) * (columns + _WIDEST_PANEL) + 16


def _product_workspace(node: Node) -> int:
    """A block of one operand, and one of the other's rows. A transposed result swaps the two."""
    *rows, columns = map(room, node.output.shape)
    depth, longer = min(room(node.operands[0].shape[-1]), 256), max(math.prod(rows), columns)
    return 4 * (_panels(depth, min(longer, 192)) + (depth + 3) * (min(longer, 1026) + 12))


def _target(kernel: Kernel, program: Program) -> tuple[View, bool]:
    """Where the result goes, and whether it is added to what is there."""
    last = kernel.nodes[-1]
    return (program.view(last.operands[0]), adds(last)) if last.op == ACCUMULATE else (View.of(last.output), False)


def _matrix(view: View) -> list[Any] | None:
    """The last two axes as c/blas.h's Matrix, if BLAS can read them."""
    (rows, columns), (down, across) = view.shape[-2:], view.strides[-2:]
    for transposed, (count, length, lead, step) in enumerate(
        [(rows, columns, down, across), (columns, rows, across, down)]
    ):
        if not rows * columns or count == 1:
            lead = length or 1
        if (step == 1 or length == 1 or not rows * columns) and length <= lead < _BLAS_LIMIT:
            return [view, lead, transposed]
    return None


def _takes_product(node: Node) -> bool:
    return node.output.dtype in (FLOAT32, FLOAT64) and max(room(x.size) for x in node.operands) < _BLAS_LIMIT


def _gemm(dtype: np.dtype, sizes: tuple[int, ...]) -> int:
    """The address of BLAS's product, or 0 for our own tiles."""
    if dtype != FLOAT32 or sizes[-1] == 0:
        return gemm_address(dtype)
    if min(map(capacity, sizes)) < LARGE or not is_faster(products_source()):
        return 0
    return computed(_if_large, gemm_address(dtype), *sizes)


def _if_large(address: int, *sizes: int) -> int:
    return address if min(sizes) >= LARGE else 0


def _goes_in_pairs(product: Node) -> bool:
    """Whether both operands are bfloat16s that were only widened, and the processor multiplies those."""
    makers = [viewed_through(x, (*VIEWS, "Identity")).producer for x in product.operands]
    widened = all(x and x.op == "Cast" and x.operands[0].dtype.name == "bfloat16" for x in makers)
    if not widened or product.output.dtype != FLOAT32 or product.operands[0].shape[-1] == 0:
        return False
    toolchain = find_toolchain()
    assert toolchain
    return toolchain.defines("PLAIN_PAIRS") or (toolchain.defines(*_PAIRS) and not toolchain.defines("LANES"))


def _matmul(kernel: Kernel, program: Program, threads: int) -> Call:
    node, last = kernel.nodes[0], kernel.nodes[-1]
    z, accumulate = _target(kernel, program)
    batch = z.shape[:-2]
    x, y = (program.view(value) for value in node.operands)
    x, y = (view.broadcast(batch + view.shape[-2:]) for view in (x, y))
    others = [program.view(value).broadcast(z.shape) for value in last.operands if value is not node.output]
    addend = others[0] if last.op == "Add" else z

    # When every entry of the batch has the same y, the batch is just more rows.
    rows = math.prod(z.shape[:-1])
    folded = [view.reshaped((rows, view.shape[-1])) for view in (x, z, addend)]
    flat = [view for view in folded if view]
    if not any(y.strides[:-2]) and rows < _BLAS_LIMIT and len(flat) == 3 and _matrix(flat[0]) and _matrix(flat[1]):
        (x, z, addend), y, batch = flat, replace(y, shape=y.shape[-2:], strides=y.strides[-2:]), ()

    sizes, strides = coalesce(batch, [view.strides[:-2] for view in (x, y, z, addend)])
    dtype, sizes_of_one = node.output.dtype, (*z.shape[-2:], x.shape[-1])
    packed, in_pairs = y.base.is_packed, _goes_in_pairs(node)
    arguments = [0 if packed or in_pairs else _gemm(dtype, sizes_of_one), *sizes_of_one, accumulate, packed]
    arguments += [part for view in (x, y, z) for part in _matrix(view) or ()]
    arguments += [addend if last.op == "Add" else 0, *addend.strides[-2:], len(sizes)]
    arguments += [number for axis in zip(sizes, *strides, strict=True) for number in axis]
    work = node.output.size * x.shape[-1] + PER_ELEMENT * node.operands[1].size
    source = products_source() if dtype == FLOAT32 else source_of(dtype, "blas.h", "matmul.c")
    if in_pairs:
        source = source_of(FLOAT32, "blas.h", "pairs.h", "product.h", "pairs.c", "matmul.c")
    return Call(source, "matmul", arguments, threads_for(work, threads), _product_workspace(node))


def transposing(kernel: Kernel, program: Program, threads: int) -> Call | None:
    """For a loop that only copies or accumulates, and would take a line of the cache for each element."""
    node = kernel.nodes[0]
    if len(kernel.nodes) > 1 or node.op not in ("Identity", ACCUMULATE) or node.operands[0].dtype != FLOAT32:
        return None
    source, (target, accumulate) = program.view(node.operands[-1]), _target(kernel, program)
    sizes, (reads, writes) = coalesce(source.shape, [source.strides, target.strides])
    if capacity(node.operands[0].size) < _WORTH_TRANSPOSING or 1 not in reads or 1 not in writes or 0 in writes:
        return None
    column, row = reads.index(1), writes.index(1)
    if row == column or capacity(sizes[row]) < 3 or capacity(sizes[column]) < 4:
        return None
    batch = [axis for n, axis in enumerate(zip(sizes, reads, writes, strict=True)) if n not in (row, column)]
    arguments: list[Any] = [
        source,
        target,
        sizes[row],
        sizes[column],
        reads[row],
        writes[column],
        accumulate,
        len(batch),
    ]
    arguments += [number for axis in batch for number in axis]
    return Call(products_source(), "transposing", arguments, threads_for(PER_ELEMENT * math.prod(sizes), threads))


def _padded(node: Node) -> tuple[int, ...]:
    """The rows of the batch, and the queries and keys in each."""
    q, k, *_ = attention_inputs(node)
    return node.attrs.get("padded") or (*q.shape[:2], k.shape[1])


def _attention_reads(node: Node, position: int, view: View) -> bool:
    role = position - (node.op == ATTENTION_GRAD)
    return role == 3 or (role < 3 and view.strides[2] == 1 and view.shape[2] <= view.strides[1] < _BLAS_LIMIT)


def _attention(kernel: Kernel, program: Program, threads: int) -> Call:
    (node,), backward = kernel.nodes, kernel.nodes[0].op == ATTENTION_GRAD
    q, k, v, bias, segments, key, numbers, *places = (value and program.view(value) for value in attention_inputs(node))
    heads, ratio = node.attrs["heads"], node.attrs.get("ratio", 0.0)
    (batch, queries, keys), width = _padded(node), q.shape[2]
    arguments = [batch, heads, queries, keys, width // heads, v.shape[2] // heads]
    arguments += [node.attrs.get("causal", 0), node.attrs.get("window", 0), _query_block(node)]
    arguments += [float(attention_scale(width, heads, node.attrs.get("scale"))), 1 / (1 - ratio) if key else 1.0]
    arguments += [drop_threshold(ratio), node.attrs.get("stream", 0), key or 0, numbers or 0, segments or 0]
    arguments += [places[0] or 0, places[1] or 0, q.shape[1], k.shape[1]]
    arguments += [bias, *bias.broadcast((batch, heads, queries, keys)).strides] if bias else [0] * 5
    for view in (q, k, v, *map(program.view, node.operands[:backward]), *map(View.of, node.outputs)):
        arguments += [view, view.strides[0], max(view.strides[1], view.shape[2])]
    function, workspace = "attention_gradient" if backward else "attention", _attention_workspace(node)
    work = q.shape[0] * q.shape[1] * keys * (width + v.shape[2]) * (2 + 3 * backward) // 2
    threads = threads_for(work, computed(min, threads, batch * heads))
    return Call(products_source(), function, arguments, threads, workspace)


def _query_block(node: Node) -> int:
    """Whole tiles of rows: as many as keep the scores in the cache, and few where a block skips what it cannot see."""
    return 66 if node.attrs.get("causal") or node.attrs.get("window") else computed(_block_for, _padded(node)[2])


def _block_for(keys: int) -> int:
    return 132 if keys <= 256 else 66


def _attention_workspace(node: Node) -> int:
    _, k, v, *_ = attention_inputs(node)
    keys, size = room(_padded(node)[2]), max(k.shape[2], v.shape[2]) // node.attrs["heads"]
    block = _block_for(1) if is_open(_padded(node)[2:]) else _query_block(node)
    scores = (2 * block + 1) * (keys + _WIDEST_PANEL + 32) + block + 16
    return 4 * (scores + 2 * _panels(size, keys) + _panels(keys, size) + _panels(block, size))


def _takes_attention(node: Node) -> bool:
    q, k, v, _, segments, *_ = attention_inputs(node)
    sized = all(x.size and max(map(room, x.shape)) < _BLAS_LIMIT for x in (q, k, v))
    return q.dtype == FLOAT32 and sized and (segments is None or segments.dtype == INT64)


def _indexing(kernel: Kernel, program: Program, threads: int) -> Call:
    node = kernel.nodes[0]
    (given, indices), (result, accumulate) = map(program.view, node.operands), _target(kernel, program)
    table, rows = (given, result) if node.op == TAKE else (result, given)
    arguments: list[Any] = [*table.shape[:2], *rows.shape[1:], node.attrs.get("wrap", 1), accumulate, table.strides[2]]
    arguments += [indices, *indices.strides, table, *table.strides[:2], rows, *rows.strides[:2]]
    work = PER_ELEMENT * math.prod((rows if accumulate else result).shape)
    function = "take" if node.op == TAKE else "put"
    return Call(source_of(node.output.dtype, "indexing.c"), function, arguments, threads_for(work, threads))


def _store(kernel: Kernel, program: Program, threads: int) -> Call:
    table, indices, rows = map(program.view, kernel.nodes[0].operands)
    width = math.prod(table.shape[1:])
    arguments: list[Any] = [1, table.shape[0], rows.shape[0], width, 0, 0, 1]
    arguments += [indices, 0, 1, table, 0, width, rows, 0, width]
    return Call(source_of(table.base.dtype, "indexing.c"), "store", arguments, 1)


def _concat(kernel: Kernel, program: Program, threads: int) -> Call:
    (node,) = kernel.nodes
    result, axis = View.of(node.output), node.attrs["axis"]
    parts = [program.view(value) for value in node.operands if value.size]
    arguments: list[Any] = [len(parts)]
    for part in parts:
        target = replace(result, shape=part.shape)
        sizes, steps = coalesce(part.shape, [part.strides, target.strides])
        axes = list(zip(sizes, *steps, strict=True)) or [(1, 1, 1)]
        arguments += [part, target, len(axes), *(number for each in axes for number in each)]
        result = replace(result, offset=result.offset + part.shape[axis] * result.strides[axis])
    work = PER_ELEMENT * node.output.size
    return Call(source_of(node.output.dtype, "joining.c"), "concat", arguments, threads_for(work, threads))


def _running_sum(kernel: Kernel, program: Program, threads: int) -> Call:
    (node,) = kernel.nodes
    x, y, shape = program.view(node.operands[0]), View.of(node.output), node.output.shape
    axis = node.operands[1].number % len(shape)
    arguments: list[Any] = [x, y, math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])]
    arguments += [node.attrs.get("exclusive", 0), node.attrs.get("reverse", 0)]
    work = PER_ELEMENT * node.output.size
    return Call(source_of(node.output.dtype, "joining.c"), "running_sum", arguments, threads_for(work, threads))


_ATTENTION = Template(_takes_attention, _attention_reads, _attention, workspace=_attention_workspace)


def _reads_rows(node: Node, view: View) -> bool:
    """A few rows are taken from a transposed table as it lies. For many, it pays to transpose it first."""
    few = node.op == TAKE and capacity(node.output.size) * _SPARSE < capacity(node.operands[0].size)
    return few or view.shape[2] == 1 or view.strides[2] == 1


_INDEXING = Template(
    takes=lambda node: node.output.dtype in C_TYPES,
    reads=lambda node, position, view: position == 1 or _reads_rows(node, view),
    call=_indexing,
    absorbs=lambda template, node: template.op == PUT and node.op == ACCUMULATE,
)
BASIC = {
    "MatMul": Template(
        takes=_takes_product,
        reads=lambda node, position, view: _matrix(view) is not None,
        call=_matmul,
        absorbs=lambda product, node: (
            node.op == ACCUMULATE or (node.op == "Add" and node.output.shape == product.output.shape)
        ),
        workspace=_product_workspace,
    ),
    ATTENTION: _ATTENTION,
    ATTENTION_GRAD: _ATTENTION,
    "Concat": Template(lambda node: True, lambda node, position, view: True, _concat),
    "CumSum": Template(
        takes=lambda node: node.operands[1].number is not None and node.output.dtype not in HALF_FLOATS,
        reads=lambda node, position, view: False,
        call=_running_sum,
    ),
    TAKE: _INDEXING,
    PUT: _INDEXING,
    STORE: Template(lambda node: True, lambda node, position, view: False, _store),
}
