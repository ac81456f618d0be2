"""Which nodes the torch backend runs, and the rewrites that bring others to those."""

import functools
from typing import Any

from stageline.backends.looping import LOOP_RULES, decomposed, is_settled, reduces_in_a_loop
from stageline.backends.torch.attention import Fused, use_fused_kernels
from stageline.backends.torch.loops import can_compute, has_formula
from stageline.backends.torch.templates import TEMPLATES, absorbs, runs_backwards, takes_conv
from stageline.compiler.graph.rewriting import defined
from stageline.compiler.lowering.fusion import REDUCTIONS
from stageline.compiler.plan import Kernel, Kind, Lowering
from stageline.compiler.views import View
from stageline.ir.dtypes import FLOAT32, HALF_FLOATS, is_addressable
from stageline.ir.graph import Node
from stageline.ir.operators import ACCUMULATE, ASSIGN, ATTENTION, ATTENTION_GRAD, PUT, RANDOM_BITS, TAKE, VIEWS
from stageline.ops.rules import Rules
from stageline.ops.tables import DEFINITIONS, SIMPLIFY
from stageline.ops.tensor import Tensor

rule = RULES = Rules()

# Made of others, as the backward pass makes them, rather than taken to the host and back.
DECOMPOSED = (
    *("Einsum", "Mish", "SpaceToDepth", "ConvTranspose"),
    *("GroupNormalization", "InstanceNormalization", "AveragePool", "GlobalAveragePool", "GlobalMaxPool"),
)


rule(*DECOMPOSED)(decomposed)


@rule(ATTENTION, ATTENTION_GRAD)
def attention_without_kernel(y: Tensor, *inputs: Any, **attrs: Any) -> Any:
    node = y.value.producer
    assert node
    if attrs.get("saves"):
        return None
    wide = (x.astype(FLOAT32) if x is not None and x.dtype in HALF_FLOATS else x for x in inputs)
    results = DEFINITIONS[node.op](*wide, **attrs)
    return [x.astype(y.dtype) for x in ([results] if isinstance(results, Tensor) else results)]


@rule(TAKE, PUT)
def lookup_without_rows(y: Tensor, *inputs: Any, **attrs: Any) -> Tensor | None:
    node = y.value.producer
    assert node
    return None if TEMPLATES[node.op].takes(node) else DEFINITIONS[node.op](*inputs, **attrs)


def kind(node: Node) -> Kind:
    if any(x.dtype.hasobject or not is_addressable(x.dtype) for x in (*node.operands, *node.outputs)):
        return Kind.FOREIGN
    if node.op in VIEWS and (node.op != "Slice" or (is_settled(node) and not runs_backwards(node))):
        return Kind.VIEW
    if node.op in TEMPLATES:
        return Kind.TEMPLATE if TEMPLATES[node.op].takes(node) else Kind.FOREIGN
    if node.op in (ASSIGN, ACCUMULATE, "Identity"):
        return Kind.LOOP
    known = reduces_in_a_loop(node) if node.op in REDUCTIONS else node.op == RANDOM_BITS or has_formula(node)
    return Kind.LOOP if known and can_compute(node) else Kind.FOREIGN


def takes_half_floats(product: Node) -> bool:
    return product.op in ("MatMul", ATTENTION, ATTENTION_GRAD) or (product.op == "Conv" and takes_conv(product))


def temporaries(kernel: Kernel) -> int:
    """An estimate of what PyTorch allocates within a kernel: two of its largest result."""
    in_place = kernel.kind is Kind.FOREIGN or kernel.nodes[0].op in ("MatMul", PUT)
    return 0 if in_place else 2 * max((x.nbytes for node in kernel.nodes for x in node.outputs), default=0)


def lowering(fused: Fused) -> Lowering:
    """For a device with this kernel for attention."""

    def reads(node: Node, position: int, view: View) -> bool:
        return node.op not in (ATTENTION, ATTENTION_GRAD) or fused.reads(node, position, view)

    own = (ATTENTION, ATTENTION_GRAD, TAKE, PUT, RANDOM_BITS, "Log1p", "Expm1")
    rules = [SIMPLIFY, LOOP_RULES, RULES, defined(*(op for op in DEFINITIONS if op not in own))]
    prepare = functools.partial(use_fused_kernels, fused=fused)
    sizes: dict[str, Any] = {"takes_open_sizes": True, "takes_packed_rows": True, "fills_rows": True}
    return Lowering(rules, kind, reads, absorbs, temporaries, takes_half_floats, prepare, **sizes)
