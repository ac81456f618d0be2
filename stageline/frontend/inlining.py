"""A model's local functions: what they come to once they are inlined, and inlining them."""

from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

import onnx
from onnx import inliner

from stageline.ir import limits, protos
from stageline.ir.errors import Error
from stageline.ir.operators import DOMAIN

Key = tuple[str, str, str]  # a function's domain, name and overload


def _functions(model: onnx.ModelProto) -> dict[Key, onnx.FunctionProto]:
    return {(x.domain, x.name, x.overload): x for x in model.functions if x.domain != DOMAIN}


def _key(node: onnx.NodeProto) -> Key:
    return node.domain, node.op_type, node.overload


def inlined(model: onnx.ModelProto, chosen: Collection[tuple[str, str]]) -> onnx.ModelProto:
    """ONNX's inliner forgets attributes' defaults, so each call spells them out first.

    What a function hands on to another depends on what it was given. So it has a copy for each set of attributes.
    """
    functions = {key: function for key, function in _functions(model).items() if key[:2] in chosen}
    copies: dict[tuple[Key, frozenset[str]], onnx.FunctionProto] = {}

    def spell_out(nodes: Iterable[onnx.NodeProto], given: frozenset[str]) -> None:
        for node in (node for node in protos.all_nodes(nodes) if _key(node) in functions):
            for absent in [x for x in node.attribute if x.ref_attr_name and x.ref_attr_name not in given]:
                node.attribute.remove(absent)
            function, present = functions[_key(node)], {x.name for x in node.attribute}
            node.attribute.extend(x for x in function.attribute_proto if x.name not in present)
            if (wanted := (_key(node), frozenset(x.name for x in node.attribute))) not in copies:
                copy = copies[wanted] = protos.copied(function)
                copy.name = f"{function.name}#{len(copies)}"
                spell_out(copy.node, wanted[1])
            node.op_type = copies[wanted].name

    if any(function.attribute_proto for function in functions.values()):
        spell_out(model.graph.node, frozenset())
        model.functions.extend(copies.values())
    return inliner.inline_selected_functions(model, [*chosen, *((x.domain, x.name) for x in copies.values())])


class _Size(NamedTuple):
    nodes: int = 0
    nbytes: int = 0  # of attributes
    depth: int = 0  # of subgraphs


def check_inlined_size(model: onnx.ModelProto) -> None:
    """Without inlining anything. Functions that each call the next twice over would make a great deal."""
    functions, known = _functions(model), dict[tuple[Key, frozenset[tuple[str, _Size]]], _Size]()

    def of_attribute(attribute: onnx.AttributeProto, given: Mapping[str, _Size], calls: int) -> _Size:
        if attribute.ref_attr_name:
            return given.get(attribute.ref_attr_name, _Size())
        if bodies := [attribute.g] if attribute.HasField("g") else attribute.graphs:
            inner = _total(of_nodes(body.node, given, calls) for body in bodies)
            stored = sum(limits.declared_bytes(x) for body in bodies for x in body.initializer) if functions else 0
            return _Size(inner.nodes, inner.nbytes + stored, inner.depth + 1)
        return _Size(0, max(attribute.ByteSize(), limits.declared_bytes(attribute.t)) if functions else 0)

    def of_node(node: onnx.NodeProto, given: Mapping[str, _Size], calls: int) -> _Size:
        sizes = {x.name: of_attribute(x, given, calls) for x in node.attribute}
        if (function := functions.get(_key(node))) is None:
            return _total([_Size(nodes=1), *sizes.values()])
        if calls == limits.DEEPEST_FUNCTION:
            raise Error(f"The model's functions call themselves, or nest more than {limits.DEEPEST_FUNCTION} deep.")
        sizes = {x.name: of_attribute(x, {}, calls + 1) for x in function.attribute_proto} | sizes
        if (key := (_key(node), frozenset(sizes.items()))) not in known:
            known[key] = of_nodes(function.node, sizes, calls + 1)
        return _total([_Size(nodes=1), known[key], *(_Size(size.nodes) for size in sizes.values())])

    def of_nodes(nodes: Iterable[onnx.NodeProto], given: Mapping[str, _Size], calls: int) -> _Size:
        return _total(of_node(node, given, calls) for node in nodes)

    of_nodes(model.graph.node, {}, 0)


def _total(sizes: Iterable[_Size]) -> _Size:
    nodes = nbytes = depth = 0
    for size in sizes:
        nodes, nbytes, depth = nodes + size.nodes, nbytes + size.nbytes, max(depth, size.depth)
        if nodes > limits.MOST_NODES:
            raise limits.too_many_nodes()
        if nbytes > onnx.checker.MAXIMUM_PROTOBUF:
            raise Error("With its functions inlined, the model's attributes come to more than 2 GB.")
        if depth > limits.DEEPEST_SUBGRAPH:
            raise Error(f"The model's subgraphs are nested more than {limits.DEEPEST_SUBGRAPH} deep.")
    return _Size(nodes, nbytes, depth)
