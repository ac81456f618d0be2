"""Reads the small JSON files that lie beside weights."""

from typing import Any

from stageline.data.text import read_json
from stageline.ir.errors import Error
from stageline.ir.files import PathLike


def read_json_object(path: PathLike) -> dict[str, Any]:
    content = read_json(path)
    if not isinstance(content, dict):
        raise Error(f"{path} must hold one JSON object, in braces.")
    return content
