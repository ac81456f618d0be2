"""Other names for weights that an exporter left nameless, so that globs can find them."""

import re
from collections.abc import Collection, Mapping, Sequence

import onnx

from stageline.frontend.records.copies import Copy
from stageline.frontend.weights.provenance import Provenance
from stageline.ir import protos

_NAMELESS = re.compile(r"(onnx::\w+_|_?va?l?_|const_fold_opt__|Parameter|Constant_?)?\d+")


def aliases(
    graph: onnx.GraphProto, weights: Collection[str], copies: Mapping[str, Copy], provenance: Provenance
) -> dict[str, list[str]]:
    """For each such weight, the name that its module probably had for it, and then the nodes that read it.

    A weight that has copies also answers to their names.
    """
    readers = protos.readers(protos.all_nodes(graph.node))

    def others(name: str) -> list[str]:
        names = [origin for origin in provenance.parameters_behind(name) or () if origin != name]
        if not names and not _NAMELESS.fullmatch(name):
            return []
        names = names or [guess for node in readers[name] if (guess := guessed_name(name, node, readers))]
        return [*names, *(node.name for node in readers[name] if node.name)]

    found = {name: others(name) for name in weights}
    for name, copy in copies.items():
        own = [] if found.get(copy.weight) or copy.rows is not None else [copy.weight]
        found[copy.weight] = [*own, *found.get(copy.weight, ()), *others(name), name]
    return {name: list(dict.fromkeys(names)) for name, names in found.items() if names}


def guessed_name(name: str, node: onnx.NodeProto, readers: Mapping[str, Sequence[onnx.NodeProto]]) -> str | None:
    """From the bias beside it, or else from the path in its reader's name."""
    is_bias = node.op_type == "Add" or (node.op_type in ("Conv", "ConvTranspose", "Gemm") and name in node.input[2:])
    beside = [*node.input, *(x for after in readers[node.output[0]] if after.op_type == "Add" for x in after.input)]
    for other in beside:
        if not is_bias and (named := re.fullmatch(r"(.+[._/])bias", other)):
            return f"{named[1]}weight"
    return f"{path}.{'bias' if is_bias else 'weight'}" if (path := _path(node)) else None


def module_path(node: onnx.NodeProto) -> str:
    """The PyTorch module that the node is of, as TorchScript's name for the node gives it. Otherwise empty."""
    return _path(node) if node.name.startswith("/") else ""


def _path(node: onnx.NodeProto) -> str:
    scopes = [scope for scope in node.name.split("/")[:-1] if scope]
    # TorchScript repeats a container's name in those of its items.
    scopes = [
        scope for scope, inner in zip(scopes, [*scopes[1:], ""], strict=False) if not inner.startswith(f"{scope}.")
    ]
    return ".".join(scopes)
