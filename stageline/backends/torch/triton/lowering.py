"""What a GPU runs as Triton kernels. All else is the torch backend's ATen calls."""

from collections.abc import Callable
from dataclasses import replace

from stageline.backends.torch import lowering as aten
from stageline.backends.torch.loops import can_compute
from stageline.backends.torch.triton import attention, lookups
from stageline.backends.torch.triton.launches import Launch
from stageline.backends.torch.triton.loops import loop_launches, loop_workspace
from stageline.compiler.plan import Kernel, Kind, Program
from stageline.compiler.views import View
from stageline.ir.dtypes import FLOAT32, HALF_FLOATS
from stageline.ir.graph import Node
from stageline.ir.operators import ACCUMULATE, ATTENTION, ATTENTION_GRAD, PUT, STORE, TAKE
from stageline.ops.helpers import made_by
from stageline.ops.rules import Rules
from stageline.ops.tensor import Tensor

rule = RULES = Rules()


@rule(ACCUMULATE)
def accumulate_narrow(_: None, target: Tensor, x: Tensor) -> tuple[()] | None:
    """So a narrow product can add straight into a float32 accumulator."""
    cast = made_by(x, "Cast")
    if cast and x.dtype == FLOAT32 and cast.operands[0].dtype in HALF_FLOATS:
        return x.builder.call(ACCUMULATE, target, x.builder.tensor(cast.operands[0]))
    return None


def is_triton(kernel: Kernel) -> bool:
    node = kernel.nodes[0]
    if kernel.kind is Kind.LOOP:
        return all(map(can_compute, kernel.nodes))
    if node.op in (TAKE, PUT, STORE):
        return kernel.kind is Kind.TEMPLATE and all(map(can_compute, kernel.nodes)) and lookups.takes(kernel)
    return kernel.kind is Kind.TEMPLATE and node.op in (ATTENTION, ATTENTION_GRAD)


def launches(kernel: Kernel, program: Program, lookup_number: Callable[[Node], int]) -> list[Launch]:
    node = kernel.nodes[0]
    if kernel.kind is Kind.LOOP:
        return loop_launches(kernel, program)
    if node.op in (ATTENTION, ATTENTION_GRAD):
        return attention.attention_launches(node, program)
    return lookups.lookup_launches(kernel, program, lookup_number(node))


def workspace(kernel: Kernel) -> int:
    if not is_triton(kernel):
        return aten.temporaries(kernel)
    return loop_workspace(kernel) if kernel.kind is Kind.LOOP else attention.attention_workspace(kernel.nodes[0])


def reads(node: Node, position: int, view: View) -> bool:
    return node.op != STORE and _ATEN.reads(node, position, view)


def absorbs(template: Node, node: Node) -> bool:
    widens = node.op == ACCUMULATE and node.operands[0].dtype != node.operands[1].dtype
    return _ATEN.absorbs(template, node) and (template.op == "MatMul" or not widens)


_ATEN = aten.lowering(attention.FUSED)
LOWERING = replace(_ATEN, rules=[*_ATEN.rules, RULES], reads=reads, absorbs=absorbs, workspace=workspace)
