"""The arguments that the commands for any ONNX file share."""

import argparse


def model_parser(command: str, about: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog=f"stageline {command}", description=about, allow_abbrev=False)
    parser.add_argument("model", metavar="MODEL", help="an .onnx file")
    return parser


def add_data(parser: argparse.ArgumentParser) -> None:
    about = "an .npz file whose arrays are named as the inputs, INPUT.npy, or INPUT=FILE.npy"
    parser.add_argument("data", nargs="+", metavar="DATA", help=about)


def add_shapes(parser: argparse.ArgumentParser) -> None:
    about = "a typical shape, such as ids=8,128 (default: 1 for a dynamic first axis, and 64 for any other)"
    parser.add_argument("--shape", type=_shape, action="append", default=[], metavar="INPUT=SIZES", help=about)


def _shape(text: str) -> tuple[str, list[int]]:
    name, _, sizes = text.rpartition("=")
    parts = sizes.split(",") if sizes else []
    if not name or not all(part.strip().isdecimal() for part in parts):
        raise argparse.ArgumentTypeError(f"expected an input and its sizes, such as ids=8,128, not {text!r}")
    return name, list(map(int, parts))
