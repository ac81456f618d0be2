"""How much work a kernel is, by kind. A chip has a price for each kind, and time is the sum of the products."""

import math
from collections import defaultdict
from collections.abc import Iterable

from stageline.compiler.lowering.fusion import REDUCTIONS, domain
from stageline.compiler.plan import Kernel, Kind, Program
from stageline.compiler.targets import TYPES, Chip
from stageline.compiler.training.precision import PRODUCTS
from stageline.compiler.views import View, coalesce
from stageline.ir.dtypes import HALF_FLOATS
from stageline.ir.graph import Node, Value
from stageline.ir.operators import (
    ATTENTION,
    ATTENTION_GRAD,
    CORRELATE,
    EFFECTS,
    FROM_TILES,
    INTEGER_PRODUCT,
    MAX_POOL,
    MAX_POOL_GRAD,
    PUT,
    QUANTISED_PRODUCT,
    STORE,
    TAKE,
    TO_TILES,
    VIEWS,
    WINDOWED,
)
from stageline.ir.parts import BROADCAST, PARTIAL
from stageline.ops.attention import score_count
from stageline.ops.convolution import is_channelwise
from stageline.ops.markers import adds
from stageline.ops.tables import MULTIPLY_ADDS, OPERATIONS

# About how many multiply-adds of a matrix product take as long as one element of a pass over memory.
PER_ELEMENT = 10
_GUESSED_ROWS = 256  # that a weight is applied to, where the data decides the shapes
_OF_WINDOWS = (CORRELATE, MAX_POOL_GRAD)  # their second input has a pixel for each window
# Beside a depthwise convolution, whose neighbouring windows share their loads. The gradients also add to memory.
_TAP_COSTS = {MAX_POOL: 3, CORRELATE: 3, MAX_POOL_GRAD: 8}
_NEAR = 4 * 2**20  # a result of more bytes than this has left the caches by the time that it is read


def multiply_adds(node: Node) -> float:
    """Of the matrix products within a node. An open size counts as its capacity."""
    if node.is_dynamic:
        return _GUESSED_ROWS * sum(value.size for value in node.operands if not value.producer)
    return MULTIPLY_ADDS[node.op](node) if node.op in MULTIPLY_ADDS else 0


def kernel_work(kernel: Kernel, program: Program) -> dict[str, float]:
    if kernel.work is None:
        work = kernel.work = defaultdict(float)
        work["foreign kernels" if kernel.kind is Kind.FOREIGN else "kernels"] = 1
        if kernel.kind is Kind.LOOP:
            _count_loop(kernel, program, work)
        for node in kernel.nodes if kernel.kind is not Kind.LOOP else ():
            for kind, amount in node_work(node, kernel.kind).items():
                work[kind] += amount
    return kernel.work


def node_work(node: Node, kind: Kind) -> dict[str, float]:
    """The work of a node that runs on its own. Within a loop, only its arithmetic."""
    values, operations = (*node.operands, *node.outputs), 2 * multiply_adds(node)
    if kind is Kind.LOOP:
        return {"operations": math.prod(domain(node)) * OPERATIONS.get(node.op, 1)}
    if kind is Kind.EXCHANGE:
        sent, rounds = exchanged(node)
        return {"link bytes": sent, "exchanges": rounds, "near bytes": 2 * node.output.nbytes}
    if node.op in (ATTENTION, ATTENTION_GRAD):
        return {
            _narrow_type(node) or "attention": operations,
            "scores": score_count(node) * (1 + bool(node.attrs.get("ratio")) / 2),
        }
    if node.op == "MatMul" and not node.is_dynamic:
        if half := _narrow_type(node):
            return {half: operations, "operand bytes": 2 * sum(value.size for value in values)}
        product = node.output.dtype.name if node.output.dtype.name in TYPES else "float32"
        return {product: operations, "operand bytes": sum(value.nbytes for value in values)}
    if node.op in (QUANTISED_PRODUCT, INTEGER_PRODUCT):
        packed = 4 * node.operands[0].shape[-1] * node.output.shape[-1]
        moved = packed + node.operands[0].nbytes + node.output.nbytes
        return {"int8" if node.op == INTEGER_PRODUCT else "float32": operations, "operand bytes": moved}
    if node.op in (TO_TILES, FROM_TILES):
        return _moved(values) | {"tile elements": max(value.size for value in values)}
    if node.op in WINDOWED:
        return _windowed_work(node, operations)
    if kind is Kind.FOREIGN or node.op in ("Conv", "MaxPool"):
        elements = 0 if node.op in VIEWS[:1] else sum(value.size for value in values)
        if operations and not node.is_dynamic:  # the weights are packed again for each image, or each time step
            packed = node.operands[0].shape[0] * node.operands[1].nbytes
            return {
                _narrow_type(node) or "convolution": operations,
                "operand bytes": packed,
                "foreign elements": elements - node.operands[1].size,
            }
        windows = math.prod(node.attrs.get("kernel_shape", [0])) * sum(value.size for value in node.outputs)
        return {"convolution": operations, "foreign elements": elements + windows}
    if node.op in (TAKE, PUT, STORE):
        rows = node.output if node.op == TAKE else node.operands[0 if node.op == PUT else 2]
        return {"rows": node.operands[1].size, "far bytes" if rows.nbytes > _NEAR else "near bytes": 2 * rows.nbytes}
    return {}  # a template has taken it over


def _moved(values: Iterable[Value]) -> dict[str, float]:
    work: dict[str, float] = defaultdict(float)
    for value in values:
        work["far bytes" if value.nbytes > _NEAR else "near bytes"] += value.nbytes
    return work


def _windowed_work(node: Node, operations: float) -> dict[str, float]:
    grid = (
        node.operands[1]
        if node.op in _OF_WINDOWS
        else node.operands[0]
        if node.attrs.get("transposed")
        else node.output
    )
    taps, work = math.prod(grid.shape[:-1]) * math.prod(node.attrs["taps"]), _moved((*node.operands, *node.outputs))
    if is_channelwise(node):
        # A transposed convolution walks its result once for each place in a stride.
        walks = math.prod(node.attrs["strides"]) if node.attrs.get("transposed") else 1
        cost = walks * _TAP_COSTS.get(node.op, 1)
        return work | {"taps": cost * taps * node.output.shape[-1], "rows": cost * math.prod(grid.shape[:-1])}
    return work | {
        _narrow_type(node) or "convolution": operations,
        "operand bytes": 4 * taps * node.operands[0].shape[-1],
    }


def _narrow_type(product: Node) -> str | None:
    """That its operands were rounded to, even if the backend is given them as float32."""
    x = product.operands[0]
    while x.dtype not in HALF_FLOATS and x.producer and x.producer.op in (*VIEWS, "Identity", "Cast"):
        x = x.producer.operands[0]
    return x.dtype.name if x.dtype in HALF_FLOATS and product.op in PRODUCTS else None


def exchanged(node: Node) -> tuple[int, int]:
    """The bytes that a shard sends for an exchange, and how often it waits for the others."""
    source, target, shards, size = *(node.attrs[x] for x in ("source", "target", "shards")), node.operands[0].nbytes
    if source == BROADCAST or target == PARTIAL:
        return 0, 0
    if target == BROADCAST:
        return (2 * size * (shards - 1) // shards, 2) if source == PARTIAL else (size * (shards - 1), 1)
    return size * (shards - 1) // shards, 1


def _count_loop(kernel: Kernel, program: Program, work: dict[str, float]) -> None:
    work["operations"] = sum(node_work(node, Kind.LOOP)["operations"] for node in kernel.nodes)
    changed = [node.operands[0] for node in kernel.nodes if node.op in EFFECTS]
    read = [x for x in kernel.inputs if x not in changed or any(map(adds, kernel.nodes))]
    shape = max(map(domain, kernel.nodes), key=math.prod)
    walked: list[View] = []
    for value in (*read, *changed, *kernel.outputs):
        view = program.view(value)
        size = min(value.nbytes, view.base.nbytes)
        work["far bytes" if view.base.is_variable or size > _NEAR else "near bytes"] += size
        if value in program.views or value.shape != shape:
            walked.append(view.broadcast(shape) if len(value.shape) <= len(shape) else View.of(value))
    whole_rows = any(node.op in REDUCTIONS for node in kernel.nodes)
    sizes, strides = coalesce(shape, [view.strides for view in walked])
    if sizes and math.prod(shape):
        work["rows"] = math.prod(shape) / (shape[-1] if whole_rows else sizes[-1])
        work["strided elements"] = math.prod(shape) * sum(steps[-1] not in (0, 1) for steps in strides)


def priced(work: dict[str, float], chip: Chip) -> float:
    return sum(amount * chip.prices[kind] for kind, amount in work.items())


def program_seconds(program: Program, chip: Chip) -> float:
    return sum(priced(kernel_work(kernel, program), chip) for kernel in program.kernels)


def shares(kernel: Kernel, chip: Chip) -> dict[str, float]:
    """How a kernel's time divides between the user's nodes that it was made from, by their names."""
    parts: dict[str, float] = defaultdict(float)
    for node in kernel.nodes:
        parts[node.name] += priced(node_work(node, kernel.kind), chip) + 1e-15
    total = sum(parts.values())
    return {name: part / total for name, part in parts.items()}
