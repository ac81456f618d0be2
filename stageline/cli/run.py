"""`stageline run`"""

from collections.abc import Sequence

import numpy as np

from stageline.cli import options
from stageline.cli.arguments import add_data, add_devices, add_hardware, model_parser
from stageline.cli.display import say
from stageline.data.arrays import locate, read_arrays, write_arrays
from stageline.ir.files import check_destination
from stageline.tuning.predicting import predict


def main(arguments: Sequence[str]) -> None:
    parser = model_parser("run", "Runs an ONNX file on NumPy arrays.")
    add_data(parser)
    parser.add_argument("-o", "--output", metavar="FILE", help="an .npz file for the results (default: print them)")
    parser.add_argument(
        "--fetch", action="append", default=[], metavar="TENSOR", help="any tensor (default: the model's outputs)"
    )
    parser.add_argument("--batch-size", type=int, metavar="N", help="examples at a time (default: all)")
    add_devices(parser)
    add_hardware(parser)
    given = options.parse(parser, arguments)
    if given.output:
        check_destination(given.output, [given.model, *(locate(each)[1] for each in given.data)])
    how = {name: getattr(given, name) for name in ("devices", "target", "backend", "precision")}
    results = predict(given.model, read_arrays(given.data), given.fetch, given.batch_size, **how)
    if given.output:
        write_arrays(given.output, results)
    for name, array in results.items():
        say(f"{name}: {array.dtype} {list(array.shape)}")
        if not given.output:
            say(np.array2string(array, threshold=200, precision=5))
    if given.output:
        say(f"Wrote {given.output}.")
