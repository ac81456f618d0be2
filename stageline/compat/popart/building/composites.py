"""Graphcore's operators that the builder writes as several others."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from stageline.compat.popart.building.opsets import NodeWriter
from stageline.ir.errors import Error


def convolutions(
    graphcore: Any, b: NodeWriter, args: Sequence[Sequence[str]], given: Mapping[str, Any], name: Any
) -> list[str]:
    """`given` has each kind of parameter for all of the convolutions, or for none."""
    if not args:
        raise Error(f"MultiConvOp '{name}' has no input tensors. Provide at least one set of inputs")
    if min(map(len, args)) < 2:
        raise Error(f"Each convolution of MultiConvOp '{name}' must have at least two inputs - data and weights")
    if max(map(len, args)) > 3:
        raise Error(f"Each convolution of MultiConvOp '{name}' can have at most three inputs - data, weights, and bias")
    for kind, each in given.items():
        if len(each) not in (0, len(args)):
            raise Error(
                f"For MultiConvOp '{name}', number of {kind} parameter sets ({len(each)}) does not match the number "
                f"of input sets ({len(args)})"
            )
    own = ({kind: each[number] for kind, each in given.items() if len(each)} for number in range(len(args)))
    return [_convolution(graphcore, b, inputs, name, **attrs) for inputs, attrs in zip(args, own, strict=True)]


def _convolution(
    graphcore: Any,
    b: NodeWriter,
    inputs: Sequence[str],
    name: Any,
    inDilations: Sequence[int] = (),
    outPads: Sequence[int] = (),
    **attrs: Any,
) -> str:
    x, weight, *bias = filter(None, inputs)
    attrs |= {"group": b.getTensorShape(x)[1] // b.getTensorShape(weight)[1], "debugContext": name}
    if any(step != 1 for step in inDilations):
        x = graphcore.add("Spread", [x], steps=inDilations)
    if not any(outPads):
        return b.aiOnnx.conv([x, weight, *bias], **attrs)
    y = graphcore.add("Spread", [b.aiOnnx.conv([x, weight], **attrs)], pads=outPads)
    by_channel = [-1, *[1] * (len(outPads) // 2)]
    return b.aiOnnx.add([y, graphcore.reshape(bias[0], by_channel)]) if bias else y


def call_on_sequences(
    graphcore: Any,
    b: NodeWriter,
    args: Sequence[str],
    shapes: Sequence[Sequence[int]],
    rows: int,
    batch: int,
    callback: NodeWriter,
) -> str:
    """Unpacks a batch of sequences at a time to the callback's `shapes`, and packs its results in so many `rows`."""

    def zeros(like: str, count: int) -> str:
        return graphcore.init([count, *b.getTensorShape(like)[1:]], b.getTensorDataType(like), 1)

    def places(length: int) -> str:
        return b.aiOnnx.constant(np.arange(batch, dtype=np.uint32) * length)

    result = ""
    for start in range(0, b.getTensorShape(args[1])[0] - batch + 1, batch):

        def part(name: str, start: int = start) -> str:
            return graphcore.slice([name], [start + batch], [start], [0])

        unpacked = []
        for number, shape in enumerate(shapes):
            data, offsets, lengths = args[3 * number : 3 * number + 3]
            length = int(np.prod(shape)) // int(np.prod(b.getTensorShape(data)[1:])) // batch
            operands = [data, zeros(data, batch * length), part(lengths), part(offsets), places(length)]
            unpacked.append(graphcore.reshape(graphcore.sequenceslice(operands), shape))
        (made,) = graphcore.call(unpacked, 1, callback)
        first, second, *rest = b.getTensorShape(made)
        flat = graphcore.reshape(made, [first * second, *rest])
        operands = [flat, result or zeros(flat, rows), part(args[-1]), places(first * second // batch), part(args[-2])]
        result = graphcore.sequenceslice(operands)
    if not result:
        raise Error(f"packedDataBlock has fewer sequences than its callbackBatchSize, {batch}.")
    return result
