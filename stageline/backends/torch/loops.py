"""The nodes of a loop kernel as ATen calls. A new elementwise operator is one row.

PyTorch has no arithmetic on unsigned integers of 16 and 32 bits, so between a load and a store they are int64.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from stageline.backends.torch.arrays import has_arithmetic, torch_type
from stageline.backends.torch.calls import Calls
from stageline.compiler.lowering.fusion import REDUCTIONS
from stageline.compiler.plan import Kernel
from stageline.ir.dtypes import HALF_FLOATS, UINT32
from stageline.ir.graph import Node, Value
from stageline.ir.operators import ACCUMULATE, ASSIGN, RANDOM_BITS

_WIDENED = (np.dtype(np.uint16), UINT32)
_SAME_NAME = (
    "Reciprocal Sqrt Exp Expm1 Log Log1p Erf Sigmoid Sin Cos Tan Asin Acos Atan Sinh Cosh Tanh Asinh Acosh Atanh"
)

# Keyed by operator: the kinds of input that it is for (NumPy's letters), and ATen's name or else a formula.
FORMULAS: dict[str, tuple[str, str | Callable[..., Any]]] = {
    **{op: ("f", op.lower()) for op in (*_SAME_NAME.split(), "Floor", "Ceil", "Round", "Softplus", "Pow", "IsNaN")},
    **{op: ("iuf", op.lower()) for op in ("Add", "Sub", "Mul", "Abs")},
    **{op: ("if", op.lower()) for op in ("Neg", "Relu")},
    **{op: ("b", f"logical_{op.lower()}") for op in ("Not", "And", "Or", "Xor")},
    **{f"Bitwise{op}": ("iu", f"bitwise_{op.lower()}") for op in ("Not", "And", "Or", "Xor")},
    "Identity": ("biuf", lambda g, x: x),
    "Cast": ("biuf", lambda g, x, **_: x),  # every result is brought to its type
    "Div": ("f", "div"),  # dividing integers by zero gives no error on a GPU
    "Max": ("iuf", "maximum"),
    "Min": ("iuf", "minimum"),
    "Where": ("biuf", "where"),
    "Equal": ("biuf", "eq"),
    "Less": ("iuf", "lt"),
    "LessOrEqual": ("iuf", "le"),
    "Greater": ("iuf", "gt"),
    "GreaterOrEqual": ("iuf", "ge"),
    "Sign": ("iuf", lambda g, x: g.where(g.ne(x, x), x, g.sign(x))),
    "Elu": ("f", lambda g, x, alpha=1.0: g.elu(x, alpha)),
    "HardSwish": ("f", "hardswish"),
    "HardSigmoid": ("f", lambda g, x, alpha=0.2, beta=0.5: g.clamp(g.add(g.mul(x, alpha), beta), 0, 1)),
}
_REDUCERS = dict(zip(REDUCTIONS, ("sum", "amax", "amin"), strict=True))


def can_compute(node: Node) -> bool:
    """Whether a loop can hold the node's types. ml_dtypes gives bfloat16 no kind of its own."""
    return all(has_arithmetic(x.dtype) or x.dtype in _WIDENED for x in (*node.operands, *node.outputs))


def has_formula(node: Node) -> bool:
    kinds = ("f" if x.dtype in HALF_FLOATS else x.dtype.kind for x in node.operands)
    return node.op in FORMULAS and all(kind in FORMULAS[node.op][0] for kind in kinds)


def emit_loop(g: Calls, kernel: Kernel) -> None:
    held: dict[Value, Any] = {}

    def read(x: Value) -> Any:
        if x not in held:
            held[x] = _as(g, g.argument(x), x.dtype) if x.dtype in _WIDENED else g.argument(x)
        return held[x]

    for node in kernel.nodes:
        if node.op in (ASSIGN, ACCUMULATE):
            (g.copy_ if node.op == ASSIGN else g.add_)(g.argument(node.operands[0]), read(node.operands[1]))
            continue
        y = _result(g, node, read)
        held[node.output] = _as(g, y, node.output.dtype) if node.op == "Cast" or node.output.dtype.kind in "iu" else y
        if node.output in kernel.outputs:
            g.copy_(g.argument(node.output), held[node.output])


def _as(g: Calls, x: Any, dtype: np.dtype) -> Any:
    if dtype in _WIDENED:
        return g.bitwise_and(g.cast(x, torch.int64), int(np.iinfo(dtype).max))
    return g.cast(x, torch_type(dtype))


def _result(g: Calls, node: Node, read: Callable[[Value], Any]) -> Any:
    x = node.operands[0]
    if node.op == RANDOM_BITS:
        return _random_bits(g, node, *map(read, node.operands))
    if node.op in _REDUCERS:
        axes = [axis for axis, size in enumerate(node.output.shape) if size != x.shape[axis]]
        return getattr(g, _REDUCERS[node.op])(read(x), axes, True) if axes else read(x)
    operands, formula = list(map(read, node.operands)), FORMULAS[node.op][1]
    if node.op == "Identity" and x.is_variable:  # the loop may go on to assign it
        return g.clone(*operands)
    return getattr(g, formula)(*operands) if isinstance(formula, str) else formula(g, *operands, **node.attrs)


def _random_bits(g: Calls, node: Node, key: Any, numbers: Any = None) -> Any:
    """As in `ops/random.py`. The stream is an argument, so that equal layers have one graph."""

    def scramble(bits: Any, salt: Any) -> Any:
        def folded(x: Any, shift: int) -> Any:
            x = _as(g, x, UINT32)
            return g.bitwise_xor(x, g.bitwise_right_shift(x, shift))

        bits = g.bitwise_xor(g.mul(folded(bits, 16), 0x21F0AAAD), salt)
        return folded(g.mul(folded(bits, 15), 0x735A2D97), 15)

    stream, shape = g.argument(np.array(node.attrs["stream"], np.int64)), node.output.shape
    first, second = (g.select(key, 0, word) for word in (0, 1))
    if numbers is None:
        numbers = g.reshape(g.arange(math.prod(shape), device=g.device), shape)
    return scramble(g.add(numbers, scramble(g.add(first, stream), second)), scramble(g.add(second, stream), first))
