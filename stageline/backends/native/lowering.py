"""Which nodes the native backend runs, and the rewrites that bring others to those."""

import functools
import math
from typing import Any

import numpy as np

from stageline.backends.looping import LOOP_RULES, decomposed, is_settled, reduces_in_a_loop
from stageline.backends.native.calls import C_TYPES
from stageline.backends.native.convolution import CONVOLUTIONS
from stageline.backends.native.expressions import has_expression
from stageline.backends.native.quantised import QUANTISED, QUANTISING
from stageline.backends.native.templates import BASIC, panel_width
from stageline.compiler.graph.rewriting import defined
from stageline.compiler.lowering.fusion import REDUCTIONS, Form, domain, form, reduction_form
from stageline.compiler.plan import Kernel, Kind, Lowering
from stageline.ir.dtypes import FLOAT32, HALF_FLOATS
from stageline.ir.graph import Node
from stageline.ir.operators import ACCUMULATE, ATTENTION, ATTENTION_GRAD, EFFECTS, RANDOM_BITS, VIEWS
from stageline.ir.sizes import room
from stageline.ops.helpers import counting, expand, made_by
from stageline.ops.rules import Rules
from stageline.ops.tables import DEFINITIONS, SIMPLIFY
from stageline.ops.tensor import Tensor
from stageline.ops.winograd import BY_TILES

TEMPLATES = BASIC | CONVOLUTIONS | QUANTISED

rule = RULES = Rules()
rule("GlobalAveragePool", "GlobalMaxPool", "GroupNormalization", "InstanceNormalization", "Mish")(decomposed)


@rule("ReduceSum")
def sum_of_images(y: Tensor, x: Tensor, *_: Any, **__: Any) -> Tensor | None:
    """A loop would walk each channel with a stride. A product with ones takes them side by side."""
    each_image = x.ndim > 3 and y.shape == (x.shape[0], *[1] * (x.ndim - 2), x.shape[-1])
    if not each_image or x.dtype != FLOAT32 or 0 in x.shape or reduction_form(x.shape, y.shape) or x.shape[-1] == 1:
        return None
    pixels = x.reshape(x.shape[0], math.prod(x.shape[1:-1]), x.shape[-1])
    return (expand(x.builder.constant(1, x.dtype), (1, pixels.shape[1])) @ pixels).reshape(y.shape)


@rule(ACCUMULATE)
def rounded_product_turned(_: None, target: Tensor, x: Tensor) -> tuple[()] | None:
    """The loop that rounds a product would add to a transposed target an element at a time. So the product turns."""
    b, dtypes, turn = x.builder, list[np.dtype](), made_by(x, "Transpose")
    if not turn or x.ndim != 2:
        return None
    x = b.tensor(turn.operands[0])
    while cast := made_by(x, "Cast"):
        dtypes.insert(0, x.dtype)
        x = b.tensor(cast.operands[0])
    if not dtypes or not (product := made_by(x, "MatMul")) or any(len(each.shape) != 2 for each in product.operands):
        return None
    left, right = map(b.tensor, product.operands)
    return b.call(ACCUMULATE, target, functools.reduce(Tensor.astype, dtypes, right.T @ left.T))


@rule(ATTENTION, ATTENTION_GRAD)
def attention_without_template(y: Tensor, *inputs: Any, **attrs: Any) -> Any:
    node = y.value.producer
    assert node
    if TEMPLATES[node.op].takes(node):
        return None
    at = 4 + (node.op == ATTENTION_GRAD)
    if len(inputs) > at and inputs[at] is not None and inputs[at].dtype != np.int64:
        return y.builder.call(node.op, *inputs[:at], inputs[at].astype(np.int64), *inputs[at + 1 :], **attrs)
    return DEFINITIONS[node.op](*inputs, **attrs)


@rule("Trilu")
def triangle(y: Tensor, x: Tensor, diagonal: Tensor | None = None, *, upper: int = 1) -> Tensor | None:
    if x.dtype not in C_TYPES or x.dtype in HALF_FLOATS or not x.value.size:
        return None
    rows, columns = (counting(x, size) for size in x.shape[-2:])
    above = columns - rows[:, None]
    limit = 0 if diagonal is None else diagonal.reshape([])
    return x.op.Where(above >= limit if upper else above <= limit, x, np.zeros((), x.dtype))


def kind(node: Node) -> Kind:
    if any(value.dtype not in C_TYPES for value in (*node.operands, *node.outputs)):
        return Kind.FOREIGN
    if node.op in VIEWS:
        return Kind.VIEW if node.op != "Slice" or is_settled(node) else Kind.FOREIGN
    if node.op in TEMPLATES:
        return Kind.TEMPLATE if TEMPLATES[node.op].takes(node) else Kind.FOREIGN
    if node.op in REDUCTIONS:
        return Kind.LOOP if reduces_in_a_loop(node) else Kind.FOREIGN
    return Kind.LOOP if node.op in (*EFFECTS, RANDOM_BITS) or has_expression(node) else Kind.FOREIGN


def workspace(kernel: Kernel) -> int:
    """A loop that reduces may keep a row of doubles for each node, and two for each reduction."""
    if kernel.kind is Kind.TEMPLATE:
        return TEMPLATES[kernel.nodes[0].op].workspace(kernel.nodes[0])
    forms = [form(node) for node in kernel.nodes] if kernel.kind is Kind.LOOP else []
    rows = 2 * forms.count(Form.COLUMN) + (len(forms) if Form.ROW in forms else 0)
    columns = max((room(size) for node in kernel.nodes for size in domain(node)[-1:]), default=1) if rows else 0
    return rows * (8 * columns + 64) + 64 * forms.count(Form.TOTAL)


LOWERING = Lowering(
    rules=[
        SIMPLIFY,
        RULES,
        BY_TILES,
        QUANTISING,
        LOOP_RULES,
        defined(*(op for op in DEFINITIONS if op not in TEMPLATES and op != RANDOM_BITS)),
    ],
    kind=kind,
    reads=lambda node, position, view: TEMPLATES[node.op].reads(node, position, view),
    absorbs=lambda template, node: TEMPLATES[template.op].absorbs(template, node),
    workspace=workspace,
    finishes=lambda nodes, node: TEMPLATES[nodes[0].op].finishes(nodes, node),
    takes_channels_last=True,
    takes_open_sizes=True,
    takes_packed_rows=True,
    takes_windows=True,
    overwrites=True,
    panel_width=panel_width,
)
