"""Meshes, and the sharding constraints that a model or its user puts on tensors.

A split is written as ONNX's sharding spec, in a device configuration of its own whose devices are one mesh's shards.
What those specs cannot say is JSON in the model's metadata: the mesh's names, logical axes, and unsplit tensors.
"""

import itertools
import json
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx

from stageline.ir.annotations import FIRST_IR_VERSION, MESH_CONFIGURATION, configurations, entries, parts_of
from stageline.ir.errors import Error, whole_number
from stageline.ir.parts import BROADCAST, PARTIAL, Constraint

Mesh = Mapping[str, int]
Tensors = dict[str, dict[str, Constraint]]  # for each tensor, by the mesh's axis
_Split = tuple[int, int, int]  # a dimension, the devices from one of its parts to the next, and how many parts

MODEL, DATA = "model", "data"
BATCH, HEADS, FEATURES, VOCABULARY = ROLES = ("batch", "heads", "features", "vocabulary")
USUAL_RULES = {BATCH: DATA, HEADS: MODEL, FEATURES: MODEL, VOCABULARY: MODEL}

_KEY, _VERSION = "stageline.sharding", 1
_MOST_SHARDS = 4096


@dataclass(frozen=True)
class Constraints:
    tensors: Tensors = field(default_factory=dict)
    rules: Mapping[str, str] = field(default_factory=dict)  # from the axes that the compiler names, to the mesh's


@dataclass
class Sharding:
    """What a model says."""

    mesh: dict[str, int] = field(default_factory=dict)
    meshes: list[dict[str, int]] = field(default_factory=list)  # of each device, if they differ from that largest one
    tensors: Tensors = field(default_factory=dict)
    names: dict[str, list[str | None]] = field(default_factory=dict)  # of each tensor's axes


def checked_mesh(given: Any) -> dict[str, int]:
    if not isinstance(given, Mapping) or not all(isinstance(name, str) and name for name in given):
        raise Error(f"A mesh must look like {{'data': 2, 'model': 4}}, not {given!r}.")
    mesh = {name: whole_number(f"The size of the mesh's axis {name!r}", size) for name, size in given.items()}
    if math.prod(mesh.values()) > _MOST_SHARDS:
        raise Error(f"A mesh may have {_MOST_SHARDS:,} shards at most, and {mesh} has more.")
    return mesh


def checked_constraint(tensor: str, constraint: Any) -> Constraint:
    if isinstance(constraint, int | np.integer) and not isinstance(constraint, bool):
        return int(constraint)
    if not isinstance(constraint, str) or constraint not in (BROADCAST, PARTIAL):
        raise Error(f"{tensor!r} must be given a dimension to split, 'broadcast' or 'partial', not {constraint!r}.")
    return PARTIAL if constraint == PARTIAL else BROADCAST


def write_sharding(model: onnx.ModelProto, said: Sharding) -> None:
    """A tensor's spec goes on the node that makes it, or else on the first that reads it."""
    for entry in [entry for entry in model.metadata_props if entry.key == _KEY]:
        model.metadata_props.remove(entry)
    if not said.mesh and not said.names:
        return
    nodes = {name: node for node in reversed(model.graph.node) for name in node.input}
    nodes |= {name: node for node in model.graph.node for name in node.output}
    unsplit = {}
    for name, constraints in ((name, constraints) for name, constraints in said.tensors.items() if name in nodes):
        if rest := {axis: constraint for axis, constraint in constraints.items() if not isinstance(constraint, int)}:
            unsplit[name] = rest
        if splits := {axis: constraint for axis, constraint in constraints.items() if isinstance(constraint, int)}:
            own = (x for x in nodes[name].device_configurations if x.configuration_id == MESH_CONFIGURATION)
            configuration = next(own, None) or nodes[name].device_configurations.add(
                configuration_id=MESH_CONFIGURATION
            )
            configuration.sharding_spec.append(_spec(name, splits, said.mesh))
    if said.mesh:
        model.configuration.add(name=MESH_CONFIGURATION, num_devices=math.prod(said.mesh.values()))
        model.ir_version = max(model.ir_version, FIRST_IR_VERSION)
    record = {"version": _VERSION, "mesh": said.mesh, "meshes": said.meshes, "unsplit": unsplit, "names": said.names}
    model.metadata_props.add(key=_KEY, value=json.dumps(record))


def _spec(tensor: str, splits: Mapping[str, int], mesh: Mesh) -> onnx.ShardingSpecProto:
    """Parts are listed with the last dimension fastest. Several shards that have one part are a group, below 0."""
    spec, axes = onnx.ShardingSpecProto(tensor_name=tensor), list(mesh)
    order = sorted((axis for axis in axes if axis in splits), key=splits.__getitem__)
    for dim, members in itertools.groupby(order, splits.__getitem__):
        spec.sharded_dim.add(axis=dim).simple_sharding.add(num_shards=math.prod(mesh[axis] for axis in members))
    grid = np.arange(math.prod(mesh.values())).reshape(list(mesh.values()))
    grid = np.moveaxis(grid, [axes.index(axis) for axis in order], range(len(order)))
    for number, group in enumerate(grid.reshape(math.prod(mesh[axis] for axis in order), -1).tolist()):
        spec.device.append(group[0] if len(group) == 1 else -1 - number)
        if len(group) > 1:
            spec.index_to_device_group_map.add(key=-1 - number, value=group)
    return spec


def read_sharding(model: onnx.ModelProto) -> Sharding:
    """Another tool's specs give the mesh too. Its axes are then "model", or "axis0", "axis1" and so on."""
    said = _record(model)
    found: dict[str, tuple[int, list[_Split]]] = {}
    groups: dict[int, int] = {}  # the size of each, by its first device
    configuration = MESH_CONFIGURATION if said.mesh else next(iter(configurations(model)), MESH_CONFIGURATION)
    for node in model.graph.node:
        specs = [spec for entry in entries(node, configuration) for spec in entry.sharding_spec]
        if devices := {device for spec in specs for part in parts_of(spec) for device in part}:
            groups[min(devices)] = max(groups.get(min(devices), 0), len(devices))
        for spec in (spec for spec in specs if spec.tensor_name in node.output or spec.tensor_name not in found):
            found |= {spec.tensor_name: (len(devices), _splits(spec))} if len(devices) > 1 else {}
    if found and (foreign := not said.mesh):
        grids = [
            _mesh_for(size, [x for n, each in found.values() if n == size for x in each]) for size in groups.values()
        ]
        said.mesh = max(grids, key=lambda mesh: math.prod(mesh.values()))
        if len(set(groups.values())) > 1:
            if max(map(len, grids)) > 1:
                raise Error("The model shards over groups of several sizes, so each may split along one axis only.")
            said.meshes = [{MODEL: groups[first]} for first in sorted(groups)]
    strides = {axis: math.prod(list(said.mesh.values())[n + 1 :]) for n, axis in enumerate(said.mesh)}
    for name, (_, splits) in found.items():
        constraints = said.tensors.setdefault(name, dict.fromkeys(said.mesh if foreign else (), BROADCAST))
        for dim, stride, count in splits:
            constraints |= {x: dim for x in said.mesh if stride <= strides[x] < stride * count and said.mesh[x] > 1}
    return said


def _splits(spec: onnx.ShardingSpecProto) -> list[_Split]:
    parts = parts_of(spec)
    devices = sorted({device for part in parts for device in part})
    counts = [math.prod(x.num_shards for x in dim.simple_sharding) for dim in spec.sharded_dim]
    if len(devices) < 2 or math.prod(counts) == 1:
        return []
    if min(counts) < 1 or math.prod(counts) != len(parts) or sum(map(len, parts)) != len(devices) or not all(parts):
        raise Error(
            f"The sharding spec of {spec.tensor_name!r} has {math.prod(counts)} parts, on the devices {parts}. "
            "Each part needs a device or a group of its own."
        )
    number = {device: n for n, part in enumerate(parts) for device in part}
    indices = np.unravel_index([number[device] for device in devices], counts)
    steps = (int(np.argmax(index != index[0])) for index in indices)
    triples = zip((dim.axis for dim in spec.sharded_dim), steps, counts, strict=True)
    return [triple for triple in triples if triple[2] > 1]


def _mesh_for(size: int, splits: Sequence[_Split]) -> dict[str, int]:
    """The fewest axes of which every split takes a run."""
    borders = sorted({1, size, *(border for _, stride, count in splits for border in (stride, stride * count))})
    if borders[-1] != size or any(high % low for low, high in itertools.pairwise(borders)):
        raise Error(f"The model's sharding specs do not all follow one grid of its {size} devices.")
    sizes = [high // low for low, high in itertools.pairwise(borders)][::-1]
    return checked_mesh({MODEL: size} if len(sizes) < 2 else {f"axis{n}": each for n, each in enumerate(sizes)})


def _record(model: onnx.ModelProto) -> Sharding:
    text = next((entry.value for entry in model.metadata_props if entry.key == _KEY), None)
    if text is None:
        return Sharding()
    try:
        record = json.loads(text)
        if (version := record.get("version", 1)) != _VERSION:
            raise Error(f"The model's {_KEY} is in format {version}, and this release reads {_VERSION}. Upgrade.")
        tensors: Tensors = defaultdict(dict)
        for name, by_axis in record["unsplit"].items():
            for axis, constraint in by_axis.items():
                tensors[name][axis] = checked_constraint(name, constraint)
        names = {name: [x if x is None else str(x) for x in each] for name, each in record["names"].items()}
        return Sharding(checked_mesh(record["mesh"]), list(map(checked_mesh, record["meshes"])), dict(tensors), names)
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        raise Error(f"The model's metadata entry {_KEY} is damaged.") from None
