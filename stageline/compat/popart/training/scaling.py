"""Automatic loss scaling. Half floats are float32 here, so the scale changes no weight and shows only in anchors."""

from collections.abc import Collection, Mapping, Sequence

import numpy as np
import onnx

from stageline.compat.popart.building.inference import Types
from stageline.compat.popart.enums import GradientTensorTrackingMethod as Method
from stageline.compat.popart.errors import refusal
from stageline.compat.popart.options import SessionOptions
from stageline.compat.popart.tensors import type_name
from stageline.compat.popart.training.optimizers import Adam, Optimizer
from stageline.ir import protos
from stageline.ir.errors import Error, listed, whole_number

_LARGEST_HALF = 65504.0
_VIEWS = ("Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Identity", "Slice", "Split", "Concat")
_USERS = "GradientTensorTrackingMethod::GradientsOfUserSpecifiedTensors"


def _refused(text: str) -> Error:
    return Error(f"[AutomaticLossScale transform] {text}")


def check_scaling(options: SessionOptions, optimizer: Optimizer | None) -> None:
    settings = options.automaticLossScalingSettings
    if optimizer is None:
        raise _refused("Only compatible when doing training")
    if isinstance(optimizer, Adam) and optimizer.has_scaled_state:
        raise Error("scaledOptimizerState and automaticLossScaling are not compatible.")
    if optimizer.lossScaling().isConst():
        raise refusal(
            str(_refused("The optimizer must have non-const loss scaling")),
            'With automaticLossScalingSettings, give it "lossScaling": (value, False).',
        )
    if options.enablePipelining and not options.enableGradientAccumulation:
        raise _refused(
            "Automatic loss scaling is not currently supported when the 'enablePipelining' SessionOption is set to "
            "'true', but the 'enableGradientAccumulation' SessionOption is set to 'false'"
        )
    if not 0 <= settings.binEdgeLocation <= 1:
        raise _refused(_out_of_range("binEdgeLocation", settings.binEdgeLocation))
    whole_number("updatePeriod", settings.updatePeriod)


def check_threshold(options: SessionOptions) -> None:
    """PopART looks at this one only as it prepares the device."""
    settings = options.automaticLossScalingSettings
    if settings.enabled and not 0 <= settings.thresholdUpperCountProportion <= 1:
        raise Error(_out_of_range("thresholdUpperCountProportion", settings.thresholdUpperCountProportion))


def _out_of_range(name: str, value: float) -> str:
    return f"Out of range value for '{name}'. The current value is {value:g}, but it should be in the range [0, 1]."


def tracked_tensors(
    options: SessionOptions, graph: onnx.GraphProto, types: Types, loss: str, weights: Collection[str]
) -> list[str]:
    """Those whose gradients decide the scale."""
    settings = options.automaticLossScalingSettings
    chosen, method = settings.toTrackTensors, settings.gradientTensorTrackingMethod
    if chosen is not None:
        _check_chosen(chosen, types, method)
        return list(chosen)
    if method is Method.GradientsOfUserSpecifiedTensors:
        raise _refused(f"gradientTensorTrackingMethod set to '{_USERS}' but 'toTrackTensors' has not been set")
    nodes = [node for _, node in protos.nodes_needed(graph.node, [loss])]
    learning = protos.fed_names(nodes, weights) | set(weights)
    if method is Method.ConvAndMatmulGradients:
        nodes = [node for node in nodes if node.op_type in ("Conv", "MatMul", "Gemm")]
    read = dict.fromkeys(name for node in nodes if node.op_type not in _VIEWS for name in protos.names_read(node))
    if not (found := [x for x in read if x in learning and x in types and types[x].dtype == np.float16]):
        raise _refused("No tracked gradient tensors of type fp16 were found.")
    return found


def _check_chosen(names: Sequence[str], types: Types, method: object) -> None:
    if not names:
        raise Error(
            "[PreAutomaticLossScale] An empty list was set as the value of 'toTrackTensors'. "
            "To track the usual tensors, leave it unset."
        )
    if absent := [name for name in names if name not in types]:
        raise refusal(
            "[PreAutomaticLossScale] Some of the tensors in the 'automaticLossScalingSettings.toTrackTensors' list do "
            "not exist in the model.",
            f"They are {listed(absent)}.",
        )
    if method is not Method.GradientsOfUserSpecifiedTensors:
        raise _refused(f"toTrackTensors has been set, but gradientTensorTrackingMethod has not been set to '{_USERS}'.")
    for name in (name for name in names if types[name].dtype != np.float16):
        raise _refused(f"Unsupported data type {type_name(types[name].dtype)} for to-track tensor '{name}'")


class Scaler:
    """`factor` multiplies the optimizer's loss scale. With no gradients to watch it stays 1."""

    def __init__(self, options: SessionOptions, gradients: Sequence[str] = ()) -> None:
        self._settings, self.gradients = options.automaticLossScalingSettings, gradients
        self.factor, self._updates = 1.0, 0

    def observe(self, outputs: Mapping[str, np.ndarray], scale: float) -> None:
        """It halves if too many of an update's scaled gradients were near overflow, and doubles otherwise."""
        settings, due = self._settings, self.gradients and self._updates % self._settings.updatePeriod == 0
        self._updates += 1
        if not due:
            return
        edge, arrays = settings.binEdgeLocation * _LARGEST_HALF, [outputs[name] for name in self.gradients]
        large = sum(np.count_nonzero(~(abs(x.astype(np.float64)) * scale < edge)) for x in arrays)
        if large > settings.thresholdUpperCountProportion * sum(x.size for x in arrays):
            self.factor /= 2
        elif 2 * self.factor <= _LARGEST_HALF:
            self.factor *= 2
