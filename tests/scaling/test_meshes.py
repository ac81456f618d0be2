"""Tensors on a mesh: every conversion, each operator's axes, and annotations in all their forms."""

import itertools

import numpy as np
import onnx
import pytest
from oracles import (
    BACKENDS,
    assert_all_close,
    assert_close,
    exported_mlp,
    mlp,
    mlp_feeds,
    normal,
    parsed,
    stock_onnxruntime,
)

import stageline as sl
from stageline.cli import main

pytestmark = pytest.mark.timeout(200)

WISHES = [0, 1, "broadcast", "partial"]


def conversions(mesh, pairs, shape, places=(None, None)):
    """For each pair, x is given the first sharing and then the second. Partial sums begin as true ones."""
    b, outputs = sl.Builder(mesh=mesh), {}
    x = b.input("x", "float32", shape)
    for number, (source, target) in enumerate(pairs):
        with b.place(places[0]):
            inner = {axis: 0 for axis, wish in zip(mesh, source, strict=True) if wish == "partial"}
            terms = b.shard(x * normal(4, 1, 1, seed=number), **inner)
            first = b.shard(terms.sum(0), **dict(zip(mesh, source, strict=True)))
        with b.place(places[1]):
            second = b.shard(b.op.Identity(first), **dict(zip(mesh, target, strict=True)))
            outputs[f"y{number}"] = b.op.Tanh(second) * normal(*shape, seed=number)
    with b.place(places[1]):
        return b.model({"loss": sum(y.sum() for y in outputs.values()), **outputs})


def check_conversions(model, shape, **options):
    x, names = normal(*shape), [each.name for each in model.graph.output]
    with sl.Session(model, loss="loss", optimizer=sl.optim.SGD(), outputs=[*names, sl.grad("x")], **options) as session:
        found, report = session.run({"x": x}), session.report()
    factors = [normal(4, 1, 1, seed=number).sum() for number in range(len(names) - 1)]
    slopes = sum(k * normal(*shape, seed=n) / np.cosh(k * x) ** 2 for n, k in enumerate(factors))
    assert_close(found.pop(sl.grad("x")), slopes)
    assert_all_close(found, stock_onnxruntime(model, {"x": x}), 2e-5)
    return report


@pytest.mark.parametrize("shape", [(12, 12), (5, 7)], ids=["even", "uneven"])
@pytest.mark.parametrize("shards", [1, 2, 3, 4])
@pytest.mark.sampled
def test_every_conversion_on_a_line(shards, shape):
    pairs = itertools.product(itertools.product(WISHES), repeat=2)
    report = check_conversions(conversions({"m": shards}, pairs, shape), shape)
    assert set(report.exchanges) == (
        {"all-reduce", "all-gather", "reduce-scatter", "all-to-all"} if shards > 1 else set()
    )


@pytest.mark.parametrize("source", list(itertools.product(WISHES, repeat=2)), ids=str)
@pytest.mark.sampled
def test_every_conversion_on_a_square(source):
    pairs = [(source, target) for target in itertools.product(WISHES, repeat=2)]
    check_conversions(conversions({"a": 2, "b": 2}, pairs, (5, 6)), (5, 6))


@pytest.mark.parametrize("sizes", [(2, 3), (4, 2), (1, 3), (3, 1)], ids=str)
def test_every_move_between_groups_of_different_size(sizes):
    model = conversions({"m": 2}, itertools.product(itertools.product(WISHES), repeat=2), (5, 7), places=(0, 1))
    report = check_conversions(model, (5, 7), mesh=[{"m": size} for size in sizes])
    assert [device.mesh for device in report.devices] == [{"m": size} for size in sizes]


@pytest.mark.parametrize(
    ("source", "target", "kind", "sent"),
    [
        ("partial", "broadcast", "all-reduce", 3 / 2),
        ("partial", 1, "reduce-scatter", 3 / 4),
        (0, "broadcast", "all-gather", 3 / 4),
        (0, 1, "all-to-all", 3 / 16),
        ("broadcast", 0, None, 0),
        (1, "partial", None, 0),
    ],
)
def test_a_conversion_is_the_cheapest_collective(source, target, kind, sent):
    b = sl.Builder(mesh={"m": 4})
    x = b.shard(b.op.Identity(b.shard(b.input("x", "float32", [400, 400]), m=source)), m=target)
    report = sl.plan(b.model({"y": x.sum()}))
    assert set(report.exchanges) - {"all-reduce"} == {kind} - {"all-reduce", None}
    assert report.devices[0].sent_bytes == pytest.approx(sent * 400 * 400 * 4, abs=8)


IDS = np.random.default_rng(0).integers(-5, 5, size=(3, 7))
OPERATIONS = {
    "sums": lambda x, op: x.sum(0) + x.mean((1, 2), keepdims=True) + x.sum(),
    "extremes": lambda x, op: (x - 9).max(1, keepdims=True) + (x + 9).min(2, keepdims=True) + (x - 9).max(),
    "positions": lambda x, op: x * (op.ArgMax(x - 9, axis=1) + op.ArgMin(x, axis=2)).astype("float32"),
    "softmax": lambda x, op: op.Softmax(x, axis=1) + op.LogSoftmax(x),
    "norms": lambda x, op: op.LayerNormalization(x, normal(6), normal(6, seed=1)) + op.RMSNormalization(x, normal(6)),
    "products": lambda x, op: x @ x.swapaxes(1, 2) @ x @ normal(6, 4),
    "views": lambda x, op: op.Concat(x.reshape(15, 2, 3).T[:, ::-1, 2:7], x[..., :2].swapaxes(1, 2), axis=1),
    "lookups": lambda x, op: x[:, IDS].sum(1) + x[1][IDS] + op.GatherND(x, IDS[..., None], batch_dims=1),
    "loss": lambda x, op: op.SoftmaxCrossEntropyLoss(x, abs(IDS[:, :6]) % 5, ignore_index=2),
    "randomness": lambda x, op: op.Dropout(x, 0.4, True) * op.RandomNormalLike(x),
    "attention": lambda x, op: x.builder.attention(x, x * 2, x + 1, heads=3, bias=x[:, None, :, :5], dropout=0.3),
    "images": lambda x, op: op.MaxPool(op.Conv(x, x[..., :2]), kernel_shape=[2]),
    "einsum": lambda x, op: op.Einsum(x, op.Atan(x), normal(6, 4), equation="bsd,btd,df->bstf"),
    "largest": lambda x, op: op.TopK(x, [2])[0] * op.ReduceL2(x, [2]) + op.ReduceLogSumExp(x, [2]),
    "whole": lambda x, op: op.CumSum(x, 1) / op.Sqrt(abs(x) + 1) * (7 / (abs(x).astype("int32") + 1)).astype("float32"),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", OPERATIONS)
def test_operators_and_their_gradients_on_uneven_splits_of_each_dimension(name):
    b = sl.Builder()
    y = OPERATIONS[name](b.weight("w", normal(3, 5, 6)) * b.input("x", "float32", [3, 5, 6]), b.op)
    model = b.model({"loss": (y * normal(*y.shape, seed=3)).sum(), "y": y})

    def stepped(**options):
        with sl.Session(model, loss="loss", optimizer=sl.optim.SGD(1.0), **options) as session:
            return session.run({"x": normal(3, 5, 6, seed=1)}) | session.weights()

    expected = stepped(backend="onnxruntime")
    for dim, shards in enumerate([2, 4, 4]):
        assert_all_close(stepped(mesh={"m": shards}, sharding={"x": {"m": dim}}), expected, 2e-5)
    for backend, wishes in zip(BACKENDS, [{"a": 0, "b": 2}, {"a": 1, "b": 1}, {"a": 2, "b": 0}], strict=True):
        assert_all_close(stepped(mesh={"a": 2, "b": 2}, sharding={"w": wishes}, backend=backend), expected, 2e-5)


def trained(model=None, optimizer=None, **options):
    optimizer, counts = optimizer or sl.optim.Lamb(0.05, max_grad_norm=0.5), {"batches_per_step": 5, "accumulation": 3}
    with sl.Session(
        model or mlp(batch=5, dropout=0.3), loss="loss", optimizer=optimizer, **counts, **options
    ) as session:
        return session.run(mlp_feeds(15, batch=5)) | session.weights() | {"norm": session.gradient_norm}


SPLIT = {"sharding": {"tied": {"m": 1}, "second": {"m": 1}}}


@pytest.mark.slow
@pytest.mark.parametrize(
    "layout",
    [
        {"mesh": {"data": 2}},
        {"mesh": {"data": 3}, "devices": 2, "schedule": "zero-bubble"},
        {
            "mesh": {"data": 2},
            "sharding": {"batch": "data", "middle": {"data": 0}, "tied": {"data": 1}},
            "recompute": True,
        },
        {"mesh": {"data": 2, "m": 3}, "devices": 3, "offload": "optimizer", **SPLIT},
        {"mesh": [{"m": 3}, {"m": 2, "data": 2}, {}], "backend": "onnxruntime", **SPLIT},
    ],
    ids=str,
)
def test_training_on_a_mesh_gives_the_one_device_weights(layout):
    assert_all_close(trained(**layout), trained())


@pytest.mark.parametrize("kind", [sl.optim.Adafactor, sl.optim.Adagrad, sl.optim.RMSprop])
@pytest.mark.sampled
def test_other_optimizers_keep_their_state_in_parts(kind):
    own = {"min_dim_size_to_factor": 2} if kind is sl.optim.Adafactor else {"eps": 0.0}  # padding becomes 0 / 0
    assert_all_close(trained(optimizer=kind(**own), mesh={"m": 3}, **SPLIT), trained(optimizer=kind(**own)), 1e-4)


def test_a_checkpoint_moves_between_meshes(tmp_path):
    def opened(**layout):
        return sl.Session(mlp(dropout=0.2), loss="loss", optimizer=sl.optim.Adam(0.1), **layout)

    steady = opened()
    for step, layout in enumerate([{"mesh": {"m": 3}, **SPLIT}, {}, {"mesh": {"m": 2, "data": 2}, **SPLIT}]):
        with opened(**layout) as session:
            session.run(mlp_feeds(1, seed=9))  # so that it restores into parts
            session.restore(tmp_path) if step else (steady.save(tmp_path), session.restore(tmp_path))
            for feeds in (mlp_feeds(1, seed=step), mlp_feeds(1, seed=step + 5)):
                assert_all_close(session.run(feeds), steady.run(feeds))
                data = {name: array[0] for name, array in feeds.items()}
                assert_all_close(session.predict(data), steady.predict(data))
            session.save(tmp_path)


@pytest.mark.slow
def test_sparse_tables_stay_whole_and_statistics_span_the_batch():
    b = sl.Builder()
    rows = sl.layers.embedding(b.input("ids", "int64", [7]), 50, 4)
    model = b.model({"loss": (sl.layers.batch_norm(rows * 50 + 3.0) * normal(7, 4)).mean()})

    def weights(**options):
        with sl.Session(model, loss="loss", optimizer=sl.optim.SGD(0.1, sparse="*/table"), **options) as session:
            session.run({"ids": IDS[0]})
            return session.weights()

    assert_all_close(weights(mesh={"data": 2, "model": 2}), weights())


def test_an_index_that_no_shard_has_is_refused():
    b = sl.Builder()
    ids = (b.input("x", "float32", [3]) * b.weight("one", np.ones(3, np.float32))).astype("int64")
    with sl.Session(b.model({"y": b.weight("table", normal(9, 2))[ids]}), shards=2) as session:
        assert_close(session.run({"x": [8, -9, 4]})["y"], normal(9, 2)[[8, 0, 4]], 0)
        for bad in (9, -10):
            with pytest.raises(sl.Error, match=f"the index {bad} is out of range"):
                session.run({"x": [0, bad, 4]})


@pytest.mark.parametrize("backend", BACKENDS)
def test_padding_is_not_read_as_a_number(backend):
    model = parsed(23, "g (string[3] text) => (float[3] y) { y = Cast<to = 1>(text) }")
    with sl.Session(model, mesh={"data": 2}, backend=backend) as session:
        assert session.run({"text": ["1.5", "2", "-3"]})["y"].tolist() == [1.5, 2, -3]


def test_numbers_of_less_than_a_byte_stay_whole():
    nodes = "q = Cast<to = 22>(x) t = Transpose(q) y = DequantizeLinear(t, scale)"
    model = parsed(23, f"g (float[3, 4] x) => (float[4, 3] y) <float scale = {{0.5}}> {{ {nodes} }}")
    feeds = {"x": np.arange(-6, 6, dtype=np.float32).reshape(3, 4)}
    with sl.Session(model, mesh={"data": 2}) as session:
        assert_close(session.run(feeds)["y"], feeds["x"].T / 2, 0)


def test_a_fed_sequence_may_be_said_to_be_broadcast():
    model = parsed(23, "g (seq(float[3]) items) => (float[3] y) <int64 at = {1}> { y = SequenceAt(items, at) }")
    with sl.Session(model, mesh={"m": 2}, sharding={"items": {"m": "broadcast"}}) as session:
        assert_close(session.run({"items": list(normal(2, 3))})["y"], normal(2, 3)[1], 0)


@pytest.mark.parametrize("layout", [{}, {"devices": 2}, {"shards": "auto"}, {"mesh": [{"data": 2}, {}]}], ids=str)
def test_an_empty_batch_can_be_planned_for(layout):
    with sl.Session(mlp(batch="n"), **layout) as session:
        assert session.run({"x": np.zeros((0, 8)), "y": np.zeros(0, int)})["logits"].shape == (0, 8)
        assert str(session.report())


DRAWS = {
    "branch": "k = If(on) <then_branch = a() => (float[99] r) { r = %s }, "
    "else_branch = b() => (float[99] q) { q = Neg(u) }>",
    "selection": "b = Cast<to = 9>(x) u = Compress(x, b) r = %s s = Shape(x) k = Reshape(r, s)",
}


def drawing(where, draw):
    nodes = ("u = Neg(x) " if where == "branch" else "") + DRAWS[where] % draw
    return parsed(23, f"g (float[99] x, bool on, float p) => (float[99] k, float[99] z) {{ {nodes} z = Add(k, x) }}")


@pytest.mark.parametrize("where", DRAWS)
@pytest.mark.parametrize("draw", ["Dropout%s(u, p, on)", "RandomNormalLike%s(u)"])
def test_shards_agree_on_numbers_that_the_backend_draws(where, draw):
    layout = {"mesh": {"m": 2}, "sharding": {"z": {"m": 0}, "k": {"m": "broadcast"}}}
    feeds = {"x": normal(99), "on": True, "p": 0.5}
    with pytest.raises(sl.Error, match=r"would draw other numbers in each shard\. Give it.* a seed"):
        sl.Session(drawing(where, draw % ""), **layout).run(feeds)
    model = drawing(where, draw % ("<seed = 3>" if "Dropout" in draw else "<seed = 3.0>"))
    with sl.Session(model, **layout) as session, sl.Session(model) as plain:
        for _ in range(2):
            assert_all_close(session.run(feeds), plain.run(feeds))


def feed_forward(b):
    up, down = b.weight("up", normal(16, 64)), b.weight("down", normal(64, 16))
    return up, b.op.Relu(b.input("x", "float32", ["rows", 16]) @ up + b.weight("bias", normal(64))), down


@pytest.mark.parametrize("where", ["weight", "activation", "logical", "role"])
def test_one_annotation_spreads_to_the_whole_block(where):
    b, options = sl.Builder(mesh={"m": 2}), {}
    up, hidden, down = feed_forward(b)
    if where in ("weight", "activation"):
        b.shard(up if where == "weight" else hidden, m=-1)
    else:
        b.name_axes(up, "embed", "mlp")
        options = {"sharding": {"mlp" if where == "logical" else "features": "m"}}
    model = sl.with_loss(b.model({"y": hidden @ down}), "mse")
    onnx.checker.check_model(model, full_check=True)
    report = sl.plan(model, loss="loss", **options)
    assert report.splits == {"up": {"m": 1}, "bias": {"m": 0}, "down": {"m": 0}}
    assert report.exchanges == {"all-reduce": 1}
    assert report.devices[0].memory.optimizer == sl.plan(model, loss="loss", mesh={}).devices[0].memory.optimizer / 2


def test_a_data_axis_reduces_gradients_once_for_an_update():
    report = sl.plan(mlp(), loss="loss", outputs=["loss"], mesh={"data": 2}, accumulation=4)
    assert report.exchanges == {"all-reduce": 2}  # the loss's sum and its count
    assert report.devices[0].sent_bytes < 4 * (8 * 8 * 3 + 8) * 2


def test_splits_are_written_as_onnx_sharding_specs():
    b = sl.Builder(mesh={"data": 2, "model": 3})
    _, hidden, down = feed_forward(b)
    model = b.model({"y": b.shard(hidden, data=1, model=0) @ b.shard(down, model=0)})
    specs = {x.tensor_name: x for node in model.graph.node for c in node.device_configurations for x in c.sharding_spec}
    assert list(specs[hidden.name].device) == [0, 3, 1, 4, 2, 5]
    assert [(x.axis, x.simple_sharding[0].num_shards) for x in specs[hidden.name].sharded_dim] == [(0, 3), (1, 2)]
    assert [list(group.value) for group in specs["down"].index_to_device_group_map] == [[0, 3], [1, 4], [2, 5]]
    feeds = {"x": normal(7, 16)}
    expected = stock_onnxruntime(model, feeds)
    assert_all_close(sl.Session(model).run(feeds), expected)
    model.ClearField("metadata_props")  # as if another tool had written it
    with sl.Session(model) as session:
        assert_all_close(session.run(feeds), expected)
        assert session.report().devices[0].mesh == {"axis0": 2, "axis1": 3}


def annotated(*groups, parts=None):
    """Each of the two products has its weight's columns on a group of devices."""
    model = exported_mlp(23)
    model.ir_version = 11
    model.configuration.add(name="theirs", num_devices=5)
    for node, devices, axis in zip(model.graph.node[::2], groups, (1, 0), strict=True):
        spec = node.device_configurations.add(configuration_id="theirs").sharding_spec.add(tensor_name=node.input[1])
        spec.device.extend(devices)
        spec.sharded_dim.add(axis=axis).simple_sharding.add(num_shards=parts or len(devices))
    return model


@pytest.mark.parametrize("groups", [([0, 1], [0, 1]), ([0, 1], [2, 3]), ([0, 1], [2, 3, 4]), ([0], [1, 2])], ids=str)
def test_another_tools_specs_give_the_meshes(groups):
    model, feeds = annotated(*groups), {"x": normal(3, 4)}
    with sl.Session(model) as session:
        assert_all_close(session.run(feeds), stock_onnxruntime(model, feeds))
        sizes = [{"model": len(group)} for group in dict.fromkeys(map(tuple, groups))]
        assert [device.mesh for device in session.report().devices] == sizes
        assert session.report().splits["head.weight"] == {"model": 0}
    assert [device.mesh for device in sl.plan(sl.with_loss(model, "mse"), loss="loss").devices] == sizes


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mesh": 4}, "A mesh must look like"),
        ({"mesh": {"model": 0}}, "must be a whole number"),
        ({"mesh": {"modle": 2}}, "Nothing is split over the mesh's axis 'modle'"),
        ({"mesh": {"model": 2}, "shards": 2}, "one of the two"),
        ({"mesh": [{}, {}], "devices": 3}, "mesh lists 2 meshes for 3 devices"),
        ({"shards": "two"}, "a whole number or 'auto'"),
        ({"shards": 2, "sharding": {"head": "model"}}, "Did you mean 'heads'"),
        ({"shards": 2, "sharding": {"tied": {"m": 0}}}, "no axis of the mesh named 'm'"),
        ({"shards": 2, "sharding": {"heads": np.arange(2)}}, "no axis of the mesh named"),
        ({"shards": 2, "sharding": {"tide": {"model": 0}}}, "Did you mean 'tied'"),
        ({"shards": 2, "sharding": {"first": {"model": 2}}}, "has no dimension 2"),
        ({"shards": 2, "sharding": {"tied": {"model": "partial"}}}, "it is a weight"),
        ({"shards": 2, "sharding": {"tied": {"model": "rows"}}}, "a dimension to split"),
        ({"shards": 4, "replicas": 2, "max_devices": 6}, "needs 8 devices"),
    ],
    ids=str,
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises(sl.Error, match=message):
        sl.Session(mlp(), **options)


def test_a_spec_that_makes_no_sense_is_refused():
    with pytest.raises(sl.Error, match="has 3 parts"):
        sl.Session(annotated([0, 1], [0, 1], parts=3))


def test_the_command_line_takes_meshes_and_rules(tmp_path, capsys):
    onnx.save(mlp(), path := tmp_path / "mlp.onnx")
    words = [
        str(path),
        "--loss",
        "loss",
        "--mesh",
        "data=2, m=2",
        "--sharding",
        "middle=m:1",
        "--sharding",
        "batch=data",
    ]
    assert not main(["plan", *words]) and not main(["verify", *words])
    assert "a mesh of 2 data x 2 m shards" in capsys.readouterr().out
