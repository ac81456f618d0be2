"""Finding the call in a module at which its imported model starts to differ.

The exporter's tensors do not map to the module's by name, so they are paired by their content.
"""

import contextlib
import functools
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx
import torch
from torch.autograd.function import BackwardCFunction
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from stageline.compat.pytorch.calls import Call
from stageline.compat.pytorch.differences import TOLERANCE, distance, length, tolerated
from stageline.compat.pytorch.eager import Reference, as_array
from stageline.compat.pytorch.probing import Results, probe
from stageline.ir.dtypes import as_dtype, is_float
from stageline.ir.errors import Error


@dataclass(eq=False)
class _Step:
    """One tensor of the eager run, and the call that made it."""

    function: str
    submodule: str
    inputs: list["_Step"]
    value: np.ndarray
    gradient: np.ndarray | None = None
    watched: bool = False  # whether it depends on a weight, and so has a hook for its gradient
    readers: list["_Step"] = field(default_factory=list)

    def __str__(self) -> str:
        return f"{self.function} in {self.submodule}"


def culprit(
    model: onnx.ModelProto,
    feeds: Mapping[str, np.ndarray],
    reference: Reference,
    expected: Results,
    output: str | None,
    prefix: str,
) -> str | None:
    """The call that makes `output` differ, or without one the gradients. None if it cannot be told."""
    made = {name for node in model.graph.node for name in node.output}
    typed = (x for x in (*model.graph.value_info, *model.graph.output) if x.type.tensor_type.elem_type)
    types = {x.name: as_dtype(x.type.tensor_type.elem_type) for x in typed if x.name in made}
    losses = {} if output else {name: expected.tensors[name].shape for name in expected.losses}
    learnt = {x.name for x in model.graph.initializer if x.name in expected.gradients}
    for node in model.graph.node:
        learnt.update(() if learnt.isdisjoint(node.input) else node.output)
    floats = [x for x in learnt if x in expected.gradients or (x in types and is_float(types[x]))]
    recorder = _Recorder(reference.call, prefix)
    try:
        found = probe(model, feeds, list(types), losses, floats if losses else [])
        with recorder.hooks():
            reference.run(list(losses), watch=recorder)
    except (Error, RuntimeError, MemoryError):
        return None
    if output:
        return _first_wrong_value(recorder, _Twins(found), expected.tensors[output])
    return _last_wrong_gradient(recorder, _Twins(found), found, expected, reference)


class _Twins:
    """Looks up the model's tensors by their content."""

    def __init__(self, found: Results) -> None:
        self.by_shape = defaultdict(list)
        for name, x in found.tensors.items():
            self.by_shape[np.shape(x)].append((name, x, length(x)))

    def of(self, value: np.ndarray) -> list[str]:
        size = length(value)
        near = (each for each in self.by_shape[value.shape] if abs(each[2] - size) <= TOLERANCE * size)
        return [name for name, x, _ in near if distance(x, value) <= TOLERANCE * size]


def _first_wrong_value(recorder: "_Recorder", twins: _Twins, output: np.ndarray) -> str | None:
    """Going back from the output through the tensors that have no twin, the earliest one."""
    lacking = {step for step in recorder.steps if np.array_equal(step.value, output, equal_nan=True)}
    for step in reversed(recorder.steps):
        if step in lacking:
            lacking.update(x for x in step.inputs if x.function and not twins.of(x.value))
    # A mask may lack a twin only because the module builds it in another way when it is exported.
    suspects = [step for step in recorder.steps if step in lacking]
    return next(map(str, [step for step in suspects if step.watched] or suspects), None)


def _last_wrong_gradient(
    recorder: "_Recorder", twins: _Twins, found: Results, expected: Results, reference: Reference
) -> str | None:
    """Whatever reads the last tensor whose gradient differs. The gradients of its results are still right."""

    def readers(step: _Step) -> str:
        live = [x for x in step.readers if x.gradient is not None]
        return " or ".join(dict.fromkeys(map(str, live or step.readers)))

    for step in reversed(recorder.steps):
        if step.gradient is not None and step.readers:
            ours = [found.gradients[name] for name in twins.of(step.value) if name in found.gradients]
            if ours and all(distance(x, step.gradient) > TOLERANCE * length(step.gradient) for x in ours):
                return readers(step)
    allowed = tolerated(expected)
    for name, gradient in expected.gradients.items():
        if distance(found.gradients.get(name, 0 * gradient), gradient) > allowed["gradients", name]:
            return readers(recorder.step_of(reference.weights[name]))
    return None


class _Recorder(TorchFunctionMode):
    """Keeps the result of each call that the module makes, and its gradient."""

    def __init__(self, call: Call, prefix: str) -> None:
        super().__init__()
        self.root, self.prefix = call.module, prefix
        self.steps: list[_Step] = []
        self.running = [type(self.root).__name__]  # the submodules, outermost first
        self.latest: dict[int, tuple[torch.Tensor, _Step]] = {}  # it holds each tensor, so that no id is used again

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        inputs = [self.step_of(x) for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        result = function(*args, **kwargs)
        for x in tree_leaves(args[0] if name == "__setitem__" else result):
            if isinstance(x, torch.Tensor) and not x.is_complex():
                step = _Step(name.strip("_"), self.running[-1], inputs, as_array(x))
                self.steps.append(step)
                self.latest[id(x)] = x, step
                self.watch(x, step)
                for each in inputs:
                    each.readers.append(step)
        return result

    def step_of(self, x: torch.Tensor) -> _Step:
        _, step = self.latest.setdefault(id(x), (x, _Step("", "", [], np.zeros(()))))
        if isinstance(x.grad_fn, BackwardCFunction):  # known only now, since `apply` is not seen
            kind = type(x.grad_fn).__name__.removesuffix("Backward")
            step.function = f"{kind}, whose own backward is not exported,"
        self.watch(x, step)
        return step

    def watch(self, x: torch.Tensor, step: _Step) -> None:
        if x.grad_fn and not step.watched:
            step.watched = True
            x.register_hook(
                lambda gradient: setattr(step, "gradient", None if gradient is None else as_array(gradient))
            )

    @contextlib.contextmanager
    def hooks(self) -> Iterator[None]:
        def enter(label: str, *_: Any) -> None:
            self.running.append(label)

        def leave(*_: Any) -> None:
            self.running.pop()

        with contextlib.ExitStack() as stack:
            for path, module in self.root.named_modules():
                name = f"{path}.".removeprefix(self.prefix).rstrip(".")
                if name and not isinstance(module, torch.jit.ScriptModule):  # which takes no hooks
                    label = f"{name!r} ({type(module).__name__})"
                    stack.enter_context(module.register_forward_pre_hook(functools.partial(enter, label)))
                    stack.enter_context(module.register_forward_hook(leave))
            yield
