"""The loss objects of 2019, which a session is given instead of a tensor. Each leaves a loss for every sample."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from stageline.compat.popart.builder import Builder
from stageline.compat.popart.enums import ReductionType
from stageline.frontend.dialects.popart_files import POPART_DEVICE, POPART_STAGE
from stageline.ir import protos
from stageline.ir.errors import Error
from stageline.ir.graph import Value


class Loss:
    def __init__(self, inputs: Sequence[str], name: str, reduction: Any) -> None:
        self._inputs, self._name, self._reduction, self._place = list(inputs), name, reduction, dict[str, int]()

    def input(self, index: int) -> str:
        return self._inputs[index]

    def output(self, index: int = 0) -> str:
        return self._name

    def virtualGraph(self, number: int) -> None:
        self._place[POPART_DEVICE] = number

    def pipelineStage(self, number: int) -> None:
        self._place[POPART_STAGE] = number

    def _terms(self, b: Builder) -> str:
        return self._inputs[0]

    def _add_to(self, b: Builder) -> str:
        """Returns its scalar."""
        first, terms = len(b.graph_proto().node), self._terms(b)
        shape = b.getTensorShape(terms)
        each = b.aiOnnx.reducesum([terms], axes=list(range(1, len(shape))), keepdims=0) if shape[1:] else terms
        mean = self._reduction is ReductionType.Mean and shape
        b.aiGraphcore.scale([each], 1 / shape[0] if mean else 1)
        total = b.aiGraphcore.identityloss([b.graph_proto().node[-1].output[0]], ReductionType.Sum)
        for node in b.graph_proto().node[first:]:
            for name, number in self._place.items():
                b.addNodeAttribute(name, number, set(node.output))
        b.graph_proto().node[-2].output[0] = b.graph_proto().node[-1].input[0] = self._name
        return total


class L1Loss(Loss):
    def __init__(self, input: str, output: str, lambda_: float, reduction: Any = ReductionType.Sum) -> None:
        super().__init__([input], output, reduction)
        self._factor = lambda_

    def getLambda(self) -> float:
        return self._factor

    def _terms(self, b: Builder) -> str:
        return b.aiGraphcore.l1loss(self._inputs, self._factor, ReductionType.NoReduction)


class NllLoss(Loss):
    def __init__(
        self, probabilities: str, labels: str, output: str, ignore_index: Any = None, reduction: Any = ReductionType.Sum
    ) -> None:
        if isinstance(ignore_index, ReductionType):
            ignore_index, reduction = None, ignore_index
        super().__init__([probabilities, labels], output, reduction)
        self._ignored = ignore_index

    def _terms(self, b: Builder) -> str:
        return b.aiGraphcore.nllloss(self._inputs, ReductionType.NoReduction, self._ignored)


class IdentityLoss(Loss):
    def __init__(self, input: str, output: str, reduction: Any = ReductionType.Sum) -> None:
        super().__init__([input], output, reduction)


def with_losses(model: Any, losses: Sequence[Loss], arrays: Mapping[str, np.ndarray]) -> tuple[Any, str]:
    """The model with the losses' nodes, and the name of their sum."""
    if not all(isinstance(loss, Loss) for loss in losses):
        raise Error(f"losses must be a list of L1Loss, NllLoss or IdentityLoss, not {losses!r}.")
    declared = {value.name for value in model.graph.input}
    model.graph.input.extend(
        protos.value_info(x, Value(x, y.dtype, y.shape)) for x, y in arrays.items() if x not in declared
    )
    b = Builder(model)
    with b.nameScope("losses"):
        totals = [loss._add_to(b) for loss in losses]
        total = b.aiOnnx.sum(totals)
    return b.finished(), total
