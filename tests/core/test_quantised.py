"""Quantised products, beside ONNX Runtime, exact integers and PyTorch. The runtime's quantisers write the files."""

import numpy as np
import onnx
import pytest
import torch
from core.test_products import WIDTHS, width  # noqa: F401
from onnx import helper, numpy_helper
from oracles import assert_all_close, assert_close, normal, stock_onnxruntime, torch_weights, training

import stageline as sl

pytestmark = pytest.mark.timeout(300)

SIZES = [
    (1, 1, 1),
    (3, 70, 1100),
    (5, 17, 3),
    (6, 64, 513),
    (13, 197, 257),
    (1031, 33, 70),
    (4, 1100, 35),
    (40, 400, 1030),
]


def codes(random, dtype, *shape):
    """With runs of the extremes, on which a product of pairs of bytes would saturate."""
    limits = np.iinfo(dtype)
    drawn = random.integers(limits.min, limits.max + 1, shape)
    return np.where(random.random(shape) < 0.5, random.choice([limits.min, limits.max], shape), drawn).astype(dtype)


@pytest.mark.parametrize("compiler", [*WIDTHS.values(), *(f"{WIDTHS[x]} -DPLAIN_BYTES" for x in ("own", "AVX-512"))])
@pytest.mark.sampled
def test_integer_products_are_exact(compiler, monkeypatch):
    monkeypatch.setenv("CC", compiler)
    random, b, feeds, outputs, expected = np.random.default_rng(0), sl.Builder(), {}, {}, {}
    for number, (m, n, k) in enumerate(SIZES * 2):
        left, right = random.choice([np.int8, np.uint8], 2)
        x, w, zero = codes(random, left, 2, m, k), codes(random, right, k, n), codes(random, left)
        zeros, name = codes(random, right, *[n] * (number % 2)), f"{number} {m, n, k}"
        feeds[f"x{number}"], expected[name] = x, (x.astype(float) - zero) @ (w.astype(float) - zeros)
        outputs[name] = b.op.MatMulInteger(b.input(f"x{number}", x.dtype, [2, m, k]), w, zero, zeros)
    with sl.Session(b.model(outputs)) as session:
        assert_all_close(session.run(feeds), expected, 0)
        assert not session.report().fallbacks


def few_bits(random, n, k, bits, block, zeros):
    blocks = -(-k // block)
    arrays = {"codes": codes(random, np.uint8, n, blocks, block * bits // 8), "scales": normal(n, blocks)}
    if zeros == "packed":
        arrays["zeros"] = codes(random, np.uint8, n, -(-blocks * bits // 8))
    node = helper.make_node(
        "MatMulNBits", ["x", *arrays], ["y"], domain="com.microsoft", K=k, N=n, bits=bits, block_size=block
    )
    x, y = (
        helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, ["m", size]) for name, size in (("x", k), ("y", n))
    )
    graph = helper.make_graph([node], "g", [x], [y], [numpy_helper.from_array(a, name) for name, a in arrays.items()])
    imports = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, opset_imports=imports, ir_version=10)


def check_linear(model, k, rows, **options):
    """Its results and its gradient, by the matrix that ONNX Runtime shows when it is fed an identity."""
    matrix = stock_onnxruntime(model, {"x": np.eye(k, dtype=np.float32)})["y"].astype(float)

    def loss(b, tensors):
        dy = b.input("dy", "float32", ["m", matrix.shape[1]])
        return (tensors["y"] * dy).sum() + b.weight("w", np.zeros(1, np.float32)).sum()

    with training(sl.with_loss(model, loss), outputs=["y", sl.grad("x")], trainable="w", **options) as session:
        for m in rows:
            x, dy = normal(m, k), normal(m, matrix.shape[1], seed=1)
            found = session.run({"x": x, "dy": dy})
            assert_all_close(found, {"y": x @ matrix, sl.grad("x"): dy @ matrix.T})
        return session.report()


@pytest.mark.parametrize(("bits", "zeros"), [(4, "packed"), (4, None), (8, "packed"), (2, None)])
@pytest.mark.sampled
def test_few_bits(width, bits, zeros):  # noqa: F811
    random = np.random.default_rng(bits)
    for (m, n, k), block in zip(SIZES[1:], [16, 32, 64, 128] * 2, strict=False):
        report = check_linear(few_bits(random, n, k, bits, block, zeros), k, [m, 1, 9])
        assert not report.fallbacks


@pytest.mark.parametrize("backend", ["onnxruntime", "torch"])
def test_few_bits_on_other_backends(backend):
    check_linear(few_bits(np.random.default_rng(0), 9, 40, 4, 16, "packed"), 40, [3], backend=backend)


@pytest.mark.parametrize(
    ("dtype", "factors", "attrs", "turned"),
    [
        (np.int8, (), {}, False),
        (np.uint8, (1100,), {"axis": 1}, False),
        (np.int8, (75,), {"axis": 0}, True),
        (np.uint8, (1100,), {"axis": -1}, True),
        (np.int8, (4, 1100), {"axis": 0, "block_size": 20}, False),
        (np.int8, (75, 37), {"axis": 1, "block_size": 30}, True),
    ],
)
@pytest.mark.sampled
def test_dequantised_matrices_stay_packed(dtype, factors, attrs, turned):
    random, b, k = np.random.default_rng(0), sl.Builder(), 1100 if turned else 75
    w = b.op.DequantizeLinear(codes(random, dtype, 75, 1100), normal(*factors), codes(random, dtype, *factors), **attrs)
    model = b.model({"y": b.op.Gemm(b.input("x", "float32", ["m", k]), w, transB=int(turned))})
    assert not check_linear(model, k, [2, 20]).fallbacks
    with sl.Session(model) as session:
        session.run({"x": normal(2, k)})
        assert 75 * 1100 < session._shared.latest.devices[0].memory.constants < 2 * 75 * 1100


def test_a_dequantised_table_is_looked_up():
    b, table = sl.Builder(), codes(np.random.default_rng(0), np.int8, 100, 50)
    y = b.op.DequantizeLinear(table, normal(100), axis=0)[b.input("ids", "int64", [3])]
    assert_close(
        sl.Session(b.model({"y": y})).run({"ids": [4, 0, 99]})["y"], (table * normal(100)[:, None])[[4, 0, 99]]
    )


def test_rounding_is_onnx_runtimes():
    b = sl.Builder()
    x = b.input("x", "float32", [3, 5, 7])
    outputs = dict(zip("abc", b.op.DynamicQuantizeLinear(x), strict=True))
    outputs["d"] = b.op.QuantizeLinear(x, abs(normal(5)) / 50, np.int8([1, -3, 0, 127, -128]))
    outputs["e"] = b.op.DequantizeLinear(b.op.QuantizeLinear(x, np.float32(0.5)), np.float32(2))
    with sl.Session(model := b.model(outputs)) as session:
        for feed in (normal(3, 5, 7), abs(normal(3, 5, 7)), np.zeros((3, 5, 7), "f"), np.arange(105, dtype="f") / 4):
            feeds = {"x": feed.reshape(3, 5, 7)}
            assert_all_close(session.run(feeds), stock_onnxruntime(model, feeds), 0)
        assert not session.report().fallbacks


FIRST, SECOND, BIAS = normal(96, 80, scale=0.1), normal(80, 64, scale=0.1), normal(80, scale=0.1)
DATA = {"x": normal(32, 96), "labels": normal(32, 64, scale=0.3)}


def quantised_file(how, folder):
    from onnxruntime import InferenceSession, SessionOptions, quantization
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    b = sl.Builder(opset=17 if how != "4 bits, standard" else 21)
    h = b.op.MatMul(b.input("x", "float32", ["batch", 96]), b.weight("first.weight", FIRST)) + b.weight(
        "first.bias", BIAS
    )
    model, path = b.model({"y": b.op.Tanh(h) @ b.weight("second.weight", SECOND)}), folder / "quantised.onnx"
    onnx.save(model, plain := folder / "float.onnx")
    if how == "static":
        samples = iter([{"x": 1.3 * DATA["x"]}])  # wide enough that nothing is clipped
        quantization.quantize_static(plain, path, type("Reader", (), {"get_next": lambda _: next(samples, None)})())
    elif how.startswith("dynamic"):
        quantization.quantize_dynamic(plain, path, per_channel=True, reduce_range=True)
    else:
        form = quantization.QuantFormat.QDQ if "standard" in how else quantization.QuantFormat.QOperator
        (quantiser := MatMulNBitsQuantizer(model, block_size=16, quant_format=form)).process()
        onnx.save(quantiser.model.model, path)
    if how == "dynamic, fused":
        options = SessionOptions()
        options.optimized_model_filepath = str(folder / "fused.onnx")
        InferenceSession(path, options)
        return folder / "fused.onnx"
    return path


def unfused(path, feeds):
    """Fusing would round activations that the file leaves as floats."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(path, options).run(None, feeds)[0]


@pytest.mark.parametrize("how", ["dynamic", "dynamic, fused", "static", "4 bits", "4 bits, standard"])
@pytest.mark.parametrize("devices", [1, 2])
def test_lora_trains_on_the_file_and_is_exported_beside_its_codes(how, devices, tmp_path):
    path, x = quantised_file(how, tmp_path), {"x": DATA["x"]}
    with sl.Session(path) as session:
        assert_close(session.run(x)["y"], unfused(path, x), 0.02)  # one rounding may fall the other way
        assert not session.report().fallbacks
    model = sl.with_loss(sl.with_lora(path, "*.weight", rank=4, alpha=8), "mse")
    with sl.Session(model, loss="loss", optimizer=sl.optim.SGD(1), devices=devices, outputs=["loss", "y"]) as session:
        session.run(DATA)
        weights = {name.split(".")[0] + name[-5:]: w for name, w in torch_weights(session).items() if "lora" in name}
        first = session.run(DATA)["loss"]
        changes = {name.split(".")[0] + name[-5:]: w for name, w in session.weights().items() if "lora" in name}

        # Straight through the rounding, the gradient is nearly the float model's.
        def layer(h, name, matrix):
            return h @ (torch.tensor(matrix) + 2 * weights[f"{name}_left"] @ weights[f"{name}right"])

        y = layer(torch.tanh(layer(torch.tensor(DATA["x"]), "first", FIRST) + torch.tensor(BIAS)), "second", SECOND)
        torch.nn.functional.mse_loss(y, torch.tensor(DATA["labels"])).backward()
        assert len(weights) == 4
        for name, w in weights.items():
            found, expected = (w.detach().numpy() - changes[name]).ravel(), w.grad.numpy().ravel()
            assert np.linalg.norm(found - expected) < (0.25 if "4" in how else 0.05) * np.linalg.norm(expected), name

        assert [session.run(DATA)["loss"] for _ in range(40)][-1] < 0.8 * first
        session.export(tuned := tmp_path / "tuned.onnx")
        assert_close(unfused(tuned, x), session.run(DATA)["y"], 0.02)
    before, after = (
        {t.name: numpy_helper.to_array(t) for t in onnx.load(each).graph.initializer} for each in (path, tuned)
    )
    assert all(np.array_equal(after[name], x) for name, x in before.items()) and len(after) == len(before) + 4


@pytest.mark.parametrize("how", ["dynamic", "4 bits"])
def test_an_export_takes_adapters_again(how, tmp_path):
    path, losses = quantised_file(how, tmp_path), []
    for round_ in range(2):
        with training(sl.with_loss(sl.with_lora(path, "first.weight"), "mse")) as session:
            losses += [session.run(DATA)["loss"] for _ in range(10)]
            assert len(session.report().trainable) == 2
            session.export(path := tmp_path / f"{round_}.onnx")
    assert losses[0] > losses[9] > losses[10] > ((unfused(path, {"x": DATA["x"]}) - DATA["labels"]) ** 2).mean()


def test_the_gradient_of_rounding_is_pytorchs():
    b, w, factors = sl.Builder(), torch.tensor(normal(200), requires_grad=True), (np.float32(0.01), np.int8(-20))
    y = b.op.DequantizeLinear(b.op.QuantizeLinear(b.weight("w", normal(200)), *factors), *factors)
    (torch.fake_quantize_per_tensor_affine(w, 0.01, -20, -128, 127) ** 2).sum().backward()
    with training(b.model({"loss": (y * y).sum()}), trainable="w") as session:
        session.run({})
        assert_close(normal(200) - session.weights()["w"], w.grad)


def test_a_gradient_never_stops_in_integers_without_a_word():
    b = sl.Builder()
    h = b.input("x", "float32", [2, 4]) * b.weight("w", normal(4))
    through = b.op.QuantizeLinear(h, np.float32(0.1)).T
    loss = (b.op.DequantizeLinear(through, np.float32(0.1)).T + h).sum()
    with pytest.raises(sl.Error, match=r"(?s)quantised.*QuantizeLinear"):
        training(b.model({"loss": loss}), trainable="w").run({"x": normal(2, 4)})


@pytest.mark.slow
def test_the_published_quantised_encoder(hub):
    folder = hub("Xenova/all-MiniLM-L6-v2", ["onnx/model.onnx", "onnx/model_quantized.onnx"]) / "onnx"
    path = folder / "model_quantized.onnx"
    mask = (np.arange(24) < np.array([[24], [5], [13]])).astype(int)
    feeds = {"input_ids": np.random.default_rng(0).integers(2000, 9000, mask.shape) * mask, "attention_mask": mask}
    feeds["token_type_ids"] = 0 * mask
    exact = stock_onnxruntime(onnx.load(folder / "model.onnx"), feeds)["last_hidden_state"]
    theirs = np.linalg.norm((unfused(path, feeds) - exact)[mask > 0])
    for padding in (None, "skip"):
        with sl.Session(path, padding=padding) as session:
            assert np.linalg.norm((session.run(feeds)["last_hidden_state"] - exact)[mask > 0]) < 1.2 * theirs
            assert not session.report().fallbacks and (session.report().padding == "skipped") == bool(padding)
