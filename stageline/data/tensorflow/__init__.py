"""Reads TensorFlow's checkpoints, frozen graphs and SavedModels without TensorFlow."""

from stageline.data.tensorflow.locate import read_tensors

__all__ = ["read_tensors"]
