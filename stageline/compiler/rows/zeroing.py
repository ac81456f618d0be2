"""What `padding="skip"` means: an output has zeros for the tokens that attention's mask hides."""

import functools
from collections.abc import Collection, Iterator
from typing import Any

from stageline.compiler.graph.following import Rows, leading_rows, row_count, rows_of_inputs
from stageline.compiler.graph.rewriting import Rewriter
from stageline.compiler.plan import Plan, Request
from stageline.compiler.rows.conditions import Condition, Mask, mask_in, visible
from stageline.compiler.rows.liveness import is_self_attention
from stageline.compiler.training.means import beyond_feeds
from stageline.ir.dtypes import is_float
from stageline.ir.graph import Node, Place, Value
from stageline.ir.operators import ATTENTION
from stageline.ops.attention import attention_inputs
from stageline.ops.tables import SIMPLIFY
from stageline.ops.tensor import Tensor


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
        if is_float(y.dtype) or y.dtype.kind in "iu":
            with b.at(y.producer.place if y.producer else Place(), name):
                for rows, mask in _masks(y, unknown):
                    turned, axes = rows[0].axis > rows[-1].axis, 1 + max(digit.axis for digit in rows)
                    x = b.tensor(y).swapaxes(0, int(turned))  # batch first, as attention has its rows
                    seen = visible(of, mask).reshape(*x.shape[:axes], *[1] * (x.ndim - axes))
                    graph.outputs[name] = b.op.Where(seen, x, 0).swapaxes(0, int(turned)).value
                    break


def _masks(y: Value, unknown: Collection[Value]) -> Iterator[tuple[Rows, Mask]]:
    """The tokens of y may be its first two axes, in either order, or its first alone."""
    both = leading_rows(y.shape, 2)
    for rows in (both, both[::-1], leading_rows(y.shape, 1)):
        for node in filter(is_self_attention, _attention_before(y, rows)):
            q, _, _, bias, *_ = attention_inputs(node)
            if bias and (mask := mask_in(bias, unknown)) is not None:
                yield rows, Mask(mask, bool(node.attrs.get("causal")), (*q.shape[:2], q.shape[1]))


def _attention_before(y: Value, tokens: Rows) -> Iterator[Node]:
    """The attention nodes whose tokens are these rows of y, nearest first."""
    pending, seen = [(y, tokens)], set()
    for x, rows in pending:
        if not rows or not (node := x.producer) or node in seen or x is not node.output:
            continue
        seen.add(node)
        if node.op == ATTENTION and rows == leading_rows(x.shape, 2):
            yield node
            pending.append((node.operands[0], rows))
        for operand, own in zip(node.inputs, rows_of_inputs(node, rows) or (), strict=False):
            if operand and row_count(own) == row_count(rows):
                pending.append((operand, own))
