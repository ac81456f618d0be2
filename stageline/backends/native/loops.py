"""The loop generator: any mix of maps and reductions over one domain, as vectorised C.

Each thread walks its rows. A row takes one pass over its columns, and one more for each reduction that has to
finish before the rest can go on. Sizes and strides are arguments, so the text depends only on the formula.
"""

import math
from collections import defaultdict

import numpy as np

from stageline.backends.native.calls import C_TYPES, Call, threads_for
from stageline.backends.native.expressions import expression
from stageline.compiler.lowering.cost import PER_ELEMENT
from stageline.compiler.lowering.fusion import Form, domain, form, widest_domain
from stageline.compiler.plan import Kernel, Program
from stageline.compiler.views import View, coalesce
from stageline.ir.dtypes import BOOL
from stageline.ir.graph import Node, Value, readers
from stageline.ir.operators import EFFECTS, RANDOM_BITS
from stageline.ir.sizes import computed, room
from stageline.ops.markers import adds

_RUN, _RUN_ROWS = 1024, 256  # a float sum is carried over to a double after this many columns, or rows
_COMBINE = {"ReduceSum": "Add", "ReduceMax": "Max", "ReduceMin": "Min"}
_CLAUSES = {"ReduceSum": "+", "ReduceMax": "max", "ReduceMin": "min"}


def loop_calls(kernel: Kernel, program: Program, threads: int) -> list[Call]:
    """The loop, and if threads each hold a part of some sums, the call that adds those up."""
    loop = _Loop(kernel, program, threads)
    source, size = loop.source(), loop.workspace_bytes
    calls = [Call(source, "loop", loop.arguments, loop.threads, size)] if loop.rows * loop.columns else []
    if loop.partials:
        finishers = threads_for(loop.columns * loop.threads * PER_ELEMENT, threads)
        calls.append(Call(source, "finish", loop.arguments, finishers if loop.column_sums else 1, size))
    return calls


def _grain(rows: int, columns: int, threads: int) -> int:
    """Threads share out whole rows, if there are enough."""
    return max(columns, 1) if rows >= 16 * threads else 64


def _register(dtype: np.dtype) -> str:
    """A condition is as wide as a float while it is in a register, so that they vectorise together."""
    return "int32_t" if dtype == BOOL else C_TYPES[dtype]


def _carrier(node: Node) -> str:
    return "double" if node.op == "ReduceSum" and node.output.dtype.kind == "f" else C_TYPES[node.output.dtype]


def _neutral(node: Node) -> str:
    dtype = node.output.dtype
    if node.op == "ReduceSum":
        return "0"
    if dtype.kind == "f":
        return "-__builtin_inf()" if node.op == "ReduceMax" else "__builtin_inf()"
    limits = np.iinfo(dtype)
    return f"({C_TYPES[dtype]}){(limits.min if node.op == 'ReduceMax' else limits.max) % 2**64}ull"


def _combine(node: Node, total: str, term: str) -> str:
    return f"{total} = {expression(_COMBINE[node.op], [total, term], node.output.dtype, node.output.dtype)};"


def _indent(lines: list[str]) -> list[str]:
    return [f"    {line}" for line in lines]


class _Loop:
    def __init__(self, kernel: Kernel, program: Program, available: int) -> None:
        self.nodes, self.program, self.outputs = kernel.nodes, program, set(kernel.outputs)
        self.shape = widest_domain(self.nodes)
        self.forms = {node: form(node) for node in self.nodes}
        self.narrow = {node for node in self.nodes if domain(node) != self.shape}  # computed once for a row
        self.partials = [node for node in self.nodes if self.forms[node] in (Form.COLUMN, Form.TOTAL)]
        self.column_sums = Form.COLUMN in self.forms.values()
        whole_rows = bool(self.narrow) or Form.ROW in self.forms.values()

        read = {value for node in self.nodes for value in node.operands[node.op == RANDOM_BITS :]}
        finished = {node.output for node in self.partials}
        self.inputs = [value for value in kernel.inputs if value in read]
        self.addressed = self.inputs + [value for value in kernel.outputs if value not in finished]
        made = [value for node in self.nodes for value in node.outputs]
        self.numbers = {value: number for number, value in enumerate(self.inputs + made)}

        strides = [program.view(value).broadcast(self.shape).strides for value in self.addressed]
        if whole_rows or self.column_sums:
            self.sizes, self.strides = coalesce(self.shape[:-1], [each[:-1] for each in strides])
            self.columns, steps = self.shape[-1], [each[-1] for each in strides]
        else:
            self.sizes, self.strides = coalesce(self.shape, strides)
            self.columns = self.sizes.pop() if self.sizes else 1
            steps = [each.pop() if each else 0 for each in self.strides]
        self.steps = dict(zip(self.addressed, steps, strict=True))
        self.rows = math.prod(self.sizes)

        self.threads = threads_for(self.rows * self.columns * (PER_ELEMENT + len(self.nodes)), available)
        grain = (self.columns or 1) if whole_rows else computed(_grain, self.rows, self.columns, self.threads)
        self.arguments: list[int | float | View] = [self.rows, self.columns, grain, self.threads]
        self.workspace_bytes = 0
        self.setup = ["const i64 rows = a[0], columns = a[1], grain = a[2], threads = a[3];"]
        self.passes = self._assign_passes()

    def _assign_passes(self) -> dict[Node, int]:
        """A node waits for the row reductions that it needs, and a map waits further until it is first used."""
        ready: dict[Value, int] = defaultdict(int)
        passes = {}
        for node in self.nodes:
            passes[node] = max(ready[value] for value in node.operands)
            ready.update(dict.fromkeys(node.outputs, passes[node] + (self.forms[node] is Form.ROW)))
        wide = [node for node in self.nodes if node not in self.narrow]
        last, reading = max(passes[node] for node in wide), readers(self.nodes)
        for node in reversed(wide):
            if node.op in EFFECTS:  # after every read
                passes[node] = last
            elif self.forms[node] is Form.MAP:
                passes[node] = min((passes[reader] for reader in reading[node.output]), default=passes[node])
        return passes

    def argument(self, content: int | View) -> str:
        self.arguments.append(content)
        return f"a[{len(self.arguments) - 1}]"

    def reserve(self, count: int) -> str:
        """The offset of room in each thread's workspace for `count` numbers."""
        offset = self.argument(self.workspace_bytes)
        self.workspace_bytes += -(-room(count) // 8) * 64
        return offset

    def scratch_row(self) -> str:
        return f"(void *)((char *)workspace(share, share->thread) + {self.reserve(self.columns)})"

    def name(self, value: Value) -> str:
        return f"v{self.numbers[value]}"

    def element(self, value: Value) -> str:
        pointer = f"p{self.numbers[value]}"
        return {0: f"*{pointer}", 1: f"{pointer}[j]"}.get(self.steps[value], f"{pointer}[j * {pointer}_step]")

    def source(self) -> str:
        start, carry, finish = self._partial_results()
        row = self._row_start()
        for number in range(max(self.passes.values()) + 1):
            row += self._statements(
                [x for x in self.nodes if x in self.narrow and self.passes[x] == number and x.outputs]
            )
            row += self._pass(number)
        row += self._statements([node for node in self.nodes if node in self.narrow and node.op in EFFECTS])
        if carry:
            row += [
                f"if (row % {_RUN_ROWS} == {_RUN_ROWS - 1} || (row + 1) * columns >= stop) {{",
                *_indent(carry),
                "}",
            ]
        loop = [
            *self.setup,
            *start,
            "i64 at = border(rows * columns, grain, share->thread, threads);",
            "const i64 stop = border(rows * columns, grain, share->thread + 1, threads);",
            "for (i64 row = at / columns; at < stop; at = ++row * columns) {",
            "    const i64 begin = at - row * columns, end = least(columns, stop - row * columns);",
            *_indent(row),
            "}",
        ]
        functions = {"loop": loop, "finish": [self.setup[0], *finish]} if finish else {"loop": loop}
        return "".join(
            "\n".join([f"KERNEL({name}) {{", *_indent([*body, "return 0;"]), "}\n"]) for name, body in functions.items()
        )

    def _row_start(self) -> list[str]:
        """Points at the row in each array, and loads what is the same all along it."""
        lines, rest = [], "row"
        for axis in reversed(range(len(self.sizes))):
            size = self.argument(self.sizes[axis])
            lines.append(f"const i64 i{axis} = {rest} % {size};" if axis else f"const i64 i0 = {rest};")
            rest = f"{rest} / {size}"
        for value, strides in zip(self.addressed, self.strides, strict=True):
            c_type, pointer = C_TYPES[value.dtype], f"p{self.numbers[value]}"
            offsets = "".join(f" + i{axis} * {self.argument(stride)}" for axis, stride in enumerate(strides) if stride)
            lines.append(f"{c_type} *{pointer} = ({c_type} *){self.argument(self.program.view(value))}{offsets};")
            if self.steps[value] not in (0, 1):
                self.setup.append(f"const i64 {pointer}_step = {self.argument(self.steps[value])};")
            if self.steps[value] == 0 and value in self.inputs:
                lines.append(self._load(value))
        return lines

    def _load(self, value: Value) -> str:
        return f"const {_register(value.dtype)} {self.name(value)} = {self.element(value)};"

    def _pass(self, number: int) -> list[str]:
        nodes = [node for node in self.nodes if node not in self.narrow and self.passes[node] == number]
        if not nodes:
            return []
        maps = {x.output: x for x in self.nodes if x.outputs and x not in self.narrow and self.forms[x] is Form.MAP}
        later = {value for node in self.nodes if self.passes[node] > number for value in node.operands}
        body = []
        for value in dict.fromkeys(value for node in nodes for value in node.operands):
            if (value in self.inputs and self.steps[value]) or (value in maps and self.passes[maps[value]] < number):
                body.append(self._load(value))
        for value in (x for node in nodes for x in node.outputs if x in maps and x in later and x not in self.steps):
            self._spill(value)
        body += self._statements(nodes)

        before, run_start, run_end, after, clauses = [], [], [], [], ""
        for node in (node for node in nodes if self.forms[node] in (Form.ROW, Form.TOTAL)):
            v, c_type = self.name(node.output), C_TYPES[node.output.dtype]
            run_start.append(f"{c_type} {v}_run = {_neutral(node)};")
            clauses += f" reduction({_CLAUSES[node.op]}:{v}_run)"
            if node.op != "ReduceSum" and node.output.dtype.kind == "f":  # a vector maximum would pass over NaN
                run_start.append(f"int32_t {v}_nan = 0;")
                clauses += f" reduction(|:{v}_nan)"
                run_end.append(f'if ({v}_nan) {v}_run = __builtin_nan("");')
            run_end.append(_combine(node, f"{v}_total" if self.forms[node] is Form.ROW else f"*{v}_parts", f"{v}_run"))
            if self.forms[node] is Form.ROW:
                before.append(f"{_carrier(node)} {v}_total = {_neutral(node)};")
                after += [f"const {c_type} {v} = {v}_total;", *self._store(node.output)]

        if not clauses:
            return ["#pragma omp simd", "for (i64 j = begin; j < end; j++) {", *_indent(body), "}"]
        inner = [f"#pragma omp simd{clauses}", "for (i64 j = run; j < run_end; j++) {", *_indent(body), "}"]
        run = [f"const i64 run_end = least(run + {_RUN}, end);", *run_start, *inner, *run_end]
        return [*before, f"for (i64 run = begin; run < end; run += {_RUN}) {{", *_indent(run), "}", *after]

    def _spill(self, value: Value) -> None:
        """Keeps a row of a value in the workspace, for a later pass."""
        self.setup.append(f"{C_TYPES[value.dtype]} *p{self.numbers[value]} = {self.scratch_row()};")
        self.steps[value] = 1

    def _store(self, value: Value) -> list[str]:
        return [f"{self.element(value)} = {self.name(value)};"] if value in self.steps else []

    def _statements(self, nodes: list[Node]) -> list[str]:
        lines = []
        for node in nodes:
            if node.op in EFFECTS:
                target, value = node.operands
                lines.append(f"{self.element(target)} {'+=' if adds(node) else '='} {self.name(value)};")
            elif self.forms[node] is Form.MAP:
                lines.append(f"const {_register(node.output.dtype)} {self.name(node.output)} = {self._formula(node)};")
                lines += self._store(node.output)
            else:
                lines += self._reduction_step(node)
        return lines

    def _formula(self, node: Node) -> str:
        if node.op != RANDOM_BITS:
            return expression(node.op, list(map(self.name, node.operands)), node.operands[0].dtype, node.output.dtype)
        stream = f"{self.name(node.output)}_stream"
        key, number = self.argument(self.program.view(node.operands[0])), self.argument(node.attrs["stream"])
        self.setup.append(f"const Stream {stream} = open_stream((uint32_t *){key}, {number});")
        element = "row" if node in self.narrow else "(uint32_t)(row * columns) + (uint32_t)j"
        return f"random_bits({stream}, {self.name(node.operands[1]) if node.operands[1:] else element})"

    def _reduction_step(self, node: Node) -> list[str]:
        v, term = self.name(node.output), self.name(node.operands[0])
        if self.forms[node] is Form.COLUMN:
            return [_combine(node, f"{v}_run[j]", term)]
        if node.op == "ReduceSum":
            return [f"{v}_run += {term};"]
        step = f"{v}_run = {term} {'>' if node.op == 'ReduceMax' else '<'} {v}_run ? {term} : {v}_run;"
        return [step, f"{v}_nan |= -({term} != {term});"] if node.output.dtype.kind == "f" else [step]

    def _partial_results(self) -> tuple[list[str], list[str], list[str]]:
        """For reductions across rows: how a thread starts its part, carries it over, and how parts are combined.

        Column reductions run in `_run`, in the input's type, and are carried over to `_parts` every so many rows.
        """
        start, carry, finish = [], [], []
        for node in self.partials:
            v, c_type, carrier = self.name(node.output), C_TYPES[node.output.dtype], _carrier(node)
            count, size = ("columns", self.columns) if self.forms[node] is Form.COLUMN else ("1", 1)
            parts = f"({carrier} *)((char *)workspace(share, {{}}) + {self.reserve(size)})"
            start.append(f"{carrier} *{v}_parts = {parts.format('share->thread')};")
            start.append(f"for (i64 j = 0; j < {count}; j++) {v}_parts[j] = {_neutral(node)};")
            if self.forms[node] is Form.COLUMN:
                start.append(f"{c_type} *{v}_run = {self.scratch_row()};")
                start.append(f"for (i64 j = 0; j < columns; j++) {v}_run[j] = {_neutral(node)};")
                step = _combine(node, f"{v}_parts[j]", f"{v}_run[j]")
                carry.append(f"for (i64 j = 0; j < columns; j++) {{ {step} {v}_run[j] = {_neutral(node)}; }}")
            body = [
                f"{c_type} *result = ({c_type} *){self.argument(self.program.view(node.output))};",
                f"{carrier} *total = {parts.format(0)};",
                f"const i64 begin = border({count}, 16, share->thread, share->threads);",
                f"const i64 end = border({count}, 16, share->thread + 1, share->threads);",
                "for (i64 thread = 1; thread < threads; thread++) {",
                f"    const {carrier} *part = {parts.format('thread')};",
                f"    for (i64 j = begin; j < end; j++) {_combine(node, 'total[j]', 'part[j]')}",
                "}",
                "for (i64 j = begin; j < end; j++) result[j] = total[j];",
            ]
            finish += ["{", *_indent(body), "}"]
        return start, carry, finish
