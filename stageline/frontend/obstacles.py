"""Quantised operators. They round to integers, where a gradient would stop without a word."""

import re
from collections import defaultdict
from collections.abc import Sequence

from stageline.frontend.source import Source
from stageline.ir import protos
from stageline.ir.errors import Error, listed

_QUANTISED = re.compile(r"[Qq]uantize|Integer|NBits|Bnb4|^Q[A-Z]")


def check_not_quantised(source: Source, loss: str, chosen: Sequence[str] | None) -> None:
    """Weights that were `chosen` may come after quantised nodes. By default all of the model is to be trained."""
    nodes = [node for _, node in protos.nodes_needed(source.nodes, [loss])]
    reached, found = protos.fed_names(nodes, chosen or ()), defaultdict(list)
    for node in nodes:
        if chosen is None or not reached.isdisjoint(node.output):
            for inner in protos.all_nodes([node]):
                if _QUANTISED.search(inner.op_type):
                    found[protos.full_name(inner)].append(inner.name or inner.output[0])
    if found:
        lines = [f"  {op}: {listed(names, most=3)}" for op, names in sorted(found.items())]
        advice = (
            "Train the float model that it was made from, and quantise the result. "
            "Or name in `trainable` only weights that come after these nodes."
        )
        raise Error("\n".join(["The model is quantised, and these operators have no gradient:", *lines, advice]))
