"""`stageline gpt ...`"""

from collections.abc import Sequence
from functools import partial

from stageline.cli import family, options
from stageline.models import gpt
from stageline.models.gpt.pretraining import Pretraining
from stageline.models.gpt.weights import CONVERTER
from stageline.train.display import say


def prepare(parser: family.Parser, arguments: Sequence[str]) -> None:
    options.add_texts(parser)
    parser.add_argument("-o", "--output", required=True, metavar="PREFIX", help="writes PREFIX.bin and PREFIX.idx")
    parser.add_argument("--tokenizer", required=True, metavar="X", help="tokenizer.json, a folder or a hub name")
    given = options.parse(parser, arguments)
    file = gpt.prepare(given.inputs, given.output, given.tokenizer, field=given.text_field)
    say(f"Wrote {file.documents:,} documents and {file.tokens:,} tokens to {file.path} and {file.index_path}.")


_COMMANDS: family.Commands = {
    "prepare": (prepare, "tokenise text into Megatron's token files"),
    "pretrain": (partial(family.train, Pretraining), "train on Megatron's token files or on text"),
    "export": (partial(family.export, CONVERTER), "write weights as an ONNX file, or as a folder for transformers"),
}


def main(arguments: Sequence[str]) -> None:
    family.dispatch("gpt", _COMMANDS, arguments)
