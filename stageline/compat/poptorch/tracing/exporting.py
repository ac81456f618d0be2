"""A module and one call's arguments as an ONNX model, with its blocks as stages and its final loss found."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import onnx
import torch

from stageline.compat.poptorch.errors import UsageError
from stageline.compat.poptorch.options import Options
from stageline.compat.poptorch.options.strategies import PipelinedExecution
from stageline.compat.poptorch.tracing import nests
from stageline.compat.poptorch.tracing.arguments import Arguments
from stageline.compat.poptorch.tracing.hooks import compile_hooks
from stageline.compat.poptorch.tracing.recording import Recording, current
from stageline.compat.pytorch.calls import Call
from stageline.compat.pytorch.checking import check_model
from stageline.compat.pytorch.exporting import export_call, warn_of_changes
from stageline.ir import annotations, protos
from stageline.ir.errors import listed
from stageline.ir.graph import Place

PREFIX = "model."  # of the module's tensors in the export
SPARE = "spare"  # an input that counts the micro-batches, since a model may read none of its own


@dataclass(frozen=True)
class Exported:
    layout: Any  # of the result, with slots
    outputs: list[str]
    loss: str | None
    checkpoints: list[str]
    titles: dict[str, str]  # of the tensors to print
    written: dict[str, str]  # the inputs that `forward` writes to, by the output that has the new value
    carried: dict[str, str]  # and the buffers, which have become inputs
    stored: set[str]  # the initializers that are read
    names: list[str]  # of all tensors


def export(
    module: torch.nn.Module, arguments: Arguments, options: Options, optimizer: torch.optim.Optimizer | None
) -> tuple[onnx.ModelProto, Exported]:
    with compile_hooks(), _distributions_unchecked():
        return _export(module, arguments, options, optimizer)


def _export(
    module: torch.nn.Module, arguments: Arguments, options: Options, optimizer: torch.optim.Optimizer | None
) -> tuple[onnx.ModelProto, Exported]:
    traced, training = _traced(module, arguments, options.execution_strategy), optimizer is not None
    example = {SPARE: torch.zeros(1)} | {name: x[0] for name, x in arguments.tensors.items()}
    call = Call(traced, example)
    model, tensors = export_call(call, starts=(), dynamic_axes={})
    warn_of_changes([name.removeprefix(PREFIX) for name in call.changed if name not in traced.changes.values()])
    graph, recording = model.graph, traced.recording
    if recording.host_functions:
        warnings.warn(
            f"The poptorch.CPU function {listed(sorted(set(recording.host_functions)))} is compiled with the model. "
            "Its Python runs only now, so whatever it reads besides its inputs stays as it is now.",
            stacklevel=2,
        )
    _place(model, recording.devices)
    buffers = {name for name, x in traced.named_buffers() if x.is_floating_point()}
    for initializer in (x for x in graph.initializer if x.name in buffers):  # so that they can be set later
        annotations.write_role(initializer, annotations.FROZEN)
    loss = f"total_{_final_loss(graph, recording)}" if training else None
    if options.check_against_eager:
        groups = optimizer.param_groups if optimizer else []
        check_model(
            model,
            call,
            tensors,
            skipping="set Options.checkAgainstEager(False)",
            losses=[loss] if loss else [],
            trained=[x for group in groups for x in group["params"]],
            prefix=PREFIX,
        )
    written = {output: name for output, name in traced.changes.items() if name in example}
    carried = {output: name for output, name in traced.changes.items() if name not in example}
    _make_inputs(graph, set(carried.values()))
    read = read_for(graph, [x.name for x in graph.output])
    stored = [x.name for x in graph.initializer if x.name in read]
    names = [*stored, *(name for node in graph.node for name in node.output)]
    checkpoints = recording.named("checkpoint") if training else []
    return model, Exported(
        traced.layout, traced.outputs, loss, checkpoints, recording.titles, written, carried, set(stored), names
    )


class _Traced(torch.nn.Module):
    layout: Any
    outputs: list[str]
    recording: Recording
    changes: dict[str, str]

    def __init__(self, module: torch.nn.Module, arguments: Arguments, strategy: PipelinedExecution) -> None:
        super().__init__()
        self.model, self.training = module, module.training
        self.arguments, self.strategy = arguments, strategy

    def forward(self, **tensors: torch.Tensor) -> dict[str, torch.Tensor]:
        recording = Recording(self.strategy)
        versions = {name: x._version for name, x in tensors.items()}
        token = current.set(recording)
        try:
            with _watching_buffers(self.model) as changed, torch.enable_grad(), recording:
                result = self.arguments.call(self.model, tensors)
        finally:
            current.reset(token)
        layout, outputs = nests.hollowed(result, "output")
        if not torch.compiler.is_exporting():  # the exporter undoes what its own pass sets
            written = [name for name, x in tensors.items() if x._version != versions[name]]
            self.changes = {f"changed_{number}": name for number, name in enumerate([*changed, *written])}
            self.layout, self.outputs, self.recording = nests.mapped(layout, _plain), list(outputs), recording
        totals = {f"total_{name}": _total(recording.marked[name]) for name in recording.named("loss")}
        changes = {output: (tensors | changed)[name].clone() for output, name in self.changes.items()}
        results = {name: x.clone() for name, x in outputs.items()} | recording.marked | totals | changes
        return results or {"nothing": tensors[SPARE].clone()}  # the exporter needs an output


def _traced(module: torch.nn.Module, arguments: Arguments, strategy: PipelinedExecution) -> _Traced:
    """Its class has the module's name, which errors show."""
    traced: _Traced = type(type(module).__name__, (_Traced,), {})(module, arguments, strategy)
    return traced


def _total(loss: torch.Tensor) -> torch.Tensor:
    return loss.sum() if loss.ndim else loss.clone()


def _plain(leaf: Any) -> Any:
    """Another object, such as a cache, would hold the tensors of the first call for ever."""
    return leaf if isinstance(leaf, nests.Slot | int | float | str | torch.Size | torch.dtype) else None


@contextmanager
def _watching_buffers(module: torch.nn.Module) -> Iterator[dict[str, torch.Tensor]]:
    """Afterwards the dict has the new value of each buffer that changed. A session updates batch norm's itself."""
    before = [
        (path, layer, name, x, x._version)
        for path, layer in module.named_modules(prefix=PREFIX.rstrip("."))
        if not isinstance(layer, torch.nn.modules.batchnorm._BatchNorm)
        for name, x in layer.named_buffers(recurse=False)
    ]
    changed: dict[str, torch.Tensor] = {}
    try:
        yield changed
    finally:
        for path, layer, name, x, version in before:
            new = getattr(layer, name, None)
            if x._version != version or new is not x:
                setattr(layer, name, x)
                changed[f"{path}.{name}"] = _fitted(new, x, f"{path}.{name}".removeprefix(PREFIX))


def _fitted(new: torch.Tensor | None, buffer: torch.Tensor, name: str) -> torch.Tensor:
    """The new value, with the buffer's shape and type."""
    if new is None:
        raise UsageError(f"Buffer {name} is removed from the model when calling the forward method.")
    spreads = new.ndim <= buffer.ndim and all(n in (1, m) for n, m in zip(new.shape[::-1], buffer.shape[::-1]))  # noqa: B905
    if not spreads or not torch.can_cast(new.dtype, buffer.dtype):
        raise UsageError(
            f"Buffer {name} is reassigned from {buffer.dtype}{list(buffer.shape)} to {new.dtype}{list(new.shape)} "
            "in forward. A compiled model's buffers keep their shapes and types."
        )
    return new.to(buffer.dtype).expand_as(buffer).clone()


def _make_inputs(graph: onnx.GraphProto, names: set[str]) -> None:
    for number in reversed(range(len(graph.initializer))):
        if (x := graph.initializer[number]).name in names:
            graph.input.append(onnx.helper.make_tensor_value_info(x.name, x.data_type, x.dims))
            del graph.initializer[number]


@contextmanager
def _distributions_unchecked() -> Iterator[None]:
    """`torch.distributions` would look into its arguments, which cannot be traced."""
    kind = torch.distributions.Distribution
    before = kind._validate_args
    kind.set_default_validate_args(False)
    try:
        yield
    finally:
        kind.set_default_validate_args(before)


def _place(model: onnx.ModelProto, devices: dict[str, int]) -> None:
    """Nodes are in the order they ran in. Each change of IPU starts a stage, also a return to an earlier one."""
    if not devices:
        return
    stage = device = 0
    for node in model.graph.node:
        if (wanted := devices.get(node.output[0], device)) != device:
            stage, device = stage + 1, wanted
        annotations.write_place(node, Place(stage, device))
    annotations.declare_devices(model)


def read_for(graph: onnx.GraphProto, results: list[str]) -> set[str]:
    return {name for _, node in protos.nodes_needed(graph.node, results) for name in protos.names_read(node)}


def _final_loss(graph: onnx.GraphProto, recording: Recording) -> str:
    losses = recording.named("loss")
    if not losses:
        raise UsageError(
            "Couldn't find a loss in graph! In training, forward must call one of PyTorch's loss functions "
            "or poptorch.identity_loss."
        )
    read = read_for(graph, losses)
    final = [name for name in losses if name not in read]
    final = [name for name in final if recording.marked[name].requires_grad] or final  # the others are metrics
    if len(final) > 1:
        raise UsageError(
            "Multiple independent losses found in graph. Graph must have one final loss. "
            "Wrap final graph loss in poptorch.identity_loss."
        )
    return final[0]
