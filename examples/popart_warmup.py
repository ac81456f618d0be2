"""Learning-rate warm-up: a new optimizer at every step, which never recompiles, and what that costs.

python -m stageline.compat examples/popart_warmup.py [--full] [--pairs N]
"""

import argparse
import time

import numpy as np
import popart
from popart.bert import Bert, BertConfig

SMALL = {"vocab_length": 99, "hidden_size": 32, "attention_heads": 4, "sequence_length": 32}
FULL = {"vocab_length": 9728, "hidden_size": 768, "attention_heads": 12, "sequence_length": 128}
WATCHED = "CLS/Beta"


def sgd(rate):
    return popart.SGD({"defaultLearningRate": (rate, False)})


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--full", action="store_true", help="one layer of BERT-Base, as in Graphcore's test")
    parser.add_argument("--pairs", type=int, help="of steps to time (default: 50, or with --full 500)")
    given = parser.parse_args()
    pairs = max(given.pairs or (500 if given.full else 50), 1)
    config = BertConfig(**FULL if given.full else SMALL, num_layers=1, popart_dtype="FLOAT", no_dropout=True)

    model = Bert(config)
    builder, length = model.builder, config.sequence_length
    data = [np.random.default_rng(0).integers(config.vocab_length, size=length), np.arange(length), np.zeros(length)]
    feeds = {builder.addInputTensor("UINT32", [length]): each.astype(np.uint32) for each in data}
    mlm, _ = model.build_graph(*feeds)
    with model.final_loss_scope:
        loss = builder.aiGraphcore.l1loss([mlm], 0.1)
    gradient = popart.reservedGradientPrefix() + WATCHED
    flow, device = popart.DataFlow(1, [loss, gradient]), popart.DeviceManager().createCpuDevice()
    session = popart.TrainingSession(builder.getModelProto(), flow, loss, sgd(0.1), device)
    session.prepareDevice()
    session.weightsFromHost()
    anchors = session.initAnchorArrays()
    stepio = popart.PyStepIO(feeds, anchors)

    # The two kinds of step take turns at going first, so that a machine's drift falls on both alike.
    seconds, rate, expected = np.zeros((2, pairs)), 0.1, np.zeros(config.hidden_size)
    for pair in range(pairs):
        for changing in (pair % 2, 1 - pair % 2):
            start = time.perf_counter()
            if changing:
                session.updateOptimizerFromHost(sgd(rate := 0.1 * (pair + 1) / pairs))
            session.run(stepio)
            seconds[changing, pair] = time.perf_counter() - start
            expected -= rate * anchors[gradient]

    found = {WATCHED: np.empty(config.hidden_size, np.float32)}
    session.weightsToHost()
    session.readWeights(popart.PyWeightsIO(found))
    np.testing.assert_allclose(found[WATCHED], expected, atol=1e-4 * abs(expected).max())
    print("Every step used its own rate: the weights agree with NumPy's.")
    assert session.getSummaryReport().endswith("Compiles: 1")
    print("The model was compiled once.")

    step = np.median(seconds[0])
    shares, rank = np.sort(seconds[1] - seconds[0]) / step, max(0, int(pairs / 2 - 0.98 * pairs**0.5))
    print(f"A step takes {1000 * step:.2f} ms. In the median of {pairs} pairs a new optimizer adds")
    print(f"{np.median(shares):.2%} (95% interval {shares[rank]:.2%} to {shares[-1 - rank]:.2%}).")


if __name__ == "__main__":
    main()
