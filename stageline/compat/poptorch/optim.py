"""`poptorch.optim`: PyTorch's optimizers with PopTorch's further arguments. They also step in plain PyTorch."""

import functools
import warnings
from collections.abc import Callable, Iterable
from typing import Any, ClassVar

import torch

from stageline.compat.poptorch.errors import UsageError

__all__ = ["LAMB", "SGD", "Adam", "AdamW", "Optimizer", "RMSprop", "VariableAttributes"]


class VariableAttributes:
    """PopTorch compiles constant attributes in. Here any can change, so the marks are only kept."""

    def __init__(self, variable: Iterable[str]) -> None:
        self._variable = set(variable)

    def isConstant(self, attr: str) -> bool:
        return attr not in self._variable

    def markAsConstant(self, attr: str) -> None:
        self._variable.discard(attr)

    def markAsVariable(self, attr: str) -> None:
        self._variable.add(attr)


class Optimizer(torch.optim.Optimizer):
    _ORDER: ClassVar[str]  # of the positional arguments
    _OWN: ClassVar[dict[str, Any]]  # further attributes of the optimizer, with their defaults
    _GROUP: ClassVar[dict[str, Any]] = {}  # and those of each group

    def __init__(self, params: Any, *args: Any, **kwargs: Any) -> None:
        order = self._ORDER.split()
        if len(args) > len(order) or kwargs.keys() & order[: len(args)]:
            raise UsageError(f"{type(self).__name__} takes each of these once: params, {', '.join(order)}.")
        given = {name: x for name, x in (dict(zip(order, args, strict=False)) | kwargs).items() if x is not None}
        variable = VariableAttributes(given)
        own, group = ({name: given.pop(name, x) for name, x in each.items()} for each in (self._OWN, self._GROUP))
        super().__init__(params, **self._torch_arguments(given))
        vars(self).update(own, variable_attrs=variable)
        self.defaults.update(group)
        for each in self.param_groups:
            each.update(group | each)

    def _torch_arguments(self, given: dict[str, Any]) -> dict[str, Any]:
        return given

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if state_dict.get("ipu_state") and not state_dict.get("state"):
            warnings.warn("The optimizer's state was saved on an IPU, and is not read. It starts afresh.", stacklevel=2)
        restore = functools.partial(_keep_float32, state_dict)
        with self.register_load_state_dict_post_hook(restore, prepend=True):
            super().load_state_dict(state_dict)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {name: getattr(self, name) for name in (*self._OWN, "variable_attrs")}


def _keep_float32(saved: dict[str, Any], optimizer: torch.optim.Optimizer) -> None:
    """PyTorch rounds a loaded state to its weight's type. In half floats, most mean squares would become 0."""
    numbers = (number for group in saved["param_groups"] for number in group["params"])
    weights = (x for group in optimizer.param_groups for x in group["params"])
    for number, weight in zip(numbers, weights, strict=True):
        for name, x in saved["state"].get(number, {}).items():
            if isinstance(x, torch.Tensor) and x.dtype is torch.float32 and weight.dtype.itemsize < x.dtype.itemsize:
                optimizer.state[weight][name] = x.clone()


_COMMON = {"loss_scaling": 1.0, "accum_type": torch.float32, "max_grad_norm": None}
_MOMENTS = _COMMON | dict.fromkeys(
    ["first_order_momentum_accum_type", "second_order_momentum_accum_type"], torch.float32
)
_TYPES = "accum_type first_order_momentum_accum_type second_order_momentum_accum_type"


class SGD(Optimizer, torch.optim.SGD):
    _ORDER = (
        "lr momentum dampening weight_decay nesterov maximize foreach differentiable loss_scaling velocity_scaling "
        "use_combined_accum accum_type velocity_accum_type max_grad_norm"
    )
    _OWN: ClassVar = _COMMON | {"use_combined_accum": False, "velocity_accum_type": torch.float32}
    _GROUP: ClassVar = {"velocity_scaling": 1.0}


class Adam(Optimizer, torch.optim.Adam):
    _ORDER = (
        "lr betas eps weight_decay amsgrad foreach maximize capturable differentiable fused loss_scaling "
        f"{_TYPES} max_grad_norm"
    )
    _OWN = _MOMENTS


class AdamW(Optimizer, torch.optim.AdamW):
    _ORDER = f"lr betas eps weight_decay amsgrad loss_scaling bias_correction {_TYPES} max_grad_norm"
    _OWN: ClassVar = _MOMENTS | {"bias_correction": True}
    bias_correction: bool  # PopTorch keeps it, and corrects the bias all the same


class RMSprop(Optimizer, torch.optim.RMSprop):
    _ORDER = f"lr alpha eps weight_decay momentum centered foreach maximize differentiable loss_scaling {_TYPES}"
    _OWN: ClassVar = _MOMENTS | {"use_tf_variant": False}


class LAMB(Optimizer):
    _ORDER = f"lr betas eps weight_decay bias_correction loss_scaling max_weight_norm {_TYPES}"
    _OWN: ClassVar = _MOMENTS | {"bias_correction": True}
    _GROUP: ClassVar = {"max_weight_norm": 65500.0}
    bias_correction: bool

    def _torch_arguments(self, given: dict[str, Any]) -> dict[str, Any]:
        defaults = {"lr": 1e-3, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 1e-2}
        for name in given.keys() - defaults.keys():
            raise UsageError(f"LAMB has no argument {name!r}.")
        return {"defaults": defaults | given}

    def step(self, closure: Callable[[], float] | None = None) -> Any:
        loss = closure() if closure else None
        with torch.no_grad():
            for group in self.param_groups:
                for weight in (x for x in group["params"] if x.grad is not None):
                    self._update(weight, weight.grad, group)
        return loss

    def _update(self, w: torch.Tensor, g: torch.Tensor, group: dict[str, Any]) -> None:
        state, (beta1, beta2) = self.state[w], group["betas"]
        t = state["step"] = state.get("step", 0) + 1
        mean = state["exp_avg"] = beta1 * state.get("exp_avg", 0) + (1 - beta1) * g
        square = state["exp_avg_sq"] = beta2 * state.get("exp_avg_sq", 0) + (1 - beta2) * g * g
        if self.bias_correction:
            mean, square = mean / (1 - beta1**t), square / (1 - beta2**t)
        step = mean / (square.sqrt() + group["eps"]) + group["weight_decay"] * w
        size, length = w.norm().clamp(max=group["max_weight_norm"]), step.norm()
        w -= group["lr"] * (size / length if size and length else 1) * step
