"""`stageline split`"""

from collections.abc import Sequence

from stageline.cli import options
from stageline.cli.arguments import add_shapes, model_parser
from stageline.ir.errors import listed
from stageline.runtime.splitting import MANIFEST, split
from stageline.train.display import say
from stageline.train.options.layout import LayoutSettings


def main(arguments: Sequence[str]) -> None:
    parser = model_parser("split", "Cuts an ONNX file into stages of about equal work, which any runtime can chain.")
    parser.add_argument("-o", "--output", required=True, metavar="FOLDER", help="a new folder for the stages")
    options.add_options(parser, LayoutSettings, only=["devices"])
    add_shapes(parser)
    given = options.parse(parser, arguments)
    devices = LayoutSettings.read(options.given(given, LayoutSettings))
    manifest = split(given.model, given.output, **devices, shapes=dict(given.shape))
    for stage in manifest["stages"]:
        say(f"{stage['file']}, device {stage['device']}: {listed(stage['inputs'])} -> {listed(stage['outputs'])}")
    say(f"Wrote the stages and {MANIFEST} to {given.output}.")
