"""Which rows of each tensor are live, found backwards from the results.

A row is dead if a mask hides it as a key or multiplies it by zero, if its label is ignored, or if a lookup or a slice
passes it by. A node that treats each row on its own hands that on to its inputs. Any other node reads all of theirs.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from stageline.compiler.graph.following import Rows, leading_rows, row_count, rows_of_inputs
from stageline.compiler.graph.masks import may_hide
from stageline.compiler.plan import grad
from stageline.compiler.rows import conditions
from stageline.compiler.rows.conditions import Condition, Mask
from stageline.compiler.training.means import beyond_feeds
from stageline.ir.dtypes import FLOAT32
from stageline.ir.graph import Graph, Node, Role, Value, descendants, viewed_through
from stageline.ir.operators import ATTENTION, CROSS_ENTROPY, MATRIX_PRODUCTS, TAKE, VIEWS
from stageline.ir.slices import slice_ranges
from stageline.ops.attention import attention_inputs

SKIPPED = "skipped"
_MOST_CONDITIONS = 6  # for one tensor. More come from a loop over its rows, which reads them all.


class Live(NamedTuple):
    """The rows that meet any of the conditions."""

    rows: Rows
    conditions: frozenset[Condition]


@dataclass
class Packed:
    """How a node could run on live rows alone."""

    result: Live
    # Of each input: its live rows, or else only the digits that it has, if any. Then all of it is read.
    inputs: list[Live | Rows]
    mask: Mask | None = None  # of attention


@dataclass
class Liveness:
    packed: dict[Node, Packed] = field(default_factory=dict)
    # For a value of which all rows are live, what reads them: a node, or the name of an output.
    readers: dict[Value, Node | str] = field(default_factory=dict)
    gradients: set[str] = field(default_factory=set)  # the outputs that are fetched gradients
    masked: list[Node] = field(default_factory=list)  # the attention nodes that have a mask, last first


def find_live_rows(graph: Graph, gradients: Sequence[str]) -> Liveness:
    """`gradients` names the tensors whose gradients are fetched."""
    return _Walk(graph, gradients).run()


def verdict(liveness: Liveness, advising: bool = True) -> str:
    """It completes "Padding is". A model whose attention has no mask has none."""
    blocked = next((node for node in liveness.masked if node not in liveness.packed), None)
    if not blocked:
        return SKIPPED if liveness.masked else ""
    if isinstance(reader := _reader_of_padding(liveness, blocked), str):
        advice = ". With padding='skip' it has zeros there instead" * (advising and reader not in liveness.gradients)
        return f"computed, as the output {reader!r} has it{advice}"
    return f"computed, as {'a node after ' * (reader is blocked)}{reader.name} reads it"


def _reader_of_padding(liveness: Liveness, attention: Node) -> Node | str:
    """What keeps all rows of an attention's result live: the first node after it that mixes them, or an output."""
    x, rows = attention.output, leading_rows(attention.output.shape, 2)
    while isinstance(node := liveness.readers.get(x, attention), Node) and node is not attention:
        for after in (leading_rows(node.output.shape, axes) for axes in (1, 2)):
            pairs = zip(node.inputs, rows_of_inputs(node, after) or (), strict=False)
            if after and row_count(after) == row_count(rows) and (x, rows) in pairs:
                x, rows = node.output, after
                break
        else:
            break
    return node


def _hides_outright(bias: Value) -> bool:
    """Whether it is a choice between 0 and minus infinity."""
    while (maker := bias.producer) and maker.op in ("Reshape", "Expand"):
        bias = maker.operands[0]
    return bool(maker and maker.op == "Where" and {x.number for x in maker.operands[1:]} == {0, -math.inf})


class _Walk:
    def __init__(self, graph: Graph, gradients: Sequence[str]) -> None:
        # Where a mask is zero its own gradient is not, so a mask whose gradient is fetched proves nothing.
        fetched = [graph.outputs[grad(name)] for name in gradients]
        self.graph, self.unknown = graph, beyond_feeds(graph) | descendants(graph.nodes, fetched)
        self.fed = descendants(graph.nodes, graph.inputs_with(Role.FEED)) - self.unknown
        self.live: dict[Value, Live] = {}
        self.found = Liveness(readers={value: name for name, value in graph.outputs.items()})
        self.found.gradients = set(map(grad, gradients))

    def run(self) -> Liveness:
        for node in reversed(self.graph.nodes):
            if node.output not in self.unknown:
                continue
            whole = node.output in self.found.readers
            alone = not any(x in self.live or x in self.found.readers for x in node.outputs[1:])
            packed = self.packing(node, None if whole else self.live.get(node.output)) if alone else None
            selected = self.selection(node)
            # Pooling drops padded tokens, which is worth more than the whole examples that an ignored label drops.
            masks = selected if node.op in ("Mul", "Where") else ()
            if packed and any(isinstance(x, Live) and len(x.rows) > len(packed.result.rows) for x in masks):
                packed = None
            if packed:
                self.found.packed[node] = packed
            wanted = packed.inputs if packed else selected
            for position, x in enumerate(node.inputs):
                if x is not None:
                    self.read(x, next(iter(wanted[position:]), ()), node)
        return self.found

    def read(self, x: Value, wanted: Live | Rows, reader: Node) -> None:
        before = self.live.get(x, wanted)
        partly = isinstance(wanted, Live) and not any(x.function is conditions.every_row for x in wanted.conditions)
        if partly and isinstance(wanted, Live) and isinstance(before, Live) and wanted.rows == before.rows != ():
            self.live[x] = Live(wanted.rows, wanted.conditions | before.conditions)
            if len(self.live[x].conditions) <= _MOST_CONDITIONS:
                return
        self.found.readers.setdefault(x, reader)

    def packing(self, node: Node, live: Live | None) -> Packed | None:
        if node.op == ATTENTION:
            return self.attention(node, live)
        if node.op == CROSS_ENTROPY and node.attrs["ignore"] is not None and node.operands[1] in self.fed:
            labels = node.operands[1]  # where they are ignored the loss is 0, which is what a dead row becomes
            rows = leading_rows(labels.shape, len(labels.shape))
            live = _only(rows, conditions.heeded, labels, node.attrs["ignore"]) if rows else None
        if not live:
            return None
        if (inputs := rows_of_inputs(node, live.rows)) is None:
            before = self.before_slice(node, live) if node.op == "Slice" and not node.is_dynamic else None
            return before and Packed(live, [before])
        return Packed(live, [Live(x, live.conditions) if row_count(x) == row_count(live.rows) else x for x in inputs])

    def attention(self, node: Node, live: Live | None) -> Packed | None:
        q, k, _, bias, segments, *_ = attention_inputs(node)
        mask = conditions.mask_in(bias, self.unknown) if bias else 0.0
        if mask is None or segments or node.is_dynamic:
            return None
        # Under a finite mask, a query whose whole window is hidden still attends to it.
        if node.attrs.get("window") and bias and not _hides_outright(bias):
            return None
        causal, own = bool(node.attrs.get("causal")), is_self_attention(node)
        described = Mask(mask, causal, (*q.shape[:2], k.shape[1]))
        if fed := self.is_fed(mask):
            self.found.masked.append(node)
        if not live and fed and not own:  # only its keys have padding
            live = _only(leading_rows(q.shape, 2), conditions.every_row, math.prod(q.shape[:2]))
        rows = leading_rows(k.shape, 2)
        if not (live and rows and live.rows == leading_rows(q.shape, 2) != () and q.dtype == FLOAT32 and k.size):
            return None
        if fed:
            seen = Condition(conditions.seen_keys, (described,))
        elif own and (
            causal or (bias and may_hide(bias, conditions.LOW))
        ):  # a decoder needs no mask for padding that comes last
            queries = frozenset(x for x in live.conditions if x.function is not conditions.up_to_last)
            seen = Condition(conditions.up_to_last, (queries, q.shape[:2]))
        else:
            return None
        # A few keys too many, which stay hidden, save self-attention a gather in every layer.
        keys = Live(rows, frozenset([seen, *(live.conditions if own else ())]))
        return Packed(live, [live, keys, keys], described)

    def is_fed(self, mask: object) -> bool:
        return any(map(self.is_fed, mask.arguments)) if isinstance(mask, Condition) else mask in self.fed

    def selection(self, node: Node) -> list[Live | Rows]:
        """What a node reads whose own result is all there."""
        x, shape = node.operands[0] if node.operands else None, node.output.shape
        if node.is_dynamic or not x or not node.output.size:
            return []
        if node.op == TAKE and node.operands[1] not in self.unknown:
            return [_only(leading_rows(x.shape, 2), conditions.picked, node.operands[1], x.shape[1])]
        if node.op == "Slice" and (before := self.before_slice(node, None)):
            return [before]
        for position, mask in enumerate(node.operands[: {"Mul": 2, "Where": 1}.get(node.op, 0)]):
            mask = viewed_through(mask, ("Expand", "Cast")) if _keeps_zeros(mask) else mask
            varying = [axis for axis in range(-len(mask.shape), 0) if mask.shape[axis] != 1]
            if mask in self.fed and varying and varying[-1] != -1:
                grid = shape[: varying[-1] + 1]
                rows = leading_rows(shape, len(grid))
                kept, dropped = (_only(rows, conditions.holds, mask, side, grid, len(shape)) for side in (True, False))
                wanted = [kept, kept] if node.op == "Mul" else [kept, kept, dropped]
                pairs = enumerate(zip(node.operands, wanted, strict=True))
                return [live if n != position and each.shape == shape else () for n, (each, live) in pairs]
        return []

    def before_slice(self, node: Node, live: Live | None) -> Live | None:
        """If it takes some of the rows, each whole."""
        x = node.operands[0]
        if any(bound.const is None for bound in node.operands[1:]) or not node.output.size:
            return None
        ranges = slice_ranges(x.shape, node.inputs[1:]).items()
        taken = tuple((axis, each) for axis, each in ranges if each != (0, x.shape[axis], 1))
        axes = 1 + max([axis for axis, _ in taken] + [digit.axis for digit in (live.rows if live else ())], default=0)
        if not taken or axes == len(x.shape) or any(each.step < 0 for _, each in taken):
            return None
        if live and (live.rows != leading_rows(node.output.shape, axes) or any(c.is_for_keys for c in live.conditions)):
            return None
        after = live.conditions if live else [None]
        moved = frozenset(Condition(conditions.before_slice, (each, x.shape[:axes], taken)) for each in after)
        return Live(leading_rows(x.shape, axes), moved)


def _only(rows: Rows, function: object, *arguments: object) -> Live:
    return Live(rows, frozenset([Condition(function, arguments)]))  # type: ignore[arg-type]


def _keeps_zeros(mask: Value) -> bool:
    """Whether the casts that made it are exact about what is zero, as those from whole numbers to floats are."""
    while mask.producer and mask.producer.op in ("Expand", "Cast"):
        source = mask.producer.operands[0]
        if mask.dtype != source.dtype and not (source.dtype.kind in "biu" and mask.dtype.kind in "bf"):
            return False
        mask = source
    return True


def is_self_attention(node: Node) -> bool:
    """Whether its queries and keys are projected from one tensor."""

    def source(x: Value) -> Value:
        rows = leading_rows(x.shape, 2)
        while rows and (maker := x.producer) and (inputs := rows_of_inputs(maker, rows)):
            whole = [(a, b) for a, b in zip(maker.inputs, inputs, strict=True) if a and row_count(b) == row_count(rows)]
            if not whole:
                break
            x, rows = whole[0]
            if maker.op in MATRIX_PRODUCTS:
                break
        return viewed_through(x, (*VIEWS, "Cast"))

    q, k = node.operands[:2]
    return q.shape[:2] == k.shape[:2] and source(q) is source(k)
