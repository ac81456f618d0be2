"""Quantised operators: loops for the rounding, and the templates for products."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from stageline.backends.native.calls import Call, threads_for
from stageline.backends.native.templates import Template, source_of
from stageline.compiler.lowering.cost import PER_ELEMENT
from stageline.compiler.plan import Kernel, Program
from stageline.ir.dtypes import FLOAT32, INT32
from stageline.ir.graph import Node, Value
from stageline.ir.operators import INTEGER_PRODUCT, QUANTISED_PRODUCT
from stageline.ops.helpers import expand
from stageline.ops.quantised import BYTES, codes_as_floats, dequantised, is_whole
from stageline.ops.rules import Rules
from stageline.ops.tables import DEFINITIONS
from stageline.ops.tensor import Tensor

rule = QUANTISING = Rules()

_WORKSPACE = 4 * (258 * 192 + 64 * 272)  # a packed block, and the floats of one panel


@rule("QuantizeLinear")
def quantise(y: Tensor, x: Tensor, *factors: Any, **attrs: Any) -> Tensor | None:
    codes = codes_as_floats(x, y.dtype, *factors, **attrs)
    return None if codes is None else codes.astype(y.dtype)


@rule("DequantizeLinear")
def dequantise(y: Tensor, codes: Tensor, *factors: Any, **attrs: Any) -> Tensor | None:
    return dequantised(codes, *factors, **attrs) if y.dtype == FLOAT32 and is_whole(codes.dtype) else None


@rule("DynamicQuantizeLinear")
def quantise_to_own_range(y: Tensor, x: Tensor) -> list[Tensor] | None:
    if 0 in x.shape:
        return None
    low, high = x.op.Min(x.min(), 0), x.op.Max(x.max(), 0)
    scale = x.op.Where(low == high, 1, (high - low) / 255)
    zero = x.op.Round(x.op.Clip(-low / scale, 0, 255))
    return [codes_as_floats(x, y.dtype, scale, zero).astype(y.dtype), scale, zero.astype(y.dtype)]


@rule("MatMulInteger")
def integer_product(y: Tensor, x: Tensor, w: Tensor, *given: Tensor | None) -> Tensor | None:
    zero, zeros = (
        y.builder.constant(0, INT32) if each is None else each.astype(INT32) for each in (*given, None, None)[:2]
    )
    if w.ndim != 2 or zero.value.size != 1 or zeros.shape not in ((), (1,), w.shape[1:]) or 0 in (*x.shape, *w.shape):
        return None
    return y.builder.call(INTEGER_PRODUCT, x, w, zero, expand(zeros, w.shape[1:])) if x.dtype in BYTES else None


@rule(QUANTISED_PRODUCT)
def in_integers(y: Tensor, *inputs: Tensor, **attrs: Any) -> Tensor | None:
    return DEFINITIONS[QUANTISED_PRODUCT](*inputs, **attrs) if attrs["rounds"] else None


def _flip(codes: Value) -> int:
    return 128 * (codes.dtype == np.int8)


def _threads(node: Node, available: int) -> int:
    return threads_for(node.output.size * node.operands[0].shape[-1] + PER_ELEMENT * node.operands[1].size, available)


def _dequantising(kernel: Kernel, program: Program, threads: int) -> Call:
    node, last = kernel.nodes[0], kernel.nodes[-1]
    (x, codes, scales, zeros), attrs, width = node.operands, node.attrs, node.output.shape[-1]
    addend = None if last is node else next(each for each in last.operands if each is not node.output)
    arguments: list[Any] = list(map(program.view, node.operands))
    arguments += [program.view(addend), 0 if addend.size == width else width, 0] if addend else [0, 0, 0]
    arguments += [program.view(last.output), math.prod(x.shape[:-1]), codes.shape[0], attrs["columns"]]
    arguments += [attrs["transposed"], attrs["bits"], _flip(codes), codes.shape[1], *attrs["block"]]
    arguments += [scales.shape[1], zeros.size > 1]
    source = source_of(FLOAT32, "blas.h", "product.h", "thin.h", "dequantising.c")
    return Call(source, "dequantising", arguments, _threads(node, threads), _room(node))


def _room(node: Node) -> int:
    """Four rows of x may be rearranged in it."""
    return max(_WORKSPACE, 20 * (node.operands[1].shape[1] + 64) * 8 // node.attrs["bits"])


def _adds(nodes: Sequence[Node], node: Node) -> bool:
    """A bias, or an array like the result."""
    result = nodes[0].output
    others = [x for x in node.operands if x is not result]
    return len(nodes) == len(others) == 1 and node.op == "Add" and others[0].shape in (result.shape, result.shape[-1:])


def _integers(kernel: Kernel, program: Program, threads: int) -> Call:
    (node,), (x, w, *_) = kernel.nodes, kernel.nodes[0].operands
    arguments: list[Any] = [*map(program.view, (*node.operands, node.output)), math.prod(x.shape[:-1]), *w.shape[::-1]]
    source = source_of(FLOAT32, "blas.h", "product.h", "integers.c")
    return Call(source, "integer_product", [*arguments, _flip(x), _flip(w)], _threads(node, threads), _WORKSPACE)


QUANTISED = {
    QUANTISED_PRODUCT: Template(lambda node: True, lambda *_: False, _dequantising, finishes=_adds, workspace=_room),
    INTEGER_PRODUCT: Template(lambda node: True, lambda *_: False, _integers, workspace=lambda node: _WORKSPACE),
}
