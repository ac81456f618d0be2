"""Schedules: the order in which stages take their passes. They know nothing of tensors.

A schedule takes each stage's device and the number of micro-batches, and gives lanes of actions. A lane runs in
order, on one device. Lanes that share a device take turns, as their actions become ready.
"""

import heapq
import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence

from stageline.ir.errors import Error
from stageline.ir.graph import Phase

FORWARD, BACKWARD, WEIGHTS = Phase.FORWARD, Phase.BACKWARD, Phase.WEIGHTS

Pass = tuple[int, Phase]  # of a stage
Action = tuple[int, Phase, int]  # a pass of one micro-batch
Lanes = list[list[Action]]


def gpipe(devices: Sequence[int], batches: int) -> Lanes:
    """Every forward pass, then every backward pass. A stage stashes all micro-batches."""
    return [
        [(stage, phase, micro) for phase in (FORWARD, BACKWARD) for micro in range(batches)]
        for stage in range(len(devices))
    ]


def one_f_one_b(devices: Sequence[int], batches: int) -> Lanes:
    """Backward passes start as soon as they can. A stage stashes one micro-batch for each stage from it on.

    Before the pipeline returns to a device, they stash one more, as they may have to wait for that device.
    """
    stages = range(len(devices))
    firsts = {device: stage for stage, device in reversed(list(enumerate(devices)))}
    back = max((s for s in stages[1:] if devices[s] != devices[s - 1] and firsts[devices[s]] < s), default=0)
    return [
        list(_alternate(_passes(s, FORWARD, batches), _passes(s, BACKWARD, batches), stages[-1] - s + (s < back)))
        for s in stages
    ]


def zero_bubble(devices: Sequence[int], batches: int) -> Lanes:
    """ZB-H1 (Qi et al., 2024): 1F1B, where each stage puts off its weights' gradients until it would be idle."""

    def put_off(stage: int, lane: list[Action]) -> Iterator[Action]:
        for action in lane:
            yield action
            if action[1] is BACKWARD and action[2] >= stage:
                yield stage, WEIGHTS, action[2] - stage
        yield from _passes(stage, WEIGHTS, batches)[max(batches - stage, 0) :]

    return [list(put_off(stage, lane)) for stage, lane in enumerate(one_f_one_b(devices, batches))]


def interleaved(devices: Sequence[int], batches: int) -> Lanes:
    """Interleaved 1F1B (Narayanan et al., 2021): micro-batches go round the devices several times, in groups.

    The paper needs whole rounds and whole groups. So both are filled up with phantoms, which are then left out.
    """
    ring = list(dict.fromkeys(devices))
    size, stage_at, position = len(ring), {}, -1
    for stage, device in enumerate(devices):
        position += 1 + (ring.index(device) - position - 1) % size
        stage_at[position] = stage
    rounds = position // size + 1
    if rounds == 1:
        return one_f_one_b(devices, batches)

    def passes(rank: int, phase: Phase) -> list[Action]:
        laps = range(rounds) if phase is FORWARD else range(rounds)[::-1]
        order = itertools.product(range(0, batches, size), laps, range(size))
        return [(stage_at.get(lap * size + rank, -1), phase, group + member) for group, lap, member in order]

    lanes = (
        _alternate(passes(rank, FORWARD), passes(rank, BACKWARD), 2 * (size - rank - 1) + (rounds - 1) * size)
        for rank in range(size)
    )
    return [[action for action in lane if action[0] >= 0 and action[2] < batches] for lane in lanes]


def wavefront(devices: Sequence[int], batches: int) -> Lanes:
    """For inference: at each tick, every stage takes the micro-batch that the stage before it has just left."""
    lanes: dict[int, list[Action]] = defaultdict(list)
    for stage, device in enumerate(devices):
        lanes[device] += _passes(stage, FORWARD, batches)
    return [sorted(lane, key=lambda action: action[0] + action[2]) for lane in lanes.values()]


SCHEDULES: dict[str, Callable[[Sequence[int], int], Lanes]] = {
    "gpipe": gpipe,
    "1f1b": one_f_one_b,
    "interleaved": interleaved,
    "zero-bubble": zero_bubble,
}


def _passes(stage: int, phase: Phase, batches: int) -> list[Action]:
    return [(stage, phase, micro) for micro in range(batches)]


def _alternate(forward: list[Action], backward: list[Action], ahead: int) -> Iterator[Action]:
    ahead = min(ahead, len(forward))
    for i in range(len(forward) + ahead):
        yield from forward[i : i + 1]
        if i >= ahead:
            yield backward[i - ahead]


def lanes_of(schedule: str, devices: Sequence[int], batches: int, training: bool) -> Lanes:
    return (SCHEDULES[schedule] if training else wavefront)(devices, batches)


def sets_weights_apart(schedule: str) -> bool:
    return any(phase is WEIGHTS for lane in SCHEDULES[schedule]([0], 1) for _, phase, _ in lane)


def in_flight(lanes: Lanes, first: Phase = FORWARD, last: Phase = BACKWARD) -> Counter[int]:
    """For each stage, the most micro-batches that have begun the pass `first` and not finished the pass `last`."""
    now, most = Counter[int](), Counter[int]()
    for stage, phase, _ in itertools.chain(*lanes):
        if phase is first:
            now[stage] += 1
            most[stage] = max(most[stage], now[stage])
        if phase is last:
            now[stage] -= 1
    return most


def take_turns(
    lanes: Lanes, devices: Sequence[int], needs: Mapping[Pass, Sequence[Pass]], duration: Mapping[Pass, float]
) -> dict[Action, float]:
    """When each action would end, in the order of their starts. Of two that are ready, the later lane's is first."""
    ended: dict[Action, float] = {}
    free: dict[int, float] = defaultdict(float)
    waiting: dict[Action, list[int]] = defaultdict(list)
    ready: list[tuple[float, int]] = []
    done = [0] * len(lanes)

    def offer(number: int) -> None:
        if done[number] < len(lanes[number]):
            stage, phase, micro = lanes[number][done[number]]
            start = free[devices[stage]]
            for before in needs[stage, phase]:
                if (end := ended.get((*before, micro))) is None:
                    waiting[(*before, micro)].append(number)
                    return
                start = max(start, end)
            heapq.heappush(ready, (start, -number))

    for number in range(len(lanes)):
        offer(number)
    while ready:
        start, number = heapq.heappop(ready)
        stage, phase, _ = action = lanes[-number][done[-number]]
        if start >= free[devices[stage]]:
            ended[action] = free[devices[stage]] = start + duration[stage, phase]
            done[-number] += 1
        for other in (-number, *(waiting.pop(action, ()) if action in ended else ())):
            offer(other)
    if stuck := [lane[count] for lane, count in zip(lanes, done, strict=True) if count < len(lane)]:
        names = (f"stage {stage} {phase.name.lower()} of micro-batch {micro}" for stage, phase, micro in stuck)
        raise Error(f"The schedule would deadlock: none of these can start: {', '.join(names)}.")
    return ended
