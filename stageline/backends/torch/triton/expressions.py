"""Each elementwise operator as a Triton expression. A new one is one row."""

import numpy as np
import triton
import triton.language as tl

from stageline.ir.dtypes import BOOL, FLOAT32, HALF_FLOATS

_IN_LIBDEVICE = "Exp Expm1 Log Log1p Erf Sin Cos Tan Asin Acos Atan Sinh Cosh Tanh Asinh Acosh Atanh Floor Ceil"

# Operands are named by position, and attributes by name. The torch backend's table says which types each is for.
EXPRESSIONS = {
    **{op: f"libdevice.{op.lower()}({{0}})" for op in _IN_LIBDEVICE.split()},
    "Identity": "{0}",
    "Cast": "{0}",  # every result is brought to its type
    "Add": "{0} + {1}",
    "Sub": "{0} - {1}",
    "Mul": "{0} * {1}",
    "Div": "divided({0}, {1})",
    "Reciprocal": "divided(tl.full([], 1, {0}.dtype), {0})",
    "Sqrt": "root({0})",
    "Pow": "libdevice.pow({0}, {1}.to({0}.dtype))",
    "Round": "libdevice.rint({0})",
    "Neg": "{0} * -1",  # Triton would subtract from 0, and lose the sign of a zero
    "Abs": "tl.abs({0})",
    "Sign": "tl.where({0} != {0}, {0}, ({0} > 0).to({0}.dtype) - ({0} < 0).to({0}.dtype))",
    "Max": "tl.maximum({0}, {1}, tl.PropagateNan.ALL)",
    "Min": "tl.minimum({0}, {1}, tl.PropagateNan.ALL)",
    "Relu": "tl.where({0} < 0, 0, {0})",
    "Sigmoid": "1 / (1 + libdevice.exp(-{0}))",
    "Softplus": "tl.where({0} > 0, {0}, 0) + libdevice.log1p(libdevice.exp(-tl.abs({0})))",
    "Elu": "tl.where({0} < 0, {alpha} * libdevice.expm1({0}), {0})",
    "HardSigmoid": "within_one({0} * {alpha} + {beta})",
    "HardSwish": "{0} * within_one({0} / 6 + 0.5)",
    "Where": "tl.where({0}, {1}, {2})",
    "IsNaN": "{0} != {0}",
    "Equal": "{0} == {1}",
    "Less": "{0} < {1}",
    "LessOrEqual": "{0} <= {1}",
    "Greater": "{0} > {1}",
    "GreaterOrEqual": "{0} >= {1}",
    "Not": "{0} == 0",
    "And": "{0} & {1}",
    "Or": "{0} | {1}",
    "Xor": "{0} ^ {1}",
    "BitwiseNot": "0 - {0} - 1",
    "BitwiseAnd": "{0} & {1}",
    "BitwiseOr": "{0} | {1}",
    "BitwiseXor": "{0} ^ {1}",
}
ATTRIBUTES = {"Elu": {"alpha": 1.0}, "HardSigmoid": {"alpha": 0.2, "beta": 0.5}}  # and their defaults


def computed_in(dtype: np.dtype) -> np.dtype:
    return FLOAT32 if dtype in HALF_FLOATS else dtype


def converted(expression: str, dtype: np.dtype) -> str:
    if dtype == BOOL:
        return f"({expression}) != 0"
    return f"({expression}){'.to(tl.float32)' * (dtype in HALF_FLOATS)}.to(tl.{dtype.name})"


@triton.jit
def divided(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    """Rounded correctly, which Triton's own float32 division is not. A Floor that follows would show it."""
    x, y = tl.broadcast(x, y)
    return tl.div_rn(x, y) if x.dtype == tl.float32 else x / y


@triton.jit
def root(x: tl.tensor) -> tl.tensor:
    return tl.sqrt_rn(x) if x.dtype == tl.float32 else tl.sqrt(x)


@triton.jit
def within_one(x: tl.tensor) -> tl.tensor:
    return tl.where(x < 0, 0, tl.where(x > 1, 1, x))


@triton.jit
def reduced(x: tl.tensor, axis: tl.constexpr, OP: tl.constexpr) -> tl.tensor:
    """It keeps the axis, and passes a NaN on."""
    if OP == "ReduceSum":
        y = tl.sum(x, axis, keep_dims=True)
    else:
        y = tl.max(x, axis, keep_dims=True) if OP == "ReduceMax" else tl.min(x, axis, keep_dims=True)
        if x.dtype.is_floating():
            y += tl.sum(tl.where(x != x, x, 0), axis, keep_dims=True)
    return y.to(x.dtype)


@triton.jit
def scramble(bits: tl.tensor, salt: tl.tensor) -> tl.tensor:
    """The hash that `ops/random.py` spells in ONNX operators."""
    bits = (bits ^ bits >> 16) * 0x21F0AAAD ^ salt
    bits = (bits ^ bits >> 15) * 0x735A2D97
    return bits ^ bits >> 15


@triton.jit
def open_stream(key: tl.tensor, stream: tl.tensor) -> tl.tuple:
    """Given pointers to the key and the stream's number: what is added to each element's number, and the salt."""
    first, second, number = tl.load(key), tl.load(key + 1), tl.load(stream)
    return scramble(first + number, second), scramble(second + number, first)
