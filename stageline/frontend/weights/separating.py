"""Tools store equal tensors once. A new model's biases and gains are all equal, and so are copies of a layer."""

import re
from collections import defaultdict
from collections.abc import Hashable, Sequence

import onnx

from stageline.frontend.weights.ledger import Ledger, Verdict
from stageline.frontend.weights.naming import module_path
from stageline.frontend.weights.uses import BIASED, LAYER_KINDS, PRODUCTS, RECURRENT, Kind, Use, Uses
from stageline.frontend.weights.values import is_table, is_uniform, is_zeros_and_ones
from stageline.ir.errors import listed

Read = tuple[onnx.NodeProto, int]
_PARTS = {Kind.BIAS: "bias", Kind.STATISTIC: "statistic"}


def separate_equal_tensors(ledger: Ledger) -> None:
    """Gives each layer its own tensor again, where that is proved or likely. Warns where it is neither."""
    known, provenance = set(ledger.added), ledger.provenance
    merged = _by_identities(ledger) if provenance.from_pytorch else []
    if provenance.origins:
        merged += _by_record(ledger)
    elif not provenance.shows_ties and not ledger.authored:
        merged += _ByUse(ledger).run()
    if made := [name for name, origin in ledger.added.items() if name != origin and name not in known]:
        ledger.notes.append(f"The exporter had merged these with equal tensors; they are separate: {listed(made, 3)}.")
    if merged:
        advice = "export again with optimize=False" if provenance.origins else "export a model whose layers differ"
        ledger.warnings.append(
            f"Several layers read {listed(dict.fromkeys(merged))}, which train as one. If they only started equal, "
            f"the exporter merged them: {advice}."
        )


def _by_identities(ledger: Ledger) -> list[str]:
    """TorchScript keeps the name of each merged tensor, as an Identity of the first. Returns those left in doubt."""
    graph, provenance, foreign = ledger.graph, ledger.provenance, set(ledger.foreign())
    outputs = {value.name for value in graph.output}
    twins = [x for x in graph.node if x.op_type == "Identity" and foreign.intersection(x.input) - ledger.in_nodes]
    twins = [node for node in twins if node.output[0] not in outputs]
    if not twins:
        return []
    uses, merged = ledger.uses(), []
    drawn = [node.output[0] for node in twins if not is_uniform(ledger.arrays[node.input[0]].reshape(-1))]
    has_copied_layers = not all(map(provenance.is_generated, drawn))
    for node in twins:
        first, twin = node.input[0], node.output[0]
        array = ledger.arrays[first]
        if provenance.is_generated(twin):  # then it may also be one parameter that was folded once for each call
            readers = [x for name in (first, twin) for x in uses.readers.get(name, ()) if x.op_type != "Identity"]
            *others, own = _modules(readers) or [""]
            if own and own in others:
                continue
            if not is_uniform(array) and not has_copied_layers:
                merged += [first] if own and all(reader.op_type in PRODUCTS for reader in readers) else []
                continue
        elif not is_uniform(array) and not provenance.shows_ties:
            continue
        ledger.split(first, twin)
        graph.node.remove(node)
    return merged


def _modules(nodes: Sequence[onnx.NodeProto]) -> list[str]:
    """The module that each node is of, or "". TorchScript numbers the later calls of one: norm, norm_1, norm_2."""
    paths = [module_path(node) for node in nodes]
    known = set(paths)
    return [first if (first := re.sub(r"_\d+$", "", path)) in known else path for path in paths]


def _by_record(ledger: Ledger) -> list[str]:
    """The dynamo exporter notes which of the module's tensors each call took."""
    provenance, foreign, merged = ledger.provenance, set(ledger.foreign()), []
    present = {origin for name in ledger.arrays for origin in provenance.origins.get(name, ())}
    tables = {node.input[0] for node in ledger.graph.node if node.op_type == "Gather"}
    calls: dict[str, list[Read]] = defaultdict(list)
    for node in ledger.graph.node:
        reads = [(node, i) for i, name in enumerate(node.input) if name in foreign and provenance.origins.get(name)]
        if provenance.lacks_affine(node):
            for _, position in (read for read in reads if read[1] and is_uniform(ledger.arrays[node.input[read[1]]])):
                name = ledger.name_for(node, "constant")
                ledger.split(node.input[position], name)
                ledger.verdicts[name], node.input[position] = Verdict.FIXED, name
        elif node.op_type not in BIASED or "batch_norm" not in provenance.call(node).partition("(args")[0]:
            calls[provenance.call(node)] += reads
    for reads in filter(None, calls.values()):
        arguments = provenance.arguments(reads[0][0])
        borrowed = [(node, i) for node, i in reads if set(provenance.origins[node.input[i]]).isdisjoint(arguments)]
        missing = [name for name in dict.fromkeys(arguments) if name not in present]
        names = [node.input[position] for node, position in borrowed]
        if len(borrowed) != len(missing):
            merged += [name for name in names if missing or (arguments and is_uniform(ledger.arrays[name]))]
            continue
        for (node, position), name in zip(borrowed, missing, strict=True):
            old = node.input[position]
            if old in tables and node.op_type != "Gather" and not is_uniform(ledger.arrays[old]):
                continue  # a tied embedding has two names
            ledger.split(old, name)
            node.input[position] = name
    return merged


class _ByUse:
    """With no record, a tensor that still has its first value is taken to be a different one in each layer."""

    def __init__(self, ledger: Ledger) -> None:
        self.ledger, self.provenance = ledger, ledger.provenance
        self.merges = self.provenance.from_tensorflow or self.provenance.simplified  # the tool is known to
        self.merged: list[str] = []
        self.guessed: list[str] = []

    def run(self) -> list[str]:
        self.uses: Uses = self.ledger.uses()
        arrays = self.ledger.arrays
        shared = {name: reads for name in self.ledger.foreign() if len(reads := self.uses.reads(name)) > 1}
        drawn = [name for name in shared if not is_uniform(arrays[name].reshape(-1)) and arrays[name].ndim > 1]
        self.reuses_layers = any(sum(node.op_type in PRODUCTS for node, _ in shared[name]) > 1 for name in drawn)
        plans = {name: self.groups(name, reads) for name, reads in shared.items() if arrays[name].ndim}
        for name, (groups, rest) in plans.items():
            self.separate(name, groups, rest)
        if self.guessed:
            self.ledger.warnings.append(
                f"Several layers read {listed(self.guessed)}. Exporters store equal tensors once, so each layer now "
                "trains its own. If they were meant to share it, give it unequal numbers first."
            )
        return self.merged

    def groups(self, name: str, reads: list[Read]) -> tuple[list[list[Use]], list[Read]]:
        """The reads by layer, and the reads of no layer. Both are empty if the tensor is to stay one."""
        array = self.ledger.arrays[name]
        found = [(read, use) for read in reads if (use := next(self.uses.through(*read), None))]
        owned = [(read, use) for read, use in found if self.is_owned(use, array.size)]
        rest = [read for read, use in found if not self.is_owned(use, array.size)]
        is_new = is_uniform(array) or (is_zeros_and_ones(array) and all(use.kind is Kind.BIAS for _, use in found))
        if not owned or is_table(array) or (rest and not self.merges and not self.provenance.from_pytorch):
            self.merged += [name] if is_new and len(owned) > 1 else []
            return [], []
        groups: dict[Hashable, list[Use]] = defaultdict(list)
        modules, unsure = _modules([use.node for _, use in owned]), 0
        for number, ((read, use), module) in enumerate(zip(owned, modules, strict=True)):
            layer = self.matrix_before(use) or (module and (module, use.node.op_type, use.position))
            unsure += not layer
            groups[layer or (None if self.reuses_layers else number)].append(Use(*read, use.kind))
        if not is_new:
            alike = len({(use.node.op_type, use.position) for _, use in owned}) == 1 < len(owned)
            apart = len(groups) > 1 or unsure > 1
            if self.provenance.simplified and alike and apart and owned[0][1].kind in LAYER_KINDS:
                self.merged.append(name)
            return [], []
        if len(groups.get(None, ())) > 1:
            self.merged.append(name)
        elif unsure and len(groups) > 1:
            self.guessed.append(name)
        return list(groups.values()), rest

    def is_owned(self, use: Use, size: int) -> bool:
        """Whether a layer may have a tensor of its own in this place."""
        if use.kind in (Kind.BIAS, Kind.GAIN) or (use.kind is Kind.STATISTIC and use.position > 2):
            return True
        is_state = use.node.op_type in RECURRENT and use.kind is Kind.OTHER
        return self.merges and size > 1 and use.kind not in (Kind.FILLER, Kind.STATISTIC) and not is_state

    def matrix_before(self, use: Use) -> Hashable:
        """For a bias, its layer's matrix, if that tells one layer from another."""
        if use.kind is not Kind.BIAS:
            return None
        layer = self.uses.maker(use.node.input[1 - use.position]) if use.node.op_type == "Add" else use.node
        if layer is None or layer.op_type not in PRODUCTS or layer.input[1] not in self.ledger.arrays:
            return None
        return None if is_uniform(self.ledger.arrays[layer.input[1]]) else layer.input[1]

    def separate(self, name: str, groups: list[list[Use]], rest: list[Read]) -> None:
        ledger, literal = self.ledger, self.provenance.is_literal(name)
        if not groups:
            return
        for group in groups if literal else groups[1:]:  # the first layer keeps the name, unless it is a constant's
            node, _, kind = group[0]
            is_layers_bias = kind is Kind.BIAS and self.matrix_before(group[0])
            if literal and (kind not in LAYER_KINDS or (is_layers_bias and self.provenance.is_literal(node.input[1]))):
                continue
            new = ledger.name_for(node, _PARTS.get(kind, "weight"))
            ledger.split(name, new)
            if literal and not is_layers_bias:
                ledger.verdicts[new] = Verdict.UNLIKELY
            for node, position, _ in group:
                node.input[position] = new
        if rest and not literal:
            new = ledger.fresh_name(f"{name}/constant")
            ledger.split(name, new)
            ledger.verdicts[new] = Verdict.FIXED
            for node, position in rest:
                node.input[position] = new
