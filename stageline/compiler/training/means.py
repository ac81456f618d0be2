"""Weighting an update's micro-batches as if they were one big batch.

The loss is arithmetic on sums over the examples. The host adds up those that follow from the feeds, such as a count
of labels, for the whole update. If the loss is linear in the others, each micro-batch can work out its own share.
"""

from collections.abc import Collection, Iterable
from dataclasses import replace

from stageline.builder.emitter import Emitter
from stageline.compiler.batching.sums import Sums, find_sums
from stageline.compiler.batching.tracing import ADDITIVE
from stageline.compiler.graph.rewriting import Rewriter, clone, drop_dead_nodes, is_pure, merge_equal_nodes
from stageline.compiler.importing.importer import LOSS
from stageline.compiler.plan import KEY, Plan, Request, grad
from stageline.compiler.training.totals import split_totals
from stageline.ir.dtypes import FLOAT64, is_float
from stageline.ir.errors import Error
from stageline.ir.graph import Graph, Node, Role, Value, ancestors, descendants
from stageline.ir.operators import TAKE, VIEWS
from stageline.ir.protos import all_nodes
from stageline.ir.sizes import fix, is_open
from stageline.ops.tensor import Tensor

MICRO_BATCHES = "stageline/micro_batches"  # the setting that says how many the update has


def total_name(count: str) -> str:
    """The setting that has the sum of one of `Plan.counts` over the update."""
    return f"{count}/total"


def beyond_feeds(graph: Graph) -> set[Value]:
    """The values that cannot be known from the caller's feeds alone, or only by a loop that might not end."""
    drawn = [value for node in graph.nodes if not is_pure(node) or _loops(node) for value in node.outputs]
    held = [*graph.inputs_with(Role.WEIGHT), *graph.inputs_with(Role.SETTING)]
    return descendants(graph.nodes, [*held, graph.inputs[KEY], *drawn])


def _loops(node: Node) -> bool:
    return "Loop" in (node.op, *(inner.op_type for body in node.bodies for inner in all_nodes(body.node)))


def weigh_batches(plan: Plan, request: Request) -> None:
    """No result depends on how the examples are divided into batches, or else `plan.mixing` has a warning.

    In training the reduction is settled. If it is "weighted", the mean of the micro-batches' losses is the big batch's.
    """
    readings = find_sums(plan.graph, request)
    if request.totals:
        split_totals(plan, request, sums := next(readings))
        readings = iter([sums])
    if request.optimizer:
        _weigh_loss(plan, request, readings)
    if request.totals or request.optimizer:
        merge_equal_nodes(plan.graph)
        drop_dead_nodes(plan.graph)


def _weigh_loss(plan: Plan, request: Request, candidates: Iterable[Sums]) -> None:
    graph, loss = plan.graph, plan.graph.outputs[LOSS]
    if loss.size != 1 or loss.dtype.kind != "f":
        raise Error(f"The loss {request.loss!r} is {loss.type}, but must be a float scalar. Take its mean.")
    if request.reduction in ("mean", "sum"):
        plan.reduction = request.reduction
        return
    # A sum that the host adds up has no gradient, so one whose gradient is wanted stays on the device.
    local = beyond_feeds(graph) | descendants(graph.nodes, [graph.outputs[grad(x)] for x in request.gradients])
    readings = []
    for sums in candidates:
        readings.append(reading := _Loss(loss, sums, local))
        if reading.can_be_weighted:
            break
    else:  # the batch's axis is the one that stays unmixed for longest
        order = {node.name: number for number, node in enumerate(graph.nodes)}
        reading = max(readings, key=lambda each: order.get(each.mixer, len(order)))
    cause = reading.mixer and f"mixes the examples of a micro-batch, at {reading.mixer}"
    if request.reduction and not reading.can_be_weighted:
        raise Error(
            "reduction='weighted' needs a loss that is a sum of means and sums whose counts follow from the feeds, "
            f"and {request.loss!r} {cause or 'is not'}. Use 'mean' or 'sum'."
        )
    plan.reduction = request.reduction or ("weighted" if reading.can_be_weighted and reading.degree <= 0 else "mean")
    if cause:
        plan.mixing[LOSS] = (
            f"The loss {request.loss!r} {cause}. So it depends on the micro-batch, and an update is not that of one "
            "big batch. To accept that, pass reduction='mean'."
        )
    if plan.reduction == "weighted" and not reading.is_plain_mean:
        clones = _Share(plan, reading).build()
        for name in (LOSS, *map(grad, request.gradients)):
            graph.outputs[name] = clones.get(graph.outputs[name], graph.outputs[name])


class _Loss:
    """How the loss is made of sums over the examples."""

    def __init__(self, loss: Value, found: Sums, local: Collection[Value]) -> None:
        behind = ancestors([loss], stop=lambda x: x.producer not in found.arithmetic)
        self.sums = found.sums & behind
        self.nodes = {node: counts for node, counts in found.arithmetic.items() if behind & {*node.outputs}}
        self.local = {x for x in self.sums if x in local}  # what depends on sums that only the device knows
        self.mixer = found.mixed.get(loss, "")
        self.degrees = dict.fromkeys(self.sums, 1)  # twice the examples make a value 2 ** degree times as large
        # Whether equal micro-batches need no weights.
        self.is_plain_mean = self.local == self.sums
        for node, counts in self.nodes.items():
            self.measure(node, counts)
            if positions := [n for n, x in enumerate(node.inputs) if x in self.local]:
                self.local.update(node.outputs)
                self.mixer = self.mixer or ("" if _is_linear(node, positions) else node.name)
        self.degree = self.degrees.get(loss, 0)
        self.is_plain_mean &= self.degree == 0
        self.can_be_weighted = not self.mixer and found.rows.isdisjoint(behind)

    def measure(self, node: Node, counts: dict[int, int]) -> None:
        degrees = [counts.get(n) or self.degrees.get(x, 0) for n, x in enumerate(node.inputs) if x]
        if node.op in ("Mul", "MatMul", "Div"):
            degree = degrees[0] - degrees[1] if node.op == "Div" else sum(degrees)
        else:
            degrees = degrees[:1] if node.op in (*VIEWS, "ReduceSum", TAKE) else degrees
            degree = degrees[0] * -1 if node.op == "Reciprocal" else max(degrees)
            self.is_plain_mean &= not any(degrees) or (node.op in ADDITIVE and len(set(degrees)) == 1)
        self.degrees.update(dict.fromkeys(node.outputs, degree))
        self.is_plain_mean &= all(x.number is not None for n, x in enumerate(node.inputs) if x and n in counts)


def _is_linear(node: Node, positions: list[int]) -> bool:
    """In the inputs at these positions, together."""
    if node.is_dynamic or (node.op == "Cast" and not is_float(node.output.dtype) and is_float(node.operands[0].dtype)):
        return False
    if node.op in ("Mul", "MatMul"):
        return len(positions) == 1
    if node.op in ("Div", TAKE):
        return positions == [0] and is_float(node.output.dtype)
    return node.op in ADDITIVE or (node.op == "Where" and 0 not in positions)


class _Share:
    """Builds the loss's arithmetic a second time, on sums that stand for those of the whole update.

    The first stays for whoever fetches the loss, which is the micro-batch's own.
    """

    def __init__(self, plan: Plan, loss: _Loss) -> None:
        self.plan, self.loss, self.b = plan, loss, Rewriter(plan.graph)
        self.clones: dict[Value, Value] = {}

    def build(self) -> dict[Value, Value]:
        graph = self.plan.graph
        nodes, graph.nodes = graph.nodes, []
        for node in nodes:
            graph.nodes.append(node)
            with self.b.at(node.place, node.name):
                if node.output in self.loss.sums:
                    x = self.b.tensor(node.output)
                    self.clones[x.value] = (self.scaled(x) if x.value in self.loss.local else self.total(x)).value
                elif node in self.loss.nodes:
                    self.repeat(node)
        return {old: new for old, new in self.clones.items() if old not in self.loss.sums}

    def scaled(self, x: Tensor) -> Tensor:
        return x * setting(self.b, MICRO_BATCHES).astype(x.dtype)

    def total(self, x: Tensor) -> Tensor:
        """The host adds it up over the update."""
        if x.value.number is not None:
            return self.scaled(x)
        if is_open(x.shape):
            fix(x.shape)
        self.plan.counts.append(name := f"stageline/count{len(self.plan.counts)}")
        self.plan.graph.outputs[name] = x.value
        return self.b.declare(total_name(name), FLOAT64, x.shape, Role.SETTING).astype(x.dtype)

    def repeat(self, node: Node) -> None:
        inputs = [x and self.clones.get(x, x) for x in node.inputs]
        for position, power in self.loss.nodes[node].items():
            count = node.inputs[position]
            assert count
            x = self.b.tensor(count)
            inputs[position] = (self.total(x) if power == 1 else 1 / self.total(1 / x)).value
        if node.op == "Div" and node.operands[1] in self.clones and is_float(node.output.dtype):
            # A mean over nothing at all adds nothing to the gradient.
            a, by = (self.b.tensor(x) for x in inputs if x)
            self.clones[node.output] = (a / by.op.Where(by == 0, float("inf"), by)).value
        else:
            copy = clone(self.plan.graph, replace(node, inputs=tuple(inputs)), made := dict[Value, Value]())
            self.plan.graph.nodes.append(copy)
            self.clones |= made


def setting(b: Emitter, name: str) -> Tensor:
    """A number that the host supplies for each update."""
    return b.tensor(b.graph.inputs[name]) if name in b.graph.inputs else b.declare(name, FLOAT64, (), Role.SETTING)
