"""The arguments of a call, with their tensors divided into micro-batches."""

import dataclasses
import inspect
from collections.abc import Iterator, Mapping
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

    def as_compiled(self, compiled: Self) -> dict[str, torch.Tensor]:
        """The tensors under the names that they had in the compiled call. A dict may list them in another order."""
        pairs = (pair for name, x in compiled.layout.items() for pair in self._paired(name, x, self.layout[name]))
        return {old.name: self.tensors[new.name] for old, new in pairs}

    def _paired(self, name: str, old: Any, new: Any) -> Iterator[tuple[nests.Slot, nests.Slot]]:
        if isinstance(old, nests.Slot) and isinstance(new, nests.Slot):
            if old.dtype != new.dtype:
                raise _mismatch("Data type", name, old.dtype, new.dtype)
            if old.shape != new.shape:
                raise _mismatch("Shape", name, self._whole(old), self._whole(new))
            yield old, new
        elif isinstance(old, nests.Parsed) and isinstance(new, nests.Parsed):
            yield from self._paired(name, old.parts, new.parts)
        elif isinstance(old, Mapping) and isinstance(new, Mapping):
            _check_keys(name, old, new)
            for key in old:
                yield from self._paired(f"{name}[{key}]", old[key], new[key])
        elif isinstance(old, tuple | list) and isinstance(new, tuple | list):
            if len(old) != len(new):
                raise _mismatch("Length", name, f"{len(old)} elements", len(new))
            for number, pair in enumerate(zip(old, new, strict=True)):
                yield from self._paired(f"{name}[{number}]", *pair)
        elif dataclasses.is_dataclass(old) and not isinstance(old, type) and type(old) is type(new):
            for field in dataclasses.fields(old):
                yield from self._paired(f"{name}.{field.name}", getattr(old, field.name), getattr(new, field.name))
        elif new is not old and not np.all(new == old):
            if type(old) is type(new):
                raise _mismatch("Value", name, old, new)
            raise _mismatch("Type", name, *(torch.Tensor if isinstance(x, nests.Slot) else type(x) for x in (old, new)))

    def _whole(self, slot: nests.Slot) -> torch.Size:
        """The shape as the caller gives it."""
        return torch.Size([slot.shape[0] * self.count, *slot.shape[1:]] if slot.shape else [])


_ADVICE = "The model keeps the shapes, types and constants that it was compiled for. For others, call destroy() first."


def _mismatch(kind: str, name: str, old: object, new: object) -> UsageError:
    return UsageError(f"{kind} mismatch for {name}: expected {old} but got {new}. {_ADVICE}")


def _check_keys(name: str, old: Mapping[Any, Any], new: Mapping[Any, Any]) -> None:
    wrong = {"Unexpected": new.keys() - old.keys(), "Missing": old.keys() - new.keys()}
    if details := [f"{kind} arguments: {', '.join(sorted(map(str, keys)))}." for kind, keys in wrong.items() if keys]:
        raise UsageError(f"Keys mismatch for {name}: {' '.join(details)} {_ADVICE}")
