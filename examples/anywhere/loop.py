"""Trains any exported step with ONNX Runtime alone. The arrays are named as the step's feeds.

python examples/anywhere/loop.py FOLDER DATA.npz STATE.safetensors
"""

import json
import sys
from pathlib import Path

import numpy as np
import onnxruntime
from safetensors.numpy import save_file

folder, data, batch_size = Path(sys.argv[1]), dict(np.load(sys.argv[2])), 32
manifest = json.loads((folder / "manifest.json").read_text())
onnxruntime.set_default_logger_severity(3)  # or it remarks on each input that has a default
init, step = (onnxruntime.InferenceSession(folder / name) for name in ("init.onnx", "step.onnx"))

state = dict(zip(manifest["state"], init.run(list(manifest["state"]), {}), strict=True))
order = np.random.default_rng(0).permutation(len(next(iter(data.values()))))
for start in range(0, len(order), batch_size):
    rows = order[start : start + batch_size]
    feeds = {name: data[name][rows].astype(feed["type"]) for name, feed in manifest["feeds"].items()}
    loss, *new = step.run([manifest["loss"], *manifest["state"].values()], feeds | state)
    state = dict(zip(state, new, strict=True))
    print(f"update {state['stageline/step']}: loss {loss.item():.4f}")
save_file(state, sys.argv[3])
