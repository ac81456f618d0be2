"""Quantised operators. They round to integers, where a gradient would stop without a word."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence

from stageline.frontend.source import Source
from stageline.ir import protos
from stageline.ir.errors import Error, listed

_QUANTISED = re.compile(r"[Qq]uantize|Integer|NBits|Bnb4|^Q[A-Z]")


def is_quantised(op: str) -> bool:
    return bool(_QUANTISED.search(op.rpartition(".")[2]))


def check_not_quantised(source: Source, loss: str) -> None:
    """For a session that is to train all of the model."""
    found = defaultdict(list)
    for node in protos.all_nodes(node for _, node in protos.nodes_needed(source.nodes, [loss])):
        if is_quantised(node.op_type):
            found[protos.full_name(node)].append(node.name or node.output[0])
    if found:
        raise refusal(found, "Or leave the quantised weights as they are: add LoRA, or name others in `trainable`.")


def refusal(found: Mapping[str, Sequence[str]], advice: str) -> Error:
    lines = [f"  {op}: {listed(names, most=3)}" for op, names in sorted(found.items())]
    advice = f"Train the float model that it was made from, and quantise the result. {advice}"
    return Error("\n".join(["The model is quantised, and these operators cannot be trained:", *lines, advice]))
