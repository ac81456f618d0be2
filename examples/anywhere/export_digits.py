"""Writes the training step of a small network for MNIST's digits, which loop.py and index.html then train.

python examples/anywhere/export_digits.py FOLDER
"""

import sys

import stageline as sl
from stageline import layers


def main(folder):
    b = sl.Builder(seed=0)
    x, labels = b.input("images", "float32", ["batch", 1, 28, 28]), b.input("labels", "int64", ["batch"])
    for filters in (8, 16):
        x = layers.batch_norm(layers.conv2d(x, filters, 3, bias=False))
        x = layers.max_pool(layers.activate(x, "relu"))
    logits = layers.dense(layers.dropout(layers.flatten(x), 0.1), 10)
    model = b.model({"loss": sl.losses.cross_entropy(logits, labels), "logits": logits})
    optimizer = sl.optim.AdamW(sl.optim.cosine_decay(1e-2, steps=280, warmup=10), max_grad_norm=5)
    with sl.Session(model, loss="loss", optimizer=optimizer, outputs=["loss"]) as session:
        session.export_training(folder)


if __name__ == "__main__":
    main(*sys.argv[1:]) if len(sys.argv) == 2 else sys.exit(__doc__)
