"""Tensors within tuples, lists, dicts, dataclasses, the model outputs of transformers, and types with a parser."""

import abc
import copy
import dataclasses
from collections.abc import Callable, Iterable, Iterator, MutableMapping, Sequence
from typing import Any

import torch

from stageline.compat.poptorch.errors import UsageError


@dataclasses.dataclass(frozen=True)
class Slot:
    """Where a tensor stood."""

    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype


class ICustomArgParser(abc.ABC):
    """Takes the tensors out of a type of the program's own, and puts others in their place."""

    @abc.abstractmethod
    def yieldTensors(self, struct: Any) -> Iterable[torch.Tensor]:
        """Always in the same order."""

    @abc.abstractmethod
    def reconstruct(self, original_structure: Any, tensor_iterator: Iterator[torch.Tensor]) -> Any:
        """A new object like the original, with these tensors."""


_PARSERS: dict[type, ICustomArgParser] = {}


def registerCustomArgParser(arg_data_type: type, arg_parser: ICustomArgParser | None) -> None:
    """The parser serves subclasses too. None takes it away."""
    if arg_parser is None:
        _PARSERS.pop(arg_data_type, None)
    elif isinstance(arg_parser, ICustomArgParser):
        _PARSERS[arg_data_type] = arg_parser
    else:
        raise UsageError(f"arg_parser must inherit from ICustomArgParser, which {type(arg_parser).__name__} does not.")


@dataclasses.dataclass(frozen=True, eq=False)
class Parsed:
    """An object with a parser while its tensors are away. The parser is only ever given real tensors."""

    parser: ICustomArgParser
    original: Any
    parts: list[Any]


def _parsed(nest: Any) -> Any:
    parser = next((_PARSERS[kind] for kind in type(nest).__mro__ if kind in _PARSERS), None)
    return nest if parser is None else Parsed(parser, nest, list(parser.yieldTensors(nest)))


def mapped(nest: Any, change: Callable[[Any], Any]) -> Any:
    """A nest of the same structure and classes, with each leaf changed."""
    if isinstance(parsed := _parsed(nest), Parsed):
        parts = [change(part) for part in parsed.parts]
        if any(isinstance(part, Slot) for part in parts):
            return dataclasses.replace(parsed, parts=parts)
        return parsed.parser.reconstruct(parsed.original, iter(parts))
    if isinstance(nest, MutableMapping):
        changed = copy.copy(nest)
        for key, part in nest.items():
            changed[key] = mapped(part, change)
        return changed
    if isinstance(nest, tuple | list) and not isinstance(nest, torch.Size):
        parts = [mapped(part, change) for part in nest]
        return type(nest)(*parts) if hasattr(nest, "_fields") else type(nest)(parts)
    if dataclasses.is_dataclass(nest) and not isinstance(nest, Slot | type):
        record = copy.copy(nest)
        for field in dataclasses.fields(nest):
            object.__setattr__(record, field.name, mapped(getattr(nest, field.name), change))
        return record
    return change(nest)


def hollowed(nest: Any, prefix: str) -> tuple[Any, dict[str, torch.Tensor]]:
    """The nest with slots for its tensors, and those by the slots' names."""
    tensors: dict[str, torch.Tensor] = {}

    def take(leaf: Any) -> Any:
        if not isinstance(leaf, torch.Tensor):
            return leaf
        tensors[name := f"{prefix}_{len(tensors)}"] = leaf
        return Slot(name, tuple(leaf.shape), leaf.dtype)

    return mapped(nest, take), tensors


def filled(nest: Any, content: Callable[[Slot], Any]) -> Any:
    return mapped(nest, lambda leaf: content(leaf) if isinstance(leaf, Slot) else leaf)


def leaves(nest: Any) -> list[Any]:
    found: list[Any] = []

    def note(leaf: Any) -> Any:
        found.append(leaf)
        return leaf

    mapped(nest, note)
    return found


def joined(batches: Sequence[Any]) -> Any:
    """Batches of one structure as one batch. It is None unless they hold only tensors, with rows of one shape."""
    parts = [leaves(batch) for batch in batches]
    if not all(isinstance(x, torch.Tensor) and x.ndim for part in parts for x in part):
        return None
    if len({tuple(x.shape[1:] for x in part) for part in parts}) > 1:
        return None
    columns = zip(*parts, strict=True)
    return mapped(batches[0], lambda _: torch.cat(next(columns)))
