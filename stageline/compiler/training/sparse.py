"""Row-sparse updates: an optimizer's step over only those rows of a table that an update looked up."""

from collections.abc import Sequence

import numpy as np

from stageline.builder.emitter import Emitter
from stageline.compiler.training.autodiff import setting
from stageline.compiler.training.means import beyond_feeds
from stageline.ir.dtypes import INT64
from stageline.ir.errors import Error
from stageline.ir.graph import Graph, Node, Role, Value, readers
from stageline.ir.operators import ASSIGN, STORE, TAKE
from stageline.ops.tensor import Tensor


def rows_name(weight: str) -> str:
    return f"stageline/rows/{weight}"


def lookups(graph: Graph, tables: Sequence[str]) -> dict[str, list[Value]]:
    """The indices that each table is read at. The host works them out, so they must follow from the feeds."""
    if not tables:
        return {}
    reading, unknown = readers(graph.nodes), beyond_feeds(graph)

    def indices(table: Value, node: Node) -> list[Value]:
        if node.op == "Reshape":
            return [found for reader in reading[node.output] for found in indices(table, reader)]
        if node.op != TAKE or node.operands[0].shape[:2] != (1, *table.shape[:1]) or node.operands[1] in unknown:
            raise Error(f"{table.name} cannot be sparse: {node} does more than look up rows that the feeds choose.")
        return [node.operands[1]]

    found = {
        name: [x for node in reading[graph.inputs[name]] for x in indices(graph.inputs[name], node)] for name in tables
    }
    return {name: each for name, each in found.items() if any(value.size for value in each)}


def row_settings(graph: Graph, table: str, indices: np.ndarray) -> dict[str, np.ndarray]:
    """The update's distinct rows. The shape is fixed, so the first of them fills up what is left."""
    rows, name = np.unique(np.concatenate(list(indices)) % graph.inputs[table].shape[0]), rows_name(table)
    filled = np.full(graph.inputs[name].size, rows[0])
    filled[: len(rows)] = rows
    return {name: filled, f"{name}/count": np.array(len(rows))}


class Whole:
    """How an update reads and writes a weight, its gradient and its state."""

    def read(self, x: Tensor) -> Tensor:
        return x

    def once(self, x: Tensor) -> Tensor:
        """What was read, with nothing counted twice."""
        return x

    def write(self, target: Tensor, x: Tensor) -> None:
        target.builder.emit(ASSIGN, [target, x], {})


class Rows(Whole):
    """A row that is listed twice gets the same content twice."""

    def __init__(self, b: Emitter, table: Value, looked_up: int) -> None:
        self.name = rows_name(table.name)
        self.indices = b.declare(self.name, INT64, (1, min(looked_up, table.shape[0])), Role.SETTING)

    def read(self, x: Tensor) -> Tensor:
        rows = x.builder.call(TAKE, x.reshape(1, x.shape[0], -1), self.indices, wrap=0)
        return rows.reshape(-1, *x.shape[1:])

    def once(self, x: Tensor) -> Tensor:
        numbers = np.arange(x.shape[0]).reshape(-1, *[1] * (x.ndim - 1))
        return x.op.Where(setting(x.builder, f"{self.name}/count") > numbers, x, 0)

    def write(self, target: Tensor, x: Tensor) -> None:
        target.builder.emit(STORE, [target, self.indices, x], {})
