"""Arithmetic, elementary functions and activations."""

import math
from typing import Any

from stageline.builder.definitions import GELU_CUBIC, GELU_SLOPE, gelu_gate
from stageline.builder.tensor import Tensor
from stageline.compiler.gradients.tables import GRADIENTS, decomposition, gradient
from stageline.ir.operators import DETACH, DROP

GRADIENTS.update(
    {
        "Add": lambda dy, y, a, b: (dy, dy),
        "Sub": lambda dy, y, a, b: (dy, -dy),
        "Mul": lambda dy, y, a, b: (dy * b, dy * a),
        "Div": lambda dy, y, a, b: (dy / b, -dy * y / b),
        "Neg": lambda dy, y, x: -dy,
        "Abs": lambda dy, y, x: dy * x.op.Sign(x),
        "Reciprocal": lambda dy, y, x: -dy * y * y,
        "Sqrt": lambda dy, y, x: dy * 0.5 / y,
        "Exp": lambda dy, y, x: dy * y,
        "Log": lambda dy, y, x: dy / x,
        "Log1p": lambda dy, y, x: dy / (1 + x),
        "Expm1": lambda dy, y, x: dy * (y + 1),
        "Sin": lambda dy, y, x: dy * x.op.Cos(x),
        "Cos": lambda dy, y, x: -dy * x.op.Sin(x),
        "Tanh": lambda dy, y, x: dy * (1 - y * y),
        "Sigmoid": lambda dy, y, x: dy * y * (1 - y),
        "Softplus": lambda dy, y, x: dy * x.op.Sigmoid(x),
        "Erf": lambda dy, y, x: dy * (2 / math.sqrt(math.pi)) * x.op.Exp(-x * x),
        "Relu": lambda dy, y, x: x.op.Where(y > 0, dy, 0),
        "LeakyRelu": lambda dy, y, x, alpha=0.01: x.op.Where(x > 0, dy, dy * alpha),
        "Where": lambda dy, y, chosen, a, b: (None, y.op.Where(chosen, dy, 0), y.op.Where(chosen, 0, dy)),
        "Cast": lambda dy, y, x, **_: dy.astype(x.dtype),
        DROP: lambda dy, y, x, *drawn, **attrs: y.builder.call(DROP, dy, *drawn, **attrs),
        "Tan": lambda dy, y, x: dy * (1 + y * y),
        "Asin": lambda dy, y, x: dy / x.op.Sqrt(1 - x * x),
        "Acos": lambda dy, y, x: -dy / x.op.Sqrt(1 - x * x),
        "Atan": lambda dy, y, x: dy / (1 + x * x),
        "Sinh": lambda dy, y, x: dy * x.op.Cosh(x),
        "Cosh": lambda dy, y, x: dy * x.op.Sinh(x),
        "Asinh": lambda dy, y, x: dy / x.op.Sqrt(x * x + 1),
        "Acosh": lambda dy, y, x: dy / x.op.Sqrt(x * x - 1),
        "Atanh": lambda dy, y, x: dy / (1 - x * x),
        "Mod": lambda dy, y, a, b, fmod=0: (dy, -dy * y.op.Round((a - y) / b)),
        "Softsign": lambda dy, y, x: dy / (1 + abs(x)) ** 2,
        "PRelu": lambda dy, y, x, slope: (x.op.Where(x > 0, dy, dy * slope), x.op.Where(x > 0, 0, dy * x)),
        "Elu": lambda dy, y, x, alpha=1.0: x.op.Where(x > 0, dy, dy * (y + alpha)),
        "Celu": lambda dy, y, x, alpha=1.0: x.op.Where(x > 0, dy, dy * (y / alpha + 1)),
        "ThresholdedRelu": lambda dy, y, x, alpha=1.0: x.op.Where(x > alpha, dy, 0),
        "Shrink": lambda dy, y, x, bias=0.0, lambd=0.5: x.op.Where(abs(x) > lambd, dy, 0),
        "HardSigmoid": lambda dy, y, x, alpha=0.2, beta=0.5: x.op.Where((y > 0) & (y < 1), dy * alpha, 0),
        "HardSwish": lambda dy, y, x: x.op.Where(x <= -3, 0, x.op.Where(x < 3, dy * (x / 3 + 0.5), dy)),
    }
)


@decomposition("Mish")
def mish(y: Tensor, x: Tensor) -> Tensor:
    return x * x.op.Tanh(x.op.Softplus(x))


@gradient("Floor", "Ceil", "Round", "Sign", "Bernoulli", "EyeLike", "RandomNormalLike", "RandomUniformLike", DETACH)
def flat(*_: Any, **__: Any) -> None:
    return None


@gradient("Pow")
def power(dy: Tensor, y: Tensor, x: Tensor, exponent: Tensor) -> tuple[Tensor, Tensor]:
    n = exponent.astype(x.dtype)
    return y.op.Where(n == 0, 0, dy * n * x ** (n - 1)), y.op.Where(x == 0, 0, dy * y * x.op.Log(x)).astype(
        exponent.dtype
    )


@gradient("Max", "Min")
def extreme(dy: Tensor, y: Tensor, a: Tensor, b: Tensor) -> tuple[Tensor, ...]:
    share = y.op.Where(a == b, dy * 0.5, dy)
    return tuple(y.op.Where(x == y, share, 0) for x in (a, b))


@gradient("Clip")
def clip(dy: Tensor, y: Tensor, x: Tensor, *limits: Tensor | None) -> tuple[Tensor | None, ...]:
    clipped = y.op.Where(x == y, 0, dy)
    return y.op.Where(x == y, dy, 0), *(None if at is None else y.op.Where(y == at, clipped, 0) for at in limits)


@gradient("Gelu")
def gelu(dy: Tensor, y: Tensor, x: Tensor, *, approximate: str = "none") -> Tensor:
    gate = gelu_gate(x, approximate)
    if approximate == "tanh":
        slope = gate * (1 - gate) * (2 * GELU_SLOPE + 6 * GELU_SLOPE * GELU_CUBIC * (x * x))
    else:
        slope = x.op.Exp(-0.5 * x * x) * (2 * math.pi) ** -0.5
    return dy * (gate + x * slope)


@gradient("Selu")
def selu(dy: Tensor, y: Tensor, x: Tensor, *, alpha: float = 1.67326319, gamma: float = 1.05070102) -> Tensor:
    return dy * x.op.Where(x > 0, gamma, y + gamma * alpha)
