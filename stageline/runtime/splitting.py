"""Cutting the user's own graph into one standard file for each stage, where the compiler would cut it."""

import json
import os
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper

from stageline.backends import find_backend
from stageline.compiler.feed_values import FeedValues
from stageline.compiler.importing.importer import import_model
from stageline.compiler.plan import Layout, Plan, Request
from stageline.compiler.planning.planner import estimated_layout
from stageline.compiler.samples import sample_shapes
from stageline.compiler.targets import TYPICAL_CPU, Target
from stageline.export import branches
from stageline.export.model import all_arrays, save_model
from stageline.frontend.records import attachments
from stageline.frontend.shapes import derived_types, inferred_types
from stageline.frontend.source import Source
from stageline.ir import protos
from stageline.ir.errors import Error, whole_number
from stageline.ir.files import PathLike, as_path, atomic
from stageline.ir.graph import Graph, Shape
from stageline.runtime.feeds import check_shapes

MANIFEST, VERSION = "manifest.json", 1
_STREAM = 100
_DRAWING = ("Random", "Bernoulli", "Multinomial", "Dropout")


def split(
    model: onnx.ModelProto | PathLike,
    folder: PathLike,
    *,
    devices: int | None = None,
    shapes: Mapping[str, Sequence[int]] | None = None,
) -> dict[str, Any]:
    """Writes a new folder with one .onnx file for each stage and `manifest.json`, and returns the manifest.

    `shapes` are those of typical inputs. They only balance the stages, whose dynamic axes stay dynamic.
    """
    folder = as_path(folder)
    _check_unused(folder)
    source = Source(model)
    count = None if devices is None else whole_number("devices", devices)
    sample = sample_shapes(source, shapes)
    check_shapes(sample, source.feeds)
    arrays = all_arrays(source, source.initial)
    if (count or 1) > 1 and (switch := branches.switch_of(source)):
        each = [_stages(branches.branch_of(source, name), sample, count, arrays) for name in branches.BRANCHES]
        graphs, placed = branches.joined(source, switch, [stages for stages, _ in each]), each[0][1]
    else:
        graphs, placed = _stages(source, sample, count, arrays)
    with atomic(os.path.realpath(folder)) as scratch:
        stages = []
        for number, (graph, device) in enumerate(zip(graphs, placed.devices, strict=True)):
            inputs, outputs = [x.name for x in graph.input], [x.name for x in graph.output]
            stages.append({"file": f"stage{number}.onnx", "device": device, "inputs": inputs, "outputs": outputs})
            read = {*outputs, *(name for node in graph.node for name in protos.names_read(node))}
            headers = [header for header in source.headers if header.name in read]
            save_model(_stage_model(source, graph), headers, arrays, scratch / f"stage{number}.onnx")
        manifest = {"version": VERSION, "inputs": list(source.feeds), "outputs": source.outputs, "stages": stages}
        (scratch / MANIFEST).write_text(json.dumps(manifest, indent=2) + "\n")
    return manifest


def _stages(
    source: Source, sample: Mapping[str, Shape], count: int | None, arrays: Mapping[str, np.ndarray]
) -> tuple[list[onnx.GraphProto], Layout]:
    request = Request(source, sample, source.outputs, [], find_backend("onnxruntime").lowering, devices=count)
    request = replace(request, values=FeedValues(varying=set(sample)))  # there are no values to compile for
    placed = _placed(request)
    graphs = _stage_graphs(source, placed, arrays)
    _declare_edges(graphs, request, arrays)
    return graphs, placed


def _check_unused(folder: Path) -> None:
    try:
        used = folder.exists() and (not folder.is_dir() or any(folder.iterdir()))
    except OSError as error:
        raise Error(f"Cannot write {folder}: {error.strerror}.") from None
    if used:
        raise Error(f"{folder} exists and is not an empty folder. Choose a new one for the stages.")
    if folder.exists() and folder.samefile(os.curdir):  # the caller would be left in one that has been replaced
        raise Error("The stages cannot go in the present folder. Name a new one for them.")


def _placed(request: Request) -> Layout:
    """Cut for a long stream of batches, on devices that are alike."""
    alike = Target("alike", TYPICAL_CPU.chips[:1], TYPICAL_CPU.host)
    request = replace(request, target=alike, micro_batches=_STREAM, lowering=find_backend("native").lowering)
    return estimated_layout(request)


def stages_of_tensors(source: Source, nodes: Sequence[onnx.NodeProto], cuts: Mapping[str, int]) -> dict[str, int]:
    """The stage that makes each tensor. What no feed or random draw affects has none: each reader makes its own."""
    uses = Counter(node.name for node in nodes)
    stages = dict.fromkeys(source.feeds, 0)
    for node in nodes:
        earlier = [stages[name] for name in protos.names_read(node) if name in stages]
        if earlier or any(inner.op_type.startswith(_DRAWING) for inner in protos.all_nodes([node])):
            outputs = list(filter(None, node.output))
            # A Shape is folded before placement, so it stays with its input, and only the sizes cross a cut.
            asked = cuts.get(node.name if node.name and uses[node.name] == 1 else outputs[0], cuts.get(outputs[0], 0))
            stages.update(dict.fromkeys(outputs, max([asked, *earlier])))
    return {name: stage for name, stage in stages.items() if name not in source.feeds}


def _stage_graphs(source: Source, placed: Layout, arrays: Collection[str]) -> list[onnx.GraphProto]:
    """Each stage's nodes, with inputs and outputs that have names but no types yet."""
    ordered = protos.in_running_order(source.skeleton.graph.node, {*source.feeds, *arrays})
    nodes = [node for _, node in protos.nodes_needed(ordered, source.outputs)]
    stages, last = stages_of_tensors(source, nodes, placed.cuts), len(placed.devices) - 1
    wanted, graphs = dict.fromkeys(source.outputs), []
    for stage in range(last, -1, -1):
        outputs = [name for name in wanted if stages.get(name, last) == stage]
        if not outputs:
            raise Error(f"The model's own nodes do not fill {last + 1} stages. Use fewer, or inline its functions.")
        available = [node for node in nodes if stages.get(next(filter(None, node.output)), stage) == stage]
        own = [node for _, node in protos.nodes_needed(available, outputs)]
        read = dict.fromkeys([*(name for node in own for name in protos.names_read(node)), *outputs])
        crossing = [name for name in read if stages.get(name, stage) < stage]
        wanted.update(dict.fromkeys(crossing))
        inputs = [*(name for name in source.feeds if name in read), *crossing]
        taken, given = ([onnx.ValueInfoProto(name=name) for name in names] for names in (inputs, outputs))
        graphs.append(helper.make_graph(own, f"stage{stage}", taken, given))
    return graphs[::-1]


def _declare_edges(graphs: Sequence[onnx.GraphProto], request: Request, arrays: Mapping[str, np.ndarray]) -> None:
    """Types the stages' inputs and outputs. Where ONNX cannot tell a rank, the compiler does.

    A runtime enforces an input's shape, so what crosses a cut has only the sizes that follow from the model's inputs.
    """
    whole = request.source.skeleton
    crossing = {value.name for graph in graphs for value in graph.input}
    ends = {*request.source.feeds, *(name for name in request.source.outputs if name not in crossing)}
    declared = {name: proto for name, proto in inferred_types(whole, arrays).items() if name in ends}
    types = derived_types(whole, arrays) | declared
    edges = [value for graph in graphs for value in (*graph.input, *graph.output)]
    vague = [x.name for x in edges if x.name not in declared and not _is_complete(types.get(x.name))]
    if vague:
        plan = Plan(Graph(request.source.opset))
        import_model(plan, replace(request, outputs=vague))
        for name in vague:
            value = plan.graph.outputs[name]
            found, known = protos.type_proto(value), types.get(name, onnx.TypeProto()).tensor_type.elem_type
            for size in found.tensor_type.shape.dim:
                size.Clear()  # it is the sample's
            if known:  # a half float is not widened here
                found.tensor_type.elem_type = known
            types[name] = found
    for edge in edges:
        edge.type.CopyFrom(types[edge.name])


def _is_complete(proto: onnx.TypeProto | None) -> bool:
    if proto is None or proto.WhichOneof("value") is None:
        return False
    return not proto.HasField("tensor_type") or proto.tensor_type.HasField("shape")


def _stage_model(source: Source, graph: onnx.GraphProto) -> onnx.ModelProto:
    model = onnx.ModelProto()
    model.CopyFrom(source.skeleton)
    model.graph.CopyFrom(graph)
    model.ir_version = max(model.ir_version, 4)  # before it, every initializer had to be an input too
    attachments.forget(model)
    return model
