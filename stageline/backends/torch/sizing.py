"""Kernels of an open plan with numbers for their sizes, since a CUDA graph replays its launches just as they were."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from stageline.compiler.plan import Kernel, Program
from stageline.compiler.views import View
from stageline.ir.graph import Value
from stageline.ir.sizes import Size, Sizes

Axes = tuple[int, ...]  # by their numbers


def open_sizes(kernel: Kernel, program: Program) -> set[Size]:
    values = {x for node in kernel.nodes for x in (*node.operands, *node.outputs)}
    views = [program.views[x] for x in values if x in program.views]
    values.update(view.base for view in views)
    found = itertools.chain(
        *(x.shape for x in values),
        *(np.ravel(x.const) for x in values if x.const is not None and x.holds_sizes),
        *((*view.strides, view.offset) for view in views),
        *(x if isinstance(x, tuple | list) else [x] for node in kernel.nodes for x in node.attrs.values()),
    )
    return {x for x in found if isinstance(x, Size)}


def pieces(kernels: Iterable[Kernel], program: Program) -> Iterator[tuple[Axes, list[Kernel]]]:
    """Runs of kernels that depend on the same open axes. One that depends on none stays with those before it."""
    axes, run = set[int](), list[Kernel]()
    for kernel in kernels:
        own = set[int]().union(*(size.axes for size in open_sizes(kernel, program)))
        if own and axes and own != axes:
            yield tuple(axes), run
            run = []
        axes = own or axes
        run.append(kernel)
    if run:
        yield tuple(axes), run


def at_sizes(kernel: Kernel, program: Program, sizes: Sizes) -> tuple[Kernel, Program]:
    """The kernel, and a program that has its views. Each of its values is a view of the bytes that the original has."""
    copies, views = dict[Value, Value](), dict[Value, View]()

    def value(x: Value) -> Value:
        if x not in copies:
            const = sizes.array(np.asarray(x.const), x.dtype) if x.holds_sizes else x.const
            copies[x] = replace(x, shape=sizes.shape(x.shape), const=const, producer=None)
            views[copies[x]] = program.view(x).at(sizes)
        return copies[x]

    def attribute(x: Any) -> Any:
        return sizes.shape(x) if isinstance(x, tuple | list) else sizes(x)

    nodes = [
        replace(
            node,
            inputs=tuple(x and value(x) for x in node.inputs),
            outputs=tuple(map(value, node.outputs)),
            attrs={name: attribute(x) for name, x in node.attrs.items()},
        )
        for node in kernel.nodes
    ]
    sized = Kernel(kernel.kind, nodes, list(map(value, kernel.inputs)), list(map(value, kernel.outputs)))
    return sized, replace(program, kernels=[sized], views=views)
