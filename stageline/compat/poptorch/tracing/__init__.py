"""From a module and the arguments of one call to an ONNX model."""
