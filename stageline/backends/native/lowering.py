"""Which nodes the native backend runs, and the rewrites that bring others to those."""

import math
from typing import Any

import numpy as np

from stageline.backends.native.calls import C_TYPES
from stageline.backends.native.expressions import has_expression
from stageline.backends.native.templates import TEMPLATES
from stageline.builder.definitions import DEFINITIONS, Rules
from stageline.builder.tensor import Tensor
from stageline.compiler.fusion import REDUCTIONS, Form, domain, form, reduction_form
from stageline.compiler.plan import Kernel, Kind, Lowering
from stageline.compiler.rewriting import defined
from stageline.compiler.simplify import SIMPLIFY, full, made_by, numbers
from stageline.ir.graph import Node
from stageline.ir.operators import ACCUMULATE, ATTENTION, ATTENTION_GRAD, EFFECTS, RANDOM_BITS, VIEWS

rule = RULES = Rules()


@rule(*REDUCTIONS)
def reduce_in_a_loop_form(y: Tensor, x: Tensor, axes: Tensor | None = None, **_: Any) -> Tensor | None:
    """Any reduction is one over leading axes or over the last axis, of the right view."""
    assert y.value.producer
    op = y.value.producer.op
    if not x.value.size:
        return full(y, 0) if op == "ReduceSum" else None
    if axes is None or axes.value.const is None or x.shape == y.shape:
        return x if x.shape == y.shape else None
    if reduction_form(x.shape, y.shape):
        return None
    reduced = numbers(axes)
    kept = [axis for axis in range(x.ndim) if axis not in reduced and x.shape[axis] != 1]
    count = x.value.size // y.value.size
    if max(axis for axis in reduced if x.shape[axis] != 1) < min(kept):
        return x.builder.call(op, x.reshape(count, y.value.size), [0]).reshape(y.shape)
    rows = x.transpose(kept + [axis for axis in range(x.ndim) if axis not in kept])
    return x.builder.call(op, rows.reshape(*rows.shape[: len(kept)], count), [len(kept)]).reshape(y.shape)


@rule(ACCUMULATE)
def accumulate_through_views(_: None, target: Tensor, x: Tensor) -> tuple[()] | None:
    """Views the target instead, so that the kernel which makes x can add straight into it."""
    b = x.builder
    if view := made_by(x, "Transpose"):
        return b.call(ACCUMULATE, target.transpose(np.argsort(view.attrs["perm"]).tolist()), b.tensor(view.operands[0]))
    # A reshape of a transposed target might need a copy, and adding to a copy would be lost.
    if (view := made_by(x, "Reshape")) and not made_by(target, "Transpose"):
        return b.call(ACCUMULATE, target.reshape(view.operands[0].shape), b.tensor(view.operands[0]))
    return None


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


def kind(node: Node) -> Kind:
    if any(value.dtype not in C_TYPES for value in (*node.operands, *node.outputs)):
        return Kind.FOREIGN
    if node.op in VIEWS:
        return Kind.VIEW if node.op != "Slice" or all(x.const is not None for x in node.operands[1:]) else Kind.FOREIGN
    if node.op in TEMPLATES:
        return Kind.TEMPLATE if TEMPLATES[node.op].takes(node) else Kind.FOREIGN
    if node.op in REDUCTIONS:
        x = node.operands[0]
        settled = all(axes.const is not None for axes in node.operands[1:])
        return Kind.LOOP if settled and math.prod(x.shape) and x.dtype.kind in "iuf" else Kind.FOREIGN
    return Kind.LOOP if node.op in (*EFFECTS, RANDOM_BITS) or has_expression(node) else Kind.FOREIGN


def workspace(kernel: Kernel) -> int:
    """A loop that reduces may keep a row of doubles for each node, and two for each reduction."""
    if kernel.kind is Kind.TEMPLATE:
        return TEMPLATES[kernel.nodes[0].op].workspace(kernel.nodes[0])
    forms = [form(node) for node in kernel.nodes] if kernel.kind is Kind.LOOP else []
    rows = 2 * forms.count(Form.COLUMN) + (len(forms) if Form.ROW in forms else 0)
    columns = max((size for node in kernel.nodes for size in domain(node)[-1:]), default=1) if rows else 0
    return rows * (8 * columns + 64) + 64 * forms.count(Form.TOTAL)


LOWERING = Lowering(
    rules=[SIMPLIFY, RULES, defined(*(op for op in DEFINITIONS if op not in TEMPLATES and op != RANDOM_BITS))],
    kind=kind,
    reads=lambda node, position, view: TEMPLATES[node.op].reads(node, position, view),
    absorbs=lambda template, node: TEMPLATES[template.op].absorbs(template, node),
    workspace=workspace,
)
