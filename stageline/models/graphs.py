"""What the graphs of all families share: their stages, their scores, and what a file says of itself."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext

import numpy as np
import onnx

from stageline.builder.builder import Builder
from stageline.data.packing import IGNORED
from stageline.ir.errors import Error, whole_number
from stageline.models.architecture import Architecture, onnx_key
from stageline.ops.tensor import Tensor

Weights = Mapping[str, np.ndarray]
Devices = int | Sequence[int]  # how many, or the layers on each


class Stages:
    """The embeddings open the first stage, and each device's layers are a stage. The heads are a last stage back on
    device 0, where the word embeddings already are.

    `head_rows` is the share of the tokens that the vocabulary head is applied to.
    """

    def __init__(self, b: Builder, config: Architecture, devices: Devices, head_rows: float) -> None:
        self._b, self._counts = b, _layers_by_device(config, devices, head_rows)
        self._devices = [device for device, count in enumerate(self._counts) for _ in range(count)]

    def embeddings(self) -> AbstractContextManager[None]:
        return self._place(0, device=0)

    def layer(self, index: int) -> AbstractContextManager[None]:
        return self._place(self._devices[index], self._devices[index])

    def heads(self) -> AbstractContextManager[None]:
        return self._place(len(self._counts), device=0)

    def _place(self, stage: int, device: int) -> AbstractContextManager[None]:
        return self._b.place(stage=stage, device=device) if len(self._counts) > 1 else nullcontext()


def _layers_by_device(config: Architecture, devices: Devices, head_rows: float) -> list[int]:
    """`devices` itself if it is a list, else as even as the vocabulary head allows."""
    layers = config.depth
    if isinstance(devices, Sequence):
        counts = [whole_number("The layers on a device", count, least=0) for count in devices]
        if sum(counts) != layers or 0 in counts[1:]:
            raise Error(f"{counts} must share out {layers} layers, with at least one on each device but the first.")
        return counts
    if whole_number("devices", devices) > layers + 1:
        raise Error(f"A {config.family} of {layers} layers has work for {layers + 1} devices at most, not {devices}.")
    head = head_rows * config.vocab_size / (4 * config.hidden_size + 2 * config.intermediate_size)
    counts = [0] + [1] * (devices - 1)
    while sum(counts) < layers:
        counts[min(range(devices), key=lambda device: counts[device] + (head if device == 0 else 0))] += 1
    return counts


def token_inputs(b: Builder, *names: str, length: str = "length") -> list[Tensor]:
    return [b.input(name, "int64", ["batch", length]) for name in names]


def scores(logits: Tensor, labels: Tensor) -> dict[str, Tensor]:
    """The mean loss over the labels that count, how many of them the logits get right, and how many there are."""
    op, logits, labels = logits.op, logits.reshape(-1, logits.shape[-1]), labels.reshape(-1)
    return {
        "loss": op.SoftmaxCrossEntropyLoss(logits, labels, ignore_index=IGNORED, name="cross_entropy"),
        "correct": (op.ArgMax(logits, axis=1, keepdims=0) == labels).astype("float32").sum(),
        "count": (labels != IGNORED).astype("float32").sum(),
    }


def finish(b: Builder, config: Architecture, outputs: Mapping[str, Tensor], **lengths: str) -> onnx.ModelProto:
    """The model, with its config. `lengths` names the second axis of those outputs where it is not "length"."""
    model = b.model(outputs)
    model.metadata_props.add(key=onnx_key(type(config)), value=config.to_json())
    for output in model.graph.output:  # ONNX's inference loses the names of these two sizes on the way
        names = ("batch", lengths.get(output.name, "length"))
        for dim, name in zip(output.type.tensor_type.shape.dim, names, strict=False):
            if not dim.HasField("dim_value"):
                dim.dim_param = name
    return model
