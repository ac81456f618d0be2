"""What `stageline export --popart` writes computes what ONNX Runtime makes of the original."""

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from popart_programs import opened, read, run
from transformers_in_small import FAMILIES, small

import stageline as sl
from stageline.cli import main
from stageline.compat import popart
from stageline.compat.popart.exporting import export
from stageline.frontend import modes
from stageline.models import bert, gpt, t5

pytestmark = pytest.mark.filterwarnings("error:Several IPUs")

PIPELINED = {"enablePipelining": True, "virtualGraphMode": popart.VirtualGraphMode.Manual}
SIZES = {"vocab_size": 101, "hidden_size": 32, "heads": 4, "layers": 2}
RANDOM = np.random.default_rng(0)


def stock(model, feeds):
    model = onnx.load(model) if not isinstance(model, onnx.ModelProto) else model
    session = onnxruntime.InferenceSession(model.SerializeToString())
    return dict(zip((x.name for x in session.get_outputs()), session.run(None, feeds), strict=True))


def checked(path):
    """The IPU of each stage of a well-formed file."""
    model = onnx.load(path)
    onnx.checker.check_model(model)
    assert {x.domain: x.version for x in model.opset_import} == {"": 11, "ai.graphcore": 1}
    assert not model.functions and not model.configuration
    edges = [*model.graph.input, *model.graph.output]
    assert all(dim.HasField("dim_value") for x in edges for dim in x.type.tensor_type.shape.dim)
    hints = [{x.name: x.i for x in node.attribute} for node in model.graph.node]
    places = sorted({(x["__pipeline_stage"], x["__ipu_number"]) for x in hints})
    assert [stage for stage, _ in places] == list(range(len(places)))
    return [ipu for _, ipu in places]


def agree(found, expected, tolerance=2e-5):
    assert found.keys() == expected.keys()
    for name, array in expected.items():
        np.testing.assert_allclose(found[name], array, rtol=tolerance, atol=tolerance, err_msg=name)


def tokens(shapes):
    def most(name):
        return 2 if any(x in name for x in ("type", "nsp_labels", "sequence", "mask")) else 7

    feeds = {name: RANDOM.integers(most(name), size=shape) for name, shape in shapes.items()}
    for name in (name for name in feeds if name in ("mlm_labels", "labels")):
        feeds[name][0, 0] = -100
    return feeds


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_training_graphs_keep_their_results_and_their_dropout(family, tmp_path):
    (model, shapes), path = small(family), tmp_path / "out.onnx"
    ipus = export(model, path, shapes=shapes, loss="loss", devices=2)
    assert checked(path) == ipus == [0, 1, 0]  # the head returns to the embeddings
    ops = {(node.domain, node.op_type) for node in onnx.load(path).graph.node}
    assert {("", "Dropout"), ("ai.graphcore", "Nll")} <= ops
    feeds = tokens(shapes)
    modes.switch_off_dropout(model.graph, feeds)
    expected = stock(model, feeds)
    agree(run(opened(str(path), list(expected), ipus=2, **PIPELINED), feeds), expected)


@pytest.mark.parametrize(
    "model",
    [
        lambda: bert.inference_model(bert.Config(**SIZES), heads=["mlm", "nsp", "squad"], devices=2),
        lambda: gpt.inference_model(gpt.Config(**SIZES), devices=2),
        lambda: t5.inference_model(t5.Config(decoder_layers=1, head_size=8, intermediate_size=40, **SIZES), devices=2),
    ],
    ids=FAMILIES,
)
@pytest.mark.sampled
def test_inference_graphs_keep_their_results_and_their_own_placement(model, tmp_path):
    model, path = model(), tmp_path / "out.onnx"
    feeds = tokens({x.name: (2, 6) for x in model.graph.input})
    export(model, path, shapes={name: x.shape for name, x in feeds.items()})
    assert checked(path) == [0, 1, 0]
    expected = stock(model, feeds)
    agree(run(opened(str(path), list(expected), ipus=2, **PIPELINED), feeds), expected)


@pytest.mark.slow
def test_an_exported_bert_trains_as_the_original(tmp_path):
    model = bert.pretraining_model(bert.Config(**SIZES, dropout=0, attention_dropout=0))
    feeds, path = tokens(small("bert")[1]), tmp_path / "out.onnx"
    export(model, path, shapes=small("bert")[1], loss="loss")
    with sl.Session(model, loss="loss", optimizer=sl.optim.SGD(0.1)) as original:
        original.run(feeds)
        expected = original.weights()
    session = opened(str(path), ["loss"], "loss")
    run(session, feeds)
    agree(read(session, *expected), expected)


def from_pytorch(module, x, path):
    torch.onnx.export(module.eval(), (x,), path, input_names=["x"], output_names=["y"], opset_version=20, dynamo=False)
    return {"x": x.numpy()}, {"y": module(x).detach().numpy()}


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_convolutional_network_runs_in_stock_onnx_runtime(tmp_path, capsys):
    nn, given, path = torch.nn, str(tmp_path / "in.onnx"), str(tmp_path / "out.onnx")
    layers = [nn.Conv2d(3, 8, 3), nn.Hardswish(), nn.BatchNorm2d(8), nn.Upsample(scale_factor=2), nn.Softmax(1)]
    layers += [nn.ReflectionPad2d(1), nn.Conv2d(8, 4, 3), nn.ReLU6(), nn.AvgPool2d(3), nn.Flatten(), nn.Linear(64, 5)]
    feeds, expected = from_pytorch(nn.Sequential(*layers), torch.randn(2, 3, 8, 8), given)
    assert main(["export", "--popart", given, "-o", path, "--devices", "2"]) == 0
    assert checked(path) == [0, 1] and "0, 1" in capsys.readouterr().out
    agree(stock(path, feeds), expected)
    agree(run(opened(path, ["y"], ipus=2, **PIPELINED), feeds), expected)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
def test_pytorchs_transformer_gets_graphcores_operators(tmp_path):
    layer = torch.nn.TransformerEncoderLayer(16, 2, 24, activation="gelu", batch_first=True)
    feeds, expected = from_pytorch(torch.nn.Sequential(layer), torch.randn(2, 5, 16), tmp_path / "in.onnx")
    export(tmp_path / "in.onnx", path := str(tmp_path / "out.onnx"))
    assert checked(path) == [0]
    assert {x.op_type for x in onnx.load(path).graph.node if x.domain} == {"GroupNormalization", "GeluErf"}
    agree(run(opened(path, ["y"]), feeds), expected)


CASES = {
    "comparisons": lambda x, n: (x >= 0.1) ^ (x <= -0.2) ^ (n >= 1),
    "integers": lambda x, n: (
        x.op.Clip(x.op.Max(n, 1) - x.op.Min(n, 2, n * n), -1, 0) + x.op.Relu(n.astype("int32")).astype("int64")
    ),
    "triangles": lambda x, n: x.op.Trilu(x, 1) - x.op.Trilu(x, upper=0),
    "slices": lambda x, n: x[::-1, 1:, -3::2] + x[:, :-1, 1:3],
    "reductions": lambda x, n: x.mean((0, 2)) + x.op.ReduceL2(x, [0, -1], keepdims=0) + x.max() + x.sum((0, 2)),
    "gathers": lambda x, n: x.op.GatherND(x, n[:, :, :1] - 1, batch_dims=1),
    "activations": lambda x, n: x.op.Mish(x) + x.op.Celu(x, alpha=0.5) + x**2 + x.op.LogSoftmax(x, axis=0),
    "einsum": lambda x, n: x.op.Einsum(x, x * x, equation="bij,bkj->kib"),
    "attention": lambda x, n: x.op.Attention(x, x, x, n[0, :, :3] > 0, q_num_heads=2, kv_num_heads=2),
    "sampling": lambda x, n: x.op.GridSample(x[None], x.op.AffineGrid(x[:1, :2, :3], [1, 2, 3, 3])),
    "norm": lambda x, n: x.op.RMSNormalization(x, np.float32([1, 2, 3, 4])),
    "hidden rows": lambda x, n: x.builder.attention(
        x, x, x, heads=2, bias=x.op.Where(n[:, None, :, :1] > 0, 0.0, -np.inf)
    ),
    "half floats": lambda x, n: x.astype("float16") + np.float16([1, 2, 3, 4]),
}


@pytest.mark.parametrize("case", CASES)
def test_newer_operators_and_forms_become_older_ones(case, tmp_path):
    b, path = sl.Builder(), tmp_path / "out.onnx"
    model = b.model({"y": CASES[case](b.input("x", "float32", [2, 3, 4]), b.input("n", "int64", [2, 3, 4]))})
    feeds = {"x": RANDOM.standard_normal((2, 3, 4), np.float32), "n": RANDOM.integers(3, size=(2, 3, 4))}
    export(model, path)
    assert checked(path) == [0]
    found, expected = stock(path, {x.name: feeds[x.name] for x in onnx.load(path).graph.input}), stock(model, feeds)
    agree(found, expected, 2e-3 if case == "half floats" else 2e-5)
    assert found["y"].dtype == expected["y"].dtype


@pytest.mark.parametrize(("dtype", "shape"), [("float16", (2, 3)), ("float32", (2, 3)), ("float32", (2, 4, 3))])
def test_dense_layers_keep_their_type_in_stock_onnx_runtime(dtype, shape, tmp_path):
    b, path = sl.Builder(), tmp_path / "out.onnx"
    model = b.model({"y": sl.layers.dense(b.input("x", dtype, shape), 5, "tanh") * 0.5})
    feeds = {"x": RANDOM.standard_normal(shape).astype(dtype)}
    export(model, path)
    assert "Cast" not in {node.op_type for node in onnx.load(path).graph.node}
    agree(stock(path, feeds), stock(model, feeds), 2e-3)


def test_batch_norm_goes_on_training(tmp_path):
    b, path, x = sl.Builder(), str(tmp_path / "out.onnx"), RANDOM.standard_normal((8, 3), np.float32)
    y = sl.layers.batch_norm(b.input("x", "float32", [8, 3]))
    export(b.model({"y": y, "loss": (y * y * y).sum()}), path, loss="loss")
    agree(run(opened(path, ["y"], "loss"), {"x": x}), {"y": (x - x.mean(0)) / np.sqrt(x.var(0) + 1e-5)})


def test_all_that_cannot_be_expressed_is_named_and_nothing_is_written(tmp_path, capsys):
    b, path = sl.Builder(), tmp_path / "out.onnx"
    x = b.input("x", "float32", [2, 2])
    outputs = [b.op.DFT(x[..., None], name="spectrum")[..., 0], b.op.NonZero(x)]
    outputs.append(b.op.ScatterElements(x, [[0, 0]], x[:1] + outputs[0][:1], reduction="add").reshape(-1))
    onnx.save(b.model(outputs), tmp_path / "in.onnx")
    path.write_text("before")
    assert main(["export", "--popart", str(tmp_path / "in.onnx"), "-o", str(path)]) == 1
    message = capsys.readouterr().err
    assert all(x in message for x in ("DFT (at spectrum)", "NonZero with a shape", "with reduction=add")), message
    assert path.read_text() == "before"


@pytest.mark.slow
def test_a_built_in_model_is_fitted_to_memory(tmp_path):
    sizes = ["--set", "vocab_size=50", "--length", "8", "--batch-size", "2", "--devices", "2", "--target", "ipu-mk2"]
    assert main(["export", "--popart", "bert-tiny", "-o", str(tmp_path / "out.onnx"), *sizes]) == 0
    assert checked(tmp_path / "out.onnx") == [0, 1, 0]
