"""A data set held as arrays whose first axis counts the examples."""

from collections.abc import Mapping

import numpy as np

from stageline.ir.errors import Error, listed
from stageline.ir.graph import Value
from stageline.ir.operators import agree


class Examples:
    """The arrays for these inputs of a model. One for an input with no axes is the same in every batch."""

    def __init__(self, arrays: Mapping[str, np.ndarray], inputs: Mapping[str, Value]) -> None:
        missing, spare = [x for x in inputs if x not in arrays], [x for x in arrays if x not in inputs]
        if len(missing) == len(spare) == len(inputs) == 1:  # there is nothing to confuse it with
            arrays, missing = {missing[0]: arrays[spare[0]]}, []
        if missing:
            wanted = ", ".join(repr(inputs[name]) for name in missing)
            raise Error(f"The data lacks {wanted}. It has {listed(arrays) or 'nothing'}. Name an array as NAME=FILE.")
        self.shared = {name: arrays[name] for name, x in inputs.items() if not x.shape and not arrays[name].ndim}
        self.arrays = {name: _fitted(arrays[name], x) for name, x in inputs.items() if name not in self.shared}
        counts = {name: len(array) for name, array in self.arrays.items()}
        if len(set(counts.values())) != 1 or 0 in counts.values():
            raise Error(f"The arrays need the same number of examples, and at least one, but have {counts}.")
        self.count = max(counts.values())
        firsts = [size for name in self.arrays for size in inputs[name].shape[:1]]
        self.fixed_batch: int | None = next((size for size in firsts if isinstance(size, int)), None)

    def take(self, rows: np.ndarray) -> dict[str, np.ndarray]:
        """Feeds for the examples in `rows`, which is shaped [micro-batches, examples in each]."""
        shared = {name: np.full(len(rows), array) for name, array in self.shared.items()}
        return shared | {name: array[rows] for name, array in self.arrays.items()}


def _fitted(array: np.ndarray, declared: Value) -> np.ndarray:
    if array.ndim == 1 and declared.shape[1:] == (1,):  # one number for each example
        return array[:, None]
    if not array.ndim or not (declared.opaque or agree(array.shape, (None, *declared.shape[1:]))):
        raise Error(f"The data for {declared} has shape {list(array.shape)}. Only its first axis may differ.")
    return array
