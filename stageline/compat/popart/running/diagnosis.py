"""What PopART would say of a model that the compiler has refused. Programs match on its words.

No rule here refuses a model that can run: they are asked once the compiler has failed, or if a run would fail.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx

from stageline.compat.popart.building.inference import Types, is_fixed
from stageline.compat.popart.errors import spaced
from stageline.compat.popart.tensors import type_name
from stageline.frontend.dialects.popart_files import GRAPHCORE, POPART_DEVICE, POPART_STAGE
from stageline.frontend.dialects.table import EXPANSIONS, IN_CONTEXT, RUNTIME_DOMAINS
from stageline.ir import protos
from stageline.ir.dtypes import is_float
from stageline.ir.errors import MISFITS
from stageline.ir.graph import Value
from stageline.ir.operators import WRITTEN
from stageline.ops.rules import Rules
from stageline.ops.tables import CUSTOM_OPERATORS

Findings = Iterator[str]
_FIRST_ID = 100  # of PopART's operators
FAILING_LATE = ("Conv", "ConvTranspose")  # the compiler takes these with the wrong number of channels
rule = _RULES = Rules()


@dataclass(frozen=True, eq=False)
class Op:
    node: onnx.NodeProto
    number: int
    opset: int

    @property
    def kind(self) -> str:
        domain, op = self.node.domain or "ai.onnx", self.node.op_type
        known = domain == "ai.onnx" and onnx.defs.has(op, self.opset)
        return f"{domain}.{op}:{onnx.defs.get_schema(op, self.opset).since_version if known else 1}"

    @property
    def short(self) -> str:
        return f"{self.number} ({self.kind})"

    def __str__(self) -> str:
        node = self.node
        label = f"{node.name} ({self.kind})" if node.name else self.kind
        return f"Op({label}, inputs=[{', '.join(node.input)}], outputs=[{', '.join(node.output)}])"


def operators(nodes: Sequence[onnx.NodeProto], opset: int) -> list[Op]:
    computing = (node for node in nodes if node.op_type != "Constant")
    return [Op(node, number, opset) for number, node in enumerate(computing, _FIRST_ID)]


def diagnosis(ops: Sequence[Op], types: Types, pipelined: bool) -> str | None:
    for op in ops:
        if _is_undefined(op.node):
            return f"No class for {op.kind}"
        inputs = [types.get(name) for name in op.node.input]
        known = all(is_fixed(x) or not name for name, x in zip(op.node.input, inputs, strict=True))
        if known and op.node.domain in ("", GRAPHCORE) and op.node.op_type in _RULES:
            attrs = {x.name: protos.attribute_value(x) for x in protos.real_attributes(op.node)}
            with suppress(*MISFITS):  # it is wrong in some other way
                for finding in _RULES[op.node.op_type](op, *inputs, **attrs):
                    return finding
    return next(_split_stages(ops), None) if pipelined else None


def _is_undefined(node: onnx.NodeProto) -> bool:
    name = protos.full_name(node)
    tables = WRITTEN, EXPANSIONS, IN_CONTEXT, CUSTOM_OPERATORS
    return "." in name and node.domain not in RUNTIME_DOMAINS and not any(name in table for table in tables)


def _split_stages(ops: Sequence[Op]) -> Findings:
    stages: dict[int, dict[Op, int]] = {}
    for op in ops:
        marks = {x.name: x.i for x in op.node.attribute}
        if POPART_STAGE in marks and POPART_DEVICE in marks:
            stages.setdefault(marks[POPART_STAGE], {})[op] = marks[POPART_DEVICE]
    for stage, members in stages.items():
        if len(devices := sorted(set(members.values()))) > 1:
            yield (
                f"Ops {spaced(members)} have the same pipeline stage {stage}, but different virtual graph ids "
                f"{spaced(devices)}. All ops with the same pipeline stage must also have the same virtual graph id"
            )


def _is_axis(axis: int, x: Value) -> bool:
    return -len(x.shape) <= axis < len(x.shape)


def _axes_of(x: Value) -> str:
    return f"[{-len(x.shape)}, {len(x.shape) - 1}]"


def _aligned(op: Op, first: Sequence[Any], second: Sequence[Any]) -> Findings:
    if any(a != b and 1 not in (a, b) for a, b in zip(first[::-1], second[::-1], strict=False)):
        yield f"np broadcasting failed on 'Op {op.short}', frames {list(first)} and {list(second)} are not aligned"


@rule("Add", "Sub", "Mul", "Div", "And", "Or", "Equal", "Greater", "Less", "Sum", "Mean", "Max", "Min")
@rule("Atan2", "Fmod", "Remainder")
def elementwise(op: Op, first: Value, *others: Value, **attrs: Any) -> Findings:
    for x in () if "axis" in attrs else others:
        if is_float(first.dtype) != is_float(x.dtype) and op.node.op_type not in ("And", "Or"):
            yield (
                f"np broadcasting failed on Op {op.short}, incompatible types {type_name(first.dtype)} and "
                f"{type_name(x.dtype)} (shapes {spaced(first.shape)} and {spaced(x.shape)})"
            )
        yield from _aligned(op, first.shape, x.shape)


@rule("Pow")
def power(op: Op, x: Value, y: Value) -> Findings:
    return _aligned(op, x.shape, y.shape)


@rule("MatMul")
def product(op: Op, a: Value, b: Value) -> Findings:
    names = op.node.input
    for side, x, name in zip(("lhs", "rhs"), (a, b), names, strict=True):
        if not x.shape:
            yield f"{op} doesn't support scalar tensor {name} as the {side} input"
    left, right = (1, *a.shape) if len(a.shape) == 1 else a.shape, (*b.shape, 1) if len(b.shape) == 1 else b.shape
    yield from _aligned(op, left[:-2], right[:-2])
    if left[-1] != right[-2]:
        yield f"{op} contracting dimensions unequal: lhs '{names[0]}' {spaced(left)}, rhs '{names[1]}' {spaced(right)}"


@rule("Reshape")
def reshape(op: Op, x: Value, given: Any = None, shape: Sequence[int] = (), **_: Any) -> Findings:
    sizes = given.const.tolist() if given else list(shape)
    if (least := min(sizes, default=0)) < -1:
        yield f"Dimension, {least}, of new shape for Reshape cannot be smaller than -1."
    if sizes.count(-1) > 1:
        yield "shape input to ReshapeOp can only use -1 to specify one unknown dimension"
    sizes = [size or x.shape[axis] for axis, size in enumerate(sizes)]
    if -1 in sizes and x.size % math.prod(sizes):
        yield "Incompatible inferred dimension, not whole number."
    if -1 not in sizes and x.size != math.prod(sizes):
        yield (
            f"Failure in ReshapeOp::setup() for {op}. Trying to reshape from {spaced(x.shape)} to {spaced(sizes)}. "
            f"The number of elements of the input is {x.size}, while the number of elements of the output is "
            f"{math.prod(sizes)}. The number of elements cannot change for a ReshapeOp"
        )


@rule("BatchNormalization")
def batch_norm(op: Op, x: Value, *factors: Value, spatial: int = 1, **_: Any) -> Findings:
    if len(x.shape) < 2:
        yield f"batch norm requires X to have a rank >= 3. x has rank {len(x.shape)}"
    wanted, axes = (x.shape[1:2], "dimension 1") if spatial else (x.shape[1:], "all but the first dimension")
    for name, each in zip(("scale", "B", "mean", "var"), factors, strict=True):
        if each.shape != wanted:
            yield (
                f"expected shape of batch norm input tensor {name} ({spaced(each.shape)}) to be {spaced(wanted)} "
                f"to match {axes} of X ({spaced(x.shape)})"
            )


@rule("Gather", "GroupedGather")
def gather(op: Op, x: Value, indices: Value, axis: int = 0, group_size: int = 1) -> Findings:
    if not _is_axis(axis, x):
        yield f"GatherOp::setup axis = {axis} is outside the acceptable range {_axes_of(x)}"
    if group_size > 1 and axis % len(x.shape) == 0:
        yield "GatherOp::setup axis = 0 indicates the dimension of the group"


@rule("ScatterReduce")
def scatter_reduce(op: Op, x: Value, indices: Value, *start: Value, axis_size: int, axis: int, **_: Any) -> Findings:
    if axis_size < 1:
        yield f"ScatterReduceOp axis_size = {axis_size} is not valid: must be > 0."
    if not _is_axis(axis, x):
        yield f"ScatterReduceOp::setup axis = {axis} is outside the acceptable range {_axes_of(x)}"
    if len(indices.shape) > len(x.shape):
        ranks = len(indices.shape), len(x.shape)
        yield "Invalid rank for indices input. Indices rank {} must be <= data input rank {}.".format(*ranks)
    along = x.shape[axis % len(x.shape) :] if len(indices.shape) == 1 else x.shape
    if np.greater(indices.shape, along[: len(indices.shape)]).any():
        yield (
            f"Failed to expand 'indices' shape {spaced(indices.shape)} to match 'src' shape {spaced(x.shape)} "
            f"using reduction axis = {axis % len(x.shape)}."
        )


@rule("Concat")
def concat(op: Op, first: Value, *others: Value, axis: int) -> Findings:
    if not _is_axis(axis, first):
        yield f"Attribute 'axis' of ConcatOp, {axis}, is outside of acceptable range {_axes_of(first)}"
    for number, x in enumerate(others, start=1):
        if len(x.shape) != len(first.shape):
            yield f"Input {number} of {len(others) + 1} to concat does not have matching output rank."
        if np.delete(x.shape, axis).tolist() != np.delete(first.shape, axis).tolist():
            yield f"Input {number} to concat does not have matching shape."
        if is_float(x.dtype) != is_float(first.dtype):
            yield f"All input tensor types to a concat operation must be equal. This is for op {op}"


@rule("Conv")
def convolution(op: Op, x: Value, weight: Value, *bias: Value, group: int = 1, **_: Any) -> Findings:
    if group < 1:
        yield f"group attribute in {op} must be greater than zero"
    if x.shape[1] != group * weight.shape[1]:
        yield (
            f"Invalid value for group ({group}) in {op}. number of input channels ({x.shape[1]}) / group ({group}) "
            f"should be equal to the weight inputs second dimension ({weight.shape[1]})"
        )


@rule("ConvTranspose")
def transposed_convolution(op: Op, x: Value, weight: Value, *bias: Value, group: int = 1, **_: Any) -> Findings:
    if group < 1:
        yield f"group attribute in {op} must be greater than zero"
    if x.shape[1] != weight.shape[0]:
        yield (
            f"Unexpected number of channels in the input tensor: {x.shape[1]}. Given non-transposed weight tensor of "
            f"shape {spaced(weight.shape)}, transposed convolution expects input tensor of size {spaced(x.shape)} to "
            f"have {weight.shape[0]} channels."
        )


@rule("Slice")
def slicing(op: Op, x: Value, *bounds: Any, axes: Sequence[int] = (), **_: Any) -> Findings:
    for axis in bounds[2].const.tolist() if bounds[2:] else axes:
        if not _is_axis(axis, x):
            yield (
                f"Invalid input shape in BaseSliceOp::getSlices. The input shape has rank {len(x.shape)}, but axis = "
                f"{axis}. axis must be less than the input shape's rank. This error is for Op {op.short}."
            )


@rule("Nll")
def likelihood(op: Op, p: Value, label: Value, **_: Any) -> Findings:
    if label.size * p.shape[-1] != p.size:
        yield (
            f"The label tensor ({spaced(label.shape)}) must have shape {spaced(p.shape[:-1])} to match all but the "
            f"final dimension of the probabilities tensor ({spaced(p.shape)}) in Op {op.short}. "
        )


@rule("Dropout", "ShapedDropout")
def dropout(op: Op, x: Value, ratio: float = 0.5, shape: Sequence[int] = (), **_: Any) -> Findings:
    if not 0 <= ratio < 1:
        yield f"{op.kind} ratio value {ratio:g} is not valid. Please use a value in the interval [0,1)"
    if any(_aligned(op, x.shape, shape)):
        yield (
            f"ShapedDropout: incompatible input tensor and dropout shape. {op} is configured with shape "
            f"{spaced(shape)} which is not broadcastable to the input tensor with shape {spaced(x.shape)}."
        )


@rule("ArgMax", "ArgMin")
def extreme(op: Op, x: Value, axis: int = 0, **_: Any) -> Findings:
    if not x.shape:
        yield f"ArgExtremaOp input rank must be greater than 0, invalid ArgExtremaOp {op.short}."
    if axis >= len(x.shape) and op.opset < 11:
        rank = len(x.shape)
        yield f"Cannot compute ArgExtremaOp on axis {axis} when input rank is {rank}, invalid ArgExtremaOp {op.short}."
    yield from reduction(op, x, [axis])


@rule(*(f"Reduce{x}" for x in ("Sum", "Mean", "Max", "Min", "Prod", "L1", "L2", "Median")))
@rule("ReduceLogSum", "ReduceLogSumExp", "ReduceSumSquare")
def reduction(op: Op, x: Value, axes: Sequence[int] = (), **_: Any) -> Findings:
    return (f"Axis {axis} is out of acceptable range {_axes_of(x)}" for axis in axes if not _is_axis(axis, x))


@rule("LogSoftmax")
def log_softmax(op: Op, x: Value, axis: int = 1) -> Findings:
    if not _is_axis(axis, x):
        yield f"LogSoftmax axis, {axis}, is outside of acceptable range {_axes_of(x)}"


@rule("TopK", "Sort")
def top(op: Op, x: Value, given: Any = None, k: int = 0, axis: int = -1, **_: Any) -> Findings:
    if not _is_axis(axis, x):
        rank = len(x.shape)
        yield f"Cannot compute BaseSortOp on axis {axis} when input rank is {rank}, invalid BaseSortOp {op.short}."
    if (count := given.const.item() if given else k) > x.shape[axis]:
        yield f"Cannot take top-{count} on dim of size {x.shape[axis]}, invalid Op {op.short}"


@rule("Split")
def split(op: Op, x: Value, axis: int = 0, split: Sequence[int] = ()) -> Findings:
    if split and len(split) != len(op.node.output):
        yield "Number of outputs does not match number of requested splits"
    if not _is_axis(axis, x):
        yield f"Axis {axis} is out of range for tensor with {len(x.shape)} dims"
    if split and sum(split) != x.shape[axis]:
        yield f"splits {spaced(split)} invalid for dimension of size {x.shape[axis]}"
    if not split and x.shape[axis] % len(op.node.output):
        name = op.node.input[0]
        yield f"Tensor {name} ({spaced(x.shape)}) may not be split into equally sized parts along axis {axis}"


@rule("Transpose")
def transpose(op: Op, x: Value, perm: Sequence[int] = ()) -> Findings:
    if perm and len(perm) != len(x.shape):
        yield (
            f"Rank of permutation tensor {spaced(perm)}, rank {len(perm)} must be equal to rank of input tensor, "
            f"shape {spaced(x.shape)}, rank {len(x.shape)}."
        )


@rule("Reverse")
def reverse(op: Op, x: Value, dimensions: Sequence[int]) -> Findings:
    for axis in dimensions:
        if not _is_axis(axis, x):
            yield f"ReverseOp '{op.short}' invalid dimension '{axis}' for input tensor of rank {len(x.shape)}"
        if dimensions.count(axis) > 1:
            yield f"Dimension {axis} appears multiple times in the list of dimensions of ReverseOp '{op.short}'"


@rule("Expand")
def expand(op: Op, x: Value, shape: Any) -> Findings:
    if any(_aligned(op, x.shape, shape.const.tolist())):
        yield "Expand shape constraint: corresponding dimensions must have the same value or one of them must be 1"


@rule("CumSum")
def cumulative_sum(op: Op, x: Value, axis: Any, **flags: int) -> Findings:
    yield from (f"CumSum op, '{name}' attributes must be 0 or 1." for name, flag in flags.items() if flag not in (0, 1))
    if axis.size != 1:
        yield "CumSum op, 'axis' tensor must have one element."
    if not _is_axis(axis.const.item(), x):
        yield "CumSumOpx op, 'axis' value out of range."


@rule("Bucketize")
def bucketize(op: Op, x: Value, boundaries: Value, **_: Any) -> Findings:
    if (rank := len(boundaries.shape)) != 1:
        yield f"BucketizeOp::setup The boundaries tensor is not a 1-D tensor. The boundaries tensor rank = {rank}."


@rule("LRN")
def response_norm(op: Op, x: Value, size: int, **_: Any) -> Findings:
    if size < 1:
        yield f"LRN requires size to be >= 1. size is {size}"
