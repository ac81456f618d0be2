"""One plan for many sizes gives what a plan for each would."""

import tracemalloc
import warnings

import numpy as np
import pytest
from oracles import assert_all_close, assert_close, normal, parsed, stock_onnxruntime, training

import stageline as sl

pytestmark = pytest.mark.timeout(120)


def size(x, axis):
    return x.op.Shape(x)[axis]


def positions(x):
    return x.op.Range(x.builder.constant(0), size(x, 1), 1)


# Each keeps the shape [batch, any length, 4].
STEPS = {
    "dense": lambda x, w: x.op.Tanh(x @ w),
    "norm": lambda x, w: x.op.LayerNormalization(x, w[0], w[1]),
    "softmax over tokens": lambda x, w: x.op.Softmax(x, axis=1) * w[0],
    "centred": lambda x, w: x - x.mean((0, 1), keepdims=True) * w[2],
    "positions": lambda x, w: x + positions(x).astype("float32")[:, None] * w[0] / size(x, 1).astype("float32"),
    "reversed": lambda x, w: x[:, ::-1] * w[1],
    "every other": lambda x, w: x[:, ::2],
    "first three": lambda x, w: x[:, :3],
    "last": lambda x, w: x + x[:, -1:] @ w,
    "doubled": lambda x, w: x.op.Concat(x, x @ w, axis=1),
    "padded": lambda x, w: x.op.Pad(x, [2, 1], 0.5, [1]),
    "tiled": lambda x, w: x.op.Tile(x, [1, 2, 1]),
    "running": lambda x, w: x.op.CumSum(x, 1) * 0.3,
    "flattened": lambda x, w: x.op.Reshape(x.reshape(-1, 4) @ w, x.op.Shape(x)),
    "causal": lambda x, w: x.op.Softmax(x.op.Trilu(x @ x.swapaxes(1, 2), upper=0)) @ x,
    "attention": lambda x, w: x.builder.attention(x @ w, x, x, heads=2, causal=True, dropout=0.2),
    "dropout": lambda x, w: x.op.Dropout(x, 0.3, True),
    "extremes": lambda x, w: x * x.max(1, keepdims=True) + x.op.ArgMax(x, axis=1).astype("float32"),
    "convolution": lambda x, w: x.op.Conv(x.swapaxes(1, 2), w[..., None] * [1, 2], pads=[1, 1]).swapaxes(1, 2),
    "branch": lambda x, w: x.op.Where(size(x, 1) % 2 == 0, x, -x @ w),
}


def model_of(steps):
    b = sl.Builder()
    x = b.input("x", "float32", ["batch", "length", 4]) * b.weight("gain", normal(4))
    for number, step in enumerate(steps):
        x = STEPS[step](x, b.weight(f"w{number}", normal(4, 4, seed=number, scale=0.5)))
    return b.model({"y": x, "loss": (x * x).mean()})


def compare(model, shapes, count=1, **options):
    """Returns how often the one session compiled."""
    options |= {"loss": "loss", "outputs": ["y", "loss"], "accumulation": count}
    with sl.Session(model, optimizer=sl.optim.SGD(0.05), **options) as session:
        for step, shape in enumerate(shapes):
            feeds = {"x": normal(count, *shape, seed=step)}
            with sl.Session(model, optimizer=sl.optim.SGD(0.05), loss="loss", accumulation=count) as fresh:
                fresh.set_weights(session.weights())
                fresh.step = step
                assert_all_close(session.run(feeds), fresh.run(feeds), 1e-4)
                assert_all_close(session.weights(), fresh.weights(), 1e-4)
        return session.report().compiles


SHAPES = [(2, 5, 4), (3, 8, 4), (4, 4, 4), (1, 1, 4), (1, 7, 4), (5, 1, 4), (2, 2, 4)]
BRANCHING = {"first three": 3, "branch": 3}  # a second plan has the sizes on the other side of a guard


@pytest.mark.parametrize("step", STEPS)
@pytest.mark.sampled
def test_one_plan_trains_at_every_size(step):
    assert compare(model_of([step]), SHAPES) == BRANCHING.get(step, 2)


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.sampled
def test_random_graphs_on_any_layout(seed):
    random = np.random.default_rng(seed)
    layout = [{}, {"devices": 2}, {"devices": 3, "recompute": True}, {"backend": "onnxruntime"}, {"shards": 2}][
        seed % 5
    ]
    steps = ["dense", *random.choice(list(STEPS), 4), "dense"]
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Each new size")
        compare(model_of(steps), [(*random.integers(1, 7, 2).tolist(), 4) for _ in range(4)], 2, **layout)


@pytest.mark.parametrize("step", STEPS)
@pytest.mark.sampled
def test_inference_follows_onnx_runtime_also_with_no_rows(step):
    model = model_of([step])
    with sl.Session(model, outputs="y") as session:
        for shape in SHAPES + [(0, 3, 4)] * (step in ("dense", "positions", "doubled")):
            feeds = {"x": normal(*shape)}
            dropping = step == "dropout"
            expected = feeds["x"] * normal(4) if dropping else stock_onnxruntime(model, feeds)["y"]
            assert_close(session.run(feeds)["y"], expected, 1e-4)


WINDOWS = {
    "Conv": lambda x, w: x.op.Conv(x, w, strides=[2, 1], dilations=[1, 2], pads=[1, 2, 1, 3]),
    "Conv, same": lambda x, w: x.op.Conv(x, w, strides=[2, 2], auto_pad="SAME_LOWER"),
    "ConvTranspose": lambda x, w: x.op.ConvTranspose(x, w, strides=[2, 3], pads=[1, 0, 0, 1], output_padding=[1, 0]),
    "MaxPool": lambda x, w: x.op.MaxPool(x * w[0, 0, 0, 0], kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4),
    "AveragePool": lambda x, w: x.op.AveragePool(x * w[0, 0, 0, 0], kernel_shape=[3, 2], strides=[2, 2], ceil_mode=1),
    "GlobalAveragePool": lambda x, w: x.op.GlobalAveragePool(x.op.Conv(x, w)),
}


@pytest.mark.parametrize("op", WINDOWS)
@pytest.mark.sampled
def test_one_plan_trains_on_images_of_any_size(op):
    b = sl.Builder()
    x = b.input("x", "float32", ["batch", 2, "height", "width"]) * b.weight("gain", normal(2, 1, 1))
    y = WINDOWS[op](x, b.weight("w", normal(2, 2, 3, 3, scale=0.3)))
    shapes = [(2, 2, 5, 8), (3, 2, 9, 4), (1, 2, 4, 7), (2, 2, 12, 3)]
    assert compare(b.model({"y": y, "loss": (y * y).mean()}), shapes) == 2


@pytest.mark.parametrize(
    ("layout", "compiles"), [({"shards": 2}, 2), ({"mesh": {"data": 2}, "sharding": {"batch": "data"}}, 4)]
)
@pytest.mark.sampled
def test_shards_leave_open_the_axes_that_they_do_not_divide(layout, compiles):
    shapes = [(2, 5, 4), (4, 3, 4), (4, 7, 4), (3, 2, 4), (2, 9, 4)]
    assert compare(model_of(["dense", "dropout", "dense", "attention", "norm"]), shapes, **layout) == compiles


def test_a_wide_product_is_cut_into_pieces_at_any_size():
    b = sl.Builder()
    x = b.input("x", "float32", ["batch", 4])
    loss = b.op.SoftmaxCrossEntropyLoss(x @ b.weight("w", normal(4, 32)), b.op.ArgMax(x, axis=1, keepdims=0))
    model = b.model({"y": x * 2, "loss": loss})
    assert compare(model, [(40, 4), (50, 4), (9, 4), (61, 4)], recompute=True) == 2


def test_images_of_any_size_pass_convolutions_and_a_skip_connection():
    b = sl.Builder()
    x = b.op.Conv(b.input("x", "float32", ["n", 3, "height", "width"]), b.weight("w", normal(4, 3, 3, 3)), pads=[1] * 4)
    small = b.op.MaxPool(x, kernel_shape=[2, 2], strides=[2, 2])
    joined = b.op.Concat(x, b.op.Resize(small, None, np.array([1, 1, 2, 2], np.float32)), axis=1)
    model = b.model({"y": b.op.ConvTranspose(joined, b.weight("v", normal(8, 2, 2, 2)), strides=[2, 2])})
    with sl.Session(model) as session:
        for shape in [(1, 3, 8, 6), (2, 3, 4, 10), (3, 3, 12, 12), (1, 3, 2, 2)]:
            assert_all_close(session.run({"x": normal(*shape)}), stock_onnxruntime(model, {"x": normal(*shape)}))
        assert session.report().compiles == 2
        with pytest.raises(sl.Error, match="Concat"):
            session.run({"x": normal(1, 3, 7, 6)})


@pytest.mark.slow
def test_300_shapes_take_few_compiles_and_no_more_memory():
    model, random = model_of(["dense", "attention"]), np.random.default_rng(0)
    shapes = [(1 + n % 32, 1 + n * 2 // 3, 4) for n in range(300)]  # rising, which is the worst order
    with training(model) as session:
        for shape in shapes:
            session.run({"x": np.ones(shape, np.float32)})
        compiles, held = session.report().compiles, []
        assert compiles <= 6 and session.report().capacities.keys() == {"batch", "length"}
        tracemalloc.start()
        for _ in range(3):
            for shape in random.permutation(shapes)[:40]:
                session.run({"x": np.ones(shape, np.float32)})
            held.append(tracemalloc.get_traced_memory()[0])
        tracemalloc.stop()
        assert session.report().compiles == compiles and held[-1] - held[0] < 200_000


@pytest.mark.parametrize("layout", [{"accumulation": 4}, {"accumulation": 2, "replicas": 2, "devices": 2}])
def test_micro_batches_of_one_update_may_differ_and_weigh_as_their_elements(layout):
    model, parts = model_of(["dense", "norm"]), [normal(*shape, 4) for shape in [(2, 5), (1, 9), (3, 1), (2, 5)]]
    with training(model, **layout) as session, training(model) as whole:
        found = session.run({"x": parts})
        expected = whole.run({"x": np.concatenate([x.reshape(1, -1, 4) for x in parts], 1)})
        assert [y.shape for y in found["y"]] == [x.shape for x in parts] and found["loss"].shape == (4,)
        assert_close(np.concatenate([y.reshape(1, -1, 4) for y in found["y"]], 1), expected["y"])
        assert_all_close(session.weights(), whole.weights())
    with pytest.raises(sl.Error, match="'y' cannot be summed"):
        sl.Session(model, outputs={"y": "sum"}, accumulation=4).run({"x": parts})


def test_a_session_that_must_keep_compiling_says_once_which_axis_and_node():
    b = sl.Builder()
    x = b.input("x", "float32", ["batch", "length"])
    model = b.model({"y": b.op.Resize(x, None, np.array([1, 1.1], np.float32), name="stretch")})
    with (
        sl.Session(model) as session,
        pytest.warns(UserWarning, match="axis 1 of 'x' must be fixed for stretch") as said,
    ):
        for length in range(3, 15):
            assert_all_close(session.run({"x": normal(2, length)}), stock_onnxruntime(model, {"x": normal(2, length)}))
    assert len(said) == 1
    with pytest.raises(sl.Error, match="differ in shape, but axis 1 of 'x' must be fixed for stretch"):
        sl.Session(model, accumulation=2).run({"x": [normal(2, 3), normal(2, 4)]})


def test_a_loop_over_an_open_axis_is_unrolled_for_each_size():
    model = parsed(
        17,
        """g (float[n] x) => (float y) <int64 first = {0}, float zero = {0}, bool go = {1}> {
        count = Size(x)
        y = Loop(count, go, zero) <body = step (int64 i, bool on, float sum) => (bool again, float more) {
            again = Identity(on) term = Gather(x, i) square = Mul(term, term) more = Add(sum, square) }> }""",
    )
    with sl.Session(model, loss="y", optimizer=sl.optim.SGD(), outputs=sl.grad("x"), accumulation=2) as session:
        for seed, length in enumerate((3, 4, 4, 3)):
            x = normal(2, length, seed=seed)
            assert_close(session.run({"x": x})[sl.grad("x")], x)
        assert session.report().compiles == 2


def test_micro_batches_that_were_refused_close_no_axis():
    with sl.Session(model_of(["first three"]), accumulation=2) as session:
        with pytest.raises(sl.Error, match="differ in shape"):
            session.run({"x": [normal(1, 2, 4), normal(1, 5, 4)]})
        for length in range(5, 11):
            session.run({"x": normal(2, 1, length, 4)})
        assert session.report().compiles == 2


def test_the_memory_contract_holds_at_the_capacity():
    model = model_of(["dense", "dense"])
    most = 1.05 * sl.plan(model, loss="loss", optimizer=sl.optim.SGD(), shapes={"x": (8, 300, 4)}).devices[0].peak_bytes
    with training(model, memory=most) as session:
        for length in (100, 120, 90, 300, 270, 290, 10):
            session.run({"x": normal(8, length, 4)})
            report = session.report()
            assert report.devices[0].peak_bytes <= most and report.capacities.get("length", length) >= length
        assert report.compiles == 3


def test_a_table_of_positions_bounds_the_length_and_a_bad_index_is_named():
    b = sl.Builder()
    ids = b.input("ids", "int64", ["batch", "length"])
    table = b.weight("table", normal(10, 3))
    with sl.Session(b.model({"y": table[ids] + table[: size(ids, 1)]})) as session:
        for length in (3, 5, 10):
            expected = normal(10, 3)[1] + normal(10, 3)[:length]
            assert_close(session.run({"ids": np.ones((1, length), int)})["y"][0], expected)
        with pytest.raises(sl.Error, match="index 10 from 'ids'"):
            session.run({"ids": np.full((1, 4), 10)})
        with pytest.raises(sl.Error, match="Add"):
            session.run({"ids": np.ones((1, 11), int)})
        session.run({"ids": np.ones((1, 7), int)})
        assert session.report().compiles == 2
