"""Reads MNIST's 10,000 test digits: 9,000 to train on, and 1,000 to hold out."""

import gzip
from pathlib import Path

import numpy as np


def load(folder):
    """Two (images, labels) pairs. The images are [count, 1, 28, 28], from 0 to 1."""

    def read(name, header):
        return np.frombuffer(gzip.decompress(Path(folder, name).read_bytes()), np.uint8, offset=header)

    images = read("t10k-images-idx3-ubyte.gz", 16).reshape(-1, 1, 28, 28) / np.float32(255)
    labels = read("t10k-labels-idx1-ubyte.gz", 8)
    return (images[:9000], labels[:9000]), (images[9000:], labels[9000:])
