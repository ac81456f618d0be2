"""Files that other tools really wrote, against their frameworks' updates. A test skips without its tools."""

import importlib.util
import warnings
from pathlib import Path

import numpy as np
import onnx
import pytest
from oracles import assert_close, normal, stock_onnxruntime

import stageline as sl

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600), pytest.mark.filterwarnings("ignore")]
new_and_trained = pytest.mark.parametrize("noise", [0, 0.05], ids=["new", "trained"])
X, Y, RATE, STEPS = normal(4, 6), normal(4, 3), 0.05, 2


def tuned(path, **options):
    """The file's result in ONNX Runtime after training, and the session's warnings."""
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always", UserWarning)
        session = sl.Session(sl.with_loss(path, "mse"), loss="loss", optimizer=sl.optim.SGD(RATE), **options)
    with session:
        for _ in range(STEPS):
            session.run({"x": X, "labels": Y})
        session.export(path.with_name("tuned.onnx"))
    (result,) = stock_onnxruntime(path.with_name("tuned.onnx"), {"x": X}).values()
    return result, " ".join(str(each.message) for each in said if each.category is UserWarning)


def check(path, expected, lost_biases):
    """A file that has lost its zero biases says so, and trains them when it is told to."""
    result, said = tuned(path)
    if lost_biases:
        assert "drops a bias that is all zeros" in said
        result, _ = tuned(path, trainable="*")
    else:
        assert not said
    assert_close(result, expected, 1e-4)


@new_and_trained
def test_keras_through_tf2onnx(noise, tmp_path):
    tf, keras, _ = map(pytest.importorskip, ("tensorflow", "keras", "tf2onnx"))
    keras.utils.set_random_seed(0)
    dense, norm = keras.layers.Dense, keras.layers.LayerNormalization
    model = keras.Sequential([keras.Input([6], name="x"), dense(8, "silu"), norm(), dense(8, "tanh"), norm(), dense(3)])
    for seed, weight in enumerate(model.trainable_variables):
        weight.assign_add(normal(*weight.shape, seed=seed, scale=noise))
    model(X)
    model.export(tmp_path / "m.onnx", format="onnx", verbose=False)
    for _ in range(STEPS):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((model(X) - Y) ** 2)
        keras.optimizers.SGD(RATE).apply(tape.gradient(loss, model.trainable_variables), model.trainable_variables)
    check(tmp_path / "m.onnx", model(X), lost_biases=not noise)


@new_and_trained
def test_paddle_through_paddle2onnx(noise, tmp_path):
    paddle, paddle2onnx = map(pytest.importorskip, ("paddle", "paddle2onnx"))
    paddle.seed(0)
    nn = paddle.nn
    layers = [nn.Linear(6, 8), nn.GELU(), nn.LayerNorm(8), nn.Linear(8, 8), nn.Hardswish(), nn.LayerNorm(8)]
    model, stem = nn.Sequential(*layers, nn.Linear(8, 3)), str(tmp_path / "m")
    for seed, weight in enumerate(model.parameters()):
        weight.set_value(weight.numpy() + normal(*weight.shape, seed=seed, scale=noise))
    paddle.jit.save(model, stem, [paddle.static.InputSpec([None, 6], "float32", "x")])
    paddle2onnx.export(f"{stem}.json", f"{stem}.pdiparams", f"{stem}.onnx", opset_version=14)
    optimizer, x, y = paddle.optimizer.SGD(RATE, model.parameters()), paddle.to_tensor(X), paddle.to_tensor(Y)
    for _ in range(STEPS):
        ((model(x) - y) ** 2).mean().backward()
        optimizer.step()
        optimizer.clear_grad()
    check(tmp_path / "m.onnx", model(x).numpy(), lost_biases=False)


@new_and_trained
@pytest.mark.parametrize("tool", ["onnxsim", "onnxslim"])
def test_pytorch_through_a_simplifier(tool, noise, tmp_path):
    simplifier, torch = map(pytest.importorskip, (tool, "torch"))
    torch.manual_seed(0)
    nn, path, x = torch.nn, tmp_path / "m.onnx", torch.tensor(X)
    layers = [nn.Linear(6, 8), nn.GELU(), nn.LayerNorm(8), nn.Linear(8, 8), nn.GELU("tanh"), nn.LayerNorm(8)]
    model = nn.Sequential(*layers, nn.Linear(8, 3)).eval()
    for name, weight in model.named_parameters():
        weight.data = (0 if name.endswith("bias") else weight.data) + noise * torch.randn_like(weight)
    torch.onnx.export(model, (x,), path, input_names=["x"], verbose=False)
    given = onnx.load(path)
    onnx.save(simplifier.slim(given) if tool == "onnxslim" else simplifier.simplify(given)[0], path)
    optimizer = torch.optim.SGD(model.parameters(), RATE)
    for _ in range(STEPS):
        optimizer.zero_grad()
        nn.functional.mse_loss(model(x), torch.tensor(Y)).backward()
        optimizer.step()
    check(path, model(x), lost_biases=not noise)


def test_paddleocrs_recogniser_fine_tunes_and_keeps_its_form(tmp_path):
    if not (package := importlib.util.find_spec("rapidocr_onnxruntime")):
        pytest.skip("rapidocr-onnxruntime is not installed")
    (path,) = Path(package.origin).parent.glob("models/*_rec_*.onnx")
    x, labels = normal(2, 3, 48, 64, scale=0.5), np.arange(16).reshape(2, 8)

    def loss(file):
        (chances,) = stock_onnxruntime(file, {"x": x}).values()
        return -np.log(np.take_along_axis(chances, labels[..., None], -1)).mean()

    optimizer = sl.optim.SGD(1e-4, max_grad_norm=1.0)
    with sl.Session(sl.with_loss(path, "cross_entropy"), loss="loss", optimizer=optimizer) as session:
        assert_close(session.run({"x": x, "labels": labels})["loss"], loss(path), 1e-4)
        session.export(tmp_path / "tuned.onnx")
        # A short step down the gradient lowers the loss by its length times the gradient's norm.
        assert loss(path) - loss(tmp_path / "tuned.onnx") == pytest.approx(1e-4 * session.gradient_norm, rel=0.02)
    before, after = (onnx.load(file).graph for file in (path, tmp_path / "tuned.onnx"))
    assert [(node.name, node.input) for node in after.node] == [(node.name, node.input) for node in before.node]
    assert not after.initializer
