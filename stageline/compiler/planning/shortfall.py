"""Whether a plan keeps to its devices' memory, and what to say if none does."""

import math
from collections.abc import Iterator

from stageline.compiler.plan import Plan
from stageline.ir.errors import Error
from stageline.ir.graph import Role
from stageline.ir.printing import format_bytes

_SHOWN = 5


class Shortfall(Error):
    """No layout fits."""


def fullness(plan: Plan) -> float:
    """The greatest share of its memory that a device takes."""
    return max(device.memory.total / chip.memory for device, chip in zip(plan.devices, plan.chips, strict=True))


def fits(plan: Plan) -> bool:
    return fullness(plan) <= 1


def largest_tensors(plan: Plan, device: int) -> list[tuple[str, int]]:
    def held() -> Iterator[tuple[str, int]]:
        for x in plan.devices[device].variables:
            if x.is_accumulator:
                yield f"the gradient of {x.owner}", x.nbytes
            else:
                yield x.name if x.role is Role.WEIGHT else "the state " + x.name.partition("/")[2], x.nbytes
        for program in (program for program in plan.programs if program.device == device):
            for x, extent in program.extents.items():
                yield f"{x}" + (f", in {extent.slots} slots" if extent.slots > 1 else ""), x.nbytes * extent.slots

    return sorted(dict(held()).items(), key=lambda each: (-each[1], each[0]))[:_SHOWN]


def refusal(leanest: Plan, enough: int | None) -> Error:
    """`enough` is a number of devices that would do."""
    pairs = list(zip(leanest.devices, leanest.chips, strict=True))
    number = max(range(len(pairs)), key=lambda n: pairs[n][0].memory.total / pairs[n][1].memory)
    memory, budget = pairs[number][0].memory, pairs[number][1].memory
    kinds = ", ".join(f"{format_bytes(size)} of {kind}" for kind, size in vars(memory).items() if size)
    needs = [device.memory.total for n, (device, _) in enumerate(pairs) if n != leanest.host]
    alike = len({chip.memory for chip in leanest.chips[: len(needs)]}) == 1
    smallest = (
        _rounded_up(max(needs)) if alike else ",".join(_rounded_up(n * fullness(leanest)) for n in _budgets(leanest))
    )
    count = f"{len(needs)} device{'s' * (len(needs) > 1)}"
    more = f", or by estimate {enough} devices of this size" if enough else ""
    return Shortfall(
        "\n".join(
            [
                f"The model does not fit in the memory of {count}. On the leanest layout, "
                f"{'the host' if number == leanest.host else f'device {number}'} needs {format_bytes(memory.total)} "
                f"and has {format_bytes(budget)}: it is short by {format_bytes(memory.total - budget)}.",
                f"It would hold {kinds}. Its largest tensors are:",
                *(f"  {format_bytes(size):>9}  {name}" for name, size in largest_tensors(leanest, number)),
                f"The smallest budget that would fit is {smallest}{more}. A smaller micro-batch needs less.",
            ]
        )
    )


def _budgets(plan: Plan) -> list[float]:
    pairs = enumerate(zip(plan.devices, plan.chips, strict=True))
    return [x.memory.total if chip.memory == math.inf else chip.memory for n, (x, chip) in pairs if n != plan.host]


def _rounded_up(size: float) -> str:
    """As `memory` reads it, and at most 1% more."""
    power = min(int(math.log(max(size, 1), 1000)), 4)
    steps = 100 if size < 10 * 1000**power else 10
    return f"{math.ceil(size / 1000**power * steps) / steps:.15g}{('B', 'KB', 'MB', 'GB', 'TB')[power]}"
