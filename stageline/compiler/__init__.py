"""From an ONNX model to a `Plan`. `passes.PASSES` lists the way."""
