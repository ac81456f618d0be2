"""`stageline train`"""

import math
import statistics
from collections.abc import Sequence
from pathlib import Path

from stageline.cli import options
from stageline.cli.arguments import add_data, add_devices, add_hardware, model_parser
from stageline.cli.destinations import files_of, reserved
from stageline.cli.display import say
from stageline.cli.layout import add_arrangement, arrangement
from stageline.data.arrays import read_arrays
from stageline.frontend.attaching.losses import KINDS
from stageline.ir.errors import Error
from stageline.train.fine_tuning.recipe import OPTIMIZERS, RATES, Recipe
from stageline.train.fine_tuning.training import fine_tune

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
    ("replicas", int, "R", "copies of the pipeline, which share out each batch"),
    ("optimizer", str, "NAME", ", ".join(OPTIMIZERS)),
    ("lr", float, "X", "the peak learning rate"),
    ("learning_rate_function", str, "NAME", f"how it goes on after warm-up: {', '.join(RATES)}"),
    ("warmup_steps", int, "N", "updates in which it rises (default: a tenth of the run)"),
    ("weight_decay", float, "X", "as the optimizer defines it"),
    ("momentum", float, "X", "of SGD"),
    ("max_grad_norm", float, "X", "clip gradients to this norm; 0 does not clip"),
    ("loss_scaling", float, "X", "a fixed factor on the loss (default: a dynamic one in float16, else 1)"),
    ("seed", int, "N", "of the order, the adapters and dropout"),
    ("patience", int, "N", "stop after so many epochs with no better held-out score"),
    ("monitor", str, "NAME", "that score: a metric, max:TENSOR or min:TENSOR (default: the loss)"),
    ("checkpoint_dir", str, "FOLDER", "the run's folder (default: OUTPUT.run, until the output is written)"),
    ("steps_per_save", int, "N", "updates between checkpoints"),
    ("wandb_project", str, "NAME", "the project in Weights & Biases"),
]
_SWITCHES = {
    "probabilities": "the scores are probabilities, though the graph does not show it",
    "keep_best": "write the weights of the epoch with the best held-out score, not the last",
    "resume": "go on from the newest checkpoint, even with other settings",
    "tensorboard": "log to TensorBoard, in the run's folder",
    "wandb": "log to Weights & Biases",
}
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
    for name, about in _SWITCHES.items():
        parser.add_argument(options.spelt(name), action="store_true", help=about)
    for name, about in _GLOBS.items():
        parser.add_argument(f"--{name}", action="append", default=[], metavar="GLOB", help=about)
    for name, kind, metavar, about in _OPTIONS:
        default = getattr(Recipe, name)
        about += "" if default is None else f" (default: {default})"
        parser.add_argument(options.spelt(name), type=kind, metavar=metavar, help=about)
    add_devices(parser)
    add_hardware(parser)
    add_arrangement(parser.add_argument_group("the layout").add_argument)
    parsed = options.parse(parser, arguments)
    layout = arrangement(parsed)
    given = {name: value for name, value in vars(parsed).items() if value is not None and name not in layout}
    if {"epochs", "steps"} <= given.keys():
        raise Error("--epochs and --steps contradict each other. Give one of them.")
    if not given["lora"] and given.keys() & {"lora_rank", "lora_alpha"}:
        raise Error("--lora-rank and --lora-alpha need --lora, which says what matrices get adapters.")
    model, data, held_out = given.pop("model"), given.pop("data"), given.pop("validation")
    output = given.pop("output", f"{Path(model).stem}.tuned.onnx")
    recipe = Recipe(**given, layout=layout)
    with reserved(output, model, [*data, *held_out], copies_model=True):
        losses = fine_tune(model, read_arrays(data), output, recipe, read_arrays(held_out), say, files_of(model))
    if not losses:
        return say(f"The run had ended already. Wrote {output}.")
    losses = list(filter(math.isfinite, losses)) or losses
    tenth = max(1, len(losses) // 10)
    before, after = statistics.fmean(losses[:tenth]), statistics.fmean(losses[-tenth:])
    return say(f"The training loss went from {before:.4g} to {after:.4g}. Wrote {output}.")
