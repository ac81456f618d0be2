"""The scalars that PopART's optimizers add to a graph, as anchors. The host works them out for each update."""

import functools
import math
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np

from stageline.compat.popart.training.optimizers import Optimizer
from stageline.compiler.plan import GRADIENT

Arrays = Mapping[str, np.ndarray]

# Of one weight's values. `share` is what a mean over the micro-batches multiplies by.
_FORMULAS: dict[str, Callable[[Any], float]] = {
    "weightDecayScaleFactor0": lambda h: 1 - h.learningRate * (1 - h.dampening) * h.weightDecay,
    "scaledLearningRate0": lambda h: h.learningRate * (1 - h.dampening) * h.share / h.lossScaling,
    "scaledWeightDecay1": lambda h: (1 - h.dampening) * h.weightDecay * h.velocityScaling,
    "scaledLearningRate1": lambda h: h.learningRate / h.velocityScaling,
    "dampeningScaleFactor1": lambda h: (1 - h.dampening) * h.velocityScaling * h.share / h.lossScaling,
    "scaledMomentum1": lambda h: h.momentum,
    "learningRate": lambda h: h.learningRate,
    "weightDecay": lambda h: h.weightDecay,
    "lossScaling": lambda h: h.lossScaling,
    "maxWeightNorm": lambda h: h.maxWeightNorm,
    "adamBeta1": lambda h: h.beta1,
    "adamBeta2": lambda h: h.beta2,
    "adamEps": lambda h: h.eps,
}


@dataclass(frozen=True)
class Update:
    optimizer: Optimizer
    equations: Any
    share: float
    factor: float  # of automatic loss scaling
    outputs: Arrays
    weights: Arrays  # these two as they were before it, if an anchor has `gradients`
    state: Mapping[str, Arrays]


@dataclass(frozen=True)
class Scalar:
    value: Callable[[Update], float]
    dtype: type = np.float32
    gradients: Sequence[str] = ()  # the outputs that it reads
    shows_scale: bool = False


def scalar_named(name: str, optimizer: Optimizer, weights: Collection[str], automatic: bool) -> Scalar | None:
    dtype = np.float16 if name.endswith("FLOAT16") else np.float32
    if match := re.fullmatch(r"(\w+?)___(?:default___FLOAT(?:16)?|specific___(.+))", name):
        formula, weight = _FORMULAS.get(match[1]), match[2]
        if not formula or (weight and weight not in weights):
            return None
        try:
            formula(_values(optimizer, weight, 1.0))
        except AttributeError:  # it is another kind of optimizer's
            return None
        return Scalar(lambda update: formula(_values(update.optimizer, weight, update.share)), dtype)
    if name.startswith("lossScaling_"):
        return Scalar(lambda update: update.optimizer.getLossScalingVal(), dtype)
    if automatic and name == "finalLossScale":
        return Scalar(lambda update: update.optimizer.getLossScalingVal() * update.factor, shows_scale=True)
    if automatic and name == "lossScaleUpdateFactor":
        return Scalar(lambda update: update.factor, shows_scale=True)
    for number, group in enumerate(optimizer.clipped_sets(weights)):
        if name == f"GlobalNorm___{number}":
            return Scalar(functools.partial(_joint_norm, group), gradients=[GRADIENT + x for x in group])
    return None


def _values(optimizer: Optimizer, weight: str | None, share: float) -> SimpleNamespace:
    return SimpleNamespace(**optimizer.values_for(weight), lossScaling=optimizer.getLossScalingVal(), share=share)


def _joint_norm(group: Sequence[str], update: Update) -> float:
    """Of what the optimizer clips."""
    equations, total = update.equations, 0.0
    for name in (name for name in group if name in update.state or not equations.form.slots):
        settings = equations.settings(0, [name] * (name in equations.groups))
        coefficients = SimpleNamespace(**equations.coefficients(settings, 1))
        gradient = update.outputs[GRADIENT + name].sum(0, dtype=np.float64)
        state = [update.state[name][slot] for slot in equations.form.slots]
        total += np.square(equations.measured(coefficients, update.weights[name], gradient, *state)).sum()
    return math.sqrt(total)
