"""PopART's optimizers: dicts of values, each of which is constant or may be changed between runs."""

import math
import numbers
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np

from stageline.compat.popart.enums import AdamMode, AdaptiveMode, DataType, SGDAccumulatorAndMomentum, WeightDecayMode
from stageline.compat.popart.errors import also_spelt, refusal, runtime_refusal, translating
from stageline.compat.popart.tensors import dtype_of
from stageline.compat.popart.training import equations
from stageline.compat.popart.training.equations import Equations, Form
from stageline.ir.errors import Error

_PLURALS = {"nesterov": "nesterov", "eps": "eps", "maxWeightNorm": "mwn"}


@translating
class OptimizerValue:
    def __init__(self, val: Any = 0.0, isConst: bool = True) -> None:
        if isinstance(val, OptimizerValue):
            val, isConst = val.val(), val.isConst()
        elif isinstance(val, tuple | list) and len(val) == 2:
            val, isConst = val
        if not isinstance(val, numbers.Real | np.ndarray | np.bool_) or np.asarray(val).size != 1:
            raise refusal(
                "A value in the optimizer map must be a py::tuple (in getOptimizerValueDictionary)",
                f"It must be a pair (number, isConst), not {val!r}.",
            )
        self._value, self._constant = float(np.asarray(val).item()), bool(isConst)

    def val(self) -> float:
        return self._value

    def isConst(self) -> bool:
        return self._constant


@translating
class ClipNormSettings:
    def __init__(self, weightIds: Sequence[str] | None, maxNorm: float) -> None:
        if not maxNorm >= 0:
            raise Error(f"maxNorm must be at least 0, not {maxNorm!r}.")
        self.weightIds, self.maxNorm = None if weightIds is None else tuple(weightIds), float(maxNorm)

    @staticmethod
    def clipWeights(weightIds: Sequence[str], maxNorm: float) -> "ClipNormSettings":
        return ClipNormSettings(weightIds, maxNorm)

    @staticmethod
    def clipAllWeights(maxNorm: float) -> "ClipNormSettings":
        return ClipNormSettings(None, maxNorm)


class OptimizerValueMap:
    """One hyperparameter, for all weights."""

    def __init__(self, optimizer: "Optimizer", name: str) -> None:
        self._optimizer, self._name = optimizer, name

    def getDefault(self) -> OptimizerValue:
        return self._optimizer._values[None][self._name]

    def get(self, id: str) -> OptimizerValue:
        return self._optimizer._values.get(id, self._optimizer._values[None])[self._name]


@translating
class Optimizer:
    _defaults: ClassVar[dict[str, float]]
    _equations: ClassVar[type[Equations]]
    _kind: ClassVar[str]

    def __init__(
        self, values: Mapping[str, Any] | None, clipping: Sequence[ClipNormSettings], types: Mapping[str, Any]
    ) -> None:
        given = dict(values or {})
        if not all(isinstance(key, str) for key in given):
            raise Error("A key in the optimizer map input must be a py::str (in getOptimizerValueDictionary)")
        self._scale = OptimizerValue(given.pop("lossScaling", 1.0))
        spellings = {f"default{name[0].upper()}{name[1:]}": name for name in self._defaults}
        spellings |= {name: name for name in ("nesterov", "maxWeightNorm") if name in self._defaults}
        for key in (key for key in given if key not in spellings):
            keys = " ".join([*spellings, "lossScaling"])
            raise refusal(f"Invalid {self._kind} key, {key}, the allowed keys are ( {keys} )", f"Invalid key: {key!r}.")
        usual = {name: OptimizerValue(value) for name, value in self._defaults.items()}
        self._values: dict[str | None, dict[str, OptimizerValue]] = {None: self._read(given, spellings, usual)}
        self._clipping, self._types = list(clipping), dict(types)
        if self._scale.val() == 0:
            raise Error("Loss scaling cannot be 0")
        if not self._scale.val() > 0:
            raise Error(f"lossScaling must be above 0, not {self._scale.val()}.")

    def _read(self, given: Mapping[str, Any], spellings: Mapping[str, str], usual: dict[str, OptimizerValue]) -> Any:
        values = usual | {spellings[key]: OptimizerValue(x) for key, x in given.items()}
        if values["learningRate"].val() == 0 and values["learningRate"].isConst():
            raise Error(f"Constant, zero learning rate in {self._kind}, bailing as this might be a user error.")
        for name, value in values.items():
            _check_value(self._kind, name, value.val())
        return values

    def insertSpecific(self, weightId: str, values: Mapping[str, Any]) -> None:
        for key in (key for key in values if key not in self._defaults):
            keys = " ".join(self._defaults)
            raise Error(f"Invalid key {key} in {self._kind}::insertSpecific. Permitted keys are ( {keys} )")
        if weightId in self._values:
            raise Error(
                f"Attempt to insert specific value for optimization Tensor {weightId} failed as there is already a "
                f"specific value for {weightId} present."
            )
        self._values[weightId] = self._read(values, {name: name for name in self._defaults}, self._values[None])

    def __getattr__(self, name: str) -> Any:
        """`learningRates()`, `beta1s()` and the like."""
        if name.removesuffix("s") not in self._defaults or not name.endswith(("s", "nesterov")):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        return lambda: OptimizerValueMap(self, name.removesuffix("s"))

    def lossScaling(self) -> OptimizerValue:
        return self._scale

    def getLossScalingVal(self) -> float:
        return self._scale.val()

    def _moves(self, weight: str | None) -> bool:
        momentum = self._values.get(weight, self._values[None]).get("momentum")
        return bool(momentum and (momentum.val() or not momentum.isConst()))

    def _form(self) -> Form:
        raise NotImplementedError

    def saved_slots(self, weight: str, dtype: np.dtype) -> dict[str, np.dtype]:
        """The state that PopART keeps for a weight, with its types."""
        optional = {"Accl3"} if isinstance(self, Adaptive) else {"Accl", "Accl1"} if isinstance(self, SGD) else set()
        types = {slot: self._types.get(slot, DataType.UNDEFINED) for slot in self._form().slots}
        kept = (slot for slot in types if slot not in optional or self._moves(weight))
        return {slot: dtype if types[slot] is DataType.UNDEFINED else dtype_of(types[slot]) for slot in kept}

    def _check_clipping(self, weights: Collection[str]) -> None:
        members = [name for each in self._clipping for name in each.weightIds or ()]
        if len(self._clipping) > 1 and any(each.weightIds is None for each in self._clipping):
            raise Error(
                "Multiple clip groups specified, but one has the mode 'ClipAllWeights'. When using "
                "ClipNormSettings.clipAllWeights(...), only one group should be specified."
            )
        if len(set(members)) < len(members):
            raise Error("A weight may be in one ClipNormSettings only.")
        for name in (name for name in members if name not in weights):
            advice = f"ClipNormSettings names {name!r}, which is not a weight."
            raise refusal(f"Could not find a varupdate op for tensor {name}", advice)

    def clipped_sets(self, weights: Collection[str]) -> list[list[str]]:
        return [list(weights if each.weightIds is None else each.weightIds) for each in self._clipping]

    def values_for(self, weight: str | None) -> dict[str, float]:
        return {name: x.val() for name, x in self._values.get(weight, self._values[None]).items()}

    def equations(self, weights: Collection[str], share: float) -> Equations:
        """`share` is what the sum of the micro-batches' gradients is multiplied by."""
        self._check_clipping(weights)
        limits = {name: each.maxNorm for each in self._clipping for name in each.weightIds or ()}
        usual_limit = next((each.maxNorm for each in self._clipping if each.weightIds is None), math.inf)

        def numbers_for(weight: str | None) -> dict[str, float]:
            own = self.values_for(weight)
            own |= {"looks_ahead": own.pop("nesterov", 0.0), "max_weight_norm": own.pop("maxWeightNorm", 0.0)}
            return own | {"moves": float(self._moves(weight)), "max_norm": limits.get(weight or "", usual_limit)}

        groups = {name: numbers_for(name) for name in weights if name in self._values or name in limits}
        form = replace(self._form(), clipped=tuple(each.weightIds for each in self._clipping))
        return self._equations(form, numbers_for(None) | {"share": share}, groups=groups, loss_scale=self._scale.val())

    def check_replacement(self, other: "Optimizer") -> None:
        if not isinstance(other, Optimizer):
            raise Error(f"An optimizer must be one of PopART's, not {other!r}.")
        for difference in self._differences(other):
            raise runtime_refusal(f"New optimizer is not a valid replacement. {difference}")

    def _differences(self, other: "Optimizer") -> Iterator[str]:
        """In what the compiled step depends on."""
        if len(self._clipping) != len(other._clipping):
            yield "Clip norm settings do not match."
        for number, (old, new) in enumerate(zip(self._clipping, other._clipping, strict=True)):
            if vars(old) != vars(new):
                yield f"Clip norm settings at index {number} do not match."
        if self._kind != other._kind:
            yield f"Can not replace optimizer of type {self._kind} with new optimizer of type {other._kind}"
        if self._form().mode != other._form().mode:
            yield f"{self._kind} modes do not match"
        if self._form().l2 != other._form().l2:
            yield "Weight decay modes do not match"
        if problem := _change(self._scale, other._scale):
            yield f"Problem with loss scaling. {problem}"
        for name in self._defaults:
            plural = _PLURALS.get(name, f"{_words(name)}s")
            yield from (f"Problem with {plural}. {problem}" for problem in self._changes(other, name))
        if self._form() != other._form():
            yield "It keeps other state."

    def _changes(self, other: "Optimizer", name: str) -> Iterator[str]:
        if problem := _change(self._values[None][name], other._values[None][name]):
            yield f"Default value is not a valid replacement. {problem}"
        if len(self._values) != len(other._values):
            yield "Replacement OptimizerValueMap has a different number of specific tensors."
        for weight, values in self._values.items():
            if weight not in other._values:
                yield f"Could not find tensor {weight} in replacement OptimizerValueMap."
            elif problem := _change(values[name], other._values[weight][name]):
                yield f"OptimizerValue for tensor {weight} is not a valid replacement.{problem}"


def _change(old: OptimizerValue, new: OptimizerValue) -> str:
    if old.isConst() != new.isConst():
        return "Can not replace a constant value with a non constant value."
    return "Values are constant but do not match." if old.isConst() and old.val() != new.val() else ""


def _words(name: str) -> str:
    return "".join(f" {c.lower()}" if c.isupper() else c for c in name)


def _check_value(kind: str, name: str, value: float) -> None:
    if not math.isfinite(value):
        raise Error(f"The {_words(name)} in {kind} must be finite, not {value}.")
    if (name == "eps" and value < 0) or (name == "velocityScaling" and value <= 0):
        raise Error(f"Non-positive {_words(name)} ({value:g}) in {kind} is not supported")
    if value < 0:
        stop = "." * (name == "learningRate")
        raise Error(f"Negative {_words(name)} ({value:g}) in {kind}, bailing as this might be a user error{stop}")


@translating
class SGD(Optimizer):
    _defaults: ClassVar = {
        "learningRate": 0.1,
        "weightDecay": 0,
        "momentum": 0,
        "dampening": 0,
        "velocityScaling": 1,
        "nesterov": 0,
    }
    _equations, _kind = equations.Sgd, "SGD"

    @also_spelt(pyd="optimizer")
    def __init__(self, optimizer: Any = None, *rest: Any, **keywords: Any) -> None:
        if isinstance(optimizer, numbers.Real) or "learning_rate" in keywords:  # as in 2019
            given = [] if optimizer is None else [optimizer, *rest]
            optimizer, rest, keywords = _plain_values(False, *given, **keywords), (), {}
        self._configure(optimizer, *rest, **keywords)

    def _configure(
        self,
        values: Any,
        clip_norm_settings: Sequence[ClipNormSettings] = (),
        accumulatorAndMomentum: Any = SGDAccumulatorAndMomentum.Combined,
        accumType: Any = DataType.UNDEFINED,
        accl1Type: Any = DataType.UNDEFINED,
        debugContext: Any = "",
    ) -> None:
        super().__init__(values, clip_norm_settings, {"Accl1": accl1Type})
        self._slot = "Accl" if accumulatorAndMomentum is SGDAccumulatorAndMomentum.Combined else "Accl1"

    def _form(self) -> Form:
        return Form("SGD", (self._slot,) * any(map(self._moves, self._values)))


def _plain_values(constant: bool, learning_rate: float, weight_decay: float = 0.0, loss_scaling: float = 1.0) -> Any:
    values = {"defaultLearningRate": learning_rate, "defaultWeightDecay": weight_decay, "lossScaling": loss_scaling}
    return {key: (value, constant) for key, value in values.items()}


class ConstSGD(SGD):
    def __init__(
        self,
        learning_rate: float,
        weight_decay: float = 0.0,
        loss_scaling: float = 1.0,
        clip_norm_settings: Sequence[ClipNormSettings] = (),
    ) -> None:
        super().__init__(_plain_values(True, learning_rate, weight_decay, loss_scaling), clip_norm_settings)


@translating
class Adam(Optimizer):
    _defaults: ClassVar = {
        "learningRate": 0.1,
        "weightDecay": 0,
        "beta1": 0.9,
        "beta2": 0.999,
        "eps": 1e-6,
        "maxWeightNorm": 10,
    }
    _equations, _kind = equations.Adam, "Adam"

    @also_spelt(values="optimizer")
    def __init__(
        self,
        optimizer: Mapping[str, Any] | None = None,
        mode: Any = AdamMode.Adam,
        weight_decay_mode: Any = WeightDecayMode.Decay,
        accum_type: Any = DataType.UNDEFINED,
        accl1_type: Any = DataType.FLOAT,
        accl2_type: Any = DataType.FLOAT,
        clip_norm_settings: Sequence[ClipNormSettings] = (),
        scaled_optimizer_state: bool = False,
        debugContext: Any = "",
    ) -> None:
        super().__init__(
            optimizer, clip_norm_settings, {"Accl1": accl1_type, "Accl2": accl2_type, "Step": DataType.FLOAT}
        )
        self.has_scaled_state = bool(scaled_optimizer_state)
        self._mode, self._l2 = AdamMode(mode).name, weight_decay_mode is WeightDecayMode.L2Regularization

    def _form(self) -> Form:
        return Form(self._mode, ("Accl1", "Accl2", "Step")[: 2 if self._mode.endswith("NoBias") else 3], self._l2)


@translating
class Adaptive(Optimizer):
    _defaults: ClassVar = {"learningRate": 0.01, "weightDecay": 0, "alpha": 0.99, "momentum": 0, "eps": 1e-6}
    _equations, _kind = equations.Adaptive, "Adaptive"

    @also_spelt(values="optimizer")
    def __init__(
        self,
        optimizer: Mapping[str, Any] | None = None,
        mode: Any = AdaptiveMode.RMSProp,
        weight_decay_mode: Any = WeightDecayMode.Decay,
        accum_type: Any = DataType.UNDEFINED,
        accl1_type: Any = DataType.FLOAT,
        accl2_type: Any = DataType.FLOAT,
        accl3_type: Any = DataType.FLOAT,
        rmsprop_tf_variant: bool = False,
        debugContext: Any = "",
    ) -> None:
        super().__init__(optimizer, (), {"Accl1": accl1_type, "Accl2": accl2_type, "Accl3": accl3_type})
        self._mode, self._l2 = AdaptiveMode(mode).name, weight_decay_mode is WeightDecayMode.L2Regularization
        self._tensorflow = bool(rmsprop_tf_variant)
        if self._tensorflow and not self._mode.endswith("RMSProp"):
            raise Error("The rmspropTFVariant parameter is only valid with the RMSProp and CenteredRMSProp optimizers.")

    def _form(self) -> Form:
        second, third = self._mode in ("CenteredRMSProp", "AdaDelta"), any(map(self._moves, self._values))
        return Form(self._mode, ("Accl1", *["Accl2"] * second, *["Accl3"] * third), self._l2, self._tensorflow)
