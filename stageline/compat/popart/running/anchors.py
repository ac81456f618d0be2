"""Where each anchor's numbers come from: a tensor, a gradient, or the weights and their state after an update."""

import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
import onnx

from stageline.compat.popart.enums import PREFIXES
from stageline.compat.popart.running.preparing import STATE
from stageline.compiler.plan import GRADIENT
from stageline.frontend.dialects.popart_files import GRAPHCORE
from stageline.ir import protos
from stageline.ir.errors import Error
from stageline.runtime.reports.text import one_line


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
        if not (known(tensor) or prefix == PREFIXES["LossScaling"]) or (prefix and not training):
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
            content = np.array(scale) if self.prefix == PREFIXES["LossScaling"] else held()[name]
            return np.broadcast_to(content, (*leading, *content.shape))
        rows = outputs[self.output].reshape(*leading, *outputs[self.output].shape[1:])
        rows = rows * scale if self.prefix and scale != 1 else rows
        return rows.cumsum(0) if self.prefix == PREFIXES["Accum"] else rows


def printed(model: onnx.ModelProto, training: bool) -> dict[str, str]:
    """The anchors that PrintTensor nodes ask for, each with its title."""
    titles = {}
    for node in (node for node in model.graph.node if protos.full_name(node) == f"{GRAPHCORE}.PrintTensor"):
        attrs = {x.name: protos.attribute_value(x) for x in node.attribute}
        titles[node.output[0]] = title = attrs.get("title") or node.input[0]
        if training and attrs.get("print_gradient", 1):
            titles[GRADIENT + node.output[0]] = f"{title}_gradient" if attrs.get("title") else GRADIENT + title
    return titles


def show(title: str, rows: np.ndarray) -> None:
    for row in (row for replicas in rows for row in replicas):
        print(f"{one_line(title)}: {np.array2string(np.asarray(row), separator=' ')}", file=sys.stderr)
