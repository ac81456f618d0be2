"""Decides which of a file's tensors are which of BERT's weights, and reads them."""

from dataclasses import dataclass

import numpy as np

from stageline.data.formats.tensors import Tensors
from stageline.ir.errors import Error, listed
from stageline.models.bert.config import Shape
from stageline.models.bert.weights.names import Meaning, is_training_state, recognise
from stageline.models.bert.weights.object_keys import names_by_key
from stageline.models.weights.sources import read_floats

# The Model Garden once gave this one name to its next-sentence, span and classifier heads.
_GENERIC_HEAD = "predictions/transform/logits"


@dataclass(frozen=True)
class Candidate:
    """A tensor that is one of BERT's weights."""

    tensors: Tensors
    key: str
    transposed: bool

    @property
    def stored_shape(self) -> Shape:
        return self.tensors.stored[self.key].shape

    @property
    def name(self) -> str:
        return self.tensors.stored[self.key].variable_name or self.key

    def read(self) -> np.ndarray:
        """The values as float32, turned our way round."""
        return read_floats(self.tensors, self.key, self.transposed)


def match(tensors: Tensors) -> dict[str, list[Candidate]]:
    """The tensors that each weight is stored as. There are several where the source ties weights."""
    names = {key: tensor.variable_name or key for key, tensor in tensors.stored.items() if not is_training_state(key)}
    if any("predictions/transform/dense" in name for name in names.values()):  # only pretraining has that beside it
        names = {key: name.replace(_GENERIC_HEAD, "seq_relationship") for key, name in names.items()}
    found = _group(tensors, {key: recognise(name) for key, name in names.items()})
    unplaced = names.keys() - {candidate.key for candidates in found.values() for candidate in candidates}
    by_key = {key: recognise(name) for key, name in names_by_key(names).items() if key in unplaced}
    found = _with_one_pooler(_group(tensors, by_key) | found)
    # Beside a tensor with our very name, the others are copies under some scope: a teacher, or a moving average.
    return {name: [each for each in group if each.key == name] or group for name, group in found.items()}


def read_weight(name: str, candidates: list[Candidate]) -> np.ndarray:
    first, *others = candidates
    values = first.read()
    for other in others:
        if not np.array_equal(values, other.read(), equal_nan=True):
            keys = listed([first.key, other.key])
            if "predictions.decoder" in keys:
                raise Error(f"{first.tensors.path}: {keys} differ. An untied masked-word decoder is not supported.")
            raise Error(f"{first.tensors.path}: {keys} differ, and either could be {name}. Keep one model in a file.")
    return values


def _group(tensors: Tensors, meanings: dict[str, Meaning | None]) -> dict[str, list[Candidate]]:
    groups: dict[str, list[Candidate]] = {}
    for key, meaning in meanings.items():
        if meaning:
            groups.setdefault(meaning.name, []).append(Candidate(tensors, key, meaning.transposed))
    return groups


def _with_one_pooler(found: dict[str, list[Candidate]]) -> dict[str, list[Candidate]]:
    """The Model Garden's second pretrainer gives its next-sentence head a pooler of its own, and we have only one.

    Where the two differ, the encoder's stays. The head would be wrong on top of it, so the head goes.
    """
    poolers = [group for name, group in found.items() if name.startswith("bert/pooler/")]
    if all(np.array_equal(group[0].read(), other.read()) for group in poolers for other in group[1:]):
        return found
    kept = {name: [each for each in group if "next_sentence/" not in each.name] for name, group in found.items()}
    return {name: group for name, group in kept.items() if group}
