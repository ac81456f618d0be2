"""Checking each weight's gradient against finite differences of the loss."""

import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from stageline.checks.inspection import one_batch, with_some_loss
from stageline.compiler.plan import grad
from stageline.compiler.samples import sample_feeds
from stageline.compiler.training.optimizers import SGD
from stageline.frontend import modes
from stageline.frontend.attaching.draft import Draft
from stageline.frontend.attaching.losses import LOSS
from stageline.frontend.source import Source
from stageline.ir.errors import Error
from stageline.ir.graph import Shape
from stageline.train.session import Session

TOLERANCE = 0.02
_STEPS = (3e-3, 3e-2, 3e-4, 3e-1, 3e-5)  # too short a step is lost in rounding, and too long a one in curvature


@dataclass(frozen=True)
class Check:
    weight: str
    slope: float  # of the loss along a direction, by the gradient
    measured: float  # by central differences
    negligible: bool  # whether both are too small beside the model's other slopes for float32 to tell

    @property
    def error(self) -> float:
        return abs(self.slope - self.measured) / (max(abs(self.slope), abs(self.measured)) or 1)

    @property
    def passed(self) -> bool:
        return self.error <= TOLERANCE or self.negligible


def check_gradients(source: Source, shapes: Mapping[str, Shape], arrays: Mapping[str, np.ndarray]) -> Iterator[Check]:
    """In inference mode, on the `arrays`, and on sample feeds of these `shapes` for the other inputs."""
    feeds = sample_feeds(source, shapes) | one_batch(source, arrays)
    names = source.chosen("*", "the check")
    draft = Draft(with_some_loss(source))
    modes.switch_off_dropout(draft.graph, source.feeds)
    modes.use_running_statistics(draft.graph.node, draft.arrays, source.outputs)
    model = Source(draft.finish())
    del draft

    options: Any = {"loss": LOSS, "optimizer": SGD(0), "trainable": names, "outputs": [LOSS, *map(grad, names)]}
    with warnings.catch_warnings(action="ignore"), Session(model.copy(), **options) as session:
        gradients = session.run(feeds)
    if not np.isfinite(loss := gradients.pop(LOSS).item()):
        raise Error(f"The loss is {loss} on these feeds, so it has no slope to check. Give data that suits the model.")
    largest = max(float(np.linalg.norm(each.astype(np.float64))) for each in gradients.values())
    random = np.random.default_rng(0)
    with Session(model, outputs=[LOSS]) as session:
        for name, weight in session.weights().items():
            if name in names:
                gradient = gradients[grad(name)].astype(np.float64)
                # Along the gradient the slope stands out from rounding. The noise shows what it wrongly leaves out.
                direction = _unit(2 * _unit(gradient) + _unit(random.standard_normal(weight.shape)))
                slope, checks = float((gradient * direction).sum()), []
                for step in _STEPS:
                    measured = _difference(session, feeds, name, weight, step * direction) / (2 * step)
                    checks.append(Check(name, slope, measured, max(abs(slope), abs(measured)) < 1e-4 * largest))
                    if checks[-1].error <= TOLERANCE / 10:
                        break
                yield min(checks, key=lambda check: (not check.passed, check.error))


def _unit(array: np.ndarray) -> np.ndarray:
    return array / (np.linalg.norm(array) or 1)


def _difference(session: Session, feeds: Mapping[str, Any], name: str, weight: np.ndarray, step: np.ndarray) -> float:
    losses = []
    for moved in (weight + step, weight - step):
        session.set_weights({name: moved})
        losses.append(float(session.run(feeds)[LOSS].item()))
    session.set_weights({name: weight})
    return losses[0] - losses[1]
