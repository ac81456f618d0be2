"""Loops and scans whose trips are known, as copies of their bodies. Those have gradients, and can be cut."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import onnx

from stageline.builder.emitter import Emitter
from stageline.ir.errors import Error
from stageline.ir.limits import MOST_TRIPS, MOST_UNROLLED
from stageline.ops.tensor import Tensor

# Takes a body, its arguments and the trip's number, and gives the body's results.
Inline = Callable[[onnx.GraphProto, Sequence[Tensor], int], list[Tensor]]


class Unroller:
    def __init__(self, b: Emitter, spent: Counter[str] | None = None) -> None:
        self.b, self.spent = b, Counter[str]() if spent is None else spent  # by all of a model's unrollers

    def affords(self, trips: int, body: onnx.GraphProto) -> bool:
        """Whether so many more trips are within the limits. If they are, they count against them."""
        nodes = trips * len(body.node)
        if self.spent["trips"] + trips > MOST_TRIPS or self.spent["nodes"] + nodes > MOST_UNROLLED:
            return False
        self.spent.update(trips=trips, nodes=nodes)
        return True

    def loop(self, inline: Inline, body: onnx.GraphProto, limit: Any, going: Any, *carried: Any) -> list[Tensor] | None:
        """The loop's results, or None if its trips depend on the data."""
        most = MOST_TRIPS + 1 if limit is None else limit.value.number
        heeded, going = going is not None, self.b.constant(True) if going is None else going
        scanned: list[list[Tensor]] = []
        while most is not None and len(scanned) < most and going.value.number:
            if not self.affords(1, body):
                return None
            arguments = [self.b.constant(len(scanned)), going, *carried]
            condition, *results = inline(body, arguments, len(scanned))
            going, carried = condition if heeded else going, tuple(results[: len(carried)])
            scanned.append(results[len(carried) :])
        unsure = most is None or (len(scanned) < most and going.value.number is None)
        if unsure or (not scanned and len(body.output) > 1 + len(carried)):
            return None
        return [*carried, *(_stacked(column, 0) for column in zip(*scanned, strict=True))]

    def scan(self, inline: Inline, *inputs: Tensor, body: onnx.GraphProto, num_scan_inputs: int, **attrs: Any) -> Any:
        """The scan's results, or None if it is empty or too long to unroll."""

        def axes_and_steps(side: str, count: int) -> Iterator[tuple[int, int]]:
            axes, backwards = (attrs.get(f"scan_{side}_{kind}") or [0] * count for kind in ("axes", "directions"))
            return ((axis, -1 if flag else 1) for axis, flag in zip(axes, backwards, strict=True))

        carried, scanned = list(inputs[:-num_scan_inputs]), inputs[-num_scan_inputs:]
        ways = list(zip(scanned, axes_and_steps("input", num_scan_inputs), strict=True))
        lengths = {x.shape[axis] for x, (axis, _) in ways}
        if len(lengths) != 1 or not (trips := lengths.pop()) or not self.affords(trips, body):
            return None
        made = []
        for trip in range(trips):
            items = [_item(x, axis, trip if step > 0 else trips - 1 - trip) for x, (axis, step) in ways]
            results = inline(body, carried + items, trip)
            carried = results[: len(carried)]
            made.append(results[len(carried) :])
        columns = zip(zip(*made, strict=True), axes_and_steps("output", len(made[0])), strict=True)
        return carried + [_stacked(column[::step], axis) for column, (axis, step) in columns]

    def batch_scan(self, inline: Inline, lengths: Any, *inputs: Tensor, directions: Any = None, **attrs: Any) -> Any:
        """Before opset 9, every tensor of a scan had a batch axis first."""
        count = inputs[0].shape[0] if inputs[0].shape[0] <= MOST_TRIPS else 0
        rows = ([_item(x, 0, row) for x in inputs] for row in range(count))
        scans = [self.scan(inline, *row, scan_input_directions=directions, **attrs) for row in rows]
        if lengths is not None or not scans or not all(scans):
            raise Error(
                "A Scan from before opset 9 must be short and have no sequence_lens. Export with a newer opset."
            )
        return [_stacked(column, 0) for column in zip(*scans, strict=True)]

    def map(self, inline: Inline, body: onnx.GraphProto, *inputs: Any) -> list[list[Tensor]] | None:
        """SequenceMap over lists."""
        if len({len(x) for x in inputs if isinstance(x, list)}) > 1:
            raise Error("SequenceMap needs sequences of one length.")
        if not self.affords(len(trips := range(len(inputs[0]))), body):
            return None
        made = [inline(body, [x[trip] if isinstance(x, list) else x for x in inputs], trip) for trip in trips]
        return [list(column) for column in zip(*made, strict=True)] or None


def _item(x: Tensor, axis: int, index: int) -> Tensor:
    return x.op.Squeeze(x.op.Slice(x, [index], [index + 1], [axis]), [axis])


def _stacked(items: Sequence[Tensor], axis: int) -> Tensor:
    return items[0].op.Concat(*(item.op.Unsqueeze(item, [axis]) for item in items), axis=axis)
