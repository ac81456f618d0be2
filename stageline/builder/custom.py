"""Operators and gradients that users register."""

import re
from collections.abc import Callable, Sequence
from typing import Any

import onnx

from stageline.builder.emitter import Emitter
from stageline.ir.errors import Error
from stageline.ir.graph import Graph, Role, Value
from stageline.ir.operators import DOMAIN, WITH_GRADIENT
from stageline.ops.tables import CUSTOM_GRADIENTS, CUSTOM_OPERATORS, DEFINITIONS, SIGNATURES, Types
from stageline.ops.tensor import Tensor

_OPSET = 23  # in which a definition is tried out, for the types of its results


def register_operator(
    name: str, definition: Callable[..., Any] | None = None, gradient: Callable[..., Any] | None = None
) -> Callable[..., Any]:
    """Teaches this process an operator, or a gradient for one. Returns a function that applies it to tensors.

    `definition(*inputs, **attributes)` computes the outputs of "domain.Name" from a builder's tensors.
    `gradient(dy, y, *inputs, **attributes)` gives the gradient of each input, or None for one that has none. For
    several outputs, `dy` and `y` are tuples. Without `gradient`, the definition's own is used.
    """
    standard = isinstance(name, str) and onnx.defs.has(name)
    if not standard and not (isinstance(name, str) and re.fullmatch(r"[\w.-]+\.\w+", name)):
        raise Error(f"An operator's name is that of a standard one, or else 'domain.Name', not {name!r}.")
    if name.startswith(f"{DOMAIN}.") or (standard and definition):
        raise Error(f"{name} is already defined. Put your operator in a domain of your own, such as 'mine.Name'.")
    if not (definition or gradient) or not all(callable(x) for x in (definition, gradient) if x is not None):
        raise Error(f"To register {name}, give a function for its definition, its gradient or both.")
    CUSTOM_GRADIENTS.pop(name, None)
    if gradient:
        CUSTOM_GRADIENTS[name] = gradient
    if definition:
        CUSTOM_OPERATORS[name] = DEFINITIONS[name] = _checked(name, definition)
        SIGNATURES[name] = _signature(name)

    def apply(*inputs: Any, **attrs: Any) -> Any:
        first = next((x for x in inputs if isinstance(x, Tensor)), None)
        if first is None:
            raise Error(f"{name} needs a tensor of a builder among its inputs.")
        return first.builder.call(name, *inputs, **attrs)

    return apply


def _checked(name: str, definition: Callable[..., Any]) -> Callable[..., Any]:
    def define(*inputs: Any, **attrs: Any) -> Any:
        try:
            results = definition(*inputs, **attrs)
        except TypeError as error:
            raise Error(f"The definition of {name} cannot take this node's inputs and attributes: {error}") from error
        if not all(isinstance(x, Tensor) for x in (results if isinstance(results, tuple | list) else [results])):
            raise Error(f"The definition of {name} must return a tensor or a tuple of them, not {results!r}.")
        return results

    return define


def _signature(name: str) -> Callable[..., Types]:
    def signature(*inputs: Value | None, **attrs: Any) -> Types:
        b = Emitter(Graph(_OPSET))
        formals = [x and b.declare(f"x{i}", x.dtype, x.shape, Role.FEED) for i, x in enumerate(inputs)]
        results = DEFINITIONS[name](*formals, **attrs)
        return [(x.dtype, x.shape) for x in ([results] if isinstance(results, Tensor) else results)]

    return signature


def with_gradient(op: str, results: Sequence[Any], inputs: Sequence[Any], attrs: dict[str, Any]) -> Sequence[Tensor]:
    """The results, with the gradient that was registered for the operator which made them from `inputs`."""
    if not all(x is None or (isinstance(x, Tensor) and not x.value.opaque) for x in (*results, *inputs)):
        raise Error(f"{op} has a registered gradient, so the shapes of its tensors must not depend on the data.")
    options = {"of": op, "results": len(results), "attributes": tuple(attrs.items())}
    return results[0].builder.emit(WITH_GRADIENT, [*results, *inputs], options)
