"""Dividing each stage's tensors and work between the shards of its mesh."""
