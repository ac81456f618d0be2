"""What PyTorch's exporters leave in a file about where each initializer came from."""

import re
from collections.abc import Iterable

import onnx

# A folded tensor is named after the last call that made it. These do more than rearrange.
_COMPUTED = re.compile(
    r"(add|r?sub|mul|div|neg|abs|pow|r?sqrt|exp|log|sigmoid|tanh|softplus|softmax|clamp|einsum|matmul|linear)(_\d+)?"
)


class Provenance:
    """The dynamo exporter lists the module's tensors, and notes what it folded. Other files give nothing here."""

    def __init__(self, model: onnx.ModelProto) -> None:
        self.from_pytorch = model.producer_name == "pytorch"
        signature = _entry(model.graph.metadata_props, "pkg.torch.export.ExportedProgram.graph_signature")
        rows = re.findall(r"^(\w+): (PARAMETER|BUFFER|CONSTANT_TENSOR) target='(.*?)'", signature, re.MULTILINE)
        self._targets = {placeholder: target for placeholder, _, target in rows}
        self.parameters = {target for _, kind, target in rows if kind == "PARAMETER"}
        # By tensor, the module's tensors that it is or was computed from.
        self.origins = {target: [target] for target in self._targets.values()}
        known = set(self.origins)
        for value in model.graph.value_info if rows else ():
            if folded := _entry(value.metadata_props, "pkg.onnxscript.optimizer.folded_from"):
                self.origins.setdefault(value.name, [x for x in re.findall(r"'(.*?)'", folded) if x in known])

    def parameters_behind(self, name: str) -> list[str] | None:
        """None if the file does not say."""
        return [x for x in self.origins[name] if x in self.parameters] if name in self.origins else None

    def is_folded(self, name: str) -> bool:
        """Whether the exporter computed this initializer from the module's parameters."""
        return name.startswith("onnx::") or (name not in self.parameters and bool(self.parameters_behind(name)))

    def is_computed(self, name: str) -> bool:
        """Whether the initializer is the result of arithmetic on parameters."""
        return self.is_folded(name) and bool(_COMPUTED.fullmatch(name))

    def call(self, node: onnx.NodeProto) -> str:
        """The PyTorch call that the node came from, as text."""
        return _entry(node.metadata_props, "pkg.torch.onnx.fx_node")

    def padding_index(self, node: onnx.NodeProto) -> int | None:
        """The row of an embedding that gets no gradient."""
        found = re.search(r"aten\.embedding\.default\]\(args = \(%\w+, %\w+, (\d+)", self.call(node))
        return int(found[1]) if found and node.op_type == "Gather" else None

    def attention_dropout(self, node: onnx.NodeProto) -> float:
        """The ratio that the fused attention which the node is part of was given."""
        call = self.call(node).partition("scaled_dot_product_attention.default]")[2]
        found = re.search(r"(?:args = \((?:[^,()]+, ){4}|dropout_p: )(0\.\d+)", call)
        return float(found[1]) if found else 0.0

    def arguments(self, node: onnx.NodeProto) -> list[str]:
        """The module's tensors that that call took."""
        return [self._targets[name] for name in re.findall(r"%(\w+)", self.call(node)) if name in self._targets]


def _entry(entries: Iterable[onnx.StringStringEntryProto], key: str) -> str:
    return next((entry.value for entry in entries if entry.key == key), "")
