import functools

import pytest


@pytest.fixture(autouse=True, scope="package")
def one_table_of_operators():
    """PyTorch's exporter builds the same table for each export, which is most of the time that a small one takes."""
    from torch.onnx._internal.exporter._registration import ONNXRegistry

    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(ONNXRegistry, "from_torchlib", staticmethod(functools.cache(ONNXRegistry.from_torchlib)))
        yield
