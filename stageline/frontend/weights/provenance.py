"""What exporters leave in a file about where each stored tensor came from."""

import re
from collections.abc import Iterable

import onnx

# A folded tensor is named after the last call that made it. These do more than rearrange.
_COMPUTED = re.compile(
    r"(add|r?sub|mul|div|neg|abs|pow|r?sqrt|exp|log|sigmoid|tanh|softplus|softmax|clamp|einsum|matmul|linear)(_\d+)?"
)
# The other tools leave a folded tensor the name of the operator's result.
_RESULT = re.compile(
    r"(^|[/.])(add|addv2|biasadd|sub|subtract|mul|multiply|div|divide|truediv|scale|pow|r?sqrt|exp|log|sigmoid|tanh"
    r"|softplus|softmax|einsum|matmul)((_\d+)?(:0|_output_0)|(\.\d+)+)$",
    re.IGNORECASE,
)
# How each framework names its variables, and the numbers that stood in the program's text.
_TENSORFLOW_VARIABLE = re.compile(r"/(ReadVariableOp(_\d+)?(/resource)?|read)(:0)?(__\d+)?$")
_TENSORFLOW_LITERAL = re.compile(r"(/([xy]|zeros|ones|zeros_like|ones_like|range)(_\d+)?|_recip):0$")
_PADDLE_VARIABLE = re.compile(r"\.[wb]_\d+(_deepcopy_\d+)*$|^create_parameter_\d+")
_PADDLE_LITERAL = re.compile(
    r"(p2o\.)?(helper\.constant\.|Constant[@_]\d|pd_op\.(full|assign_value|arange)|fill_constant|assign_"
    r"|generated_tensor_|eager_tmp_)"
)
_TORCHSCRIPT_LITERAL = re.compile(r"/(Constant|ConstantOfShape|Range)(_\d+)?_output_0$")
_GENERATED = re.compile(
    r"^(onnx::\w+_|_?va?l?_|const_fold_opt__|Constant_?|(p2o\.)?(helper|auto)\..*)?\d+$|_output_\d$"
)


class Provenance:
    """The dynamo exporter lists the module's tensors, and notes what it folded. Other tools leave only names."""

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

        graph = model.graph
        self.scripted = self.from_pytorch and not self.origins  # by TorchScript, unless a tool removed the record
        self.from_tensorflow = model.producer_name in ("tf2onnx", "keras2onnx")
        self.from_paddle = "paddle" in f"{model.producer_name} {graph.name}".lower()
        self.lost_record = self.scripted and any(node.name.startswith("node_") for node in graph.node)  # dynamo's
        self.removed_by_onnxsim = _entry(model.metadata_props, "onnxsim.removed_nodes")
        # onnxsim and onnxslim keep the producer's name. But they add shapes, and leave no Identity of a tensor.
        stored = {tensor.name for tensor in graph.initializer}
        untouched = any(
            node.op_type == "Constant" or (node.op_type == "Identity" and (self.from_paddle or node.input[0] in stored))
            for node in graph.node
            if node.op_type == "Constant" or node.input
        )
        self.simplified = (
            any(entry.key.startswith("onnxsim.") for entry in model.metadata_props)
            or any(name.endswith("_output_0") for name in stored)
            or self.lost_record
            or ((self.scripted or self.from_paddle) and bool(graph.value_info) and not untouched)
        )
        # Whether two nodes that read one tensor prove that the framework's layers shared it.
        exported = self.from_paddle or (self.scripted and bool(model.producer_version))
        self.shows_ties = exported and not self.simplified

    def is_variable(self, name: str) -> bool:
        """Whether the tensor has the name that TensorFlow or Paddle gives a variable."""
        return bool(
            (self.from_tensorflow and _TENSORFLOW_VARIABLE.search(name))
            or (self.from_paddle and _PADDLE_VARIABLE.search(name))
        )

    def is_literal(self, name: str) -> bool:
        """Whether the tensor has the name that its exporter gives a constant of the program."""
        return bool(
            _TORCHSCRIPT_LITERAL.search(name)
            or (self.from_tensorflow and _TENSORFLOW_LITERAL.search(name))
            or (self.from_paddle and _PADDLE_LITERAL.match(name))
        )

    def is_generated(self, name: str) -> bool:
        """Whether a tool made the name up. In TensorFlow's and Paddle's files, only a variable has its own."""
        return self.from_tensorflow or self.from_paddle or bool(_GENERATED.search(name))

    def parameters_behind(self, name: str) -> list[str] | None:
        """None if the file does not say."""
        return [x for x in self.origins[name] if x in self.parameters] if name in self.origins else None

    def is_folded(self, name: str) -> bool:
        """Whether the exporter computed this initializer from the module's parameters."""
        return name.startswith("onnx::") or (name not in self.parameters and bool(self.parameters_behind(name)))

    def is_computed(self, name: str) -> bool:
        """Whether the initializer is the result of arithmetic on parameters."""
        return self.is_folded(name) and bool(_COMPUTED.fullmatch(name))

    def is_result(self, name: str) -> bool:
        """Whether tf2onnx, Paddle2ONNX or a simplifier stored the result of some arithmetic under this name."""
        return (self.from_tensorflow or self.from_paddle or self.simplified) and bool(_RESULT.search(name))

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

    def bias(self, node: onnx.NodeProto) -> str | None:
        """The parameter that was the bias of that call, if it was a linear layer or a convolution."""
        call = self.call(node)
        found = re.search(r"aten\.(?:linear|conv\w*)\.\w+\]\(args = \(%\w+, %\w+, %(\w+)", call)
        found = found or re.search(r"aten\.addmm\.\w+\]\(args = \(%(\w+)", call)
        return target if found and (target := self._targets.get(found[1])) in self.parameters else None

    def lacks_affine(self, node: onnx.NodeProto) -> bool:
        """Whether the node is a norm whose gain and bias are not the module's, but stand-ins that ONNX needs."""
        call = self.call(node)
        if node.op_type == "InstanceNormalization" and "aten.group_norm." in call:
            return True
        return node.op_type.endswith("Normalization") and "_norm" in call and call.count("%") == 2


def _entry(entries: Iterable[onnx.StringStringEntryProto], key: str) -> str:
    return next((entry.value for entry in entries if entry.key == key), "")
