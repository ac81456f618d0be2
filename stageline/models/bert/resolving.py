"""Settling a BERT run's settings, where a config file is one of Graphcore's."""

from collections.abc import Mapping
from typing import Any

from stageline.ir.errors import Error
from stageline.ir.files import PathLike
from stageline.models.bert.graphcore import read_config_file
from stageline.models.bert.settings import Settings
from stageline.models.training import resolving


def resolve(task: str, given: Mapping[str, Any], config: PathLike | None, note: resolving.Note) -> Settings:
    def layers(path: PathLike, values: Mapping[str, Any]) -> resolving.Layers:
        file = read_config_file(path)
        if file.task not in (None, task):
            raise Error(f"{path} is a config for `stageline bert {file.task}`.")
        if file.ignored:
            note(f"These keys of {path} are for the IPU, and have no effect here: {', '.join(file.ignored)}.")
        has_model = bool({"preset", "weights"} & {*values, *file.values})
        own = dict(file.values)
        if values.get("generated_data"):  # it stands in for all the file's data
            own.pop("validation_files", None)
        return [file.defaults(has_model, resized="hidden_size" in values), own]

    return resolving.resolve(Settings, task, given, config, note, layers)
