"""The one place where nodes are made. It infers types at once, and stamps each node with its name and place."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from stageline.builder import schemas
from stageline.builder.shaping import result_types
from stageline.ir.dtypes import FLOAT32, INT64, as_dtype, as_numpy, convert
from stageline.ir.errors import Error, unknown, whole_number
from stageline.ir.graph import Graph, Node, Place, Role, Shape, Value, describe
from stageline.ir.sizes import Closed, Size, is_open
from stageline.ops.tensor import Tensor


class Emitter:
    """Appends nodes to a graph."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.op = Operators(self)
        self.current_place = Place()
        self._origin = ""

    @contextmanager
    def at(self, place: Place, origin: str) -> Iterator[None]:
        """Nodes made inside go to `place`, and are named after the user's node `origin`."""
        outer = self.current_place, self._origin
        self.current_place, self._origin = place, origin
        try:
            yield
        except Closed as closed:
            closed.node = closed.node or origin
            raise
        finally:
            self.current_place, self._origin = outer

    def tensor(self, value: Value) -> Tensor:
        return Tensor(self, value)

    def declare(self, name: str, dtype: np.dtype, shape: Shape, role: Role) -> Tensor:
        """A new input of the graph."""
        value = Value(self._claim(name), dtype, shape, role)
        self.graph.inputs[name] = value
        return self.tensor(value)

    def constant(self, content: Any, dtype: Any = None) -> Tensor:
        """A fixed tensor. Python floats become float32 unless `dtype` says otherwise."""
        if _holds_sizes(content):
            array, dtype = np.asarray(content, object), as_dtype(dtype or INT64)
        else:
            array = as_array(content, dtype)
            dtype = array.dtype
        return self.tensor(Value(self.graph.fresh_name("constant"), dtype, array.shape, Role.CONSTANT, const=array))

    def call(self, op: str, *inputs: Any, name: str | None = None, outputs: int | None = None, **attrs: Any) -> Any:
        """Applies an operator. Gives its one output, or a tuple of them."""
        results = self.emit(op, inputs, attrs, count=outputs, name=name)
        return results[0] if len(results) == 1 else results

    def emit(
        self,
        op: str,
        inputs: Sequence[Any],
        attrs: dict[str, Any],
        *,
        count: int | None = None,
        name: str | None = None,
        captured: dict[str, Value] | None = None,
    ) -> tuple[Tensor, ...]:
        label = self._label(op, name)
        origin, opset, captured = self._origin or label, self.graph.opset, captured or {}
        try:
            values = self._operands(op, inputs)
            if "." not in op:
                attrs = {key: schemas.attribute(op, opset, key, v) for key, v in attrs.items() if v is not None}
                attrs = schemas.needed_defaults(op, opset) | attrs
                count = schemas.output_count(op, opset, values, attrs) if count is None else count
                whole_number("outputs", count)
            node = Node(op, (*values, *captured.values()), (), attrs, origin, self.current_place, tuple(captured))
            node.domains = self.graph.domains
            node.outputs = tuple(result_types(node, count or 0, opset))
        except Error as error:
            del self.graph.names[label]
            raise Error(f"{describe(origin, op, self.current_place)}: {error}") from None
        for number, value in enumerate(node.outputs):
            value.name, value.producer = self.graph.fresh_name(f"{label}:{number}") if number else label, node
        return tuple(map(self.tensor, self._append(node)))

    def _append(self, node: Node) -> Sequence[Value]:
        self.graph.nodes.append(node)
        return node.outputs

    def _label(self, op: str, name: str | None) -> str:
        """An unused name for a node's first output."""
        return self.graph.fresh_name(name or f"{self._origin}/{op.rpartition('.')[2]}")

    def _claim(self, name: str) -> str:
        if not isinstance(name, str) or not name:
            raise Error(f"A name must be a non-empty string, not {name!r}.")
        if name in self.graph.names:
            raise Error(f"The name {name!r} is taken. Choose another, or open a scope.")
        return self.graph.fresh_name(name)

    def _operands(self, op: str, inputs: Sequence[Any]) -> list[Value | None]:
        """The inputs as values, with arrays and Python literals turned into constants."""
        if any(isinstance(item, Tensor) and item.builder.graph is not self.graph for item in inputs):
            raise Error("one of its inputs belongs to another builder.")
        values = [item.value if isinstance(item, Tensor) else None for item in inputs]
        for position, item in enumerate(inputs):
            if item is not None and not isinstance(item, Tensor):
                literal, opset = np.zeros((), INT64) if _holds_sizes(item) else as_array(item), self.graph.opset
                dtype = None if "." in op else schemas.literal_type(op, opset, position, literal, values)
                values[position] = self.constant(item, dtype).value
        while values and values[-1] is None:
            values.pop()
        return values


class Operators:
    """`b.op.Name(*inputs, **attributes)` for every standard ONNX operator.

    An input is a tensor, an array, a Python literal, or None to skip an optional one. `name=` names the first
    output, and `outputs=` asks for optional outputs as well.
    """

    def __init__(self, emitter: Emitter) -> None:
        self._emitter = emitter

    def __getattr__(self, op: str) -> Callable[..., Any]:
        if op.startswith("_"):
            raise AttributeError(op)
        if op not in schemas.operator_names():
            raise UnknownOperator(str(unknown("standard ONNX operator", op, schemas.operator_names())))
        return functools.partial(self._emitter.call, op)

    def __dir__(self) -> list[str]:
        return sorted(schemas.operator_names())


class UnknownOperator(Error, AttributeError):
    """Also an AttributeError, so that `hasattr(b.op, name)` works."""


def _holds_sizes(content: Any) -> bool:
    if isinstance(content, np.ndarray):
        return content.dtype.hasobject and is_open(content.flat)
    return is_open(content) if isinstance(content, list | tuple) else isinstance(content, Size)


def as_array(content: Any, dtype: Any = None) -> np.ndarray:
    """`content` as an array of an ONNX type. Python floats are float32 by default."""
    try:
        array = as_numpy(content)
    except ValueError as error:
        raise Error(f"cannot be read as an array: {error}") from None
    if array.dtype == object and not all(isinstance(item, str | bytes) for item in array.flat):
        raise Error(f"expected a tensor, an array or numbers, not {content!r}. Pass several tensors one by one.")
    if dtype is None:
        literal = array.dtype.kind == "f" and not hasattr(content, "dtype")
        dtype = FLOAT32 if literal else array.dtype
    converted = convert(array, as_dtype(dtype))
    if converted is None:
        raise Error(f"{np.array2string(array, threshold=8)} cannot be held by {as_dtype(dtype)}. Cast one side first.")
    return converted
