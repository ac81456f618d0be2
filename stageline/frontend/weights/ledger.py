"""A graph under repair, with its stored tensors and an account of what was done to them."""

from collections.abc import Collection
from dataclasses import dataclass, field
from enum import Enum, auto

import numpy as np
import onnx

from stageline.frontend.records.copies import Copy
from stageline.frontend.weights.naming import module_path
from stageline.frontend.weights.provenance import Provenance
from stageline.frontend.weights.uses import Uses
from stageline.ir import protos
from stageline.ir.dtypes import is_float


class Verdict(Enum):
    PARAMETER = auto()
    LIKELY = auto()  # the file cannot tell, and it trains
    UNLIKELY = auto()  # the file cannot tell, and it does not train
    OFFERED = auto()  # a bias that the exporter may have dropped. It does not train
    FIXED = auto()  # a constant that is stored like a parameter


@dataclass
class Ledger:
    graph: onnx.GraphProto  # without its initializers
    arrays: dict[str, np.ndarray]
    marked: Collection[str]  # have a role that their author gave them, and are left alone
    provenance: Provenance
    authored: bool  # whether the file's writer says exactly which tensors are weights, as we and PopART do
    in_nodes: set[str] = field(default_factory=set)  # of the arrays, those whose Constant nodes are still in the graph
    verdicts: dict[str, Verdict] = field(default_factory=dict)
    added: dict[str, str] = field(default_factory=dict)  # each new tensor, and the one that it was part of, or itself
    absent: set[str] = field(default_factory=set)  # of those, the biases that the file left out
    copies: dict[str, Copy] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        bodies = [body for node in protos.all_nodes(self.graph.node) for body in protos.subgraphs(node)]
        self.names = set(self.arrays).union(*map(protos.names_bound, (self.graph, *bodies)))

    def foreign(self) -> list[str]:
        return [name for name, array in self.arrays.items() if is_float(array.dtype) and name not in self.marked]

    def feeds(self) -> list[str]:
        return [value.name for value in self.graph.input if value.name not in self.arrays]

    def nodes(self) -> list[onnx.NodeProto]:
        """In running order."""
        return protos.in_running_order(self.graph.node, {*self.arrays, *self.feeds()} - self.in_nodes)

    def uses(self) -> Uses:
        return Uses(self.nodes(), self.feeds(), self.arrays)

    def fresh_name(self, wanted: str) -> str:
        name, count = wanted, 0
        while name in self.names:
            count += 1
            name = f"{wanted}_{count}"
        self.names.add(name)
        return name

    def name_for(self, node: onnx.NodeProto, part: str) -> str:
        """A new name for a tensor of the node's layer, as near as can be to the framework's."""
        if path := module_path(node):
            return self.fresh_name(f"{path}.{part}")
        scope = node.name.rpartition("/")[0] if self.provenance.from_tensorflow else ""
        return self.fresh_name(f"{scope or node.name or node.output[0]}/{part}")

    def split(self, name: str, new: str) -> None:
        """Makes `new` a tensor of its own, which starts as `name` does."""
        self.arrays[new] = self.arrays[name]
        self.added |= {name: name, new: name}  # the original may so far have been a setting
