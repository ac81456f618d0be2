"""`stageline run`"""

import argparse
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path

import numpy as np

from stageline.cli import options
from stageline.cli.arguments import PUBLISHED, add_data, is_arrays, model_file, model_parser
from stageline.cli.destinations import reserved
from stageline.data.formats.arrays import plain_arrays, read_arrays, write_arrays
from stageline.ir.errors import Error
from stageline.ir.files import check_destination
from stageline.runtime.reports.text import one_line
from stageline.tasks.settings import TaskSettings
from stageline.train.display import say
from stageline.train.options.layout import LayoutSettings
from stageline.train.predicting import predict

_OF_TASKS = ("text_column", "tokenizer", "max_length", "preprocessor", "image_size")


def main(arguments: Sequence[str]) -> None:
    parser = model_parser("run", "Runs a tuned model on a table or on images, or any ONNX file on arrays.", PUBLISHED)
    add_data(parser)
    parser.add_argument(
        "-o", "--output", metavar="FILE", help="CSV, TSV, JSON Lines or Parquet, or for arrays .npz (default: print)"
    )
    parser.add_argument(
        "--fetch", action="append", default=[], metavar="TENSOR", help="any tensor (default: the model's outputs)"
    )
    parser.add_argument("--batch-size", type=int, metavar="N", help="examples at a time (default: 32, or all arrays)")
    options.add_options(parser, LayoutSettings, only=["devices", "target", "backend", "precision", "padding"])
    options.add_options(parser, TaskSettings, only=_OF_TASKS)
    given = options.parse(parser, arguments)
    if not all(map(is_arrays, given.data)):
        return _for_task(given)
    if given.output and given.output.endswith(".npy"):
        raise Error(f"The results have names, so they need an .npz file, not {given.output}.")
    given.model = model_file(given.model)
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
    return None


def _for_task(given: argparse.Namespace) -> None:
    from stageline.tasks.predicting import predict_rows  # running on arrays need not wait for the families
    from stageline.tasks.reading.published import Published
    from stageline.tasks.reading.table import Table
    from stageline.tasks.writing import tables

    if given.fetch:
        raise Error("--fetch is for arrays. A table or a folder of images gets the task's predictions.")
    values, table = TaskSettings.read(options.given(given, TaskSettings)), Table(given.data)
    if given.output is not None:
        check_destination(given.output, table.files)
        tables.check_ending(Path(given.output))
    columns = predict_rows(Published(given.model), table, values)
    if given.output is None:
        say(tables.separated(columns).replace("\r\n", "\n").removesuffix("\n"))
    else:
        tables.write_table(Path(given.output), columns)
        say(f"Wrote {len(table):,} rows to {given.output}.")
