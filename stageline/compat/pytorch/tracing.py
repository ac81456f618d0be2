"""Watching a module while PyTorch's exporter traces it, to mend what the exporter would get wrong or refuse."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.nn import functional
from torch.utils._pytree import tree_leaves, tree_map

from stageline.compat.pytorch.translations import translated, without_gradient
from stageline.ir.errors import Error

# These become plain random operators, which have no mode.
_DROPOUTS = ("dropout1d", "dropout2d", "dropout3d", "alpha_dropout", "feature_alpha_dropout")
_DRAWS = ("rand", "rand_like", "randn", "randn_like", "bernoulli", "bernoulli_", "uniform_", "normal", "normal_")
# These are written in Python, around functions that have translations.
_COMPOSITES = ("multi_head_attention_forward", "linear_cross_entropy", "triplet_margin_with_distance_loss")
# Without this argument, at this position, they look into their mask to see if it is causal. It changes no result.
_HINTS: dict[Any, tuple[str, int]] = {
    nn.TransformerEncoder: ("is_causal", 3),
    nn.TransformerDecoder: ("tgt_is_causal", 6),
}


class Faithful(torch.overrides.TorchFunctionMode):
    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.root = module
        self.noisy: dict[str, None] = {}  # the modules in training whose noise cannot be switched off
        self.draws = [0]  # how often each module that is running has drawn random numbers itself
        self.tossed: torch.Tensor | None = None  # the latest single uniform number
        self.toss: tuple[torch.Tensor | None, float] = (None, 0)  # whether that is below a chance, and the chance

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        if name == "__bool__" and args[0] is self.toss[0]:
            return self.decide(self.toss[1])
        if name in _DROPOUTS and kwargs.get("training"):
            result = _by_mode(function(*args, **kwargs | {"inplace": False}), args[0])
            return args[0].copy_(result) if kwargs.get("inplace") else result
        if name in _COMPOSITES and hasattr(torch.overrides, "redispatch_function"):  # which an older PyTorch lacks
            with self:
                return torch.overrides.redispatch_function(function, types, args, kwargs)
        result = translated(function, args, kwargs)
        result = function(*args, **kwargs) if result is None else result
        self.draws[-1] += name in _DRAWS
        if name == "rand" and not result.ndim:
            self.tossed = result
        if name in ("lt", "__lt__") and len(args) == 2 and args[0] is self.tossed and isinstance(args[1], int | float):
            self.toss = result, args[1]
        learnt = any(isinstance(x, torch.Tensor) and x.requires_grad for x in tree_leaves((args, kwargs)))
        return _stopped(result) if learnt and not _in_custom_function() else result

    def decide(self, chance: float) -> bool:
        """Modules toss for each layer even if the chance of skipping it is 0."""
        if 0 < chance < 1:
            raise Error(f"an `if` is taken at random, as in LayerDrop. Set its chance to 0 instead of {chance}.")
        if self.tossed is not None:
            self.tossed = None
            self.draws[-1] -= 1
        return chance >= 1

    @contextlib.contextmanager
    def hooks(self) -> Iterator[None]:
        self.draws = [0]
        with contextlib.ExitStack() as stack:
            for name, module in self.root.named_modules():
                if isinstance(module, torch.jit.ScriptModule):  # which takes no hooks
                    continue
                stack.enter_context(module.register_forward_pre_hook(self.before, with_kwargs=True))
                after = functools.partial(self.after, name or type(module).__name__)
                stack.enter_context(module.register_forward_hook(after, with_kwargs=True, prepend=True))
            yield

    def before(self, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        self.draws.append(0)
        for kind, (hint, position) in _HINTS.items():
            if type(module).forward is kind.forward and len(args) <= position and kwargs.get(hint) is None:
                return args, kwargs | {hint: False}
        return None

    def after(self, name: str, module: nn.Module, args: Any, kwargs: dict[str, Any], result: Any) -> Any:
        """A module that made noise, such as stochastic depth, is traced in its other mode too."""
        if self.draws[-1] > 0 and module.training:
            fresh = isinstance(result, torch.Tensor) and all(result is not x for x in (*args, *kwargs.values()))
            if fresh and not any(module.children()):
                try:
                    module.training = False
                    result = _by_mode(result, module.forward(*args, **kwargs))
                finally:
                    module.training = True
            else:
                self.noisy[name] = None
        self.draws.pop()
        return result


def _stopped(result: Any) -> Any:
    """Where a gradient stops, as at `detach` and under `no_grad`, the exporter would let it through."""
    if isinstance(result, tuple | list) and any(isinstance(x, torch.Tensor) for x in result):
        return tree_map(_stopped, result)
    stops = isinstance(result, torch.Tensor) and result.is_floating_point() and not result.requires_grad
    return without_gradient(result) if stops else result


def _in_custom_function() -> bool:
    """Whether an `autograd.Function` is running. PyTorch records nothing there, but a gradient does pass."""
    return not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


def _by_mode(training: torch.Tensor, inference: torch.Tensor) -> torch.Tensor:
    """Dropout tells the mode in any runtime: it turns 1 into 0 or 2, unless it is switched off."""
    return torch.where(functional.dropout(torch.ones(()), 0.5) == 1, inference, training)
