"""PyTorch modules as ONNX models that train as the modules do, and trained weights back into them."""

import contextlib
import copy
import inspect
import io
import logging
import re
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, MutableMapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper

from stageline.compat.extras import require_torch
from stageline.ir import annotations, protos
from stageline.ir.errors import Error, as_names, listed, unknown
from stageline.ir.graph import Place
from stageline.ir.operators import DOMAIN
from stageline.runtime.feeds import checked_array
from stageline.runtime.session import Session

require_torch("Importing PyTorch modules")

import torch  # noqa: E402

from stageline.compat.tracing import Faithful  # noqa: E402

__all__ = ["copy_weights", "from_module"]

_PREFIX = "module."  # of the wrapped module's tensors and scopes


def from_module(
    module: torch.nn.Module,
    example_inputs: Any,
    *,
    stages: str | Iterable[str] = (),
    dynamic_axes: Mapping[str, Sequence[int]] | None = None,
) -> onnx.ModelProto:
    """The module in its present mode, with its own names for inputs, outputs and weights.

    `example_inputs` is a tensor, a tuple of arguments or a dict of keyword arguments. Each submodule named in `stages`
    starts a pipeline stage. `dynamic_axes` lists by input the axes whose sizes may vary. By default those are the first
    axis, and for integers the second too, as far as the module allows.
    """
    if not isinstance(module, torch.nn.Module):
        raise Error(f"from_module takes a torch.nn.Module, not {type(module).__name__}.")
    if isinstance(module, torch.jit.ScriptModule):
        raise Error("from_module cannot take TorchScript. Open the file from torch.onnx.export(..., dynamo=False).")
    starts, submodules = as_names("stages", stages), dict(module.named_modules(remove_duplicate=False))
    for name in (name for name in starts if not name or name not in submodules):
        raise unknown("submodule", name, filter(None, submodules))
    call = _Call(module, example_inputs)
    usual = {name: range(x.ndim)[: 1 if x.is_floating_point() else 2] for name, x in call.tensors.items()}
    model = _exported(call, [usual, {}] if dynamic_axes is None else [_checked_axes(dynamic_axes, call.tensors)])
    if call.faithful.noisy:
        warnings.warn(
            f"{listed(call.faithful.noisy, 3)} will draw random numbers in evaluate, predict and exports too. "
            "Noise that is only for training needs a submodule of its own, with no children.",
            stacklevel=2,
        )
    _name_weights(model.graph, module)
    _place(model, starts)
    if any(entry.domain == DOMAIN for entry in model.opset_import):  # so that any runtime can inline it
        body, standard = [helper.make_node("Identity", ["x"], ["y"])], [x for x in model.opset_import if not x.domain]
        model.functions.append(helper.make_function(DOMAIN, "Detach", ["x"], ["y"], body, standard))
    return model


def _checked_axes(given: Any, tensors: Mapping[str, torch.Tensor]) -> dict[str, list[int]]:
    """Counted from the front. The exporter would pass over any other without a word."""
    if not isinstance(given, Mapping) or not all(isinstance(axes, Collection) for axes in given.values()):
        raise Error(f"dynamic_axes must be a dict of input name to a list of axes, not {given!r}.")
    for name, axes in given.items():
        if name not in tensors:
            raise unknown("tensor input", name, tensors)
        for axis in (axis for axis in axes if axis not in range(-tensors[name].ndim, tensors[name].ndim)):
            raise Error(f"In dynamic_axes, {name!r} has no axis {axis!r}: its shape is {list(tensors[name].shape)}.")
    return {name: [int(axis) % tensors[name].ndim for axis in axes] for name, axes in given.items()}


def copy_weights(source: Session | Mapping[str, Any], module: torch.nn.Module) -> None:
    """Copies a session's weights and running statistics into the module. If any is refused, none changes."""
    weights = source.weights() if isinstance(source, Session) else source
    if not isinstance(weights, Mapping) or not isinstance(module, torch.nn.Module):
        raise Error("copy_weights takes a session or a dict of weights, and then a torch.nn.Module.")
    tensors = _tensors(module)
    if strangers := [name for name in weights if name not in tensors]:
        advice = "Leave them out of the dict. To merge adapters, export the session and open that file."
        raise Error(f"The module has no tensors named {listed(strangers)}. {advice}")

    def content(name: str) -> torch.Tensor:
        return torch.from_numpy(checked_array("weight", weights[name], name, np.dtype(np.float64)).copy())

    for name in weights:
        if (shape := content(name).shape) != tensors[name].shape:
            raise Error(f"{name!r} has shape {list(tensors[name].shape)} in the module, not {list(shape)}.")
    with torch.no_grad():
        for name in weights:
            tensors[name].copy_(content(name))


class _Call(torch.nn.Module):
    """The module as a function of its tensor arguments alone, that gives only tensors, each with a name."""

    def __init__(self, module: torch.nn.Module, example: Any) -> None:
        super().__init__()
        self.module, self.training = module, module.training
        positional = () if isinstance(example, Mapping) else example if isinstance(example, tuple | list) else [example]
        formals = inspect.signature(module.forward).parameters.values()
        known = [x.name for x in formals if x.kind in (x.POSITIONAL_ONLY, x.POSITIONAL_OR_KEYWORD)]
        self.positional = [known[at] if at < len(known) else f"input_{at}" for at in range(len(positional))]
        self.arguments = dict(
            example if isinstance(example, Mapping) else zip(self.positional, positional, strict=True)
        )
        self.tensors: dict[str, torch.Tensor] = {}
        self.faithful = Faithful(module)
        _replaced("", self.arguments, self.keep)
        if not self.tensors:
            raise Error("example_inputs must hold a tensor: give one, a tuple of arguments, or a dict of keywords.")

    def keep(self, name: str, x: Any) -> None:
        """A copy, because the exporter takes one tensor that is passed twice for one input."""
        if name in self.tensors:
            raise Error(f"Two of the example inputs would be named {name!r}. Rename one.")
        self.tensors[name] = torch.tensor(x) if isinstance(x, np.ndarray) else x.detach().clone()

    def results(self, tensors: Sequence[torch.Tensor]) -> dict[str, torch.Tensor]:
        named = dict(zip(self.tensors, tensors, strict=True))
        arguments = _replaced("", self.arguments, lambda name, _: named[name])
        first = [arguments.pop(name) for name in self.positional]
        return dict(_flattened("", self.module(*first, **arguments)))

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        with torch.enable_grad(), self.faithful.hooks(), self.faithful:
            return tuple(self.results(tensors).values())

    def try_out(self, tensors: Sequence[torch.Tensor]) -> list[str]:
        """The outputs' names. The module's buffers and the random generator are left as they were."""
        buffers = [(buffer, buffer.clone()) for buffer in self.module.buffers()]
        with torch.no_grad(), torch.random.fork_rng([]):
            try:
                return [f"{name}_out" if name in self.tensors else name for name in self.results(tensors)]
            finally:
                for buffer, content in buffers:
                    buffer.copy_(content)


def _replaced(name: str, item: Any, change: Callable[[str, Any], Any]) -> Any:
    """The item with each tensor in it changed, at any depth. They are named as `_flattened` names them."""
    if isinstance(item, torch.Tensor | np.ndarray):
        return change(name, item)
    if isinstance(item, MutableMapping):
        changed = copy.copy(item)
        for key, part in item.items():
            changed[key] = _replaced(f"{name}_{key}" if name else str(key), part, change)
        return changed
    if hasattr(item, "_asdict"):
        return type(item)(**_replaced(name, item._asdict(), change))
    if isinstance(item, tuple | list):
        return type(item)([_replaced(f"{name}_{number}", part, change) for number, part in enumerate(item)])
    return item


def _flattened(name: str, result: Any) -> Iterator[tuple[str, torch.Tensor]]:
    """What is neither a tensor nor a container of them, such as a cache, is left out."""
    if isinstance(result, torch.Tensor):
        yield name or "output", result
    elif isinstance(result, Mapping) or hasattr(result, "_asdict"):
        for key, item in (result if isinstance(result, Mapping) else result._asdict()).items():
            yield from _flattened(f"{name}_{key}" if name else str(key), item)
    elif isinstance(result, tuple | list):
        for number, item in enumerate(result):
            yield from _flattened(f"{name or 'output'}_{number}", item)


def _exported(call: _Call, attempts: Sequence[Mapping[str, Sequence[int]]]) -> onnx.ModelProto:
    """By the first choice of dynamic axes that works. Nothing is optimised, which would fold and merge weights."""
    kind, given = type(call.module).__name__, list(call.tensors.values())
    for axes in attempts:
        # The exporter takes a size of 1 for fixed.
        lone = all(x.shape[:1] == (1,) and 0 in axes.get(name, ()) for name, x in call.tensors.items() if x.ndim)
        tensors = tuple(torch.cat([x, x]) if lone and x.ndim else x for x in given)
        shapes = tuple(dict.fromkeys(axes.get(name, ()), torch.export.Dim.AUTO) for name in call.tensors)
        try:
            with _quiet():
                problem, names = "fails on the example inputs", {"input_names": list(call.tensors)}
                names["output_names"] = call.try_out(tensors)
                if not names["output_names"]:
                    raise Error(f"{kind} returns no tensor.")
                problem, options = "cannot be exported to ONNX", {"dynamo": True, "optimize": False, "verbose": False}
                program = torch.onnx.export(call, tensors, dynamic_shapes=(shapes,), **names, **options)  # type: ignore[arg-type]
            assert program
            return program.model_proto
        except Exception as error:
            failure = error
    cause: BaseException = failure
    while cause.__cause__:
        cause = cause.__cause__
    reason = re.sub(r"\x1b\[\d+m", "", str(cause)).strip().partition("\n")[0]
    advice = " Python's `if` and `for` must not depend on the content of tensors." if "data-dependent" in reason else ""
    label = "" if isinstance(cause, Error) else f"{type(cause).__name__}: "
    raise Error(f"{kind} {problem}: {label}{reason}{advice}") from failure


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """The exporter warns of training mode, and prints whole graphs when it fails."""
    disabled = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(disabled)


def _tensors(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    return dict([*module.named_parameters(remove_duplicate=False), *module.named_buffers(remove_duplicate=False)])


def _name_weights(graph: onnx.GraphProto, module: torch.nn.Module) -> None:
    """A tied tensor is one initializer, under the first of its names. Each initializer is marked with its role."""
    tensors, taken = _tensors(module), protos.names_bound(graph)
    first = {id(tensor): name for name, tensor in reversed(tensors.items())}
    renamed: dict[str, str] = {}
    for initializer in list(graph.initializer):
        tensor = tensors.get(initializer.name.removeprefix(_PREFIX))
        role = annotations.WEIGHT if getattr(tensor, "requires_grad", False) else annotations.FROZEN
        annotations.write_role(initializer, role if isinstance(tensor, torch.nn.Parameter) else annotations.CONSTANT)
        if tensor is not None:
            name = first[id(tensor)]
            if name in taken:
                if any(value.name == name for value in (*graph.input, *graph.output)):
                    raise Error(f"The module has both a tensor and an input or output named {name!r}. Rename one.")
                renamed[name] = f"{name}/value"
            twin, renamed[initializer.name] = name in renamed.values(), name
            initializer.name = name
            if twin:
                del graph.initializer[next(i for i, each in enumerate(graph.initializer) if each is initializer)]
    for node in protos.all_nodes(graph.node):
        for names in (node.input, node.output):
            names[:] = [renamed.get(name, name) for name in names]
        for entry in [entry for entry in node.metadata_props if entry.key.endswith("stack_trace")]:
            node.metadata_props.remove(entry)
    for value in (*graph.value_info, *graph.output):
        value.name = renamed.get(value.name, value.name)


def _place(model: onnx.ModelProto, starts: list[str]) -> None:
    waiting, stage = set(starts), 0
    for node in model.graph.node if starts else ():
        text = next((entry.value for entry in node.metadata_props if entry.key == "pkg.torch.onnx.name_scopes"), "")
        scopes = [f"{scope.removeprefix(_PREFIX)}." for scope in re.findall(r"'(.*?)'", text)[:-1]]
        if begun := {name for name in waiting if any(scope.startswith(f"{name}.") for scope in scopes)}:
            waiting, stage = waiting - begun, stage + 1
        annotations.write_place(node, Place(stage))
    if waiting:
        raise Error(f"No stage can start at {listed(sorted(waiting))}: the module's forward pass does nothing there.")
    annotations.declare_devices(model)
