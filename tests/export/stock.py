"""Running an exported training step on ONNX Runtime alone, beside the session that it came from."""

import json

import numpy as np
import onnx
import onnxruntime
from oracles import assert_close


def opened(path):
    onnx.checker.check_model(str(path), full_check=True)
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    return onnxruntime.InferenceSession(str(path), options, ["CPUExecutionProvider"])


def by_name(session, feeds):
    return dict(zip([x.name for x in session.get_outputs()], session.run(None, feeds), strict=True))


class Stock:
    def __init__(self, folder):
        self.manifest = json.loads((folder / "manifest.json").read_text())
        self.step, self.model = opened(folder / "step.onnx"), opened(folder / "predict.onnx")
        self.state = by_name(opened(folder / "init.onnx"), {})
        for name in ("init", "step", "predict"):
            assert [x.domain for x in onnx.load(folder / f"{name}.onnx", load_external_data=False).opset_import] == [""]

    def run(self, feeds, **hyperparameters):
        given = {name: np.asarray(feeds[name]) for name in self.manifest["feeds"]}
        results = by_name(self.step, given | self.state | {name: np.array(x) for name, x in hyperparameters.items()})
        self.state = {name: results[new] for name, new in self.manifest["state"].items()}
        return results

    def predict(self, feeds):
        wanted = self.manifest["predict"]
        given = {name: np.asarray(feeds[name]) for name in wanted["feeds"]}
        return by_name(self.model, given | {name: self.state[name] for name in wanted["state"]})


def follow(session, folder, batches, tolerance=1e-5, **options):
    """Exports, and trains both. Each update's outputs agree, and at the end so do the weights."""
    session.export_training(folder, **options)
    stock, first = Stock(folder), session.weights()
    for feeds in batches:
        expected, found = session.run(feeds), stock.run(feeds)
        for name, array in expected.items():
            assert_close(found[name], array, tolerance, name)
        assert_close(found[stock.manifest["gradient_norm"]], np.float32(session.gradient_norm), 10 * tolerance)
    last = session.weights()
    assert any((last[name] != first[name]).any() for name in last)
    for name, array in last.items():
        assert_close(stock.state.get(name, first[name]), array, tolerance, name)
    assert (stock.state["stageline/step"], stock.state["stageline/skipped"]) == (session.step, session.skipped)
    return stock
