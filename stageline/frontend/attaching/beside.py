"""Adapters on quantised matrices. They cannot be added into those, so they stay beside the products, in exports too."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import onnx
from onnx import helper

from stageline.frontend.records.attachments import Adapter
from stageline.frontend.weights.naming import guessed_name
from stageline.ir import protos

_SUFFIX = re.compile(r"((_Transposed)?_quantized|_Q\d|_DQ_Q\d|\.qweight)$")


class Product(NamedTuple):
    """`last` gives the float result of multiplying the float tensor `x` by a matrix of this shape."""

    codes: str
    x: str
    last: onnx.NodeProto
    shape: tuple[int, int]
    dtype: np.dtype


def quantised_products(nodes: Sequence[onnx.NodeProto], arrays: Mapping[str, np.ndarray]) -> dict[str, list[Product]]:
    """By the name of their codes."""
    makers, found = {name: node for node in nodes for name in node.output}, defaultdict(list)
    for node in nodes:
        for product in _ending_in(node, makers, arrays):
            found[product.codes].append(product)
    return dict(found)


def _ending_in(
    node: onnx.NodeProto, makers: Mapping[str, onnx.NodeProto], arrays: Mapping[str, np.ndarray]
) -> Iterator[Product]:
    def behind(reader: onnx.NodeProto | None, position: int, op: str) -> onnx.NodeProto | None:
        maker = makers.get(reader.input[position]) if reader and position < len(reader.input) else None
        return maker if maker and maker.op_type == op else None

    def product(x: str, codes: str, scales: str = "", shape: Sequence[int] = (), turned: int = 0) -> list[Product]:
        if codes not in arrays or len(shape := shape or arrays[codes].shape) != 2:
            return []
        dtype = arrays[scales].dtype if scales in arrays else np.dtype(np.float32)
        return [Product(codes, x, node, (shape[turned], shape[1 - turned]), dtype)]

    op, attrs = node.op_type, {x.name: x.i for x in node.attribute}
    if op in ("MatMulNBits", "DynamicQuantizeMatMul") and len(node.input) > 2:
        yield from product(node.input[0], node.input[1], node.input[2], [attrs[x] for x in "KN" if x in attrs])
    if op == "MatMulIntegerToFloat" and (rounding := behind(node, 0, "DynamicQuantizeLinear")):
        yield from product(rounding.input[0], node.input[1])
    if op in ("MatMul", "Gemm") and not attrs.get("transA") and (weight := behind(node, 1, "DequantizeLinear")):
        yield from product(node.input[0], weight.input[0], weight.input[1], turned=int(bool(attrs.get("transB"))))
    for position in range(2) if op == "Mul" else ():
        whole = behind(behind(node, position, "Cast"), 0, "MatMulInteger")
        if whole and (rounding := behind(whole, 0, "DynamicQuantizeLinear")):
            yield from product(rounding.input[0], whole.input[1])


def names_of(products: Mapping[str, Sequence[Product]], nodes: Sequence[onnx.NodeProto]) -> dict[str, list[str]]:
    """All that a glob may match: the codes' name, the float matrix's, its module's for it, and the products'."""
    readers = protos.readers(nodes)
    return {
        codes: [
            *(codes, _SUFFIX.sub("", codes)),
            *(name for x in each for name in (guessed_name(codes, x.last, readers), x.last.name) if name),
        ]
        for codes, each in products.items()
    }


def add_beside(
    graph: onnx.GraphProto, adapter: Adapter, product: Product, fresh_name: Callable[[str], str]
) -> list[onnx.NodeProto]:
    """Puts two thin products beside the quantised one, in any opset. Returns that one's node and the new ones."""
    result, position = product.last.output[0], [node.output[0] for node in graph.node].index(product.last.output[0])
    plain, scale, thin, scaled, change = (fresh_name(f"{adapter.weight}/lora") for _ in range(5))
    added = [
        helper.make_node(
            "Constant", [], [scale], value=onnx.numpy_helper.from_array(np.array(adapter.scale, product.dtype))
        ),
        helper.make_node("MatMul", [product.x, adapter.left], [thin]),
        helper.make_node("Mul", [thin, scale], [scaled]),
        helper.make_node("MatMul", [scaled, adapter.right], [change]),
        helper.make_node("Add", [plain, change], [result]),
    ]
    graph.node[position].output[0] = plain
    for offset, node in enumerate(added, position + 1):
        graph.node.insert(offset, node)
    return list(graph.node[position : position + 1 + len(added)])
