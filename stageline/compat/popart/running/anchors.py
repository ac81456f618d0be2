"""Where each anchor's numbers come from: a tensor, a gradient, or the weights and their state after an update."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from stageline.compat.popart.enums import PREFIXES
from stageline.compat.popart.running.preparing import STATE
from stageline.compiler.plan import GRADIENT
from stageline.ir.dtypes import widened
from stageline.ir.errors import Error


@dataclass(frozen=True)
class Anchor:
    """`prefix` is empty for a tensor of the model's own."""

    prefix: str
    tensor: str

    @staticmethod
    def of(name: str, known: Callable[[str], bool], training: bool) -> "Anchor":
        prefix = "" if known(name) and not STATE.match(name) else next(filter(name.startswith, PREFIXES.values()), "")
        tensor = name.removeprefix(prefix)
        tensor = tensor.removeprefix(GRADIENT) if prefix.startswith("Acc") and not known(tensor) else tensor
        if not known(tensor) or prefix == PREFIXES["LossScaling"] or (prefix and not training):
            raise Error(
                f"Anchor tensor `{name}' not in Ir Tensors. "
                + "Gradients exist only in training." * bool(prefix and not training)
            )
        return Anchor("" if prefix in (PREFIXES["Stashed"], PREFIXES["Restored"]) else prefix, tensor)

    @property
    def output(self) -> str | None:
        """What a session of ours must fetch for it."""
        if self.prefix in (GRADIENT, PREFIXES["Accum"]):
            return GRADIENT + self.tensor
        return None if self.prefix else self.tensor

    def rows(
        self,
        outputs: Mapping[str, np.ndarray],
        held: Callable[[], Mapping[str, np.ndarray]],
        scale: float,
        leading: tuple[int, int],
    ) -> np.ndarray:
        """For one replay, shaped [micro-batches, replicas, ...]. `held` gives what the device holds after it."""
        if self.output is None:
            name = self.tensor if self.prefix == PREFIXES["UpdatedVar"] else self.prefix + self.tensor
            content = held()[name]
            return np.broadcast_to(content, (*leading, *content.shape))
        rows = outputs[self.output].reshape(*leading, *outputs[self.output].shape[1:])
        rows = rows.astype(widened(rows.dtype)) * scale if self.prefix and scale != 1 else rows
        return rows.cumsum(0) if self.prefix == PREFIXES["Accum"] else rows
