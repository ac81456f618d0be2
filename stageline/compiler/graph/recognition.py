"""Finding attention, norms and GELU where an exporter has spelt them out. What is not found stays as it is."""

import functools
import math
from typing import Any

import numpy as np
from numpy.polynomial import Polynomial

from stageline.compiler.graph.masks import Fill, Step, as_bias, is_hiding, without_leaks
from stageline.compiler.graph.rewriting import rewrite
from stageline.compiler.plan import Plan, Request
from stageline.ir.dtypes import FLOAT32, is_float
from stageline.ir.graph import Node, Role, Value
from stageline.ir.operators import ATTENTION, DROP
from stageline.ops.elementwise import GELU_CUBIC, GELU_SLOPE
from stageline.ops.rules import Rules
from stageline.ops.standard_attention import Standard, by_token, fused, fused_on_cache, rotary_embedding
from stageline.ops.tables import SIMPLIFY
from stageline.ops.tensor import Tensor

rule = _PATTERNS = Rules()

_DEEPEST = 6  # nodes of one kind in a row that a pattern looks through
_GELUS = {"Erf": ("none", [0, math.sqrt(0.5)]), "Tanh": ("tanh", [0, GELU_SLOPE, 0, GELU_SLOPE * GELU_CUBIC])}


def recognise(plan: Plan, request: Request) -> None:
    """Attention, layer norm, RMS norm and GELU are one node each, whose gradient saves little."""
    training = bool(request.optimizer)
    patterns = Rules({op: functools.partial(pattern, training=training) for op, pattern in _PATTERNS.items()})
    rewrite(plan.graph, patterns, SIMPLIFY)


class _Behind:
    """Looks at the nodes that a result was made by, within its stage."""

    def __init__(self, y: Tensor) -> None:
        self.place = y.builder.current_place

    def maker(self, value: Value, *ops: str) -> Node | None:
        node = value.producer
        return node if node and node.op in ops and not node.is_dynamic and node.place == self.place else None

    def pairs(self, value: Value, op: str) -> list[list[Value]]:
        """The operands of a commutative node, in both orders."""
        node = self.maker(value, op)
        return [node.operands, node.operands[::-1]] if node else []

    def unscaled(self, value: Value, depth: int = _DEEPEST) -> tuple[Value, float]:
        node = self.maker(value, "Div")
        for x, by in [node.operands] if node else self.pairs(value, "Mul"):
            if depth and by.number and x.shape == value.shape:
                inner, scale = self.unscaled(x, depth - 1)
                return inner, scale / by.number if node else scale * by.number
        return value, 1.0

    def polynomial(self, value: Value, x: Value, depth: int = _DEEPEST) -> Any:
        """`value` as a polynomial in x, or None."""
        inner, scale = (value, 1.0) if value is x else self.unscaled(value)
        if inner is x or inner.number is not None:
            return Polynomial([0, scale] if inner is x else [scale * inner.number])
        if not depth or not (node := self.maker(inner, "Add", "Mul")):
            return None
        a, b = (self.polynomial(operand, x, depth - 1) for operand in node.operands)
        return None if a is None or b is None else scale * (a + b if node.op == "Add" else a * b)

    def averaged(self, value: Value) -> Value | None:
        """What `value` is the mean of, along the last axis."""
        total, scale = self.unscaled(value)
        x = node.operands[0] if (node := self.maker(total, "ReduceSum")) else None
        by_row = x and x.shape and total.shape == (*x.shape[:-1], 1) and isinstance(x.shape[-1], int)
        return x if x and by_row and _close([scale * x.shape[-1]], [1]) else None

    def normalised(self, value: Value) -> tuple[Value, float] | None:
        """The x and epsilon in x / sqrt(mean(x * x) + epsilon)."""
        choices = [node.operands] if (node := self.maker(value, "Div")) else []
        for x, by in self.pairs(value, "Mul"):
            inverse = self.maker(by, "Reciprocal", "Div")
            if inverse and (inverse.op == "Reciprocal" or inverse.operands[0].number == 1):
                choices.append([x, inverse.operands[-1]])
        for x, root in ((x, root) for x, by in choices if (root := self.maker(by, "Sqrt"))):
            for mean, epsilon in self.pairs(root.operands[0], "Add"):
                squares = self.averaged(mean)
                if epsilon.number is not None and squares and [x, x] in self.pairs(squares, "Mul"):
                    return (x, epsilon.number) if x.shape == value.shape else None
        return None


def _close(found: Any, expected: list[float]) -> bool:
    return len(found) == len(expected) and np.allclose(found, expected, rtol=1e-6, atol=0)


@rule("Mul")
def product(y: Tensor, a: Tensor, b: Tensor, **_: Any) -> Tensor | None:
    found = (form(y, *pair) for form in (_norm, _gelu) for pair in ((a, b), (b, a))) if is_float(y.dtype) else ()
    return next((result for result in found if result is not None), None)


def _norm(y: Tensor, unit: Tensor, gain: Tensor) -> Tensor | None:
    behind, b = _Behind(y), y.builder
    if gain.shape != y.shape[-1:] or unit.shape != y.shape or not (found := behind.normalised(unit.value)):
        return None
    x, epsilon = found
    if (centring := behind.maker(x, "Sub")) and behind.averaged(centring.operands[1]) is centring.operands[0]:
        return b.op.LayerNormalization(b.tensor(centring.operands[0]), gain, epsilon=epsilon, outputs=3)[0]
    return b.op.RMSNormalization(b.tensor(x), gain, epsilon=epsilon)


@rule("Add")
def shifted_norm(y: Tensor, a: Tensor, b: Tensor, **_: Any) -> Tensor | None:
    for x, shift in ((a, b), (b, a)):
        norm = _Behind(y).maker(x.value, "LayerNormalization")
        if norm and norm.output is x.value and len(norm.inputs) == 2 and shift.shape == norm.operands[1].shape:
            return y.op.LayerNormalization(*map(y.builder.tensor, norm.operands), shift, outputs=3, **norm.attrs)[0]
    return None


def _gelu(y: Tensor, first: Tensor, second: Tensor) -> Tensor | None:
    """x (1 + f(p(x))) / 2, wherever the half stands."""
    behind, outer = _Behind(y), second.value.number
    for a, b in behind.pairs(first.value, "Mul") if outer else [[first.value, second.value]]:
        (x, scale), (gate, other) = behind.unscaled(a), behind.unscaled(b)
        for term, _ in behind.pairs(gate, "Add"):
            curve = behind.maker(behind.unscaled(term)[0], *_GELUS)
            if curve and x.shape == y.shape:
                approximate, inner = _GELUS[curve.op]
                line, argument = behind.polynomial(gate, curve.output), behind.polynomial(curve.operands[0], x)
                halved = line is not None and _close(line.coef * scale * other * (outer or 1), [0.5, 0.5])
                if halved and argument is not None and _close(argument.coef, inner):
                    return y.op.Gelu(y.builder.tensor(x), approximate=approximate)
    return None


@rule("Softmax")
def unflattened_softmax(y: Tensor, x: Tensor, *, axis: int = -1, **_: Any) -> Tensor | None:
    """Before opset 13 a softmax took a matrix. Along the last axis it needs no reshapes, which would hide attention."""
    flat = _Behind(y).maker(x.value, "Reshape")
    if not flat or axis not in (-1, x.ndim - 1) or x.ndim != 2 or flat.operands[0].shape[1:][-1:] != x.shape[1:]:
        return None
    return y.op.Softmax(y.builder.tensor(flat.operands[0]), axis=-1).reshape(y.shape)


@rule("RotaryEmbedding")
def spelt_out_rotation(y: Tensor, *inputs: Any, training: bool, **attrs: Any) -> Tensor | None:
    """So that the passes can follow its rows."""
    return rotary_embedding(y, *inputs, **attrs) if y.dtype == FLOAT32 and y.value.size else None


@rule("Attention")
def standard_attention(y: Tensor, *inputs: Any, training: bool, **attrs: Any) -> list[Tensor] | None:
    """ONNX's own operator, unless it caps or gives its scores."""
    assert y.value.producer
    if attrs.get("softcap") or attrs.get("softmax_precision", 1) != 1 or len(y.value.producer.outputs) > 3:
        return None
    if not all(x.value.size and x.dtype == FLOAT32 for x in inputs[:3]):
        return None
    x, causal, scale = Standard(*inputs, **attrs), attrs.get("is_causal", 0), attrs.get("scale")
    if not training and (x.past != 0 or x.k.value.role is Role.FEED):
        result = fused_on_cache(x.q, x.k, x.v, x.bias(causal), scale)
    elif x.past != 0 or x.lengths is not None:  # our own operator's diagonal starts at the first key
        result = fused(x.q, x.k, x.v, x.bias(causal), scale)
    else:
        result = fused(x.q, x.k, x.v, x.bias(0), scale, causal)
    return [result if y.ndim == 4 else by_token(result), x.k, x.v]


@rule("MatMul")
def attention(y: Tensor, weights: Tensor, v: Tensor, *, training: bool) -> Tensor | None:
    """dropout(softmax(scale q k' + bias)) v, with any of the scale, the masks and biases, and the dropout left out."""
    b, behind = y.builder, _Behind(y)
    maker, unscaled = behind.maker, behind.unscaled

    def product_under(value: Value, depth: int = _DEEPEST) -> tuple[Node, float, list[Step]] | None:
        """The product of queries and keys, what it is scaled by, and what is then done to it."""
        inner, scale = unscaled(value)
        if product := maker(inner, "MatMul"):
            return product, scale, []
        if not depth:
            return None
        if node := maker(value, "Add"):
            for x, added in (node.operands, node.operands[::-1]):
                if x.shape == value.shape and (found := product_under(x, depth - 1)):
                    return *found[:2], [*found[2], b.tensor(added)]
        if node := maker(value, "Where"):
            mask, *choices = node.operands
            while spread := maker(mask, "Expand"):
                mask = spread.operands[0]
            for x, low in (choices, choices[::-1]):
                if is_hiding(low.number) and x.shape == value.shape and (found := product_under(x, depth - 1)):
                    seen = b.tensor(mask) if x is choices[0] else ~b.tensor(mask)
                    return *found[:2], [*found[2], Fill(seen, low.number)]
        return None

    if y.dtype != FLOAT32 or y.ndim != 4 or v.shape[:2] != y.shape[:2] or not y.value.size:
        return None
    dropout = maker(weights.value, DROP)
    chances = dropout.operands[0] if dropout else weights.value
    if (guard := maker(chances, "Where")) and (test := maker(guard.operands[0], "IsNaN")):  # for rows that see nothing
        chances = (
            guard.operands[2] if guard.operands[1].number == 0 and test.operands == guard.operands[2:] else chances
        )
    softmax = maker(chances, "Softmax")
    if not softmax or softmax.attrs.get("axis", -1) not in (-1, 3) or not (found := product_under(softmax.operands[0])):
        return None
    product, scale, steps = found
    (q, q_scale), (k, k_scale) = map(unscaled, product.operands)
    if any(len(x.shape) != 4 or x.shape[:2] != y.shape[:2] or not x.size for x in (q, k)):
        return None

    queries, keys = b.tensor(q).swapaxes(1, 2), b.tensor(k).transpose(0, 3, 1, 2)
    if not (pair := without_leaks(queries, keys, steps) if training else (queries, keys)):
        return None
    inputs = [*(x.reshape(*x.shape[:2], -1) for x in (*pair, v.swapaxes(1, 2))), as_bias(steps)]
    inputs += [None, b.tensor(dropout.operands[1])] if dropout else []
    attrs = {"heads": y.shape[1], "scale": scale * q_scale * k_scale, **(dropout.attrs if dropout else {})}
    batch, heads, length, size = y.shape
    return b.emit(ATTENTION, inputs, attrs)[0].reshape(batch, length, heads, size).swapaxes(1, 2)
