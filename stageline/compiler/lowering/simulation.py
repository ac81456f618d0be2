"""Replaying a plan's own instruction lists with no tensors: to see that they finish, and how long they would take."""

import math
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from stageline.compiler.lowering.cost import program_seconds
from stageline.compiler.lowering.instructions import format_instruction
from stageline.compiler.plan import BUCKET, Channel, Instruction, Plan, Recv, Request, Run, Send, Share
from stageline.compiler.targets import Chip, Target
from stageline.ir.errors import Error

Span = tuple[float, float]  # from when to when, in seconds
Duration = Callable[[int, Instruction], float]  # on a device


@dataclass(frozen=True)
class Timeline:
    """One step, simulated or measured. Each device has a span for each of its instructions."""

    spans: list[list[Span]]
    seconds: float
    began: float = 0.0  # by the clock, if it was measured

    def busy(self, plan: Plan, device: int) -> float:
        """The seconds in which the device computes."""
        pairs = zip(plan.devices[device].instructions, self.spans[device], strict=True)
        return sum(end - start for instruction, (start, end) in pairs if isinstance(instruction, Run))


def check_deadlock(plan: Plan, request: Request | None = None) -> None:
    """Every device gets to the end of its lists, as mailboxes are large enough, and every message is received."""
    simulate(plan, duration=lambda device, instruction: 0.0)


def simulate(plan: Plan, chips: Sequence[Chip] = (), duration: Duration | None = None, before: float = 0.0) -> Timeline:
    """A step on these chips or the plan's own, or with given durations and no latency. It starts at `before`."""
    latency = [0.0 if duration else chip.latency for chip in chips or plan.chips]
    duration = duration or _durations(plan, chips or plan.chips)
    spans: list[list[Span]] = [[] for _ in plan.devices]
    now = before
    for lists in ([device.passes for device in plan.devices], [device.update for device in plan.devices]):
        if any(lists):  # the host starts the devices, and waits for them
            replay = _Replay(plan, lists, duration, latency, now + max(latency))
            now = replay.finish() + max(latency)
            spans = [earlier + later for earlier, later in zip(spans, replay.spans, strict=True)]
    return Timeline(spans, now)


def predict(plan: Plan, target: Target) -> Timeline:
    """A whole step: the host's prelude for each micro-batch, and then the devices."""
    prelude = 0.0
    if plan.prelude:
        duration = _durations(plan.prelude, [target.host])
        prelude = sum(duration(0, instruction) for instruction in plan.prelude.devices[0].passes)
    return simulate(plan, plan.chips_of(target), before=plan.micro_batches * plan.replicas * prelude)


def shared_bytes(share: Share, replicas: int) -> int:
    """That each replica sends on average. For a sum, that is its parts to the others and then its own part's sum."""
    return share.nbytes * (replicas - 1) * (2 if share.root is None else 1) // replicas


def _durations(plan: Plan, chips: Sequence[Chip]) -> Duration:
    seconds = {program: program_seconds(program, chips[program.device]) for program in plan.programs}

    def duration(device: int, instruction: Instruction) -> float:
        chip = chips[device]
        if isinstance(instruction, Run):
            return chip.dispatch + seconds[instruction.program] * (instruction.program.replica in (None, 0))
        if isinstance(instruction, Share):
            moved, rounds = shared_bytes(instruction, plan.replicas), 2 * math.ceil(instruction.nbytes / BUCKET)
            return moved * (1 / chip.link + 1 / chip.bandwidth) + rounds * (
                chip.latency + plan.replicas * chip.dispatch
            )
        size = instruction.value.nbytes
        if isinstance(instruction, Recv):  # which copies it out of the mailbox
            return chip.dispatch + 2 * size / chip.bandwidth
        if isinstance(instruction, Send):
            link = chip.bandwidth if instruction.target == device else min(chip.link, chips[instruction.target].link)
            return chip.dispatch + (0 if instruction.value.is_variable and chip.threads else size / link)
        return chip.dispatch + size / chip.host_link

    return duration


class _Replay:
    """Takes each device as far as it gets, and returns to it when another device has done what it waits for."""

    def __init__(
        self, plan: Plan, lists: list[list[Instruction]], duration: Duration, latency: Sequence[float], start: float
    ) -> None:
        self.lists, self.duration, self.latency, self.mailboxes = lists, duration, latency, plan.mailboxes
        self.spans: list[list[Span]] = [[] for _ in lists]
        self.clocks = [start] * len(lists)
        self.arrivals: dict[tuple[Channel, int], deque[float]] = defaultdict(deque)  # by micro-batch
        self.vacancies = {channel: deque([start] * room) for channel, room in plan.mailboxes.items()}  # since when
        self.pending = dict.fromkeys(range(len(lists)))

    def finish(self) -> float:
        while self.pending or self.enlarge_a_mailbox():
            self.advance(self.pending.popitem()[0])
        if stuck := [f"device {device} at `{format_instruction(x)}`" for device, x in self.stuck()]:
            raise Error(f"The plan would deadlock, with {' and '.join(stuck)}.")
        for (source, target, value), _ in (key for key, times in self.arrivals.items() if times):
            raise Error(f"In the plan, device {source} sends {value.name} to device {target}, which never receives it.")
        return max(self.clocks)

    def advance(self, device: int) -> None:
        instructions, spans, now = self.lists[device], self.spans[device], self.clocks[device]
        for position in range(len(spans), len(instructions)):
            instruction, start = instructions[position], now
            if isinstance(instruction, Send):
                channel = device, instruction.target, instruction.value
                if channel in self.vacancies:  # a variable is read where it is, and needs no room
                    if not self.vacancies[channel]:
                        break
                    start = max(now, self.vacancies[channel].popleft())
                now = start + self.duration(device, instruction)
                self.arrivals[channel, instruction.micro].append(now + self.latency[device])
                self.pending[instruction.target] = None
            elif isinstance(instruction, Recv):
                channel = instruction.source, device, instruction.value
                if not (times := self.arrivals.pop((channel, instruction.micro), None)):
                    break
                start = max(now, times.popleft())
                now = start + self.duration(device, instruction)
                if times:
                    self.arrivals[channel, instruction.micro] = times
                if channel in self.vacancies:
                    self.vacancies[channel].append(now)
                    self.pending[instruction.source] = None
            else:
                now += self.duration(device, instruction)
            spans.append((start, now))
        self.clocks[device] = now

    def stuck(self) -> list[tuple[int, Instruction]]:
        done = map(len, self.spans)
        return [(n, x[count]) for n, (x, count) in enumerate(zip(self.lists, done, strict=True)) if count < len(x)]

    def enlarge_a_mailbox(self) -> bool:
        """If all wait and some only for room, the smallest such mailbox gets more (Parks, 1995)."""
        full = [(device, x.target, x.value) for device, x in self.stuck() if isinstance(x, Send)]
        if full:
            channel = min(full, key=self.mailboxes.__getitem__)
            self.mailboxes[channel] += 1
            self.vacancies[channel].append(0.0)
            self.pending[channel[0]] = None
        return bool(full)
