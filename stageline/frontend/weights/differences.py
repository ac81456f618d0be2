"""Warnings of what an export did to a model that cannot be undone, so that it trains otherwise than it did."""

import re
from collections.abc import Iterator

import onnx

from stageline.frontend import modes
from stageline.frontend.weights.ledger import Ledger, Verdict
from stageline.frontend.weights.uses import BIASED, PRODUCTS, RECURRENT, Kind, Uses
from stageline.frontend.weights.values import is_round, is_table, is_uniform, is_zeros_and_ones
from stageline.ir.errors import listed

_MASK_DRAWS = ("Bernoulli", "RandomUniform", "RandomUniformLike")
_FOLDED_BY_TENSORFLOW = re.compile(r"/batchnorm/(mul|sub)(_\d+)?:0|/merged_input:0|_fused_bn")
_LONGEST_DEVIATION = 5  # nodes from the mean of the squares to the division
_FUSED_BY_ONNXSIM = re.compile(r"_v_\d+")


def differences(ledger: Ledger, uses: Uses) -> list[str]:
    checks = (
        _batch_norm,
        _folded_parameters,
        _folded_results,
        _lost_parameters,
        _neutral_parameters,
        _norms_without_gains,
        _recurrent_biases,
        _randomness,
    )
    return [warning for check in checks for warning in check(ledger, uses)]


def _name(node: onnx.NodeProto) -> str:
    return node.name or node.output[0]


def _batch_norm(ledger: Ledger, uses: Uses) -> Iterator[str]:
    provenance = ledger.provenance
    fused = [_name(node) for node in uses.nodes if _holds_batch_norm(node, ledger)]
    if fused or "BatchNormalization (" in provenance.removed_by_onnxsim:
        yield (
            f"The exporter folded batch norm into {listed(fused, 3) or 'the layers before it'}. They train as plain "
            "layers, with no batch statistics, so use a low rate or export again without folding."
        )
    norms = [node for node in uses.nodes if node.op_type == "BatchNormalization"]
    frozen = [_name(node) for node in norms if not modes.keeps_statistics(node, ledger.arrays)]
    if frozen and (provenance.from_tensorflow or provenance.from_paddle):
        yield (
            f"The batch norms {listed(frozen, 3)} were exported for inference. Their gains and biases train, but they "
            "keep their stored statistics, where the framework would use each batch's."
        )


def _holds_batch_norm(node: onnx.NodeProto, ledger: Ledger) -> bool:
    if ledger.provenance.from_tensorflow:
        return any(name in ledger.arrays and _FOLDED_BY_TENSORFLOW.search(name) for name in node.input)
    if node.op_type not in BIASED:
        return False
    nameless = [name.startswith("onnx::Conv_") for name in node.input[1:]] == [True, True]
    # A simplifier removes the norm, and lets the layer write the norm's output.
    renamed = re.search(r"batch_?norm", node.output[0], re.IGNORECASE) and ledger.provenance.simplified
    return nameless or bool(renamed) or "batch_norm" in ledger.provenance.call(node).partition("(args")[0]


def _folded_parameters(ledger: Ledger, uses: Uses) -> Iterator[str]:
    provenance = ledger.provenance
    folded = {name: provenance.parameters_behind(name) or [] for name in ledger.foreign()}
    # Exporters only join and reorder a recurrence's weights.
    recurrent = {name for node in uses.nodes if node.op_type in RECURRENT for name in node.input[:4]}
    if mixed := [name for name, parts in folded.items() if len(set(parts) - {name}) > 1 and name not in recurrent]:
        yield (
            f"The exporter computed {listed(mixed, 3)} from several parameters each. They train as tables of "
            "their own; to train the parameters, export again with optimize=False."
        )
    if fused := [
        name for name in ledger.foreign() if _FUSED_BY_ONNXSIM.fullmatch(name) and name not in ledger.in_nodes
    ]:
        yield (
            f"onnxsim computed {listed(fused, 3)} from several tensors each, such as a layer and its batch norm. They "
            "train in the place of those; to train the parameters, use the file from before it was simplified."
        )
    single = {name: parts[0] for name, parts in folded.items() if len(set(parts)) == 1}
    if changed := dict.fromkeys(part for name, part in single.items() if provenance.is_computed(name)):
        yield (
            f"The exporter stored functions of {listed(changed, 3)}, which train in their place unless they are "
            "scalars. To train the parameters, export again with optimize=False."
        )


def _folded_results(ledger: Ledger, uses: Uses) -> Iterator[str]:
    """With no record, only a tensor's name shows that it was computed. Round numbers came from no parameter."""
    named = [name for name in ledger.foreign() if ledger.provenance.is_result(name)]
    learnt = [name for name in named if not is_round(ledger.arrays[name]) and not is_table(ledger.arrays[name])]
    # Folded batch norms and tensors in doubt have warnings of their own.
    learnt = [name for name in learnt if not _FOLDED_BY_TENSORFLOW.search(name)]
    if folded := [name for name in learnt if ledger.verdicts.get(name, Verdict.PARAMETER) is Verdict.PARAMETER]:
        yield (
            f"To judge by their names, the exporter computed {listed(folded, 3)} from other tensors. If those were "
            "parameters, the results train in their place, unless they are scalars."
        )


def _lost_parameters(ledger: Ledger, uses: Uses) -> Iterator[str]:
    """Those that the dynamo exporter lists, and of which nothing is left."""
    provenance = ledger.provenance
    present = {origin for name in ledger.arrays for origin in provenance.origins.get(name, ())}
    lost = [name for name in provenance.origins if name in provenance.parameters and name not in present]
    layers = {name: name.rpartition(".")[0] for name in lost}
    if any(_holds_batch_norm(node, ledger) for node in uses.nodes):  # which has its own warning
        lost = [name for name in lost if f"{layers[name]}.running_mean" not in provenance.origins]
        lost = [name for name in lost if not (name.endswith(".bias") and f"{layers[name]}.weight" in present)]
    tables = [node.input[0] for node in uses.layers if node.op_type == "Gather"]
    if ledger.copies or any(len(uses.readers[name]) > 1 for name in tables):  # a tied matrix is listed twice
        lost = [name for name in lost if not name.endswith("weight") or f"{layers[name]}.bias" in layers]
    if lost:
        yield (
            f"The module's parameters {listed(lost)} are not in the file, and cannot train. Unless it never used them, "
            "the exporter removed them because they changed nothing yet: export again with optimize=False."
        )


def _neutral_parameters(ledger: Ledger, uses: Uses) -> Iterator[str]:
    """A gain of ones that is left shows that the model was new. Then others may have gone without a trace."""
    if not (ledger.provenance.simplified or ledger.provenance.from_tensorflow):
        return
    stored = [name for name in ledger.foreign() if name not in ledger.absent and ledger.arrays[name].size > 1]
    neutral = [name for name in stored if is_uniform(ledger.arrays[name]) and is_zeros_and_ones(ledger.arrays[name])]
    found = {name: uses.of(name) for name in neutral}
    signs = [name for name in neutral if any(use.kind in (Kind.BIAS, Kind.GAIN) for use in found[name])]
    signs = [name for name in signs if ledger.verdicts.get(name) is not Verdict.FIXED]
    for use in (use for name in neutral for use in found[name] if use.kind is Kind.FILLER):  # a group norm
        after = [reader for reader, _ in uses.consumers(use.node) if reader.op_type == "Mul"]
        signs += [] if any(not uses.data.issuperset(node.input) for node in after) else [_name(use.node)]
    if signs:
        yield (
            f"Some layers are as they started, to judge by {listed(dict.fromkeys(signs), 3)}. tf2onnx, onnxsim and "
            "onnxslim remove additions of zeros and multiplications by ones, so a new gain, bias or table may be gone. "
            "To keep all, train for a step before the export."
        )


def _norms_without_gains(ledger: Ledger, uses: Uses) -> Iterator[str]:
    """A norm that is spelt out loses a gain of ones, and then looks as if it never had one."""
    if not (ledger.provenance.simplified or ledger.provenance.from_tensorflow):
        return
    norms = [node for node in uses.nodes if node.op_type in ("Div", "Mul") and uses.is_normalised(node.output[0], 1)]
    bare = [
        _name(node)
        for node in norms
        if uses.data.issuperset(node.input)
        and any(reader.op_type in PRODUCTS for reader, _ in uses.consumers(node))
        and _divides_by_mean(node, uses)
    ]
    if bare:
        yield (
            f"The norms that end in {listed(bare, 3)} have no gain or bias. If they had new ones, of ones and zeros, "
            "the tool that wrote the file removed them. To keep them, train for a step before the export."
        )


def _divides_by_mean(node: onnx.NodeProto, uses: Uses) -> bool:
    """A layer's norm divides by the root of a mean. A vector that is scaled to length 1 has a sum there."""
    makers = [node]
    for _ in range(_LONGEST_DEVIATION):
        makers = [maker for each in makers for name in each.input if (maker := uses.maker(name))]
        if any(maker.op_type in ("ReduceMean", "GlobalAveragePool") for maker in makers):
            return True
        makers = [maker for maker in makers if maker.op_type in ("Reciprocal", "Sqrt", "Pow", "Add", "Max")][:4]
    return False


def _recurrent_biases(ledger: Ledger, uses: Uses) -> Iterator[str]:
    nodes = [node for node in uses.nodes if node.op_type in RECURRENT and ledger.provenance.from_tensorflow]
    biases = {name: ledger.arrays[name] for node in nodes for name in node.input[3:4] if name in ledger.arrays}
    if doubled := [name for name, x in biases.items() if x.ndim == 2 and not x[:, x.shape[1] // 2 :].any()]:
        yield (
            f"ONNX's recurrent layers have two biases where Keras has one. Both halves of {listed(doubled, 3)} train, "
            "so their sum moves twice as fast. To match Keras, halve their rate in the optimizer's groups."
        )


def _randomness(ledger: Ledger, uses: Uses) -> Iterator[str]:
    provenance = ledger.provenance
    drawn = [_name(node) for node in uses.nodes if node.op_type in _MASK_DRAWS]
    if drawn and provenance.from_pytorch:
        yield (
            f"{listed(drawn, 3)} will draw random numbers in evaluation and exports too. If that is channel "
            "dropout or stochastic depth, use from_module or export in eval mode."
        )
    attends = any(
        node.op_type.endswith("Attention") or (node.op_type == "Softmax" and uses.consumers(node))
        for node in uses.nodes
    )
    if attends and all(node.op_type != "Dropout" for node in uses.nodes):
        warning = "The file has no dropout. If the model had some, the exporter removed it"
        if provenance.from_pytorch:
            yield f"{warning}: export in training mode to keep it."
        elif provenance.from_tensorflow or provenance.from_paddle:
            yield f"{warning}, and it trains without."
