"""Pretrains a packed BERT in a pipeline, with anchors, accumulation, replicas and weights in a file of their own.

python -m stageline.compat examples/popart_packed_pretraining.py
"""

import tempfile
from pathlib import Path

import numpy as np
import onnx
import popart
import popart_reference as reference
from popart.bert import Bert, BertConfig, load_initializers_from_tf
from popart_tensorflow_files import write_checkpoint

ACCUMULATION, REPLICAS, BATCH, STEPS = 5, 2, 2, 20
LENGTH, SEQUENCES = 24, 3
CONFIG = BertConfig(
    micro_batch_size=BATCH,
    sequence_length=LENGTH,
    mask_tokens=4,
    use_packed_sequence_format=True,
    max_sequences_per_pack=SEQUENCES,
    encoder_start_ipu=0,
    layers_per_ipu=[1],
    no_dropout=True,  # so that NumPy can check the loss
    **reference.SMALL,
    **reference.GOOGLE,
)
WIDTHS = {
    **dict.fromkeys(("input_ids", "input_mask", "segment_ids", "position_ids"), LENGTH),
    **dict.fromkeys(("masked_lm_ids", "masked_lm_weights"), CONFIG.max_lm_predictions),
    **dict.fromkeys(("nsp_labels", "nsp_weights"), SEQUENCES),
}


def random_pack(random, weights):
    """A packed row, and the loss of its sequences when NumPy runs each alone.

    The masked tokens come first, then the others, and each sequence's [CLS] is counted from the end.
    """
    row = {name: np.zeros(width, np.uint32) for name, width in WIDTHS.items()}
    lengths, loss = random.integers(5, 8, size=random.integers(1, SEQUENCES + 1)), 0
    masked, others = iter(range(LENGTH)), iter(range(2 * len(lengths), LENGTH))
    for number, length in enumerate(lengths, start=1):
        slots = [LENGTH - number, next(masked), next(masked), *(next(others) for _ in range(length - 3))]
        ids, labels, follows = random.integers(1, 99, length), random.integers(1, 99, 2), random.integers(2)
        positions, segments = np.arange(length), np.arange(length) // 4
        row["input_ids"][slots], row["input_mask"][slots] = ids, number
        row["position_ids"][slots], row["segment_ids"][slots] = positions, segments
        row["masked_lm_ids"][slots[1:3]], row["masked_lm_weights"][slots[1:3]] = labels, number
        row["nsp_labels"][-number], row["nsp_weights"][-number] = follows, 1
        words, order = map(reference.log_softmax, reference.logits(weights, CONFIG, ids, positions, segments))
        loss -= words[[1, 2], labels].sum() + order[0, follows]
    return row, loss


def build(initializers):
    """The model, and its loss: the sum over a micro-batch's masked tokens and sequences."""
    model = Bert(CONFIG, initializers, pipeline=True)
    builder, op = model.builder, model.builder.aiOnnx
    for name, width in WIDTHS.items():
        builder.addInputTensor("UINT32", [BATCH * width] if width == LENGTH else [BATCH, width], name)
    mlm, nsp = model.build_graph("input_ids", "position_ids", "segment_ids", "input_mask")

    def summed(logits, labels, weights):
        losses = builder.aiGraphcore.nllloss([op.softmax([logits], 2), labels], popart.ReductionType.NoReduction)
        counted = op.cast([op.cast([weights], "BOOL")], "FLOAT")
        return op.reducesum([op.mul([losses, counted])], keepdims=0)

    with model.nsp_scope:
        nsp_loss = summed(nsp, "nsp_labels", "nsp_weights")
    with model.mlm_scope:
        mlm_loss = summed(mlm, "masked_lm_ids", "masked_lm_weights")
    with model.final_loss_scope:
        return model, op.add([mlm_loss, nsp_loss])


def main(folder):
    weights = reference.random_weights(CONFIG)
    checkpoint = write_checkpoint(folder / "bert_model.ckpt", weights)
    model, loss = build(load_initializers_from_tf(checkpoint, True, CONFIG, CONFIG.task))
    names = [name for stage in model.tensors.values() for name in stage]
    model.builder.saveInitializersExternally(names, str(folder / "weights.bin"))

    options = popart.SessionOptions()
    options.enablePipelining, options.virtualGraphMode = True, popart.VirtualGraphMode.Manual
    options.enableGradientAccumulation, options.accumulationFactor = True, ACCUMULATION
    options.enableReplicatedGraphs, options.replicatedGraphCount = True, REPLICAS
    options.accumulationAndReplicationReductionType = popart.ReductionType.Mean
    options.autoRecomputation = popart.RecomputationType.Pipeline
    optimizer = popart.Adam({"defaultLearningRate": (0.03, False)}, mode=popart.AdamMode.Lamb)
    device = popart.DeviceManager().createIpuModelDevice({"numIPUs": model.total_ipus * REPLICAS})
    flow = popart.DataFlow(1, {loss: popart.AnchorReturnType("All")})
    session = popart.TrainingSession(model.builder.getModelProto(), flow, loss, optimizer, device, userOptions=options)
    session.prepareDevice()
    session.weightsFromHost()

    random = np.random.default_rng(0)
    rows, expected = zip(*(random_pack(random, weights) for _ in range(ACCUMULATION * REPLICAS * BATCH)), strict=True)
    feeds = {name: np.stack([row[name] for row in rows]) for name in WIDTHS}
    anchors, losses = session.initAnchorArrays(), []
    for _ in range(STEPS):
        session.run(popart.PyStepIO(feeds, anchors))
        losses.append(anchors[loss].copy())
    np.testing.assert_allclose(losses[0], np.reshape(expected, (ACCUMULATION, REPLICAS, BATCH)).sum(-1), rtol=1e-4)
    assert losses[-1].mean() < losses[0].mean() / 2
    print(
        f"The first losses agree with NumPy's. Their mean fell from {losses[0].mean():.2f} to {losses[-1].mean():.2f}."
    )

    session.modelToHost(str(folder / "model.onnx"))
    trained = {"NSP/PoolW": np.empty((CONFIG.hidden_size,) * 2, np.float32)}
    session.readWeights(popart.PyWeightsIO(trained))
    saved = onnx.load(folder / "model.onnx", load_external_data=False).graph.initializer
    place = next({x.key: x.value for x in tensor.external_data} for tensor in saved if tensor.name == "NSP/PoolW")
    stored = np.fromfile(place["location"], np.float32, CONFIG.hidden_size**2, offset=int(place["offset"]))
    np.testing.assert_array_equal(stored, trained["NSP/PoolW"].reshape(-1))
    print("weights.bin holds the trained weights.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
