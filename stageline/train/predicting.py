"""Running an ONNX file over a whole data set."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from stageline.frontend.attaching.feeding import self_fed
from stageline.frontend.source import Source
from stageline.ir.files import PathLike
from stageline.ir.graph import Value
from stageline.train.session import Session


def predict(
    path: PathLike,
    arrays: Mapping[str, np.ndarray],
    outputs: Sequence[str] = (),
    batch_size: int | None = None,
    **options: Any,
) -> dict[str, Any]:
    """The outputs for all the arrays at once, unless a batch size is given or the model's own is another."""
    source = self_fed(Source(path), arrays)
    outputs = outputs or source.outputs
    inputs = source.feeds_for(outputs)
    arrays = paired(arrays, inputs)
    with Session(source, outputs=outputs, **options) as session:
        if batch_size is None and all(name in arrays and _fits(arrays[name], x.shape) for name, x in inputs.items()):
            return session.run({name: arrays[name] for name in inputs})
        return session.predict(arrays, batch_size=batch_size, outputs=outputs)


def paired(arrays: Mapping[str, np.ndarray], inputs: Mapping[str, Value]) -> Mapping[str, np.ndarray]:
    """A model's only input takes the only array that has no other use, whatever its name."""
    spare = [name for name in arrays if name not in inputs]
    alone = len(inputs) == len(spare) == 1 and arrays.keys().isdisjoint(inputs)
    return dict.fromkeys(inputs, arrays[spare[0]]) if alone else arrays


def _fits(array: np.ndarray, shape: Sequence[object]) -> bool:
    """Whether the first axis is one that the input takes."""
    return not shape or not isinstance(shape[0], int) or array.shape[:1] == (shape[0],)
