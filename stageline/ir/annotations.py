"""Placement in ONNX's own multi-device fields, and the mark that tells a weight from a constant."""

import onnx

from stageline.ir.errors import Error
from stageline.ir.graph import Place

CONFIGURATION = "stageline"
MESH_CONFIGURATION = "stageline.mesh"  # of the specs that split a tensor within a device's mesh
FIRST_IR_VERSION = 11  # of the multi-device fields
FORMAT = ("stageline.format", "1")
ROLE = "stageline.role"
WEIGHT, FROZEN, CONSTANT = "weight", "frozen", "constant"  # a frozen weight trains only if it is asked for by name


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


def configurations(model: onnx.ModelProto) -> list[str]:
    """The configurations that place nodes. They are alternatives, and only the first is followed.

    That is ours if there is one, and otherwise the first that the model declares.
    """
    used = [each.configuration_id for node in model.graph.node for each in node.device_configurations]
    ordered = dict.fromkeys([CONFIGURATION, *(each.name for each in model.configuration), *used])
    placing = set(used) - {MESH_CONFIGURATION}
    return [name for name in ordered if name in placing]


def entries(node: onnx.NodeProto, configuration: str) -> list[onnx.NodeDeviceConfigurationProto]:
    """What the node says for one configuration."""
    return [each for each in node.device_configurations if each.configuration_id == configuration]


def parts_of(spec: onnx.ShardingSpecProto) -> list[list[int]]:
    """The devices that have each part of a tensor."""
    groups = {entry.key: list(entry.value) for entry in spec.index_to_device_group_map}
    return [groups.get(device, [device]) for device in spec.device]


def read_place(node: onnx.NodeProto, configuration: str = CONFIGURATION, default: Place | None = None) -> Place:
    """The node's stage and device. Where ONNX's fields are silent, they are those of `default`."""
    stage, device = (default.stage, default.device) if default else (None, None)
    name = node.name or node.op_type
    for entry in entries(node, configuration):
        if entry.HasField("pipeline_stage"):
            stage = entry.pipeline_stage
        devices = [number for spec in entry.sharding_spec for part in parts_of(spec) for number in part]
        device = min(devices, default=device)  # a group goes by its first device
    if min(stage or 0, device or 0) < 0:
        raise Error(f"{name} is annotated with stage {stage} and device {device}. Neither may be negative.")
    return Place(stage, device)


def declare_devices(model: onnx.ModelProto) -> None:
    """Gives the model the configuration that placed nodes refer to, and keeps the others that are in use."""
    used = {each.configuration_id for node in model.graph.node for each in node.device_configurations}
    for configuration in [each for each in model.configuration if each.name not in used - {CONFIGURATION}]:
        model.configuration.remove(configuration)
    if CONFIGURATION in used:
        places = [read_place(node) for node in model.graph.node if entries(node, CONFIGURATION)]
        last = max((place.stage or 0) if place.device is None else place.device for place in places)
        model.configuration.add(name=CONFIGURATION, num_devices=last + 1)
        model.ir_version = max(model.ir_version, FIRST_IR_VERSION)
