"""A PyTorch optimizer as one of ours: its hyperparameters, its groups and its state."""

from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch

from stageline.compat.poptorch import optim
from stageline.compat.poptorch.errors import UnsupportedError, UsageError
from stageline.compat.poptorch.running.arrays import to_array, to_tensor
from stageline.compiler.hyperparameters import Optimizer
from stageline.compiler.training import optimizers
from stageline.ops.tensor import Tensor
from stageline.train.session import Session


class _TensorFlowRMSprop(optimizers.RMSprop):
    """The mean square starts at 1, eps is inside the root, and the velocity includes the rate."""

    def coefficients(self, h: SimpleNamespace, t: int) -> dict[str, float]:
        return super().coefficients(h, t) | {"start": float(t == 1)}

    def update(self, c: SimpleNamespace, w: Tensor, g: Tensor, *state: Tensor) -> tuple[Tensor, ...]:
        g = c.sign * g + c.weight_decay * w
        square = c.alpha * (state[1] + c.start) + c.intake * g * g
        means = [c.alpha * old + c.intake * g for old in state[2:]]
        spread = square - means[0] * means[0] if means else square
        velocity = c.momentum * state[0] + c.lr * g / g.op.Sqrt(spread + c.eps)
        return w - velocity, velocity, square, *means


class _Kind(NamedTuple):
    ours: type[Optimizer]
    settings: str  # of each group
    slots: Mapping[str, str]  # PyTorch's name for each of ours


_MOMENTS = {"mean": "exp_avg", "square": "exp_avg_sq", "largest_square": "max_exp_avg_sq"}
_ADAM = "lr betas eps weight_decay maximize"
_RMSPROP = {"velocity": "momentum_buffer", "square": "square_avg", "mean": "grad_avg"}
_KINDS: dict[type, _Kind] = {
    torch.optim.SGD: _Kind(
        optimizers.SGD, "lr momentum dampening weight_decay nesterov maximize", {"velocity": "momentum_buffer"}
    ),
    torch.optim.AdamW: _Kind(optimizers.AdamW, _ADAM, _MOMENTS),
    torch.optim.Adam: _Kind(optimizers.Adam, _ADAM, _MOMENTS),
    torch.optim.RMSprop: _Kind(optimizers.RMSprop, "lr alpha eps weight_decay momentum maximize", _RMSPROP),
    optim.LAMB: _Kind(optimizers.Lamb, "lr betas eps weight_decay bias_correction max_weight_norm", _MOMENTS),
}


def kind_of(optimizer: Any) -> _Kind:
    found = next((kind for base, kind in _KINDS.items() if isinstance(optimizer, base)), None)
    if found is None:
        raise UnsupportedError(
            f"Unsupported optimizer type {type(optimizer).__name__}. Use SGD, Adam, AdamW, RMSprop or LAMB."
        )
    if optimizer.defaults.get("decoupled_weight_decay"):
        return found._replace(ours=optimizers.AdamW)
    return found._replace(ours=_TensorFlowRMSprop) if getattr(optimizer, "use_tf_variant", False) else found


class Updates:
    """`weights` are the export's tensors. Those that the optimizer lacks are not trained."""

    def __init__(self, optimizer: torch.optim.Optimizer, weights: Mapping[str, torch.Tensor]) -> None:
        self.theirs, self._kind = optimizer, kind_of(optimizer)
        names = {id(x): name for name, x in weights.items() if x.requires_grad}
        self._members = [[names[id(x)] for x in each["params"] if id(x) in names] for each in optimizer.param_groups]
        self.trained = {name: weights[name] for members in self._members for name in members}
        if names and not self.trained:
            raise UsageError("The optimizer has none of the model's parameters. Make it from model.parameters().")

    def ours(self) -> Optimizer:
        """With the hyperparameters as they are now. The largest group gives the defaults."""
        theirs, groups = self.theirs, [self._settings(group) for group in self.theirs.param_groups]
        main = max(range(len(groups)), key=lambda number: len(self._members[number]))
        common = {
            "loss_scale": getattr(theirs, "loss_scaling", 1),
            "max_grad_norm": getattr(theirs, "max_grad_norm", None),
        }
        for name in {"amsgrad", "centered"} & theirs.defaults.keys():
            if len(values := {bool(group[name]) for group in theirs.param_groups}) > 1:
                raise UnsupportedError(f"{name} must be the same in all parameter groups.")
            common[name] = values.pop()
        others = {name: groups[n] for n, members in enumerate(self._members) if n != main for name in members}
        kind: Any = self._kind.ours
        made: Optimizer = kind(**groups[main], **common, groups=others)
        return made

    def _settings(self, group: Mapping[str, Any]) -> dict[str, Any]:
        given = {"bias_correction": getattr(self.theirs, "bias_correction", True), **self.theirs.defaults, **group}
        return {name: _number(given[name]) for name in self._kind.settings.split()}

    def fetch_state(self, session: Session) -> None:
        if not (steps := session.step - session.skipped):
            return
        for name, slots in session.state().items():
            if name in self.trained:
                state = {self._kind.slots[slot]: to_tensor(array) for slot, array in slots.items()}
                self.theirs.state[self.trained[name]] = state | {"step": torch.tensor(float(steps))}

    def push_state(self, session: Session) -> None:
        """What the optimizer has no state for starts afresh."""
        states = {name: self.theirs.state.get(x, {}) for name, x in self.trained.items()}

        def content(name: str, slot: str, shape: Any) -> np.ndarray:
            x = states[name].get(self._kind.slots[slot])
            return np.zeros(shape, np.float32) if x is None else to_array(x)

        slots = {name: session.optimizer.slots(tuple(x.shape)) for name, x in self.trained.items()}
        session.set_state({name: {x: content(name, x, shape) for x, shape in slots[name].items()} for name in slots})
        steps = max((int(state.get("step", 1)) for state in states.values() if state), default=0)
        session.step = steps + session.skipped


def _number(value: Any) -> Any:
    if isinstance(value, tuple | list):
        return tuple(map(_number, value))
    return value.item() if isinstance(value, torch.Tensor) else value
