"""The pass that leaves a small set of canonical operators, so that gradients and backends have few cases to know."""

import functools

from stageline.compiler.graph.quantisation import recognise_quantised
from stageline.compiler.graph.rewriting import rewrite
from stageline.compiler.plan import Plan, Request
from stageline.ops.rules import Rules
from stageline.ops.tables import SIMPLIFY


def simplify(plan: Plan, request: Request) -> None:
    """Shapes change by Reshape, Transpose, Slice and Expand only, gathers are Takes, and reductions keep their axes."""
    recognise_quantised(plan.graph, request)
    if not (request.optimizer or request.totals):
        rewrite(plan.graph, SIMPLIFY)
        return
    # The next passes look for sums and means over the batch, and must find the same nodes at any batch size.
    # So a sum over one example stays, and so do nodes that are equal only at this size.
    keeping = functools.partial(SIMPLIFY["ReduceSum"], keep=True)
    rewrite(plan.graph, Rules(SIMPLIFY | {"ReduceSum": keeping}), merge=False)
