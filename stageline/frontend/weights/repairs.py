"""Undoing what an export for inference does to a model that is to be trained."""

from collections import Counter

import numpy as np
import onnx
from onnx import helper, numpy_helper

from stageline.frontend.records.copies import Copy
from stageline.frontend.weights.biases import offer_biases, restore_recorded_biases
from stageline.frontend.weights.constants import read_constants
from stageline.frontend.weights.ledger import Ledger
from stageline.frontend.weights.separating import separate_equal_tensors
from stageline.frontend.weights.uses import BIASED, PRODUCTS
from stageline.frontend.weights.values import is_round, is_table, is_uniform
from stageline.ir import protos
from stageline.ir.dtypes import is_float


class Repairs:
    """Edits the ledger's graph and arrays. The graph still computes what it did, in inference."""

    def __init__(self, ledger: Ledger) -> None:
        self.graph, self.arrays, self.provenance = ledger.graph, ledger.arrays, ledger.provenance
        self.foreign, self.copies, self.notes = ledger.foreign, ledger.copies, ledger.notes
        self.hoist_weights(ledger)
        if not ledger.authored:
            read_constants(ledger)
            restore_recorded_biases(ledger)
        if ledger.foreign() and (self.provenance.from_pytorch or not ledger.authored):
            separate_equal_tensors(ledger)
        if self.provenance.from_pytorch:
            self.restore_attention_dropout()
            self.restore_batch_statistics()
        self.readers = protos.readers(self.graph.node)
        self.tie_transposed_embeddings()
        self.tie_folded_transposes()
        self.tie_repeated_rows()
        if not ledger.authored:
            offer_biases(ledger)

    def hoist_weights(self, ledger: Ledger) -> None:
        """Only the main graph's initializers can be weights. A single number stays, unless it is a bias or learnt."""
        biases = {x for node in protos.all_nodes(self.graph.node) if node.op_type in BIASED for x in node.input[2:]}
        bodies = [body for node in protos.all_nodes(self.graph.node) for body in protos.subgraphs(node)]
        names = Counter(name for graph in (self.graph, *bodies) for name in protos.names_bound(graph))
        for body in bodies:
            for tensor in list(body.initializer):
                array, alone = numpy_helper.to_array(tensor), names[tensor.name] == 1 and tensor.name not in self.arrays
                if not alone or not is_float(array.dtype) or any(x.name == tensor.name for x in body.output):
                    continue
                if array.size <= 1:
                    if ledger.authored or not array.ndim or (tensor.name not in biases and is_round(array)):
                        continue
                    ledger.added[tensor.name] = tensor.name  # the first release's checkpoints lack it
                self.arrays[tensor.name] = array
                body.initializer.remove(tensor)

    def restore_attention_dropout(self) -> None:
        """PyTorch writes a Dropout only in training, but leaves the mode off attention's, and may then remove it."""
        graph, made = self.graph, {name: node for node in self.graph.node for name in node.output}
        for position, node in reversed(list(enumerate(graph.node))):
            before = made.get(node.input[0]) if node.op_type == "MatMul" else None
            if before and before.op_type in ("Softmax", "Where") and (ratio := self.provenance.attention_dropout(node)):
                dropped = f"{node.output[0]}/dropped"
                graph.node.insert(position, helper.make_node("Dropout", [node.input[0], f"{dropped}/ratio"], [dropped]))
                graph.node.insert(position, _constant(f"{dropped}/ratio", np.array(ratio, np.float32)))
                node.input[0] = dropped
        idle = [node for node in graph.node if protos.full_name(node) == "Dropout" and len(node.input) == 2]
        mode = f"{idle[0].output[0]}/training" if idle else ""
        for node in idle:
            node.input.append(mode)
        if idle:
            graph.node.insert(0, _constant(mode, np.array(True)))
            self.notes.append(
                f"The exporter had disabled dropout in {len(idle)} attention layers. It is on in training."
            )

    def restore_batch_statistics(self) -> None:
        """The dynamo exporter writes a batch norm that was training as one that is not."""
        norms = [node for node in self.graph.node if node.op_type == "BatchNormalization" and len(node.output) == 1]
        trained = [node for node in norms if "batch_norm_legit_functional.default]" in self.provenance.call(node)]
        for node in trained:
            node.output.extend(f"{node.output[0]}/{name}" for name in ("mean", "variance"))
            mode = next((x for x in node.attribute if x.name == "training_mode"), None) or node.attribute.add()
            mode.CopyFrom(helper.make_attribute("training_mode", 1))
        if trained:
            self.notes.append(
                f"The exporter had frozen {len(trained)} batch norms. They use batch statistics in training."
            )

    def read_by(self, name: str, ops: tuple[str, ...], position: int) -> bool:
        return any(node.op_type in ops and name in node.input[position : position + 1] for node in self.readers[name])

    def tie_transposed_embeddings(self) -> None:
        """Trained apart, the two would drift.

        Equal content alone does not make a tie, because layers may start as copies or as zeros. So one must be looked
        up, and the other multiplied by.
        """
        matrices = {name: self.arrays[name] for name in self.foreign() if self.arrays[name].ndim == 2}
        tables = [name for name in matrices if self.read_by(name, ("Gather",), 0)]
        for name in (name for name in matrices if name not in tables and self.read_by(name, ("MatMul", "Gemm"), 1)):
            for table in tables:
                if np.array_equal(matrices[name], matrices[table].T) and len(np.unique(matrices[table][-8:])) > 2:
                    self.copies[name] = Copy(table, (1, 0))
                    self.notes.append(f"{name} is {table} transposed, so they are one weight.")
                    break

    def tie_folded_transposes(self) -> None:
        """A matrix that is multiplied by both ways round, as in a tied autoencoder, is stored both ways."""
        names = [name for name in self.foreign() if self.arrays[name].ndim == 2]
        behind = {name: self.provenance.parameters_behind(name) for name in names}
        # With no record, only a named matrix in a MatMul can be the original: a Linear's is folded, or in a Gemm.
        plain = {x for x in names if not self.provenance.is_folded(x) and self.read_by(x, ("MatMul",), 1)}
        for name in filter(self.provenance.is_folded, names):
            flipped, taken = self.arrays[name].T, {*self.copies, *(copy.weight for copy in self.copies.values())}
            for other in () if name in taken or is_uniform(flipped) else names:
                related = behind[other] == behind[name] if behind[name] else other in plain
                if related and other != name and other not in self.copies and _same(self.arrays[other], flipped):
                    self.copies[name] = Copy(other, (1, 0))
                    self.notes.append(f"{name} is {other} transposed, so they are one weight.")
                    break

    def tie_repeated_rows(self) -> None:
        """At fixed sizes, a lookup or an expansion of a parameter is stored as a table. Equal rows are one row."""
        for name in self.foreign():
            table = self.arrays[name]
            tied = name in self.copies or any(copy.weight == name for copy in self.copies.values())
            if (
                tied
                or not self.provenance.is_folded(name)
                or is_uniform(table)
                or self.multiplied(name)
                or is_table(table)
            ):
                continue
            choices = [(*_distinct_rows(table, axis), axis) for axis in range(table.ndim) if table.shape[axis] > 1]
            rows, indices, axis = min(choices, key=lambda choice: choice[0].size, default=(table, table, 0))
            if rows.size < table.size and len(np.unique(rows)) > rows.size // 2 > 1:  # a mask is no parameter
                order = [*range(axis), table.ndim - 1, *range(axis, table.ndim - 1)]
                self.arrays[f"{name}/rows"], self.copies[name] = rows, Copy(f"{name}/rows", order, indices.tolist())
                self.notes.append(f"{name} repeats {len(rows)} rows of a parameter, which are the weight {name}/rows.")

    def multiplied(self, name: str) -> bool:
        """A recurrence's later inputs are its first state."""
        return any(node.op_type in PRODUCTS and name in node.input[:4] for node in self.readers[name])


def _constant(name: str, array: np.ndarray) -> onnx.NodeProto:
    return helper.make_node("Constant", [], [name], value=numpy_helper.from_array(array))


def _same(first: np.ndarray, second: np.ndarray) -> bool:
    return np.array_equal(first[:1], second[:1]) and np.array_equal(first, second)


def _distinct_rows(table: np.ndarray, axis: int) -> tuple[np.ndarray, np.ndarray]:
    """The different vectors along `axis`, and which of them stands at each place."""
    moved = np.moveaxis(table, axis, -1)
    flat = moved.reshape(-1, table.shape[axis])
    _, first, indices = np.unique(flat.astype(np.float64), axis=0, return_index=True, return_inverse=True)
    return flat[first], indices.reshape(moved.shape[:-1])
