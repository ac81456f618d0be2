"""The public builder."""

import zlib
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import onnx

from stageline.builder import writer
from stageline.builder.emitter import Emitter, as_array
from stageline.builder.initializers import Initializer
from stageline.ir import protos
from stageline.ir.dtypes import as_dtype, is_float
from stageline.ir.errors import Error, unknown, whole_number
from stageline.ir.graph import Graph, Place, Role, Shape, Value
from stageline.ir.meshes import Mesh, Sharding, checked_constraint, checked_mesh, write_sharding
from stageline.ir.operators import ATTENTION, CHECKPOINT, DETACH
from stageline.ir.parts import Constraint
from stageline.ops.tables import DEFINITIONS
from stageline.ops.tensor import Tensor

DEFAULT_OPSET = 23
NEWEST_OPSET = 28  # that ONNX Runtime runs


class Hollow(dict[str, Any]):
    """As a builder's `weights`, it leaves every parameter without content: the model can be planned, but not run."""


class Builder(Emitter):
    """Writes an ONNX model, checking types and shapes at each call.

    `parameter` takes a weight's content from `weights` if its full name is there, and otherwise draws it from `seed`.
    """

    def __init__(
        self,
        opset: int = DEFAULT_OPSET,
        *,
        seed: int = 0,
        weights: Mapping[str, Any] | None = None,
        mesh: Mesh | None = None,
    ) -> None:
        if not isinstance(weights, Mapping | None):
            raise Error(f"weights must be a dict of name to array, not {type(weights).__name__}.")
        if whole_number("opset", opset, least=7) > min(NEWEST_OPSET, onnx.defs.onnx_opset_version()):
            raise Error(f"Opset {opset} is newer than onnx and ONNX Runtime both support.")
        super().__init__(Graph(opset))
        self._seed, self._given = whole_number("seed", seed, least=0), {} if weights is None else weights
        self._prefix, self._numbers = "", Counter[str]()
        self._nested, self._sharding = 0, Sharding(checked_mesh({} if mesh is None else mesh))
        self._weights: dict[str, np.ndarray | None] = {}
        self._visible: dict[str, Value] = {}

    def input(self, name: str, dtype: Any, shape: Sequence[int | str | None]) -> Tensor:
        """A tensor that is fed at run time. A size may be a name, to be fixed by the feeds."""
        return self.declare(self._scoped(name), as_dtype(dtype), _shape(name, shape), Role.FEED)

    def weight(self, name: str, initial: Any) -> Tensor:
        """A trainable parameter. To tie weights, use the returned tensor in several places."""
        array = as_array(initial).copy()
        if not is_float(array.dtype):
            raise Error(f"The weight {name!r} is {array.dtype}, but only floats can be trained. Use `constant`.")
        weight = self.declare(self._scoped(name), array.dtype, array.shape, Role.WEIGHT)
        self._weights[weight.name] = array
        return weight

    def parameter(self, name: str, shape: Sequence[int], init: Initializer, dtype: Any = "float32") -> Tensor:
        """The weight of this name in this scope, made on first use. Its content depends on no other weight's."""
        full = self._scoped(name)
        sizes = tuple(whole_number(f"Each size of {full!r}", size, least=0) for size in _shape(full, shape))
        if not callable(init):
            raise Error(f"The initialiser of {full!r} must be one of sl.init, such as sl.init.normal(), not {init!r}.")
        if full not in self._weights and isinstance(self._given, Hollow):
            self._weights[self.declare(full, as_dtype(dtype), sizes, Role.WEIGHT).name] = None
        if full not in self._weights:
            random = np.random.default_rng([self._seed, zlib.crc32(full.encode())])
            self.weight(name, as_array(self._given[full] if full in self._given else init(sizes, random), dtype))
        weight = self.graph.inputs[full]
        if (weight.dtype, weight.shape) != (as_dtype(dtype), sizes):
            raise Error(f"The weight {weight} is wanted here as {as_dtype(dtype)} of shape {list(sizes)}.")
        return self.tensor(weight)

    def numbered(self, kind: str) -> str:
        """`kind`, then `kind_1` and so on, counted since the scope was opened."""
        self._numbers[kind] += 1
        return f"{kind}_{self._numbers[kind] - 1}".removesuffix("_0")

    def constant(self, content: Any, dtype: Any = None) -> Tensor:
        """A fixed tensor. Python floats become float32 unless `dtype` says otherwise."""
        return super().constant(as_array(content, dtype).copy())

    @contextmanager
    def scope(self, name: str) -> Iterator[None]:
        """Names made inside start with `name/`."""
        outer = self._prefix, self._numbers
        self._prefix, self._numbers = self._scoped(name) + "/", Counter()
        try:
            yield
        finally:
            self._prefix, self._numbers = outer

    @contextmanager
    def place(self, stage: int | None = None, device: int | None = None) -> Iterator[None]:
        """Nodes made inside belong to this pipeline stage and device. What is left out is inherited."""
        given = {"stage": stage, "device": device}
        changes: Any = {key: whole_number(key, number, least=0) for key, number in given.items() if number is not None}
        if any(number >= 2**31 - 1 for number in changes.values()):
            raise Error(f"{changes} is too large for ONNX to store.")
        with self.at(replace(self.current_place, **changes), self._origin):
            yield

    def shard(self, x: Tensor, **axes: int | str) -> Tensor:
        """Says how x lies along axes of the builder's mesh: split along a dimension, "broadcast" or "partial"."""
        constraints = {axis: checked_constraint(self._annotated(x), constraint) for axis, constraint in axes.items()}
        for axis, constraint in constraints.items():
            if axis not in self._sharding.mesh:
                raise unknown("axis of the builder's mesh", axis, self._sharding.mesh)
            if isinstance(constraint, int) and not -x.ndim <= constraint < x.ndim:
                raise Error(f"{x.value} has no dimension {constraint} to split over {axis!r}.")
        positive: dict[str, Constraint] = {
            axis: w % x.ndim if isinstance(w, int) else w for axis, w in constraints.items()
        }
        self._sharding.tensors.setdefault(self._annotated(x), {}).update(positive)
        return x

    def name_axes(self, x: Tensor, *names: str | None) -> Tensor:
        """Gives each axis of x a logical name, or None, by which a session's `sharding` can split it."""
        name = self._annotated(x)
        if len(names) != x.ndim or not all(isinstance(each, str | None) for each in names):
            raise Error(f"{x.value} needs a name or None for each of its {x.ndim} axes, not {list(names)}.")
        self._sharding.names[name] = list(names)
        return x

    def _annotated(self, x: Tensor) -> str:
        if not isinstance(x, Tensor) or x.builder is not self or self._nested:
            raise Error(f"Only a tensor of this builder, outside any subgraph, can be annotated. {x!r} is none.")
        return x.name

    def attention(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        *,
        heads: int,
        bias: Tensor | None = None,
        segments: Tensor | None = None,
        causal: bool = False,
        scale: float | None = None,
        dropout: float = 0.0,
        window: int | None = None,
        name: str | None = None,
    ) -> Tensor:
        """Multi-head attention over [batch, length, heads * size] tensors: dropout(softmax(scale q k' + bias)) v.

        `bias` broadcasts to [batch, heads, queries, keys]. With `segments`, integers shaped [batch, length], a
        position sees only those with its own number, which is how sequences are packed. With `causal` it sees no
        later position, and with a `window` only those that are fewer than so many places away. `scale` defaults to
        size ** -0.5. A query that sees nothing gives zeros.
        """
        if self.graph.opset < 18:
            raise Error("Attention needs Builder(opset=18) or later.")
        if not isinstance(dropout, int | float | np.floating) or not 0 <= dropout < 1:
            raise Error(f"dropout must be at least 0 and below 1, not {dropout!r}.")
        attrs: dict[str, Any] = {"heads": whole_number("heads", heads), "causal": int(causal), "ratio": float(dropout)}
        if scale is not None:
            attrs["scale"] = float(scale)
        if window is not None:
            attrs["window"] = whole_number("window", window)
        if self._nested:  # a subgraph is kept as a finished message, in standard operators only
            return DEFINITIONS[ATTENTION](query, key, value, bias, segments, **attrs)
        return self.call(ATTENTION, query, key, value, bias, segments, name=name, **attrs)

    def detach(self, x: Tensor) -> Tensor:
        """`x`, but no gradient flows back through it."""
        return x if self._nested else self.call(DETACH, x)

    def checkpoint(self, x: Tensor) -> Tensor:
        """`x`, which a recomputing stage keeps for its backward pass. What lies between such marks is made again."""
        return x if self._nested else self.call(CHECKPOINT, x)

    def subgraph(self, body: Callable[..., Any], inputs: Sequence[tuple[Any, Sequence[Any]]] = ()) -> onnx.GraphProto:
        """A branch or body for If, Loop and Scan: what `body` makes of tensors with these (dtype, shape) pairs.

        `body` returns a tensor or several, and may use any tensor made before.
        """
        outer, self.graph.nodes = self.graph.nodes, []
        self._nested += 1
        try:
            with self.at(Place(), self._origin):
                formals = [Value(self.graph.fresh_name("body"), as_dtype(t), _shape("body", s)) for t, s in inputs]
                results = body(*map(self.tensor, formals))
                outputs = [self.op.Identity(x).value for x in ([results] if isinstance(results, Tensor) else results)]
            return writer.write_graph(self.graph, formals, {value.name: value for value in outputs}, nested=True)
        finally:
            self.graph.nodes = outer
            self._nested -= 1

    def model(self, outputs: Mapping[str, Tensor] | Sequence[Tensor] | Tensor) -> onnx.ModelProto:
        """The model so far, with these outputs. A dict gives them names."""
        if not isinstance(outputs, Mapping):
            tensors = outputs if isinstance(outputs, Sequence) else [outputs]
            outputs = {getattr(tensor, "name", "?"): tensor for tensor in tensors}
        if not outputs:
            raise Error("A model needs at least one output.")
        for name, tensor in outputs.items():
            if not isinstance(tensor, Tensor) or tensor.builder is not self:
                raise Error(f"The output {name!r} must be a tensor of this builder, not {tensor!r}.")
            if not isinstance(name, str) or not name or (name != tensor.name and name in self.graph.names):
                raise Error(f"An output needs a name that no other tensor has, not {name!r}.")
        model = writer.write_model(self.graph, self._weights, {name: x.value for name, x in outputs.items()})
        write_sharding(model, self._sharding)
        return model

    def tensor(self, value: Value) -> Tensor:
        self._visible[value.name] = value
        return super().tensor(value)

    def call(self, op: str, *inputs: Any, name: str | None = None, outputs: int | None = None, **attrs: Any) -> Any:
        bodies = [item for item in attrs.values() if isinstance(item, onnx.GraphProto)]
        wanted = [free for body in bodies for free in protos.free_names(body)]
        if missing := [free for free in wanted if free not in self._visible]:
            raise Error(f"A subgraph of {op} reads {missing[0]!r}, which this builder has not made.")
        captured = {free: self._visible[free] for free in wanted}
        results = self.emit(op, inputs, attrs, count=outputs, name=name, captured=captured)
        return results[0] if len(results) == 1 else results

    def _label(self, op: str, name: str | None) -> str:
        return self._claim(self._scoped(name)) if name else self.graph.fresh_name(self._scoped(op.rpartition(".")[2]))

    def _scoped(self, name: str) -> str:
        if not isinstance(name, str) or not name:
            raise Error(f"A name must be a non-empty string, not {name!r}.")
        return self._prefix + name


def _shape(name: str, sizes: Sequence[Any]) -> Shape:
    if isinstance(sizes, str) or not isinstance(sizes, Sequence):
        raise Error(f"The shape of {name!r} must be a list of sizes, not {sizes!r}.")
    label = f"Each size of {name!r} that is not a name"
    return tuple(size if size is None or isinstance(size, str) else whole_number(label, size, 0) for size in sizes)
