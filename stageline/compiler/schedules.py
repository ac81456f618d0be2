"""Schedules: the order in which a stage takes its passes. They know nothing of tensors or devices."""

from collections.abc import Callable, Iterator

from stageline.ir.graph import Phase

Actions = Iterator[tuple[Phase, int]]


def gpipe(stage: int, stages: int, batches: int) -> Actions:
    """Every forward pass, then every backward pass. A stage stashes all micro-batches."""
    for phase in (Phase.FORWARD, Phase.BACKWARD):
        for micro in range(batches):
            yield phase, micro


def one_f_one_b(stage: int, stages: int, batches: int) -> Actions:
    """Backward passes start as soon as they can. A stage stashes one micro-batch for each stage from it on."""
    ahead = min(stages - stage - 1, batches)
    for i in range(batches + ahead):
        if i < batches:
            yield Phase.FORWARD, i
        if i >= ahead:
            yield Phase.BACKWARD, i - ahead


SCHEDULES: dict[str, Callable[[int, int, int], Actions]] = {"gpipe": gpipe, "1f1b": one_f_one_b}
