"""`stageline train`: from any ONNX file and arrays to the tuned file."""
