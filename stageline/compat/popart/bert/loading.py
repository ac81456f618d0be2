"""TensorFlow's BERT under Graphcore's names."""

import warnings

import numpy as np

from stageline.compat.popart.bert.config import BertConfig, architecture
from stageline.compat.popart.bert.model import OPSETS, Bert
from stageline.compat.popart.bert.names import WORD_BIAS, is_left_out, tensor_table
from stageline.compat.popart.builder import Builder
from stageline.compat.popart.errors import translated
from stageline.data.tensorflow import read_tensors
from stageline.ir.errors import Error, listed
from stageline.ir.files import PathLike
from stageline.models.bert.config import Shape, head_of, weight_shapes
from stageline.models.bert.weights.matching import match, read_weight
from stageline.models.bert.weights.names import WORD_EMBEDDINGS

_HEADS = {"PRETRAINING": ("mlm", "pooler", "nsp"), "NSP": ("pooler", "nsp"), "SQUAD": ("squad",)}


@translated
def load_initializers_from_tf(
    file_path: PathLike, is_checkpoint: bool, config: BertConfig, task: str | None = None
) -> dict[str, np.ndarray]:
    """The encoder's weights and those of the task's heads, as the model stores them. The file tells its own kind."""
    config = config._replace(task=task or config.task)
    shapes, tensors = weight_shapes(architecture(config)), read_tensors(file_path)
    found = match(tensors)
    if not found:
        raise Error(f"{tensors.path} holds none of BERT's weights. Its tensors are {listed(tensors, 4) or 'none'}.")
    wanted = [name for name in shapes if head_of(name) in (None, *_HEADS[config.task])]
    if missing := [name for name in wanted if name not in found and not head_of(name)]:
        warnings.warn(f"{tensors.path} lacks {listed(missing)}, which will start afresh.", stacklevel=3)
    weights = {name: _fitted(name, read_weight(name, found[name]), shapes[name]) for name in wanted if name in found}
    if unused := [name for name, array in weights.items() if is_left_out(config, name) and array.any()]:
        warnings.warn(f"Without attention_bias and projection_bias, the model ignores {listed(unused)}.", stacklevel=3)
    return {
        name: stored.joined(weights).astype(config.dtype)
        for name, stored in tensor_table(config).items()
        if all(part in weights for part in stored.parts)
    }


def _fitted(name: str, array: np.ndarray, shape: Shape) -> np.ndarray:
    """Any other misfit is for the model to report."""
    if name in (WORD_EMBEDDINGS, WORD_BIAS) and array.ndim:
        if len(array) > shape[0] and name == WORD_EMBEDDINGS:
            warnings.warn(f"The vocabulary of {len(array)} is cut to vocab_length, {shape[0]}.", stacklevel=4)
        return np.pad(array[: shape[0]], [(0, max(shape[0] - len(array), 0))] + [(0, 0)] * (array.ndim - 1))
    # Keras keeps an axis for the attention heads.
    return array.reshape(shape) if array.ndim > len(shape) and array.size == np.prod(shape) else array


@translated
def load_model_from_tf(
    file_path: PathLike,
    is_checkpoint: bool,
    config: BertConfig,
    indices: str,
    positions: str,
    segments: str | None = None,
    task: str | None = None,
    builder: Builder | None = None,
) -> tuple[Bert, bytes, tuple[str, ...]]:
    """The model, its serialised proto and its logits. Without a `builder`, the three ids name new UINT32 inputs."""
    config = config._replace(task=task or config.task)
    initializers = load_initializers_from_tf(file_path, is_checkpoint, config)
    if builder is None:
        builder = Builder(opsets=OPSETS)
        for name in dict.fromkeys(filter(None, (indices, positions, segments))):
            builder.addInputTensor("UINT32", [config.micro_batch_size * config.sequence_length], name)
    model = Bert(config, initializers, builder=builder)
    outputs = model.build_graph(indices, positions, segments)
    return model, builder.getModelProto(), outputs
