"""`builder.aiGraphcore`: the methods that write Graphcore's own operators."""

from __future__ import annotations

import enum
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx

from stageline.compat.popart.building.composites import call_on_sequences, convolutions
from stageline.compat.popart.building.opsets import NodeWriter, check_count, renamed
from stageline.compat.popart.enums import CommGroupType, DataType, ReductionType, ScatterReduction
from stageline.compat.popart.errors import also_spelt, translated
from stageline.compat.popart.tensors import dtype_of
from stageline.frontend.dialects.popart_files import GRAPHCORE
from stageline.ir.dtypes import onnx_type
from stageline.ir.errors import Error

_NEEDED = ...  # in place of a default
_MEAN = ReductionType.Mean
PRINT_FORMAT = (
    *("summariseThreshold", "edgeItems", "maxLineWidth", "digits", "floatFormat"),
    *("separator", "openBracket", "closeBracket"),
)
_FLOATS = ("epsilon", "lambda", "scale", "scale0", "scale1", "ratio", "momentum", "increment", "modulus")


def attribute(name: str, value: Any) -> onnx.AttributeProto:
    if isinstance(value, enum.Enum):
        value = "None" if value.name == "NoReduction" else value.name
    elif hasattr(value, "graph_proto"):
        value = value.graph_proto()
    elif isinstance(value, np.ndarray | np.generic | tuple | range):
        value = np.asarray(value).tolist()
    kind = onnx.AttributeProto.INTS if isinstance(value, list) and not value else None
    try:
        return onnx.helper.make_attribute(name, value, attr_type=kind)
    except (TypeError, ValueError):
        raise Error(f"The attribute {name} cannot be {value!r}.") from None


def _method(op: str, inputs: tuple[int, int] = (1, 1), outputs: int = 1, /, **defaults: Any) -> Callable[..., Any]:
    """It takes `args`, then these attributes, then `debugContext`."""
    defaults = {name.rstrip("_"): value for name, value in defaults.items()}
    order = [*defaults, *["debugContext"] * ("debugContext" not in defaults)]

    @translated
    def apply(self: AiGraphcore, args: Sequence[str], *rest: Any, **keywords: Any) -> Any:
        given = dict(zip(order, rest, strict=False)) | {key.rstrip("_"): x for key, x in renamed(keywords).items()}
        if len(rest) > len(order) or set(given) - set(order) or any(x is _NEEDED for x in (defaults | given).values()):
            raise TypeError(f"{op} takes args, {', '.join(order)}.")
        if isinstance(args, str):
            raise Error(f"{op} takes a list of inputs, not {args!r}.")
        check_count(op, args, *inputs)
        if op == "Subsample" and 0 in (strides := list(given["strides"])):
            raise Error(f"Strides invalid. 0 stride at index {strides.index(0)}")
        return self.add(op, args, outputs, **defaults | given)

    return apply


def _window(op: str, inputs: tuple[int, int], **more: Any) -> Callable[..., Any]:
    return _method(op, inputs, axes=_NEEDED, sizes=_NEEDED, **more)


class AiGraphcore:
    version = 1

    def __init__(self, builder: NodeWriter) -> None:
        self._builder = builder

    def add(self, op: str, inputs: Sequence[str], count: int = 1, /, debugContext: Any = "", **attrs: Any) -> Any:
        attrs |= {name: np.asarray(attrs[name], float).item() for name in _FLOATS if attrs.get(name) is not None}
        attributes = [attribute(name, value) for name, value in attrs.items() if value is not None]
        outputs = self._builder.add_node(op, inputs, attributes, count, debugContext, GRAPHCORE)
        return outputs[0] if count == 1 else outputs

    gelu, geluerf, swish, expm1, log1p = map(_method, ("Gelu", "GeluErf", "Swish", "Expm1", "Log1p"))
    detach, nop, round, bitwisenot = map(_method, ("Detach", "Nop", "Round", "BitwiseNot"))
    atan2, fmod, remainder = (_method(op, (2, 2)) for op in ("Atan2", "Fmod", "Remainder"))
    bitwiseand, bitwiseor, bitwisexor, bitwisexnor = (
        _method(f"Bitwise{x}", (2, 2)) for x in ("And", "Or", "Xor", "Xnor")
    )
    groupnormalization = _method("GroupNormalization", (3, 3), 3, num_groups=_NEEDED, epsilon=1e-5)
    nllloss = _method("Nll", (2, 2), reduction=_MEAN, ignoreIndex=None, inputIsLogProbability=False)
    l1loss = _method("L1", lambda_=_NEEDED, reduction=_MEAN)
    identityloss = _method("IdentityLoss", reduction=_MEAN)
    ctcloss = _method("Ctc", (4, 4), reduction=_MEAN, blank=0, outDataType="UNDEFINED", zeroInfinity=False)
    scale = _method("Scale", scale=_NEEDED)
    scaledadd = _method("ScaledAdd", (2, 2), scale0=1.0, scale1=1.0)
    dynamicslice = _window("DynamicSlice", (2, 3), noOverlap=0)
    dynamicupdate = _window("DynamicUpdate", (3, 3), noOverlap=0)
    dynamicadd = _window("DynamicAdd", (3, 3))
    dynamiczero = _window("DynamicZero", (2, 2))
    printtensor = _method("PrintTensor", print_gradient=1, debugContext="", title="", **dict.fromkeys(PRINT_FORMAT))
    nearbyint = _method("NearbyInt")
    incrementmod = _method("IncrementMod", increment=_NEEDED, modulus=_NEEDED)
    bucketize = _method("Bucketize", (2, 2), right=0)
    reducemedian = _method("ReduceMedian", (1, 1), 2, axes=None, keepdims=1)
    groupedgather = _method("GroupedGather", (2, 2), axis=0, group_size=1)
    sequenceslice = _method("SequenceSlice", (5, 5), zeroUnused=0)
    normalize_image = _method("NormalizeImage", (3, 3), scale=1.0)
    splinebasis = _method("SplineBasis", (3, 3), 2, degree=_NEEDED)
    splineweighting = _method("SplineWeighting", (4, 4))
    slice = _method("Slice", ends=_NEEDED, starts=_NEEDED, axes=None)
    reverse = _method("Reverse", dimensions=_NEEDED)
    subsample = _method("Subsample", strides=_NEEDED)
    shapeddropout = _method("ShapedDropout", shape=_NEEDED, ratio=0.5)
    depthtospace = _method("DepthToSpace", blocksize=_NEEDED, mode="DCR")
    sort = _method("Sort", (1, 1), 2, axis=-1, descending=False, stable=False)
    lstm = _method("LSTM", (2, 5), 2, outputFullSequence=1)

    @translated
    def batchnormalization(
        self,
        args: Sequence[str],
        num_outputs: int,
        epsilon: float = 1e-5,
        momentum: float = 0.9,
        debugContext: Any = "",
    ) -> list[str]:
        """Its running variance is the unbiased one."""
        check_count("BatchNormalization", args, 5, 5)
        attributes = [attribute("epsilon", float(epsilon)), attribute("momentum", float(momentum))]
        return self._builder.add_node("BatchNormalization", args, attributes, num_outputs, debugContext, GRAPHCORE)

    @translated
    def copyvarupdate(self, args: Sequence[str], debugContext: Any = "") -> str:
        if len(args) != 2:
            raise Error("copyvarupdate should have two args.")
        if not self._builder.isInitializer(args[0]):
            raise Error("The first arg of copyvarupdate should be an initalised tensor.")
        return self.add("CopyVarUpdate", args, debugContext=debugContext)

    @translated
    def abort(self, args: Sequence[str] = (), debugContext: Any = "") -> None:
        if args and math.prod(self._builder.getTensorShape(args[0])) != 1:
            raise Error("Conditional abort op can only test a scalar tensor")
        self.add("Abort", args or [self._builder.aiOnnx.constant(np.array(1, np.int32))], debugContext=debugContext)

    @translated
    @also_spelt(debugContext="debugPrefix")
    def tensorremap(self, args: Sequence[str], remap_type: Any = 0, debugPrefix: Any = "") -> str:
        return self.add("TensorRemap", args, debugContext=debugPrefix, remap_type=int(remap_type))

    @translated
    def reshape(self, args: str, shape: Sequence[int], debugContext: Any = "") -> str:
        return self.add("Reshape", [args] if isinstance(args, str) else args, shape=shape, debugContext=debugContext)

    @translated
    def init(
        self, shape: Sequence[int], data_type: Any, init_type: Any, *rest: Any, debugContext: Any = "", **_: Any
    ) -> str:
        kind = list(DataType)[data_type] if isinstance(data_type, int) else data_type
        name = next((x for x in rest if isinstance(x, str)), debugContext)
        return self.add(
            "Init", [], debugContext=name, shape=shape, data_type=onnx_type(dtype_of(kind)), init_type=int(init_type)
        )

    @translated
    @also_spelt(debugName="debugContext", debugPrefix="debugContext")
    def call(self, args: Sequence[str], num_outputs: int, callee: NodeWriter, debugContext: Any = "") -> list[str]:
        return self._builder.add_node("Call", args, [attribute("callee", callee)], num_outputs, debugContext, GRAPHCORE)

    @translated
    @also_spelt(debugName="debugContext")
    def packedDataBlock(
        self,
        args: Sequence[str],
        maxSequenceLengths: Sequence[int],
        resultSize: int,
        callbackBatchSize: int,
        callback: NodeWriter,
        debugContext: Any = "",
    ) -> str:
        """`args` are the rows, offsets and lengths of each input, and then the offsets and lengths of the result."""
        check_count("PackedDataBlock", args, *[3 * len(maxSequenceLengths) + 2] * 2)
        shapes = [callback.getTensorShape(name) for name in callback.getInputTensorIds()]
        return call_on_sequences(self, self._builder, args, shapes, resultSize, callbackBatchSize, callback)

    @translated
    def scatterreduce(
        self,
        args: Sequence[str],
        axis_size: int,
        axis: int = -1,
        reduction: Any = ScatterReduction.Sum,
        *rest: Any,
        debugContext: Any = "",
        enable_index_broadcast: bool = True,
    ) -> str:
        name = next((x for x in rest if isinstance(x, str)), debugContext)
        broadcast = next((x for x in rest if isinstance(x, int)), enable_index_broadcast)
        return self.groupedscatterreduce(args, axis_size, axis, reduction, 1, broadcast, name)

    @translated
    def groupedscatterreduce(
        self,
        args: Sequence[str],
        axis_size: int,
        axis: int = -1,
        reduction: Any = ScatterReduction.Sum,
        group_size: int = 1,
        enable_index_broadcast: int = 1,
        debugContext: Any = "",
    ) -> str:
        attrs = {
            "axis_size": axis_size,
            "axis": axis,
            "reduction": reduction.name.lower().replace("noreduction", "none"),
        }
        attrs |= {"group_size": group_size, "enable_index_broadcast": int(enable_index_broadcast)}
        return self.add("ScatterReduce", args, debugContext=debugContext, **attrs)

    @translated
    def replicatedreducescatter(
        self, args: Sequence[str], collectiveOperator: Any = None, commGroup: Any = None, debugContext: Any = ""
    ) -> str:
        """It runs only where a replica is alone in its group, and then has all of the result."""
        return self.reshape(self.replicatedallreduce(args, collectiveOperator, commGroup, debugContext), [-1])

    @translated
    def replicatedallreduce(
        self, args: Sequence[str], collectiveOperator: Any = None, commGroup: Any = None, debugContext: Any = ""
    ) -> str:
        alone = (
            getattr(commGroup, "type", None) is CommGroupType.Ungrouped
            or getattr(collectiveOperator, "name", "") == "Local"
        )
        operator = collectiveOperator if isinstance(collectiveOperator, enum.Enum) and not alone else None
        return self.add("Nop" if alone else "ReplicatedAllReduce", args, debugContext=debugContext, op=operator)

    @translated
    def multiconv(
        self,
        args: Sequence[Sequence[str]],
        dilations: Any = (),
        inDilations: Any = (),
        pads: Any = (),
        outPads: Any = (),
        strides: Any = (),
        *hints: Any,
        debugContext: Any = "",
        **more_hints: Any,
    ) -> list[str]:
        """Ordinary convolutions. That they may run side by side is a hint."""
        given = {
            "dilations": dilations,
            "inDilations": inDilations,
            "pads": pads,
            "outPads": outPads,
            "strides": strides,
        }
        return convolutions(self, self._builder, args, given, debugContext)
