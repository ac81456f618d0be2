"""Choosing weights by glob. Exporters leave many nameless, so a weight also answers to the nodes that read it."""

from collections.abc import Collection, Iterable

from stageline.compiler.optimizers import matching
from stageline.compiler.source import Source
from stageline.ir import protos
from stageline.ir.errors import Error, as_names, listed


def aliases(source: Source) -> dict[str, list[str]]:
    """For each weight, the names of its transposed copies and of the nodes that read it or them."""
    found: dict[str, list[str]] = {name: [] for name in source.weights}
    for node in protos.all_nodes(source.skeleton.graph.node):
        for name in node.input:
            if node.name and (weight := source.copies.get(name, name)) in found:
                found[weight].append(node.name)
    for copy, table in source.copies.items():
        found[table].append(copy)
    return found


def chosen_weights(source: Source, globs: str | Iterable[str], among: Collection[str], kind: str) -> list[str]:
    """Those of `among` that any of the globs match. Each glob must match one."""
    others, chosen = aliases(source), set()
    for glob in as_names(f"The choice of {kind}", globs):
        found = [glob] if glob in among else [name for name in among if matching([name, *others[name]], glob)]
        if not found:
            shown = listed(among) or "there are none"
            raise Error(f"{glob!r} matches none of the {kind} ({shown}), nor a node that reads one.")
        chosen.update(found)
    return [name for name in among if name in chosen]
