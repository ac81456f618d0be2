"""PopART's optimizers: dicts of values, each of which is constant or may be changed between runs."""

import math
import numbers
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np

from stageline.compat.popart.enums import AdamMode, AdaptiveMode, DataType, SGDAccumulatorAndMomentum, WeightDecayMode
from stageline.compat.popart.errors import translating
from stageline.compat.popart.tensors import dtype_of
from stageline.compat.popart.training import equations
from stageline.compat.popart.training.equations import Equations, Form
from stageline.ir.errors import Error


@translating
class OptimizerValue:
    def __init__(self, val: Any = 0.0, isConst: bool = True) -> None:
        if isinstance(val, OptimizerValue):
            val, isConst = val.val(), val.isConst()
        elif isinstance(val, tuple | list) and len(val) == 2:
            val, isConst = val
        if not isinstance(val, numbers.Real | np.ndarray | np.bool_) or np.asarray(val).size != 1:
            raise Error(f"An optimizer's value must be a pair (number, isConst), not {val!r}.")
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


class ValueMap:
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

    def __init__(
        self, values: Mapping[str, Any] | None, clipping: Sequence[ClipNormSettings], types: Mapping[str, Any]
    ) -> None:
        given = dict(values or {})
        self._scale = OptimizerValue(given.pop("lossScaling", 1.0))
        spellings = {f"default{name[0].upper()}{name[1:]}": name for name in self._defaults}
        spellings |= {name: name for name in ("nesterov", "maxWeightNorm") if name in self._defaults}
        usual = {name: OptimizerValue(value) for name, value in self._defaults.items()}
        self._values: dict[str | None, dict[str, OptimizerValue]] = {None: self._read(given, spellings, usual)}
        self._clipping, self._types = list(clipping), dict(types)
        members = [name for each in self._clipping for name in each.weightIds or ()]
        if len(self._clipping) > 1 and any(each.weightIds is None for each in self._clipping):
            raise Error("If clipAllWeights is used, it must be the only ClipNormSettings.")
        if len(set(members)) < len(members):
            raise Error("A weight may be in one ClipNormSettings only.")
        if not self._scale.val() > 0:
            raise Error(f"lossScaling must be above 0, not {self._scale.val()}.")

    def _read(self, given: Mapping[str, Any], spellings: Mapping[str, str], usual: dict[str, OptimizerValue]) -> Any:
        for key in (key for key in given if key not in spellings):
            raise Error(
                f"Invalid key for {type(self).__name__}, '{key}'. The allowed keys are ( {' '.join(spellings)} )"
            )
        values, kind = usual | {spellings[key]: OptimizerValue(x) for key, x in given.items()}, type(self).__name__
        if values["learningRate"].val() == 0 and values["learningRate"].isConst():
            raise Error(f"Constant, zero learning rate in {kind}")
        for name, value in values.items():
            if not 0 <= value.val() < math.inf or (name == "velocityScaling" and not value.val()):
                words = "".join(f" {c.lower()}" if c.isupper() else c for c in name)
                raise Error(f"Negative {words} ({value.val()}) in {kind}, or one that cannot be used")
        return values

    def insertSpecific(self, weightId: str, values: Mapping[str, Any]) -> None:
        if weightId in self._values:
            raise Error(f"There is already a specific value for {weightId}.")
        self._values[weightId] = self._read(values, {name: name for name in self._defaults}, self._values[None])

    def __getattr__(self, name: str) -> Any:
        """`learningRates()`, `beta1s()` and the like."""
        if name.removesuffix("s") not in self._defaults or not name.endswith("s"):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        return lambda: ValueMap(self, name.removesuffix("s"))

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

    def equations(self, weights: Collection[str], share: float) -> Equations:
        """`share` is what the sum of the micro-batches' gradients is multiplied by."""
        limits = {name: each.maxNorm for each in self._clipping for name in each.weightIds or ()}
        for name in limits.keys() - set(weights):
            raise Error(f"ClipNormSettings names {name!r}, which is not a weight.")
        usual_limit = next((each.maxNorm for each in self._clipping if each.weightIds is None), math.inf)

        def numbers_for(weight: str | None) -> dict[str, float]:
            own = {name: x.val() for name, x in self._values.get(weight, self._values[None]).items()}
            own |= {"looks_ahead": own.pop("nesterov", 0.0), "max_weight_norm": own.pop("maxWeightNorm", 0.0)}
            return own | {"moves": float(self._moves(weight)), "max_norm": limits.get(weight or "", usual_limit)}

        groups = {name: numbers_for(name) for name in weights if name in self._values or name in limits}
        form = replace(self._form(), clipped=tuple(each.weightIds for each in self._clipping))
        return self._equations(form, numbers_for(None) | {"share": share}, groups=groups, loss_scale=self._scale.val())

    def check_replacement(self, other: "Optimizer") -> None:
        def fixed(x: Optimizer) -> dict[str, object]:
            values = {(weight, name): value for weight, each in x._values.items() for name, value in each.items()}
            constants = {
                key: value.val()
                for key, value in (values | {(None, "lossScaling"): x._scale}).items()
                if value.isConst()
            }
            clipping = [vars(each) for each in x._clipping]
            return {
                "type": x._equations,
                "clip norm settings": clipping,
                "weights with specific values": set(x._values),
                "constant values": constants,
                "mode": x._form(),
            }

        if not isinstance(other, Optimizer):
            raise Error(f"An optimizer must be one of PopART's, not {other!r}.")
        for (what, old), new in zip(fixed(self).items(), fixed(other).values(), strict=True):
            if old != new:
                raise Error(
                    f"New optimizer is not a valid replacement for existing optimizer. They differ in their {what}."
                )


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
    _equations = equations.Sgd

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
    _equations = equations.Adam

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
    ) -> None:
        super().__init__(
            optimizer, clip_norm_settings, {"Accl1": accl1_type, "Accl2": accl2_type, "Step": DataType.FLOAT}
        )
        self._mode, self._l2 = AdamMode(mode).name, weight_decay_mode is WeightDecayMode.L2Regularization

    def _form(self) -> Form:
        return Form(self._mode, ("Accl1", "Accl2", "Step")[: 2 if self._mode.endswith("NoBias") else 3], self._l2)


@translating
class Adaptive(Optimizer):
    _defaults: ClassVar = {"learningRate": 0.01, "weightDecay": 0, "alpha": 0.99, "momentum": 0, "eps": 1e-6}
    _equations = equations.Adaptive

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
    ) -> None:
        super().__init__(optimizer, (), {"Accl1": accl1_type, "Accl2": accl2_type, "Accl3": accl3_type})
        self._mode, self._l2 = AdaptiveMode(mode).name, weight_decay_mode is WeightDecayMode.L2Regularization
        self._tensorflow = bool(rmsprop_tf_variant)
        if self._tensorflow and not self._mode.endswith("RMSProp"):
            raise Error("The rmsprop_tf_variant is only valid with the modes RMSProp and CenteredRMSProp.")

    def _form(self) -> Form:
        second, third = self._mode in ("CenteredRMSProp", "AdaDelta"), any(map(self._moves, self._values))
        return Form(self._mode, ("Accl1", *["Accl2"] * second, *["Accl3"] * third), self._l2, self._tensorflow)
