"""Any family's weights: in from where they are published, and out to ONNX or to transformers."""
