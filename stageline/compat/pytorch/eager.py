"""Running a module in eager PyTorch as a reference: without randomness, and without leaving a trace in it."""

import contextlib
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from stageline.compat.pytorch.calls import Call
from stageline.compat.pytorch.probing import NORMAL, UNIFORM, Results, cotangent
from stageline.compat.pytorch.state import generators_kept, module_kept

_JITTER = 2e-6  # the least relative change of a jittered result: a few roundings of a float32
_RANKING = ("sort", "topk", "kthvalue", "median")  # which may break a tie either way


@dataclass
class Reference:
    """The module on its example. A gradient is that of the sum of some outputs, each weighted by its `cotangent`."""

    call: Call
    example: Sequence[torch.Tensor]
    weights: Mapping[str, torch.Tensor]
    drew: bool = False  # whether it took random numbers that could not be pinned
    backward_failure: str = ""  # why PyTorch gave no gradients

    def run(self, losses: Sequence[str] | None, jitter: int | None = None, watch: Any = None) -> Results:
        """`losses` of None are all outputs. `jitter` is a seed, and `watch` a mode that sees the forward pass."""
        with self.call.with_gradients(), self._untouched(), _Pinned(jitter):
            inputs = [x.clone() for x in self.example]
            # Under any mode, PyTorch's transformer layers keep off their fast path, as they do when exported.
            with watch or _Plain():
                outputs = self.call.results(inputs)
            arrays = {name: as_array(x) for name, x in outputs.items()}
            ends = {name: x for name, x in outputs.items() if x.requires_grad and (losses is None or name in losses)}
            if not ends or not self.weights:
                return Results(arrays, {}, [])
            seeds = [torch.from_numpy(cotangent(name, arrays[name].shape)).to(x) for name, x in ends.items()]
            try:
                found = torch.autograd.grad([*ends.values()], [*self.weights.values()], seeds, materialize_grads=True)
            except RuntimeError as error:
                self.backward_failure = str(error)
                raise
        return Results(arrays, dict(zip(self.weights, map(as_array, found), strict=True)), list(ends))

    @contextlib.contextmanager
    def _untouched(self) -> Iterator[None]:
        with module_kept(self.call.module), generators_kept() as advanced:
            yield
        self.drew |= bool(advanced)


def as_array(x: torch.Tensor) -> np.ndarray:
    x = x.detach().to_dense().cpu()
    return (x.float() if x.dtype is torch.bfloat16 else x).numpy().copy()


class _Plain(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return function(*args, **kwargs or {})


class _Pinned(TorchDispatchMode):
    """Every uniform draw is `UNIFORM` and every normal one `NORMAL`.

    With a seed, each result is also off by a few roundings, at random. That shows how far rounding can move the end.
    """

    supports_higher_order_operators = True

    def __init__(self, seed: int | None) -> None:
        super().__init__()
        self.jitter = None if seed is None else torch.Generator().manual_seed(seed)

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not isinstance(operator, torch._ops.OpOverload):  # such as torch.cond
            return operator(*args, **kwargs or {})
        name, schema, kwargs = operator.overloadpacket.__name__, operator._schema, kwargs or {}
        if self.jitter and name in _RANKING and args[0].is_floating_point():
            args = args[0] + self.noise(args[0]) * (1 + args[0].abs().nan_to_num(posinf=0)), *args[1:]
        if name in _DRAWS:
            given = {x.name: x.default_value for x in schema.arguments}
            given |= dict(zip(given, args, strict=False)) | kwargs
            drawn = _DRAWS[name](given)
            with torch.random.fork_rng([]):
                result = operator(*args, **kwargs)
            result.copy_(torch.as_tensor(drawn, dtype=torch.float64))
        else:
            result = operator(*args, **kwargs)
        if self.jitter and not any(x.alias_info for x in schema.returns) and "empty" not in name:
            for x in filter(_is_dense_float, tree_leaves(result)):
                # Whole numbers are left exact, because masks and counts rely on that.
                x.copy_(torch.where(x == x.round(), x, x + x * self.noise(x)))
        return result

    def noise(self, like: torch.Tensor) -> torch.Tensor:
        size = max(torch.finfo(like.dtype).eps, _JITTER)
        return (torch.randn(like.shape, generator=self.jitter, device="cpu") * size).to(like)


def _is_dense_float(x: Any) -> bool:
    return isinstance(x, torch.Tensor) and x.is_floating_point() and x.layout is torch.strided and 0 not in x.stride()


# What each random operator gives, from its arguments by name.
_DRAWS: dict[str, Any] = {
    **dict.fromkeys(["rand", "rand_like"], lambda x: UNIFORM),
    **dict.fromkeys(["randn", "randn_like"], lambda x: NORMAL),
    **dict.fromkeys(["uniform", "uniform_"], lambda x: x["from"] + (x["to"] - x["from"]) * UNIFORM),
    **dict.fromkeys(["normal", "normal_"], lambda x: x["mean"] + x["std"] * NORMAL),
    **dict.fromkeys(["exponential", "exponential_"], lambda x: -math.log(UNIFORM) / x["lambd"]),
    **dict.fromkeys(["bernoulli", "bernoulli_"], lambda x: x.get("p", x["self"]) > UNIFORM),
}
