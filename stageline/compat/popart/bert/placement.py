"""The IPU and the stage of each part of Graphcore's BERT."""

from collections.abc import Sequence
from dataclasses import dataclass

from stageline.compat.popart.bert.config import BertConfig
from stageline.ir.errors import Error, whole_number
from stageline.ir.graph import Place


@dataclass(frozen=True)
class Placement:
    words: Place
    embeddings: Place
    layers: list[Place]
    pooler: Place  # and the transform before the projection
    loss: Place  # and the task's last product
    outputs: Place

    @classmethod
    def of(cls, config: BertConfig) -> "Placement":
        start = whole_number("encoder_start_ipu", config.encoder_start_ipu, least=0)
        ipus = [start + offset for offset in _offsets(config)]
        last, embeddings = ipus[-1], max(start - 1, 0)
        stage, device = {
            "PRETRAINING": (last + 1 + (embeddings > 0), 0),
            "NSP": (last + 1, embeddings),
            "SQUAD": (last + 1, 0) if config.squad_wrap_final_layer else (last, last),
        }[config.task]
        return cls(
            words=Place(0, 0),
            embeddings=Place(embeddings, embeddings),
            layers=[Place(ipu, ipu) for ipu in ipus],
            pooler=Place(last + 1, embeddings),
            loss=Place(stage, device),
            outputs=Place(stage + 1, 0) if config.inference else Place(stage, device),
        )


def _offsets(config: BertConfig) -> list[int]:
    given, layers = config.layers_per_ipu, config.num_layers
    counts = list(given) if isinstance(given, Sequence) else [given]
    counts = [whole_number("layers_per_ipu", count, least=int(len(counts) == 1)) for count in counts]
    if len(counts) == 1:
        return [index // counts[0] for index in range(layers)]
    if sum(counts) < layers:
        raise Error(f"layers_per_ipu, {counts}, has room for {sum(counts)} layers, and num_layers is {layers}.")
    return [offset for offset, count in enumerate(counts) for _ in range(min(count, layers))][:layers]
