"""The record, in a model's metadata, of what it was before a loss or adapters were attached. Export goes back to it."""

import base64
import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field

import numpy as np
import onnx
from google.protobuf.message import DecodeError

from stageline.frontend.records.copies import Copy
from stageline.frontend.records.findings import Findings
from stageline.ir.dtypes import is_float
from stageline.ir.errors import Error

KEY = "stageline.attachments"
VERSION = 1


@dataclass(frozen=True)
class Adapter:
    """`weight` acts as `weight + scale * left @ right`."""

    weight: str
    left: str
    right: str
    scale: float

    def can_merge(self, arrays: Mapping[str, np.ndarray]) -> bool:
        """Not into a matrix that is quantised."""
        return is_float(arrays[self.weight].dtype)


@dataclass
class Attachments:
    original: onnx.ModelProto  # its initializers have no content
    copies: dict[str, Copy]
    aliases: dict[str, list[str]]
    notes: list[str]  # of what was repaired in it
    warnings: list[str]  # of what could not be
    adapters: list[Adapter] = field(default_factory=list)
    findings: Findings = field(default_factory=Findings)


def read(model: onnx.ModelProto) -> Attachments | None:
    text = next((entry.value for entry in model.metadata_props if entry.key == KEY), None)
    if text is None:
        return None
    try:
        record = json.loads(text)
        if (version := record.get("version", 1)) != VERSION:
            raise Error(f"The model's {KEY} is in format {version}, and this release reads {VERSION}. Upgrade.")
        original = onnx.ModelProto.FromString(base64.b64decode(record["original"]))
        copies = {name: Copy(**each) for name, each in record["copies"].items()}
        adapters = [Adapter(**each) for each in record["adapters"]]
        findings = Findings(**record.get("findings", {}))
        return Attachments(original, copies, record["aliases"], record["notes"], record["warnings"], adapters, findings)
    except (ValueError, TypeError, KeyError, AttributeError, DecodeError):
        raise Error(f"The model's metadata entry {KEY} is damaged. Attach the loss to the original again.") from None


def write(model: onnx.ModelProto, attached: Attachments) -> None:
    record = {
        "version": VERSION,
        "original": base64.b64encode(attached.original.SerializeToString()).decode(),
        "copies": {name: asdict(copy) for name, copy in attached.copies.items()},
        "aliases": attached.aliases,
        "notes": attached.notes,
        "warnings": attached.warnings,
        "adapters": [asdict(adapter) for adapter in attached.adapters],
        "findings": asdict(attached.findings),
    }
    forget(model)
    model.metadata_props.add(key=KEY, value=json.dumps(record))


def forget(model: onnx.ModelProto) -> None:
    for entry in [entry for entry in model.metadata_props if entry.key == KEY]:
        model.metadata_props.remove(entry)
