"""The `stageline` command: it parses arguments, calls the library and prints."""

import argparse
import importlib
import io
import os
import sys
import warnings
from collections.abc import Sequence
from typing import Any

import stageline
from stageline.ir.errors import printable

# Each is a module here, loaded only when it is called, so that --help need not wait for ONNX.
_COMMANDS = {
    "inspect": "show an ONNX file's inputs, outputs and parameters, and what blocks training",
    "train": "fine-tune a model on a table, a folder of images or NumPy arrays",
    "run": "predict for each row of a table or each image, or run an ONNX file on NumPy arrays",
    "generate": "go on from a prompt, with a decoder",
    "split": "cut an ONNX file into one standard file for each stage of a pipeline",
    "plan": "fit a model to devices with fixed memory, and predict its step time",
    "export": "write a training step as plain ONNX, or a model and its placement for PopART",
    "verify": "compare a layout with one device, and name the first tensor that differs",
    "demo": "pretrain a small packed BERT on two devices, with no download and no data file",
    "bert": "BERT and its relatives: prepare, pretrain, export, squad, fill-mask and warmup",
    "gpt": "prepare, pretrain and export GPT-2 and Llama",
    "t5": "finetune and export T5",
}


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    debug = "--debug" in arguments
    arguments = [argument for argument in arguments if argument != "--debug"]
    parser = argparse.ArgumentParser(prog="stageline", description=stageline.__doc__)
    parser.add_argument("--version", action="version", version=f"stageline {stageline.__version__}")
    parser.add_argument("--debug", action="store_true", help="show the traceback of an error")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, about in _COMMANDS.items():
        commands.add_parser(name, help=about)
    command = parser.parse_args(arguments[:1] or ["--help"]).command
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "0" if sys.stderr.isatty() else "1")
    if isinstance(sys.stdout, io.TextIOWrapper):  # a terminal may lack the letters of a name
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            importlib.import_module(f"stageline.cli.{command}").main(arguments[1:])
        sys.stdout.flush()
    except KeyboardInterrupt as interrupt:
        return 128 + getattr(interrupt, "number", 2)
    except BrokenPipeError:  # the reader has seen enough
        _drop_output()
        return 141
    except (stageline.Error, MemoryError, OSError) as error:
        if debug:
            raise
        print(f"error: {printable(str(error) or 'Out of memory.')}", file=sys.stderr)
        try:
            sys.stdout.flush()
        except OSError:
            _drop_output()
        return 1
    return 0


def _show_warning(message: Any, *_: Any, **__: Any) -> None:
    print(f"warning: {printable(str(message))}", file=sys.stderr)


def _drop_output() -> None:
    """Python would try once more to write it, as it exits."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
