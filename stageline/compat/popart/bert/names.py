"""Graphcore's name and layout for each of our weights."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from stageline.compat.popart.bert.config import BertConfig
from stageline.models.bert.weights.names import WORD_EMBEDDINGS

WORD_BIAS = "cls/predictions/output_bias"
PROJECTIONS = {"Q": "query", "K": "key", "V": "value"}


@dataclass(frozen=True)
class Stored:
    """One of Graphcore's tensors: these weights of ours, joined on the last axis."""

    parts: tuple[str, ...]
    transposed: bool = False

    def joined(self, weights: Mapping[str, np.ndarray]) -> np.ndarray:
        array = np.concatenate([weights[part] for part in self.parts], axis=-1)
        return np.ascontiguousarray(array.T if self.transposed else array)


def tensor_table(config: BertConfig) -> dict[str, Stored]:
    """Those of all heads, and the optional biases too."""
    table = {
        "Embedding/Embedding_Dict": Stored((WORD_EMBEDDINGS,), transposed=config.task == "PRETRAINING"),
        "Embedding/Positional_Dict": Stored(("bert/embeddings/position_embeddings",)),
        "Embedding/Segment_Dict": Stored(("bert/embeddings/token_type_embeddings",)),
        "MLM/ProjectionB": Stored((WORD_BIAS,)),
    }

    def dense(matrix: str, bias: str, *scopes: str) -> None:
        for name, leaf in ((matrix, "kernel"), (bias, "bias")):
            table[name] = Stored(tuple(f"{scope}/{leaf}" for scope in scopes))

    def norm(theirs: str, ours: str) -> None:
        table.update({f"{theirs}/{x}": Stored((f"{ours}/LayerNorm/{x.lower()}",)) for x in ("Gamma", "Beta")})

    norm("Embedding", "bert/embeddings")
    for index in range(config.num_layers):
        attention, forward, ours = f"Layer{index}/Attention", f"Layer{index}/FF", f"bert/encoder/layer_{index}"
        for group in PROJECTIONS if config.split_qkv else ["QKV"]:
            scopes = (f"{ours}/attention/self/{PROJECTIONS[letter]}" for letter in group)
            dense(f"{attention}/{group}", f"{attention}/{group}_Bias", *scopes)
        dense(f"{attention}/Out", f"{attention}/Out_Bias", f"{ours}/attention/output/dense")
        norm(attention, f"{ours}/attention/output")
        dense(f"{forward}/1/W", f"{forward}/1/B", f"{ours}/intermediate/dense")
        dense(f"{forward}/2/W", f"{forward}/2/B", f"{ours}/output/dense")
        norm(forward, f"{ours}/output")
    dense("NSP/PoolW", "NSP/PoolB", "bert/pooler/dense")
    dense("CLS/LMPredictionW", "CLS/LMPredictionB", "cls/predictions/transform/dense")
    norm("CLS", "cls/predictions/transform")
    for theirs, ours in (("NSP/Nsp", "cls/seq_relationship"), ("Squad/Squad", "cls/squad")):
        table[f"{theirs}W"] = Stored((f"{ours}/output_weights",), transposed=True)
        table[f"{theirs}B"] = Stored((f"{ours}/output_bias",))
    return table


def is_left_out(config: BertConfig, ours: str) -> bool:
    """Whether this is a bias that the config does without."""
    if ours == WORD_BIAS:
        return not config.projection_bias
    return "/attention/" in ours and ours.endswith("/bias") and not config.attention_bias
