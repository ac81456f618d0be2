"""A model that is all one If, as Optimum's merged decoders are: taking its branches apart, and joining their stages."""

from collections.abc import Sequence

import numpy as np
import onnx
from onnx import helper, numpy_helper

from stageline.frontend.source import Source
from stageline.ir import protos

BRANCHES = ("then_branch", "else_branch")


def switch_of(source: Source) -> str | None:
    """The input that chooses between two whole models."""
    makers = [node for node in source.skeleton.graph.node if not set(source.outputs).isdisjoint(node.output)]
    if len(makers) == 1 and makers[0].op_type == "If" and set(source.outputs) <= set(makers[0].output):
        return makers[0].input[0] if makers[0].input[0] in source.feeds else None
    return None


def branch_of(source: Source, branch: str) -> Source:
    """The model with that branch in place of the If. What it computes is named "BRANCH/NAME"."""
    changed = source.copy()
    changed.skeleton, changed.nodes = protos.copied(source.skeleton), _inlined(source.nodes, source.outputs[0], branch)
    graph = changed.skeleton.graph
    nodes = _inlined(list(graph.node), source.outputs[0], branch)
    for field in ("node", "value_info"):
        graph.ClearField(field)
    graph.node.extend(nodes)
    for output in graph.output:
        output.name = f"{branch}/{output.name}"
    changed.outputs = [output.name for output in graph.output]
    changed.names = {*source.names, *(name for node in changed.nodes for name in node.output)}
    return changed


def _inlined(nodes: Sequence[onnx.NodeProto], output: str, branch: str) -> list[onnx.NodeProto]:
    choice = next(node for node in nodes if output in node.output)
    body = next(attribute.g for attribute in choice.attribute if attribute.name == branch)
    stored = [helper.make_node("Constant", [], [tensor.name], value=tensor) for tensor in body.initializer]
    inner = protos.in_running_order([*stored, *body.node], set(protos.free_names(body)))
    own = {name: f"{branch}/inner/{name}" for node in inner for name in node.output if name}
    ends = zip(body.output, choice.output, strict=True)
    results = [helper.make_node("Identity", [own.get(value.name, value.name)], [name]) for value, name in ends]
    flat = [*(node for node in nodes if output not in node.output), *(protos.renamed(x, own) for x in inner), *results]
    made = {name for node in flat for name in node.output if name} - {*own.values()}
    return [protos.renamed(node, {name: f"{branch}/{name}" for name in made}) for node in flat]


def joined(source: Source, switch: str, stages: Sequence[Sequence[onnx.GraphProto]]) -> list[onnx.GraphProto]:
    """From each branch's stages, stages that are an If each. One of the model's outputs comes once both have it."""
    declared = {value.name: value for value in (*source.skeleton.graph.input, *source.skeleton.graph.output)}
    made = {value.name: (number, value) for each in stages for number, x in enumerate(each) for value in x.output}
    due = {name: max(made[f"{branch}/{name}"][0] for branch in BRANCHES) for name in source.outputs}
    graphs = []
    for number, parts in enumerate(zip(*stages, strict=True)):
        finals = [name for name in source.outputs if due[name] == number]
        results = {f"{branch}/{name}" for branch in BRANCHES for name in finals}
        read_later = {value.name for each in stages for graph in each[number + 1 :] for value in graph.input}
        passed = [x for part in parts for x in part.output if x.name not in results or x.name in read_later]
        earlier = [made[name][1] for name in sorted(results) if made[name][0] < number]
        inputs = {x.name: x for x in (declared[switch], *parts[0].input, *parts[1].input, *earlier)}
        outputs = [*(declared[name] for name in finals), *passed]
        bodies = {branch: _body(part, branch, finals, outputs) for branch, part in zip(BRANCHES, parts, strict=True)}
        node = helper.make_node("If", [switch], [value.name for value in outputs], **bodies)
        graphs.append(helper.make_graph([node], f"stage{number}", list(inputs.values()), outputs))
    return graphs


def _body(
    part: onnx.GraphProto, branch: str, finals: Sequence[str], outputs: Sequence[onnx.ValueInfoProto]
) -> onnx.GraphProto:
    """What only the other branch passes on is zeros here, as few as its declared shape allows."""
    own = {name: f"{name}/local" for node in part.node for name in node.output if name}
    nodes, results = [protos.renamed(node, own) for node in part.node], []
    for value in outputs:
        name, result = f"{branch}/{value.name}" if value.name in finals else value.name, f"{value.name}/of_{branch}"
        if name.startswith(f"{branch}/"):
            nodes.append(helper.make_node("Identity", [own.get(name, name)], [result]))
        else:
            tensor = value.type.tensor_type
            shape = [size.dim_value for size in tensor.shape.dim]
            zeros = np.zeros(shape, helper.tensor_dtype_to_np_dtype(tensor.elem_type))
            nodes.append(helper.make_node("Constant", [], [result], value=numpy_helper.from_array(zeros)))
        results.append(helper.make_value_info(result, value.type))
    return helper.make_graph(nodes, branch, [], results)
