"""Where a file says that a node runs: in ONNX's own fields, or else in PopART's attributes."""

import onnx

from stageline.frontend.dialects.popart_files import POPART_DEVICE, POPART_STAGE
from stageline.ir import annotations
from stageline.ir.graph import Place


def read_place(node: onnx.NodeProto, configuration: str = annotations.CONFIGURATION) -> Place:
    hints = {attribute.name: attribute.i for attribute in node.attribute}
    return annotations.read_place(node, configuration, Place(hints.get(POPART_STAGE), hints.get(POPART_DEVICE)))


def erase_place(node: onnx.NodeProto) -> None:
    node.ClearField("device_configurations")
    for position in reversed(range(len(node.attribute))):
        if node.attribute[position].name in (POPART_STAGE, POPART_DEVICE):
            del node.attribute[position]
