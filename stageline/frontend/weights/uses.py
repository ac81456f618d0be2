"""How a graph uses its stored tensors."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from enum import Enum, auto
from typing import NamedTuple

import numpy as np
import onnx

from stageline.ir import protos

RECURRENT = ("RNN", "GRU", "LSTM")
BIASED = ("Gemm", "Conv", "ConvTranspose")  # their third input is a bias
PRODUCTS = ("MatMul", "Einsum", *BIASED, *RECURRENT)
NORMS = ("BatchNormalization", "GroupNormalization", "InstanceNormalization", "LayerNormalization", "RMSNormalization")
VIEWS = ("Cast", "CastLike", "Expand", "Flatten", "Identity", "Reshape", "Squeeze", "Transpose", "Unsqueeze")
_PASSING = (*VIEWS, "Slice")  # these change no number
_ARITHMETIC = ("Add", "Sub", "Mul", "Div", "Sum", "Max", "Min", "Where", "Pow", "Clip")
_FARTHEST = 256  # nodes that a tensor is followed through
_WIDEST = 8  # branches that are searched around a node


class Kind(Enum):
    MATRIX = auto()  # of a product, a convolution or a lookup
    BIAS = auto()  # of a product or a norm
    GAIN = auto()  # of a norm, or the slope of a PRelu
    STATISTIC = auto()  # subtracted or divided by, as a mean and a deviation are
    ARITHMETIC = auto()  # any other operand of an elementwise operator
    FILLER = auto()  # only there because ONNX's operator needs the input
    OTHER = auto()


LAYER_KINDS = (Kind.MATRIX, Kind.BIAS, Kind.GAIN)


class Use(NamedTuple):
    node: onnx.NodeProto
    position: int
    kind: Kind


class Uses:
    """`nodes` are in running order. Data is whatever is computed from the feeds."""

    def __init__(self, nodes: Sequence[onnx.NodeProto], feeds: Iterable[str], arrays: Mapping[str, np.ndarray]) -> None:
        self.nodes, self.arrays = list(protos.all_nodes(nodes)), arrays
        formals = [x.name for node in self.nodes for body in protos.subgraphs(node) for x in body.input]
        self.data = protos.fed_names(self.nodes, [*feeds, *formals])
        self.readers = protos.readers(self.nodes)
        self.makers = {name: node for node in self.nodes for name in node.output if name}
        self.layers = [node for node in self.nodes if self._is_layer(node)]
        self._after_layers = protos.fed_names(self.nodes, (x for node in self.layers for x in node.output if x))
        self._before_layers = {name for node in self.layers for name in node.input if name}
        for node in reversed(self.nodes):
            if not self._before_layers.isdisjoint(node.output):
                self._before_layers.update(filter(None, node.input))

    def _is_layer(self, node: onnx.NodeProto) -> bool:
        """Whether the node multiplies data by a stored matrix, or looks data up in one."""
        fed = [name in self.data for name in node.input[:2]]
        if node.op_type == "Gather":
            return fed == [False, True] and node.input[0] in self.arrays and self.arrays[node.input[0]].ndim > 1
        return node.op_type in PRODUCTS and any(fed) and not all(fed)

    def is_between_layers(self, node: onnx.NodeProto) -> bool:
        """If not, the node prepares the model's inputs or decodes its outputs."""
        return not self._after_layers.isdisjoint(node.input) and not self._before_layers.isdisjoint(node.output)

    def of(self, name: str) -> list[Use]:
        """Where the stored tensor meets data, after whatever is computed from it alone."""
        return [use for node, position in self.reads(name) for use in self.through(node, position)]

    def reads(self, name: str) -> list[tuple[onnx.NodeProto, int]]:
        return [(node, i) for node in self.readers.get(name, ()) for i, read in enumerate(node.input) if read == name]

    def through(self, node: onnx.NodeProto, position: int) -> Iterator[Use]:
        """The uses that follow from one read of a stored tensor."""
        array, pending, seen = self.arrays[node.input[position]], [(node, position)], set[str]()
        while pending:
            node, position = pending.pop()
            if node.op_type in ("Shape", "Size") or (node.op_type, position) == ("CastLike", 1):
                continue
            kind = self._kind(node, position, array)
            meets_data = not self.data.isdisjoint(node.input) and not (node.op_type in VIEWS and position == 0)
            if meets_data or kind is Kind.STATISTIC or (kind is Kind.ARITHMETIC and array.size == 1):
                yield Use(node, position, kind)
            elif len(seen) > _FARTHEST:
                yield Use(node, position, Kind.OTHER)
            else:
                results = [name for name in node.output if name and name not in seen]
                seen.update(results)
                pending += [read for name in results for read in self.reads(name)]

    def _kind(self, node: onnx.NodeProto, position: int, array: np.ndarray) -> Kind:
        op = node.op_type
        if op in RECURRENT:
            return {1: Kind.MATRIX, 2: Kind.MATRIX, 3: Kind.BIAS}.get(position, Kind.OTHER)
        if op in PRODUCTS or (op, position) == ("Gather", 0):
            return Kind.BIAS if op in BIASED and position == 2 else Kind.MATRIX
        if op in NORMS or op == "PRelu":
            if self._is_group_norm(node):
                return Kind.FILLER
            return {0: Kind.OTHER, 1: Kind.GAIN, 2: Kind.BIAS}.get(position, Kind.STATISTIC)
        if op in ("Sqrt", "Reciprocal") or (op in ("Sub", "Div") and position == 1):
            return Kind.STATISTIC
        if op in ("Add", "Sub", "Mul") and len(node.input) == 2:
            other = node.input[1 - position]
            if array.size > 1 and self.is_normalised(other):
                return Kind.GAIN if op == "Mul" else Kind.BIAS
            if op == "Add" and self._takes_bias(other, array):
                return Kind.BIAS
        return Kind.ARITHMETIC if op in _ARITHMETIC else Kind.OTHER

    def _is_group_norm(self, node: onnx.NodeProto) -> bool:
        """Exporters write it as an instance norm between reshapes, and apply its gain and bias afterwards."""
        if node.op_type != "InstanceNormalization":
            return False
        around = [self.makers.get(node.input[0]), *self.readers.get(node.output[0], ())]
        return len(around) > 1 and all(each and each.op_type == "Reshape" for each in around)

    def _takes_bias(self, name: str, array: np.ndarray) -> bool:
        """Whether `name` is the result of a layer that has no bias yet, and the array could be one."""
        layer = self.maker(name)
        if layer is None or layer.op_type == "Gather" or not self._is_layer(layer) or any(layer.input[2:]):
            return False
        if array.size > 1:
            return array.size == max(array.shape)
        matrix = self.arrays.get(layer.input[1])
        if matrix is None:  # it is computed
            return False
        return matrix.ndim == 1 or 1 in (matrix.shape[:2] if layer.op_type in BIASED else matrix.shape[-1:])

    def is_normalised(self, name: str, steps: int = 3) -> bool:
        """Whether the tensor is data over its deviation, or a product that has that as a factor."""
        node = self.maker(name)
        if node is None or name not in self.data:
            return False
        if node.op_type == "Mul":
            return steps > 0 and any(self.is_normalised(factor, steps - 1) for factor in node.input)
        if node.op_type in ("Div", "Reciprocal"):
            divisor = self.maker(node.input[-1])
            return divisor is not None and divisor.op_type in ("Sqrt", "Pow") and node.input[-1] in self.data
        return node.op_type == "InstanceNormalization"

    def maker(self, name: str) -> onnx.NodeProto | None:
        """The node that computed the tensor's numbers, however they were rearranged or sliced since."""
        node = self.makers.get(name)
        for _ in range(_FARTHEST):
            if node is None or node.op_type not in _PASSING or not node.input:
                break
            node = self.makers.get(node.input[0])
        return node

    def consumers(self, node: onnx.NodeProto) -> list[tuple[onnx.NodeProto, int]]:
        """The reads of the node's result, however it is rearranged or sliced first."""
        found, pending = [], self.reads(node.output[0])
        for _ in range(_FARTHEST):
            if not pending:
                break
            reader, position = pending.pop()
            if reader.op_type not in _PASSING:
                found.append((reader, position))
            elif position == 0:
                pending += self.reads(reader.output[0])
        return found

    def nearby(self, node: onnx.NodeProto, steps: int = 4) -> list[onnx.NodeProto]:
        """The nodes that a few elementwise steps lead to, forwards or backwards."""
        found, reached = {node.output[0]: node}, [node]
        for _ in range(steps):
            before = [self.maker(name) for each in reached for name in each.input if name in self.data]
            after = [reader for each in reached for reader, _ in self.consumers(each)]
            new = {x.output[0]: x for x in (*before, *after) if x is not None and x.output[0] not in found}
            found |= new
            reached = [each for each in new.values() if each.op_type in ("Add", "Mul", "Div", "Pow")][:_WIDEST]
        return list(found.values())[1:]
