"""Converts to and from the names, layouts and folders of transformers."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from stageline.ir.errors import Error
from stageline.ir.files import PathLike
from stageline.models.bert.config import Config, Relative, present_shapes
from stageline.models.bert.config_file import BERT
from stageline.models.bert.data.loading import load_vocabulary
from stageline.models.bert.data.vocabulary import Vocabulary
from stageline.models.bert.families import distilbert, modernbert, roberta
from stageline.models.bert.graphs import inference_model
from stageline.models.bert.weights.names import Meaning, recognise
from stageline.models.weights.converter import Converter

CONVERTER = Converter(Config, [BERT, roberta.FAMILY, distilbert.FAMILY, modernbert.FAMILY], inference_model)


def to_huggingface(weights: Mapping[str, np.ndarray], config: Config | None = None) -> dict[str, np.ndarray]:
    """Our weights, or their gradients, as transformers' models with heads name them. Tied copies are left out.

    They are taken to be BERT's own, unless a relative's `config` is given.
    """
    if isinstance(config, Relative):
        return CONVERTER.to_huggingface(config, weights)
    for name in weights:
        if recognise(name) != Meaning(name):
            raise Error(f"{name!r} is not the name of one of BERT's weights.")
    return BERT.stored(weights)


def from_huggingface(tensors: Mapping[str, Any]) -> dict[str, np.ndarray]:
    """Those arrays of a transformers state dict that are BERT's weights, under our names and in our layouts."""
    weights: dict[str, np.ndarray] = {}
    for theirs, tensor in tensors.items():
        if meaning := recognise(theirs):
            values = np.asarray(tensor)
            values = np.array(values.T if meaning.transposed else values, order="C")
            if not np.array_equal(weights.setdefault(meaning.name, values), values, equal_nan=True):
                raise Error(
                    f"{theirs!r} differs from another copy of {meaning.name}. Untied weights are not supported."
                )
    return weights


def save_huggingface(
    folder: PathLike,
    config: Config,
    weights: Mapping[str, np.ndarray],
    vocabulary: PathLike | Vocabulary | None = None,
    lower_case: bool | None = None,
) -> None:
    """Writes a new folder that transformers loads. `vocabulary` is one, or a file for `Vocabulary.load`.

    Without `lower_case`, such a file tells whether text is lower-cased.
    """
    present_shapes(config, weights)
    with CONVERTER.writing(folder, config, weights) as scratch:
        if vocabulary is not None:
            loaded = vocabulary if isinstance(vocabulary, Vocabulary) else load_vocabulary(vocabulary, lower_case)
            inputs = {} if config.takes_types else {"model_input_names": ["input_ids", "attention_mask"]}
            loaded.save_tokenizer(scratch, model_max_length=config.max_positions, **inputs)
            if config.model_type != "bert" and not (scratch / "tokenizer.json").exists():
                loaded.save_json(scratch)  # for some families, transformers looks for nothing else
