"""From an ONNX model to a `Plan`. `passes.py` lists the way."""
