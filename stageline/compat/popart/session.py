"""PopART's two sessions, over one of ours. The weights and the optimizer's state have a host copy, as they do there."""

import copy
import functools
import os
import time
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from stageline.compat.instances import check_place, from_root
from stageline.compat.popart.building import storage
from stageline.compat.popart.devices import DeviceInfo
from stageline.compat.popart.enums import PREFIXES, DeviceConnectionType, DeviceType, ReductionType, SyntheticDataMode
from stageline.compat.popart.errors import translating
from stageline.compat.popart.options import SessionOptions
from stageline.compat.popart.running import anchors
from stageline.compat.popart.running.dataflow import (
    Arrays,
    Counts,
    DataFlow,
    PyStepIO,
    PyStepIOCallback,
    PyWeightsIO,
    fill,
)
from stageline.compat.popart.running.losses import Loss
from stageline.compat.popart.running.preparing import STATE
from stageline.compat.popart.running.program import Program
from stageline.compat.popart.tensors import InputShapeInfo, TensorInfo
from stageline.compat.popart.training.optimizers import Optimizer
from stageline.frontend.dialects import popart_files
from stageline.ir import protos
from stageline.ir.errors import Error, whole_number
from stageline.ir.files import PathLike, as_path, atomic
from stageline.ir.graph import Value
from stageline.runtime.feeds import checked_array

_EXECUTABLE = b"Stageline's stand-in for a PopART executable, format 1. Compiled kernels are in its own cache.\n"
_CYCLES_A_SECOND = 1.33e9  # of a GC200


@translating
class Session:
    def __init__(
        self,
        model: Any,
        flow: DataFlow,
        device: DeviceInfo,
        shapes: InputShapeInfo | None,
        options: SessionOptions | None,
        loss: str | Sequence[Loss] | None,
        optimizer: Optimizer | None,
    ) -> None:
        if not isinstance(flow, DataFlow) or not isinstance(device, DeviceInfo):
            raise Error("A session needs a DataFlow as dataFlow, and a device from the DeviceManager as deviceInfo.")
        if not isinstance(options, SessionOptions | None) or not isinstance(shapes, InputShapeInfo | None):
            raise Error("userOptions must be a SessionOptions, and inputShapeInfo an InputShapeInfo.")
        self.dataFlow, self._device, self._optimizer = flow, device, copy.deepcopy(optimizer)
        self._options = options = copy.copy(options or SessionOptions())
        _check(options, training=optimizer is not None)
        self.accumulationFactor = whole_number("accumulationFactor", options.getAccumulationFactor())
        self.replicationFactor = whole_number("replicatedGraphCount", options.local_replicas())
        replicas = whole_number("globalReplicationFactor", options.getGlobalReplicationFactor())
        if options.enableDistributedReplicatedGraphs:
            check_place(options.globalReplicaOffset, self.replicationFactor, replicas)
        self._counts = Counts(flow.batchesPerStep(), self.accumulationFactor, self.replicationFactor)
        mean = options.accumulationAndReplicationReductionType is ReductionType.Mean
        self._share = 1 / (self.accumulationFactor * replicas) if mean else 1.0

        self._stored = storage.Stored(model)
        self._host = self._stored.arrays()
        self._places = {x.name: place for x in self._stored.model.graph.initializer if (place := storage.location(x))}
        self._beside = set(filter(self._stored.is_beside, set(self._places.values())))
        self._program = Program(self._stored.model, self._host, shapes or InputShapeInfo(), flow, loss, options)
        self._program.open(self._host, self._counts, device, self._equations(optimizer))
        self._adopt_state()
        self._prepared, self._loaded, self._seconds = False, optimizer is None, 0.0

    def _equations(self, optimizer: Optimizer | None) -> Any:
        return optimizer and optimizer.equations(self._program.trainable, self._share)

    def _adopt_state(self) -> None:
        """What the model brings is kept, and the rest starts anew."""
        equations = self._program.engine.optimizer
        self._state: dict[str, tuple[str, str]] = {}  # the weight and slot of each such tensor
        for weight in self._program.trained:
            assert self._optimizer
            array, shapes = self._host[weight], equations.slots(self._host[weight].shape)
            start = equations.start(equations.settings(0, [weight] * (weight in equations.groups)), array)
            for slot, dtype in self._optimizer.saved_slots(weight, array.dtype).items():
                name = PREFIXES[slot] + weight
                self._state[name] = weight, slot
                self._host[name] = np.broadcast_to(self._host.get(name, start.get(slot, 0)), shapes[slot]).astype(dtype)
        for name, anchor in self._program.anchors.items():
            if STATE.match(anchor.prefix) and anchor.prefix + anchor.tensor not in self._state:
                raise Error(f"Anchor tensor `{name}' not in Ir Tensors. The optimizer keeps no such state.")

    def _held(self) -> Arrays:
        """What the device holds."""
        engine = self._program.engine
        state = engine.state() if self._state else {}
        return engine.weights() | {name: state[weight][slot] for name, (weight, slot) in self._state.items()}

    def _need_device(self, action: str) -> None:
        if not self._prepared:
            raise Error(f"Must call prepareDevice before {action}.")
        if self._device.type is DeviceType.OfflineIpu or self._device.connectionType is DeviceConnectionType.Never:
            raise Error(f"Trying to {action} on an offline device, which can only compile.")
        self._device.attach()

    def prepareDevice(self, loadEngine: bool = True) -> None:
        self._prepared = True

    def loadEngineAndConnectStreams(self) -> None:
        self._need_device("load an engine")

    def weightsFromHost(self) -> None:
        self._need_device("weightsFromHost")
        self._program.load(self._host)
        state: dict[str, Arrays] = {}
        for name, (weight, slot) in self._state.items():
            state.setdefault(weight, {})[slot] = self._host[name]
        self._program.engine.set_state(state)
        self._loaded = True

    def weightsToHost(self) -> None:
        self._need_device("weightsToHost")
        if self._loaded:
            self._host |= {name: array.astype(self._host[name].dtype) for name, array in self._held().items()}

    def take_weights_of(self, rank: int) -> None:
        """For Horovod: the host's copy becomes that of another instance. Only that one may have read a checkpoint."""
        self._host = {name: from_root(self._host[name], rank) for name in sorted(self._host)}

    def _matched(self, io: PyWeightsIO) -> Arrays:
        found = {name: array for name, array in io.arrays.items() if name in self._host}
        for name, array in found.items():
            if array.size != self._host[name].size:
                raise Error(f"{name} has {self._host[name].size} elements, and its array in PyWeightsIO {array.size}.")
        if strangers := io.arrays.keys() - found.keys():
            warnings.warn(f"PyWeightsIO has {sorted(strangers)}, which are not weights.", stacklevel=4)
        return found

    def readWeights(self, weightsIo: PyWeightsIO) -> None:
        for name, array in self._matched(weightsIo).items():
            fill(name, array.reshape(-1), self._host[name].reshape(-1))

    def _write(self, arrays: Mapping[str, np.ndarray]) -> None:
        self._host |= {
            name: checked_array("weight", array, name, self._host[name].dtype).reshape(self._host[name].shape).copy()
            for name, array in arrays.items()
        }

    def _check_changeable(self, action: str) -> None:
        if self._options.constantWeights and not self._optimizer:
            raise Error(f"Cannot call {action} when constantWeights is set")

    def writeWeights(self, weightsIo: PyWeightsIO) -> None:
        self._check_changeable("writeWeights")
        self._write(self._matched(weightsIo))

    def resetHostWeights(
        self, modelProtoOrFilename: Any, ignoreWeightsInModelWithoutCorrespondingHostWeight: bool = False
    ) -> None:
        self._check_changeable("resetHostWeights")
        arrays = storage.Stored(modelProtoOrFilename).arrays()
        for name, array in arrays.items():
            if name not in self._host and not ignoreWeightsInModelWithoutCorrespondingHostWeight:
                raise Error(f"resetWeights, no tensor '{name}' in tensors")
            if name in self._host and array.shape != self._host[name].shape:
                raise Error(f"Trying to reset weights using tensor with non matching tensor info. Tensor ID: {name}")
        self._write({name: array for name, array in arrays.items() if name in self._host})

    def modelToHost(self, fn: PathLike) -> None:
        if self._prepared and self._device.type is not DeviceType.OfflineIpu:
            self.weightsToHost()
        model = protos.copied(self._stored.model)
        present = {tensor.name for tensor in model.graph.initializer}
        for name in (name for name in self._state if name not in present):
            model.graph.initializer.add(name=name)
            model.graph.input.append(
                protos.value_info(name, Value(name, self._host[name].dtype, self._host[name].shape))
            )
        places = {name: self._places[weight] for name, (weight, _) in self._state.items() if weight in self._places}
        places, data = places | self._places, Path(f"{as_path(fn)}.data")
        for place in set(places.values()) - self._beside:
            storage.store([x for x in model.graph.initializer if places.get(x.name) == place], self._host, place)
        if moved := [x for x in model.graph.initializer if places.get(x.name) in self._beside]:
            storage.store(moved, self._host, data.name, data.parent)
        for tensor in (x for x in model.graph.initializer if x.name not in places):
            tensor.CopyFrom(popart_files.stored(self._host[tensor.name], tensor.name))
        storage.save(model, fn)

    def updateExternallySavedTensorLocations(self, fromLocation: PathLike, toLocation: PathLike) -> None:
        old, new = os.fspath(fromLocation), os.fspath(toLocation)
        storage.check_new_file(new)
        if old not in self._places.values():
            raise Error(f"No ONNX model initializers have external location set to '{old}'")
        self._places = {name: new if place == old else place for name, place in self._places.items()}
        self._beside.discard(new)

    def getInfo(self, id: str) -> TensorInfo:
        if id in self._state:
            return TensorInfo(self._host[id])
        value = self._program.type_of(id)
        return TensorInfo(value.dtype, value.shape)

    def hasInfo(self, id: str) -> bool:
        return id in self._state or self._program.knows(id)

    def _anchor_shape(self, name: str) -> tuple[int, ...]:
        return *self._counts.leading(self.dataFlow.art(name)), *self.getInfo(name).shape()

    def initAnchorArrays(self) -> Arrays:
        return {name: np.zeros(self._anchor_shape(name), self.getInfo(name).dtype) for name in self.dataFlow.anchors()}

    def run(self, stepio: PyStepIO | PyStepIOCallback, debugName: str = "") -> None:
        self._need_device("run")
        if not self._loaded:
            raise Error("Must call weightsFromHost before run, in training.")
        if not isinstance(stepio, PyStepIO | PyStepIOCallback):
            raise Error(f"run takes a PyStepIO or a PyStepIOCallback, not {stepio!r}.")
        began, program, counts = time.perf_counter(), self._program, self._counts
        synthetic = self._options.syntheticDataMode is not SyntheticDataMode.Off
        for name in () if synthetic else self.dataFlow.anchors():
            stepio.check_output(name, self._anchor_shape(name))
        feeds, found = program.feeds(stepio, counts), dict[str, list[np.ndarray]]()
        scale, replays = (self._optimizer.getLossScalingVal(), counts.batches) if self._optimizer else (1, 1)
        leading = counts.batches * counts.accumulation // replays, counts.replicas
        for replay in range(replays):
            outputs = program.run(
                {name: x.reshape(replays, len(x) // replays, *x.shape[1:])[replay] for name, x in feeds.items()}
            )
            held = functools.cache(self._held)
            for name, anchor in program.anchors.items():
                found.setdefault(name, []).append(anchor.rows(outputs, held, scale, leading))
        for name, title in program.titles.items():
            anchors.show(title, np.concatenate(found[name]))
        for name in () if synthetic else self.dataFlow.anchors():
            stepio.write(name, counts.kept(self.dataFlow.art(name), np.concatenate(found[name])))
        self._seconds = time.perf_counter() - began

    def setRandomSeed(self, seedValue: int) -> None:
        """The same seed starts the same numbers again."""
        if not self._program.is_random:
            warnings.warn("Trying to set the random seed, but this session has no random behaviour.", stacklevel=3)
        elif not self._prepared:
            raise Error("Devicex::prepare() must be called before Devicex::setRandomSeedFromHost(uint64_t) is called.")
        self._program.seed, self._program.replays = whole_number("The seed", seedValue, least=0), 0

    def getRandomSeed(self) -> int:
        return self._program.seed

    def getSummaryReport(self, resetProfile: bool = True) -> str:
        report = self._program.engine.report()
        return f"{report}\n\nCompiles: {report.compiles}"

    def getCycleCount(self, id: str = "") -> int:
        """The last run's time on this machine, in cycles of an IPU's clock."""
        if not self._seconds:
            raise Error("Must call run before getCycleCount.")
        return round(self._seconds * _CYCLES_A_SECOND)

    def compileAndExport(self, filename: PathLike) -> None:
        with atomic(Path(filename, "executable.popef") if os.path.isdir(filename) else filename) as scratch:
            scratch.write_bytes(_EXECUTABLE)

    def loadExecutable(self, filename: PathLike) -> None:
        """The session has compiled its own model already."""
        if not os.path.exists(filename):
            raise Error(f"Could not open file {filename}")


def _check(options: SessionOptions, training: bool) -> None:
    refused = {
        "Gradient Accumulation only available when training.": options.enableGradientAccumulation and not training,
        "accumulationAndReplicationReductionType must be Sum or Mean.": options.accumulationAndReplicationReductionType
        not in (ReductionType.Sum, ReductionType.Mean),
    }
    for message in filter(refused.__getitem__, refused):
        raise Error(message)


class InferenceSession(Session):
    def __init__(
        self,
        fnModel: Any,
        dataFlow: Any = None,
        deviceInfo: Any = None,
        inputShapeInfo: InputShapeInfo | None = None,
        patterns: Any = None,
        userOptions: SessionOptions | None = None,
        name: str = "inference",
        *,
        dataFeed: Any = None,
        losses: Sequence[Loss] = (),
        passes: Any = None,
    ) -> None:
        super().__init__(fnModel, dataFlow or dataFeed, deviceInfo, inputShapeInfo, userOptions, losses or None, None)


@translating
class TrainingSession(Session):
    def __init__(
        self,
        fnModel: Any,
        dataFlow: Any = None,
        loss: Any = None,
        optimizer: Any = None,
        deviceInfo: Any = None,
        inputShapeInfo: InputShapeInfo | None = None,
        patterns: Any = None,
        userOptions: SessionOptions | None = None,
        name: str = "training",
        *,
        dataFeed: Any = None,
        losses: Sequence[Loss] = (),
        passes: Any = None,
    ) -> None:
        if not isinstance(optimizer, Optimizer) or not (loss or losses):
            raise Error("A TrainingSession needs a loss, and one of PopART's optimizers.")
        super().__init__(
            fnModel, dataFlow or dataFeed, deviceInfo, inputShapeInfo, userOptions, loss or losses, optimizer
        )

    def updateOptimizerFromHost(self, optimizer: Optimizer) -> None:
        assert self._optimizer
        self._optimizer.check_replacement(optimizer)
        self._program.engine.optimizer, self._optimizer = self._equations(optimizer), optimizer

    updateOptimizer = updateOptimizerFromHost  # as in 2019, when optimizerFromHost had to follow

    def optimizerFromHost(self) -> None:
        """The optimizer is in effect as soon as it is given."""
