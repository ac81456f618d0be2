"""Placement in ONNX's own multi-device fields, and the mark that tells a weight from a constant."""

import onnx

from stageline.ir.errors import Error
from stageline.ir.graph import Place

CONFIGURATION = "stageline"
FIRST_IR_VERSION = 11  # of the multi-device fields
FORMAT = ("stageline.format", "1")
ROLE = "stageline.role"
WEIGHT, FROZEN, CONSTANT = "weight", "frozen", "constant"  # a frozen weight trains only if it is asked for by name
POPART_STAGE, POPART_DEVICE = "__pipeline_stage", "__ipu_number"


def read_role(tensor: onnx.TensorProto) -> str | None:
    return next((entry.value for entry in tensor.metadata_props if entry.key == ROLE), None)


def write_role(tensor: onnx.TensorProto, role: str) -> None:
    entry = next((entry for entry in tensor.metadata_props if entry.key == ROLE), None)
    (entry or tensor.metadata_props.add(key=ROLE)).value = role


def write_place(node: onnx.NodeProto, place: Place) -> None:
    if place.stage is None and place.device is None:
        return
    configuration = node.device_configurations.add(configuration_id=CONFIGURATION, pipeline_stage=place.stage)
    if place.device is not None:
        configuration.sharding_spec.add(tensor_name=node.output[0], device=[place.device])


def erase_place(node: onnx.NodeProto) -> None:
    node.ClearField("device_configurations")
    for position in reversed(range(len(node.attribute))):
        if node.attribute[position].name in (POPART_STAGE, POPART_DEVICE):
            del node.attribute[position]


def read_place(node: onnx.NodeProto) -> Place:
    """The node's stage and device, from ONNX's fields or else from PopART's attributes."""
    hints = {attribute.name: attribute.i for attribute in node.attribute}
    stage, device = hints.get(POPART_STAGE), hints.get(POPART_DEVICE)
    name = node.name or node.op_type
    for configuration in node.device_configurations[:1]:
        if configuration.HasField("pipeline_stage"):
            stage = configuration.pipeline_stage
        devices = {number for spec in configuration.sharding_spec for number in spec.device}
        if len(devices) > 1:
            raise Error(f"{name} is sharded over devices {sorted(devices)}, but a node can run on one device only.")
        device = next(iter(devices), device)
    if min(stage or 0, device or 0) < 0:
        raise Error(f"{name} is annotated with stage {stage} and device {device}. Neither may be negative.")
    return Place(stage, device)


def declare_devices(model: onnx.ModelProto) -> None:
    """Adds the model-level configuration that annotated nodes refer to."""
    places = [read_place(node) for node in model.graph.node if node.device_configurations]
    if places:
        last = max((place.stage or 0) if place.device is None else place.device for place in places)
        model.configuration.add(name=CONFIGURATION, num_devices=last + 1)
        model.ir_version = max(model.ir_version, FIRST_IR_VERSION)
