"""PyTorch modules as ONNX models that train as the modules do, and trained weights back into them."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx

from stageline.compat.extras import require_torch
from stageline.ir.errors import Error, as_names, listed, unknown
from stageline.runtime.feeds import checked_array
from stageline.train.session import Session

require_torch("Importing PyTorch modules")

import torch  # noqa: E402

from stageline.compat.pytorch.calls import Call  # noqa: E402
from stageline.compat.pytorch.checking import check_model  # noqa: E402
from stageline.compat.pytorch.exporting import export_call, warn_of_changes  # noqa: E402
from stageline.compat.pytorch.state import named_tensors  # noqa: E402

__all__ = ["copy_weights", "from_module"]


def from_module(
    module: torch.nn.Module,
    example_inputs: Any,
    *,
    stages: str | Iterable[str] = (),
    dynamic_axes: Mapping[str, Sequence[int]] | None = None,
    check: bool = True,
) -> onnx.ModelProto:
    """The module in its present mode, with its own names for inputs, outputs and weights.

    `example_inputs` is a tensor, a tuple of arguments or a dict of keyword arguments. Each submodule named in `stages`
    starts a pipeline stage. `dynamic_axes` lists by input the axes whose sizes may vary. By default those are the first
    axis, and for integers the second too, as far as the module allows.

    With `check`, a model whose outputs or gradients on the example are not the module's is refused.
    """
    if not isinstance(module, torch.nn.Module):
        raise Error(f"from_module takes a torch.nn.Module, not {type(module).__name__}.")
    if isinstance(module, torch.jit.ScriptModule):
        raise Error("from_module cannot take TorchScript. Open the file from torch.onnx.export(..., dynamo=False).")
    starts, submodules = as_names("stages", stages), dict(module.named_modules(remove_duplicate=False))
    for name in (name for name in starts if not name or name not in submodules):
        raise unknown("submodule", name, filter(None, submodules))
    call = Call(module, example_inputs)
    model, example = export_call(call, starts, dynamic_axes)
    warn_of_changes(call.changed)
    if check:
        check_model(model, call, example, skipping="pass check=False")
    return model


def copy_weights(source: Session | Mapping[str, Any], module: torch.nn.Module) -> None:
    """Copies a session's weights and running statistics into the module. If any is refused, none changes."""
    weights = source.weights() if isinstance(source, Session) else source
    if not isinstance(weights, Mapping) or not isinstance(module, torch.nn.Module):
        raise Error("copy_weights takes a session or a dict of weights, and then a torch.nn.Module.")
    tensors = named_tensors(module)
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
