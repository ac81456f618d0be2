"""From a graph of ours to the nodes that PopART has."""

from stageline.compat.popart.exporting.files import OPSET, export

__all__ = ["OPSET", "export"]
