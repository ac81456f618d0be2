"""From a few constraints to a signature for every node, along one axis of the mesh.

Going down the graph, each node takes the cheapest signature that follows from its inputs. Going up, a node that all
shards would run whole is divided, if all its readers want just a part and that takes no communication.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence

from stageline.compiler.graph.rewriting import Rewriter
from stageline.compiler.lowering.cost import multiply_adds
from stageline.compiler.sharding.signatures import Signature, signatures
from stageline.ir.graph import Graph, Node, Phase, Role, Value, readers
from stageline.ir.operators import ACCUMULATE, CROSS_ENTROPY, EFFECTS, MOVE, TAP
from stageline.ir.parts import BROADCAST, PARTIAL, Constraint, Sharing, Split
from stageline.ops.tables import DEFINITIONS, SIMPLIFY
from stageline.ops.tensor import Tensor

Hints = Mapping[Node, tuple[Value, Constraint]]  # how a node is to take or leave one of its values

_OPENED = (CROSS_ENTROPY, "ArgMax", "Softmax", "LogSoftmax", "LayerNormalization", "RMSNormalization")
_PER_BYTE = 4  # multiply-adds. Fixed, so that all plans of a model agree; and low, as dividing work saves memory too.


def sharing_for(constraint: Constraint, x: Value, shards: int) -> Sharing:
    if isinstance(constraint, int):
        return Split.even(x.shape, constraint % len(x.shape), shards) if x.size else BROADCAST
    return constraint


def traffic(x: Value, source: Sharing, target: Sharing, shards: int) -> float:
    """The bytes that a shard sends. A reduce-scatter counts as an all-reduce, since a gather tends to follow it."""
    if source in (target, BROADCAST) or target == PARTIAL:
        return 0.0 if source == target else 1e-3
    share = 2 if source == PARTIAL else 1 if target == BROADCAST else 1 / shards
    return max(x.nbytes, 1) * share * (shards - 1) / shards


class Propagation:
    """`shards_at` gives the size of the axis where a node runs. `whole` are the variables that no shard may divide."""

    def __init__(
        self, graph: Graph, axis: int, shards_at: Callable[[Node], int], hints: Hints, whole: Collection[Value]
    ) -> None:
        self.graph, self.axis, self.shards_at, self.hints, self.whole = graph, axis, shards_at, hints, whole
        self.variables: dict[Value, Sharing] = {}
        self.chosen: dict[Node, Signature] = {}
        self.converted: dict[Value, set[Sharing]] = defaultdict(set)
        self.reading: dict[Value, list[Node]] = {}
        self.unreduced: set[Value] = set()  # gradients that may go into their accumulators as partial sums

    def of(self, x: Value) -> Sharing:
        if x.producer in self.chosen:
            return self.chosen[x.producer].outputs[x.producer.outputs.index(x)]
        return self.variables.get(x, BROADCAST)

    def forward(self) -> None:
        """Settles the weights too: each is held as the first reader that wants a part of it does."""
        for _ in range(2):  # a tied weight that a late reader has split may suit an early one as well
            self.converted = defaultdict(set, {x: {BROADCAST} for x in self.graph.outputs.values()})
            nodes = self.down(lambda node: node.place.phase is Phase.FORWARD)
            self.up(nodes)
            for x, sharing in (pair for node in nodes for pair in self.chosen[node].pairs(node)):
                if x.role is Role.WEIGHT and isinstance(sharing, Split) and x not in self.whole:
                    self.variables.setdefault(x, sharing)

    def rest(self, weight_of: Mapping[Value, Value], may_be_partial: bool) -> None:
        """State is held like its weight. Where that is whole, the accumulator may wait for the update to be reduced."""
        for state, weight in weight_of.items():
            split = self.of(weight)
            if isinstance(split, Split) and state.shape[split.dim :][:1] == (split.size,):
                self.variables[state] = split
        for node in reversed(self.graph.nodes) if may_be_partial else ():
            if node.op == ACCUMULATE:
                target, x = node.operands
                if target.is_accumulator and target not in self.variables and target not in self.whole:
                    self.unreduced.update((target, x))
            elif node.outputs and node.output in self.unreduced and (linear := Signature.linear(node)):
                self.unreduced.update(x for x, sharing in linear.pairs(node) if sharing == PARTIAL)
        self.up(self.down(lambda node: node.place.phase is not Phase.FORWARD))

    def down(self, picked: Callable[[Node], bool]) -> list[Node]:
        nodes, self.graph.nodes = self.graph.nodes, []
        self.reading = readers(filter(picked, nodes))
        for node in nodes:
            self.decide(node) if picked(node) else self.graph.nodes.append(node)
        return list(filter(picked, self.graph.nodes))

    def decide(self, node: Node) -> None:
        shards = self.shards_at(node)
        offered = list(self.candidates(node, shards))
        first = self.of(node.operands[0]) if node.operands else BROADCAST
        if node.op in _OPENED and isinstance(first, Split) and all(x.inputs[0] != first for x in offered):
            for inner in self.opened(node):
                self.decide(inner)
            return
        self.chosen[node] = best = min(offered, key=lambda signature: self.cost(node, signature, shards))
        for x, sharing in best.pairs(node):
            self.converted[x].add(sharing)
        if node.op == ACCUMULATE and best.inputs[0] == PARTIAL:
            self.variables[node.operands[0]] = PARTIAL
        self.graph.nodes.append(node)

    def opened(self, node: Node) -> list[Node]:
        """The node's definition, whose reductions can be divided one by one."""
        b, before = Rewriter(self.graph, SIMPLIFY), len(self.graph.nodes)
        with b.at(node.place, node.name):
            results = DEFINITIONS[node.op](*(x and b.tensor(x) for x in node.inputs), **node.attrs)
        nodes, self.graph.nodes[before:] = self.graph.nodes[before:], []
        for output, result in zip(node.outputs, [results] if isinstance(results, Tensor) else results, strict=False):
            output.producer = Node("Identity", (result.value,), (output,), {}, node.name, node.place)
            nodes.append(output.producer)
        return nodes

    def candidates(self, node: Node, shards: int) -> Iterator[Signature]:
        whole = Signature.whole(node)
        if node.op == MOVE:
            yield self.moved(node, self.of(node.operands[0]))
            return
        divided = list(signatures(node, shards, self.of)) if shards > 1 else []
        if node in self.hints and shards > 1 and (constrained := self.constrained(node, divided, shards)):
            yield from constrained
            return
        linear = Signature.linear(node)
        if node.op in EFFECTS:  # which cannot write to a converted copy
            target, x = node.operands[0], node.operands[-1]
            begins = node.op == ACCUMULATE and target in self.unreduced and not self.converted[target]
            held = PARTIAL if begins and self.of(x) == PARTIAL else self.of(target)
            yield whole if held == BROADCAST else Signature((held, held), ())
            return
        yield from (x for x in divided if any(_same_dimension(self.of(v), s) for v, s in x.pairs(node)))
        # A partial sum with several readers is reduced once, for all of them.
        if linear and any(self.of(x) == PARTIAL and len(set(self.reading.get(x, ()))) < 2 for x in node.operands):
            yield linear
        yield whole

    def constrained(self, node: Node, divided: Sequence[Signature], shards: int) -> list[Signature]:
        x, constraint = self.hints[node]
        if node.op == TAP:
            return [Signature((sharing := sharing_for(constraint, x, shards),), (sharing,))]
        assert isinstance(constraint, int)
        position = (*node.inputs, *node.outputs).index(x)
        found = ((each, (*each.inputs, *each.outputs)[position]) for each in divided)
        return [each for each, split in found if isinstance(split, Split) and split.dim == constraint % len(x.shape)]

    def moved(self, node: Node, wanted: Sharing) -> Signature:
        """Between meshes, any split can become any other."""
        source, shards = self.of(node.operands[0]), node.attrs["to"][self.axis]
        target = sharing_for(wanted.dim, node.output, shards) if isinstance(wanted, Split) and shards > 1 else BROADCAST
        return Signature((BROADCAST if source == PARTIAL else source,), (target,))

    def cost(self, node: Node, signature: Signature, shards: int) -> float:
        total = multiply_adds(node) / _PER_BYTE / (shards if signature.is_divided else 1)
        for x, wanted in dict.fromkeys(signature.pairs(node)):
            total += min(traffic(x, had, wanted, shards) for had in self.at_hand(x))
        for x, sharing in zip(node.outputs, signature.outputs, strict=True):
            if sharing == PARTIAL and x not in self.unreduced:  # a little less, as it may yet join another
                total += 0.99 * traffic(x, PARTIAL, BROADCAST, shards) - 2e-3
        return total

    def at_hand(self, x: Value) -> set[Sharing]:
        return {self.of(x)} | (self.converted[x] & {BROADCAST})

    def up(self, nodes: Sequence[Node]) -> None:
        wanted: dict[Value, set[Sharing]] = defaultdict(set, {x: {BROADCAST} for x in self.graph.outputs.values()})
        for node in reversed(nodes):
            asked = [wanted[x] for x in node.outputs]
            idle = set(self.chosen[node].outputs) == {BROADCAST} and node not in self.hints
            if idle and any(asked) and all(isinstance(x, Split) and len(each) == 1 for each in asked for x in each):
                self.chosen[node] = next(self.supplying(node, asked), self.chosen[node])
            for x, sharing in self.chosen[node].pairs(node):
                wanted[x].add(sharing)

    def supplying(self, node: Node, asked: Sequence[set[Sharing]]) -> Iterator[Signature]:
        """Signatures that give just what is asked for, from inputs that cost no more than now."""
        now, splits = (
            self.chosen[node],
            {x: next(iter(each)) for x, each in zip(node.outputs, asked, strict=True) if each},
        )
        if node.op == MOVE:
            yield Signature(now.inputs, (splits[node.output],))
            return
        for each in signatures(node, self.shards_at(node), lambda x: splits.get(x, BROADCAST)):
            gives = all(
                splits.get(x, sharing) == sharing for x, sharing in zip(node.outputs, each.outputs, strict=True)
            )
            if gives and set(now.inputs) <= {BROADCAST}:
                yield each


def _same_dimension(had: Sharing, wanted: Sharing) -> bool:
    """A node divides its work only along a dimension that an input is split in already."""
    return isinstance(had, Split) and isinstance(wanted, Split) and had.dim == wanted.dim
