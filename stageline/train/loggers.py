"""Sending a run's numbers to TensorBoard and to Weights & Biases."""

import importlib
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from stageline.ir.errors import Error, missing_extra
from stageline.runtime.distributed.world import world

Log = Callable[[int, Mapping[str, float]], None]


def new_run_id() -> str:
    """Checkpoints keep it, so that a resumed run goes on in the same charts."""
    return uuid.uuid4().hex[:12]


def open_loggers(
    stack: ExitStack,
    folder: Path,
    step: int,
    board: bool,
    project: str | None,
    run_id: str,
    settings: Mapping[str, Any],
) -> list[Log]:
    """For TensorBoard if `board` is set, and for a `project` in Weights & Biases. Only the first rank has any."""
    logs: list[Log] = []

    def open_all() -> None:
        if board:
            logs.append(stack.enter_context(tensorboard(folder / "tensorboard", step)))
        if project:
            logs.append(stack.enter_context(weights_and_biases(folder, project, run_id, settings)))

    world().alone(open_all)
    return logs


def _extra(module: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError:
        raise missing_extra("This logger", module, "logging") from None


@contextmanager
def tensorboard(folder: Path, first_step: int) -> Iterator[Log]:
    """What an earlier process logged after `first_step`, and then lost, is hidden."""
    writer = _extra("tensorboardX").SummaryWriter(str(folder), purge_step=first_step + 1 if first_step else None)

    def log(step: int, numbers: Mapping[str, float]) -> None:
        for name, number in numbers.items():
            writer.add_scalar(name, number, step)

    try:
        yield log
    finally:
        writer.close()


@contextmanager
def weights_and_biases(folder: Path, project: str, run_id: str, settings: Mapping[str, Any]) -> Iterator[Log]:
    """The library's own variables apply, such as WANDB_MODE=offline."""
    wandb = _extra("wandb")
    try:
        run = wandb.init(project=project, id=run_id, resume="allow", dir=str(folder), config=dict(settings))
    except wandb.Error as error:
        raise Error(f"Weights & Biases did not start: {error} Log in, or set WANDB_MODE=offline.") from None
    try:
        yield lambda step, numbers: run.log(dict(numbers), step=step)
    finally:
        run.finish()
