import runpy
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.mark.slow
@pytest.mark.parametrize(("name", "least"), [("mnist_pytorch", 0.93), ("mnist_layers", 0.96)])
def test_digits_are_learnt_on_two_devices(name, least, shared, monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    accuracy, report = runpy.run_path(str(EXAMPLES / f"{name}.py"))["main"](shared("mnist"))
    assert accuracy >= least and len(report.devices) == 2
