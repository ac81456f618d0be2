"""The two operators that act beyond their results. The host sees to both after each batch."""

from collections.abc import Collection, Mapping

import numpy as np
import onnx

from stageline.compat.popart.errors import poplar_application_runtime_error
from stageline.compat.popart.running.dataflow import Counts
from stageline.ir import protos
from stageline.ir.errors import Error


class Effects:
    def __init__(self, graph: onnx.GraphProto, floats: Collection[str], counts: Counts) -> None:
        self._aborts = [node.output[0] for node in graph.node if node.op_type == "Abort"]
        self.overwritten = {node.input[0]: node.output[0] for node in graph.node if node.op_type == "CopyVarUpdate"}
        inner = (x for node in graph.node for body in protos.subgraphs(node) for x in protos.all_nodes(body.node))
        for node in (node for node in inner if node.op_type in ("Abort", "CopyVarUpdate")):
            raise Error(f"{node.op_type} is not supported in a branch or a loop.")
        for name in self.overwritten:
            if name not in floats or counts.accumulation * counts.replicas > 1:
                raise Error(
                    f"copyvarupdate of {name!r} needs a float weight, one replica and no gradient accumulation."
                )

    @property
    def outputs(self) -> list[str]:
        return [*self._aborts, *self.overwritten.values()]

    def new_weights(self, outputs: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        """Raises if the batch has aborted."""
        for name in (name for name in self._aborts if outputs[name].any()):
            raise poplar_application_runtime_error(f"The program has aborted, at {name}.")
        return {weight: outputs[name][-1] for weight, name in self.overwritten.items()}
