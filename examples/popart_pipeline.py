"""Builds a pipelined BERT from UINT32 [batch x length] inputs, and runs padded rows through it on three IPUs.

python -m stageline.compat examples/popart_pipeline.py
"""

import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import popart
import popart_reference as reference
from popart.bert import Bert, BertConfig, load_initializers_from_tf
from popart_tensorflow_files import write_frozen_graph

BATCHES, BATCH, LENGTH, MASKED = 6, 2, 16, 4


def main():
    sizes = {"micro_batch_size": BATCH, "sequence_length": LENGTH, "mask_tokens": MASKED, "num_layers": 3}
    config = BertConfig(
        **sizes, **reference.SMALL, **reference.GOOGLE, encoder_start_ipu=1, layers_per_ipu=[1, 2], inference=True
    )
    weights = reference.random_weights(config)
    with tempfile.TemporaryDirectory() as folder:
        path = write_frozen_graph(Path(folder, "bert.pb"), weights)
        model = Bert(config, load_initializers_from_tf(path, False, config, config.task), pipeline=True)
    builder = model.builder
    inputs = [builder.addInputTensor("UINT32", [BATCH * LENGTH], x) for x in ("indices", "positions", "segments")]
    masks = [builder.addInputTensor("UINT32", [BATCH, 1], x) for x in ("mask_tokens_mask_idx", "sequence_mask_idx")]
    mlm, nsp = model.build_graph(*inputs, masks)
    proto = builder.getModelProto()

    hints = ({x.name: x.i for x in node.attribute} for node in onnx.load_from_string(proto).graph.node)
    for (stage, ipu), count in sorted(Counter((x["__pipeline_stage"], x["__ipu_number"]) for x in hints).items()):
        print(f"Stage {stage} on IPU {ipu}: {count} nodes and {len(model.tensors[stage])} weights")

    options = popart.SessionOptions()
    options.enablePipelining, options.virtualGraphMode = True, popart.VirtualGraphMode.Manual
    device = popart.DeviceManager().createIpuModelDevice({"numIPUs": model.total_ipus})
    session = popart.InferenceSession(proto, popart.DataFlow(BATCHES, [mlm, nsp]), device, userOptions=options)
    session.prepareDevice()

    random = np.random.default_rng(0)
    tokens = [random.integers(n, size=(BATCHES, BATCH, LENGTH), dtype=np.uint32) for n in (99, LENGTH, 2)]
    ends = [random.integers(*n, size=(BATCHES, BATCH), dtype=np.uint32) for n in ((1, MASKED), (MASKED + 1, LENGTH))]
    anchors = session.initAnchorArrays()
    session.run(popart.PyStepIO(dict(zip(inputs + masks, tokens + ends, strict=True)), anchors))

    for row in np.ndindex(BATCHES, BATCH):
        masked, end = (int(each[row]) for each in ends)
        real = [*range(masked), *range(MASKED, end)]
        words, order = reference.logits(weights, config, *(each[row][real] for each in tokens))
        np.testing.assert_allclose(anchors[mlm][row][:masked], words[:masked], atol=1e-4)
        np.testing.assert_allclose(anchors[nsp][row], order[masked], atol=1e-4)
    print("The logits agree with NumPy's.")


if __name__ == "__main__":
    main()
