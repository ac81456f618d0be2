"""`builder.aiOnnx`: a method for each standard operator, whose signature follows from its schema."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np
import onnx
from onnx.defs import OpSchema

from stageline.compat.popart.errors import translated
from stageline.compat.popart.tensors import dtype_of
from stageline.frontend.dialects import popart_files
from stageline.ir.dtypes import onnx_type
from stageline.ir.errors import Error

VERSIONS = range(6, 12)
_LOGICAL = ("And", "Or", "Not", "Xor", "If")
_NAMING = ("debugPrefix", "debugName", "debug_context", "name")
_NOT_OFFERED = ("auto_pad", "consumed_inputs")


@functools.cache
def _schemas(version: int, domain: str) -> dict[str, OpSchema]:
    names = {
        x.name for x in onnx.defs.get_all_schemas_with_history() if x.domain == domain and x.since_version <= version
    }
    return {
        f"logical_{x}".lower() if x in _LOGICAL else x.lower(): onnx.defs.get_schema(x, version, domain) for x in names
    }


def _signature(schema: OpSchema) -> inspect.Signature:
    """Inputs, the number of outputs if that is open, required attributes, the others, and a name for the node."""
    attributes = sorted((not x.required, name) for name, x in schema.attributes.items() if name not in _NOT_OFFERED)
    listed = [(False, "args")] * bool(schema.inputs) + [(False, "num_outputs")] * (
        schema.min_output != schema.max_output
    )
    kind, empty = inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.empty
    names = [*listed, *attributes, (True, "debugContext")]
    return inspect.Signature(
        [inspect.Parameter(name, kind, default=None if optional else empty) for optional, name in names]
    )


class NodeWriter(Protocol):
    """What an opset needs of the builder that it belongs to."""

    @property
    def aiOnnx(self) -> AiOnnx: ...

    def getTensorShape(self, id: str, /) -> list[int]: ...

    def getTensorDataType(self, id: str, /) -> Any: ...

    def getInputTensorIds(self) -> list[str]: ...

    def isInitializer(self, id: str, /) -> bool: ...

    def add_node(
        self,
        op: str,
        inputs: Sequence[str],
        attributes: Sequence[onnx.AttributeProto],
        count: int,
        name: Any,
        domain: str = "",
    ) -> list[str]: ...


class AiOnnx:
    def __init__(self, builder: NodeWriter, version: int, domain: str = "") -> None:
        self._builder, self.version, self._domain = builder, version, domain

    def __str__(self) -> str:
        return f"AiOnnx{'Ml' * bool(self._domain)}{self.version}"

    def __dir__(self) -> list[str]:
        return sorted(_schemas(self.version, self._domain))

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name.startswith("_") or name not in _schemas(self.version, self._domain):
            raise AttributeError(f"Opset {self.__dict__.get('version')} has no operator {name!r}.")
        return translated(functools.partial(self._apply, _schemas(self.version, self._domain)[name]))

    def _apply(self, schema: OpSchema, /, *arguments: Any, **keywords: Any) -> Any:
        hidden = {name: keywords.pop(name) for name in _NOT_OFFERED if name in keywords and name in schema.attributes}
        given = dict(_signature(schema).bind(*arguments, **renamed(keywords)).arguments)
        inputs, name, count = list(given.pop("args", ())), given.pop("debugContext", ""), given.pop("num_outputs", None)
        check_count(schema.name, inputs, schema.min_input, schema.max_input)
        if count is not None and not schema.min_output <= count <= schema.max_output:
            raise Error(f"{schema.name} has invalid number of outputs {count}.")
        attributes = [_attribute(schema, key, x) for key, x in (given | hidden).items() if _is_given(schema, key, x)]
        outputs = self._builder.add_node(
            schema.name, inputs, attributes, count or schema.min_output, name, self._domain
        )
        return outputs[0] if count is None and len(outputs) == 1 else outputs

    @translated
    def constant(self, value: Any, *rest: Any, is_value_sparse: bool = False, **keywords: Any) -> str:
        if is_value_sparse or any(x is True for x in rest):
            raise Error("Attributes of type `sparse_tensor' are currently not supported.")
        name = next((x for x in rest if not isinstance(x, bool)), renamed(keywords).get("debugContext", ""))
        content = onnx.helper.make_attribute("value", popart_files.stored(np.asarray(value)))
        return self._builder.add_node("Constant", [], [content], 1, name)[0]


def check_count(op: str, inputs: Sequence[str], least: int, most: int) -> None:
    if not least <= len(inputs) <= most:
        limit = most if most < 2**30 else "inf"
        raise Error(f"{op} has invalid number of inputs {len(inputs)}. Must be between {least}..{limit}")


def renamed(keywords: dict[str, Any]) -> dict[str, Any]:
    """A node's name has had several keywords."""
    return {"debugContext" if key in _NAMING else key: value for key, value in keywords.items()}


def _kind(schema: OpSchema, name: str) -> str:
    declared: Any = schema.attributes[name]
    return declared.type.name


def _is_given(schema: OpSchema, name: str, value: Any) -> bool:
    """An empty list stands for an optional one that is left out."""
    empty = isinstance(value, list | tuple | np.ndarray) and _kind(schema, name) != "TENSOR" and not len(value)
    return value is not None and (schema.attributes[name].required or not empty)


def _attribute(schema: OpSchema, name: str, value: Any) -> onnx.AttributeProto:
    kind = _kind(schema, name)
    readers: dict[str, Callable[[Any], Any]] = {
        "INT": lambda x: (
            int(x)
            if isinstance(x, int | np.integer | np.bool_) or name not in ("to", "dtype")
            else onnx_type(dtype_of(x))
        ),
        "INTS": lambda x: list(map(int, x)),
        "FLOAT": float,
        "FLOATS": lambda x: list(map(float, x)),
        "TENSOR": lambda x: popart_files.stored(np.asarray(x)),
        "GRAPH": lambda x: x.graph_proto(),
    }
    try:
        content = readers.get(kind, lambda x: x)(value)
        return onnx.helper.make_attribute(name, content, attr_type=onnx.AttributeProto.AttributeType.Value(kind))
    except (TypeError, ValueError, AttributeError):
        raise Error(f"The attribute {name} of {schema.name} must be of kind {kind}, not {value!r}.") from None
