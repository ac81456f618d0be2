"""The functions that a model calls in `forward`. They also work in plain PyTorch."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NoReturn, Self

import torch
from torch import Tensor

from stageline.compat.poptorch.enums import MatMulSerializationMode
from stageline.compat.poptorch.errors import UnsupportedError, UsageError
from stageline.compat.poptorch.options.settings import Settings
from stageline.compat.poptorch.tracing import nests
from stageline.compat.poptorch.tracing.recording import current
from stageline.ir.errors import whole_number


def isRunningOnIpu() -> bool:
    return current.get() is not None


def identity_loss(x: Tensor, reduction: str) -> Tensor:
    if reduction not in ("sum", "mean", "none"):
        raise UsageError(f"Unsupported reduction type {reduction!r}. It must be 'sum', 'mean' or 'none'.")
    if reduction != "none":
        x = x.sum() if reduction == "sum" else x.mean()
    return recording.mark("loss", x) if (recording := current.get()) else x


def recomputationCheckpoint(*tensors: Any) -> Any:
    def kept(x: Any) -> Any:
        if isinstance(x, list | tuple):
            return type(x)(map(kept, x))
        return recording.mark("checkpoint", x) if isinstance(x, Tensor) and (recording := current.get()) else x

    return kept(tensors[0] if len(tensors) == 1 else tensors)


def ipu_print_tensor(tensor: Tensor, title: str = "", *formatting: Any, **more: Any) -> Tensor:
    if recording := current.get():
        recording.show(tensor, title)
    return tensor


def serializedMatMul(
    lhs: Tensor, rhs: Tensor, mode: MatMulSerializationMode, factor: int = 0, keep_precision: bool = False
) -> Tensor:
    if not isinstance(mode, MatMulSerializationMode):
        raise UsageError(f"mode must be a poptorch.MatMulSerializationMode, not {mode!r}.")
    return torch.matmul(lhs, rhs)


def nop(tensor: Tensor) -> Tensor:
    return tensor


def set_available_memory(tensor: Tensor, available_memory_proportion: float) -> Tensor:
    return tensor


def set_overlap_for_input(input_tensors: Any, mode: Any) -> Any:
    return input_tensors


def set_overlap_for_output(output_tensors: Any, mode: Any) -> Any:
    return output_tensors


def for_loop(count: int, body: Callable[..., Any], inputs: Sequence[Tensor]) -> list[Tensor]:
    """Unrolled. The body works on copies, so it may change them in place."""
    if not isinstance(inputs, list):
        raise UsageError("The inputs of poptorch.for_loop must be a list of tensors. (Object is not list)")
    for number, x in enumerate(inputs):
        if not isinstance(x, Tensor):
            raise UsageError(
                "The inputs of poptorch.for_loop must be tensors. "
                f"(Object contained in list at index {number} is not torch.tensor)"
            )
    inputs = [x.clone() for x in inputs]
    for _ in range(whole_number("count", count, 0)):
        inputs = _as_list(body(*inputs))
    return list(inputs)


def cond(
    condition: Tensor,
    then_body: Callable[..., Any],
    then_inps: Sequence[Tensor],
    else_body: Callable[..., Any],
    else_inps: Sequence[Tensor],
) -> list[Tensor]:
    """In a compiled model both branches run."""
    if not isRunningOnIpu():
        return _as_list(then_body(*then_inps) if condition else else_body(*else_inps))
    pairs = zip(_as_list(then_body(*then_inps)), _as_list(else_body(*else_inps)), strict=True)
    return [torch.where(torch.as_tensor(condition).reshape(()).bool(), *pair) for pair in pairs]


def _as_list(result: Any) -> list[Tensor]:
    return [result] if isinstance(result, Tensor) else list(result)


def dynamic_slice(tensor: Tensor, dim: int, start: Tensor, size: int, step: int = 1) -> Tensor:
    return tensor.index_select(dim, _window(tensor, dim, start, size, step))


def dynamic_update(input: Tensor, src: Tensor, dim: int, start: Tensor, size: int) -> Tensor:
    if input.ndim != src.ndim and src.ndim:
        raise UsageError(f"input and src tensors must have same dimensionality. ({input.ndim}) vs ({src.ndim})")
    if input.dtype != src.dtype:
        raise UsageError(f"input and src tensor must have same dtype. ({input.dtype} vs {src.dtype})")
    if size == 0 and src.numel():
        raise UsageError("The start and end of a slice must be different.")
    return input.index_copy(dim, _window(input, dim, start, size), src)


def _window(x: Tensor, dim: int, start: Tensor, size: int, step: int = 1) -> Tensor:
    """In a compiled model, a window that reaches past the end goes on at the start, as in PopART."""
    if size < 0:
        raise UsageError("Taking a slice of a tensor with the end less than the start is not supported.")
    offsets = range(0, size, step)
    if offsets and offsets[-1] >= x.shape[dim]:
        raise UsageError(f"A slice of {size} is larger than dimension {dim} of a tensor of shape {list(x.shape)}.")
    places = start.reshape(()).long() + torch.arange(0, size, step)
    return places % x.shape[dim] if isRunningOnIpu() else places


class NameScope(contextlib.nullcontext[None]):
    def __init__(self, name: str) -> None:
        super().__init__()


class Attribute(contextlib.nullcontext[None]):
    """Notes for PopART on the operators within, such as which to outline. They have no effect."""

    def __init__(self, **kwargs: dict[str, str]) -> None:
        super().__init__()


class MultiConv(Settings):
    _HINTS: ClassVar = {
        "availableMemoryProportions": ("available_memory_proportions", None),
        "cycleBackOff": ("cycle_back_off", None),
        "enableConvDithering": ("conv_dithering", None),
        "partialsTypes": ("partials_types", None),
        "perConvReservedTiles": ("reserved_tiles", None),
        "planType": ("plan_type", None),
    }

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        pass


def custom_op(inputs: Any, name: str, *args: Any, **kwargs: Any) -> NoReturn:
    raise UnsupportedError(f"custom_op cannot run {name!r}, which is IPU code. Write it in PyTorch.")


def CPU(*args: Any, **kwargs: Any) -> Callable[..., Any]:
    """Takes `layer_to_call` and its `ID`. PopTorch calls that on the host, and here it is compiled with the model."""
    return _HostFunction(*args, **kwargs)


class _HostFunction:
    def __init__(self, layer_to_call: Callable[..., Any], ID: str) -> None:
        self._function, self._name = layer_to_call, ID

    def __call__(self, *inputs: Tensor) -> Any:
        if not (recording := current.get()):
            return self._function(*inputs)
        recording.host_functions.append(self._name)
        return nests.mapped(self._function(*inputs), lambda x: x.detach() if isinstance(x, Tensor) else x)


def ctc_beam_search_decoder(*args: Any, **kwargs: Any) -> NoReturn:
    raise UnsupportedError(
        "ctc_beam_search_decoder is not supported. Return the probabilities and decode them outside."
    )
