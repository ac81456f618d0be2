"""What exporters do to a model that harms training, and what becomes of it."""

import contextlib

import numpy as np
import onnx
import pytest
import torch
from oracles import BACKENDS, assert_all_close, assert_close, exported_mlp, normal, parsed, stock_onnxruntime, training
from torch import nn
from torch.nn import functional as F

import stageline as sl

pytestmark = [pytest.mark.timeout(120), pytest.mark.filterwarnings("ignore")]
exporters = pytest.mark.parametrize("dynamo", [True, False], ids=["dynamo", "torchscript"])


class Block(nn.Module):
    """Fresh, so its biases and gains are equal. It has a table that is expanded, a buffer and a padding row."""

    def __init__(self):
        super().__init__()
        self.words, self.start = nn.Embedding(9, 4, padding_idx=0), nn.Parameter(torch.randn(1, 1, 4))
        self.query, self.value = nn.Linear(4, 4), nn.Linear(4, 4, bias=False)
        self.first, self.second = nn.LayerNorm(4), nn.LayerNorm(4)

    def forward(self, ids):
        x = self.first(torch.cat([self.start.expand(2, 1, 4), self.words(ids)], 1))
        q = self.query(x)[:, None]
        x = F.scaled_dot_product_attention(q, q, self.value(x)[:, None], dropout_p=0.5 * self.training)
        return self.second(x).exp().mean()


def exported(module, x, path, dynamo, **options):
    torch.onnx.export(
        module, (x,), path, dynamo=dynamo, verbose=False, input_names=["x"], output_names=["loss"], **options
    )
    return path


@pytest.mark.slow
@exporters
def test_a_fresh_model_at_fixed_sizes_trains_as_in_pytorch_and_exports(dynamo, tmp_path):
    torch.manual_seed(0)
    module, ids = Block().eval(), torch.tensor([[1, 2, 3], [4, 2, 0 if dynamo else 5]])
    path = exported(module, ids, tmp_path / "block.onnx", dynamo)
    with pytest.warns(UserWarning, match="no dropout"):
        session = training(sl.with_lora(path, "value.weight", rank=1), trainable="*", freeze="*lora*", devices=2)
    assert "merged these with equal tensors" in str(session.report())
    optimizer = torch.optim.SGD(module.parameters(), 1.0)
    for _ in range(2):
        session.run({"x": ids})
        optimizer.zero_grad()
        module(ids).backward()
        optimizer.step()
    session.export(tmp_path / "tuned.onnx")
    assert_close(stock_onnxruntime(tmp_path / "tuned.onnx", {"x": ids.numpy()})["loss"], module(ids))
    assert_close(training(tmp_path / "tuned.onnx").run({"x": ids})["loss"], module(ids))


@exporters
@pytest.mark.sampled
def test_nameless_weights_answer_to_their_names_and_attention_drops(dynamo, tmp_path):
    torch.manual_seed(0)
    module, ids = Block(), torch.tensor([[1, 2, 3], [4, 2, 5]])
    mode = {} if dynamo else {"training": torch.onnx.TrainingMode.TRAINING}
    path = exported(module, ids, tmp_path / "block.onnx", dynamo, **mode)
    optimizer = sl.optim.SGD(0, groups={"value.*": {"lr": 0}})
    with sl.Session(path, loss="loss", optimizer=optimizer, trainable=["query.weight", "val*.weight"]) as session:
        first, second = (session.weights()[name] for name in session.report().trainable)
        for found, linear in ((first, module.query), (second, module.value)):
            assert any(np.array_equal(found, x) for x in (linear.weight.detach(), linear.weight.detach().T))
        assert len({float(session.run({"x": ids})["loss"]) for _ in range(3)}) == 3
        assert_close(session.evaluate(ids)["loss"], module.eval()(ids))


class Normalised(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Conv2d(2, 3, 2, bias=False), nn.BatchNorm2d(3, momentum=0.3), nn.Tanh(), nn.Conv2d(3, 1, 1))

    def forward(self, x):
        return super().forward(x).square().mean()


@exporters
def test_folded_batch_norm_is_warned_of(dynamo, tmp_path):
    path = exported(Normalised().eval(), torch.randn(2, 2, 3, 3), tmp_path / "model.onnx", dynamo)
    with pytest.warns(UserWarning, match="folded batch norm"):
        training(path)


@pytest.mark.parametrize(
    ("opset", "options"),
    [(20, {"backend": backend}) for backend in BACKENDS]
    + [(11, {"devices": 3}), (20, {"devices": 2, "recompute": True})],
    ids=str,
)
@pytest.mark.sampled
def test_running_statistics_follow_pytorchs(opset, options, tmp_path):
    torch.manual_seed(0)
    module, x = Normalised(), torch.randn(3, 2, 4, 2, 3, 3) + 1
    mode = {"training": torch.onnx.TrainingMode.TRAINING, "opset_version": opset}
    path = exported(module, x[0, 0], tmp_path / "model.onnx", False, **mode)
    optimizer = torch.optim.SGD(module.parameters(), 1.0)
    with training(path, accumulation=2, **options) as session:
        session.set_weights({name: module.state_dict()[name] for name in session.weights()})
        for batches in x:
            session.run({"x": batches})
            optimizer.zero_grad()
            (sum(map(module, batches)) / 2).backward()
            optimizer.step()
        session.run({"x": x[0] * np.nan})  # skipped, so it leaves no trace
        expected = {name: w for name, w in module.state_dict().items() if "tracked" not in name}
        assert_all_close(session.weights(), expected, 1e-4)
        assert not any("running" in name for name in session.report().trainable)
        session.export(tmp_path / "tuned.onnx")
        assert_close(session.evaluate(x[0, 0])["loss"], module.eval()(x[0, 0]), 1e-4)
    assert_close(stock_onnxruntime(tmp_path / "tuned.onnx", {"x": x[0, 0].numpy()})["loss"], module(x[0, 0]), 1e-4)


def test_two_equal_zero_biases_stay_two_parameters():
    text = """g (float[2] x) => (float loss) <float[2] a = {0, 0}, float[2] b = {0, 0}> {
        h = Add(x, a) s = Mul(h, h) y = Add(s, b) loss = ReduceSum<keepdims = 0>(y) }"""
    with training(parsed(18, text)) as session:
        session.run({"x": [1, 2]})
        assert {name: w.tolist() for name, w in session.weights().items()} == {"a": [-2, -4], "b": [-1, -1]}


def test_a_position_table_over_a_dynamic_batch_gets_every_rows_gradient_at_each_size():
    b = sl.Builder()
    x, table = b.input("x", "float32", ["batch", "length", 2]), b.weight("table", np.zeros((1, 6, 2), np.float32))
    model = b.model({"loss": (b.op.Expand(table[:, : b.op.Shape(x)[1]], b.op.Shape(x)) * x).sum()})
    expected = np.zeros((1, 6, 2))
    with training(model, devices=2) as session:
        for batch, length in [(1, 1), (2, 5), (3, 3)]:
            session.run({"x": normal(batch, length, 2)})
            expected[0, :length] -= normal(batch, length, 2).sum(0)
            assert_close(session.weights()["table"], expected)


def test_a_float_mask_crosses_from_a_frozen_stage_and_may_hide_a_whole_row():
    b = sl.Builder()
    x, seen = b.input("x", "float32", [2, 1, 3, 4]), b.input("seen", "bool", [2, 1, 1, 3])
    with b.place(0):
        h, mask = x @ b.weight("frozen", normal(4, 4)), b.op.Where(seen, 0.0, -np.inf)
    with b.place(1):
        q = h @ b.weight("w", normal(4, 4, seed=1) / 4)
        chances = b.op.Softmax(q @ h.swapaxes(2, 3) + mask)
        model = b.model({"loss": (b.op.Where(b.op.IsNaN(chances), 0, chances) @ h).sum()})
    visible, w = torch.tensor([[1, 1, 0], [0, 0, 0]]).bool()[:, None, None], torch.tensor(normal(4, 4, seed=1) / 4)
    h = torch.tensor(normal(2, 1, 3, 4) @ normal(4, 4))
    F.scaled_dot_product_attention(h @ w.requires_grad_(), h, h, visible, scale=1).sum().backward()
    with training(model, freeze="frozen") as session:
        session.run({"x": normal(2, 1, 3, 4), "seen": visible})
        assert_all_close(session.weights(), {"frozen": normal(4, 4), "w": w - w.grad})


@pytest.mark.parametrize("static", [False, True])
def test_a_quantised_model_gets_one_error_and_a_head_on_it_trains(static, tmp_path):
    from onnxruntime import quantization

    onnx.save(exported_mlp(17), tmp_path / "float.onnx")
    paths, samples = (tmp_path / "float.onnx", tmp_path / "int.onnx"), iter([{"x": normal(8, 4)}])
    if static:
        quantization.quantize_static(*paths, type("Reader", (), {"get_next": lambda _: next(samples, None)})())
    else:
        quantization.quantize_dynamic(*paths)
    with pytest.raises(sl.Error, match=r"(?s)quantised.*QuantizeLinear: '.*Train the float model"):
        training(sl.with_loss(paths[1], "mse"))
    headed = sl.with_loss(paths[1], lambda b, tensors: (tensors["y"] * b.weight("head", np.zeros(3, "f"))).sum())
    with training(headed, trainable="head") as session:
        session.run({"x": normal(2, 4)})
        assert_close(session.weights()["head"], -stock_onnxruntime(paths[1], {"x": normal(2, 4)})["y"].sum(0), 0.02)


@pytest.mark.parametrize(
    ("opset", "body"),
    [
        (7, "d, m = Dropout(x) y = Add(d, x)"),
        (9, "s = Constant<value = float[4] {1, 1, 2, 1.5}>() y = Upsample(x, s)"),
        (7, 'y = Upsample<mode = "linear", scales = [1.0, 1.0, 2.0, 2.0]>(x)'),
        (10, 's = Constant<value = float[4] {1, 1, 2, 1.5}>() y = Resize<mode = "linear">(x, s)'),
        (10, "s = Constant<value = float[4] {1, 1, 0.5, 1.7}>() y = Resize(x, s)"),
        (11, "y = Softmax<axis = 2>(x)"),
        (11, "y = LogSoftmax(x)"),
        (11, "y = Hardmax(x)"),
        (12, "g = Constant<value = float[4] {1, 2, 3, 4}>() y = LayerNormalization<axis = -1>(x, g, g)"),
        (8, "y = ImageScaler<scale = 2.0, bias = [1.0, 2.0]>(x)"),
        (
            8,
            """z = ReduceSum<axes = [1], keepdims = 0>(x) last, y = Scan<num_scan_inputs = 1, directions = [1], body =
            b (float[3, 4] s, float[3, 4] i) => (float[3, 4] t, float[3, 4] o) { t = Add(s, i) o = Mul(t, i) }>
            ("", z, x)""",
        ),
    ],
)
def test_old_operators_keep_their_meaning(opset, body):
    import onnxruntime

    model, x = parsed(opset, f"g (float[2, 2, 3, 4] x) => (float[a, b, c, d] y) {{ {body} }}"), normal(2, 2, 3, 4)
    expected = onnxruntime.InferenceSession(model.SerializeToString()).run(None, {"x": x})[0]
    assert_close(sl.Session(model).run({"x": x})["y"], expected)


class Tempered(nn.Linear):
    def __init__(self):
        super().__init__(3, 3)
        self.power, self.scale = nn.Parameter(torch.tensor([1.5, 2, 3])), nn.Parameter(torch.tensor(0.3))

    def forward(self, x):
        return (super().forward(x).abs() + 1).pow(self.power).mean() * self.scale.exp()


@exporters
@pytest.mark.sampled
def test_a_learnt_exponent_trains_and_a_folded_function_of_a_parameter_is_warned_of(dynamo, tmp_path):
    module, x = Tempered(), torch.randn(2, 3)
    path = exported(module, x, tmp_path / "model.onnx", dynamo)
    with pytest.warns(UserWarning, match="stored functions of 'scale'") if dynamo else contextlib.nullcontext():
        session = training(path)
    session.run({"x": x})
    module(x).backward()
    assert_close(session.weights()["power"], module.power - module.power.grad)


class Autoencoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.inward, self.gru = nn.Linear(4, 6), nn.GRU(6, 6, batch_first=True)
        self.start = nn.Parameter(torch.randn(1, 1, 6))

    def forward(self, x):
        h = self.gru(self.inward(x), self.start.expand(1, x.shape[0], 6).contiguous())[0]
        return (F.linear(h, self.inward.weight.T) - x).square().mean()


@exporters
@pytest.mark.sampled
def test_a_matrix_used_both_ways_and_a_learnt_first_state_are_one_weight_each(dynamo, tmp_path):
    torch.manual_seed(0)
    module, x = Autoencoder(), torch.randn(2, 5, 4)
    with training(exported(module, x, tmp_path / "model.onnx", dynamo)) as session:
        session.run({"x": x})
        session.export(tmp_path / "tuned.onnx")
    module(x).backward()
    torch.optim.SGD(module.parameters(), 1.0).step()
    assert_close(stock_onnxruntime(tmp_path / "tuned.onnx", {"x": x.numpy()})["loss"], module(x))


def test_channel_dropout_that_has_no_mode_is_warned_of(tmp_path):
    module = Normalised().append(nn.Dropout2d())
    with pytest.warns(UserWarning, match="will draw random numbers in evaluation"):
        training(exported(module, torch.randn(2, 2, 3, 3), tmp_path / "model.onnx", dynamo=True))
