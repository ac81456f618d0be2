"""A plan without a session: no weight is allocated, and no device need exist."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import onnx

from stageline.backends import find_backend
from stageline.compiler.feed_values import FeedValues
from stageline.compiler.hyperparameters import Optimizer
from stageline.compiler.passes import no_collection, read
from stageline.compiler.plan import Plan
from stageline.compiler.planning.planner import compile_plan
from stageline.compiler.rows.liveness import find_live_rows, verdict
from stageline.compiler.samples import sample_feeds, sample_shapes
from stageline.compiler.training.optimizers import AdamW
from stageline.export.model import all_arrays, save_model
from stageline.frontend.placement import erase_place
from stageline.frontend.source import Model, Source, as_source
from stageline.ir import annotations, protos
from stageline.ir.errors import whole_number
from stageline.ir.files import PathLike, as_path
from stageline.ir.graph import Place, Shape
from stageline.ir.limits import MOST_MICRO_BATCHES
from stageline.ir.meshes import write_sharding
from stageline.runtime.arrangement import Count, Meshes, Rules, arrangement
from stageline.runtime.calibration import find_target, is_cuda
from stageline.runtime.feeds import check_shapes
from stageline.runtime.options import Names, Size, check_training, layout_fields, purpose
from stageline.runtime.outputs import read_modes
from stageline.runtime.reports.report import Report, make_report
from stageline.runtime.splitting import stages_of_tensors


def plan(
    model: Model,
    *,
    shapes: Mapping[str, Sequence[int]] | None = None,
    loss: str | None = None,
    optimizer: Optimizer | None = None,
    outputs: Names | None = None,
    trainable: Names | None = None,
    freeze: Names = (),
    devices: int | str | None = None,
    replicas: Count = 1,
    shard_optimizer: bool = False,
    shards: Count | None = None,
    mesh: Meshes | None = None,
    sharding: Rules | None = None,
    max_devices: int | None = None,
    accumulation: int = 1,
    schedule: str | None = None,
    recompute: bool | Names | None = None,
    memory: Size | Sequence[Size] | None = None,
    offload: Names | None = None,
    target: PathLike = "cpu",
    backend: str | None = None,
    precision: str = "float32",
    annotated: PathLike | None = None,
    padding: str | None = None,
) -> Report:
    """The report of a session with these arguments, on micro-batches of these `shapes`.

    With a loss, the optimizer is AdamW unless given. The model is written to `annotated`, with the plan's placement.
    """
    count, optimizer = (
        whole_number("accumulation", accumulation, most=MOST_MICRO_BATCHES),
        optimizer or (None if loss is None else AdamW()),
    )
    kind = find_backend(backend, is_cuda(target))
    source = as_source(model, hollow=annotated is None)
    check_training(source, loss, optimizer)
    modes = read_modes(outputs, source, count, bool(loss))
    request = purpose(source, modes, kind, loss, None, trainable, freeze, precision, padding)
    sample = sample_shapes(source, shapes)
    check_shapes(sample, source.feeds)
    sample = {name: sample[name] for name in source.feeds_for([*request.outputs, *request.gradients, loss or ""])}
    hardware = find_target(target, measure=True).with_memory(memory)
    how = arrangement(source, hardware, replicas, shards, mesh, sharding, max_devices)
    how |= layout_fields(source, how["target"], devices, schedule, recompute, offload)
    request = replace(
        request, shapes=sample, micro_batches=count, optimizer=optimizer, shard_optimizer=bool(shard_optimizer), **how
    )
    request = replace(request, values=FeedValues(lambda name: sample_feeds(source, {name: sample[name]})[name]))
    with no_collection():
        made = compile_plan(request)
        if annotated is not None:
            _annotate(source, made, annotated)
        return make_report(made, request, kind.name, compiles=1)


def padding_verdict(source: Source, shapes: Mapping[str, Shape]) -> str:
    """What `Report.padding` would say of the model's outputs on large batches. It measures and builds nothing."""
    request = purpose(source, dict.fromkeys(source.outputs, 1), find_backend("native", False), None, None, None, ())
    needed = {name: shapes[name] for name in source.feeds_for(source.outputs)}
    return verdict(find_live_rows(read(replace(request, shapes=needed)).graph, []))


def _annotate(source: Source, made: Plan, path: PathLike) -> None:
    """The host is no device of a file's, so its lookups go to the first stage."""
    model, arrays = onnx.ModelProto(), all_arrays(source, source.initial)
    model.CopyFrom(source.skeleton)
    ordered = protos.in_running_order(model.graph.node, {*source.feeds, *arrays})
    stages = stages_of_tensors(source, ordered, made.layout.cuts)
    wanted: dict[str, int] = {}
    for node in reversed(ordered):  # what no feed affects joins its first reader
        own = [stage for name in node.output if (stage := stages.get(name, wanted.get(name))) is not None]
        stage = min(own, default=len(made.layout.devices) - 1)
        wanted |= {name: min(stage, wanted.get(name, stage)) for name in protos.names_read(node)}
        erase_place(node)
        annotations.write_place(node, Place(stage, made.layout.devices[stage]))
    annotations.declare_devices(model)
    write_sharding(model, source.sharding)
    save_model(model, source.headers, arrays, as_path(path))
