"""`stageline verify`"""

from collections.abc import Sequence

from stageline.checks.layouts import usual_tolerance, verify
from stageline.cli import options
from stageline.cli.layout import layout_parser, subject
from stageline.data.formats.arrays import read_arrays
from stageline.ir.errors import Error
from stageline.train.display import say


def main(arguments: Sequence[str]) -> None:
    about = "Runs a few steps on a layout and on one device with ONNX Runtime, and names the first tensor that differs."
    parser = layout_parser("verify", about)
    parser.add_argument("data", nargs="*", metavar="DATA", help="arrays, as for `stageline train` (default: made up)")
    parser.add_argument("--steps", type=int, default=3, metavar="N", help="default: 3")
    parser.add_argument("--tolerance", type=float, metavar="X", help="of a tensor's size (default: 1e-3 in float32)")
    given = options.parse(parser, arguments)
    chosen = subject(given, hollow=False)
    given.tolerance = usual_tolerance(chosen.options["precision"]) if given.tolerance is None else given.tolerance
    limits = {"steps": given.steps, "tolerance": given.tolerance}
    if difference := verify(chosen.source, read_arrays(given.data), shapes=chosen.shapes, **limits, **chosen.options):
        raise Error(str(difference))
    compared = "Every output and every weight's update" if chosen.options["loss"] else "Every output"
    steps = f"{given.steps} step{'s' * (given.steps > 1)}"
    say(f"{compared} agrees with one device on ONNX Runtime, in {steps}, to {given.tolerance:g}.")
