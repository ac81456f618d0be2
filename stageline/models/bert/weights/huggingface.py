"""Converts to and from the names, layouts and folders of transformers."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from stageline.ir.errors import Error
from stageline.ir.files import PathLike
from stageline.models.bert.config import Config
from stageline.models.bert.config_file import transformers_settings
from stageline.models.bert.data.vocabulary import Vocabulary
from stageline.models.bert.weights.names import Meaning, recognise
from stageline.models.bert.weights.parts import heads_among, present_shapes
from stageline.models.weights.exporting import check_shapes, transformers_folder

_RENAMES = {
    r"layer_(\d+)": r"layer/\1",
    r"_embeddings$": "_embeddings/weight",
    r"(kernel|gamma|output_weights)$": "weight",
    r"(beta|output_bias)$": "bias",
    r"^cls/squad": "qa_outputs",
    r"/": ".",
}
# The first class whose heads are all there is the one to name.
_ARCHITECTURES = {
    "BertForQuestionAnswering": {"squad"},
    "BertForPreTraining": {"mlm", "nsp"},
    "BertForMaskedLM": {"mlm"},
    "BertForNextSentencePrediction": {"nsp"},
    "BertModel": set(),
}


def to_huggingface(weights: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Our weights, or their gradients, as transformers' models with heads name them. Tied copies are left out."""
    tensors = {}
    for name, values in weights.items():
        if recognise(name) != Meaning(name):
            raise Error(f"{name!r} is not the name of one of BERT's weights.")
        theirs = name
        for pattern, replacement in _RENAMES.items():
            theirs = re.sub(pattern, replacement, theirs)
        tensors[theirs] = np.ascontiguousarray(np.transpose(values) if name.endswith("/kernel") else values)
    return tensors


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
    shapes = present_shapes(config, weights)
    check_shapes(weights, shapes)
    architecture = next(name for name, heads in _ARCHITECTURES.items() if heads <= heads_among(shapes))
    tensors = to_huggingface({name: np.asarray(weights[name], np.float32) for name in shapes})
    if architecture == "BertModel":
        tensors = {name.removeprefix("bert."): values for name, values in tensors.items()}
    settings = {"architectures": [architecture], **transformers_settings(config)}
    with transformers_folder(folder, settings, tensors) as scratch:
        if vocabulary is not None:
            loaded = vocabulary if isinstance(vocabulary, Vocabulary) else Vocabulary.load(vocabulary, lower_case)
            loaded.save_tokenizer(scratch, model_max_length=config.max_positions)
