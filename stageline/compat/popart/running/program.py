"""A PopART model as it runs: a session of ours, and the types that a program expects of its tensors."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

import numpy as np
import onnx

from stageline.backends import find_backend
from stageline.compat.instances import InstanceSession
from stageline.compat.popart.builder import BROADCAST_INPUT
from stageline.compat.popart.building.annotating import RECOMPUTE
from stageline.compat.popart.building.inference import standard_opset, types_of
from stageline.compat.popart.devices import DeviceInfo
from stageline.compat.popart.enums import (
    DeviceType,
    RecomputationType,
    RecomputeType,
    SyntheticDataMode,
    VirtualGraphMode,
)
from stageline.compat.popart.errors import refusal, runtime_refusal
from stageline.compat.popart.options import SessionOptions
from stageline.compat.popart.running import placement, preparing
from stageline.compat.popart.running.anchors import Anchor
from stageline.compat.popart.running.dataflow import Arrays, Counts, DataFlow
from stageline.compat.popart.running.diagnosis import FAILING_LATE, diagnosis, operators
from stageline.compat.popart.running.effects import Effects
from stageline.compat.popart.running.labels import StrayLabels
from stageline.compat.popart.running.losses import Loss, with_losses
from stageline.compat.popart.running.printing import printers
from stageline.compat.popart.tensors import InputShapeInfo, type_name
from stageline.compiler.passes import read
from stageline.compiler.plan import GRADIENT
from stageline.frontend.dialects import popart_files
from stageline.frontend.source import Source
from stageline.ir import protos
from stageline.ir.dtypes import HALF_FLOATS, is_float
from stageline.ir.errors import Error
from stageline.ir.graph import Value
from stageline.ir.operators import RANDOM
from stageline.runtime.feeds import checked_array
from stageline.runtime.options import purpose
from stageline.train.session import Session

_NARROWED = {np.dtype(np.int64): np.dtype(np.int32), np.dtype(np.uint64): np.dtype(np.uint32)}
_APART = 0x9E3779B97F4A7C15  # 2**64 over the golden ratio, so that no seed goes on where a near one starts


class Program:
    def __init__(
        self,
        stored: onnx.ModelProto,
        arrays: Arrays,
        shapes: InputShapeInfo,
        flow: DataFlow,
        loss: str | Sequence[Loss] | None,
        options: SessionOptions,
    ) -> None:
        graph = onnx.GraphProto(node=stored.graph.node, input=stored.graph.input)
        model = onnx.ModelProto(
            ir_version=stored.ir_version, opset_import=stored.opset_import, graph=graph, functions=stored.functions
        )
        preparing.fix_shapes(model.graph, shapes, arrays)
        preparing.check_names(model, arrays)
        popart_files.inline_calls(model.graph)
        own = protos.names_bound(model.graph)
        if loss and not isinstance(loss, str):
            model, loss = with_losses(model, loss, arrays)
        self.model, self.loss, self.options, self.flow = model, str(loss or ""), options, flow
        self.names = protos.names_bound(model.graph) | set(arrays)
        self.added, self.types = self.names - own - set(arrays), types_of(model, arrays)
        self.trainable = [name for name, x in arrays.items() if is_float(x.dtype) and not preparing.STATE.match(name)]
        ops = {node.op_type for node in protos.all_nodes(model.graph.node)}
        self.is_random = options.enableStochasticRounding or not ops.isdisjoint({*RANDOM, "Dropout", "ShapedDropout"})
        self.seed, self.replays = 0, 0
        self.on_host: Collection[str] = ()  # anchors that it need not provide
        self.also: Sequence[str] = ()  # and outputs that it must, though they are no anchors

    def knows(self, name: str) -> bool:
        return name.removeprefix(GRADIENT) in self.names

    def open(self, arrays: Arrays, counts: Counts, device: DeviceInfo, equations: Any) -> None:
        options, training = self.options, equations is not None
        if training and self.loss not in self.names:
            raise Error(f"Could not find loss tensor '{self.loss}' in main graph tensors")
        if not training and not self.flow.anchors():
            raise refusal("User must specify an anchor tensor when doing inference.", "Give at least one anchor.")
        self.printers = printers(self.model, training)
        self.effects = Effects(self.model.graph, self.trainable, counts)
        own = (name for name in self.flow.anchors() if name not in self.on_host)
        wanted = dict.fromkeys([*own, *self.printers, *self.effects.outputs, *self.also])
        self.anchors = {name: Anchor.of(name, self.names.__contains__, training) for name in wanted}
        tensors = [*dict.fromkeys(x.tensor for x in self.anchors.values() if x.output), *[self.loss] * training]
        model = preparing.prepared(self.model, arrays, self.types, dict.fromkeys(tensors), options, training)
        ipus = device.numIpus // counts.replicas if device.type is not DeviceType.Cpu else 1
        if not ipus:
            raise refusal(
                "For replicated graphs, the number of IPUs must be divisible by the replication factor.",
                f"The device has {device.numIpus} IPU(s), which is too few for {counts.replicas} replicas.",
            )
        self.labels = StrayLabels(model.graph, self.types)
        self.misplaced = placement.place(model, options, ipus, self.added)
        self.counts, self.device = counts, device
        with self._diagnosed(tensors):
            self._compile(model, arrays, tensors, ipus, equations)

    @contextmanager
    def _diagnosed(self, tensors: Sequence[str]) -> Iterator[None]:
        nodes = self.model.graph.node
        needed = {tuple(node.output) for _, node in protos.nodes_needed(nodes, tensors)}
        ops = [x for x in operators(nodes, standard_opset(self.model) or 10) if tuple(x.node.output) in needed]
        if found := diagnosis([x for x in ops if x.node.op_type in FAILING_LATE], self.types, pipelined=False):
            raise Error(found)
        try:
            yield
        except Error as error:
            functions = {(x.domain, x.name) for x in self.model.functions}
            ops = [x for x in ops if (x.node.domain, x.node.op_type) not in functions]
            if found := diagnosis(ops, self.types, self.options.enablePipelining):
                raise refusal(found, error) from None
            raise

    def _compile(self, model: onnx.ModelProto, arrays: Arrays, tensors: list[str], ipus: int, equations: Any) -> None:
        counts, training = self.counts, equations is not None
        self.source, self.known = Source(model, hollow=True), dict[str, Value]()
        self.constants = {name: arrays[name] for name in self.source.constants if name in arrays}
        outputs = [*dict.fromkeys(x.output for x in self.anchors.values() if x.output)]
        self.inputs = self.source.feeds_for(tensors)
        self.infer(tensors)
        self.batches_at_once = 1 if training or self.effects.overwritten else counts.batches
        how: dict[str, Any] = {"batches_per_step": self.batches_at_once}
        if training:
            if self.known[self.loss].size != 1:
                raise Error(f"Loss tensor, '{self.loss}', must be a scalar tensor")
            how = {"loss": self.loss, "optimizer": equations, "reduction": "sum", "accumulation": counts.accumulation}
            how["recompute"] = self.recomputed()
            if not self.trainable and not any(x.startswith(GRADIENT) for x in outputs):
                outputs.append(GRADIENT + self.loss)  # it trains nothing, but drops out
        self.engine: Session = self.session(model, ipus, outputs=outputs, replicas=counts.replicas, **how)
        try:
            self.trained = self.engine.report().trainable if training else ()
        except Error:
            raise Error("To train, no input may decide a shape or a loop's trips. Make those constants.") from None

    def session(self, model: onnx.ModelProto, ipus: int, **arguments: Any) -> Session:
        """Left to itself, it takes as many of the IPUs as the model has work for."""
        kind = InstanceSession if self.options.enableDistributedReplicatedGraphs and "loss" in arguments else Session
        for devices in range(ipus, 1, -1) if placement.graph_mode(self.options) is VirtualGraphMode.Auto else ():
            with suppress(Error):
                return kind(model, devices=devices, **arguments)
        return kind(model, **arguments)

    def recomputed(self) -> bool | list[str] | None:
        marks = {node.output[0]: x.i for node in self.model.graph.node for x in node.attribute if x.name == RECOMPUTE}
        if (
            self.options.autoRecomputation is RecomputationType.NoRecompute
            and int(RecomputeType.Recompute) not in marks.values()
        ):
            return None
        return [name for name, mark in marks.items() if mark == int(RecomputeType.Checkpoint)] or True

    def infer(self, tensors: Sequence[str]) -> None:
        """The compiler knows the shapes best, and the model which floats are half ones."""
        request = purpose(self.source, dict.fromkeys(tensors, 1), find_backend("native"), None, None, None, ())
        shapes = {name: feed.shape for name, feed in self.source.feeds_for(tensors).items()}
        for name, value in read(replace(request, shapes=shapes)).graph.outputs.items():
            if value.opaque:
                raise Error(f"The data decides the shape of {name!r}, so it cannot be an anchor.")
            declared = self.types[name].dtype if name in self.types else value.dtype
            dtype = declared if declared in HALF_FLOATS else value.dtype
            if dtype in _NARROWED and self.options.enableSupportedDataTypeCasting:
                dtype = declared if declared.kind in "iu" and declared not in _NARROWED else _NARROWED[dtype]
            self.known[name] = Value(name, dtype, value.shape)

    def type_of(self, name: str) -> Value:
        anchor = self.anchors.get(name) or Anchor.of(name, self.names.__contains__, self.engine.optimizer is not None)
        if anchor.tensor not in self.known:
            self.infer([anchor.tensor])
        return self.known[anchor.tensor]

    def load(self, arrays: Mapping[str, np.ndarray]) -> None:
        """The compiler folds an initializer that is no weight, so a change to one compiles again."""
        if not all(np.array_equal(arrays[name], array) for name, array in self.constants.items()):
            self.open(dict(arrays), self.counts, self.device, self.engine.optimizer)
        self.engine.set_weights({name: arrays[name] for name in self.source.weights})

    def feeds(self, stepio: Any, counts: Counts) -> Arrays:
        """Each shaped [batches * accumulation * replicas, ...]."""
        count, mode = counts.batches * counts.accumulation, self.options.syntheticDataMode
        random = None if mode is SyntheticDataMode.Off else np.random.default_rng([self.seed, self.replays])
        shared = {value.name for value in self.model.graph.input if value.doc_string == BROADCAST_INPUT}

        def read_feed(name: str, feed: Value) -> np.ndarray:
            shape = count * counts.replicas, *feed.shape
            if random is None and name in shared:
                return _as_fed(name, stepio.read(name, count, feed.shape), feed).repeat(counts.replicas, 0)
            if random is None:
                return _as_fed(name, stepio.read(name, shape[0], feed.shape), feed)
            if mode is SyntheticDataMode.Zeros or not is_float(feed.dtype):
                return np.zeros(shape, feed.dtype)
            return (
                random.standard_normal(shape)
                if mode is SyntheticDataMode.RandomNormal
                else random.uniform(-1, 1, shape)
            )

        feeds = {name: read_feed(name, feed) for name, feed in self.inputs.items()}
        self.labels.warn_of(feeds)
        return feeds

    def run(self, feeds: Arrays) -> Arrays:
        """One replay. Its random numbers follow from the seed and from the replays since that was set."""
        self.engine.seed = (self.seed + self.replays * _APART) % 2**64
        self.engine.step = 0
        outputs = self.engine.run(feeds)
        self.replays += 1
        count = self.counts.accumulation * self.counts.replicas * self.batches_at_once
        bare = not feeds and count == 1
        outputs = {name: array[None] for name, array in outputs.items()} if bare else outputs
        if weights := self.effects.new_weights(outputs):
            self.engine.set_weights(weights)
        return outputs


def _as_fed(name: str, array: np.ndarray, feed: Value) -> np.ndarray:
    """Floats are left to the session, which may keep more of their precision than the input's type would."""
    if is_float(feed.dtype) or array.dtype == feed.dtype:
        return array
    try:
        return checked_array("input", array, name, feed.dtype)
    except Error as error:
        types = f"User provided : {array.dtype if array.dtype.hasobject else type_name(array.dtype)}"
        raise runtime_refusal(
            f"Type discrepancy for tensor {name}. {types} and expected : {type_name(feed.dtype)}.", error
        ) from None
