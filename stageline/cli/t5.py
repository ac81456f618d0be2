"""`stageline t5 ...`"""

from collections.abc import Sequence
from functools import partial

from stageline.cli import family
from stageline.models.t5.finetuning import FineTuning
from stageline.models.t5.weights import CONVERTER

_COMMANDS: family.Commands = {
    "finetune": (partial(family.train, FineTuning), "train on pairs of texts, from JSON Lines or TSV"),
    "export": (partial(family.export, CONVERTER), "write weights as an ONNX file, or as a folder for transformers"),
}


def main(arguments: Sequence[str]) -> None:
    family.dispatch("t5", _COMMANDS, arguments)
