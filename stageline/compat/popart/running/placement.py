"""From virtual graphs and pipeline stages to our own places."""

from collections.abc import Collection
from typing import Any

import onnx

from stageline.compat.popart.building.inference import standard_opset
from stageline.compat.popart.enums import VirtualGraphMode
from stageline.compat.popart.options import SessionOptions
from stageline.compat.popart.running.diagnosis import Op, operators
from stageline.frontend.placement import erase_place, read_place
from stageline.ir import annotations, protos
from stageline.ir.errors import Error
from stageline.ir.graph import Place


def graph_mode(options: SessionOptions) -> Any:
    older = VirtualGraphMode.Auto if options.autoVirtualGraph else VirtualGraphMode.Manual
    return older if options.enableVirtualGraphs or options.autoVirtualGraph else options.virtualGraphMode


def _check_pipelining(options: SessionOptions, ipus: int) -> None:
    mode, explicit = graph_mode(options), options.useHostCopyOps and options.enableExplicitMainLoops
    if not explicit and (ipus < 2 or mode is VirtualGraphMode.Off):
        raise Error(
            f"Pipelining requires more than 1 IPU (currently {ipus}) and the 'virtualGraphMode' session option to not "
            f"be VirtualGraphMode::Off (currently VirtualGraphMode::{mode.name})."
        )
    if mode is VirtualGraphMode.Off:
        raise Error("Pipelining requires the 'virtualGraphMode' session option to not be VirtualGraphMode::Off.")


def place(model: onnx.ModelProto, options: SessionOptions, ipus: int, exempt: Collection[str]) -> str | None:
    """Without stages of its own, a model has a new one wherever it goes on to another IPU, even an earlier one.

    If it needs more IPUs than there are, the result is the complaint, which PopART makes only in `prepareDevice`.
    """
    graph, manual = model.graph, graph_mode(options) in (VirtualGraphMode.Manual, VirtualGraphMode.ExecutionPhases)
    given = {*(x.name for x in graph.input), *(x.name for x in graph.initializer)}
    nodes = [
        node
        for _, node in protos.nodes_needed(protos.in_running_order(graph.node, given), (x.name for x in graph.output))
    ]
    configuration = next(iter(annotations.configurations(model)), annotations.CONFIGURATION)
    places = [read_place(node, configuration) for node in nodes]
    for node in graph.node:
        erase_place(node)
    if options.enablePipelining:
        _check_pipelining(options, ipus)
    if not manual:
        return None
    opset, complaint = standard_opset(model) or 10, None
    if (most := max((x.device or 0 for x in places), default=0)) >= ipus:
        beyond = Op(next(node for node, x in zip(nodes, places, strict=True) if x.device == most), 0, opset)
        complaint, ipus = f"{beyond} has been assigned to an invalid virtual graph {most}. numIPUs = {ipus}.", most + 1
    staged = options.enablePipelining and any(x.stage is not None for x in places)
    varying = protos.fed_names(nodes, given)
    bare = (node for node, x in zip(nodes, places, strict=True) if staged and x.stage is None)
    if missing := [node for node in bare if node.output[0] in varying and node.output[0] not in exempt]:
        lines = "".join(f"\n  {op}" for op in operators(missing, opset))
        raise Error(f"Only some ops have had their pipeline stage set. Ops missing the pipeline stage:{lines}")
    reached: dict[str, int] = {}
    for node, wanted in zip(nodes, places, strict=True):
        stage = max((reached[name] for name in protos.names_read(node) if name in reached), default=0)
        if varying.isdisjoint(node.output):  # PopART folds it, wherever it is said to be
            continue
        if wanted.device is not None and not staged:
            stage += (wanted.device - stage) % ipus
            annotations.write_place(node, Place(stage, wanted.device))
        elif staged and wanted.stage is not None:
            annotations.write_place(node, wanted)
        reached |= dict.fromkeys(node.output, stage)
    annotations.declare_devices(model)
    return complaint
