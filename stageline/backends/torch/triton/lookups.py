"""Take, Put and Store, which touch only the rows that are looked up."""

import math

import numpy as np
import triton
import triton.language as tl

from stageline.backends.base import entries
from stageline.backends.torch.calls import FAULT
from stageline.backends.torch.triton.launches import Launch, power_of_two, tiles
from stageline.compiler.plan import Kernel, Program
from stageline.ir.operators import ACCUMULATE, PUT, STORE, TAKE

_TILE = 1024


def takes(kernel: Kernel) -> bool:
    """Every GPU adds atomically only in some types."""
    node = kernel.nodes[0]
    return node.op != PUT or node.output.dtype.name in ("float16", "float32", "float64", "int32", "int64")


def lookup_launches(kernel: Kernel, program: Program, number: int) -> list[Launch]:
    """`number` names the node in the device's record of a bad index."""
    node, last = kernel.nodes[0], kernel.nodes[-1]
    if node.op == TAKE:
        (table, indices), rows = node.operands, node.output
    elif node.op == STORE:
        table, indices, rows = node.operands
    else:
        (rows, indices), table = node.operands, last.operands[0] if last.op == ACCUMULATE else node.output
    width = math.prod(rows.shape[1 if node.op == STORE else 2 :])
    strides = [(0, width, 1) if node.op == STORE else program.view(x).strides for x in (table, rows)]
    side = min(power_of_two(width), _TILE)
    height = min(_TILE // side, power_of_two(indices.size))
    arrays = table, strides[0], rows, strides[1], indices, program.view(indices).strides
    arguments = *arrays, FAULT, np.array(number), indices.size, indices.shape[1], entries(node), width
    options = {"OP": node.op, "WRAP": bool(node.attrs.get("wrap", node.op == PUT)), "HEIGHT": height, "WIDTH": side}
    launch = Launch(look_up, tiles(indices.size, height) * tiles(width, side), arguments, options)
    if last.op != PUT:
        return [launch]
    return [Launch(clear, tiles(table.size, _TILE), (table, table.size), {"WIDTH": _TILE}), launch]


_TAKE, _PUT = tl.constexpr(TAKE), tl.constexpr(PUT)


@triton.jit
def clear(x: tl.tensor, size: tl.tensor, WIDTH: tl.constexpr) -> None:
    at = tl.program_id(0).to(tl.int64) * WIDTH + tl.arange(0, WIDTH)
    tl.store(x + at, 0, at < size)


@triton.jit
def look_up(
    table: tl.tensor,
    table_strides: tl.tuple,
    rows: tl.tensor,
    rows_strides: tl.tuple,
    indices: tl.tensor,
    indices_strides: tl.tuple,
    fault: tl.tensor,
    number: tl.tensor,
    count: tl.tensor,
    per_table: tl.tensor,
    size: tl.tensor,
    width: tl.tensor,
    OP: tl.constexpr,
    WRAP: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """An index out of range would end the whole process. So it is recorded, and row 0 stands in for it."""
    along = tl.cdiv(width, WIDTH)
    row = (tl.program_id(0) // along).to(tl.int64) * HEIGHT + tl.arange(0, HEIGHT)
    j = (tl.program_id(0) % along).to(tl.int64) * WIDTH + tl.arange(0, WIDTH)[None, :]
    batch, place = row // per_table, row % per_table
    given = tl.load(indices + batch * indices_strides[0] + place * indices_strides[1], row < count, 0).to(tl.int64)
    index = tl.where(given < 0, given + size, given) if WRAP else given
    bad = (index < 0) | (index >= size)
    if tl.max(bad.to(tl.int32)) > 0:
        wrong = tl.where(bad, given, 0)
        earlier = tl.atomic_cas(fault, tl.zeros([], tl.int64), tl.load(number))
        tl.store(fault + 1, tl.where(tl.min(wrong) < 0, tl.min(wrong), tl.max(wrong)), earlier == 0)
    in_table = (
        table + (batch * table_strides[0] + tl.where(bad, 0, index) * table_strides[1])[:, None] + j * table_strides[2]
    )
    in_rows = rows + (batch * rows_strides[0] + place * rows_strides[1])[:, None] + j * rows_strides[2]
    inside = (row[:, None] < count) & (j < width)
    if OP == _TAKE:
        tl.store(in_rows, tl.load(in_table, inside), inside)
    elif OP == _PUT:
        tl.atomic_add(in_table, tl.load(in_rows, inside), inside, sem="relaxed")
    else:
        tl.store(in_table, tl.load(in_rows, inside), inside)
