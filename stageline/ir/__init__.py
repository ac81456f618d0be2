"""The graph that every layer shares: its types, our own operators, annotations, printing and errors."""

import os

from stageline.ir.machine import hold_libraries_to_quota

# ONNX Runtime reads this once, as it loads, and otherwise sends telemetry.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
hold_libraries_to_quota()
