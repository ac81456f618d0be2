"""Laying out each device's arena, and counting all that the device holds.

The arena starts with scratch space, which the device's programs use in turn, and in which values share bytes by
liveness. After it come the stashes: what one program of a frame leaves for another, with a slot for each
micro-batch in flight between the two. Variables and constants live outside the arena. So do strings and opaque
values, for which an extent only reserves a place.
"""

import bisect
import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable

from stageline.compiler.lowering.cost import exchanged
from stageline.compiler.lowering.instructions import frame
from stageline.compiler.plan import BUCKET, Device, Extent, Kernel, Kind, Memory, Plan, Program, Request, Run, Share
from stageline.ir.dtypes import is_addressable
from stageline.ir.errors import Error
from stageline.ir.graph import Role, Value
from stageline.ir.operators import EFFECTS

ALIGNMENT = 64

Stashes = dict[tuple[Program, Program], list[Value]]  # by the first and the last program that has them


def allocate(plan: Plan, request: Request) -> None:
    """Every value that a kernel or a transfer touches has its bytes, and every device knows the most that it holds."""
    programs: dict[int, list[Program]] = defaultdict(list)
    for program in plan.programs:
        programs[program.device].append(program)
    messages = Counter[int]()
    for (_, target, value), room in plan.mailboxes.items():
        messages[target] += room * value.nbytes
    for number, device in enumerate(plan.devices):
        own, threads = programs[number], max(plan.chips[number].threads, 1)
        scratch, stashed = _lay_out(device, own)
        kernels = [(kernel, program) for program in own for kernel in program.kernels]
        state = [value for value in device.variables if value.role is Role.STATE]
        kept = Counter[int | None]()  # by the replica that has it, if only one does
        for value in (value for value in state if not value.is_accumulator):
            kept[plan.keepers.get(value)] += value.nbytes
        bucket = max((min(x.nbytes, BUCKET) for x in device.instructions if isinstance(x, Share)), default=0)
        device.memory = Memory(
            weights=_bytes(value for value in device.variables if value.role is Role.WEIGHT),
            gradients=_bytes(value for value in state if value.is_accumulator),
            optimizer=kept.pop(None, 0) + max(kept.values(), default=0),
            constants=_bytes({x for kernel, program in kernels for x in constants(kernel, program)}),
            stashes=stashed,
            scratch=scratch,
            messages=messages[number] + 3 * bucket,  # this one packed, the one before, and parts of it
            workspace=threads * max((request.lowering.workspace(kernel) for kernel, _ in kernels), default=0)
            + max((foreign_bytes(kernel) for kernel, _ in kernels), default=0),
        )


def constants(kernel: Kernel, program: Program) -> list[Value]:
    return [base for value in kernel.inputs if (base := program.base(value)).const is not None]


def foreign_bytes(kernel: Kernel) -> int:
    """The most that ONNX Runtime, or an exchange, holds inside one kernel. Effects wait for the kernel's end."""
    if kernel.kind is Kind.EXCHANGE:  # the copies that it sends, and one that it receives
        return exchanged(kernel.nodes[0])[0] * 2
    if kernel.kind is not Kind.FOREIGN:
        return 0
    end, outside = len(kernel.nodes), set(kernel.outputs)
    last = {value: step for step, node in enumerate(kernel.nodes) for value in node.operands}
    change = [0] * (end + 2)
    for step, node in enumerate(kernel.nodes):
        if node.op in EFFECTS:
            change[0] += node.operands[-1].nbytes
        for value in (value for value in node.outputs if value not in outside):
            change[step] += value.nbytes
            change[last.get(value, step) + 1] -= value.nbytes
    return max(itertools.accumulate(change))


def stashes(programs: Iterable[Program]) -> Stashes:
    users: dict[tuple[object, Value], list[Program]] = defaultdict(list)
    for program in programs:
        for value in (*program.inputs, *program.outputs):
            users[frame(program), value].append(program)
    found: Stashes = defaultdict(list)
    for (_, value), each in users.items():
        if len(each) > 1 and not value.is_variable:
            found[each[0], each[-1]].append(value)
    return found


def _lay_out(device: Device, programs: list[Program]) -> tuple[int, int]:
    """Returns the bytes of scratch space, and of stashes."""
    found, runs = stashes(programs), [x.program for x in device.instructions if isinstance(x, Run)]
    for program in programs:
        own = {x for (first, _), values in found.items() if frame(first) == frame(program) for x in values}
        program.scratch_bytes = _lay_out_scratch(program, own)
    scratch = end = max((program.scratch_bytes for program in programs), default=0)
    for (first, last), values in found.items():
        slots, size = _in_flight(runs, first, last), sum(map(padded, values))
        offsets = itertools.accumulate(map(padded, values), initial=end)
        extents = {value: Extent(offset, slots, size) for value, offset in zip(values, offsets, strict=False)}
        for program in programs:
            if frame(program) == frame(first):
                program.extents |= extents
                program.slots = math.lcm(program.slots, slots)
        end += slots * size
    return scratch, end - scratch


def _bytes(values: Iterable[Value]) -> int:
    return sum(value.nbytes for value in values)


def padded(value: Value) -> int:
    if not is_addressable(value.dtype):
        raise Error(f"{value.name} is {value.type}. A device's memory holds no numbers of less than a byte.")
    return -(-max(value.nbytes, 1) // ALIGNMENT) * ALIGNMENT


def _in_flight(runs: list[Program], first: Program, last: Program) -> int:
    """The most micro-batches that have begun the first program and are not yet through the last."""
    now = most = 0
    for program in runs:
        now += program is first
        most = max(most, now)
        now -= program is last
    return most


def _lay_out_scratch(program: Program, stashed: Collection[Value]) -> int:
    """Gives each value the tightest gap that is free while it lives. Returns the bytes needed."""
    last_use = {program.base(x): i for i, kernel in enumerate(program.kernels) for x in kernel.inputs}
    last_use.update(dict.fromkeys(program.outputs, len(program.kernels)))
    dying = defaultdict(list)
    taken: list[tuple[int, int]] = []
    peak = 0
    for step, born in enumerate([program.inputs, *(kernel.outputs for kernel in program.kernels)], start=-1):
        for value in sorted((x for x in born if x not in stashed and not x.is_variable), key=padded, reverse=True):
            size, ends = padded(value), [0, *(end for _, end in taken)]
            gaps = [(start - end, end) for end, (start, _) in zip(ends, taken, strict=False) if start - end >= size]
            offset = min(gaps)[1] if gaps else ends[-1]
            bisect.insort(taken, (offset, offset + size))
            dying[last_use.get(value, step)].append((offset, offset + size))
            program.extents[value], peak = Extent(offset), max(peak, offset + size)
        for span in dying.pop(step, ()):
            taken.remove(span)
    return peak
