"""Recurrent layers, unrolled over time. In an exported step, where their length may stay open, they recur instead."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from stageline.ir.graph import Node, Value
from stageline.ir.limits import check_steps
from stageline.ir.operators import RECUR, RECUR_GRAD
from stageline.ir.parts import BROADCAST, Constraint
from stageline.ir.sizes import capacity, is_unbounded
from stageline.ops.axes import Axis
from stageline.ops.helpers import counting, expand, full
from stageline.ops.tables import Types, Unsupported, axes_of, decomposition, gradient, multiply_adds_of, signature
from stageline.ops.tensor import Tensor

State = Sequence[Tensor]  # the hidden state, and for an LSTM the cell's


@dataclass(frozen=True)
class Cell:
    """The weights and activations of one direction. A step takes the input's share of each gate, and the state."""

    recurrence: Tensor  # [gate, hidden, hidden], to multiply from the right
    bias: Tensor  # of the recurrence: [gate, 1, hidden]
    peepholes: Tensor | None
    activations: Sequence[Callable[[Tensor], Tensor]]

    def rnn(self, x: Tensor, h: Tensor) -> State:
        return [self.activations[0]((x + h @ self.recurrence + self.bias)[0])]

    def gru(self, x: Tensor, h: Tensor, *, linear_before_reset: int) -> State:
        f, g = self.activations
        recurrent = h @ self.recurrence + self.bias
        update, reset = f(x[0] + recurrent[0]), f(x[1] + recurrent[1])
        recalled = reset * recurrent[2] if linear_before_reset else (reset * h) @ self.recurrence[2] + self.bias[2]
        return [(1 - update) * g(x[2] + recalled) + update * h]

    def lstm(self, x: Tensor, h: Tensor, c: Tensor, *, input_forget: int) -> State:
        f, g, squash = self.activations
        gates = x + h @ self.recurrence + self.bias

        def gate(number: int, cell: Tensor) -> Tensor:
            return f(gates[number] if self.peepholes is None else gates[number] + self.peepholes[number] * cell)

        admit = gate(0, c)
        c = (1 - admit if input_forget else gate(2, c)) * c + admit * g(gates[3])
        return [gate(1, c) * squash(c), c]


def one_step(
    share: Tensor,
    going: Tensor | None,
    state: State,
    recurrence: Tensor,
    bias: Tensor,
    peepholes: Tensor | None = None,
    *,
    kind: str,
    activations: Sequence[str],
    **attrs: int,
) -> State:
    """A sequence that is no longer `going` keeps its state."""
    cell = Cell(recurrence, bias, peepholes, [getattr(share.op, name) for name in activations])
    new = getattr(cell, kind)(share, *state, **attrs)
    return new if going is None else [share.op.Where(going, *pair) for pair in zip(new, state, strict=True)]


@signature(RECUR)
def recur_signature(shares: Value, going: Value | None, *others: Value, states: int, **_: Any) -> Types:
    """Each state after each `one_step` along the first axis. The `others` are the first states, and the weights."""
    return [(x.dtype, (shares.shape[0], *x.shape)) for x in others[:states]]


@signature(RECUR_GRAD)
def recur_grad_signature(shares: Value, going: Value | None, *others: Value, states: int, **_: Any) -> Types:
    """The gradients of a Recur's inputs. Its results' gradients, and the results, come before its `others`."""
    return [(x.dtype, x.shape) for x in (shares, *others[2 * states :])]


@gradient(RECUR)
def recur_gradient(dys: Any, ys: Any, shares: Tensor, going: Tensor | None, *others: Tensor, **attrs: Any) -> Any:
    pairs = zip(dys, ys, strict=True) if attrs["states"] > 1 else [(dys, ys)]
    dys, ys = zip(*((full(y, 0) if dy is None else dy, y) for dy, y in pairs), strict=True)
    d_shares, *rest = shares.builder.call(RECUR_GRAD, shares, going, *dys, *ys, *others, **attrs)
    return d_shares, None, *rest


@decomposition("RNN")
def rnn(y: Tensor, *inputs: Any, **attrs: Any) -> State:
    return _unroll({"kind": "rnn"}, 1, ["Tanh"], *inputs, **attrs)


@decomposition("GRU")
def gru(y: Tensor, *inputs: Any, linear_before_reset: int = 0, **attrs: Any) -> State:
    step = {"kind": "gru", "linear_before_reset": linear_before_reset}
    return _unroll(step, 1, ["Sigmoid", "Tanh"], *inputs, **attrs)


@decomposition("LSTM")
def lstm(y: Tensor, *inputs: Any, input_forget: int = 0, **attrs: Any) -> State:
    step = {"kind": "lstm", "input_forget": input_forget}
    return _unroll(step, 2, ["Sigmoid", "Tanh", "Tanh"], *inputs, **attrs)


@axes_of("RNN", "GRU", "LSTM")
def recurrent_axes(node: Node, x: Value, *_: Any, layout: int = 0, **__: Any) -> Iterator[Axis]:
    batch = 0 if layout else 1
    weights: list[Constraint] = [BROADCAST, BROADCAST, BROADCAST]
    lengths, states = 0, [batch, batch]
    yield Axis(x.shape[batch], [batch, *weights, lengths, *states], [2 * batch, *states][: len(node.outputs)])


@multiply_adds_of("RNN", "GRU", "LSTM")
def recurrent_multiply_adds(node: Node) -> float:
    x, input_weights, state_weights = node.operands[:3]
    return capacity(math.prod(x.shape[:2]) * (input_weights.size + state_weights.size))


def _unroll(
    step: dict[str, Any],
    states: int,
    usual: Sequence[str],
    x: Tensor,
    w: Tensor,
    r: Tensor,
    bias: Tensor | None = None,
    lengths: Tensor | None = None,
    first_h: Tensor | None = None,
    first_c: Tensor | None = None,
    peepholes: Tensor | None = None,
    *,
    direction: str = "forward",
    activations: Sequence[str | bytes] = (),
    hidden_size: int = 0,
    **others: Any,
) -> State:
    """Every hidden state, and then the last of each state."""
    op, (steps, batch, _), (directions, _, hidden) = x.op, x.shape, r.shape
    recurs = is_unbounded(steps)
    check_steps(0 if recurs else steps * directions, "steps")
    names = [name.decode() if isinstance(name, bytes) else name for name in activations] or [*usual] * directions
    if unusual := [name for name, value in others.items() if value] + sorted({*names} - {"Sigmoid", "Tanh", "Relu"}):
        raise Unsupported(f"it uses {unusual[0]}")
    zero = x.builder.constant(0, x.dtype)
    bias = (expand(zero, (directions, 2 * r.shape[1])) if bias is None else bias).reshape(directions, 2, -1, 1, hidden)

    results = []
    for way in range(directions):
        cell = step | {"activations": tuple(names[way * len(usual) :][: len(usual)])}
        weights = [r[way].reshape(-1, hidden, hidden).swapaxes(1, 2), bias[way, 1]]
        weights += [] if peepholes is None else [peepholes[way].reshape(3, hidden)]
        shares = (x @ w[way].T).reshape(steps, batch, -1, hidden).swapaxes(1, 2) + bias[way, 0]
        first = [expand(zero, (batch, hidden)) if s is None else s[way] for s in (first_h, first_c)[:states]]
        order = -1 if way or direction == "reverse" else 1
        seen, *state = (_recurring if recurs else _one_by_one)(shares, lengths, first, weights, order, cell)
        if lengths is not None:  # ONNX Runtime gives an empty sequence zeros, not its first state
            state = [op.Where(lengths[:, None] > 0, each, 0) for each in state]
        results.append([seen, *state])
    every, *last = map(_stack, zip(*results, strict=True))
    return [every.swapaxes(0, 1), *last]


def _one_by_one(
    shares: Tensor, lengths: Tensor | None, state: State, weights: State, order: int, cell: dict[str, Any]
) -> State:
    each, seen = _unstack(shares), {}
    for time in range(shares.shape[0])[::order]:
        going = None if lengths is None else lengths[:, None] > time
        state = one_step(each[time], going, state, *weights, **cell)
        seen[time] = state[0] if going is None else shares.op.Where(going, state[0], 0)
    return [_stack([seen[time] for time in sorted(seen)]), *state]


def _recurring(
    shares: Tensor, lengths: Tensor | None, state: State, weights: State, order: int, cell: dict[str, Any]
) -> State:
    def turned(x: Tensor) -> Tensor:
        return x if order > 0 else x[::-1]

    times = counting(shares, shares.shape[0])[:, None, None]
    going = None if lengths is None else lengths[:, None].astype(times.dtype) > times
    inputs = [turned(shares), None if going is None else turned(going), *state, *weights]
    every = shares.builder.emit(RECUR, inputs, cell | {"states": len(state)})
    seen = turned(every[0])
    return [seen if going is None else shares.op.Where(going, seen, 0), *(each[-1] for each in every)]


def _stack(parts: Sequence[Tensor]) -> Tensor:
    return parts[0].op.Concat(*(part[None] for part in parts), axis=0)


def _unstack(x: Tensor) -> list[Tensor]:
    """By halves: a slice's gradient is as large as what it was cut from, so a cut for each step is quadratic."""
    half = x.shape[0] // 2
    return _unstack(x[:half]) + _unstack(x[half:]) if half else [x.reshape(x.shape[1:])]
