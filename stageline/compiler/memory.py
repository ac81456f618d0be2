"""Laying out each device's arena.

The arena starts with scratch space, which the device's programs use in turn, and in which values share bytes by
liveness. After it come the stashes: what one program of a frame leaves for another, with a slot for each
micro-batch in flight. Variables and constants live outside the arena. So do strings and boxes, for which an
extent only reserves a place.
"""

import bisect
from collections import Counter, defaultdict
from collections.abc import Collection
from dataclasses import replace

from stageline.compiler.instructions import frame
from stageline.compiler.plan import Device, Extent, Plan, Program, Request, Run
from stageline.ir.dtypes import is_addressable
from stageline.ir.errors import Error
from stageline.ir.graph import Value

ALIGNMENT = 64


def allocate(plan: Plan, request: Request) -> None:
    """Every value that a kernel or a transfer touches has its bytes."""
    for number, device in enumerate(plan.devices):
        frames = defaultdict(list)
        for program in plan.programs:
            if program.device == number:
                frames[frame(program)].append(program)
        stashed = {key: _stashed(programs) for key, programs in frames.items()}
        scratch = max(
            (_lay_out_scratch(p, stashed[key]) for key, programs in frames.items() for p in programs), default=0
        )
        end = scratch
        for key, programs in frames.items():
            slots, size = _in_flight(device, programs), sum(map(_padded, stashed[key]))
            offset, end = end, end + slots * size
            for value in stashed[key]:
                for program in programs:
                    program.extents[value], program.slots = Extent(offset, slots, size), slots
                offset += _padded(value)
        plan.devices[number] = replace(device, scratch_bytes=scratch, stash_bytes=end - scratch)


def _padded(value: Value) -> int:
    if not is_addressable(value.dtype):
        raise Error(f"{value.name} is {value.type}. A device's memory holds no numbers of less than a byte.")
    return -(-max(value.nbytes, 1) // ALIGNMENT) * ALIGNMENT


def _stashed(programs: list[Program]) -> dict[Value, None]:
    uses = Counter(value for program in programs for value in (*program.inputs, *program.outputs))
    return dict.fromkeys(value for value, count in uses.items() if count > 1 and not value.is_variable)


def _in_flight(device: Device, programs: list[Program]) -> int:
    """The most micro-batches that have been through the first of these programs and not yet through the last."""
    now = most = 0
    for instruction in device.instructions:
        if isinstance(instruction, Run):
            now += instruction.program is programs[0]
            most = max(most, now)
            now -= instruction.program is programs[-1]
    return most


def _lay_out_scratch(program: Program, stashed: Collection[Value]) -> int:
    """Gives each value the tightest gap that is free while it lives. Returns the bytes needed."""
    last_use = {program.view(x).base: i for i, kernel in enumerate(program.kernels) for x in kernel.inputs}
    last_use.update(dict.fromkeys(program.outputs, len(program.kernels)))
    dying = defaultdict(list)
    taken: list[tuple[int, int]] = []
    peak = 0
    for step, born in enumerate([program.inputs, *(kernel.outputs for kernel in program.kernels)], start=-1):
        for value in sorted((x for x in born if x not in stashed and not x.is_variable), key=_padded, reverse=True):
            size, ends = _padded(value), [0, *(end for _, end in taken)]
            gaps = [(start - end, end) for end, (start, _) in zip(ends, taken, strict=False) if start - end >= size]
            offset = min(gaps)[1] if gaps else ends[-1]
            bisect.insort(taken, (offset, offset + size))
            dying[last_use.get(value, step)].append((offset, offset + size))
            program.extents[value], peak = Extent(offset), max(peak, offset + size)
        for span in dying.pop(step, ()):
            taken.remove(span)
    return peak
