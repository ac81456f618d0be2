"""Checks of any ONNX file: what blocks its training, its gradients, and a layout against one device."""
