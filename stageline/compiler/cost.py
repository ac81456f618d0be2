"""A rough measure of a node's work, in multiply-adds. It is only ever compared with itself."""

from stageline.ir.graph import Node
from stageline.ir.operators import ATTENTION, ATTENTION_GRAD, VIEWS

# About how many multiply-adds of a matrix product take as long as one element of a pass over memory.
PER_ELEMENT = 10
_GUESSED_ROWS = 256  # that a weight is applied to, where the data decides the shapes


def cost(node: Node) -> float:
    if node.is_dynamic:
        return _GUESSED_ROWS * (PER_ELEMENT + sum(value.size for value in node.operands if not value.producer))
    if node.op in VIEWS:
        return 0
    written = sum(value.size for value in node.outputs)
    if node.op == "MatMul":
        return written * node.operands[0].shape[-1]
    if node.op in ("Conv", "ConvTranspose"):
        kernel = node.operands[1]
        return (written if node.op == "Conv" else node.operands[0].size) * kernel.size / max(kernel.shape[0], 1)
    if node.op in (ATTENTION, ATTENTION_GRAD):
        return 2 * written * node.operands[2].shape[1]
    read = max((value.size for value in node.operands if value.producer), default=0)
    return PER_ELEMENT * max(written, read)
