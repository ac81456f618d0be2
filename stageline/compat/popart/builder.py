"""PopART's builder. It writes the very nodes that it is asked for, with PopART's names and storage."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import onnx
from onnx import helper

from stageline.compat.popart.building import storage
from stageline.compat.popart.building.annotating import RECOMPUTE, Annotating
from stageline.compat.popart.building.bodies import check_call, fit_body
from stageline.compat.popart.building.graphcore import AiGraphcore, attribute
from stageline.compat.popart.building.inference import Types, types_of
from stageline.compat.popart.building.opsets import VERSIONS, AiOnnx, renamed
from stageline.compat.popart.building.windows import WINDOWED, check_window
from stageline.compat.popart.enums import CommGroupType, RecomputeType, ReplicatedStreamMode
from stageline.compat.popart.errors import also_spelt, refusal, translating
from stageline.compat.popart.options import InputSettings, VariableSettings
from stageline.compat.popart.tensors import TensorInfo
from stageline.frontend.dialects import popart_files
from stageline.frontend.dialects.popart_files import GRAPHCORE, MARK
from stageline.ir import protos
from stageline.ir.dtypes import is_float, onnx_type
from stageline.ir.errors import Error
from stageline.ir.files import PathLike
from stageline.ir.graph import Value
from stageline.ir.operators import ML

BROADCAST_INPUT = "the same for all replicas"  # as an input's description
_USUAL_OPSET = 10


@dataclass
class _Family:
    """What a builder and the builders of its subgraphs share."""

    opsets: dict[str, int] = field(default_factory=dict)  # those that are fixed so far
    tentative: set[str] = field(default_factory=set)  # domains whose version only a subgraph has chosen
    nodes: Iterator[int] = field(default_factory=itertools.count)


@translating
class Builder(Annotating):
    def __init__(self, modelProtoOrFilename: Any = None, opsets: Mapping[str, int] | None = None) -> None:
        super().__init__()
        empty = onnx.ModelProto(ir_version=4, producer_name="popart", graph=onnx.GraphProto(name="BuilderGraph_0"))
        self._stored = storage.Stored(empty if modelProtoOrFilename is None else modelProtoOrFilename)
        self._model, self._graph, self._family = self._stored.model, self._stored.model.graph, _Family()
        self._parent: Builder | None = None
        self._scopes: list[str] = []
        self._types = types_of(self._model, self._stored.arrays())
        self._makers.update((name, node) for node in self._graph.node for name in node.output)
        self._known = protos.names_bound(self._graph)
        self._below: set[str] = set()  # the names in its subgraphs
        self._tried = Counter[str]()  # for each name that was wanted, the suffixes that are taken
        self._family.opsets = {x.domain or "ai.onnx": x.version for x in self._model.opset_import}
        for domain, version in (opsets or {}).items():
            if version not in (VERSIONS if domain == "ai.onnx" else [1] if domain in (GRAPHCORE, ML) else [version]):
                raise ValueError(f"Unsupported or unrecognized {domain} version: {version}")
            self._use(domain, version)

    def _use(self, domain: str, version: int) -> int:
        """A subgraph's builder may use any version, and its nodes are read in that of the model."""
        family = self._family
        if self._parent and domain not in family.opsets:
            family.tentative.add(domain)
        elif not self._parent and domain in family.tentative:
            family.tentative.remove(domain)
            family.opsets[domain] = version
        if (fixed := family.opsets.setdefault(domain, version)) != version and not self._parent:
            raise refusal(
                f"Invalid opset 'aiOnnxOpset{version}' selected. Opset for domain {domain} already defined as {fixed}",
                f"Invalid opset {version}: the first use of a domain fixes its version.",
                RuntimeError,
            )
        return version

    def aiOnnxOpsetVersion(self, version: int) -> None:
        if version not in VERSIONS:
            raise ValueError(f"Unsupported or unrecognized ai.Onnx version: {version}")
        self._use("ai.onnx", version)

    @property
    def opsets(self) -> dict[str, int]:
        return {"ai.onnx": _USUAL_OPSET, GRAPHCORE: 1} | self._family.opsets

    @property
    def aiOnnx(self) -> AiOnnx:
        return AiOnnx(self, self._use("ai.onnx", self.opsets["ai.onnx"]))

    @property
    def aiGraphcore(self) -> AiGraphcore:
        return AiGraphcore(self)

    @property
    def aiOnnxMl(self) -> AiOnnx:
        return AiOnnx(self, self._use(ML, 1), ML)

    aiGraphcoreOpset1, aiOnnxMlOpset1 = aiGraphcore, aiOnnxMl

    def __getattr__(self, name: str) -> AiOnnx:
        if name not in (f"aiOnnxOpset{version}" for version in VERSIONS):
            raise AttributeError(f"'Builder' object has no attribute {name!r}")
        return AiOnnx(self, self._use("ai.onnx", int(name.removeprefix("aiOnnxOpset"))))

    @contextmanager
    def nameScope(self, name: str) -> Iterator[None]:
        self._scopes.append(name)
        try:
            yield
        finally:
            self._scopes.pop()

    def getNameScope(self, name: str = "") -> str:
        return "".join(f"{scope}/" for scope in self._scopes) + name

    def _fresh(self, base: str) -> str:
        """It is free in this graph and in those above and below it. Two subgraphs side by side may share a name."""
        name = wanted = self.getNameScope(base)
        while self._sees(name) or name in self._below:
            self._tried[wanted] += 1
            name = f"{wanted}/{self._tried[wanted]}"
        self._known.add(name)
        above = self._parent
        while above:
            above._below.add(name)
            above = above._parent
        return name

    def _sees(self, name: Any) -> bool:
        return isinstance(name, str) and (name in self._known or bool(self._parent and self._parent._sees(name)))

    def add_node(
        self,
        op: str,
        inputs: Sequence[str],
        attributes: Sequence[onnx.AttributeProto],
        count: int,
        name: Any,
        domain: str = "",
    ) -> list[str]:
        """What the opsets' methods call."""
        for missing in (x for x in inputs if not (isinstance(x, str) and (not x or self._sees(x)))):
            valid = ", ".join(sorted(self._known))
            choices = f"valid tensors are {valid}" if valid else "there are no valid tensors yet"
            raise Error(f"Unknown tensor '{missing}' ({choices}).")
        if op in WINDOWED and not domain:
            check_window(op, [(x := self._types.get(id)) and replace(x, name=id) for id in inputs], attributes)
        for body in (x.g for x in attributes if x.HasField("g")):
            fit_body(op, body, len(inputs), self._sees)
            if (domain, op) == (GRAPHCORE, "Call"):
                check_call(_text(name), body, len(inputs), count)
        outputs = [self._fresh(f"{op}:{number}") for number in range(count)]
        label = self.getNameScope(_text(name)) if _text(name) else None
        node = self._graph.node.add(
            op_type=op, input=inputs, output=outputs, name=label, domain=domain, attribute=attributes
        )
        node.attribute.extend(attribute(*pair) for pair in {**self._open, MARK: next(self._family.nodes)}.items())
        self._makers.update(dict.fromkeys(outputs, node))
        self._types.infer(node, self.opsets["ai.onnx"])
        return outputs

    def addInputTensor(self, *arguments: Any, **keywords: Any) -> str:
        given = renamed(keywords)
        rest = [*filter(None, [given.pop("tensorInfo", None)]), *arguments]
        settings = next((x for x in (*rest, *given.values()) if isinstance(x, InputSettings)), InputSettings())
        rest = [x for x in rest if x is not settings]
        if rest and isinstance(rest[0], TensorInfo):
            info, *rest = rest
        else:
            both = [given[key] if key in given else rest.pop(0) if rest else None for key in ("dataType", "shape")]
            info = TensorInfo(*both)
        name = self._fresh(_text(rest[0] if rest else given.get("debugContext", "")) or "input")
        self._types[name] = Value(name, info.dtype, tuple(None if size < 0 else size for size in info.shape()))
        self._graph.input.append(protos.value_info(name, self._types[name]))
        if settings.replicatedStreamMode is ReplicatedStreamMode.Broadcast:
            self._graph.input[-1].doc_string = BROADCAST_INPUT
        return name

    def addInitializedInputTensor(self, initVal: Any, *rest: Any, **keywords: Any) -> str:
        given = [*rest, *keywords.values()]
        for settings in (x for x in given if isinstance(x, VariableSettings)):
            if settings.sharedVariableDomain.type is not CommGroupType.All:
                raise Error("VariableSettings with several groups is not supported: all replicas share each weight.")
        name = self._fresh(next((_text(x) for x in given if not isinstance(x, VariableSettings)), "") or "init_input")
        array = np.array(initVal)
        self._graph.initializer.append(popart_files.stored(array, name))
        self._graph.input.append(helper.make_tensor_value_info(name, onnx_type(array.dtype), array.shape))
        self._types.hold(name, array)
        return name

    def addUntypedInputTensor(self, debugContext: Any = "") -> str:
        if not self._parent:
            raise Error("Can not add untyped tensors to the top-level graph. Use addInputTensor instead.")
        return self._graph.input.add(name=self._fresh(_text(debugContext) or "input")).name

    def addInputTensorFromParentGraph(self, tensorId: str) -> None:
        if not (self._parent and self._parent._sees(tensorId)):
            raise Error(
                f"Failed to add unrecognised Tensor {tensorId} from higher scope, Currently, a Tensor must already "
                "exist in a higher (parent) scope to add it as an input in a lower scope."
            )
        self._graph.input.add(name=tensorId)

    def addOutputTensor(self, outputName: str) -> None:
        if not self._sees(outputName):
            raise Error(f"The output {outputName!r} is not a tensor of this builder.")
        known = self._types.get(outputName)
        self._graph.output.append(
            protos.value_info(outputName, known) if known else onnx.ValueInfoProto(name=outputName)
        )

    def createSubgraphBuilder(self) -> Builder:
        child = Builder()
        child._parent, child._family, child._types = self, self._family, Types({}, *self._types.maps)
        child._graph.name = f"BuilderGraph_{next(self._family.nodes) + 1}"
        return child

    def graph_proto(self) -> onnx.GraphProto:
        return self._graph

    def setGraphName(self, name: str) -> None:
        self._graph.name = name or self._graph.name

    def checkpointOutput(self, nodeOutputNames: Sequence[str]) -> list[str]:
        with self._scope(RECOMPUTE, int(RecomputeType.Checkpoint)):
            return [self.aiOnnx.identity([name]) for name in nodeOutputNames]

    def reshape_const(self, aiOnnx: AiOnnx, args: Sequence[str], shape: Sequence[int], *name: Any, **named: Any) -> str:
        sizes = aiOnnx.constant(np.array(shape, np.int64))
        return aiOnnx.reshape([*args, sizes], *name, **named)

    def customOp(
        self,
        opName: str,
        opVersion: int,
        domain: str,
        inputs: Sequence[str],
        attributes: Mapping[str, Any],
        numOutputs: int = 1,
        name: str = "",
    ) -> list[str]:
        """A session runs it once `sl.register_operator` has defined it."""
        self._family.opsets.setdefault(domain or "ai.onnx", opVersion)
        return self.add_node(
            opName, inputs, [attribute(*pair) for pair in attributes.items()], numOutputs, name, domain
        )

    def getInputTensorIds(self) -> list[str]:
        return [value.name for value in self._graph.input]

    def getOutputTensorIds(self) -> list[str]:
        return [value.name for value in self._graph.output]

    def getValueTensorIds(self) -> list[str]:
        outputs = set(self.getOutputTensorIds())
        return [name for name in self._makers if name and name not in outputs]

    def getTrainableTensorIds(self) -> list[str]:
        return [x.name for x in self._graph.initializer if is_float(self._types[x.name].dtype)]

    def isInitializer(self, id: str) -> bool:
        return any(tensor.name == id for tensor in self._graph.initializer)

    def hasValueInfo(self, id: str) -> bool:
        return id in self._types

    def _type(self, id: str) -> Value:
        if id not in self._types:
            if self._sees(id):
                raise Error(f"{id} has a type that cannot be inferred.")
            sides = self.getInputTensorIds(), self.getOutputTensorIds(), self.getValueTensorIds()
            choices = "(inputs:{}) (outputs:{}) (values:{})".format(*map(", ".join, sides))
            raise Error(f"{id} is not an known tensor. Must be one of {choices}.")
        return self._types[id]

    def getTensorShape(self, id: str) -> list[int]:
        return [size if isinstance(size, int) else -1 for size in self._type(id).shape]

    def getTensorDtypeString(self, id: str) -> str:
        return self._type(id).dtype.name

    def getTensorDataType(self, id: str) -> Any:
        return TensorInfo(self._type(id).dtype, []).dataType()

    def finished(self) -> onnx.ModelProto:
        del self._model.opset_import[:], self._graph.value_info[:]
        self._model.opset_import.extend(
            helper.make_opsetid("" if x == "ai.onnx" else x, n) for x, n in self.opsets.items()
        )
        self._graph.value_info.extend(
            protos.value_info(x, self._types[x]) for x in self.getValueTensorIds() if x in self._types
        )
        return self._model

    def getModelProto(self) -> bytes:
        return self.finished().SerializeToString()

    def embedReplicationFactor(self, replicationFactor: int) -> None:
        self._model.metadata_props.add(key="__replicationFactor", value=str(replicationFactor))

    @also_spelt(filename="fn")
    def saveModelProto(self, fn: PathLike) -> None:
        storage.save(self.finished(), fn)

    def saveInitializersExternally(self, ids: Sequence[str], filename: PathLike) -> None:
        self._stored.store_externally(ids, filename)


class DebugContext:
    def __init__(self, name: Any = "", *_: Any) -> None:
        self.name = _text(name)

    def getPathName(self) -> str:
        return self.name


def _text(name: Any) -> str:
    return name.name if isinstance(name, DebugContext) else str(name or "")
