"""PopART's builder: its names, its storage and its annotations."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from oracles import assert_close, normal
from popart_programs import fed, opened, run

import stageline as sl
from stageline.compat import popart


def graph(b):
    return onnx.load_from_string(b.getModelProto()).graph


def test_names_and_queries():
    b = popart.Builder()
    x, y = b.addInputTensor("FLOAT16", [2, 3]), b.addInputTensor(popart.TensorInfo(np.float16, [3, 4]))
    w, steps = b.addInitializedInputTensor(np.ones(4, np.float16)), b.addInitializedInputTensor(np.array([1]), "steps")
    first, second = b.aiOnnx.matmul([x, y], "product"), b.aiOnnx.matmul([x, y], debugPrefix="again")
    with b.nameScope("a"), b.nameScope("b"):
        total, inner = b.aiOnnx.add([first, w], debugContext="sum"), b.createSubgraphBuilder().addUntypedInputTensor()
        flat = b.reshape_const(b.aiOnnx, [total], [-1])
    b.addOutputTensor(flat)
    b.setGraphName("mine")
    assert (x, y, w, inner) == ("input", "input/1", "init_input", "input/2")
    assert (first, second, total, flat) == ("MatMul:0", "MatMul:0/1", "a/b/Add:0", "a/b/Reshape:0")
    assert [node.name for node in graph(b).node[:3]] == ["product", "again", "a/b/sum"] and graph(b).name == "mine"
    assert (b.getInputTensorIds(), b.getOutputTensorIds(), b.getTrainableTensorIds()) == ([x, y, w, steps], [flat], [w])
    assert b.getValueTensorIds() == [first, second, total, "a/b/Constant:0"]
    assert (b.isInitializer(w), b.isInitializer(x)) == (True, False)
    assert (b.getTensorShape(flat), b.getTensorDtypeString(flat)) == ([8], "float16")


def test_a_model_is_opened_again_from_bytes_or_a_file(tmp_path):
    b = popart.Builder(opsets={"ai.onnx": 9})
    feeds = fed(b, normal(2, 3))
    y = b.aiGraphcore.scale(list(feeds), 2)
    b.saveModelProto(tmp_path / "model.onnx")
    for given in (b.getModelProto(), str(tmp_path / "model.onnx")):
        again = popart.Builder(given)
        z = again.aiGraphcore.scale([y], 3)
        assert (z, again.getTensorShape(z), again.aiOnnx.version) == ("Scale:0/1", [2, 3], 9)
        assert_close(run(opened(again, [z]), feeds)[z], normal(2, 3) * 6)
    with pytest.raises(popart.popart_exception, match="Failed to load"):
        popart.Builder(str(tmp_path / "absent.onnx"))


def test_the_first_use_fixes_the_opset():
    b = popart.Builder()
    assert b.aiOnnxOpset7.version == b.aiOnnx.version == 7 and b.aiGraphcoreOpset1.version == 1
    with pytest.raises(RuntimeError, match="Invalid opset 9"):
        b.aiOnnxOpset9  # noqa: B018
    assert not hasattr(b.aiOnnx, "erf") and popart.Builder().aiOnnx.version == 10
    with pytest.raises(ValueError, match="version: 12"):
        popart.Builder(opsets={"ai.onnx": 12})


def test_attributes_come_in_popart_s_order():
    b = popart.Builder()
    x, w = fed(b, normal(1, 4, 8, 8), normal(2, 2, 3, 3))
    assert b.getTensorShape(b.aiOnnx.conv([x, w, ""], [1, 1], 2, [3, 3], [1, 1, 1, 1], [2, 2], "name")) == [1, 2, 4, 4]
    assert list(map(b.getTensorShape, b.aiOnnx.split([x], 2, 1, [1, 3]))) == [[1, 1, 8, 8], [1, 3, 8, 8]]
    for call in (lambda: b.aiOnnx.add([x]), lambda: b.aiOnnx.relu(["absent"]), lambda: b.aiGraphcore.gelu(x)):
        with pytest.raises(popart.popart_exception):
            call()


@pytest.mark.parametrize("dtype", ["float32", "float16", "int8", "uint8", "int16", "uint16", "bool", "uint32", "int32"])
def test_storage_is_packed_and_any_session_reads_it(dtype):
    b, array = popart.Builder(), np.array([3, 0, 1, 100, 7]).astype(dtype)
    for name in (b.addInitializedInputTensor(array), b.aiOnnx.constant(array)):
        b.addOutputTensor(b.aiOnnx.cast([name], "FLOAT"))
    (tensor,) = graph(b).initializer
    words = {"float32": tensor.float_data, "uint32": tensor.uint64_data}.get(dtype, tensor.int32_data)
    content = np.array(words, {"float32": "f4", "uint32": "u8"}.get(dtype, "i4"))
    assert len(words) == (3 if dtype == "float16" else 5) and content.tobytes().startswith(array.tobytes())
    found = sl.Session(onnx.load_from_string(b.getModelProto())).run({})
    assert [x.tolist() for x in found.values()] == [array.astype(float).tolist()] * 2


def test_tensor_info():
    info = popart.TensorInfo(np.zeros((2, 3), np.uint32))
    assert (info.shape(), info.rank(), info.nelms(), info.nbytes(), info.dim(1)) == ([2, 3], 2, 6, 24, 3)
    assert (info.dataType(), info.data_type(), info.data_type_lcase()) == (popart.DataType.UINT32, "UINT32", "uint32")
    assert info == popart.TensorInfo("UINT32", [2, 3]) == popart.TensorInfo(popart.DataType.UINT32, (2, 3))


def test_node_attributes():
    b = popart.Builder()
    ids = set(b.aiOnnx.split(list(fed(b, normal(4))), 2))
    values = {
        "Int64": 1,
        "Int64Vector": [1, 2],
        "Float": 0.5,
        "FloatVector": [0.5],
        "String": "a",
        "StringVector": ["a"],
    }
    for kind, value in values.items():
        b.addNodeAttribute(kind, value, ids)
        assert getattr(b, f"get{kind}NodeAttribute")(kind, ids) == value
    b.removeNodeAttribute("Float", ids)
    assert not b.nodeHasAttribute("Float", ids) and set(values) - set(b.getAllNodeAttributeNames(ids)) == {"Float"}
    mistakes = {
        "already has attribute": lambda: b.addNodeAttribute("Int64", 2, ids),
        "Must specify all outputs": lambda: b.nodeHasAttribute("Int64", {min(ids)}),
        "is not a float": lambda: b.getFloatNodeAttribute("Int64", ids),
        "does not exist": lambda: b.removeNodeAttribute("Float", ids),
    }
    for message, mistake in mistakes.items():
        with pytest.raises(popart.popart_exception, match=message):
            mistake()


def annotations(b):
    attributes = (x for x in graph(b).node[-1].attribute if x.name != "__debug_info_id")
    return {x.name.removeprefix("__"): sl.ir.protos.attribute_value(x) for x in attributes}


def test_annotations_as_scopes_and_as_setters():
    b, location = popart.Builder(), popart.TensorLocation(popart.TensorStorage.OffChip)
    x, w = fed(b, normal(2, 2), normal(2, 2))
    shared = {"ipu_number": 1, "pipeline_stage": 2, "execution_phase": 3, "recompute_output_in_backward_pass": 2}
    shared["output_tensor_location"] = (1, 0, 0, 0)
    with (
        b.virtualGraph(0),
        b.virtualGraph(1),
        b.pipelineStage(2),
        b.executionPhase(3),
        b.recomputeOutput(popart.RecomputeType.Recompute),
        b.outputTensorLocation(location),
        b.schedulePriority(1.5),
        b.outlineAttributes({"k": "outer"}),
        b.outlineAttributes({"k": "inner", "l": "v"}),
    ):
        assert (b.getVirtualGraph(), b.getPipelineStage(), b.getExecutionPhase()) == (1, 2, 3) and b.hasPipelineStage()
        b.aiOnnx.matmul([x, w])
    assert annotations(b) == shared | {"schedule_priority": 1.5, "outline": ("k", "outer", "l", "v")}
    assert not (b.hasVirtualGraph() or b.hasPipelineStage() or b.hasExecutionPhase())

    y = b.aiOnnx.matmul([x, w])
    b.virtualGraph({y}, 1), b.pipelineStage(y, 2), b.executionPhase(y, 3), b.outputTensorLocation(y, location)
    b.recomputeOutputInBackwardPass(y), b.setAvailableMemoryProportion(y, 0.25), b.setPartialsType(y, "HALF")
    b.setSerializeMatMul({y}, "none"), b.setSerializeMatMul({y}, "reducing_dim", 2, True), b.excludePatterns(y, ["P"])
    b.setInplacePreferences(y, {"MatMulInplace": 2})
    serial = {"serialize_matmul_mode": "reducing_dim", "serialize_matmul_factor": 2, "serialize_matmul_precision": 1}
    hints = {"available_memory": 0.25, "partials_type": "HALF", "exclude_patterns": ("P",)}
    assert annotations(b).items() >= (shared | serial | hints).items()
    assert_close(run(opened(b, [y]), {x: normal(2, 2), w: np.eye(2)})[y], normal(2, 2))

    (kept,) = b.checkpointOutput([y])
    assert kept == "Identity:0" and annotations(b) == {"recompute_output_in_backward_pass": 1}
    for mistake in (
        lambda: b.setAvailableMemoryProportion(kept, 0),
        lambda: b.setPartialsType(kept, "HALF"),
        lambda: b.setSerializeMatMul({kept}, "rows"),
        b.getVirtualGraph,
    ):
        with pytest.raises(popart.popart_exception):
            mistake()


def test_a_custom_operator_runs_once_it_is_registered():
    b = popart.Builder()
    feeds = fed(b, normal(3))
    (y,) = b.customOp("Shifted", 1, "popart.tests", list(feeds), {"by": 2.0})
    with pytest.raises(popart.popart_exception, match="register_operator"):
        opened(b, [y])
    sl.register_operator("popart.tests.Shifted", lambda x, by: x + by)
    assert_close(run(opened(b, [y]), feeds)[y], normal(3) + 2)


@pytest.mark.slow
def test_a_program_runs_untouched_as_a_script_or_a_module(tmp_path):
    (tmp_path / "theirs.py").write_text(
        "import sys, popart\nprint(__name__, sys.argv[1:], popart.reservedAccl1Prefix(), 'torch' in sys.modules)"
    )
    start = [sys.executable, "-m", "stageline.compat"]
    settings = {
        "cwd": tmp_path,
        "capture_output": True,
        "text": True,
        "env": {"PYTHONPATH": str(Path(sl.__file__).parents[1])},
    }
    for words in (["theirs.py"], ["-m", "theirs"]):
        assert subprocess.run([*start, *words, "-x"], **settings).stdout == "__main__ ['-x'] Accl1___ False\n"
    assert "no file 'absent.py'" in subprocess.run([*start, "absent.py"], **settings).stderr
    assert subprocess.run([sys.executable, "theirs.py"], **settings).returncode  # nothing is installed under that name
