"""Recurrent layers whose number of steps is open, and their gradients, as Scans over one step's graph."""

from collections.abc import Sequence
from typing import Any

import onnx.compose
from onnx import numpy_helper

from stageline.compiler.graph.rewriting import Rewriter
from stageline.compiler.training.autodiff import pulled_back
from stageline.export.training.graphs import Function
from stageline.export.training.lowering import lower
from stageline.export.training.writing import as_proto, value_info
from stageline.ir.graph import Graph, Node, Role, Value
from stageline.ir.operators import RECUR, RECUR_GRAD
from stageline.ir.sizes import OpenAxes
from stageline.ops.helpers import full
from stageline.ops.recurrent import one_step
from stageline.ops.rules import Rules
from stageline.ops.tables import SIMPLIFY
from stageline.ops.tensor import Tensor

rule = SCANS = Rules()


class _Body:
    """One step. Its inputs stand for tensors outside: carried on, a slice for each step, or the same for all."""

    def __init__(self, outside: Tensor) -> None:
        self.outer, self.b = outside.builder, Rewriter(Graph(outside.builder.graph.opset), SIMPLIFY)
        self.batch = OpenAxes(is_bounded=False).open("rows", 2, 2)
        self.outside: dict[str, Tensor] = {}
        self.kinds: dict[str, list[str]] = {"carried": [], "sliced": [], "shared": []}

    def take(self, kind: str, x: Any, has_rows: bool = True) -> Any:
        """The rows of a batch are the last axis but one."""
        if x is None:
            return None
        shape = list(x.shape[kind == "sliced" :])
        shape[-2] = self.batch if has_rows else shape[-2]
        self.outside[name := f"{kind}{len(self.outside)}"] = x
        self.kinds[kind].append(name)
        return self.b.declare(name, x.dtype, tuple(shape), Role.FEED)

    def scan(self, carried: Sequence[Tensor], sliced: Sequence[tuple[Tensor, Tensor]], backwards: int) -> list[Tensor]:
        """Each of the `sliced` results comes with a tensor outside that is shaped like all of its slices together."""
        graph, outer, kinds = self.b.graph, self.outer, self.kinds
        graph.outputs = {f"result{n}": x.value for n, x in enumerate([*carried, *(x for x, _ in sliced)])}
        lower(graph, None)
        proto, arrays = as_proto(Function(graph, None, {}), {}, ())
        proto.initializer.extend(numpy_helper.from_array(array, name) for name, array in arrays.items())
        proto.ClearField("input")
        prefix = outer.graph.fresh_name("scan") + "/"
        for name in (*kinds["carried"], *kinds["sliced"], *kinds["shared"]):
            proto.input.append(value_info(name, graph.inputs[name]))
        body = onnx.compose.add_prefix_graph(proto, prefix)
        del body.input[-len(kinds["shared"]) :]
        attrs: dict[str, Any] = {"body": body, "num_scan_inputs": len(kinds["sliced"])}
        attrs |= {
            "scan_input_directions": (backwards,) * len(kinds["sliced"]),
            "scan_output_directions": (backwards,) * len(sliced),
        }
        inputs = tuple(self.outside[name].value for names in kinds.values() for name in names)
        node = Node(
            "Scan", inputs, (), attrs, prefix, outer.current_place, tuple(prefix + name for name in kinds["shared"])
        )
        likes = [*(self.outside[name] for name in kinds["carried"]), *(like for _, like in sliced)]
        node.outputs = tuple(Value(outer.graph.fresh_name("scanned"), x.dtype, x.shape, producer=node) for x in likes)
        outer.graph.nodes.append(node)
        return list(map(outer.tensor, node.outputs))


@rule(RECUR)
def forwards(y: Tensor, shares: Tensor, going: Tensor | None, *others: Any, states: int, **cell: Any) -> list[Tensor]:
    body = _Body(y)
    old = [body.take("carried", x) for x in others[:states]]
    weights = [body.take("shared", x, has_rows=False) for x in others[states:]]
    new = one_step(body.take("sliced", shares), body.take("sliced", going), old, *weights, **cell)
    return body.scan(new, [(x, y) for x in new], backwards=0)[states:]


@rule(RECUR_GRAD)
def backwards(y: Tensor, shares: Tensor, going: Tensor | None, *others: Any, states: int, **cell: Any) -> list[Tensor]:
    """Each step is computed again from the states before it. The weights' gradients are summed on the way."""
    dys, results, first, weights = (*(others[n * states : (n + 1) * states] for n in range(3)), others[3 * states :])
    body, before = _Body(y), [y.op.Concat(x[None], later, axis=0)[:-1] for x, later in zip(first, results, strict=True)]
    from_later = [body.take("carried", full(x, 0)) for x in first]
    sums = [body.take("carried", full(x, 0), has_rows=False) for x in weights]
    seeds = [carried + body.take("sliced", dy) for carried, dy in zip(from_later, dys, strict=True)]
    share, old = body.take("sliced", shares), [body.take("sliced", x) for x in before]
    shared = [body.take("shared", x, has_rows=False) for x in weights]
    new = one_step(share, body.take("sliced", going), old, *shared, **cell)
    found = pulled_back(body.b.graph, list(zip(new, seeds, strict=True)), [share, *old, *shared])
    d_share, *gradients = map(body.b.tensor, found)
    carried = [*gradients[:states], *(total + each for total, each in zip(sums, gradients[states:], strict=True))]
    *finals, d_shares = body.scan(carried, [(d_share, shares)], backwards=1)
    return [d_shares, *finals]
