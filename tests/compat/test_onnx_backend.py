"""The forms in which an `onnx.backend` is given its model and its inputs."""

import pytest
from oracles import assert_close, exported_mlp, normal, stock_onnxruntime

import stageline as sl
from stageline.compat import onnx_backend


def test_inputs_come_alone_in_order_or_by_name():
    model, x = exported_mlp(11), normal(2, 4)
    prepared = onnx_backend.prepare(model)
    for inputs in (x, [x], {"x": x}):
        assert_close(prepared.run(inputs)["y"], stock_onnxruntime(model, {"x": x})["y"])
    with pytest.raises(sl.Error, match="The feed 'x'"):
        prepared.run(None)


def test_a_path_is_no_model():
    with pytest.raises(sl.Error, match="takes an onnx.ModelProto"):
        onnx_backend.prepare("model.onnx")
