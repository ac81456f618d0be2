"""The prelude: what the host needs to know about the feeds before any device starts."""

from stageline.compiler.graph.rewriting import Rewriter, clone, drop_dead_nodes
from stageline.compiler.plan import Bounds, Plan, Request
from stageline.compiler.training.means import beyond_feeds
from stageline.compiler.training.sparse import lookups, rows_name
from stageline.ir.graph import Graph, Place, Role, Value, ancestors, describe
from stageline.ir.operators import CROSS_ENTROPY, TAKE
from stageline.ir.sizes import room
from stageline.ops.losses import heeded
from stageline.ops.tables import SIMPLIFY


def add_prelude(plan: Plan, request: Request) -> None:
    """The prelude gives the counts of the loss's means, the rows of sparse tables, and the extremes of indices."""
    graph = plan.graph
    counted = {name: graph.outputs.pop(name) for name in plan.counts}
    unknown = beyond_feeds(graph)
    prelude = Graph(graph.opset, inputs=dict(graph.inputs), devices=[0], names=dict(graph.names))
    clones: dict[Value, Value] = {}
    prelude.nodes = [clone(prelude, node, clones, place=Place(0)) for node in graph.nodes if node.output not in unknown]
    prelude.outputs = {name: clones.get(value, value) for name, value in counted.items()}

    b, checked = Rewriter(prelude, SIMPLIFY), set()
    for node in graph.nodes:
        if node.op in (TAKE, CROSS_ENTROPY) and node.operands[1] not in unknown and node.operands[1].size:
            table, indices = node.operands
            size = table.shape[1 if node.op == TAKE else -1]
            if (check := (indices, size, node.op, node.attrs.get("wrap"), node.attrs.get("ignore"))) in checked:
                continue
            checked.add(check)
            feeds = tuple(sorted(value.name for value in ancestors([indices]) if value.role is Role.FEED))
            name, low = f"stageline/bounds{len(plan.bounds)}", -size if node.attrs.get("wrap") else 0
            where = describe(node.name, "a lookup" if node.op == TAKE else "a loss", node.place)
            plan.bounds.append(Bounds(name, low, size, where, feeds))
            with b.at(Place(0), node.name):
                used = heeded(b.tensor(clones.get(indices, indices)), node.attrs.get("ignore"))
                prelude.outputs.update({f"{name}/min": used.min().value, f"{name}/max": used.max().value})
    tables = request.source.chosen(request.optimizer.sparse, "the optimizer's sparse") if request.optimizer else []
    for table_name, found in lookups(graph, [name for name in tables if name in request.trainable]).items():
        with b.at(Place(0), table_name):
            rows = b.op.Concat(*(b.tensor(clones.get(x, x)).reshape(x.size) for x in found), axis=0).value
        prelude.outputs[rows_name(table_name)], plan.sparse[table_name] = rows, room(rows.size)
    drop_dead_nodes(prelude)
    drop_dead_nodes(graph)
    plan.prelude = Plan(prelude) if prelude.outputs else None
