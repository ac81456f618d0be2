"""The arguments of a call, with their tensors divided into micro-batches."""

import inspect
from typing import Any, Self

import numpy as np
import torch

from stageline.compat.poptorch.errors import UsageError
from stageline.compat.poptorch.options import Options, micro_batches
from stageline.compat.poptorch.tracing import nests


class Arguments:
    """Those of one call. Defaults are filled in, so it does not matter how each was passed."""

    def __init__(self, model: torch.nn.Module, args: Any, kwargs: Any, options: Options) -> None:
        self.signature, self.count = inspect.signature(model.forward), micro_batches(options)
        try:
            bound = self.signature.bind(*args, **kwargs)
        except TypeError as error:
            raise UsageError(f"The arguments do not fit {type(model).__name__}.forward: {error}.") from None
        self._given, self._positional = list(bound.arguments), len(args)
        bound.apply_defaults()
        self.layout: dict[str, Any] = {}
        self.tensors: dict[str, torch.Tensor] = {}  # each shaped [count, *micro-batch]
        for name, value in bound.arguments.items():
            _, whole = nests.hollowed(value, name)
            for x in whole.values():
                if self.count > 1 and (not x.ndim or len(x) % self.count):
                    raise UsageError(
                        f"Invalid batch dimension: {name!r} has shape {list(x.shape)}, and its first size must be a "
                        f"multiple of deviceIterations ({options.device_iterations}) x gradientAccumulation "
                        f"({options.Training.gradient_accumulation}) x replicationFactor "
                        f"({options.replication_factor}) = {self.count}. poptorch.DataLoader makes such batches."
                    )
            self.layout[name] = nests.mapped(value, self._take)

    def _take(self, leaf: Any) -> Any:
        if not isinstance(leaf, torch.Tensor):
            return leaf
        parts = leaf.unflatten(0, (self.count, -1)) if self.count > 1 else leaf[None]
        self.tensors[name := f"input_{len(self.tensors)}"] = parts.detach()
        return nests.Slot(name, tuple(parts.shape[1:]), leaf.dtype)

    def call(self, model: torch.nn.Module, tensors: dict[str, torch.Tensor]) -> Any:
        """Keywords stay keywords, since decorators of `forward` may look for them there."""
        values = nests.filled(self.layout, lambda slot: tensors[slot.name])
        args: list[Any] = []
        kwargs: dict[str, Any] = {}
        for name, formal in self.signature.parameters.items():
            if formal.kind is formal.VAR_POSITIONAL:
                args += values[name]
            elif formal.kind is formal.VAR_KEYWORD:
                kwargs |= values[name]
            elif len(args) < self._positional:
                args.append(values[name])
            elif name in self._given or values[name] is not formal.default:
                kwargs[name] = values[name]
        return model(*args, **kwargs)

    def check_matches(self, compiled: Self) -> None:
        for name, expected in compiled.layout.items():
            given = self.layout[name]
            if given is expected or np.all(given == expected):
                continue
            shown = [nests.filled(x, lambda slot: f"{slot.dtype}{list(slot.shape)}") for x in (expected, given)]
            kind = "Argument"
            if isinstance(given, nests.Slot) and isinstance(expected, nests.Slot):
                kind = "Data type" if given.shape == expected.shape else "Shape"
            raise UsageError(
                f"{kind} mismatch for {name}: the model was compiled for micro-batches with {shown[0]}, and this call "
                f"has {shown[1]}. Wrap the module again for other shapes, types or constants."
            )
