"""The gradients that users register."""

from typing import Any

from stageline.builder.custom import CUSTOM_GRADIENTS
from stageline.builder.tensor import Tensor
from stageline.compiler.gradients.tables import gradient
from stageline.compiler.simplify import full
from stageline.ir.errors import Error
from stageline.ir.operators import WITH_GRADIENT, stretches


@gradient(WITH_GRADIENT)
def registered(dy: Any, y: Any, *tensors: Any, of: str, results: int, attributes: Any) -> list[Tensor | None]:
    inputs = tensors[results:]
    if results > 1:
        dy, y = tuple(full(each, 0) if d is None else d for d, each in zip(dy, y, strict=True)), tuple(y)
    try:
        given = CUSTOM_GRADIENTS[of](dy, y, *inputs, **dict(attributes))
    except TypeError as error:
        raise Error(f"The gradient of {of} cannot take this node's inputs and attributes: {error}") from error
    given = given if isinstance(given, tuple | list) else [given]
    if len(given) > len(inputs):
        raise Error(f"The gradient of {of} gave {len(given)} results for {len(inputs)} inputs.")
    for dx, x in zip(given, inputs, strict=False):
        fits = isinstance(dx, Tensor) and x is not None and dx.dtype == x.dtype
        if dx is not None and not (fits and (stretches(x.shape, dx.shape) or stretches(dx.shape, x.shape))):
            raise Error(f"The gradient of {of} gave {dx!r} for the input {x!r}. It must have that type and shape.")
    return [*[None] * results, *given]
