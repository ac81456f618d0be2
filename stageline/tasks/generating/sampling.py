"""Choosing the next token from its logits."""

from dataclasses import dataclass
from typing import Annotated

import numpy as np
from scipy.special import softmax

from stageline.train.options.schema import Settings, in_run
from stageline.train.options.training import Seed
from stageline.train.options.types import Accepts, Count, Flag, Number, Positive

Mass = Annotated[float, Accepts("a number above 0 and at most 1", strict=True, gt=0, le=1)]


@dataclass(frozen=True)
class Sampling(Settings):
    max_new_tokens: Count = in_run(128, "after each prompt")
    chat: Flag | None = in_run(
        None, "a prompt is a user's turn in the chat template (default: if it was tuned so here)"
    )
    temperature: Number | None = in_run(None, "sample, at this temperature (default: take the likeliest token)")
    top_k: Count | None = in_run(None, "sample among so many of the likeliest tokens")
    top_p: Mass | None = in_run(None, "sample among the likeliest tokens that have this much probability")
    repetition_penalty: Positive | None = in_run(None, "on tokens that have been used (default: the model's, or 1)")
    seed: Seed = in_run(0, "of the sampling")

    def choose(self, logits: np.ndarray, earlier: np.ndarray, random: np.random.Generator) -> int:
        if penalty := self.repetition_penalty:
            logits, used = logits.copy(), logits[earlier]
            logits[earlier] = np.where(used > 0, used / penalty, used * penalty)
        if self.temperature == 0 or not (self.temperature or self.top_k or self.top_p):
            return int(logits.argmax())
        tokens = np.argsort(-logits)[: self.top_k] if self.top_k or self.top_p else np.arange(len(logits))
        chances = softmax(logits[tokens].astype(np.float64) / (self.temperature or 1))
        if self.top_p:
            chances[chances.cumsum() - chances >= self.top_p] = 0
        return int(random.choice(tokens, p=chances / chances.sum()))
