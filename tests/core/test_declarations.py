"""Files whose declared shapes, names of sizes and annotations are not the whole truth, against ONNX Runtime."""

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper, numpy_helper
from oracles import assert_close, normal, parsed

import stageline as sl
from stageline.cli import main


def lenient_onnxruntime(model, feeds):
    """ONNX's checker would refuse these files, and ONNX Runtime runs them."""
    given = model.SerializeToString() if isinstance(model, onnx.ModelProto) else str(model)
    session = onnxruntime.InferenceSession(given)
    return dict(zip([x.name for x in session.get_outputs()], session.run(None, feeds), strict=True))


def edited_by_hand(first, axis, size, outputs_too):
    """Its inner tensors are still declared for the shape [1, 3, 2]."""
    text = f"""g (float[1, 3, 2] x) => (float[1, 3, 2] y, float[1, 3, 2] r)
        <float[2, 2] w = {{1, 2, 3, 4}}, float[2, 2] v = {{1, 0, 1, 1}}, float[1, 3, 2] h> {{
        h = {first}(x) a = MatMul(h, w) r = Relu(a) b = MatMul(r, v) y = Tanh(b) }}"""
    model = parsed(17, text)
    model.opset_import.add(domain="com.microsoft", version=1)
    model = onnx.shape_inference.infer_shapes(model)
    for value in [*model.graph.input, *(model.graph.output if outputs_too else ())]:
        setattr(value.type.tensor_type.shape.dim[axis], "dim_param" if isinstance(size, str) else "dim_value", size)
    return model


@pytest.mark.parametrize(
    ("first", "axis", "size", "outputs_too"),
    [
        ("Neg", 0, "N", True),
        ("Neg", 0, "N", False),
        ("Neg", 1, "T", False),
        ("Neg", 0, 5, False),
        ("com.microsoft.Gelu", 0, "N", True),
    ],
)
def test_stale_shapes_bind_neither_stages_nor_labels(first, axis, size, outputs_too, tmp_path):
    model, x = edited_by_hand(first, axis, size, outputs_too), normal(*[(5, 3, 2), (1, 5, 2)][axis], scale=0.1)
    expected, tensors = lenient_onnxruntime(model, {"x": x})["y"], {"x": x}
    for stage in sl.split(model, tmp_path, devices=2)["stages"]:
        tensors |= lenient_onnxruntime(tmp_path / stage["file"], {name: tensors[name] for name in stage["inputs"]})
    assert_close(tensors["y"], expected)
    with sl.Session(sl.with_loss(model, "mse", output="y"), backend="onnxruntime") as session:
        assert_close(session.run({"x": x, "labels": x})["loss"], ((expected - x) ** 2).mean())


def test_true_declarations_still_give_a_head_its_sizes():
    text = "g (float[N, 4, 3] x) => (float[N, 4, 3] y) { y = com.microsoft.Gelu(x) }"
    model, shapes = parsed(17, text), []
    model.opset_import.add(domain="com.microsoft", version=1)
    sl.with_loss(model, lambda b, tensors: shapes.append(tensors["y"].shape) or tensors["y"].sum())
    assert shapes == [("N", 4, 3)]


def two_inputs(first, second, body):
    model = parsed(17, f"g (float[A, A] a, float[A, A] b) => (float[?, ?] y) {{ y = {body} }}")
    for value, names in zip(model.graph.input, (first, second), strict=True):
        for size, name in zip(value.type.tensor_type.shape.dim, names, strict=True):
            size.dim_param = name
    return model


@pytest.mark.parametrize(
    ("first", "second"),
    [
        *(((name, name), (name, name)) for name in ("None", "-1", "N")),
        (("None", "width"), ("None", "other")),
        (("rows", "length"), ("other", "length")),
    ],
)
def test_sizes_of_one_name_may_differ_as_in_onnx_runtime(first, second):
    model, feeds = two_inputs(first, second, "MatMul(a, b)"), {"a": normal(1, 5), "b": normal(5, 3)}
    with sl.Session(model, backend="onnxruntime") as session:
        assert_close(session.run(feeds)["y"], lenient_onnxruntime(model, feeds)["y"])


@pytest.mark.parametrize(("shape", "message"), [((1, 5), "'batch' is 2 in 'a' but 1"), ((2, 4), "'length' is 5 in")])
def test_sizes_that_should_agree_are_named(shape, message):
    model = two_inputs(("batch", "length"), ("batch", "length"), "Add(a, b)")
    with sl.Session(model, backend="onnxruntime") as session, pytest.raises(sl.Error, match=message):
        session.run({"a": normal(2, 5), "b": normal(*shape)})


def configured(declared):
    """Each node lists its configurations in another order, and one is missing from the first node."""
    nodes = [helper.make_node("MatMul", [f"x{n}", f"w{n}"], [f"x{n + 1}"], name=f"n{n}") for n in range(4)]
    for n, node in enumerate(nodes):
        entries = [{"configuration_id": "two", "pipeline_stage": n // 2}] * (n > 0)
        entries += [{"configuration_id": "four", "pipeline_stage": n}]
        split = onnx.ShardingSpecProto(tensor_name=f"w{n}", device=[0, 1])
        split.sharded_dim.add(axis=n % 2).simple_sharding.add(num_shards=2)
        entries += [{"configuration_id": "wide", "sharding_spec": [split]}]
        for entry in entries[n % 3 :] + entries[: n % 3]:
            node.device_configurations.add(**entry)
    ends = [[helper.make_tensor_value_info(name, 1, [2, 4])] for name in ("x0", "x4")]
    weights = [numpy_helper.from_array(normal(4, 4, seed=n), f"w{n}") for n in range(4)]
    graph = helper.make_graph(nodes, "g", *ends, weights)
    model = helper.make_model(graph, ir_version=11, opset_imports=[helper.make_opsetid("", 21)])
    for name in declared:
        model.configuration.add(name=name, num_devices=4 if name == "four" else 2)
    return model


@pytest.mark.parametrize(
    ("declared", "devices", "meshes"),
    [(["two", "four", "wide"], 2, False), (["four", "wide", "two"], 4, False), (["wide", "two", "four"], 1, True)],
)
def test_the_first_device_configuration_is_followed_whole(declared, devices, meshes):
    model, x = configured(declared), normal(2, 4)
    for each in (model, sl.with_loss(model, "mse")):
        with sl.Session(each, outputs=["x4"], backend="onnxruntime") as session:
            assert_close(session.run({"x0": x})["x4"], np.linalg.multi_dot([x, *session.weights().values()]))
            assert len(session.report().devices) == devices
            assert ("Exchange" in session.passes()["shard"]) == meshes
            assert f"{declared[0]!r} is used" in " ".join(str(session.report()).split())


def listening(last):
    """As a voice detector: a window that 64 samples do not fill, and a state whose second axis is the batch."""
    text = f"""g (float[?, ?] audio, float[2, ?, 4] state) => (float[?, 4] y)
        <int64[1] one = {{1}}, int64 zero = {{0}}> {{
        row = Unsqueeze(audio, one) frames = Conv<strides = [128]>(row, window)
        heard = ReduceMax<axes = [2], keepdims = 0>(frames) past = Gather(state, zero)
        both = Concat<axis = 1>(heard, past) mixed = MatMul(both, mix) y = {last}(mixed) }}"""
    model = parsed(17, text)
    model.opset_import.add(domain="com.microsoft", version=1)
    arrays = {"window": normal(4, 1, 256), "mix": normal(8, 4)}
    model.graph.initializer.extend(numpy_helper.from_array(array, name) for name, array in arrays.items())
    return model


def inspected(model, path, capsys, *flags):
    onnx.save(model, path / "model.onnx")
    main(["inspect", str(path / "model.onnx"), *flags])
    return capsys.readouterr().out


def test_inspect_does_not_blame_the_model_for_its_own_guesses(tmp_path, capsys):
    assert "Nothing blocks training" in inspected(listening("Tanh"), tmp_path, capsys)
    said = inspected(listening("com.microsoft.Trilu"), tmp_path, capsys)
    assert "--shape audio=1,512 --shape state=2,1,4" in said and "no gradient" in said
    assert "Training is blocked" in inspected(listening("com.microsoft.Nonesuch"), tmp_path, capsys)
    unlike = ["--shape", "audio=1,512", "--shape", "state=2,3,4"]
    assert "Training is blocked" in inspected(listening("Tanh"), tmp_path, capsys, *unlike)


def test_inspect_says_so_if_it_cannot_guess(tmp_path, capsys):
    model = parsed(17, "g (float[N, T] x) => (float[N, 1] y) <float[5, 1] w = {1, 2, 3, 4, 5}> { y = MatMul(x, w) }")
    said = inspected(model, tmp_path, capsys)
    assert "not known" in said and "blocked" not in said
    assert "Nothing blocks training" in inspected(model, tmp_path, capsys, "--shape", "x=1,5")
