"""`stageline export`"""

from collections.abc import Sequence

from stageline.cli import options
from stageline.cli.destinations import reserved
from stageline.cli.layout import layout_parser, subject
from stageline.compat.popart.exporting import OPSET, export
from stageline.train.display import say

_LAYOUT = ("devices", "memory", "target")


def main(arguments: Sequence[str]) -> None:
    about = f"Writes a model for PopART: opset {OPSET}, static shapes, and an IPU and a stage on every node."
    parser = layout_parser("export", about, only=_LAYOUT)
    parser.add_argument("--popart", action="store_true", required=True, help="the format to write")
    parser.add_argument("-o", "--output", required=True, metavar="FILE", help="the .onnx file to write")
    given = options.parse(parser, arguments)
    with reserved(given.output, given.model, [given.target or "cpu"]):
        chosen = subject(given, hollow=False)
        layout = {name: chosen.options[name] for name in ("loss", "outputs", *_LAYOUT)}
        ipus = export(chosen.source, given.output, shapes=chosen.shapes, **layout)
    say(f"Wrote {given.output}. The IPU of each stage: {', '.join(map(str, ipus))}.")
