"""A subgraph as the body of a node. A tensor that it takes from its parent is one of its inputs, as in PopART."""

from collections.abc import Callable

import onnx

from stageline.ir.errors import Error


def fit_body(op: str, body: onnx.GraphProto, arguments: int, is_outer: Callable[[str], bool]) -> None:
    """The node may pass such a tensor, or else the body reads it where it is."""
    stored = {tensor.name for tensor in body.initializer}
    if op == "If" or len(body.input) - len(stored) > arguments:
        own = [value for value in body.input if value.HasField("type") or not is_outer(value.name)]
        body.ClearField("input")
        body.input.extend(own)


def check_call(name: str, callee: onnx.GraphProto, inputs: int, outputs: int) -> None:
    formals = len(callee.input) - len(callee.initializer)
    for side, given, wanted in (("input", inputs, formals), ("output", outputs, len(callee.output))):
        if given != wanted:
            raise Error(
                f"For CallOp '{name}', number of {side}s ({given}) does not match that of the callee subgraph "
                f"({wanted})"
            )
