"""Calls that PopTorch takes and PyTorch refuses: narrow indices, the device "ipu", and half and float mixed."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils._pytree import tree_leaves, tree_map_only


def _functions(names: str) -> set[Any]:
    owners = (torch, Tensor, functional)
    return {getattr(owner, name) for name in names.split() for owner in owners if hasattr(owner, name)}


_OTHER_LOSSES = ("cross_entropy", "binary_cross_entropy", "binary_cross_entropy_with_logits", "kl_div")
LOSSES = {getattr(functional, name) for name in dir(functional) if name.endswith("_loss") or name in _OTHER_LOSSES}

# The IPU has no 64-bit integers, so programs give narrower ones where PyTorch insists on those.
_INDEXED = _functions("cross_entropy nll_loss one_hot embedding")
_NARROW = (torch.int32, torch.int16, torch.int8, torch.uint8)

# These want one type of float. Their result has that of the activations, which come first.
_UNMIXED = _functions(
    "linear bilinear matmul __matmul__ mm bmm mv dot einsum addmm baddbmm prelu layer_norm group_norm "
    "conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d "
    "scaled_dot_product_attention multi_head_attention_forward"
)
_BIAS_FIRST = _functions("addmm baddbmm")
_HALF_AND_FLOAT = {torch.float16, torch.float32}


def call_leniently(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if _is_ipu(kwargs.get("device")):
        kwargs = kwargs | {"device": "cpu"}
    if function is Tensor.to:
        args = ["cpu" if _is_ipu(x) else x for x in args]
    if function in _INDEXED:
        args = [x.long() if isinstance(x, Tensor) and x.dtype in _NARROW else x for x in args]
    if function in _UNMIXED or function in LOSSES or function is functional.batch_norm:
        types = [x.dtype for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor) and x.is_floating_point()]
        if set(types) == _HALF_AND_FLOAT:
            return _mixed(function, args, kwargs, types)
    return function(*args, **kwargs)


def _is_ipu(device: Any) -> bool:
    return isinstance(device, str | torch.device) and str(device).partition(":")[0] == "ipu"


def _mixed(function: Any, args: Any, kwargs: dict[str, Any], types: list[torch.dtype]) -> Any:
    common = torch.float32
    if function is functional.batch_norm and args[1] is not None:
        common = args[1].dtype  # the running statistics change in place, so they cannot be converted
    args, kwargs = _converted((list(args), kwargs), common)
    result = function(*args, **kwargs)
    return result if function in LOSSES else _converted(result, types[1 if function in _BIAS_FIRST else 0])


def _converted(nest: Any, dtype: torch.dtype) -> Any:
    return tree_map_only(Tensor, lambda x: x.to(dtype) if x.is_floating_point() and x.dtype != dtype else x, nest)
