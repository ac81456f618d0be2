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
from stageline.compat.popart.errors import refusal, runtime_refusal, translating
from stageline.compat.popart.options import SessionOptions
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
from stageline.compat.popart.running.saving import SavedModel
from stageline.compat.popart.tensors import InputShapeInfo, TensorInfo
from stageline.compat.popart.training import scaling
from stageline.compat.popart.training.optimizers import Optimizer
from stageline.compat.popart.training.scalars import Scalar, Update, scalar_named
from stageline.compiler.plan import GRADIENT
from stageline.ir.errors import Error, whole_number
from stageline.ir.files import PathLike, as_path, atomic
from stageline.runtime.feeds import checked_array

_EXECUTABLE = b"Stageline's stand-in for a PopART executable, format 1. Compiled kernels are in its own cache.\n"
_FORWARD_ONLY = "implicitPipeliningFwdOnly"
_TO_WRITE = (
    ". Set `constantWeights` to False in the `SessionOption`s when initialising the session to enable this behaviour."
)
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
        if not isinstance(device, DeviceInfo):
            kind = "TrainingSession" if optimizer else "InferenceSession"
            raise refusal(
                f"Must pass a valid deviceInfo to {kind}::createFromOnnxModel", "Ask a DeviceManager for one."
            )
        if not isinstance(flow, DataFlow):
            raise Error("A session needs a DataFlow as dataFlow.")
        if not isinstance(options, SessionOptions | None) or not isinstance(shapes, InputShapeInfo | None):
            raise Error("userOptions must be a SessionOptions, and inputShapeInfo an InputShapeInfo.")
        flow = copy.copy(flow)
        self.dataFlow, self._device, self._optimizer = flow, device, copy.deepcopy(optimizer)
        self._options = options = copy.copy(options or SessionOptions())
        options.automaticLossScalingSettings = copy.deepcopy(options.automaticLossScalingSettings)
        _check(options, training=optimizer is not None)
        if options.automaticLossScalingSettings.enabled:
            scaling.check_scaling(options, optimizer)
        self.accumulationFactor = whole_number("accumulationFactor", options.getAccumulationFactor())
        self.replicationFactor = whole_number("replicatedGraphCount", options.local_replicas())
        replicas = whole_number("globalReplicationFactor", options.getGlobalReplicationFactor())
        if options.enableDistributedReplicatedGraphs:
            check_place(options.globalReplicaOffset, self.replicationFactor, replicas)
        self._counts = Counts(flow.batchesPerStep(), self.accumulationFactor, self.replicationFactor)
        mean = options.accumulationAndReplicationReductionType is ReductionType.Mean
        self._share = 1 / (self.accumulationFactor * replicas) if mean else 1.0

        self._saved = SavedModel(model)
        self._host = self._saved.stored.arrays()
        self._program = Program(self._saved.stored.model, self._host, shapes or InputShapeInfo(), flow, loss, options)
        equations = self._equations(optimizer)
        self._plan_scalars()
        self._program.open(self._host, self._counts, device, equations)
        self._adopt_state()
        self._prepared, self._loaded, self._seconds = False, optimizer is None, 0.0

    def _plan_scalars(self) -> None:
        """The program fetches what the host needs for them. The loss scale is followed only if an anchor shows it."""
        program, options, optimizer = self._program, self._options, self._optimizer
        automatic, names = options.automaticLossScalingSettings.enabled, self.dataFlow.anchors()
        self._scalars: dict[str, Scalar] = {}
        for name in names:
            if optimizer and name not in program.names:
                scalar = scalar_named(name, optimizer, program.trainable, automatic)
                self._scalars |= {name: scalar} if scalar else {}
        tracked = []
        if automatic and program.loss in program.names:
            tracked = scaling.tracked_tensors(
                options, program.model.graph, program.types, program.loss, program.trainable
            )
        shown = any(x.shows_scale for x in self._scalars.values())
        shown |= any(name.startswith((GRADIENT, PREFIXES["Accum"])) for name in names)
        self._scaler = scaling.Scaler(options, [GRADIENT + name for name in tracked if shown])
        program.on_host = self._scalars
        program.also = [*self._scaler.gradients, *(name for x in self._scalars.values() for name in x.gradients)]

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
                self._saved.add_state(name, weight)
                self._host[name] = np.broadcast_to(self._host.get(name, start.get(slot, 0)), shapes[slot]).astype(dtype)
        for name, anchor in self._program.anchors.items():
            if STATE.match(anchor.prefix) and anchor.prefix + anchor.tensor not in self._state:
                raise Error(f"Anchor tensor `{name}' not in Ir Tensors. The optimizer keeps no such state.")

    def _held(self) -> Arrays:
        """What the device holds."""
        engine = self._program.engine
        state = engine.state() if self._state else {}
        return engine.weights() | {name: state[weight][slot] for name, (weight, slot) in self._state.items()}

    def _need_device(self, call: str) -> None:
        if self._is_offline:
            message = "Offline IPU device is not configured for execution"
            message = message if call.startswith("run") else "Trying to load an engine on an offline device"
            raise runtime_refusal(message, "An offline device can only compile.")
        if not self._prepared:
            raise _unprepared(call)
        self._device.attach()

    @property
    def _is_offline(self) -> bool:
        return self._device.type is DeviceType.OfflineIpu or self._device.connectionType is DeviceConnectionType.Never

    def prepareDevice(self, loadEngine: bool = True) -> None:
        if self._program.misplaced:
            raise Error(self._program.misplaced)
        scaling.check_threshold(self._options)
        if loadEngine and self._loaded and not self._prepared and not self._is_offline:
            self._program.engine.warm_up()
        self._prepared = True

    def loadEngineAndConnectStreams(self) -> None:
        self._need_device("loadEngineAndConnectStreams()")

    def weightsFromHost(self) -> None:
        self._need_device("weightsFromHost()")
        first = not self._loaded
        self._program.load(self._host)
        state: dict[str, Arrays] = {}
        for name, (weight, slot) in self._state.items():
            state.setdefault(weight, {})[slot] = self._host[name]
        self._program.engine.set_state(state)
        self._loaded = True
        if first:
            self._program.engine.warm_up()

    def weightsToHost(self) -> None:
        self._need_device("weightsToHost(const std::map<TensorId, MutableVoidData> &)")
        if self._loaded:
            self._host |= {name: array.astype(self._host[name].dtype) for name, array in self._held().items()}

    def broadcastWeights(self, rootRank: int = 0) -> None:
        self.take_weights_of(rootRank)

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

    def _check_changeable(self, action: str, advice: str = "") -> None:
        if self._options.constantWeights and not self._optimizer:
            raise runtime_refusal(f"Cannot call {action} when constantWeights is set{advice}")

    def writeWeights(self, weightsIo: PyWeightsIO) -> None:
        self._check_changeable("writeWeights", _TO_WRITE)
        self._write(self._matched(weightsIo))

    def resetHostWeights(
        self, modelProtoOrFilename: Any, ignoreWeightsInModelWithoutCorrespondingHostWeight: bool = False
    ) -> None:
        self._check_changeable("resetHostWeights")
        arrays = storage.Stored(modelProtoOrFilename).arrays()
        for name, array in arrays.items():
            if name not in self._host and not ignoreWeightsInModelWithoutCorrespondingHostWeight:
                raise runtime_refusal(f"resetWeights, no tensor '{name}' in tensors")
            if name in self._host and array.shape != self._host[name].shape:
                raise runtime_refusal(
                    f"Trying to reset weights using tensor with non matching tensor info. Tensor ID: {name}"
                )
        self._write({name: array for name, array in arrays.items() if name in self._host})

    def modelToHost(self, fn: PathLike) -> None:
        if self._prepared and not self._is_offline:
            self.weightsToHost()
        self._saved.save(fn, self._host)

    def updateExternallySavedTensorLocations(self, fromLocation: PathLike, toLocation: PathLike) -> None:
        self._saved.move(os.fspath(fromLocation), os.fspath(toLocation), self._host)

    def getInfo(self, id: str) -> TensorInfo:
        if id in self._state:
            return TensorInfo(self._host[id])
        if id in self._scalars:
            return TensorInfo(self._scalars[id].dtype, [])
        value = self._program.type_of(id)
        return TensorInfo(value.dtype, value.shape)

    def hasInfo(self, id: str) -> bool:
        return id in self._state or id in self._scalars or self._program.knows(id)

    def getAllTensorIds(self) -> set[str]:
        gradients = (GRADIENT + name for name in self._program.trained)
        return {*self._program.names, *self._state, *gradients, *self.dataFlow.anchors()} - {""}

    getTensorIds = getAllTensorIds

    def _anchor_shape(self, name: str) -> tuple[int, ...]:
        return *self._counts.leading(self.dataFlow.art(name)), *self.getInfo(name).shape()

    def initAnchorArrays(self) -> Arrays:
        return {name: np.zeros(self._anchor_shape(name), self.getInfo(name).dtype) for name in self.dataFlow.anchors()}

    def run(self, stepio: Any, debugName: Any = "", *more: str, programHandle: str | None = None) -> None:
        """Or `run(programHandle, stepio, debugName)`."""
        if isinstance(stepio, str):
            programHandle, stepio = stepio, debugName
        self._check_run(stepio, programHandle)
        began, program, counts = time.perf_counter(), self._program, self._counts
        synthetic = self._options.syntheticDataMode is not SyntheticDataMode.Off
        names = [] if synthetic else self.dataFlow.anchors()
        if programHandle:
            names = [name for name in names if name in program.names]
        feeds = program.feeds(stepio, counts)
        for name in names:
            stepio.check_output(name, self._anchor_shape(name))
        replays, found = counts.batches // program.batches_at_once, []
        for replay in range(replays):
            part = {name: x.reshape(replays, len(x) // replays, *x.shape[1:])[replay] for name, x in feeds.items()}
            found.append(self._replay(part, [*names, *program.printers], learning=not programHandle))
        for name, printer in program.printers.items():
            printer.show(np.concatenate([each[name] for each in found]))
        for name in names:
            stepio.write(name, counts.kept(self.dataFlow.art(name), np.concatenate([each[name] for each in found])))
        self._seconds = time.perf_counter() - began

    def _check_run(self, stepio: object, handle: str | None) -> None:
        self._need_device("run(const IStepIO &)")
        if not self._loaded and self._host:
            raise runtime_refusal(
                "Must call weightsFromHost before run as the model has initializers and the session has been created "
                "in training mode"
            )
        if not isinstance(stepio, PyStepIO | PyStepIOCallback):
            raise Error(f"run takes a PyStepIO or a PyStepIOCallback, not {stepio!r}.")
        if handle is not None and not (
            handle == _FORWARD_ONLY and self._options.createImplicitPipeliningFwdOnlyProgram
        ):
            raise Error(f"[Devicex::run] Program {handle} not found.")

    def _replay(self, feeds: Arrays, names: Sequence[str], learning: bool) -> Arrays:
        """These anchors, each shaped [micro-batches, replicas, ...]. Without `learning`, the update is undone."""
        program, optimizer, engine = self._program, self._optimizer, self._program.engine
        looks_back = optimizer and (not learning or any(x.gradients for x in self._scalars.values()))
        weights, state = (engine.weights(), engine.state()) if looks_back else ({}, {})
        outputs, factor = program.run(feeds), self._scaler.factor
        scale = optimizer.getLossScalingVal() * factor if optimizer else 1
        if learning:
            self._scaler.observe(outputs, scale)
        elif optimizer:
            engine.set_weights(weights)
            engine.set_state(state)
        leading = program.batches_at_once * self._counts.accumulation, self._counts.replicas
        held = functools.cache(self._held)
        rows = {x: program.anchors[x].rows(outputs, held, scale, leading) for x in names if x not in self._scalars}
        for name, scalar in self._scalars.items():
            assert optimizer
            update = Update(optimizer, engine.optimizer, self._share, factor, outputs, weights, state)
            rows[name] = np.full(leading, scalar.value(update))
        return rows

    def setRandomSeed(self, seedValue: int) -> None:
        """The same seed starts the same numbers again."""
        if not self._program.is_random:
            warnings.warn("Trying to set the random seed, but this session has no random behaviour.", stacklevel=3)
        elif not self._prepared:
            raise _unprepared("setRandomSeedFromHost(uint64_t)")
        self._program.seed, self._program.replays = whole_number("The seed", seedValue, least=0), 0

    def getRandomSeed(self) -> int:
        return self._program.seed

    def getRNGState(self) -> list[int]:
        """Four words, which only `setRNGState` of this adapter can read."""
        self._need_rng_state("get", "getRngStateToHost")
        return np.array([self._program.seed, self._program.replays], np.uint64).view(np.uint32).tolist()

    def setRNGState(self, rngValue: Sequence[int]) -> None:
        self._need_rng_state("set", "setRngStateFromHost")
        if len(rngValue) != 4:
            raise runtime_refusal(
                f"Devicex::setRngStateValue received rngState of size {len(rngValue)}; was expecting size 4"
            )
        words = [whole_number("Each word of the state", word, 0, 2**32 - 1) for word in rngValue]
        self._program.seed, self._program.replays = np.array(words, np.uint32).view(np.uint64).tolist()

    def _need_rng_state(self, verb: str, call: str) -> None:
        if not self._options.enableLoadAndOffloadRNGState:
            raise runtime_refusal(
                f"Trying to {verb} the RNG state, but the session option enableLoadAndOffloadRNGState "
                "must be set to True."
            )
        if not self._prepared:
            raise _unprepared(call)

    def getSummaryReport(self, resetProfile: bool = True) -> str:
        report = self._program.engine.report()
        return f"{report}\n\nCompiles: {report.compiles}"

    def getCycleCount(self, id: str = "") -> int:
        """The last run's time on this machine, in cycles of an IPU's clock."""
        if not self._seconds:
            raise runtime_refusal("Must call run before getCycleCount.")
        return round(self._seconds * _CYCLES_A_SECOND)

    def compileAndExport(self, filename: PathLike) -> None:
        self.prepareDevice(loadEngine=False)
        self.saveExecutable(os.path.expanduser(filename))

    def saveExecutable(self, path: PathLike, savePopartMetadata: bool = True, saveVariables: bool = True) -> None:
        file = Path(path, "executable.popef") if os.path.isdir(path) else as_path(path)
        try:
            file.parent.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise refusal(f"Unable to open file '{file}'", error) from None
        with atomic(file) as scratch:
            scratch.write_bytes(_EXECUTABLE)

    def loadExecutable(self, filename: PathLike) -> None:
        """The session has compiled its own model already."""
        if not os.path.exists(filename):
            raise Error(f"Could not open file {filename}")


def _unprepared(call: str) -> Exception:
    return runtime_refusal(
        f"Devicex::prepare() must be called before Devicex::{call} is called.", "Must call prepareDevice first."
    )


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
