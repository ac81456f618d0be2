"""What `padding="skip"` means: an output has zeros for the tokens that attention's mask hides."""

import functools
from collections.abc import Iterator
from typing import Any

from stageline.builder.tensor import Tensor
from stageline.compiler.means import beyond_feeds
from stageline.compiler.plan import Plan, Request
from stageline.compiler.rewriting import Rewriter
from stageline.compiler.rows.conditions import Condition, mask_in, visible
from stageline.compiler.rows.following import leading_rows, row_count, rows_of_inputs
from stageline.compiler.rows.liveness import is_self_attention
from stageline.compiler.simplify import SIMPLIFY
from stageline.ir.dtypes import is_float
from stageline.ir.graph import Node, Place, Value
from stageline.ir.operators import ATTENTION, attention_inputs


def zero_padding(plan: Plan, request: Request) -> None:
    """With padding="skip", an output that has a row for each token is zero in the padded ones."""
    if request.padding != "skip":
        return
    graph, b, unknown = plan.graph, Rewriter(plan.graph, SIMPLIFY), beyond_feeds(plan.graph)

    @functools.cache
    def of(item: Any) -> Tensor:
        if isinstance(item, Condition):
            return item.function(of, *item.arguments)
        return b.tensor(item) if isinstance(item, Value) else b.constant(item)

    for name in (name for name in request.outputs if name in graph.outputs):
        y = graph.outputs[name]
        for node in _attention_before(y) if len(y.shape) >= 2 and (is_float(y.dtype) or y.dtype.kind in "iu") else ():
            bias = attention_inputs(node).bias
            if bias and is_self_attention(node) and (mask := mask_in(bias, unknown)) is not None:
                with b.at(y.producer.place if y.producer else Place(), name):
                    seen = visible(of, mask, bool(node.attrs.get("causal")), (*y.shape[:2], y.shape[1]))
                    seen = seen.reshape(*y.shape[:2], *[1] * (len(y.shape) - 2))
                    graph.outputs[name] = b.op.Where(seen, b.tensor(y), 0).value
                break


def _attention_before(y: Value) -> Iterator[Node]:
    """The attention nodes whose rows are the first two axes of y, nearest first."""
    pending, seen = [(y, leading_rows(y.shape, 2))], set()
    for x, rows in pending:
        if not rows or not (node := x.producer) or node in seen or x is not node.output:
            continue
        seen.add(node)
        if node.op == ATTENTION and rows == leading_rows(x.shape, 2) and x.shape[:2] == y.shape[:2]:
            yield node
            pending.append((node.operands[0], rows))
        for operand, own in zip(node.inputs, rows_of_inputs(node, rows) or (), strict=False):
            if operand and row_count(own) == row_count(rows):
                pending.append((operand, own))
