"""A model's stored tensors, sorted into weights and constants."""

from collections.abc import Mapping

import numpy as np
import onnx

from stageline.frontend import modes
from stageline.frontend.records import forms
from stageline.frontend.records.findings import Findings
from stageline.frontend.weights.choosing import Judge, could_be_parameter
from stageline.frontend.weights.constants import lift_constants
from stageline.frontend.weights.differences import differences
from stageline.frontend.weights.ledger import Ledger, Verdict
from stageline.frontend.weights.provenance import Provenance
from stageline.frontend.weights.repairs import Repairs
from stageline.frontend.weights.settings import setting_names
from stageline.ir import annotations


class Inventory:
    """Repairs the graph, whose initializers are set apart in `arrays`. `roles` are those that the file gives them."""

    def __init__(
        self,
        graph: onnx.GraphProto,
        arrays: dict[str, np.ndarray],
        roles: Mapping[str, str],
        provenance: Provenance,
        authored: bool,
    ) -> None:
        ledger = Ledger(graph, arrays, roles, provenance, authored or bool(roles))
        Repairs(ledger)
        self.copies, self.notes, self.warnings = ledger.copies, ledger.notes, ledger.warnings
        self.derived = {copy.weight for copy in self.copies.values() if copy.rows is not None}
        nodes = ledger.nodes()
        tracking = (node for node in nodes if modes.keeps_statistics(node, arrays.keys() - ledger.in_nodes))
        self.statistics = {name for node in tracking for name in node.input[3:]}
        verdicts = self._judge(ledger, nodes)

        # A constant in a node stays there. One among the initializers is a weight that does not train, so that a
        # program can still name it and a checkpoint can hold it.
        verdicts = {name: x for name, x in verdicts.items() if x is not Verdict.FIXED or name not in ledger.in_nodes}
        self.headers = lift_constants(ledger, {*verdicts, *self.copies})
        self.headers |= {name: forms.absent_header(name) for name in ledger.absent}
        self.nodes = ledger.nodes() if self.headers else nodes

        def judged(*wanted: Verdict) -> list[str]:
            return [name for name, verdict in verdicts.items() if verdict in wanted]

        self.findings = Findings(
            fixed=judged(Verdict.FIXED),
            likely=judged(Verdict.LIKELY),
            unlikely=judged(Verdict.UNLIKELY),
            offered=judged(Verdict.OFFERED),
            added=ledger.added,
        )
        self.frozen = {name for name, role in roles.items() if role == annotations.FROZEN}
        self.frozen.update(judged(Verdict.FIXED, Verdict.UNLIKELY, Verdict.OFFERED))
        self.weights = {*verdicts, *self.statistics, *self.derived}
        self.weights.update(name for name, role in roles.items() if role != annotations.CONSTANT)

    def _judge(self, ledger: Ledger, nodes: list[onnx.NodeProto]) -> dict[str, Verdict]:
        """For each tensor without a role that is to be a weight."""
        arrays, provenance = ledger.arrays, ledger.provenance
        unmarked = {name: arrays[name] for name in ledger.foreign() if name not in self.copies}
        settings = setting_names(nodes, ledger.feeds(), unmarked, provenance) if unmarked else set()
        names = [name for name, array in unmarked.items() if could_be_parameter(name, array, settings, provenance)]
        # TorchScript stores parameters and buffers alike.
        scalars = [x for x in unmarked if provenance.scripted and not arrays[x].ndim and not provenance.is_folded(x)]
        if ledger.authored:
            return dict.fromkeys(names, Verdict.PARAMETER) | dict.fromkeys(scalars, Verdict.FIXED)
        uses = ledger.uses()
        judge = Judge(uses, arrays, provenance)
        verdicts = {name: ledger.verdicts.get(name) or judge.verdict(name) for name in names}
        for name in scalars:
            is_fixed = name in ledger.in_nodes or provenance.is_generated(name) or judge.verdict(name) is Verdict.FIXED
            verdicts[name] = Verdict.FIXED if is_fixed else Verdict.UNLIKELY
        ledger.verdicts = verdicts
        self.warnings += differences(ledger, uses)
        return {name: x for name, x in verdicts.items() if name not in self.statistics and name not in self.derived}
