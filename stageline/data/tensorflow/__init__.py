"""Reads TensorFlow's checkpoints, frozen graphs and SavedModels without TensorFlow."""

from stageline.data.tensorflow.locate import find_model, read_tensors

__all__ = ["find_model", "read_tensors"]
