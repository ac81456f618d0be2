"""Which of a model's tensors are probabilities, as far as its structure shows."""

import copy
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx

from stageline.frontend.dialects import old_forms
from stageline.ir import protos
from stageline.ir.dtypes import as_dtype, is_float

OLD_SOFTMAX, OLD_LOG_SOFTMAX = f"{old_forms.DOMAIN}.Softmax", f"{old_forms.DOMAIN}.LogSoftmax"
# Operators whose result has only numbers of their first input.
MOVES = ("Transpose", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Expand", "Tile", "Slice", "Gather")

_NEVER_NEGATIVE = ("Exp", "Sigmoid", "HardSigmoid", "Softplus", "Relu", "Abs", "Sqrt", "Not", "Softmax", OLD_SOFTMAX)
_KEEP_SIGN = ("Add", "Sum", "Mul", "Div", "Reciprocal", "Mean", "Concat")
_AVERAGES = ("ReduceMean", "GlobalAveragePool")
# Operators whose result lies between 0 and 1 if their first input does, or if all their inputs do.
_POOLS = (*_AVERAGES, "AveragePool", "ReduceMax", "ReduceMin", "GlobalMaxPool", "MaxPool")
_BLENDS = ("Concat", "Mean", "Max", "Min", "Mul")
_EPSILON = 1e-4  # the most that a guard against dividing by zero may be

Axes = frozenset[int] | None  # None where they are not known


@dataclass(frozen=True)
class Step:
    """A node. Tensors that are surely equal have one name here."""

    op: str
    inputs: tuple[str, ...]
    attrs: dict[str, Any]


@dataclass(frozen=True)
class Normalised:
    """Numbers that are not negative and add up to `total` along `axes`, or some that were picked from such."""

    axes: Axes
    total: float = 1.0


_STORED = Step("", (), {})


class Probabilities:
    """Follows sorted nodes from first to last. `rank` gives a tensor's number of axes."""

    def __init__(
        self, nodes: Iterable[onnx.NodeProto], constants: Mapping[str, np.ndarray], rank: Callable[[str], int]
    ) -> None:
        self._constants, self._rank = dict(constants), rank
        self._steps: dict[str, Step] = {}
        self._first_names: dict[str, str] = {}
        self._seen: dict[tuple[Any, ...], str] = {}
        self._signless: set[str] = set()  # the tensors that are never negative
        self._chances: set[str] = set()  # those made of sigmoids or distributions, which lie between 0 and 1
        self._normalised: dict[str, Normalised] = {}
        self._logs: dict[str, Normalised] = {}  # the logarithms of such
        for node in nodes:
            self._follow(node)

    def step(self, name: str) -> Step:
        return self._steps.get(self._first_names.get(name, name), _STORED)

    def distribution(self, name: str) -> Normalised | None:
        found = self._normalised.get(self._first_names.get(name, name))
        return found if found and math.isclose(found.total, 1, rel_tol=_EPSILON) else None

    def log_distribution(self, name: str) -> Normalised | None:
        return self._logs.get(self._first_names.get(name, name))

    def is_chance(self, name: str) -> bool:
        """Whether each number is a probability, though they need not add up to 1."""
        return self._first_names.get(name, name) in self._chances

    def is_never_negative(self, name: str) -> bool:
        number = self._number(name)
        return self._first_names.get(name, name) in self._signless or (number is not None and number >= 0)

    def sigmoid(self, name: str) -> tuple[str, int] | None:
        """The x and the sign for which the tensor is sigmoid(sign * x)."""
        step = self.step(name)
        if step.op == "Sigmoid":
            return self._signed(step.inputs[0], 1)
        if step.op == "Sub" and self._number(step.inputs[0]) == 1 and (other := self.sigmoid(step.inputs[1])):
            return other[0], -other[1]
        if step.op in ("Div", "Reciprocal") and (below := self.step(step.inputs[-1])).op == "Add":
            for one, power in (below.inputs, below.inputs[::-1]):
                if self._number(one) == 1 and self.step(power).op == "Exp":
                    if step.op == "Reciprocal" or self._number(step.inputs[0]) == 1:
                        return self._signed(self.step(power).inputs[0], -1)
                    if step.inputs[0] == power:
                        return self._signed(self.step(power).inputs[0], 1)
        return None

    def unmoved(self, name: str) -> str:
        while (step := self.step(name)).op in MOVES:
            name = step.inputs[0]
        return self._first_names.get(name, name)

    def shared_out(self, name: str) -> tuple[str, Axes] | None:
        """The x and the axes for which the tensor is x / sum(x), where x is never negative."""
        step = self.step(name)
        if step.op == "LpNormalization" and step.attrs.get("p") == 1 and self.is_never_negative(step.inputs[0]):
            return step.inputs[0], self._axes(step.inputs[0], [step.attrs.get("axis", -1)])
        quotients = [step.inputs] if step.op == "Div" else []
        for x, factor in (step.inputs, step.inputs[::-1]) if step.op == "Mul" else ():
            if divisor := self._inverted(factor):
                quotients.append((x, divisor))
        for x, divisor in quotients:
            total = self.step(self._unguarded(divisor))
            if total.op in ("ReduceSum", "ReduceL1") and self.is_never_negative(x):
                summed = self.step(total.inputs[0])
                term = summed.inputs[0] if summed.op == "Abs" else total.inputs[0]
                if x in (term, total.inputs[0]) or self._unguarded(x) == term:
                    return x, self._reduced_axes(total)
        return None

    def _follow(self, node: onnx.NodeProto) -> None:
        op, name = protos.full_name(node), node.output[0]
        inputs = tuple(self._first_names.get(each, each) for each in node.input)
        attrs = {x.name: protos.attribute_value(x) for x in node.attribute}
        if op == "Constant":
            self._constants[name] = np.asarray(next(iter(attrs.values()), ()))
        if op == "If":
            self._follow_branches(node)
        if not inputs or not name or op == "If":
            return
        alone = op in ("Concat", "Sum", "Mean") and len(inputs) == 1
        if alone or op in ("Identity", "CastLike") or (op == "Cast" and is_float(as_dtype(attrs["to"]))):
            self._first_names[name] = inputs[0]
            return
        operands = tuple(self._small_content(each) or each for each in inputs)
        key = (op, operands, *(x.SerializeToString() for x in node.attribute))
        if op != "Dropout" and self._seen.setdefault(key, name) != name:
            self._first_names[name] = self._seen[key]
            return
        step = self._steps[name] = Step(op, inputs, attrs)
        if normalised := self._normalises(name, step):
            self._normalised[name] = normalised
        if self._makes_chances(name, step):
            self._chances.add(name)
        if normalised or self.is_chance(name) or self._has_no_sign(name, step):
            self._signless.add(name)
        if log := self._log_normalises(step):
            self._logs[name] = log

    def _follow_branches(self, node: onnx.NodeProto) -> None:
        """What holds in both branches of an If holds of its result."""
        branches = []
        for body in protos.subgraphs(node):
            inner = copy.copy(self)
            vars(inner).update({key: copy.copy(x) for key, x in vars(self).items() if not callable(x)})
            for each in body.node:
                inner._follow(each)
            branches.append((inner, [output.name for output in body.output]))
        for position, name in enumerate(node.output):
            if all(inner.is_chance(names[position]) for inner, names in branches):
                self._chances.add(name)
                self._signless.add(name)
            if all(inner.distribution(names[position]) for inner, names in branches):
                self._normalised[name] = Normalised(None)
            if all(inner.log_distribution(names[position]) for inner, names in branches):
                self._logs[name] = Normalised(None)

    def _makes_chances(self, name: str, step: Step) -> bool:
        if self.distribution(name) or self.sigmoid(name) or self._complemented(name):
            return True
        if step.op in (*MOVES, *_POOLS) or (step.op == "Clip" and self._is_slight_clip(step)):
            return self.is_chance(step.inputs[0])
        if step.op == "Resize":  # a cubic overshoots
            return step.attrs.get("mode") != "cubic" and self.is_chance(step.inputs[0])
        return step.op in _BLENDS and all(map(self.is_chance, step.inputs))

    def _has_no_sign(self, name: str, step: Step) -> bool:
        op, inputs = step.op, step.inputs
        if op in _NEVER_NEGATIVE:
            return True
        if (op == "Mul" and inputs[0] == inputs[1]) or (op == "Pow" and self._number(inputs[1]) == 2):
            return True
        if op in ("Max", "Clip"):
            return any(map(self.is_never_negative, inputs[:2]))
        if op in (*MOVES, *_AVERAGES, "ReduceSum", "Pow"):
            return self.is_never_negative(inputs[0])
        if op == "Add" and (clip := self.step(inputs[0])).op == "Clip" and clip.inputs[1:]:
            low, shift = self._number(clip.inputs[1]), self._number(inputs[1])
            if low is not None and shift is not None:
                return low + shift >= 0
        if op == "Where":
            return all(map(self.is_never_negative, inputs[1:]))
        return op in _KEEP_SIGN and all(map(self.is_never_negative, inputs))

    def _normalises(self, name: str, step: Step) -> Normalised | None:
        op, inputs = step.op, step.inputs
        if op in ("Softmax", OLD_SOFTMAX):
            return Normalised(self._softmax_axes(step))
        if op == "Exp":
            return self._logs.get(inputs[0])
        if shared := self.shared_out(name):
            return Normalised(shared[1])
        if self._is_pair(step):
            return Normalised(None)
        first = self._normalised.get(inputs[0])
        if first and op in (*MOVES, *_AVERAGES):
            return self._moved(first, step)
        if first and op == "Clip" and self._is_slight_clip(step):
            return first
        if first and op == "Dropout":  # its mean is its input
            return first
        if op in ("Add", "Max") and len(inputs) == 2 and any(map(self._is_guard, inputs)):
            return self._normalised.get(inputs[self._is_guard(inputs[0])])
        return self._mixed(step)

    def _mixed(self, step: Step) -> Normalised | None:
        """An ensemble is a weighted sum of distributions."""
        if step.op in ("Mul", "Div"):
            for x, by in (step.inputs, step.inputs[::-1]) if step.op == "Mul" else [step.inputs]:
                if (found := self._normalised.get(x)) and (number := self._number(by) or 0) > 0:
                    return replace(found, total=found.total * (number if step.op == "Mul" else 1 / number))
        if step.op in ("Add", "Sum", "Mean") and all(each in self._normalised for each in step.inputs):
            parts = [self._normalised[each] for each in step.inputs]
            total = sum(part.total for part in parts) / (len(parts) if step.op == "Mean" else 1)
            return Normalised(parts[0].axes if len({part.axes for part in parts}) == 1 else None, total)
        if step.op == "Concat" and all(map(self.distribution, step.inputs)):
            return Normalised(None)
        return None

    def _log_normalises(self, step: Step) -> Normalised | None:
        if step.op in ("LogSoftmax", OLD_LOG_SOFTMAX):
            return Normalised(self._softmax_axes(step))
        if step.op == "Log":
            return self.distribution(step.inputs[0])
        if step.op in MOVES and step.inputs[0] in self._logs:
            return self._moved(self._logs[step.inputs[0]], step)
        if step.op == "Sub" and (found := self._log_sum_exp(step.inputs[1])) and found[0] == step.inputs[0]:
            return Normalised(found[1])
        return None

    def _log_sum_exp(self, name: str) -> tuple[str, Axes] | None:
        """The x and the axes for which the tensor is log(sum(exp(x)))."""
        step = self.step(self.unmoved(name))
        if step.op == "ReduceLogSumExp":
            return step.inputs[0], self._reduced_axes(step)
        total = self.step(self.unmoved(step.inputs[0])) if step.op == "Log" else step
        if step.op == "ReduceLogSum" or (step.op, total.op) == ("Log", "ReduceSum"):
            powers = self.step(total.inputs[0])
            return (powers.inputs[0], self._reduced_axes(total)) if powers.op == "Exp" else None
        for rest, top in (step.inputs, step.inputs[::-1]) if step.op == "Add" else ():
            # The largest number is taken off first, and added again here.
            if self.step(self.unmoved(rest)).op != "Add" and (found := self._log_sum_exp(rest)):
                shifted = self.step(found[0])
                if shifted.op == "Sub" and self.unmoved(shifted.inputs[1]) == self.unmoved(top):
                    return shifted.inputs[0], found[1]
        return None

    def _inverted(self, name: str) -> str | None:
        """The x for which the tensor is 1 / x."""
        step = self.step(self.unmoved(name))
        if step.op == "Reciprocal" or (step.op == "Pow" and self._number(step.inputs[1]) == -1):
            return step.inputs[0]
        return step.inputs[1] if step.op == "Div" and self._number(step.inputs[0]) == 1 else None

    def _complemented(self, name: str) -> str | None:
        """The probability p for which the tensor is 1 - p."""
        step = self.step(name)
        found = step.op == "Sub" and self._number(step.inputs[0]) == 1 and self.is_chance(step.inputs[1])
        return step.inputs[1] if found else None

    def _is_pair(self, step: Step) -> bool:
        """Whether these are the chances of two classes: 1 - p and p, or sigmoid(-x) and sigmoid(x)."""
        joined = self.step(step.inputs[0]) if step.op == "Sigmoid" else step
        if joined.op != "Concat" or len(joined.inputs) != 2:
            return False
        if joined is step and any(self._complemented(x) == other for x, other in (step.inputs, step.inputs[::-1])):
            return True
        first, second = (self.sigmoid(x) if joined is step else self._signed(x, 1) for x in joined.inputs)
        return first is not None and second == (first[0], -first[1])

    def _is_slight_clip(self, step: Step) -> bool:
        low, high = (*step.inputs[1:], "", "")[:2]
        least, most = self._number(low) if low else 0, self._number(high) if high else 1
        return least is not None and most is not None and least <= _EPSILON and most >= 1 - _EPSILON

    def _moved(self, found: Normalised, step: Step) -> Normalised:
        rank = self._rank(step.inputs[0])
        if step.op == "Transpose" and found.axes is not None:
            order = step.attrs.get("perm") or range(rank)[::-1]
            return replace(found, axes=frozenset(new for new, old in enumerate(order) if old in found.axes))
        if step.op == "Reshape":  # ONNX's converter writes an old softmax between a Flatten and this
            softmax, shape = self.step(step.inputs[0]), self.step(step.inputs[1])
            flatten = self.step(softmax.inputs[0]) if softmax.op.endswith("Softmax") else _STORED
            if (flatten.op, shape.op, shape.inputs) == ("Flatten", "Shape", flatten.inputs) and found.axes == {1}:
                return replace(found, axes=self._axes_from(flatten.inputs[0], flatten.attrs.get("axis", 1)))
        return replace(found, axes=None)

    def _softmax_axes(self, step: Step) -> Axes:
        if step.op in (OLD_SOFTMAX, OLD_LOG_SOFTMAX):
            return self._axes_from(step.inputs[0], step.attrs.get("axis", 1))
        return self._axes(step.inputs[0], [step.attrs.get("axis", -1)])

    def _reduced_axes(self, step: Step) -> Axes:
        given = self._constants.get(step.inputs[1]) if step.inputs[1:] else None
        return None if given is None else self._axes(step.inputs[0], given.reshape(-1).tolist())

    def _axes(self, name: str, axes: Iterable[int]) -> Axes:
        return frozenset(axis + self._rank(name) if axis < 0 else axis for axis in axes) or None

    def _axes_from(self, name: str, first: int) -> Axes:
        return frozenset(range(self._rank(name))[first:]) or None

    def _unguarded(self, name: str) -> str:
        """A sum, from behind its broadcasts and whatever keeps it from being zero."""
        while True:
            step = self.step(name := self.unmoved(name))
            if step.op in ("Add", "Max") and len(step.inputs) == 2 and any(map(self._is_guard, step.inputs)):
                name = step.inputs[self._is_guard(step.inputs[0])]
            elif step.op == "Clip" and len(step.inputs) > 1 and self._is_guard(step.inputs[1]):
                name = step.inputs[0]
            elif step.op == "Where" and self._tests_for_zero(step.inputs[0], step.inputs[2]):
                name = step.inputs[2]
            else:
                return name

    def _is_guard(self, name: str) -> bool:
        """An epsilon, or a multiple of `not bool(total)`."""
        step, number = self.step(name), self._number(name)
        factors = map(self.step, step.inputs) if step.op == "Mul" else [step]
        negations = [self.step(each.inputs[0]) for each in factors if each.op == "Not"]
        return 0 <= number <= _EPSILON if number is not None else any(each.op == "Cast" for each in negations)

    def _tests_for_zero(self, condition: str, x: str) -> bool:
        test = self.step(condition)
        return test.op == "Equal" and test.inputs[0] == x and self._number(test.inputs[1]) == 0

    def _signed(self, name: str, sign: int) -> tuple[str, int]:
        """`sign` times the tensor, with one negation taken off it."""
        step = self.step(name)
        if step.op == "Neg":
            return step.inputs[0], -sign
        if step.op == "Mul" and -1 in (numbers := list(map(self._number, step.inputs))):
            return step.inputs[1 - numbers.index(-1)], -sign
        return name, sign

    def _number(self, name: str) -> float | None:
        """The content of a constant that has one number, perhaps broadcast."""
        content = self._constants.get(self.unmoved(name))
        numeric = content is not None and (is_float(content.dtype) or content.dtype.kind in "iu")
        return float(content.item()) if content is not None and numeric and content.size == 1 else None

    def _small_content(self, name: str) -> tuple[Any, ...] | None:
        content = self._constants.get(name)
        return None if content is None or content.size > 8 else (content.dtype.str, content.shape, content.tobytes())
