"""Trains a small convolutional network, made of layers, on MNIST digits over two devices.

python examples/mnist_layers.py FOLDER_WITH_THE_T10K_FILES
"""

import sys

import digits

import stageline as sl
from stageline import layers


def network():
    b = sl.Builder(seed=0)
    x, labels = b.input("images", "float32", ["batch", 1, 28, 28]), b.input("labels", "int64", ["batch"])
    for stage, filters in enumerate((16, 32)):
        with b.place(stage), b.scope(f"block{stage}"):
            x = layers.batch_norm(layers.conv2d(x, filters, 3, bias=False))
            x = layers.max_pool(layers.activate(x, "relu"))
    logits = layers.dense(layers.dropout(layers.flatten(x), 0.25), 10)
    loss, accuracy = sl.losses.cross_entropy(logits, labels), sl.losses.accuracy(logits, labels)
    return b.model({"loss": loss, "accuracy": accuracy, "logits": logits})


def main(folder):
    train, held_out = digits.load(folder)
    optimizer = sl.optim.AdamW(sl.optim.linear_decay(5e-3, steps=3 * 141))
    with sl.Session(network(), loss="loss", optimizer=optimizer, accumulation=4) as session:
        history = session.fit(train, epochs=3, batch_size=64, validation=held_out)
        print(session.report())
    print(f"The network gets {history[-1]['validation_accuracy']:.1%} of the held-out digits right.")
    return history[-1]["validation_accuracy"], session.report()


if __name__ == "__main__":
    main(*sys.argv[1:]) if len(sys.argv) == 2 else sys.exit(__doc__)
