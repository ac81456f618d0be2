"""A plan's graph with no effects and no host: its results follow from its inputs alone."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from stageline.compiler.graph.rewriting import Rewriter
from stageline.compiler.passes import build, read
from stageline.compiler.placement import place
from stageline.compiler.plan import NORM, Layout, Plan, Request
from stageline.compiler.training.autodiff import differentiate
from stageline.compiler.training.means import total_name
from stageline.compiler.training.sparse import lookups
from stageline.compiler.training.updates import add_updates
from stageline.export.training.settings import SKIPPED, STEP, Settings
from stageline.ir.dtypes import FLOAT32, FLOAT64, INT64
from stageline.ir.graph import Graph, Node, Phase, Place, Value
from stageline.ir.operators import ACCUMULATE, ASSIGN, PUT
from stageline.ir.sizes import OpenAxes
from stageline.ops.helpers import expand
from stageline.ops.tables import SIMPLIFY
from stageline.ops.tensor import Tensor

APPLIES = "stageline/applies"  # the output that says whether every gradient was finite


def next_name(state: str) -> str:
    return f"stageline/next/{state.removeprefix('stageline/')}"


@dataclass
class Function:
    """`state` names the inputs that the outputs of their `next_name` replace. The `gated` change only if it APPLIES."""

    graph: Graph
    axes: OpenAxes | None
    defaults: dict[str, np.ndarray]
    state: list[str] = field(default_factory=list)
    gated: list[str] = field(default_factory=list)


def forward(request: Request) -> Function:
    """The outputs, and the gradients that are asked for, of a request that trains nothing."""
    plan = build(read(request), request, Layout(), passes=[place, differentiate])
    return _Unfolding(plan, request, seed=0).function


def update(request: Request, seed: int) -> Function:
    assert request.optimizer
    plan = build(read(request), request, Layout(), passes=[place, _mark_rows, differentiate, add_updates])
    return _Unfolding(plan, request, seed).function


def _touched_name(table: str) -> str:
    return f"stageline/touched/{table}"


def _mark_rows(plan: Plan, request: Request) -> None:
    """For each sparse table, an output says which of its rows are looked up."""
    assert request.optimizer
    b, tables = (
        Rewriter(plan.graph, SIMPLIFY),
        request.source.chosen(request.optimizer.sparse, "the optimizer's sparse"),
    )
    for name, found in lookups(plan.graph, [name for name in tables if name in request.trainable]).items():
        with b.at(Place(0), name):
            rows, count = (
                b.op.Concat(*(b.tensor(x).reshape(1, x.size) for x in found), axis=1),
                plan.graph.inputs[name].shape[0],
            )
            hits = b.call(PUT, expand(b.constant(1, FLOAT32), (*rows.shape, 1)), rows, size=count)
            plan.graph.outputs[_touched_name(name)] = (hits.reshape(count) > 0).value


class _Unfolding:
    """Walks the phases in order. `latest` has what stands for each setting, and for each variable that has changed."""

    def __init__(self, plan: Plan, request: Request, seed: int) -> None:
        graph = self.graph = plan.graph
        nodes, graph.nodes = sorted(graph.nodes, key=lambda node: node.place.phase), []
        self.b, self.latest, self.gated = Rewriter(graph, SIMPLIFY), dict[Value, Value](), dict[Value, Value]()
        with self.b.at(Place(0), "settings"):
            settings = Settings(self.b, seed)
            self.supply(settings.of_any_graph())
            if request.optimizer and plan.trained:
                self.supply(settings.of_an_update(plan, request.optimizer))
        totals = {graph.inputs[total_name(name)]: graph.outputs.pop(name) for name in plan.counts}
        for node in nodes:
            with self.b.at(Place(0), node.name):
                for total in (x for x in node.operands if x in totals):  # of this one micro-batch
                    self.latest[total] = self.read(totals[total]).astype(FLOAT64).value
                self.add(node)
        graph.outputs = {name: self.read(value).value for name, value in graph.outputs.items()}
        self.function = Function(graph, request.open, settings.defaults)
        if plan.trained:
            with self.b.at(Place(0), "state"):
                self.give_state(settings)

    def supply(self, found: Mapping[str, Tensor]) -> None:
        self.latest |= {self.graph.inputs[name]: x.value for name, x in found.items() if name in self.graph.inputs}

    def read(self, value: Value) -> Tensor:
        return self.b.tensor(self.latest.get(value, value))

    def add(self, node: Node) -> None:
        if node.op not in (ASSIGN, ACCUMULATE):
            node.redirect(self.latest)
            node.place = replace(node.place, phase=Phase.FORWARD)
            self.graph.nodes.append(node)
            return
        target, content = node.operands
        if node.op == ACCUMULATE and target in self.latest:
            self.latest[target] = (self.read(target) + self.read(content)).value
        elif node.place.phase is Phase.UPDATE:
            choice = content.producer  # of the old content, if a gradient is not finite
            is_choice = choice and choice.op == "Where" and choice.operands[2] is target
            self.gated[target] = choice.operands[1] if choice and is_choice else content
        elif node.op == ACCUMULATE or not target.is_accumulator:  # an accumulator starts as its first term
            self.latest[target] = self.read(content).value

    def give_state(self, settings: Settings) -> None:
        b, outputs = self.b, self.graph.outputs
        for variable, new in self.gated.items():
            if touched := outputs.get(_touched_name(variable.owner or variable.name)):
                rows = b.tensor(touched).reshape(-1, *[1] * (len(variable.shape) - 1))
                new = b.op.Where(rows, b.tensor(new), b.tensor(variable)).value
            outputs[next_name(variable.name)] = new
        for variable in self.gated:
            outputs.pop(_touched_name(variable.name), None)
        applies = b.tensor(outputs[NORM]) < np.inf
        outputs[APPLIES], outputs[NORM] = applies.value, b.tensor(outputs[NORM]).astype(FLOAT32).value
        outputs[next_name(STEP)] = (settings.step + 1).value
        outputs[next_name(SKIPPED)] = (settings.skipped + (~applies).astype(INT64)).value
        self.function.gated = [variable.name for variable in self.gated]
        self.function.state = [*self.function.gated, STEP, SKIPPED]
