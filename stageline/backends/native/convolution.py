"""The templates for convolution and pooling, and their arguments as c/windows.h has them."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from stageline.backends.native.calls import Call, threads_for
from stageline.backends.native.templates import Template, source_of
from stageline.compiler.lowering.cost import PER_ELEMENT, multiply_adds
from stageline.compiler.plan import Kernel, Program
from stageline.ir.dtypes import FLOAT32
from stageline.ir.graph import Node, Shape, Value
from stageline.ir.operators import CONVOLVE, CORRELATE, FROM_TILES, MAX_POOL, MAX_POOL_GRAD, SUM_POOL, TO_TILES
from stageline.ir.sizes import capacity
from stageline.ops.convolution import is_channelwise
from stageline.ops.winograd import OF_INPUTS, OF_RESULTS

_CHANNELWISE = {
    CONVOLVE: "convolve_depthwise",
    CORRELATE: "correlate_depthwise",
    SUM_POOL: "pool_sum",
    MAX_POOL: "pool_max",
    MAX_POOL_GRAD: "pool_max_gradient",
}
_ARITHMETIC = ("Add", "Sub", "Mul")  # numbered from 1 in c/windows.h
_TAP_BYTES = 160  # in the two lists of taps, and in the lines of c/sliding.c
_WIDEST_VECTOR = 16
_BLOCK_BYTES = 4 * (258 * 192 + 256 * 112)  # packed filters, and a slice of windows


def _other(node: Node, result: Value) -> Value:
    return next(x for x in node.operands if x is not result)


def _finishes(nodes: Sequence[Node], node: Node) -> bool:
    """Arithmetic with a number for each channel or each element, and clamping to constants."""
    result = nodes[-1].output
    if nodes[0].op in (CORRELATE, MAX_POOL_GRAD, TO_TILES) or node.operands.count(result) > 1:
        return False
    if node.op not in ("Relu", "Max", "Min", *_ARITHMETIC) or node.output.shape != result.shape:
        return False
    if node.op in _ARITHMETIC:
        other = _other(node, result)
        by_channel = other.size == result.shape[-1] and other.shape[-1:] == result.shape[-1:]
        return (by_channel or other.shape == result.shape) and (node.op != "Sub" or node.operands[0] is result)
    return node.op == "Relu" or ((limit := _other(node, result).number) is not None and not math.isnan(limit))


def _steps(nodes: Sequence[Node], program: Program) -> list[list[Any]]:
    """Each is a kind, an array, the stride of its pixels, and the two limits of a clamp."""
    steps: list[list[Any]] = []
    for before, node in itertools.pairwise(nodes):
        if node.op in _ARITHMETIC:
            other, filters = _other(node, before.output), node.output.shape[-1]
            lead = 0 if other.size == filters else filters
            steps.append([1 + _ARITHMETIC.index(node.op), program.view(other), lead, -math.inf, math.inf])
            continue
        place = 4 if node.op == "Min" else 3
        if not steps or steps[-1][place:] != [-math.inf, math.inf][place - 3 :]:
            steps.append([0, 0, 0, -math.inf, math.inf])
        steps[-1][place] = 0.0 if node.op == "Relu" else float(_other(node, before.output).number)
    return steps


def _arguments(kernel: Kernel, program: Program, image: Shape, grid: Shape) -> list[Any]:
    node, attrs = kernel.nodes[0], kernel.nodes[0].attrs
    views, result = list(map(program.view, node.operands)), program.view(kernel.nodes[-1].output)
    packed = node.op == CONVOLVE and views[1].base.is_packed
    arguments: list[Any] = [*views, *[0] * (3 - len(views)), result, image[0], image[-1], grid[-1]]
    arguments += [attrs.get("groups", 1), attrs.get("transposed", 0), packed, attrs.get("parts", 1)]
    window = (attrs.get(name, (1, 1)) for name in ("taps", "strides", "dilations", "before"))
    sides = zip(image[1:-1], grid[1:-1], *window, strict=True)
    arguments += [1, 1, 1, 1, 1, 0] * (5 - len(image)) + [number for side in sides for number in side]
    steps = _steps(kernel.nodes, program)
    return [*arguments, len(steps), *(part for step in steps for part in step)]


def _windowed(kernel: Kernel, program: Program, threads: int) -> Call:
    node = kernel.nodes[0]
    grid = (node.operands[1] if node.op in (CORRELATE, MAX_POOL_GRAD) else node.output).shape
    arguments = _arguments(kernel, program, node.operands[0].shape, grid)
    if is_channelwise(node):
        file, function, each = "channelwise.c", _CHANNELWISE[node.op], PER_ELEMENT * math.prod(node.attrs["taps"])
    else:
        file, function = "convolution.c", "convolve" if node.op == CONVOLVE else "correlate"
        each = PER_ELEMENT + int(multiply_adds(node)) // capacity(math.prod(grid))
    source = source_of(FLOAT32, "blas.h", "product.h", "windows.h", "sliding.c" if _slides(node) else file)
    if _slides(node):
        function = "convolve_sliding"
        source = f"enum {{ TAPS = {node.attrs['taps'][-1]}, STRIDE = {node.attrs['strides'][-1]} }};\n{source}"
    return Call(source, function, arguments, threads_for(each * math.prod(grid), threads), _workspace(node))


def _slides(node: Node) -> bool:
    """Whether it is a depthwise convolution of one of the usual forms, for which c/sliding.c is compiled."""
    attrs = node.attrs
    if node.op != CONVOLVE or not is_channelwise(node) or node.output.shape[-1] < _WIDEST_VECTOR:
        return False
    has_phases = attrs["transposed"] and max(attrs["strides"]) > 1
    return (
        not has_phases and attrs["taps"][-1] in (3, 5, 7) and attrs["strides"][-1] <= 2 and attrs["dilations"][-1] == 1
    )


def _workspace(node: Node) -> int:
    rest = 4 * node.output.shape[-1] if is_channelwise(node) else _BLOCK_BYTES
    return _TAP_BYTES * math.prod(node.attrs["taps"]) + 64 + rest


def _tiles(kernel: Kernel, program: Program, threads: int) -> Call:
    node, image = kernel.nodes[0], kernel.nodes[0].operands[0].shape
    if node.op == FROM_TILES:
        function, image, grid = "from_tiles", node.output.shape, node.output.shape
    else:
        function = "results_to_tiles" if node.attrs["of_results"] else "inputs_to_tiles"
        grid = (image[0], *node.attrs["size"], image[-1])
    matrices = _matrix("OF_INPUTS", OF_INPUTS) + _matrix("OF_RESULTS", OF_RESULTS)
    source = matrices + source_of(FLOAT32, "blas.h", "product.h", "windows.h", "tiles.c")
    threads = threads_for(4 * PER_ELEMENT * math.prod(grid), threads)
    return Call(source, function, _arguments(kernel, program, image, grid), threads, 4 * image[-1])


def _matrix(name: str, numbers: np.ndarray) -> str:
    rows = str(numbers.tolist()).replace("[", "{").replace("]", "}")
    return f"static const float {name}[6][6] = {rows};\n"


_WINDOWED = Template(lambda node: True, lambda *_: False, _windowed, finishes=_finishes, workspace=_workspace)
_TILES = replace(_WINDOWED, call=_tiles, workspace=lambda node: 4 * node.output.shape[-1])
CONVOLUTIONS = dict.fromkeys(_CHANNELWISE, _WINDOWED) | dict.fromkeys((TO_TILES, FROM_TILES), _TILES)
