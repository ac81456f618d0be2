"""Trains a PyTorch multi-layer perceptron on MNIST digits, over two devices.

python examples/mnist_pytorch.py FOLDER_WITH_THE_T10K_FILES
"""

import sys

import digits
import torch
from torch import nn

import stageline as sl
from stageline.compat.pytorch import copy_weights, from_module


def main(folder):
    train, held_out = digits.load(folder)
    torch.manual_seed(0)
    hidden = [layer for width in (784, 256) for layer in (nn.Linear(width, 256), nn.ReLU(), nn.Dropout(0.2))]
    module = nn.Sequential(nn.Flatten(), *hidden, nn.Linear(256, 10))
    model = sl.with_loss(from_module(module, train[0][:2], stages="4"), "cross_entropy", metrics="accuracy")

    optimizer = sl.optim.AdamW(sl.optim.linear_decay(3e-3, steps=8 * 141))
    with sl.Session(model, loss="loss", optimizer=optimizer, accumulation=4) as session:
        session.fit(train, epochs=8, batch_size=64, validation=held_out)
        print(session.report())
        copy_weights(session, module)

    accuracy = (module.eval()(torch.tensor(held_out[0])).argmax(1).numpy() == held_out[1]).mean()
    print(f"Back in PyTorch, the module gets {accuracy:.1%} of the held-out digits right.")
    return accuracy, session.report()


if __name__ == "__main__":
    main(*sys.argv[1:]) if len(sys.argv) == 2 else sys.exit(__doc__)
