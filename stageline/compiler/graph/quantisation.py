"""Finding the products and the rounding that a quantiser has spelt out in integers, where no gradient could pass."""

from collections import defaultdict
from typing import Any

import numpy as np

from stageline.compiler.graph.rewriting import rewrite
from stageline.compiler.plan import Request
from stageline.frontend.obstacles import is_quantised, refusal
from stageline.ir import protos
from stageline.ir.dtypes import FLOAT32
from stageline.ir.graph import Graph, Node, Value, ancestors, descendants
from stageline.ir.operators import QUANTISED_PRODUCT
from stageline.ops.helpers import made_by
from stageline.ops.quantised import by_columns, codes_as_floats, constants, dequantised, quantised_product
from stageline.ops.rules import Rules
from stageline.ops.tables import SIMPLIFY
from stageline.ops.tensor import Tensor

rule = _PATTERNS = Rules()

_SIGNS = ("DynamicQuantizeLinear", "DequantizeLinear", QUANTISED_PRODUCT)
_NARROW = {"int4": np.int8, "uint4": np.uint8, "int2": np.int8, "uint2": np.uint8}  # they have a byte each in NumPy


def recognise_quantised(graph: Graph, request: Request) -> None:
    if not any(node.op in _SIGNS for node in graph.nodes):
        return
    gemm = Rules({"Gemm": SIMPLIFY["Gemm"]})
    rewrite(graph, _PATTERNS, gemm, merge=False)
    rewrite(graph, Rules({"DequantizeLinear": _as_floats}), merge=False)
    for node in graph.nodes:
        if node.op == QUANTISED_PRODUCT and request.padding == "skip":
            node.attrs = node.attrs | {"any_rows": 1}


def check_gradients_pass(graph: Graph, request: Request, loss: Value) -> None:
    """What is still in integers would stop a gradient without a word."""
    suspects = [(node, op) for node in graph.nodes for op in _operators(node) if is_quantised(op)]
    if not suspects:
        return
    between = descendants(graph.nodes, [graph.inputs[name] for name in request.trainable]) & set(ancestors([loss]))
    found = defaultdict(list)
    for node, op in suspects:
        if not between.isdisjoint(node.outputs):
            found[op].append(node.name)
    if found:
        raise refusal(found, "Or name in `trainable` only weights that come after these nodes.")


def _operators(node: Node) -> list[str]:
    return [node.op, *(protos.full_name(x) for body in node.bodies for x in protos.all_nodes(body.node))]


def _inputs(node: Node, beside: Tensor, count: int) -> list[Any]:
    return [x and beside.builder.tensor(x) for x in (*node.inputs, *[None] * count)[:count]]


@rule("Mul")
def rescaled(y: Tensor, a: Tensor, b: Tensor) -> Tensor | None:
    """Cast(MatMulInteger(DynamicQuantizeLinear(x), codes)), times the scales of both."""
    for whole, factor in ((a, b), (b, a)):
        cast, scaling = made_by(whole, "Cast"), made_by(factor, "Mul")
        product = cast and made_by(_inputs(cast, y, 1)[0], "MatMulInteger")
        if not (product and scaling and whole.shape == y.shape and y.dtype == FLOAT32):
            continue
        rounded, codes, zero, zeros = _inputs(product, y, 4)
        rounding = made_by(rounded, "DynamicQuantizeLinear")
        if rounding and zero is not None and zero.value is rounding.outputs[2]:
            others = [x for x in _inputs(scaling, y, 2) if x.value is not rounding.outputs[1]]
            if len(others) == 1 and others[0].shape[-1:] in ((), (others[0].value.size,)):
                return by_columns(_inputs(rounding, y, 1)[0], codes, others[0], zeros, rounds=1)
    return None


@rule("MatMul")
def with_codes(y: Tensor, x: Tensor, w: Tensor) -> Tensor | None:
    """x times DequantizeLinear of a constant, or its transpose."""
    turn = made_by(w, "Transpose")
    node = made_by(_inputs(turn, y, 1)[0] if turn else w, "DequantizeLinear")
    if not node or w.ndim != 2 or (turn and turn.attrs.get("perm") == (0, 1)):
        return None
    if not (arrays := constants(*_inputs(node, y, 3))):
        return None
    codes, scales, zeros = arrays
    block, axis = list(codes.shape), node.attrs.get("axis", 1) % 2
    if size := node.attrs.get("block_size"):
        block = [size if each == axis else 1 for each in range(2)]
    elif scales.size > 1:
        block[axis] = 1
    codes = codes.astype(_NARROW[codes.dtype.name]) if codes.dtype.name in _NARROW else codes
    return quantised_product(x, codes, scales, zeros.astype(FLOAT32), (block[0], block[1]), transposed=int(bool(turn)))


@rule("DequantizeLinear")
def rounded(y: Tensor, codes: Tensor, *factors: Any, **attrs: Any) -> Tensor | None:
    """After QuantizeLinear, it is arithmetic on floats."""
    if y.dtype != FLOAT32 or not (node := made_by(codes, "QuantizeLinear")):
        return None
    x, scale, zero = _inputs(node, y, 3)
    floats = codes_as_floats(x, codes.dtype, scale, zero, **node.attrs)
    return None if floats is None else dequantised(floats, *factors, **attrs)


def _as_floats(y: Tensor, codes: Tensor, *factors: Any, **attrs: Any) -> Tensor | None:
    """A matrix that no product took is folded after all."""
    if codes.value.const is None or codes.ndim != 2:
        return None
    deeper = [x if x is None or not attrs.get("block_size") else x[None] for x in factors]
    return y.op.DequantizeLinear(codes[None], *deeper, **attrs | {"axis": attrs.get("axis", 1) % 2 + 1})[0]
