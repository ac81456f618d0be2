"""Recurrent layers, unrolled over time."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from stageline.ir.graph import Node, Value
from stageline.ir.limits import check_steps
from stageline.ir.parts import BROADCAST, Constraint
from stageline.ir.sizes import capacity
from stageline.ops.axes import Axis
from stageline.ops.helpers import expand
from stageline.ops.tables import Unsupported, axes_of, decomposition, multiply_adds_of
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


@decomposition("RNN")
def rnn(y: Tensor, *inputs: Any, **attrs: Any) -> State:
    return _unroll(Cell.rnn, 1, ["Tanh"], *inputs, **attrs)


@decomposition("GRU")
def gru(y: Tensor, *inputs: Any, linear_before_reset: int = 0, **attrs: Any) -> State:
    step = functools.partial(Cell.gru, linear_before_reset=linear_before_reset)
    return _unroll(step, 1, ["Sigmoid", "Tanh"], *inputs, **attrs)


@decomposition("LSTM")
def lstm(y: Tensor, *inputs: Any, input_forget: int = 0, **attrs: Any) -> State:
    step = functools.partial(Cell.lstm, input_forget=input_forget)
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
    step: Callable[..., State],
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
    check_steps(steps * directions, "steps")
    names = [name.decode() if isinstance(name, bytes) else name for name in activations] or [*usual] * directions
    if unusual := [name for name, value in others.items() if value] + sorted({*names} - {"Sigmoid", "Tanh", "Relu"}):
        raise Unsupported(f"it uses {unusual[0]}")
    zero = x.builder.constant(0, x.dtype)
    bias = (expand(zero, (directions, 2 * r.shape[1])) if bias is None else bias).reshape(directions, 2, -1, 1, hidden)

    results = []
    for way in range(directions):
        cell = Cell(
            r[way].reshape(-1, hidden, hidden).swapaxes(1, 2),
            bias[way, 1],
            None if peepholes is None else peepholes[way].reshape(3, hidden),
            [getattr(op, name) for name in names[way * len(usual) :][: len(usual)]],
        )
        shares = _unstack((x @ w[way].T).reshape(steps, batch, -1, hidden).swapaxes(1, 2) + bias[way, 0])
        state: State = [expand(zero, (batch, hidden)) if s is None else s[way] for s in (first_h, first_c)[:states]]
        seen = {}
        for time in range(steps)[:: -1 if way or direction == "reverse" else 1]:
            new = step(cell, shares[time], *state)
            seen[time] = new[0]
            if lengths is not None:
                going = lengths[:, None] > time
                seen[time] = op.Where(going, new[0], 0)
                new = [op.Where(going, *pair) for pair in zip(new, state, strict=True)]
            state = new
        if lengths is not None:  # ONNX Runtime gives an empty sequence zeros, not its first state
            state = [op.Where(lengths[:, None] > 0, each, 0) for each in state]
        results.append([_stack([seen[time] for time in range(steps)]), *state])
    every, *last = map(_stack, zip(*results, strict=True))
    return [every.swapaxes(0, 1), *last]


def _stack(parts: Sequence[Tensor]) -> Tensor:
    return parts[0].op.Concat(*(part[None] for part in parts), axis=0)


def _unstack(x: Tensor) -> list[Tensor]:
    """By halves: a slice's gradient is as large as what it was cut from, so a cut for each step is quadratic."""
    half = x.shape[0] // 2
    return _unstack(x[:half]) + _unstack(x[half:]) if half else [x.reshape(x.shape[1:])]
