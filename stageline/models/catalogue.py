"""The built-in models by name, such as "bert-large", as graphs for training."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import fields, replace
from typing import Any

import onnx

from stageline.builder.builder import Hollow
from stageline.ir.errors import Error, unknown, whole_number
from stageline.models import bert, gpt, t5

_FAMILIES: dict[str, tuple[Mapping[str, Any], Any]] = {
    "bert": (bert.PRESETS, bert.pretraining_model),
    "gpt": (gpt.PRESETS, gpt.training_model),
    "t5": (t5.PRESETS, t5.training_model),
}
NAMES = [f"{family}-{size}" for family, (presets, _) in _FAMILIES.items() for size in presets]
_LONGEST = 1024
_PREDICTED_SHARE, _SEQUENCES = 0.15, 3  # of a packed row of BERT's


def built_in(
    name: str,
    changes: Mapping[str, str],
    batch: int,
    length: int | None,
    hollow: bool,
    shapes: Mapping[str, Sequence[int]] | None = None,
) -> tuple[onnx.ModelProto, dict[str, list[int]]]:
    """The model, with `changes` to its config, and the shapes of a micro-batch that agree with `shapes`.

    A hollow one can only be planned.
    """
    family, _, size = name.partition("-")
    presets, graph = _FAMILIES[family]
    known, values = [field.name for field in fields(presets[size])], dict[str, Any](changes)
    for key, text in changes.items():
        if key not in known:
            raise unknown(f"setting of {name}", key, known)
        with suppress(ValueError):
            values[key] = json.loads(text.lower())
    if isinstance(width := values.get("hidden_size"), int):
        values.setdefault("intermediate_size", presets[size].intermediate_size * width // presets[size].hidden_size)
    config = replace(presets[size], **values)
    model = graph(config, Hollow() if hollow else None)
    dims = {x.name: [dim.dim_param for dim in x.type.tensor_type.shape.dim] for x in model.graph.input}
    given = {dim: n for x, shape in (shapes or {}).items() for dim, n in zip(dims.get(x, ()), shape, strict=False)}
    lengths = [size for dim, size in given.items() if dim not in ("batch", "predictions", "sequences")]
    lengths += [] if length is None else [whole_number("length", length)]
    if (longest := max(lengths, default=0)) > config.max_positions:
        raise Error(f"The length is {longest}, but {name} has {config.max_positions} positions. Set max_positions.")
    length = lengths[-1] if lengths else min(config.max_positions, _LONGEST)
    sizes = {"batch": batch, "predictions": max(int(length * _PREDICTED_SHARE), 1), "sequences": _SEQUENCES} | given
    return model, {x: [sizes.get(dim, length) for dim in each] for x, each in dims.items()}
