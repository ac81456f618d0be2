"""Fine-tuning a finished ONNX model: attaching a loss and adapters, and training on arrays."""
