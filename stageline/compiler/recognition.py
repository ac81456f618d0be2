"""Finding attention where an exporter has spelt it out. Norms and GELU need no finding: their parts fuse anyway."""

from stageline.builder.definitions import Rules
from stageline.builder.tensor import Tensor
from stageline.compiler.plan import Plan, Request
from stageline.compiler.rewriting import rewrite
from stageline.compiler.simplify import SIMPLIFY
from stageline.ir.dtypes import FLOAT32
from stageline.ir.graph import Node, Value
from stageline.ir.operators import ATTENTION, DROP

rule = _PATTERNS = Rules()

_ABSORBING = -1e30  # adding this to a score gives what putting it in the score's place does


def recognise(plan: Plan, request: Request) -> None:
    """Attention over [batch, heads, length, size] tensors is one node, which never holds all its scores."""
    rewrite(plan.graph, _PATTERNS, SIMPLIFY)


@rule("MatMul")
def attention(y: Tensor, weights: Tensor, v: Tensor) -> Tensor | None:
    """dropout(softmax(scale q k' + bias)) v, with any of the scale, the biases and the dropout left out."""
    b = y.builder

    def maker(value: Value, *ops: str) -> Node | None:
        node = value.producer
        return node if node and node.op in ops and node.place == b.current_place else None

    def unscaled(value: Value) -> tuple[Value, float]:
        if node := maker(value, "Mul", "Div"):
            for x, by in (node.operands, node.operands[::-1])[: 2 if node.op == "Mul" else 1]:
                if by.number and x.shape == value.shape:
                    inner, scale = unscaled(x)
                    return inner, scale * by.number if node.op == "Mul" else scale / by.number
        return value, 1.0

    def product_under(value: Value) -> tuple[Node, float, list[Tensor]] | None:
        """The product of queries and keys, what it is scaled by, and what is then added to it."""
        inner, scale = unscaled(value)
        if product := maker(inner, "MatMul"):
            return product, scale, []
        if node := maker(value, "Add"):
            for x, added in (node.operands, node.operands[::-1]):
                if x.shape == value.shape and (found := product_under(x)):
                    return *found[:2], [*found[2], b.tensor(added)]
        if node := maker(value, "Where"):
            mask, *choices = node.operands
            for x, low in (choices, choices[::-1]):
                if (low.number or 0) <= _ABSORBING and x.shape == value.shape and (found := product_under(x)):
                    bias = b.op.Where(b.tensor(mask), *(0.0 if choice is x else low.number for choice in choices))
                    return *found[:2], [*found[2], bias]
        return None

    if y.dtype != FLOAT32 or y.ndim != 4 or v.shape[:2] != y.shape[:2] or not y.value.size:
        return None
    dropout = maker(weights.value, DROP)
    chances = dropout.operands[0] if dropout else weights.value
    if (guard := maker(chances, "Where")) and (test := maker(guard.operands[0], "IsNaN")):  # for rows that see nothing
        chances = (
            guard.operands[2] if guard.operands[1].number == 0 and test.operands == guard.operands[2:] else chances
        )
    softmax = maker(chances, "Softmax")
    if not softmax or softmax.attrs.get("axis", -1) not in (-1, 3) or not (found := product_under(softmax.operands[0])):
        return None
    product, scale, biases = found
    (q, q_scale), (k, k_scale) = map(unscaled, product.operands)
    if any(len(x.shape) != 4 or x.shape[:2] != y.shape[:2] or not x.size for x in (q, k)):
        return None

    def joined(x: Tensor) -> Tensor:
        return x.swapaxes(1, 2).reshape(x.shape[0], x.shape[2], -1)

    inputs = [
        *map(joined, (b.tensor(q), b.tensor(k).swapaxes(2, 3), v)),
        sum(biases[1:], biases[0]) if biases else None,
    ]
    inputs += [None, b.tensor(dropout.operands[1])] if dropout else []
    attrs = {"heads": y.shape[1], "scale": scale * q_scale * k_scale, **(dropout.attrs if dropout else {})}
    batch, heads, length, size = y.shape
    return b.emit(ATTENTION, inputs, attrs)[0].reshape(batch, length, heads, size).swapaxes(1, 2)
