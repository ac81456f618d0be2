"""Running an ONNX file over a whole data set."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from stageline.compiler.source import Source
from stageline.ir import protos
from stageline.ir.errors import Error, unknown, whole_number
from stageline.ir.files import PathLike
from stageline.runtime.session import Session
from stageline.tuning.examples import Examples


def predict(
    path: PathLike,
    arrays: Mapping[str, np.ndarray],
    outputs: Sequence[str] = (),
    batch_size: int | None = None,
    devices: int | None = None,
) -> dict[str, np.ndarray]:
    """The outputs for all the arrays at once, unless a batch size is given or the model's own is another."""
    source = Source(path)
    outputs = outputs or source.outputs
    for name in outputs:
        if name not in source.names:
            raise unknown("tensor", name, source.names)
    read = set(outputs).union(*(protos.names_read(node) for _, node in protos.nodes_needed(source.nodes, outputs)))
    inputs = {name: feed for name, feed in source.feeds.items() if name in read}
    del source  # the session reads its own copy of the weights
    if batch_size is None and all(name in arrays and _fits(arrays[name], x.shape) for name, x in inputs.items()):
        with Session(path, outputs=outputs, devices=devices) as session:
            return session.run({name: arrays[name] for name in inputs})

    examples = Examples(arrays, inputs)
    wish = examples.count if batch_size is None else whole_number("The batch size", batch_size)
    size = examples.fixed_batch or min(wish, examples.count)
    count = math.ceil(examples.count / size)
    with Session(path, outputs=outputs, devices=devices, batches_per_step=count) as session:
        results = session.run(examples.take(np.resize(np.arange(examples.count), (count, size))))
    if count == 1 and size == examples.count:
        return {name: array[0] for name, array in results.items()}
    for name, array in results.items():
        if array.shape[1:2] != (size,):
            raise Error(f"{name!r} has no row for each example, so its batches cannot be joined. Fetch other outputs.")
    return {name: np.concatenate(array)[: examples.count] for name, array in results.items()}


def _fits(array: np.ndarray, shape: Sequence[object]) -> bool:
    """Whether the first axis is one that the input takes."""
    return not shape or not isinstance(shape[0], int) or array.shape[:1] == (shape[0],)
