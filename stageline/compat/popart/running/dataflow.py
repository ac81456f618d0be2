"""What flows in and out of a run: anchors, and the two kinds of step IO."""

import math
import time
import warnings
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from stageline.compat.popart.enums import AnchorReturnTypeId, ExchangeStrategy, TileSet
from stageline.compat.popart.errors import also_spelt, refusal, runtime_refusal, translating
from stageline.ir.dtypes import is_float
from stageline.ir.errors import Error, whole_number
from stageline.ir.graph import Shape

Arrays = dict[str, np.ndarray]
_INPUT, _OUTPUT = (f"PyStepIO is unable to use the numpy {side}" for side in ("input", "output"))
_WEIGHTS = "PyWeightsIO is unable to use the provided numpy output"
_WHY = " (a data conversion here could have a significant impact on performance and hence is not allowed)"
_PATIENCE = 60  # seconds for which an input callback may say that it has no data yet


@translating
class AnchorReturnType:
    @also_spelt(anchorReturnTypeString="artString")
    def __init__(
        self,
        artString: str = "All",
        returnPeriod: int | None = None,
        *hints: object,
        tileSet: Any = TileSet.Compute,
        exchangeStrategy: Any = ExchangeStrategy.JustInTime,
    ) -> None:
        self._hints = {type(hint): hint for hint in (tileSet, exchangeStrategy, returnPeriod, *hints)}
        kinds = {kind.name.lower(): kind for kind in AnchorReturnTypeId}
        if str(artString).lower() not in kinds:
            raise Error(f"Invalid anchor return type ID supplied: {artString}")
        self._kind = kinds[artString.lower()]
        period = returnPeriod if isinstance(returnPeriod, int | np.integer) else None
        if self._kind is AnchorReturnTypeId.EveryN and period is None:
            raise Error("Must specify return period with option 'EVERYN'")
        if self._kind is not AnchorReturnTypeId.EveryN and period is not None:
            raise Error("A return period should not be supplied for this anchor return type")
        if period is not None and period <= 0:
            raise Error("Anchor return period must be greater than zero")
        self._period = int(period or 1)

    def id(self) -> object:
        return self._kind

    def tileSet(self) -> object:
        return self._hints[TileSet]

    def exchangeStrategy(self) -> object:
        return self._hints[ExchangeStrategy]

    def rp(self) -> int:
        if self._kind is not AnchorReturnTypeId.EveryN:
            raise Error("A return period should not be supplied for this anchor return type")
        return self._period


@translating
class DataFlow:
    def __init__(
        self,
        batchesPerStep: int = 1,
        anchorTensors: Mapping[str, AnchorReturnType] | Iterable[str] = (),
        anchorReturnType: AnchorReturnType | None = None,
        *,
        anchorIds: Iterable[str] = (),
    ) -> None:
        if isinstance(batchesPerStep, int) and batchesPerStep <= 0:
            raise Error("'Batches per step' must be greater than zero")
        self._count, usual = whole_number("batchesPerStep", batchesPerStep), anchorReturnType or AnchorReturnType()
        given = anchorTensors or anchorIds
        self._anchors = dict(given) if isinstance(given, Mapping) else dict.fromkeys(given, usual)
        if isinstance(given, str) or not all(isinstance(x, AnchorReturnType) for x in self._anchors.values()):
            raise Error("Anchors come as a list of ids, or a dict of id to AnchorReturnType.")
        for kind in self._anchors.values():
            if kind._period > self._count:
                raise Error("Return period must be <= to the number of batches per step")
            if self._count % kind._period:
                raise Error("Return period must be a factor of the number of batches per step")

    def batchesPerStep(self) -> int:
        return self._count

    def setBatchesPerStep(self, batchesPerStep: int) -> None:
        self._count = DataFlow(batchesPerStep, self._anchors)._count

    def anchors(self) -> list[str]:
        return list(self._anchors)

    def nAnchors(self) -> int:
        return len(self._anchors)

    def isAnchored(self, id: str) -> bool:
        return id in self._anchors

    def art(self, id: str) -> AnchorReturnType:
        if id not in self._anchors:
            raise Error(f"Tensor {id} is not an anchor")
        return self._anchors[id]


@dataclass(frozen=True)
class Counts:
    """Of a run."""

    batches: int
    accumulation: int
    replicas: int

    def leading(self, kind: AnchorReturnType) -> Shape:
        """The axes of an anchor's array before those of the tensor."""
        whole = kind.id() in (AnchorReturnTypeId.Final, AnchorReturnTypeId.Sum)
        sizes = [self.replicas] if whole else [self.batches // kind._period, self.accumulation, self.replicas]
        return tuple(size for size in sizes if size != 1)

    def kept(self, kind: AnchorReturnType, rows: np.ndarray) -> np.ndarray:
        """What an anchor returns of [batches * accumulation, replicas, ...], as a row for each micro-batch."""
        if kind.id() is AnchorReturnTypeId.Sum:
            return rows.sum(0)
        period = len(rows) if kind.id() is AnchorReturnTypeId.Final else kind._period
        chosen = rows[period - 1 :: period]
        return chosen.reshape(math.prod(chosen.shape[:2]), *rows.shape[2:])


def _checked(arrays: Mapping[str, np.ndarray], subject: str) -> Arrays:
    for name, array in arrays.items():
        if isinstance(array, np.ndarray) and not array.flags.c_contiguous:
            raise refusal(
                f"{subject} array for tensor '{name}' as it is not c-contiguous{_WHY * (subject != _WEIGHTS)}",
                "Use numpy.ascontiguousarray.",
            )
    return {name: np.asarray(array) for name, array in arrays.items()}


def fill(name: str, buffer: np.ndarray, content: np.ndarray, places: Any = ...) -> None:
    """NumPy would cut floats down to integers without a word."""
    if is_float(content.dtype) and not is_float(buffer.dtype):
        raise Error(f"The buffer for {name} is of {buffer.dtype}, which cannot hold its floats.")
    buffer[places] = content


class IStepIO:
    """What a run takes."""


class IWeightsIO:
    """What weights are read into and written from."""


@translating
class PyStepIO(IStepIO):
    def __init__(self, inputs: Mapping[str, np.ndarray], outputs: Mapping[str, np.ndarray]) -> None:
        self._inputs, self._outputs, self._strict = _checked(inputs, _INPUT), _checked(outputs, _OUTPUT), True
        self._reached: dict[tuple[str, str], int] = {}  # in each array of each side, without the checks

    def enableRuntimeAsserts(self, enable: bool) -> None:
        self._strict = enable

    def read(self, name: str, count: int, shape: Shape) -> np.ndarray:
        """So many micro-batches."""
        array, size = self._array(name, "input", self._inputs, count, shape), count * math.prod(shape)
        chosen = array if array.size == size else array.reshape(-1)[self._places(name, "input", array, size)]
        return chosen.reshape(count, *shape)

    def check_output(self, name: str, shape: Shape) -> None:
        if not self._array(name, "output", self._outputs, 1, shape).flags.writeable:
            raise Error(f"No writable buffer is provided for the anchor {name}. Use session.initAnchorArrays().")

    def _array(self, name: str, side: str, arrays: Arrays, count: int, shape: Shape) -> np.ndarray:
        if name not in arrays:
            raise runtime_refusal(f"No tensor {name} provided in PyStepIO's {side}s", "No buffer has that name.")
        array, size = arrays[name], count * math.prod(shape)
        if array.size != size and (self._strict or not array.size):
            raise runtime_refusal(
                f"Unexpected number of {side} elements for Tensor {name}. Expected {size}, but received {array.size}.",
                "A run takes batchesPerStep x accumulationFactor x replicatedGraphCount micro-batches.",
            )
        return array

    def _places(self, name: str, side: str, array: np.ndarray, count: int) -> np.ndarray:
        """Without the checks a run goes on where the last one ended, and starts again at the array's end."""
        start = self._reached.get((side, name), 0)
        self._reached[side, name] = (start + count) % array.size
        return np.arange(start, start + count) % array.size

    def write(self, name: str, rows: np.ndarray) -> None:
        flat = self._outputs[name].reshape(-1)
        places = slice(None) if flat.size == rows.size else self._places(name, "output", flat, rows.size)
        fill(name, flat, rows.reshape(-1), places)


@translating
class PyStepIOCallback(IStepIO):
    def __init__(
        self,
        input_callback: Callable[[str, bool], np.ndarray],
        input_complete_callback: Callable[[str], None],
        output_callback: Callable[[str], np.ndarray],
        output_complete_callback: Callable[[str], None],
    ) -> None:
        self._give, self._given = input_callback, input_complete_callback
        self._take, self._taken = output_callback, output_complete_callback
        self._warned = False

    def enableRuntimeAsserts(self, enable: bool) -> None:
        """Each buffer is checked as it comes."""

    def read(self, name: str, count: int, shape: Shape) -> np.ndarray:
        return np.stack([self._next(name, shape) for _ in range(count)])

    def _next(self, name: str, shape: Shape) -> np.ndarray:
        deadline = time.monotonic() + _PATIENCE
        while (reply := self._give(name, False)) is None or (shape and not np.ndim(reply)):
            if time.monotonic() > deadline:
                raise runtime_refusal(
                    f"[StepIOSplitter] IStepIO unexpectedly did not provide input data for tensor {name}",
                    f"The input callback has had none for {_PATIENCE} seconds.",
                )
            time.sleep(1e-3)
        array = _fitted(name, np.array(_checked({name: reply}, _INPUT)[name]), shape)
        self._given(name)
        return array

    def check_output(self, name: str, shape: Shape) -> None:
        """The buffers come one at a time."""

    def write(self, name: str, rows: np.ndarray) -> None:
        for row in rows:
            buffer = self._take(name)
            if not isinstance(buffer, np.ndarray):
                raise Error(f"The output callback must return an array for {name}, not {buffer!r}.")
            buffer = _checked({name: buffer}, _OUTPUT)[name]
            fill(name, _fitted(name, self._from_its_start(name, buffer, row.size), row.shape), row)
            self._taken(name)

    def _from_its_start(self, name: str, buffer: np.ndarray, size: int) -> np.ndarray:
        """PopART writes a whole micro-batch at the buffer's address. That is safe if its base array goes on."""
        whole = buffer.base
        if buffer.size >= size or not isinstance(whole, np.ndarray):
            return buffer
        if whole.dtype != buffer.dtype or not whole.flags.c_contiguous:
            return buffer
        rest = whole.reshape(-1)[(buffer.ctypes.data - whole.ctypes.data) // whole.itemsize :]
        if rest.size < size:
            return buffer
        if not self._warned:
            self._warned = True
            warnings.warn(
                f"The callback gave a view of {buffer.size} elements for {name}, and a micro-batch has {size}. "
                "As in PopART, they are written from the view's start on, in the array that it views.",
                stacklevel=6,
            )
        return rest


def _fitted(name: str, array: np.ndarray, shape: Shape) -> np.ndarray:
    if array.size < math.prod(shape):
        raise Error(f"The callback gave {array.size} elements for {name}, and a micro-batch has {math.prod(shape)}.")
    return array.reshape(-1)[: math.prod(shape)].reshape(shape)


@translating
class PyWeightsIO(IWeightsIO):
    def __init__(self, weights: Mapping[str, np.ndarray]) -> None:
        self.arrays = _checked(weights, _WEIGHTS)
