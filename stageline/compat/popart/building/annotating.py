"""The half of the builder that sets and reads nodes' attributes, annotations among them."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import onnx

from stageline.compat.popart.building.graphcore import attribute
from stageline.compat.popart.enums import RecomputeType
from stageline.compat.popart.errors import also_spelt, refusal, translated, translating
from stageline.frontend.dialects.popart_files import POPART_DEVICE, POPART_STAGE
from stageline.ir import protos
from stageline.ir.errors import Error

RECOMPUTE = "__recompute_output_in_backward_pass"
_PHASE, _OUTLINE, _LOCATION = "__execution_phase", "__outline", "__output_tensor_location"
_MEMORY = "__available_memory"
_SERIAL_MODES = ("input_channels", "reducing_dim", "output_channels", "none")

Outputs = str | Collection[str]  # all of one node's


def _annotation(name: str, convert: Callable[[Any], Any] = int) -> Callable[..., Any]:
    """With a value alone it is a scope, and with a node's outputs and a value it sets that."""

    @translated
    def annotate(self: "Annotating", *arguments: Any, **keywords: Any) -> Any:
        if not arguments and not keywords:
            return self._scope(name, 0)
        *node, value = *arguments, *sorted(keywords.values(), key=lambda x: not isinstance(x, str | set | list))
        if not node and isinstance(value, str | set):
            node, value = [value], 0
        return self.addNodeAttribute(name, convert(value), node[0]) if node else self._scope(name, convert(value))

    return annotate


def _query(name: str) -> tuple[Callable[..., Any], Callable[..., bool]]:
    """`get` and `has`: of the open scope, or of a node."""

    def has(self: "Annotating", nodeOutputNames: Outputs | None = None) -> bool:
        return name in self._open if nodeOutputNames is None else self.nodeHasAttribute(name, nodeOutputNames)

    def get(self: "Annotating", nodeOutputNames: Outputs | None = None) -> Any:
        if nodeOutputNames is None and name not in self._open:
            raise refusal(f"Attribute {name} not found", "No scope that sets it is open.")
        return self._open[name] if nodeOutputNames is None else self.getInt64NodeAttribute(name, nodeOutputNames)

    return translated(get), translated(has)


def _getter(kind: str, noun: str) -> Callable[..., Any]:
    @translated
    def get(self: "Annotating", attributeName: str, nodeOutputNames: Outputs) -> Any:
        found = self._attribute(attributeName, nodeOutputNames)
        if found.type != onnx.AttributeProto.AttributeType.Value(kind):
            raise Error(f"Attribute {attributeName} is not {noun}.")
        value = protos.attribute_value(found)
        return list(value) if kind.endswith("S") else value

    return get


def _location(x: Any) -> list[int]:
    return [int(x.storage), int(x.loadTileSet), int(x.storageTileSet), int(x.replicatedTensorSharding)]


@translating
class Annotating:
    def __init__(self) -> None:
        self._open: dict[str, Any] = {}  # what the open scopes give each new node
        self._makers: dict[str, onnx.NodeProto] = {}

    @contextmanager
    def _scope(self, name: str, value: Any) -> Iterator[None]:
        outer, self._open = self._open, self._open | {name: value}
        try:
            yield
        finally:
            self._open = outer

    def _node(self, outputs: Outputs) -> onnx.NodeProto:
        names = {outputs} if isinstance(outputs, str) else set(outputs)
        node = self._makers.get(min(names, default=""))
        if node is None or (set(node.output) - {""} != names and not isinstance(outputs, str)):
            raise Error(
                f"Could not find a node with outputs {' ,'.join(sorted(names))}. Must specify all outputs of a node"
            )
        return node

    def _attribute(self, name: str, outputs: Outputs) -> onnx.AttributeProto:
        found = next((x for x in self._node(outputs).attribute if x.name == name), None)
        if found is None:
            raise Error(f"Node does not have an attribute {name}.")
        return found

    def addNodeAttribute(self, attributeName: str, attributeValue: Any, nodeOutputNames: Outputs) -> None:
        if self.nodeHasAttribute(attributeName, nodeOutputNames):
            raise Error(f"Node already has attribute {attributeName}.")
        self._node(nodeOutputNames).attribute.append(attribute(attributeName, attributeValue))

    def nodeHasAttribute(self, attributeName: str, nodeOutputNames: Outputs) -> bool:
        return attributeName in self.getAllNodeAttributeNames(nodeOutputNames)

    def removeNodeAttribute(self, attributeName: str, nodeOutputNames: Outputs) -> None:
        if not self.nodeHasAttribute(attributeName, nodeOutputNames):
            raise Error(f"Cannot remove attribute {attributeName} as it does not exist.")
        self._node(nodeOutputNames).attribute.remove(self._attribute(attributeName, nodeOutputNames))

    def getAllNodeAttributeNames(self, nodeOutputNames: Outputs) -> list[str]:
        return [x.name for x in self._node(nodeOutputNames).attribute]

    getInt64NodeAttribute, getInt64VectorNodeAttribute = (
        _getter("INT", "an integer"),
        _getter("INTS", "an integer vector"),
    )
    getFloatNodeAttribute, getFloatVectorNodeAttribute = (
        _getter("FLOAT", "a float"),
        _getter("FLOATS", "a float vector"),
    )
    getStringNodeAttribute, getStringVectorNodeAttribute = (
        _getter("STRING", "a string"),
        _getter("STRINGS", "a string vector"),
    )

    virtualGraph, pipelineStage, executionPhase = map(_annotation, (POPART_DEVICE, POPART_STAGE, _PHASE))
    getVirtualGraph, hasVirtualGraph = _query(POPART_DEVICE)
    getPipelineStage, hasPipelineStage = _query(POPART_STAGE)
    getExecutionPhase, hasExecutionPhase = _query(_PHASE)
    recomputeOutput = _annotation(RECOMPUTE)
    schedulePriority = _annotation("__schedule_priority", float)
    outputTensorLocation = _annotation(_LOCATION, _location)

    @also_spelt(nodeOutputName="nodeOutputNames")
    def recomputeOutputInBackwardPass(self, nodeOutputNames: Outputs, value: Any = RecomputeType.Recompute) -> None:
        self.addNodeAttribute(RECOMPUTE, int(value), nodeOutputNames)

    @also_spelt(nodeOutputName="nodeOutputNames")
    def getRecomputeOutputInBackwardPass(self, nodeOutputNames: Outputs) -> bool:
        return self.getInt64NodeAttribute(RECOMPUTE, nodeOutputNames) == int(RecomputeType.Recompute)

    def outlineAttributes(self, attributes: Mapping[str, str]) -> AbstractContextManager[None]:
        outer = self._open.get(_OUTLINE, [])
        merged = {**attributes, **dict(zip(outer[::2], outer[1::2], strict=True))}
        return self._scope(_OUTLINE, [str(text) for pair in sorted(merged.items()) for text in pair])

    def commGroup(self, type: int = 0, groupSize: int = 0) -> AbstractContextManager[None]:
        return self._scope("__collectiveCommGroup", [int(type), int(groupSize)])

    @also_spelt(nodeOutputNames="nodeOutputName")
    def setAvailableMemoryProportion(self, nodeOutputName: Outputs, availableMemoryProportion: float) -> None:
        if not 0 < availableMemoryProportion <= 1:
            raise Error("availableMemoryProportion must be in (0,1]")
        if self.nodeHasAttribute(_MEMORY, nodeOutputName):
            self.removeNodeAttribute(_MEMORY, nodeOutputName)
        self.addNodeAttribute(_MEMORY, float(availableMemoryProportion), nodeOutputName)

    def setPartialsType(self, nodeOutputName: str, partialsType: str) -> None:
        if (op := self._node(nodeOutputName).op_type) not in ("Conv", "MatMul"):
            raise Error(
                f"Builder::setPartialsType should only be called on operators: Conv, MatMul; but was given: {op}"
            )
        self.addNodeAttribute("__partials_type", partialsType, nodeOutputName)

    def getPartialsType(self, nodeOutputName: str) -> str:
        given = self.nodeHasAttribute("__partials_type", nodeOutputName)
        return self.getStringNodeAttribute("__partials_type", nodeOutputName) if given else "FLOAT"

    def setSerializeMatMul(
        self, nodeOutputName: Outputs, mode: str, factor: int = 0, keep_precision: bool = False
    ) -> None:
        if mode not in _SERIAL_MODES:
            modes = f"{', '.join(map(repr, _SERIAL_MODES[:-1]))} or {_SERIAL_MODES[-1]!r}"
            raise Error(f"Unsupported mat mul serialization mode '{mode}'. Supported modes are {modes}")
        values = {"mode": mode, "factor": int(factor), "precision": int(keep_precision)}
        for name, value in values.items() if mode != "none" else ():
            self.addNodeAttribute(f"__serialize_matmul_{name}", value, nodeOutputName)

    def excludePatterns(self, nodeOutputName: Outputs, patternNames: Sequence[str]) -> None:
        self.addNodeAttribute("__exclude_patterns", list(patternNames), nodeOutputName)

    def setInplacePreferences(self, nodeOutputName: Outputs, prefs: Mapping[str, float]) -> None:
        self.addNodeAttribute("__inplace_op_names", list(prefs), nodeOutputName)
        self.addNodeAttribute("__inplace_op_priorities", list(map(float, prefs.values())), nodeOutputName)

    @also_spelt(enableConvDithering="value")
    def setEnableConvDithering(self, nodeOutputName: Outputs, value: int) -> None:
        self.addNodeAttribute("__enable_conv_dithering", int(value), nodeOutputName)
