"""What every optimizer has: hyperparameters that are checked, scheduled and grouped."""

import fnmatch
import math
import numbers
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any, ClassVar

from stageline.ir.errors import Error, as_names, unknown, whole_number
from stageline.ir.graph import Shape
from stageline.ops.tensor import Tensor

# A hyperparameter is a number, or a function from the number of updates so far to one.
Setting = float | Callable[[int], float]
Groups = Mapping[str, Mapping[str, Any]]

_STRUCTURAL = (  # a change compiles anew
    *("amsgrad", "centered", "factored", "min_dim_size_to_factor", "sparse"),
    *("ns_coefficients", "ns_steps", "adjust_lr_fn", "adamw"),
)
_GLOBAL = ("max_grad_norm", "loss_scale", "groups", *_STRUCTURAL)
_FLAGS = (
    *("nesterov", "maximize", "amsgrad", "bias_correction", "trust_ratio"),
    *("centered", "factored", "multiply_by_parameter_scale"),
)
_ADJUSTMENTS = ("original", "match_rms_adamw")  # of Muon's rate, to a matrix's shape
DYNAMIC = "dynamic"
_OPTIONAL = ("loss_scale", "max_grad_norm", "max_weight_norm", "clipping_threshold")


class Optimizer:
    """Hyperparameters are attributes. Set them between runs; no new number causes a recompile.

    `groups` maps globs over weight names to hyperparameters that differ for those weights. Where several match,
    later ones win. `max_grad_norm` clips the norm of all gradients together. `loss_scale` multiplies the loss for
    the backward pass, and is divided out again before clipping. It may be "dynamic", as it is by default in
    float16. `sparse` lists globs of tables in which a step touches only the rows that were looked up.
    """

    lr: Setting
    max_grad_norm: Setting | None
    loss_scale: Setting | str | None
    groups: Groups
    sparse: tuple[str, ...]
    by_rows: ClassVar[bool] = True  # whether the step of one row of a weight is independent of the others

    def __init__(self, common: Mapping[str, Any], **own: Any) -> None:
        given = {**own, "max_grad_norm": None, "loss_scale": None, "groups": None, "sparse": ()}
        self.__dict__.update(given)
        for name, value in {**given, **common}.items():
            setattr(self, name, value)

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in self.__dict__:
            raise unknown(f"{type(self).__name__} hyperparameter", name, self.__dict__)
        if name == "sparse" and value and not self.by_rows:
            raise Error(f"{type(self).__name__} scales its step by norms of the whole weight, so it cannot be sparse.")
        self.__dict__[name] = self._checked_groups(value or {}) if name == "groups" else _checked(name, value)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{name}={value!r}' for name, value in self.__dict__.items())})"

    def _checked_groups(self, groups: Any) -> Groups:
        if not isinstance(groups, Mapping) or not all(
            isinstance(k, str) and isinstance(x, Mapping) for k, x in groups.items()
        ):
            raise Error(f"groups must look like {{'*/bias': {{'weight_decay': 0}}}}, not {groups!r}.")
        local = [name for name in self.__dict__ if name not in _GLOBAL]
        for name in (name for group in groups.values() for name in group if name not in local):
            raise unknown("hyperparameter that a group can set", name, local)
        return {glob: {name: _checked(name, value) for name, value in group.items()} for glob, group in groups.items()}

    @property
    def structure(self) -> Hashable:
        """All that the compiled update depends on."""
        return tuple(self.groups), *(self.__dict__.get(name) for name in _STRUCTURAL)

    def groups_of(
        self, weights: Sequence[str], matching: Callable[[str], Collection[str]] | None = None
    ) -> dict[str, tuple[str, ...]]:
        """The globs that apply to each weight."""
        matches = {glob: set(matching(glob) if matching else fnmatch.filter(weights, glob)) for glob in self.groups}
        return {name: tuple(glob for glob in self.groups if name in matches[glob]) for name in weights}

    def settings(self, step: int, globs: Sequence[str] = ()) -> SimpleNamespace:
        """The hyperparameters of an update, for a weight to which `globs` apply."""
        values = {name: value for name, value in self.__dict__.items() if name != "groups"}
        for glob in globs:
            values.update(self.groups[glob])
        return SimpleNamespace(**{name: _checked(name, x(step) if callable(x) else x) for name, x in values.items()})

    def rule_for(self, weight: str) -> "Optimizer":
        """What gives this weight's `slots` and `update`."""
        return self

    def slots(self, shape: Shape) -> dict[str, Shape]:
        """The state that is kept for a weight of this shape. It starts as zeros."""
        raise NotImplementedError

    def coefficients(self, h: SimpleNamespace, t: int) -> dict[str, float]:
        """The numbers that `update` needs for the t-th update, counting from 1."""
        raise NotImplementedError

    def joint_sets(self, weights: Sequence[str]) -> list[list[str]]:
        """Sets of weights whose `update` gets `c.joint_norm`: the norm of what `measured` gives for all of the set."""
        return []

    def measured(self, c: SimpleNamespace, w: Tensor, g: Tensor, *state: Tensor) -> Tensor:
        return g

    def update(self, c: SimpleNamespace, w: Tensor, g: Tensor, *state: Tensor) -> tuple[Tensor, ...]:
        """The new weight, and the new state."""
        raise NotImplementedError


def _checked(name: str, value: Any) -> Any:
    if name in ("sparse", "adamw"):
        return tuple(as_names(name, value or ()))
    if name in ("min_dim_size_to_factor", "ns_steps"):
        return whole_number(name, value)
    if name == "adjust_lr_fn":
        if value not in (None, *_ADJUSTMENTS):
            raise unknown(name, value, _ADJUSTMENTS)
        return value
    if name == "ns_coefficients":
        if not (isinstance(value, Sequence) and len(value) == 3 and all(isinstance(x, numbers.Real) for x in value)):
            raise Error(f"ns_coefficients must be three numbers, not {value!r}.")
        return tuple(map(float, value))
    if callable(value) and name not in ("beta", *_FLAGS):
        try:
            _checked(name, value(0))
        except TypeError as error:
            raise Error(f"A function for {name} must take the number of updates so far: {error}") from error
        return value
    if value is None and name in _OPTIONAL:
        return value
    if name == "loss_scale" and isinstance(value, str):
        if value != DYNAMIC:
            raise Error(f"loss_scale must be a number above 0 or {DYNAMIC!r}, not {value!r}.")
        return value
    if name in _FLAGS:
        if value not in (True, False):
            raise Error(f"{name} must be True or False, not {value!r}.")
        return bool(value)
    if name == "betas":
        if not (isinstance(value, Sequence) and len(value) == 2 and all(_checked("beta", x) < 1 for x in value)):
            raise Error(f"betas must be two numbers, each at least 0 and below 1, not {value!r}.")
        return tuple(map(float, value))
    positive, endless = name in ("loss_scale", "max_grad_norm", "clipping_threshold"), name.startswith("max_")
    if not isinstance(value, numbers.Real) or not (float(value) > 0 or (value == 0 and not positive)):
        raise Error(f"{name} must be a number {'above' if positive else 'no less than'} 0, not {value!r}.")
    if math.isinf(value) and not endless:
        raise Error(f"{name} must be finite.")
    return float(value)
