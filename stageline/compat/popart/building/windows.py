"""What PopART's builder checks of a convolution or a pooling as it is added."""

from collections.abc import Sequence

import onnx

from stageline.compat.popart.building.inference import is_fixed
from stageline.compat.popart.errors import spaced
from stageline.ir import protos
from stageline.ir.errors import Error
from stageline.ir.graph import Value

WINDOWED = ("Conv", "MaxPool", "AveragePool")


def check_window(op: str, inputs: Sequence[Value | None], attributes: Sequence[onnx.AttributeProto]) -> None:
    attrs = {x.name: protos.attribute_value(x) for x in attributes}
    x, kernel = inputs[0], tuple(attrs.get("kernel_shape", ()))
    if op == "Conv" and (weight := inputs[1]) and is_fixed(weight):
        if kernel and kernel != weight.shape[2:]:
            raise Error(
                f"kernel_shape, {spaced(kernel)}, does not match inferred shape from weight input '{weight.name}', "
                f"{spaced(weight.shape[2:])}"
            )
        kernel = weight.shape[2:]
    if not x or not is_fixed(x):
        return
    sizes, count = x.shape[2:], len(x.shape) - 2
    if count < 1:
        raise Error("Input tensor has no spatial dimensions")
    strides, dilations = (attrs.get(name) or [1] * count for name in ("strides", "dilations"))
    pads = attrs.get("pads") or [0] * 2 * count
    if len(strides) != count:
        raise Error(f"Length of strides vector {len(strides)} != number of spatial dimensions {count}")
    if len(pads) != 2 * count:
        raise Error(f"Padding vector (length {len(pads)}) does not have 2 values for each spatial dimension {count}")
    if len(dilations) != count:
        raise Error(f"Length of dilations vector {len(dilations)} != number of spatial dimensions {count}")
    if len(kernel) == count and min(strides) > 0 and "auto_pad" not in attrs and not attrs.get("ceil_mode"):
        padded = [size + pads[n] + pads[count + n] for n, size in enumerate(sizes)]
        results = [(padded[n] - dilations[n] * (kernel[n] - 1) - 1) // strides[n] + 1 for n in range(count)]
        if min(results) < 0:
            raise Error(f"Window parameter values combine to give invalid spatial output shape: {spaced(results)}")
