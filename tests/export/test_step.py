"""An exported step, on ONNX Runtime with nothing of ours, makes the updates that its session does."""

import math

import numpy as np
import onnx
import pytest
import torch
from core.test_gradients import session_for
from core.test_quantised import DATA, quantised_file
from export.stock import Stock, follow
from gradient_cases import CASES
from oracles import assert_all_close, assert_close, exported_mlp, mlp, mlp_feeds, normal, parsed, stock_onnxruntime
from safetensors.numpy import save_file

import stageline as sl
from stageline import layers, optim

pytestmark = pytest.mark.timeout(120)


def dropping(optimizer, **options):
    return sl.Session(
        mlp(batch="batch", dropout=0.3), loss="loss", optimizer=optimizer, backend="onnxruntime", **options
    )


def batches(count=10):
    sizes = [[4, 1, 7, 2][step % 4] for step in range(count)]
    return [{"x": normal(size, 8, seed=step), "y": (np.arange(size) + step) % 8} for step, size in enumerate(sizes)]


OPTIMIZERS = [
    optim.SGD(0.1),
    optim.SGD(0.1, momentum=0.9, dampening=0.3, weight_decay=0.1, maximize=True),
    optim.SGD(0.1, momentum=0.9, nesterov=True, loss_scale=128),
    optim.Adam(0.01, amsgrad=True, weight_decay=0.1),
    optim.AdamW(0.01, max_grad_norm=0.3, groups={"bias": {"weight_decay": 0, "lr": 0.1, "betas": (0.5, 0.9)}}),
    optim.Lamb(0.01, max_weight_norm=2, groups={"bias": {"trust_ratio": False}}),
    optim.RMSprop(0.01, momentum=0.5, centered=True),
    optim.Adagrad(0.1, lr_decay=0.1, initial_accumulator_value=0.1),
    optim.Adafactor(min_dim_size_to_factor=4, momentum=0.5, decay_offset=2),
    optim.Muon(0.02, adamw=["middle"]),
]


def test_every_optimizer_has_a_case():
    exported = {x for x in vars(optim).values() if isinstance(x, type) and x.__name__ != "Optimizer"}
    assert exported == {type(x) for x in OPTIMIZERS}


@pytest.mark.parametrize("optimizer", OPTIMIZERS, ids=lambda x: type(x).__name__)
def test_optimizers(optimizer, tmp_path):
    with dropping(optimizer, seed=2**40 + 5) as session:
        stock = follow(session, tmp_path, batches(), 5e-5)
        for weight, slots in session.state().items():
            assert_all_close({slot: stock.state[f"stageline/{slot}/{weight}"] for slot in slots}, slots, 1e-4)


SCHEDULES = {
    "linear": optim.linear_decay(0.3, 8, warmup=3),
    "cosine": optim.cosine_decay(0.3, 8, warmup=2, end=0.01),
    "stable": optim.stable_decay(0.3, 9, warmup=1),
    "piecewise": optim.piecewise({0: 0.1, 2: 0.3, 3: 0, 7: 0.05}),
    "own": lambda step: 0.3 * min(1, (step + 1) / 4) * 0.5 ** (step // 3) + 0.1 * (step % 4 == 1) * (step != 5),
}


@pytest.mark.parametrize("name", SCHEDULES)
@pytest.mark.filterwarnings("error")
def test_schedules_are_formulas(name, tmp_path):
    with dropping(optim.SGD(SCHEDULES[name], momentum=optim.piecewise({0: 0, 4: 0.5}))) as session:
        follow(session, tmp_path, batches())


def test_a_schedule_that_needs_real_numbers_is_a_table(tmp_path):
    with dropping(optim.SGD(lambda step: 0.3 / math.sqrt(1 + min(step, 6)))) as session:
        with pytest.warns(UserWarning, match="table of its first 100,000"):
            follow(session, tmp_path, batches())
        assert (tmp_path / "step.onnx").stat().st_size < 100_000


def test_hyperparameters_can_be_fed(tmp_path):
    with dropping(optim.AdamW(optim.linear_decay(0.1, 10))) as session:
        stock = follow(session, tmp_path, batches(2))
        assert stock.manifest["hyperparameters"] == {
            **{"seed": 0, "max_grad_norm": 0, "lr_factor": 1},
            **{"eps": 1e-8, "weight_decay": 0.01, "beta1": 0.9, "beta2": 0.999},
        }
        session.seed, session.optimizer.lr = 7, optim.linear_decay(0.05, 10)
        session.optimizer.max_grad_norm, session.optimizer.betas = 0.125, (0.5, 0.999)
        session.run(feeds := batches(3)[2])
        stock.run(feeds, seed=7, lr_factor=np.float32(0.5), max_grad_norm=np.float32(0.125), beta1=np.float32(0.5))
        assert_all_close({name: stock.state[name] for name in session.weights()}, session.weights())


def normalised():
    b = sl.Builder()
    x = layers.batch_norm(
        layers.conv2d(b.input("lr", "float32", ["batch", 2, "height", "width"]), 3, 3, stride=2, bias=False)
    )
    y = layers.dense(b.op.Relu(x).mean((2, 3)), 4)
    return b.model({"loss": (y * y).mean(), "y": y})


@pytest.mark.filterwarnings("ignore:A gradient was not finite")
def test_running_statistics_and_an_update_that_is_skipped(tmp_path):
    """Its feed has a hyperparameter's name."""
    data = [{"lr": normal(1 + step % 3, 2, 5 + step, 9 - step)} for step in range(5)]
    data[2]["lr"][0, 0, 0, 0] = np.nan
    with sl.Session(normalised(), loss="loss", optimizer=optim.Adam(0.01, eps=1e-3), backend="onnxruntime") as session:
        stock = follow(session, tmp_path, data, 1e-4)
        assert session.skipped == 1 and stock.manifest["hyperparameters"]["stageline/lr"] == 0.01
        assert_close(stock.predict(data[0])["y"], session.predict(data[0])["y"], 1e-4)


def looking_up():
    b = sl.Builder()
    ids, counted = b.input("ids", "int64", ["batch", "length"]), b.input("counted", "float32", ["batch", "length"])
    positions = b.op.Slice(b.weight("positions", normal(6, 4)), [0], b.op.Shape(ids, start=1))
    x = b.op.Tanh(b.weight("table", normal(20, 4))[ids] + positions).sum(-1)
    return b.model({"loss": (x * counted).sum() / counted.sum()})


def tokens(rows, length, seed=0):
    return {
        "ids": np.random.default_rng(seed).integers(20, size=(rows, length)),
        "counted": np.ones((rows, length), "f"),
    }


def test_sparse_tables_and_a_mean_over_nothing(tmp_path):
    data = [tokens(1 + step % 2, 1 + step, step) for step in range(6)]
    data[3]["counted"][...] = 0
    with sl.Session(looking_up(), loss="loss", optimizer=optim.AdamW(0.1, sparse=["table"])) as session:
        follow(session, tmp_path, data)


@pytest.mark.parametrize(
    ("feeds", "message"),
    [
        (tokens(2, 7), "needs length <= 6|broadcast"),
        (tokens(2, 3) | {"counted": np.ones((1, 3), "f")}, "needs axis 0 of counted"),
    ],
)
def test_sizes_that_it_cannot_serve_fail(feeds, message, tmp_path):
    sl.Session(looking_up(), loss="loss", optimizer=optim.SGD()).export_training(tmp_path)
    assert Stock(tmp_path).manifest["requires"] == ["length <= 6"]
    with pytest.raises(Exception, match=message):
        Stock(tmp_path).run(feeds)


@pytest.mark.parametrize(
    "case", [x for x in CASES if x.name not in ("Floor", "Ceil", "Round", "Sign")], ids=lambda case: case.name
)
@pytest.mark.sampled
def test_every_gradient_can_be_written(case, tmp_path):
    with session_for(case, "onnxruntime") as session:
        session.export_training(tmp_path)
        feeds = {"dy": normal(*session._main.feeds["dy"].shape)}
        assert_all_close(
            {name: x for name, x in Stock(tmp_path).run(feeds).items() if "stageline" not in name and name != "loss"},
            session.run(feeds),
        )


@pytest.mark.parametrize(
    ("op", "gates", "attrs"),
    [
        ("RNN", 1, {"direction": "reverse"}),
        ("GRU", 3, {"linear_before_reset": 1}),
        ("GRU", 3, {"direction": "bidirectional"}),
        ("LSTM", 4, {"direction": "bidirectional"}),
    ],
)
@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.sampled
def test_a_recurrent_layer_takes_any_length(op, gates, attrs, padded, tmp_path):
    b, ways = sl.Builder(), 1 + (attrs.get("direction") == "bidirectional")
    shapes = {"w": (ways, gates * 3, 2), "r": (ways, gates * 3, 3), "b": (ways, gates * 6)}
    inputs = [b.input("x", "float32", ["time", "batch", 2]), *(b.weight(x, normal(*y)) for x, y in shapes.items())]
    if padded:
        first = b.op.Expand(b.weight("first", normal(ways, 1, 3)), b.op.Shape(inputs[0][:1, :, :1]))
        inputs += [b.input("lengths", "int32", ["batch"]), first]
        inputs += [first * 2, b.weight("peepholes", normal(ways, 9))] if op == "LSTM" else []
    results = b.call(op, *inputs, hidden_size=3, outputs=2 + (op == "LSTM"), **attrs)
    model = b.model({"loss": b.op.Sum(*(b.op.Sin(x + 1).mean() for x in results))})
    sizes = [(3, 2), (1, 1), (5, 3), (2, 1)]
    data = [{"x": normal(t, n, 2)} | {"lengths": (t - np.arange(n, dtype=np.int32)) % (t + 1)} for t, n in sizes]
    with sl.Session(model, loss="loss", optimizer=optim.SGD(0.5), backend="onnxruntime") as session:
        follow(session, tmp_path, data if padded else [{"x": each["x"]} for each in data])


def test_it_goes_on_from_the_session_and_the_session_from_it(tmp_path):
    data, make = batches(9), lambda: dropping(optim.AdamW(optim.linear_decay(0.05, 9)), devices=2)
    with make() as session, make() as later:
        for feeds in data[:3]:
            session.run(feeds)
        save_file(follow(session, tmp_path / "step", data[3:6]).state, tmp_path / "state.safetensors")
        later.load_state(tmp_path / "state.safetensors")
        for feeds in data[6:]:
            assert_close(later.run(feeds)["loss"], session.run(feeds)["loss"])
        assert later.step == 9
    with dropping(optim.SGD()) as other, pytest.raises(sl.Error, match="of another optimizer"):
        other.load_state(tmp_path / "state.safetensors")


@pytest.mark.parametrize("opset", [9, 17])
def test_lora_carries_only_its_adapters_and_merges_into_the_users_file(opset, tmp_path):
    model = sl.with_loss(
        sl.with_lora(exported_mlp(opset), "head.weight", rank=2, alpha=6), "cross_entropy", metrics=["accuracy"]
    )
    data = [{"x": normal(n, 4), "labels": np.arange(n) % 3} for n in (3, 1, 5)]
    with sl.Session(model, loss="loss", optimizer=optim.Adam(0.1)) as session:
        stock = follow(session, tmp_path / "step", data)
        session.export(tmp_path / "expected.onnx")
    assert len(stock.state) == 2 * 3 + 2 and all("lora" in name for name in stock.manifest["predict"]["state"])
    sl.merge_state(tmp_path / "step", stock.state, tmp_path / "merged.onnx")
    merged, expected = (onnx.load(tmp_path / f"{name}.onnx") for name in ("merged", "expected"))
    assert merged.graph.node == expected.graph.node and merged.opset_import == expected.opset_import
    for found in (stock_onnxruntime(merged, {"x": data[0]["x"]}), stock.predict(data[0])):
        assert_all_close(found, stock_onnxruntime(expected, {"x": data[0]["x"]}))

    first = next(iter(stock.state))
    for state, message in [
        ({name: x for name, x in stock.state.items() if name != first}, "lacks"),
        (stock.state | {"other": np.zeros(1)}, "has no 'other'"),
        (stock.state | {first: np.zeros(1)}, "floats of shape"),
    ]:
        with pytest.raises(sl.Error, match=message):
            sl.merge_state(tmp_path / "step", state, tmp_path / "merged.onnx")


@pytest.mark.parametrize("how", ["dynamic", "static", "4 bits", "4 bits, standard"])
def test_quantised_matrices_stay_small(how, tmp_path):
    model = sl.with_loss(sl.with_lora(quantised_file(how, tmp_path), "*.weight", rank=4), "mse")
    with sl.Session(model, loss="loss", optimizer=optim.SGD(0.5), outputs=["loss"]) as session:
        follow(
            session, tmp_path / "step", [DATA] * 3, 1e-4 if "4" in how else 0.02
        )  # a rounding may fall the other way
    stored = map(onnx.numpy_helper.to_array, onnx.load(tmp_path / "step/step.onnx").graph.initializer)
    assert max(x.size for x in stored if x.dtype == np.float32) < 96 * 64 / 4


def test_control_flow_that_stays(tmp_path):
    model = parsed(
        17,
        """g (float[n, 2] x) => (float loss, int64[1, m] found) <float[2] w = {1, 2}, float zero = {0}> {
        total = ReduceSum<keepdims=0>(x)  positive = Greater(total, zero)
        z = If(positive) <then_branch = a () => (float[n, 2] p) { p = Sin(x) },
                          else_branch = b () => (float[n, 2] q) { q = Neg(x) }>
        y = Mul(z, w)  squares = Mul(y, y)  loss = ReduceMean<keepdims=0>(squares)
        sums = ReduceMax<axes=[1], keepdims=0>(y)  big = Greater(sums, zero)  found = NonZero(big) }""",
    )
    with sl.Session(model, loss="loss", optimizer=optim.SGD(0.1), outputs=["loss"]) as session:
        with pytest.raises(sl.Error, match="axis 0 of 'x' must be fixed for z"):
            session.export_training(tmp_path)
        with pytest.warns(UserWarning, match="now have a fixed size"):
            stock = follow(session, tmp_path, [{"x": normal(5, 2) + n} for n in (2, -2, 1)], shapes={"x": [5, 2]})
        x = normal(5, 2) + 3
        assert_close(stock.predict({"x": x})["found"], np.array(np.nonzero((np.sin(x) * stock.state["w"]).max(1) > 0)))


def test_all_that_is_not_standard_is_listed(tmp_path):
    model = onnx.parser.parse_model(
        """<ir_version: 8, opset_import: ["": 17, "com.microsoft": 1]>
        g (float[2, 2] x) => (float loss) <float[2] w = {1, 2}> {
        [first] a = com.microsoft.Inverse(x)  [second] b = com.microsoft.Inverse(a)
        y = Mul(b, w)  loss = ReduceSum<keepdims=0>(y) }"""
    )
    session = sl.Session(model, loss="loss", optimizer=optim.SGD())
    with pytest.raises(sl.Error, match=r"(?s)cannot be written.*Inverse: 'first', 'second'"):
        session.export_training(tmp_path / "step")
    assert not list(tmp_path.iterdir())


def test_a_folder_is_replaced_only_if_it_is_ours(tmp_path):
    with dropping(optim.SGD()) as session:
        (tmp_path / "notes.txt").write_text("mine")
        session.export_training(tmp_path)
        session.export_training(tmp_path)
        assert {x.name for x in tmp_path.iterdir()} == {"notes.txt", *Stock(tmp_path).manifest["files"]}
        (tmp_path / "manifest.json").write_text('{"name": "an app"}')
        with pytest.raises(sl.Error, match=r"'manifest\.json', which would be lost"):
            session.export_training(tmp_path)


def test_a_model_that_gives_gradients(tmp_path):
    """In inference: no dropout, and the running statistics."""
    torch.manual_seed(0)
    module = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.BatchNorm1d(4), torch.nn.Tanh()).eval()
    b, arrays = sl.Builder(), [x.detach().numpy() for x in (module[0].weight.T, module[0].bias)]
    h = b.input("x", "float32", ["atoms", 3]) @ b.weight("w", arrays[0]) + b.weight("b", arrays[1])
    model = b.model({"energy": layers.dropout(b.op.Tanh(layers.batch_norm(h)), 0.5).sum()})
    with sl.Session(model, loss="energy") as session:
        session.export(tmp_path / "forces.onnx", outputs=[sl.grad("x"), "energy", sl.grad("w")])
    for atoms, factor in ((1, 1), (5, 1), (2, 3)):
        with torch.no_grad():
            module[0].weight *= factor
        x = torch.tensor(normal(atoms, 3), requires_grad=True)
        energy = module(x).sum()
        dx, dw = torch.autograd.grad(energy, [x, module[0].weight])
        fed = {"w": module[0].weight.detach().numpy().T.copy()} if factor > 1 else {}
        found = stock_onnxruntime(tmp_path / "forces.onnx", {"x": x.detach().numpy(), **fed})
        assert list(found) == [sl.grad("x"), "energy", sl.grad("w")]
        assert_all_close(found, dict(zip(found, [dx, energy, dw.T], strict=True)))
    with pytest.raises(sl.Error, match="loss="):
        sl.Session(model).export(tmp_path / "forces.onnx", outputs=[sl.grad("x")])


def test_the_gradient_of_an_output_that_only_names_a_tensor(tmp_path):
    b, x = sl.Builder(), normal(3, 4)
    y = b.input("x", "float32", ["batch", 4]) * b.weight("w", np.float32(3))
    with sl.Session(
        b.model({"y": y, "loss": (y * y).sum()}), loss="loss", optimizer=sl.optim.SGD(0), outputs=[sl.grad("y")]
    ) as session:
        session.export(tmp_path / "gradient.onnx", outputs=[sl.grad("y")])
        for found in (session.run({"x": x}), stock_onnxruntime(tmp_path / "gradient.onnx", {"x": x})):
            assert_close(found[sl.grad("y")], 6 * x)


def test_labels_whose_size_is_that_of_the_scores_only_when_it_is_even(tmp_path):
    b = sl.Builder()
    x, labels = b.input("x", "float32", ["batch", 2, "n"]), b.input("labels", "int64", ["batch", "n"])
    halved = b.op.MaxPool(x, kernel_shape=[2], strides=[2])
    scores = b.op.ConvTranspose(halved, b.weight("w", normal(2, 3, 2)), strides=[2])
    model = b.model({"loss": b.op.SoftmaxCrossEntropyLoss(scores, labels)})
    batches = [
        {"x": normal(rows, 2, n), "labels": np.arange(rows * n).reshape(rows, n) % 3} for rows, n in ((2, 4), (1, 10))
    ]
    with sl.Session(model, loss="loss", optimizer=sl.optim.SGD(0.1)) as session:
        assert follow(session, tmp_path, batches).manifest["feeds"]["x"]["shape"] == ["batch", 2, "n"]


def test_a_state_may_be_averaged_but_must_have_the_inputs_names(tmp_path):
    with sl.Session(mlp(), loss="loss", optimizer=sl.optim.SGD(0.1)) as session:
        stock = follow(session, tmp_path, [{name: x[0] for name, x in mlp_feeds(1).items()}] * 2)
        session.step = 0
        session.load_state({name: np.mean([x, x], 0) for name, x in stock.state.items()})
        assert session.step == 2
        for wrong, message in (
            ({stock.manifest["state"][name]: x for name, x in stock.state.items()}, "is an output of the step"),
            (list(stock.state.values()), "not a list"),
        ):
            with pytest.raises(sl.Error, match=message):
                session.load_state(wrong)
