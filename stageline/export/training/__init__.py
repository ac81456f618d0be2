"""A training step, or a model's gradients, as standard ONNX that any runtime runs."""
