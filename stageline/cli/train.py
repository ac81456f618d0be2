"""`stageline train`"""

import math
import statistics
from collections.abc import Sequence
from pathlib import Path

from stageline.cli import options
from stageline.cli.arguments import add_data, add_devices, add_hardware, model_parser
from stageline.cli.destinations import reserved
from stageline.cli.display import say
from stageline.data.arrays import read_arrays
from stageline.ir.errors import Error
from stageline.tuning.losses import KINDS
from stageline.tuning.training import Recipe, fine_tune

_OPTIONS = [
    ("loss", str, "NAME", f"{', '.join(KINDS)}, or a tensor (default: the model's own 'loss', or {KINDS[0]})"),
    ("scores", str, "TENSOR", "what is compared with the labels (default: the only float output)"),
    ("labels", str, "NAME", "the array of labels"),
    ("class_axis", int, "N", "the axis of the scores that counts classes"),
    ("lora_rank", int, "N", "the adapters' rank"),
    ("lora_alpha", float, "X", "adapters are scaled by this over the rank (default: the rank)"),
    ("epochs", int, "N", "passes over the data"),
    ("steps", int, "N", "updates to make, instead of epochs"),
    ("batch_size", int, "N", "examples in an update"),
    ("accumulation", int, "N", "micro-batches that a batch is cut into (default: 1, or up to 4 for each device)"),
    ("lr", float, "X", "the peak learning rate"),
    ("weight_decay", float, "X", "AdamW's weight decay"),
    ("loss_scaling", float, "X", "a fixed factor on the loss (default: a dynamic one in float16, else 1)"),
    ("seed", int, "N", "of the order, the adapters and dropout"),
]
_GLOBS = {
    "trainable": "train only these weights, or with --lora these as well",
    "freeze": "leave these weights alone",
    "lora": "train low-rank adapters on these matrices, and merge them into the result",
}


def main(arguments: Sequence[str]) -> None:
    parser = model_parser("train", "Fine-tunes an ONNX file, and writes the same graph with new weights.")
    parser.epilog = "A glob matches any name that `stageline inspect` shows. Repeat a flag to give several."
    add_data(parser)
    parser.add_argument("-o", "--output", metavar="FILE", help="the tuned file (default: MODEL's stem + .tuned.onnx)")
    parser.add_argument(
        "--validation", action="append", default=[], metavar="DATA", help="held-out data, scored after each epoch"
    )
    parser.add_argument(
        "--metric", action="append", default=[], metavar="NAME", help="accuracy, mse, rmse, mae, or a scalar tensor"
    )
    parser.add_argument(
        "--probabilities", action="store_true", help="the scores are probabilities, though the graph does not show it"
    )
    for name, about in _GLOBS.items():
        parser.add_argument(f"--{name}", action="append", default=[], metavar="GLOB", help=about)
    for name, kind, metavar, about in _OPTIONS:
        default = getattr(Recipe, name)
        about += "" if default is None else f" (default: {default})"
        parser.add_argument(options.spelt(name), type=kind, metavar=metavar, help=about)
    add_devices(parser)
    add_hardware(parser)
    given = {name: value for name, value in vars(options.parse(parser, arguments)).items() if value is not None}
    if {"epochs", "steps"} <= given.keys():
        raise Error("--epochs and --steps contradict each other. Give one of them.")
    if not given["lora"] and given.keys() & {"lora_rank", "lora_alpha"}:
        raise Error("--lora-rank and --lora-alpha need --lora, which says what matrices get adapters.")
    model, data, held_out = given.pop("model"), given.pop("data"), given.pop("validation")
    output = given.pop("output", f"{Path(model).stem}.tuned.onnx")
    with reserved(output, model, [*data, *held_out], copies_model=True):
        losses = fine_tune(model, read_arrays(data), output, Recipe(**given), read_arrays(held_out), say)
    losses = list(filter(math.isfinite, losses)) or losses
    tenth = max(1, len(losses) // 10)
    before, after = statistics.fmean(losses[:tenth]), statistics.fmean(losses[-tenth:])
    say(f"The training loss went from {before:.4g} to {after:.4g}. Wrote {output}.")
