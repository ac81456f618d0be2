"""Arithmetic, comparisons, elementary functions and activations."""

import functools
import math
import operator
from collections.abc import Callable, Iterable
from typing import Any

from stageline.ir.graph import Node, Value
from stageline.ir.sizes import capacity
from stageline.ops.axes import Axis, all_but, mapped
from stageline.ops.helpers import made_by
from stageline.ops.tables import (
    AXES,
    GRADIENTS,
    OPERATIONS,
    axes_of,
    decomposition,
    definition,
    gradient,
    simplification,
)
from stageline.ops.tensor import Tensor

ELEMENTWISE: set[str] = set()


def elementwise(op: str, formula: Callable[..., Any] | None = None, *, cost: int = 1) -> None:
    """Declares an operator whose inputs broadcast and which maps every axis. `formula` is its gradient."""
    ELEMENTWISE.add(op)
    AXES[op] = lambda node, *_, **__: mapped(node, all_but(node.output))
    OPERATIONS[op] = cost
    if formula:
        GRADIENTS[op] = formula


def flat(*_: Any, **__: Any) -> None:
    """The gradient of a step function."""


elementwise("Add", lambda dy, y, a, b: (dy, dy))
elementwise("Sub", lambda dy, y, a, b: (dy, -dy))
elementwise("Mul", lambda dy, y, a, b: (dy * b, dy * a))
elementwise("Div", lambda dy, y, a, b: (dy / b, -dy * y / b), cost=4)
elementwise("Mod", lambda dy, y, a, b, fmod=0: (dy, -dy * y.op.Round((a - y) / b)))
elementwise("Neg", lambda dy, y, x: -dy)
elementwise("Abs", lambda dy, y, x: dy * x.op.Sign(x))
elementwise("Where", lambda dy, y, chosen, a, b: (None, y.op.Where(chosen, dy, 0), y.op.Where(chosen, 0, dy)))
elementwise("Cast", lambda dy, y, x, **_: dy.astype(x.dtype))

elementwise("Reciprocal", lambda dy, y, x: -dy * y * y, cost=4)
elementwise("Sqrt", lambda dy, y, x: dy * 0.5 / y, cost=5)
elementwise("Exp", lambda dy, y, x: dy * y, cost=14)
elementwise("Expm1", lambda dy, y, x: dy * (y + 1))
elementwise("Log", lambda dy, y, x: dy / x, cost=20)
elementwise("Log1p", lambda dy, y, x: dy / (1 + x))
elementwise("Erf", lambda dy, y, x: dy * (2 / math.sqrt(math.pi)) * x.op.Exp(-x * x), cost=22)
elementwise("Sin", lambda dy, y, x: dy * x.op.Cos(x), cost=250)
elementwise("Cos", lambda dy, y, x: -dy * x.op.Sin(x), cost=250)
elementwise("Tan", lambda dy, y, x: dy * (1 + y * y))
elementwise("Asin", lambda dy, y, x: dy / x.op.Sqrt(1 - x * x))
elementwise("Acos", lambda dy, y, x: -dy / x.op.Sqrt(1 - x * x))
elementwise("Atan", lambda dy, y, x: dy / (1 + x * x))
elementwise("Sinh", lambda dy, y, x: dy * x.op.Cosh(x))
elementwise("Cosh", lambda dy, y, x: dy * x.op.Sinh(x))
elementwise("Tanh", lambda dy, y, x: dy * (1 - y * y), cost=22)
elementwise("Asinh", lambda dy, y, x: dy / x.op.Sqrt(x * x + 1))
elementwise("Acosh", lambda dy, y, x: dy / x.op.Sqrt(x * x - 1))
elementwise("Atanh", lambda dy, y, x: dy / (1 - x * x))

elementwise("Relu", lambda dy, y, x: x.op.Where(y > 0, dy, 0))
elementwise("LeakyRelu", lambda dy, y, x, alpha=0.01: x.op.Where(x > 0, dy, dy * alpha))
elementwise("PRelu", lambda dy, y, x, slope: (x.op.Where(x > 0, dy, dy * slope), x.op.Where(x > 0, 0, dy * x)))
elementwise("ThresholdedRelu", lambda dy, y, x, alpha=1.0: x.op.Where(x > alpha, dy, 0))
elementwise("Elu", lambda dy, y, x, alpha=1.0: x.op.Where(x > 0, dy, dy * (y + alpha)))
elementwise("Celu", lambda dy, y, x, alpha=1.0: x.op.Where(x > 0, dy, dy * (y / alpha + 1)))
elementwise("Sigmoid", lambda dy, y, x: dy * y * (1 - y), cost=18)
elementwise("HardSigmoid", lambda dy, y, x, alpha=0.2, beta=0.5: x.op.Where((y > 0) & (y < 1), dy * alpha, 0))
elementwise("HardSwish", lambda dy, y, x: x.op.Where(x <= -3, 0, x.op.Where(x < 3, dy * (x / 3 + 0.5), dy)))
elementwise("Softplus", lambda dy, y, x: dy * x.op.Sigmoid(x))
elementwise("Softsign", lambda dy, y, x: dy / (1 + abs(x)) ** 2)
elementwise("Shrink", lambda dy, y, x, bias=0.0, lambd=0.5: x.op.Where(abs(x) > lambd, dy, 0))

for name in ("Floor", "Ceil", "Round", "Sign"):
    elementwise(name, flat)

# These give no floats, so they need no gradient.
for name in ("Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual", "IsNaN", "IsInf", "Not", "And", "Or", "Xor"):
    elementwise(name)
for name in ("BitwiseNot", "BitwiseAnd", "BitwiseOr", "BitwiseXor", "BitShift"):
    elementwise(name)

# The rules for these follow.
for name in ("Identity", "Sum", "Mean", "Max", "Min", "Clip", "Gelu", "Selu", "Swish", "Mish"):
    elementwise(name)
elementwise("Pow", cost=400)


@simplification("Identity")
def identity(y: Tensor, x: Tensor) -> Tensor:
    return x


@simplification("Cast")
def cast(y: Tensor, x: Tensor, **_: Any) -> Tensor | None:
    return x if x.dtype == y.dtype else None


@simplification("CastLike")
def cast_like(y: Tensor, x: Tensor, _: Tensor, **attrs: Any) -> Tensor:
    return x.op.Cast(x, to=y.dtype, **attrs)


@axes_of("CastLike")
def cast_like_axes(node: Node, x: Value, *_: Any, **__: Any) -> Iterable[Axis]:
    return mapped(node, all_but(x), inputs=1)


@simplification("Sum")
def sum_of_many(y: Tensor, *terms: Tensor) -> Tensor:
    return functools.reduce(operator.add, terms)


@simplification("Mean")
def mean_of_many(y: Tensor, *terms: Tensor) -> Tensor:
    return y.op.Sum(*terms) / len(terms)


@simplification("Max", "Min")
def extreme_of_many(y: Tensor, *terms: Tensor) -> Tensor | None:
    assert y.value.producer
    return None if len(terms) == 2 else functools.reduce(getattr(y.op, y.value.producer.op), terms)


@gradient("Max", "Min")
def extreme_gradient(dy: Tensor, y: Tensor, a: Tensor, b: Tensor) -> tuple[Tensor, ...]:
    share = y.op.Where(a == b, dy * 0.5, dy)
    return tuple(y.op.Where(x == y, share, 0) for x in (a, b))


@simplification("Mul")
def product(y: Tensor, a: Tensor, b: Tensor) -> Tensor | None:
    """Scalars are spelt as divisions, which is how a mean in the loss is recognised. A factor of 1 goes."""
    for x, other in ((a, b), (b, a)):
        inverse = made_by(other, "Reciprocal") or made_by(other, "Div")
        if (
            y.value.size == 1
            and y.dtype.kind == "f"
            and inverse
            and (inverse.op != "Div" or inverse.operands[0].number == 1)
        ):
            return (x / y.builder.tensor(inverse.operands[-1])).reshape(y.shape)
        if other.value.number == 1 and x.shape == y.shape and capacity(y.value.size) > 1:
            return x
    return None


@simplification("Pow")
def small_power(y: Tensor, x: Tensor, exponent: Tensor) -> Tensor | None:
    power = exponent.value.number
    return functools.reduce(operator.mul, [x] * int(power)) if power in (1, 2, 3) and x.shape == y.shape else None


@gradient("Pow")
def power_gradient(dy: Tensor, y: Tensor, x: Tensor, exponent: Tensor) -> tuple[Tensor, Tensor]:
    n = exponent.astype(x.dtype)
    return y.op.Where(n == 0, 0, dy * n * x ** (n - 1)), y.op.Where(x == 0, 0, dy * y * x.op.Log(x)).astype(
        exponent.dtype
    )


@definition("Log1p")
def log1p(x: Tensor) -> Tensor:
    """The factor makes up for the rounding of 1 + x."""
    u = 1 + x
    return x.op.Where((u == 1) | (u == math.inf), x, x.op.Log(u) * (x / (u - 1)))


@definition("Expm1")
def expm1(x: Tensor) -> Tensor:
    u = x.op.Exp(x)
    return x.op.Where(u == 1, x, x.op.Where(abs(x) < 1, (u - 1) * (x / x.op.Log(u)), u - 1))


@definition("Clip")
def clip(x: Tensor, low: Tensor | None = None, high: Tensor | None = None) -> Tensor:
    raised = x if low is None else x.op.Max(x, low.reshape([]))
    return raised if high is None else x.op.Min(raised, high.reshape([]))


@gradient("Clip")
def clip_gradient(dy: Tensor, y: Tensor, x: Tensor, *limits: Tensor | None) -> tuple[Tensor | None, ...]:
    clipped = y.op.Where(x == y, 0, dy)
    return y.op.Where(x == y, dy, 0), *(None if at is None else y.op.Where(y == at, clipped, 0) for at in limits)


@definition("LeakyRelu")
def leaky_relu(x: Tensor, *, alpha: float = 0.01) -> Tensor:
    return x.op.Where(x < 0, x * alpha, x)


@definition("PRelu")
def parametric_relu(x: Tensor, slope: Tensor) -> Tensor:
    return x.op.Where(x < 0, x * slope, x)


@definition("ThresholdedRelu")
def thresholded_relu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return x.op.Where(x > alpha, x, 0)


@definition("HardSigmoid")
def hard_sigmoid(x: Tensor, *, alpha: float = 0.2, beta: float = 0.5) -> Tensor:
    return x.op.Clip(x * alpha + beta, 0, 1)


@definition("HardSwish")
def hard_swish(x: Tensor) -> Tensor:
    return x * hard_sigmoid(x, alpha=1 / 6)


@definition("Elu")
def elu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return x.op.Where(x < 0, alpha * expm1(x), x)


@definition("Celu")
def celu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return x.op.Max(x, 0) + x.op.Min(alpha * expm1(x / alpha), 0)


@definition("Selu")
def selu(x: Tensor, *, alpha: float = 1.67326319, gamma: float = 1.05070102) -> Tensor:
    return gamma * elu(x, alpha=alpha)


@definition("Softplus")
def softplus(x: Tensor) -> Tensor:
    return x.op.Max(x, 0) + log1p(x.op.Exp(-abs(x)))


@definition("Softsign")
def softsign(x: Tensor) -> Tensor:
    return x / (1 + abs(x))


GELU_SLOPE, GELU_CUBIC = math.sqrt(2 / math.pi), 0.044715


def gelu_gate(x: Tensor, approximate: str) -> Tensor:
    """The share of x that GELU lets through."""
    if approximate == "tanh":
        return x.op.Sigmoid(x * (2 * GELU_SLOPE + 2 * GELU_SLOPE * GELU_CUBIC * (x * x)))
    return 0.5 + 0.5 * x.op.Erf(x * math.sqrt(0.5))


@definition("Gelu")
def gelu(x: Tensor, *, approximate: str = "none") -> Tensor:
    return x * gelu_gate(x, approximate)


@gradient("Gelu")
def gelu_gradient(dy: Tensor, y: Tensor, x: Tensor, *, approximate: str = "none") -> Tensor:
    gate = gelu_gate(x, approximate)
    if approximate == "tanh":
        slope = gate * (1 - gate) * (2 * GELU_SLOPE + 6 * GELU_SLOPE * GELU_CUBIC * (x * x))
    else:
        slope = x.op.Exp(-0.5 * x * x) * (2 * math.pi) ** -0.5
    return dy * (gate + x * slope)


@gradient("Selu")
def selu_gradient(dy: Tensor, y: Tensor, x: Tensor, *, alpha: float = 1.67326319, gamma: float = 1.05070102) -> Tensor:
    return dy * x.op.Where(x > 0, gamma, y + gamma * alpha)


@simplification("Swish")
def swish(y: Tensor, x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return x * x.op.Sigmoid(x * alpha)


@decomposition("Mish")
def mish(y: Tensor, x: Tensor) -> Tensor:
    return x * x.op.Tanh(x.op.Softplus(x))
