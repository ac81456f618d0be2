"""`stageline plan` and `stageline verify`, their targets and their reports."""

import json
import tracemalloc
from html.parser import HTMLParser

import numpy as np
import onnx
import pytest
from oracles import chain, exported_mlp, mlp, normal, parsed

import stageline as sl
from stageline.backends.native import expressions
from stageline.cli import main
from stageline.compiler.targets import read_target
from stageline.compiler.training import recompute, updates
from stageline.ops.tables import GRADIENTS
from stageline.runtime import calibration

pytestmark = pytest.mark.timeout(200)


@pytest.fixture
def saved(tmp_path):
    def save(model):
        onnx.save(model, path := tmp_path / "a model.onnx")
        return path

    return save


@pytest.fixture
def command(capsys):
    def run(*words, fails=False):
        assert main(list(map(str, words))) == fails, capsys.readouterr()
        return capsys.readouterr()[fails]

    return run


@pytest.mark.slow
def test_the_plan_is_the_sessions(saved, command):
    path = saved(chain([64] * 9, batch=256))
    shown = json.loads(
        command("plan", path, "--loss", "loss", "--devices", 2, "--memory", "1.3MB", "--accumulation", 4, "--json")
    )
    options = {"devices": 2, "memory": "1.3MB", "accumulation": 4}
    report = sl.Session(path, loss="loss", optimizer=sl.optim.AdamW(), **options).report()
    assert shown["step_seconds"] == report.step_seconds > 0
    assert [device["peak_bytes"] for device in shown["devices"]] == [device.peak_bytes for device in report.devices]
    assert all(sum(device["memory"].values()) == device["peak_bytes"] <= 1.3e6 for device in shown["devices"])


def test_a_file_with_no_loss_is_planned_for_inference_or_given_one(saved, command):
    path = saved(exported_mlp(13))
    inferring, training = (
        json.loads(command("plan", path, "--batch-size", 64, "--json", *more))["devices"][0]["memory"]
        for more in ([], ["--loss", "cross_entropy", "--optimizer", "Adam"])
    )
    assert (inferring["weights"], inferring["gradients"], training["optimizer"]) == (38 * 4, 0, 2 * 38 * 4)


@pytest.mark.slow
def test_a_built_in_model_is_planned_without_its_weights(command):
    tracemalloc.start()
    text = command("plan", "gpt-small", "--set", "layers=2", "--set", "hidden_size=6144", "--target", "h100", "--json")
    held = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    parameters = (50257 + 1024 + 2) * 6144 + 2 * (12 * 6144**2 + 13 * 6144)
    assert json.loads(text)["devices"][0]["memory"]["weights"] == 4 * parameters > 50 * held


@pytest.mark.slow
@pytest.mark.parametrize("name", ["bert-tiny", "t5-tiny"])
def test_figures_for_other_hardware_are_marked_as_estimates(name, command, tmp_path):
    page, trace = tmp_path / "plan.html", tmp_path / "trace.json"
    text = command("plan", name, "--devices", 2, "--target", "ipu-mk1", "--report", page, "--trace", trace)
    for shown in (text, page.read_text(), trace.read_text()):
        assert "(estimate" in shown or "ipu-mk1: estimate" in shown
    assert "of 318.8 MB" in text


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(text)

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))

    def handle_data(self, data):
        self.text += data


def test_a_profiled_run_writes_a_page_and_a_trace_in_which_names_stay_text(saved, command, tmp_path):
    name, b = '<script>alert("x")</script>', sl.Builder()
    x = b.input("x", "float32", [64, 64])
    for number in range(4):
        x = b.op.Tanh(x @ b.weight(f"{name}{number}", normal(64, 64)), name=f"<img src=x{number}>")
    layout = ["--loss", "loss", "--devices", 2, "--accumulation", 3, "--profile", "--json"]
    shown = json.loads(command("plan", saved(b.model({"loss": x.mean()})), *layout, "--report", tmp_path / "p.html"))
    assert 0 < sum(layer["measured_seconds"] for layer in shown["layers"]) * 3 < 2 * shown["measured_seconds"]

    page = Page((tmp_path / "p.html").read_text())
    assert not [tag for tag, attrs in page.tags if tag in ("script", "img", "link") or {"src", "href"} & set(attrs)]
    assert "<script>alert" in page.text and "Measured on this machine" in page.text
    assert sum(tag == "rect" and attrs["class"] == "forward" for tag, attrs in page.tags) == 2 * 2 * 3

    events = [x for x in json.loads((tmp_path / "p.trace.json").read_text())["traceEvents"] if x["ph"] == "X"]
    runs = [x for x in events if x["pid"] == 2 and x["cat"] != "kernel"]
    assert sorted(x["name"] for x in runs) == sorted(x["name"] for x in events if x["pid"] == 1)
    for kernel in (x for x in events if x["cat"] == "kernel"):
        around = [x for x in runs if x["tid"] == kernel["tid"] and x["ts"] <= kernel["ts"] <= x["ts"] + x["dur"]]
        assert around[-1]["name"].startswith("run ")


@pytest.mark.slow
@pytest.mark.calibrates
def test_the_cpu_is_measured_once_and_a_damaged_file_is_replaced(monkeypatch, tmp_path):
    monkeypatch.setattr(calibration, "_file", lambda: tmp_path / "cpu.json")
    (tmp_path / "cpu.json").write_text('[{"float32": "fast"')
    assert sl.Session(mlp()).report().estimate
    first = sl.plan(mlp())
    monkeypatch.setattr(calibration, "calibrate", None)
    assert not first.estimate
    assert sl.plan(mlp()).step_seconds == sl.Session(mlp()).report().step_seconds == first.step_seconds


def test_prices_are_recovered_from_kernels_times():
    random, typical = np.random.default_rng(0), calibration.TYPICAL_PRICES
    prices = {kind: price * random.uniform(0.5, 4) for kind, price in typical.items()}
    works = [
        {kind: random.random() * 1e-3 / typical[kind] for kind in random.choice([*typical], 3)} for _ in range(400)
    ]
    samples = [(work, sum(amount * prices[kind] for kind, amount in work.items())) for work in works]
    assert calibration._fitted(samples, typical) == pytest.approx(prices, rel=0.1, abs=0)


def test_a_target_file_changes_a_known_chip(tmp_path):
    def seconds(**figures):
        (tmp_path / "mine.json").write_text(json.dumps({"like": "h100", **figures}), "utf-16")
        return sl.plan(chain([1024] * 3, batch=65536), target=tmp_path / "mine.json").step_seconds

    assert seconds() == sl.plan(chain([1024] * 3, batch=65536), target="h100").step_seconds
    assert seconds(arithmetic={"float32": "33.5e12"}, bandwidth="1.675TB/s") == pytest.approx(2 * seconds(), rel=0.4)


def test_a_target_file_may_spell_its_counts_loosely(tmp_path):
    devices = [{"like": "h100", "count": count} for count in (2.0, "1")]
    (tmp_path / "mine.json").write_text(json.dumps({"version": "1", "name": None, "devices": devices}))
    target = read_target(tmp_path / "mine.json")
    assert (target.name, target.most) == ("mine", 3)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("{", "is not JSON"),
        ("[]", "must be a JSON object"),
        ('{"version": 2}', "The version is 2"),
        ('{"like": "ipu-mk3"}', "no chip named 'ipu-mk3'"),
        ('{"like": "h100", "memroy": 1}', "Did you mean 'memory'"),
        ('{"like": "h100", "latency": -1}', "latency must be a number"),
        ('{"arithmetic": 1e12, "link": 1e9}', "lacks bandwidth"),
        ('{"like": "h100", "count": 1.5}', "count must be a whole number"),
        ('{"like": "h100", "latency": 1e308}', "A step would never end"),
        ('{"devices": []}', "at least one entry"),
        ('{"like": "h100", "count": 1}', "needs 2 devices, and the target 'mine' has 1"),
    ],
)
def test_a_bad_target_is_refused(content, message, tmp_path):
    (tmp_path / "mine.json").write_text(content)
    with pytest.raises(sl.Error, match=message):
        sl.plan(mlp(), devices=2, target=tmp_path / "mine.json")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["bert-larg"], "Did you mean 'bert-large'"),
        (["bert-tiny", "--target", "ipu"], "no target or file named 'ipu'"),
        (["bert-tiny", "--devices", "two"], "must be a whole number"),
        (["bert-tiny", "--set", "layer=3"], "Did you mean 'layers'"),
        (["bert-tiny", "--length", "9999"], "has 512 positions"),
        (["bert-tiny", "--shape", "input_ids=1,9999"], "has 512 positions"),
        (["bert-tiny", "--inference", "--loss", "loss"], "contradict each other"),
        (["bert-tiny", "--checkpoint", "*", "--recompute", "false"], "contradict each other"),
        (["bert-tiny", "--offload", "none", "--offload", "optimizer"], "contradict each other"),
        (["bert-tiny", "-o", "plan", "--report", "./plan"], "each need a file of their own"),
        (["bert-tiny", "--checkpoint", "nothing*"], "no tensor to keep"),
        (["bert-tiny", "--memory", "1MB"], "The smallest budget that would fit is"),
    ],
)
@pytest.mark.sampled
def test_mistakes_get_one_message(words, message, command):
    assert message in command("plan", *words, fails=True)


def test_one_shape_of_a_built_in_model_settles_the_others(command):
    expected = command("plan", "bert-tiny", "--batch-size", 4, "--length", 32, "--json")
    assert command("plan", "bert-tiny", "--shape", "input_ids=4,32", "--json") == expected


@pytest.mark.slow
def test_a_sound_layout_is_verified(saved, command, tmp_path):
    path, layout = saved(mlp(batch="n", dropout=0.3)), ["--devices", 3, "--accumulation", 4, "--recompute"]
    np.savez(tmp_path / "data.npz", x=normal(50, 8), y=np.arange(50) % 8)
    assert "update agrees" in command(
        "verify", path, tmp_path / "data.npz", "--loss", "loss", "--batch-size", 4, *layout
    )
    assert "Every output agrees" in command("verify", path, *layout)
    tiny = ["--set", "vocab_size=99", "--length", 16, "--schedule", "zero-bubble"]
    assert "update agrees" in command("verify", "bert-tiny", *tiny, *layout)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_verify_raises_no_alarm_over_half_floats(dtype):
    b = sl.Builder()
    y = b.input("x", "float32", [256, 8]).astype(dtype)
    for number in range(2):
        y = b.op.Gelu(y @ b.weight(f"w{number}", normal(8, 8, seed=number).astype(dtype)))
    model = b.model({"y": y, "loss": (y * y).astype("float32").mean()})
    assert sl.verify(model, loss="loss", devices=2, tolerance=1e-5) is None


def test_verify_takes_a_scalar_and_the_rank_from_the_data():
    model = parsed(23, "g (float[] x, float t) => (float[] y) { z = Mul(x, t)  y = Sqrt(z) }")
    assert sl.verify(model, {"x": np.ones((5, 3), np.float32), "t": 2.0}) is None
    with pytest.raises(sl.Error, match="y is NaN"):
        sl.verify(model, {"x": np.ones((5, 3), np.float32), "t": -2.0})


def test_verify_names_the_first_tensor_that_a_faulty_kernel_touches(monkeypatch, saved, command):
    monkeypatch.setitem(expressions.EXPRESSIONS, "Erf", ("f", "0.9f * erf_{T}({0})"))
    assert "differs is 'Gelu'" in command("verify", saved(mlp()), "--loss", "loss", "--devices", 2, fails=True)


def test_verify_names_a_gradient_or_an_update_that_goes_wrong_in_one_stage(monkeypatch):
    model, rule = chain([8] * 4, stages=[0, 1, 1]), GRADIENTS["Tanh"]
    with monkeypatch.context() as patch:
        patch.setitem(GRADIENTS, "Tanh", lambda dy, y, x: rule(dy, y, x) * (1 + y.value.producer.stage))
        assert sl.verify(model, loss="loss").tensor == "'Gradient___MatMul_2'"
    gradient = updates._Update.gradient
    monkeypatch.setattr(updates._Update, "gradient", lambda self, name: gradient(self, name) * len(self.owned))
    assert sl.verify(model, loss="loss").tensor == "the update of 'w0'"


def test_verify_sees_a_factor_that_clipping_hides(monkeypatch):
    b = sl.Builder()
    x = b.input("x", "float32", [16, 8])
    for stage in range(2):
        with b.place(stage):
            x = x @ b.weight(f"w{stage}", normal(8, 8, seed=stage))
    gradient = updates._Update.gradient
    monkeypatch.setattr(updates._Update, "gradient", lambda self, name: gradient(self, name) * len(self.owned))
    assert sl.verify(b.model({"loss": (x * x).mean()}), loss="loss").tensor == "the gradients' norm"


@pytest.mark.parametrize("loss", [None, "loss"])
def test_verify_does_not_pass_on_nothing_but_nan(loss):
    with pytest.raises(sl.Error, match="loss is NaN on these feeds"):
        sl.verify(chain([8] * 3), {"x": np.full((16, 8), np.nan, np.float32)}, loss=loss, devices=2)


def test_verify_looks_again_with_the_recomputing_that_a_budget_led_to(monkeypatch):
    def faulty(graph, node, *rest, **more):
        copy = clone(graph, node, *rest, **more)
        copy.op = "Sigmoid" if copy.op == "Tanh" else copy.op
        return copy

    clone, model = recompute.clone, chain([16] * 9, batch=1024)
    budget = sl.plan(model, loss="loss", recompute=True).devices[0].peak_bytes
    monkeypatch.setattr(recompute, "clone", faulty)
    assert sl.verify(model, loss="loss", memory=budget).tensor.startswith("'Gradient___")
