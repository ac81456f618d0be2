"""How options are declared, read and laid over each other."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from functools import partial
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, get_args, get_origin

from stageline.data.text import read_json_object
from stageline.ir.errors import Error, unknown
from stageline.ir.files import PathLike, as_path
from stageline.train.options.types import Accepts

GROUPS = ("model", "data", "layout", "batch", "optimizer", "run")

Words = Literal["one", "many", "repeated"]  # its flag takes one word, or several, or may be given again


class Option(NamedTuple):
    """How a setting is spelt, read and explained."""

    group: str
    default: Any
    about: str
    aliases: tuple[str, ...]
    words: Words
    only: str  # the one task that it is for, if not for all that share its class
    kind: Any = None  # its field's type, without None

    @property
    def accepts(self) -> Accepts:
        return self.kind.__metadata__[-1]

    def read(self, key: str, value: Any) -> Any:
        from pydantic import TypeAdapter, ValidationError

        wanted = self.accepts.wanted
        try:
            return TypeAdapter(self.kind).validate_python(value)
        except ValidationError as error:
            if most := error.errors()[0].get("ctx", {}).get("le"):
                wanted = f"a whole number, at most 2^{most.bit_length() - 1}"
        except (TypeError, AttributeError, OverflowError, Error):  # from its `parse`
            pass
        raise Error(f"{key} must be {wanted}, not {json.dumps(value, default=repr)}.")


def _field(group: str, default: Any, about: str, *aliases: str, words: Words = "one", only: str = "") -> Any:
    return field(default=default, metadata={"option": Option(group, default, about, aliases, words, only)})


in_model, in_data, in_layout, in_batch, in_optimizer, in_run = (partial(_field, group) for group in GROUPS)


@dataclass(frozen=True)
class Settings:
    """The values of a set of options. None leaves the choice to the run."""

    # Ways to say one thing. Naming one of them overrides the others in a config file or an earlier run.
    rivals: ClassVar[tuple[tuple[str, ...], ...]] = ()
    exclusive: ClassVar[tuple[tuple[str, str], ...]] = ()  # likewise, and one call may not name both

    @classmethod
    def options(cls) -> dict[str, Option]:
        return {each.name: each.metadata["option"]._replace(kind=_without_none(each.type)) for each in fields(cls)}

    @classmethod
    def revised(cls, name: str, **changes: Any) -> Any:
        """One of these options as the field of a subclass, with its own default, wording or aliases."""
        option = cls.options()[name]._replace(**changes)
        return field(default=option.default, metadata={"option": option})

    @classmethod
    def read(cls, given: Mapping[str, Any], also_known: Sequence[str] = ()) -> dict[str, Any]:
        """The given values under their fields' names, each checked and in its own type."""
        options = cls.options()
        names = {spelling: name for name, option in options.items() for spelling in (name, *option.aliases)}
        values: dict[str, Any] = {}
        for key, value in given.items():
            if key not in names:
                raise unknown("setting", key, [*names, *also_known])
            if value is not None:
                value = options[names[key]].read(key, value)
                if values.setdefault(names[key], value) != value:
                    raise Error(f"{names[key]} is given twice, once as {key}, with different values.")
        return values

    @classmethod
    def read_file(cls, path: PathLike, content: Mapping[str, Any] | None = None) -> dict[str, Any]:
        """A JSON object of settings, or the part of one that is given as `content`."""
        content = read_json_object(as_path(path)) if content is None else content
        try:
            return cls.read(content)
        except Error as error:
            raise Error(f"{path}: {error}") from None

    @classmethod
    def check_exclusive(cls, values: Mapping[str, Any]) -> None:
        for first, second in cls.exclusive:
            if values.get(first) and values.get(second):
                raise Error(f"Give {first} or {second}, not both.")

    @classmethod
    def layered(cls, *layers: Mapping[str, Any]) -> dict[str, Any]:
        """Later layers win."""
        merged: dict[str, Any] = {}
        for layer in layers:
            displaced = cls.displaced_by(layer)
            merged = {name: value for name, value in merged.items() if name not in displaced} | dict(layer)
        return merged

    @classmethod
    def displaced_by(cls, layer: Mapping[str, Any]) -> set[str]:
        return {name for names in (*cls.rivals, *cls.exclusive) if any(map(layer.get, names)) for name in names}


def _without_none(kind: Any) -> Any:
    return kind if get_origin(kind) is Annotated else get_args(kind)[0]
