"""Muon: momentum, made orthogonal by a few steps of the Newton-Schulz iteration."""

import fnmatch
import math
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

from stageline.compiler.hyperparameters import Optimizer, Setting
from stageline.compiler.training.optimizers import AdamW
from stageline.ir.graph import Shape
from stageline.ops.tensor import Tensor


class Muon(Optimizer):
    """As torch.optim.Muon, but iterating in float32, and for a whole model.

    Weights that are not matrices, and those that the globs in `adamw` match, such as embeddings, take AdamW's step
    with `betas` and `adamw_eps`. With `adjust_lr_fn="match_rms_adamw"`, one rate suits both kinds.
    """

    by_rows = False
    ns_coefficients: tuple[float, float, float]
    ns_steps: int
    adjust_lr_fn: str | None
    adamw: tuple[str, ...]

    def __init__(
        self,
        lr: Setting = 1e-3,
        weight_decay: Setting = 0.1,
        momentum: Setting = 0.95,
        nesterov: bool = True,
        ns_coefficients: tuple[float, float, float] = (3.4445, -4.775, 2.0315),
        eps: Setting = 1e-7,
        ns_steps: int = 5,
        adjust_lr_fn: str | None = None,
        *,
        adamw: str | Sequence[str] = (),
        betas: tuple[float, float] = (0.9, 0.999),
        adamw_eps: Setting = 1e-8,
        **common: Any,
    ) -> None:
        iteration = {"ns_coefficients": ns_coefficients, "ns_steps": ns_steps, "adjust_lr_fn": adjust_lr_fn, "eps": eps}
        others = {"adamw": adamw, "betas": betas, "adamw_eps": adamw_eps}
        own = {"weight_decay": weight_decay, "momentum": momentum, "nesterov": nesterov}
        super().__init__(common, lr=lr, **own, **iteration, **others)

    def rule_for(self, weight: str) -> Optimizer:
        return _ADAMW if any(fnmatch.fnmatchcase(weight, glob) for glob in self.adamw) else self

    def slots(self, shape: Shape) -> dict[str, Shape]:
        return {"velocity": shape} if len(shape) == 2 else _ADAMW.slots(shape)

    def coefficients(self, h: SimpleNamespace, t: int) -> dict[str, float]:
        adamw = vars(_ADAMW) | {"lr": h.lr, "betas": h.betas, "eps": h.adamw_eps, "weight_decay": h.weight_decay}
        own = {"momentum": h.momentum, "look_ahead": h.momentum if h.nesterov else 1.0, "least_norm": h.eps}
        return _ADAMW.coefficients(SimpleNamespace(**adamw), t) | own

    def update(self, c: SimpleNamespace, w: Tensor, g: Tensor, *state: Tensor) -> tuple[Tensor, ...]:
        if w.ndim != 2:
            return _ADAMW.update(c, w, g, *state)
        velocity = g + c.momentum * (state[0] - g)
        step = self._orthogonal(g + c.look_ahead * (velocity - g), c.least_norm)
        rows, columns = w.shape
        if self.adjust_lr_fn == "match_rms_adamw":
            factor = 0.2 * math.sqrt(max(rows, columns))
        else:
            factor = math.sqrt(max(1, rows / max(columns, 1)))
        return w - c.lr * (factor * step + c.decay * w), velocity

    def _orthogonal(self, x: Tensor, least_norm: Tensor) -> Tensor:
        """The products are square in the matrix's shorter side."""
        a, b, c = self.ns_coefficients
        tall = x.shape[0] > x.shape[1]
        x = x / x.op.Max(x.op.Sqrt((x * x).sum()), least_norm)
        for _ in range(self.ns_steps):
            gram = x.T @ x if tall else x @ x.T
            polynomial = b * gram + c * (gram @ gram)
            x = a * x + (x @ polynomial if tall else polynomial @ x)
        return x


_ADAMW = AdamW()
