"""The loop generator for a GPU: any mix of maps and reductions over one domain, as a Triton function.

The domain is rows by columns, and each of the launch's programs takes a tile of it. A row that is reduced lies within
one tile, or if it is too long for that, is walked once more for each reduction that the rest must wait for. To reduce
across rows, each program keeps a part of the result, and a second launch combines the parts in a fixed order.
Sizes and strides are arguments, so the text depends only on the formula.
"""

import functools
import hashlib
import linecache
import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import triton
from triton.language.extra import libdevice

from stageline.backends.torch.triton import expressions
from stageline.backends.torch.triton.expressions import ATTRIBUTES, EXPRESSIONS, computed_in, converted
from stageline.backends.torch.triton.launches import Launch, Scratch, is_huge, power_of_two, tiles
from stageline.compiler.lowering.fusion import REDUCTIONS, Form, domain, form, widest_domain
from stageline.compiler.plan import Kernel, Program
from stageline.compiler.views import coalesce
from stageline.ir.dtypes import BOOL, FLOAT32, HALF_FLOATS, UINT32
from stageline.ir.graph import Node, Value
from stageline.ir.operators import ASSIGN, EFFECTS, RANDOM_BITS
from stageline.ir.sizes import capacity, is_open, room

_TILE, _PER_WARP = 1024, 256  # elements
_LONGEST_ROW = 8192  # that stays in registers
_STEP = 4096  # columns of a longer row, at a time
_MOST_PROGRAMS, _MOST_PARTS = 2048, 512  # of a launch that reduces across rows: enough to fill a large GPU
_COMBINE = {"ReduceSum": "Add", "ReduceMax": "Max", "ReduceMin": "Min"}


def loop_launches(kernel: Kernel, program: Program) -> list[Launch]:
    loop = _Loop(kernel, program)
    return [loop.launch(), *([loop.finish()] if loop.parts else [])]


def loop_workspace(kernel: Kernel) -> int:
    """No fewer bytes than the parts of its reductions take."""
    across = [node for node in kernel.nodes if form(node) in (Form.COLUMN, Form.TOTAL)]
    if not any(form(node) is Form.COLUMN for node in across):
        return 8 * _MOST_PROGRAMS * len(across)
    *rows, columns = map(room, shape := widest_domain(kernel.nodes))
    if is_open(shape):  # fewer rows or columns may leave more parts
        return 8 * len(across) * max(min(math.prod(rows), _MOST_PARTS) * columns, _MOST_PROGRAMS)
    tiling = _tiling(math.prod(rows), columns, _has_whole_rows(kernel), across=True)
    return sum(_parts(node, tiling, columns).nbytes for node in across)


@dataclass(frozen=True)
class _Tiling:
    height: int
    width: int
    down: int  # programs that share out the rows
    along: int  # and the columns


def _tiling(rows: int, columns: int, whole_rows: bool, across: bool, strided: bool = False) -> _Tiling:
    """A tile is nearer to square if it is to be read along both axes, or is to leave few parts."""
    if whole_rows:
        width = power_of_two(columns) if columns <= _LONGEST_ROW else _STEP
    else:
        width = min(power_of_two(columns), max(32 if strided else 256 if across else _TILE, _TILE // rows))
    width = power_of_two(width)
    height = min(max(_TILE // width, 1), power_of_two(rows))
    down, along = tiles(rows, height), 1 if whole_rows else tiles(columns, width)
    if across:
        turns = tiles(down, min(_MOST_PARTS, max(_MOST_PROGRAMS // along, 1)))
        down = tiles(down, turns)
    return _Tiling(height, width, down, along)


def _has_whole_rows(kernel: Kernel) -> bool:
    """Whether one program must have all of a row: to reduce it, or to change a variable that all of it may read."""
    shape = max(map(domain, kernel.nodes), key=math.prod)
    return any(form(x) is Form.ROW or (x.op in EFFECTS and domain(x) != shape) for x in kernel.nodes)


def _arrays(node: Node) -> Sequence[Value]:
    """The operands that have an element for each of the domain's, unlike a key or a reduction's axes."""
    return node.operands[:1] if node.op in REDUCTIONS else node.operands[node.op == RANDOM_BITS :]


def _parts(node: Node, tiling: _Tiling, columns: int) -> Scratch:
    shape = (tiling.down, columns) if form(node) is Form.COLUMN else (tiling.down * tiling.along, 1)
    return Scratch(shape, computed_in(node.output.dtype))


def _neutral(node: Node) -> str:
    dtype = computed_in(node.output.dtype)
    if node.op == "ReduceSum":
        number = "0"
    elif dtype.kind == "f":
        number = "float('-inf')" if node.op == "ReduceMax" else "float('inf')"
    else:
        number = str(np.iinfo(dtype).min if node.op == "ReduceMax" else np.iinfo(dtype).max)
    return f"tl.full([1, 1], {number}, tl.{dtype.name})"


def _combined(node: Node, total: str, term: str) -> str:
    return converted(EXPRESSIONS[_COMBINE[node.op]].format(total, term), computed_in(node.output.dtype))


def _indent(lines: Iterable[str]) -> list[str]:
    return [f"    {line}" for line in lines]


@functools.lru_cache(4096)
def _function(source: str) -> Any:
    """Triton reads a function's text back, so that is put where `inspect` looks for it."""
    file = f"<loop {hashlib.sha256(source.encode()).hexdigest()[:16]}>"
    linecache.cache[file] = len(source), None, source.splitlines(keepends=True), file
    names = {**vars(expressions), "libdevice": libdevice}
    exec(compile(source, file, "exec"), names)
    return triton.jit(names["loop"])


class _Text:
    """The arguments of a function that is being written."""

    def __init__(self) -> None:
        self.arguments: list[Any] = []

    def argument(self, content: Any) -> str:
        self.arguments.append(content)
        return f"a{len(self.arguments) - 1}"

    def launch(self, body: list[str], programs: int, height: int, width: int) -> Launch:
        names = "".join(f"a{number}, " for number in range(len(self.arguments)))
        lines = [f"def loop({names}HEIGHT: tl.constexpr, WIDTH: tl.constexpr):", *_indent(body), ""]
        options = {"HEIGHT": height, "WIDTH": width, "num_warps": min(max(height * width // _PER_WARP, 1), 16)}
        return Launch(_function("\n".join(lines)), programs, tuple(self.arguments), options)


class _Loop:
    def __init__(self, kernel: Kernel, program: Program) -> None:
        self.nodes, self.program, self.text = kernel.nodes, program, _Text()
        self.shape = max(map(domain, self.nodes), key=math.prod)
        self.makers = {value: node for node in self.nodes for value in node.outputs}
        self.numbers = {value: number for number, value in enumerate([*kernel.inputs, *self.makers])}
        self.narrow = {node for node in self.nodes if domain(node) != self.shape}  # these have one value for a row
        self.across = [node for node in self.nodes if form(node) in (Form.COLUMN, Form.TOTAL)]
        self.stored = [value for value in kernel.outputs if self.makers[value] not in self.across]
        read = {value for node in self.nodes for value in _arrays(node)}
        addressed = [value for value in kernel.inputs if value in read] + self.stored

        full = [program.view(value).broadcast(self.shape).strides for value in addressed]
        flat = not self.narrow and all(form(node) in (Form.MAP, Form.TOTAL) for node in self.nodes)
        if flat:
            self.sizes, strides = coalesce(self.shape, full)
            self.columns = self.sizes.pop() if self.sizes else 1
            steps = [each.pop() if each else 0 for each in strides]
        else:
            self.columns, steps = self.shape[-1], [each[-1] for each in full]
            self.sizes, strides = coalesce(self.shape[:-1], [each[:-1] for each in full])
        self.strides, self.steps = dict(zip(addressed, strides, strict=True)), dict(zip(addressed, steps, strict=True))
        self.rows = math.prod(self.sizes)
        self.huge = is_huge(self.rows * self.columns, *(capacity(program.base(value).size) for value in addressed))

        self.tiling = self._choose_tiling(kernel, strided=any(step > 1 for step in steps))
        self.walks = self.tiling.width * self.tiling.along < self.columns  # whether a program takes a row in steps
        parts = {node: _parts(node, self.tiling, self.columns) for node in self.across}
        self.parts = {node: x for node, x in parts.items() if x.shape[0] > 1 or self._is_kept_in_memory(node)}
        self.setup: list[str] = []
        self.streams: dict[Node, str] = {}
        self.pointers: dict[Value, str] = {}

    def _choose_tiling(self, kernel: Kernel, strided: bool) -> _Tiling:
        across = bool(self.across)
        by_columns = any(form(node) is Form.COLUMN for node in self.across)
        tiling = _tiling(self.rows, self.columns, _has_whole_rows(kernel), across, strided and not by_columns)
        if across and not by_columns and tiling.along > _MOST_PROGRAMS:  # so each walks a share of the columns
            return _Tiling(tiling.height, tiling.width, tiling.down, _MOST_PROGRAMS)
        return tiling

    def _is_kept_in_memory(self, node: Node) -> bool:
        """A part is otherwise in registers until the program ends."""
        return self.walks and form(node) is Form.COLUMN

    def launch(self) -> Launch:
        argument, tiling = self.text.argument, self.tiling
        start = [
            f"rows, columns = {argument(self.rows)}, {argument(self.columns)}",
            f"down, along = {argument(tiling.down)}, {argument(tiling.along) if tiling.along > 1 else 1}",
            "program = tl.program_id(0)" + ".to(tl.int64)" * self.huge,
            "top, left = program // along * HEIGHT, program % along * WIDTH",
            "zero = tl.zeros([1, 1], tl.int32)",
        ]
        if not self.walks:
            start.append("j = left + tl.arange(0, WIDTH)[None, :]")
        self.targets = {x: argument(self.parts.get(x, x.output)) for x in self.across}
        in_registers = [node for node in self.across if not self._is_kept_in_memory(node)]
        start += [self._start_total(node) for node in in_registers]
        tile = self._row_start() + self._passes()
        rows = ["for first in range(top, rows, down * HEIGHT):", *_indent(tile)] if self.across else tile
        body = [*start, *self.setup, "first = top", *rows, *(self._store_part(node) for node in in_registers)]
        return self.text.launch(body, tiling.down * tiling.along, tiling.height, tiling.width)

    def _row_start(self) -> list[str]:
        """Points at the tile's rows in each array."""
        argument, lines, rest = self.text.argument, ["row = first + tl.arange(0, HEIGHT)[:, None]"], "row"
        for axis in reversed(range(1, len(self.sizes))):
            size = argument(self.sizes[axis])
            lines.append(f"i{axis} = {rest} % {size}")
            rest = f"{rest} // {size}"
        lines.append(f"i0 = {rest}")
        for value, strides in self.strides.items():
            pointer, step = f"p{self.numbers[value]}", self.steps[value]
            offsets = "".join(f" + i{axis} * {argument(stride)}" for axis, stride in enumerate(strides) if stride)
            lines.append(f"{pointer} = {argument(value)}{offsets}")
            self.pointers[value] = pointer + {0: "", 1: " + j"}.get(step, "")
            if step > 1:
                self.pointers[value] += f" + j * {argument(step)}"
        return lines

    def _passes(self) -> list[str]:
        """Only the last pass over a row writes."""
        reductions = [node for node in self.nodes if form(node) is Form.ROW]
        effects = [node for node in self.nodes if node.op in EFFECTS]
        if not self.walks:
            return [*self._computed(self.nodes), *self._writes(self.stored, effects), *self._add_terms(self.across)]
        lines, done = list[str](), set[Node]()
        for level in self._levels(reductions):
            lines += map(self._start_total, level)
            lines += self._walk([*self._computed(self._needed(level, done), walking=level), *self._add_terms(level)])
            lines += [self._row_result(node, f"{self._name(node.output)}_total") for node in level]
            done.update(level)
        stored = [x for x in self.stored if self.makers[x] not in self.narrow and self.makers[x] not in done]
        changing = [node for node in effects if node not in self.narrow]
        needed = self._needed([*(self.makers[x] for x in stored), *changing, *self.across], done)
        if needed:
            lines += self._walk(
                [*self._computed(needed), *self._writes(stored, changing), *self._add_terms(self.across)]
            )
        stored, changing = [x for x in self.stored if x not in stored], [x for x in effects if x not in changing]
        needed = self._needed([*(self.makers[x] for x in stored), *changing], done)
        return lines + self._computed(needed) + self._writes(stored, changing)

    def _levels(self, reductions: list[Node]) -> list[list[Node]]:
        """The row reductions, in groups of which each needs only earlier ones."""
        depth: dict[Value, int] = defaultdict(int)
        levels = defaultdict(list)
        for node in self.nodes:
            ready = max(depth[value] for value in node.operands)
            depth.update(dict.fromkeys(node.outputs, ready + (node in reductions)))
            if node in reductions:
                levels[ready].append(node)
        return [levels[level] for level in sorted(levels)]

    def _needed(self, wanted: Iterable[Node], done: Collection[Node]) -> list[Node]:
        found = {node for node in wanted if node not in done}
        for node in reversed(self.nodes):
            if node in found:
                found.update(maker for x in node.operands if (maker := self.makers.get(x)) and maker not in done)
        return [node for node in self.nodes if node in found]

    def _walk(self, body: list[str]) -> list[str]:
        body = ["j = start + tl.arange(0, WIDTH)[None, :]", *body]
        return ["for start in range(left, columns, along * WIDTH):", *_indent(body)]

    def _name(self, value: Value) -> str:
        return f"v{self.numbers[value]}"

    def _operand(self, value: Value) -> str:
        return self._name(value) + ".to(tl.float32)" * (value.dtype in HALF_FLOATS)

    def _mask(self, value: Value) -> str:
        bounds = ["(row < rows)"] * any(self.strides[value]) + ["(j < columns)"] * bool(self.steps[value])
        return " & ".join(bounds) or "None"

    def _computed(self, nodes: list[Node], walking: Collection[Node] = ()) -> list[str]:
        """All loads come first, so that they are on their way together."""
        read = (x for node in nodes for x in _arrays(node)[node.op == ASSIGN :] if x not in self.makers)
        lines = [
            f"{self._name(x)} = tl.load({self.pointers[x]}, {self._mask(x)})" + " != 0" * (x.dtype == BOOL)
            for x in dict.fromkeys(read)
        ]
        for node in nodes:
            if node.outputs and form(node) is Form.MAP:
                lines.append(f"{self._name(node.output)} = {converted(self._formula(node), node.output.dtype)}")
            elif form(node) is Form.ROW and node not in walking:
                lines.append(self._row_result(node, self._term(node)))
        return lines

    def _formula(self, node: Node) -> str:
        if node.op != RANDOM_BITS:
            numbers = {name: node.attrs.get(name, usual) for name, usual in ATTRIBUTES.get(node.op, {}).items()}
            attributes = {name: f"tl.load({self.text.argument(np.array(x, FLOAT32))})" for name, x in numbers.items()}
            return EXPRESSIONS[node.op].format(*map(self._operand, node.operands), **attributes)
        if node not in self.streams:
            name = self.streams[node] = self._name(node.output)
            key, stream = map(self.text.argument, (node.operands[0], np.array(node.attrs["stream"], UINT32)))
            self.setup.append(f"{name}_start, {name}_salt = open_stream({key}, {stream})")
        element = "row" if node in self.narrow else "row * columns + j"
        element = self._name(node.operands[1]) if node.operands[1:] else element
        return f"scramble(({element}).to(tl.uint32) + {self.streams[node]}_start, {self.streams[node]}_salt)"

    def _writes(self, stored: list[Value], effects: list[Node]) -> list[str]:
        contents = {value: self._name(value) for value in stored}
        for node in effects:
            target, value = node.operands
            before = contents.get(target, self._operand(target))
            contents[target] = self._operand(value) if node.op == ASSIGN else f"{before} + {self._operand(value)}"
        lines = ["tl.debug_barrier()"] * bool(effects)  # other threads may yet have to read what is to be changed
        for value, content in contents.items():
            lines.append(f"tl.store({self.pointers[value]} + zero, {content}, {self._mask(value)})")
        return lines

    def _term(self, node: Node) -> str:
        return f"tl.where((row < rows) & (j < columns), {self._operand(node.operands[0])}, {_neutral(node)})"

    def _row_result(self, node: Node, terms: str) -> str:
        return f"{self._name(node.output)} = {converted(f'reduced({terms}, 1, {node.op!r})', node.output.dtype)}"

    def _start_total(self, node: Node) -> str:
        return f"{self._name(node.output)}_total = tl.broadcast_to({_neutral(node)}, [HEIGHT, WIDTH])"

    def _add_terms(self, reductions: list[Node]) -> list[str]:
        lines = []
        for node in reductions:
            if self._is_kept_in_memory(node):
                place = f"{self.targets[node]} + program * columns + j"
                before = f"tl.where(first > top, tl.load({place}, (j < columns) & (first > top)), {_neutral(node)})"
                term = f"reduced({self._term(node)}, 0, {node.op!r})"
                lines += [f"tl.store({place}, {_combined(node, before, term)}, j < columns)", "tl.debug_barrier()"]
            else:
                total = f"{self._name(node.output)}_total"
                lines.append(f"{total} = {_combined(node, total, self._term(node))}")
        return lines

    def _store_part(self, node: Node) -> str:
        part = f"reduced({self._name(node.output)}_total, 0, {node.op!r})"
        if form(node) is Form.COLUMN:
            return f"tl.store({self.targets[node]} + program // along * columns + j, {part}, j < columns)"
        return f"tl.store({self.targets[node]} + program + zero, reduced({part}, 1, {node.op!r}))"

    def finish(self) -> Launch:
        """Each program combines all parts of a few columns."""
        text, (count, columns) = _Text(), np.max([x.shape for x in self.parts.values()], 0).tolist()
        height = power_of_two(count)
        width = min(power_of_two(columns), max(_TILE // height, 8))
        loads, stores = [], []
        for number, (node, parts) in enumerate(self.parts.items()):
            source, count, size, result = map(text.argument, (parts, *parts.shape, node.output))
            inside = f"(part < {count}) & (j < {size})"
            loads.append(f"v{number} = tl.load({source} + part * {size} + j, {inside}, {_neutral(node)})")
            stores.append(f"tl.store({result} + j, reduced(v{number}, 0, {node.op!r}), j < {size})")
        start = [
            "part = tl.arange(0, HEIGHT)[:, None]",
            f"j = tl.program_id(0){'.to(tl.int64)' * self.huge} * WIDTH + tl.arange(0, WIDTH)[None, :]",
        ]
        return text.launch([*start, *loads, *stores], tiles(columns, width), height, width)
