"""The warm-up test: what it costs to give a compiled model a new learning rate at every step."""

import time
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from stageline.builder.builder import Builder
from stageline.compiler.training.optimizers import SGD
from stageline.ir.errors import whole_number
from stageline.models.bert.config import Config
from stageline.models.bert.network import Bert
from stageline.train.session import Session

CONFIG = Config(vocab_size=9728, hidden_size=768, layers=1, heads=12, dropout=0, attention_dropout=0)
_LENGTH, _PREDICTIONS, _RATE = 128, 20, 0.1


@dataclass(frozen=True)
class Latency:
    """In seconds."""

    compile: float  # from the model to a plan with its kernels loaded
    first_step: float
    fixed: np.ndarray  # steps that keep the optimizer
    changing: np.ndarray  # steps that first install a new one
    installing: np.ndarray  # the part of those that the installing took
    compiles: int

    @property
    def overhead(self) -> float:
        """The median of the pairs' differences, as a share of a step. Stray slow steps would move a mean."""
        return float(np.median(self.changing - self.fixed) / np.median(self.fixed))

    @property
    def overhead_interval(self) -> tuple[float, float]:
        """The median's 95% confidence interval, from the order statistics."""
        ordered = np.sort(self.changing - self.fixed) / np.median(self.fixed)
        rank = max(0, int(len(ordered) / 2 - 0.98 * len(ordered) ** 0.5))
        return float(ordered[rank]), float(ordered[-1 - rank])


def warmup(
    steps: int = 500,
    *,
    config: Config = CONFIG,
    backend: str = "native",
    progress: Callable[[int], object] | None = None,
) -> Latency:
    """Compiles once, then times `steps` pairs of steps, taking turns at which of the two kinds goes first.

    `progress` is told the number of pairs so far, between them.
    """
    steps, length = whole_number("steps", steps), min(_LENGTH, config.max_positions)
    b = Builder()
    bert = Bert(b, config)
    ids, types = (b.input(name, "int64", [1, length]) for name in ("input_ids", "token_type_ids"))
    logits = bert.predict_words(bert.encode(ids, types)[:, :_PREDICTIONS])
    model = b.model({"loss": 0.1 * abs(logits).mean()})
    feeds = {
        "input_ids": np.random.default_rng(0).integers(config.vocab_size, size=(1, length)),
        "token_type_ids": [[0] * length],
    }

    start = time.perf_counter()
    with Session(model, loss="loss", optimizer=SGD(_RATE), backend=backend) as session:
        compiled = time.perf_counter()
        session.run(feeds)
        first = time.perf_counter()
        times = np.zeros((3, steps))
        for step in range(steps):
            for changing in (step % 2, 1 - step % 2):
                before = time.perf_counter()
                if changing:
                    session.optimizer = SGD(_RATE * (step + 1) / steps)
                    times[2, step] = time.perf_counter() - before
                session.run(feeds)
                times[changing, step] = time.perf_counter() - before
            if progress:
                progress(step + 1)
        return Latency(compiled - start, first - compiled, times[0], times[1], times[2], session.report().compiles)
