"""`stageline export`"""

import argparse
from collections.abc import Sequence

from stageline.cli import options
from stageline.cli.arguments import PUBLISHED, add_shapes, model_file, model_parser
from stageline.cli.destinations import reserved
from stageline.cli.layout import layout_parser, subject
from stageline.compat.popart.exporting import OPSET, export
from stageline.export.training.folder import read_manifest
from stageline.export.training.returning import merge_state
from stageline.frontend.source import Source
from stageline.ir.errors import Error
from stageline.ir.files import as_path
from stageline.tasks.settings import NAMES, OF_TASKS
from stageline.train.display import say

_LAYOUT = ("devices", "memory", "target")
_OTHER_FORMS = (
    "`stageline export MODEL --training` writes a training step as plain ONNX, and "
    "`stageline export FOLDER --state FILE` the model that it has trained. Each has its own --help."
)


def main(arguments: Sequence[str]) -> None:
    forms = {"--popart": _popart, "--training": _training, "--state": _state}
    chosen = [flag for flag in forms if flag in (word.partition("=")[0] for word in arguments)]
    if len(chosen) > 1 or not (chosen or {"-h", "--help"} & {*arguments}):
        raise Error("Say what to write, with one of --training, --state and --popart. See `stageline export --help`.")
    forms[next(iter(chosen), "--popart")](arguments)


def _popart(arguments: Sequence[str]) -> None:
    about = (
        f"With --popart, writes a model for PopART: opset {OPSET}, static shapes, and an IPU and a stage on every node."
    )
    parser = layout_parser("export", f"{about} {_OTHER_FORMS}", only=_LAYOUT)
    parser.add_argument("--popart", action="store_true", required=True, help="the format to write")
    parser.add_argument("-o", "--output", required=True, metavar="FILE", help="the .onnx file to write")
    given = options.parse(parser, arguments)
    with reserved(given.output, given.model, [given.target or "cpu"]):
        chosen = subject(given, hollow=False)
        layout = {name: chosen.options[name] for name in ("loss", "outputs", *_LAYOUT)}
        ipus = export(chosen.source, given.output, shapes=chosen.shapes, **layout)
    say(f"Wrote {given.output}. The IPU of each stage: {', '.join(map(str, ipus))}.")


def _training(arguments: Sequence[str]) -> None:
    from stageline.tasks import exporting  # the other forms need not wait for the families

    parser = model_parser("export", "Writes one update as standard ONNX, which any runtime can train with.", PUBLISHED)
    parser.add_argument("data", nargs="*", metavar="DATA", help="for a --task, a table or folder that shows its labels")
    parser.add_argument("--training", action="store_true", required=True, help="what to write")
    parser.add_argument("-o", "--output", required=True, metavar="FOLDER", help="the folder to write")
    parser.add_argument("--config", metavar="FILE", help="a JSON file of settings; flags override it")
    add_shapes(parser, "sizes at which the model runs, such as image=8,3,224,224. Axes stay dynamic if they can")
    options.add_options(parser, settings := exporting.StepSettings, exporting.OF_A_STEP)
    parser.usage = "%(prog)s MODEL [DATA ...] --training -o FOLDER [options]"
    given = options.parse(parser, arguments)
    values = options.training_values(given, settings)
    folder, shapes = as_path(given.output), dict(given.shape)
    misplaced = [options.spelt(name) for name in (*OF_TASKS, "classes") if name in values] + given.data
    if "task" in values:
        trained = exporting.export_for_task(given.model, given.data, folder, values, shapes)
    elif misplaced:
        raise Error(f"{misplaced[0]} needs a --task: {', '.join(NAMES)}.")
    else:
        trained = exporting.export_for_loss(Source(model_file(given.model)), folder, values, shapes)
    say(f"Wrote {folder}, whose step trains {len(trained):,} weights. Its manifest.json lists the feeds.")


def _state(arguments: Sequence[str]) -> None:
    about = "Writes the model that a training step came from, with the weights that it has trained."
    parser = argparse.ArgumentParser(prog="stageline export", description=about, allow_abbrev=False)
    parser.add_argument("folder", metavar="FOLDER", help="what `stageline export --training` wrote")
    parser.add_argument("--state", required=True, metavar="FILE", help="the step's state, as safetensors")
    about = "the .onnx file to write. For a --task's step, any other name is a folder with its tokenizer and labels too"
    parser.add_argument("-o", "--output", required=True, metavar="NAME", help=about)
    given = options.parse(parser, arguments)
    folder, state, output = map(as_path, (given.folder, given.state, given.output))
    if "task" in read_manifest(folder) and output.suffix.lower() != ".onnx":
        from stageline.tasks import exporting

        exporting.merge_for_task(folder, state, output)
    else:
        merge_state(folder, state, output)
    say(f"Wrote {given.output}.")
