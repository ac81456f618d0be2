"""A call of a module through PyTorch's exporter, with the module's own names and its stages."""

import contextlib
import functools
import io
import logging
import re
import warnings
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import onnx
import torch
from onnx import helper

from stageline.compat.pytorch.calls import Call
from stageline.compat.pytorch.state import generators_kept, named_tensors
from stageline.ir import annotations, protos
from stageline.ir.errors import Error, listed, unknown
from stageline.ir.graph import Place
from stageline.ir.operators import DOMAIN

_PREFIX = "module."  # of the wrapped module's tensors and scopes


def export_call(
    call: Call, starts: Sequence[str], dynamic_axes: Mapping[str, Sequence[int]] | None
) -> tuple[onnx.ModelProto, Sequence[torch.Tensor]]:
    """The model, and the inputs that it was traced on. Each submodule in `starts` begins a stage."""
    usual = {name: range(x.ndim)[: 1 if x.is_floating_point() else 2] for name, x in call.tensors.items()}
    attempts = [usual, {}] if dynamic_axes is None else [_checked_axes(dynamic_axes, call.tensors)]
    with generators_kept() as advanced, call.with_gradients():
        model, example = _exported(call, attempts)
    if call.faithful.noisy:
        warnings.warn(
            f"{listed(call.faithful.noisy, 3)} will draw random numbers in evaluate, predict and exports too. "
            "Noise that is only for training needs a submodule of its own, with no children.",
            stacklevel=3,
        )
    if drawn := [name for name in advanced if name != "PyTorch"]:
        warnings.warn(
            f"The forward pass takes random numbers from {' and '.join(drawn)}, and the model keeps those of one call. "
            "For new ones at each step, take them from PyTorch.",
            stacklevel=3,
        )
    _name_weights(model.graph, call.module)
    _place(model, starts)
    if any(entry.domain == DOMAIN for entry in model.opset_import):  # so that any runtime can inline it
        body, standard = [helper.make_node("Identity", ["x"], ["y"])], [x for x in model.opset_import if not x.domain]
        model.functions.append(helper.make_function(DOMAIN, "Detach", ["x"], ["y"], body, standard))
    return model, example


def warn_of_changes(names: Sequence[str]) -> None:
    if names:
        message = f"The forward pass changes {listed(names, 3)}. The model will not carry that from step to step."
        warnings.warn(message, stacklevel=3)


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


def _exported(
    call: Call, attempts: Sequence[Mapping[str, Sequence[int]]]
) -> tuple[onnx.ModelProto, Sequence[torch.Tensor]]:
    """The model, by the first choice of dynamic axes that works, and the inputs that it was traced on.

    Nothing is optimised, which would fold and merge weights.
    """
    kind, given = type(call.module).__name__, list(call.tensors.values())
    for axes in attempts:
        # The exporter takes a size of 1 for fixed.
        lone = all(x.shape[:1] == (1,) and 0 in axes.get(name, ()) for name, x in call.tensors.items() if x.ndim)
        tensors = tuple(torch.cat([x, x]) if lone and x.ndim else x.clone() for x in given)
        shapes = tuple(dict.fromkeys(axes.get(name, ()), torch.export.Dim.AUTO) for name in call.tensors)
        try:
            with _quiet(), _one_table_of_operators():
                problem, names = "fails on the example inputs", {"input_names": list(call.tensors)}
                names["output_names"] = call.try_out(tensors)
                if not names["output_names"]:
                    raise Error(f"{kind} returns no tensor.")
                problem, options = "cannot be exported to ONNX", {"dynamo": True, "optimize": False, "verbose": False}
                program = torch.onnx.export(call, tensors, dynamic_shapes=(shapes,), **names, **options)  # type: ignore[arg-type]
            assert program
            return program.model_proto, tensors
        except Exception as error:
            failure = error
    cause: BaseException = failure
    while cause.__cause__:
        cause = cause.__cause__
    reason = re.sub(r"\x1b\[\d+m", "", str(cause)).strip().partition("\n")[0]
    advice = " Python's `if` and `for` must not depend on the content of tensors." if "data-dependent" in reason else ""
    label = "" if isinstance(cause, Error) else f"{type(cause).__name__}: "
    raised = type(cause) if isinstance(cause, Error) else Error  # a program may catch it by its other base class
    raise raised(f"{kind} {problem}: {label}{reason}{advice}") from failure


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


@contextlib.contextmanager
def _one_table_of_operators() -> Iterator[None]:
    """The exporter builds the same table for each export, which is most of the time that a small one takes."""
    try:
        from torch.onnx._internal.exporter._registration import ONNXRegistry

        registry: Any = ONNXRegistry
        build = vars(registry)["from_torchlib"]
    except (ImportError, KeyError):  # it is private, and may move
        build = None
    if build is None:
        yield
        return
    registry.from_torchlib = staticmethod(_remembering(registry.from_torchlib))
    try:
        yield
    finally:
        registry.from_torchlib = build


_remembering = functools.cache(functools.cache)  # the same cache each time that it is given the same function


def _name_weights(graph: onnx.GraphProto, module: torch.nn.Module) -> None:
    """A tied tensor is one initializer, under the first of its names. Each initializer is marked with its role."""
    tensors, taken = named_tensors(module), protos.names_bound(graph)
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


def _place(model: onnx.ModelProto, starts: Sequence[str]) -> None:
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
