"""`stageline run`"""

from collections.abc import Sequence
from contextlib import nullcontext

import numpy as np

from stageline.cli import options
from stageline.cli.arguments import add_data, model_parser
from stageline.cli.destinations import reserved
from stageline.data.formats.arrays import plain_arrays, read_arrays, write_arrays
from stageline.ir.errors import Error
from stageline.runtime.reports.text import one_line
from stageline.train.display import say
from stageline.train.options.layout import LayoutSettings
from stageline.train.predicting import predict


def main(arguments: Sequence[str]) -> None:
    parser = model_parser("run", "Runs an ONNX file on NumPy arrays.")
    add_data(parser)
    parser.add_argument("-o", "--output", metavar="FILE", help="an .npz file for the results (default: print them)")
    parser.add_argument(
        "--fetch", action="append", default=[], metavar="TENSOR", help="any tensor (default: the model's outputs)"
    )
    parser.add_argument("--batch-size", type=int, metavar="N", help="examples at a time (default: all)")
    options.add_options(parser, LayoutSettings, only=["devices", "target", "backend", "precision", "padding"])
    given = options.parse(parser, arguments)
    if given.output and given.output.endswith(".npy"):
        raise Error(f"The results have names, so they need an .npz file, not {given.output}.")
    how = LayoutSettings.read(options.given(given, LayoutSettings))
    with nullcontext() if given.output is None else reserved(given.output, given.model, given.data):
        results = plain_arrays(predict(given.model, read_arrays(given.data), given.fetch, given.batch_size, **how))
        if given.output:
            write_arrays(given.output, results)
    for name, array in results.items():
        say(f"{one_line(name)}: {array.dtype} {list(array.shape)}")
        if not given.output:
            say(np.array2string(array, threshold=200, precision=5))
    if given.output:
        say(f"Wrote {given.output}.")
