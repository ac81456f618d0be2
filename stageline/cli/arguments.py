"""The arguments that the commands for any ONNX file share."""

import argparse

from stageline.backends import BACKENDS
from stageline.compiler.plan import PADDINGS
from stageline.compiler.training.precision import PRECISIONS

ABOUT_PADDING = "skip gives zeros for an output's padded tokens (default: skip only what no result reads)"


def model_parser(command: str, about: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog=f"stageline {command}", description=about, allow_abbrev=False)
    parser.add_argument("model", metavar="MODEL", help="an .onnx file")
    return parser


def add_data(parser: argparse.ArgumentParser) -> None:
    about = "an .npz file whose arrays are named as the inputs, INPUT.npy, or INPUT=FILE.npy"
    parser.add_argument("data", nargs="+", metavar="DATA", help=about)


def add_devices(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--devices", type=int, metavar="N", help="devices in the pipeline (default: as annotated, or 1)"
    )


def add_hardware(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--target", choices=["cpu", "cuda"], default="cpu", help="default: cpu")
    parser.add_argument("--backend", choices=BACKENDS, help="default: native, or torch for cuda")
    parser.add_argument("--precision", choices=PRECISIONS, default="float32", help="of products (default: float32)")
    parser.add_argument("--padding", choices=PADDINGS, help=ABOUT_PADDING)


def add_shapes(parser: argparse.ArgumentParser) -> None:
    about = "a typical shape, such as ids=8,128 (default: 1 for a dynamic first axis, and 64 for any other)"
    parser.add_argument("--shape", type=_shape, action="append", default=[], metavar="INPUT=SIZES", help=about)


def _shape(text: str) -> tuple[str, list[int]]:
    name, _, sizes = text.rpartition("=")
    parts = sizes.split(",") if sizes else []
    if not name or not all(part.strip().isdecimal() for part in parts):
        raise argparse.ArgumentTypeError(f"expected an input and its sizes, such as ids=8,128, not {text!r}")
    return name, list(map(int, parts))
