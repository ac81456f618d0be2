"""Loads BERT from a TensorFlow checkpoint and from a frozen graph, and compares its logits with NumPy's.

python -m stageline.compat examples/popart_load_tensorflow.py [CHECKPOINT or GRAPH.pb]

A given file needs Google's bert_config.json beside it. Without one, small files of both kinds are written first.
"""

import json
import sys
import tempfile
from pathlib import Path

import numpy as np
import popart
import popart_reference as reference
from popart.bert import BertConfig, load_model_from_tf
from popart_tensorflow_files import write_checkpoint, write_frozen_graph

from stageline.data.tensorflow import read_tensors

COMMON = {"batch_size": 2, "sequence_length": 16, "mask_tokens": 4, "inference": True, **reference.GOOGLE}
GOOGLES_NAMES = {
    "vocab_length": "vocab_size",
    "hidden_size": "hidden_size",
    "ff_size": "intermediate_size",
    "attention_heads": "num_attention_heads",
    "num_layers": "num_hidden_layers",
    "max_positional_length": "max_position_embeddings",
}


def check(path, config, weights):
    builder = popart.Builder(opsets={"ai.onnx": 9, "ai.onnx.ml": 1, "ai.graphcore": 1})
    info = popart.TensorInfo("UINT32", [config.batch_size * config.sequence_length])
    inputs = [builder.addInputTensor(info) for _ in range(3)]
    _, proto, (mlm, nsp) = load_model_from_tf(path, path.suffix != ".pb", config, *inputs, builder=builder)

    session = popart.InferenceSession(proto, popart.DataFlow(1, [mlm, nsp]), popart.DeviceManager().createCpuDevice())
    session.prepareDevice()
    random, shape = np.random.default_rng(0), (config.batch_size, config.sequence_length)
    data = [random.integers(most, size=shape, dtype=np.uint32) for most in (config.vocab_length, shape[1], 2)]
    anchors = session.initAnchorArrays()
    session.run(popart.PyStepIO(dict(zip(inputs, data, strict=True)), anchors))

    for row, tokens in enumerate(zip(*data, strict=True)):
        words, order = reference.logits(weights, config, *tokens)
        np.testing.assert_allclose(anchors[mlm][row], words[: config.mask_tokens], atol=1e-3)
        np.testing.assert_allclose(anchors[nsp][row], order[config.mask_tokens], atol=1e-3)
    print(f"{path.name}: the logits agree with NumPy's.")


def main():
    if sys.argv[1:]:
        path = Path(sys.argv[1])
        sizes = json.loads((path.parent / "bert_config.json").read_text())
        config = BertConfig(**COMMON, **{name: sizes[key] for name, key in GOOGLES_NAMES.items()})
        check(path, config, read_tensors(path))
        return
    config = BertConfig(**COMMON, **reference.SMALL)
    weights = reference.random_weights(config)
    with tempfile.TemporaryDirectory() as folder:
        check(write_checkpoint(Path(folder, "bert_model.ckpt"), weights), config, weights)
        check(write_frozen_graph(Path(folder, "frozen_model.pb"), weights), config, weights)


if __name__ == "__main__":
    main()
