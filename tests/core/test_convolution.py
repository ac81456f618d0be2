"""Convolution and pooling with the channels last, beside PyTorch and ONNX Runtime, at every vector width."""

import numpy as np
import pytest
import torch
from core.test_products import width  # noqa: F401
from oracles import assert_all_close, assert_close, normal, stock_onnxruntime, training
from torch.nn import functional as F

import stageline as sl
from stageline.compiler.plan import Kind

pytestmark = pytest.mark.timeout(300)

# Groups, and the channels and the filters of each. Some fill several blocks of the depth or of the columns.
CHANNELS = [(1, 3, 5), (1, 70, 17), (1, 16, 200), (1, 300, 64), (3, 2, 7), (2, 9, 33), (5, 1, 1), (83, 1, 1), (4, 1, 2)]


def session_of(b, outputs, **options):
    return sl.Session(b.model(outputs), **options)


def check(b, results, feeds):
    """`results` has pairs of our tensor and PyTorch's. `feeds` has PyTorch's leaves, which are our weights."""
    factors = {name: normal(*theirs.shape, seed=5) for name, (_, theirs) in results.items()}
    sum((theirs * torch.tensor(factors[name])).sum() for name, (_, theirs) in results.items()).backward()
    outputs = {name: ours for name, (ours, _) in results.items()}
    with session_of(b, outputs) as session:
        assert_all_close(session.run({}), {name: theirs for name, (_, theirs) in results.items()})
        assert not session.report().fallbacks
    loss = b.op.Sum(*((ours * factors[name]).sum() for name, ours in outputs.items()))
    with session_of(b, {"loss": loss}, loss="loss", optimizer=sl.optim.SGD(1), trainable=list(feeds)) as session:
        session.run({})
        assert_all_close(
            {name: feeds[name].detach().numpy() - x for name, x in session.weights().items()},
            {name: x.grad for name, x in feeds.items()},
        )
        assert not session.report().fallbacks


def leaf(b, feeds, *shape):
    name = f"w{len(feeds)}"
    feeds[name] = torch.tensor(normal(*shape, seed=len(feeds)), dtype=torch.float64, requires_grad=True)
    return b.weight(name, feeds[name].detach().float().numpy()), feeds[name]


def random_window(random):
    rank = int(random.integers(1, 4))
    taps, strides, dilations, pads = (random.integers(*x, rank) for x in [(1, 4), (1, 4), (1, 3), (0, 3)])
    image = (taps - 1) * dilations + random.integers(1, [40, 12, 5][rank - 1], rank)
    return [x.tolist() for x in (image, taps, strides, dilations, pads)]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.sampled
def test_convolutions(width, transposed, seed):  # noqa: F811
    random, b, feeds, results = np.random.default_rng([seed, transposed]), sl.Builder(), {}, {}
    for groups, channels, filters in CHANNELS:
        image, taps, strides, dilations, pads = random_window(random)
        image = [size + 4 * transposed for size in image]
        sizes = (groups * channels, filters) if transposed else (groups * filters, channels)
        shapes = [(int(random.integers(1, 4)), groups * channels, *image), (*sizes, *taps), (groups * filters,)]
        ours, theirs = zip(*(leaf(b, feeds, *shape) for shape in shapes), strict=True)
        extra = {"output_padding": [int(random.integers(step)) for step in strides]} if transposed else {}
        op = b.op.ConvTranspose if transposed else b.op.Conv
        function = getattr(F, f"conv{'_transpose' * transposed}{len(image)}d")
        results[f"{groups, channels, filters, image, taps, strides, dilations, pads}"] = (
            op(*ours, group=groups, strides=strides, dilations=dilations, pads=pads * 2, **extra),
            function(*theirs, groups=groups, stride=strides, dilation=dilations, padding=pads, **extra),
        )
    check(b, results, feeds)


@pytest.mark.parametrize(("taps", "stride"), [(3, 1), (3, 2), (5, 2), (7, 1)])
@pytest.mark.sampled
def test_depthwise_windows_that_slide(width, taps, stride):  # noqa: F811
    """Lines with every kind of last segment, and padding up to a window's width."""
    random, b, feeds, results = np.random.default_rng([taps, stride]), sl.Builder(), {}, {}
    for channels, *image in [(16, 1), (21, 5, 7), (40, 3, 8), (17, 2, 3, 19), (33, 30), (64, 4, 12)]:
        rank = len(image)
        window = [*random.integers(1, 4, rank - 1).tolist(), taps]
        strides = [*random.integers(1, 3, rank - 1).tolist(), stride]
        pads = [int(random.integers(size // 2, size + 1)) for size in window]
        shapes = [(2, channels, *image), (channels, 1, *window), (channels,)]
        ours, theirs = zip(*(leaf(b, feeds, *shape) for shape in shapes), strict=True)
        y = b.op.Conv(*ours, group=channels, strides=strides, pads=pads * 2)
        expected = getattr(F, f"conv{rank}d")(*theirs, groups=channels, stride=strides, padding=pads)
        results[f"{channels, image}"] = b.op.Relu(b.op.Clip(y, -1.0, 2.0) * 0.5), F.relu(expected.clamp(-1, 2) * 0.5)
    check(b, results, feeds)


@pytest.mark.sampled
def test_many_windows_and_few(width):  # noqa: F811
    """More than a block of rows, and so few that threads share out the filters."""
    b, feeds, results = sl.Builder(), {}, {}
    for side, channels, filters, taps in [(41, 40, 24, 3), (41, 300, 24, 1), (3, 130, 448, 3), (3, 512, 448, 1)]:
        ours, theirs = zip(
            leaf(b, feeds, 2, channels, side, side), leaf(b, feeds, filters, channels, taps, taps), strict=True
        )
        results[f"{side, taps}"] = b.op.Conv(*ours, pads=[taps // 2] * 4), F.conv2d(*theirs, padding=taps // 2)
    check(b, results, feeds)


@pytest.mark.sampled
def test_winograds_tiles(width):  # noqa: F811
    b, feeds, results = sl.Builder(), {}, {}
    for image, channels, filters, pads in [
        ((9, 14), 64, 70, [1, 1]),
        ((21, 18), 131, 65, [0, 3]),
        ((32, 32), 256, 256, [1, 1]),
    ]:
        ours, theirs = zip(leaf(b, feeds, 2, channels, *image), leaf(b, feeds, filters, channels, 3, 3), strict=True)
        results[str(image)] = b.op.Conv(*ours, pads=pads * 2), F.conv2d(*theirs, padding=pads)
    check(b, results, feeds)
    lowered = sl.Session(b.model({name: ours for name, (ours, _) in results.items()})).passes()["lower"]
    assert lowered.count("stageline.FromTiles(") + lowered.count(" FromTiles(") == 3


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.sampled
def test_pools(width, seed):  # noqa: F811
    random, b, feeds, results = np.random.default_rng(seed), sl.Builder(), {}, {}
    for channels in (1, 7, 20, 150):
        image, taps, strides, dilations, pads = random_window(random)
        pads, ceil = [min(pad, size // 2) for pad, size in zip(pads, taps, strict=True)], int(random.integers(2))
        how, counted = {"kernel_shape": taps, "strides": strides, "pads": pads * 2, "ceil_mode": ceil}, channels % 2
        ours, theirs = leaf(b, feeds, 2, channels, *(size + 1 for size in image))
        largest, mean = (getattr(F, f"{name}_pool{len(image)}d") for name in ("max", "avg"))
        results[f"max {channels}"] = (  # the Relu makes ties
            b.op.MaxPool(b.op.Relu(ours) + ours * 0, dilations=dilations, **how),
            largest(theirs.relu(), taps, strides, pads, dilations, ceil_mode=bool(ceil)),
        )
        results[f"mean {channels}"] = (
            b.op.AveragePool(ours, count_include_pad=counted, **how),
            mean(theirs, taps, strides, pads, bool(ceil), bool(counted)),
        )
    check(b, results, feeds)


def conv(x, filters, taps=3, **attrs):
    b, shape = x.builder, (filters, x.shape[1] // attrs.get("group", 1), taps, taps)
    w, bias = (b.weight(b.graph.fresh_name("w") + "_", normal(*each, scale=0.2)) for each in (shape, shape[:1]))
    return b.op.Conv(x, w, bias, **attrs)


def kernels(session):
    return [kernel for program in session._shared.latest.programs for kernel in program.kernels]


@pytest.mark.parametrize("group", [1, 64])
def test_what_follows_a_convolution_is_done_in_its_kernel(group):
    b = sl.Builder()
    x = conv(b.input("x", "float32", [2, 3, 7, 7]), 64)
    norm = [b.constant(abs(normal(64, seed=n)) + 0.1) for n in range(4)]
    y = b.op.Relu(b.op.BatchNormalization(conv(x, 64, pads=[1] * 4, group=group), *norm) + x)
    model = b.model({"y": b.op.Clip(b.op.Min(conv(y, 64, 1), 2.0), 0.5, 1.0)})
    feeds = {"x": normal(2, 3, 7, 7)}
    with sl.Session(model) as session:
        assert_all_close(session.run(feeds), stock_onnxruntime(model, feeds))
        assert [x.kind for x in kernels(session)] == [Kind.LOOP, *[Kind.TEMPLATE] * 3, Kind.LOOP]  # the two edges
        weights = session.weights()
        assert_all_close(weights, sl.Session(model, backend="onnxruntime").weights(), 0)


def u_net(b, x):
    high = b.op.HardSwish(conv(x, 8, auto_pad="SAME_UPPER"))
    low = b.op.MaxPool(high, kernel_shape=[3, 3], strides=[2, 2], auto_pad="SAME_LOWER")
    low = conv(b.op.Pad(b.op.Elu(low), [0, 0, 1, 0, 0, 0, 1, 2]), 8, group=8)
    low = low * b.op.HardSigmoid(conv(b.op.GlobalAveragePool(low), 8, 1))
    low = b.op.InstanceNormalization(low, normal(8), normal(8, seed=1))
    back = b.op.ConvTranspose(low, b.weight("up", normal(8, 4, 2, 2)), strides=[2, 2])
    grown = b.op.Resize(conv(low, 4, 1), None, np.float32([1, 1, 2, 2]), mode="linear")
    joined = conv(b.op.Concat(back, grown, axis=1)[:, 1:7], 5, 1)
    return b.op.AveragePool(b.op.Softplus(joined), kernel_shape=[2, 3], strides=[2, 2], pads=[1] * 4)


def test_one_plan_serves_images_of_many_sizes_with_no_island():
    b = sl.Builder()
    model = b.model({"y": u_net(b, b.input("x", "float32", ["n", 3, "height", "width"]))})
    with sl.Session(model) as session:
        for shape in [(2, 3, 12, 13), (3, 3, 15, 16), (1, 3, 9, 14), (2, 3, 16, 7), (3, 3, 10, 10)]:
            feeds = {"x": normal(*shape)}
            assert_all_close(session.run(feeds), stock_onnxruntime(model, feeds), 1e-4)
        assert (session.report().compiles, session.report().fallbacks) == (2, {})


@pytest.mark.parametrize("layout", [{}, {"devices": 2}, {"recompute": True}, {"shards": 2}], ids=str)
@pytest.mark.sampled
def test_training_at_changing_sizes_is_that_of_onnx_runtime(layout):
    b = sl.Builder()
    model = b.model({"loss": (u_net(b, b.input("x", "float32", ["n", 3, "height", "width"])) ** 2).mean()})
    found = []
    for options in ({"backend": "onnxruntime"}, layout):
        with sl.Session(model, loss="loss", optimizer=sl.optim.SGD(0.1), accumulation=2, **options) as session:
            for shape in [(2, 3, 12, 13), (3, 3, 15, 16), (1, 3, 9, 14)]:
                session.run({"x": normal(2, *shape)})
            found.append(session.weights())
    assert_all_close(found[1], found[0], 1e-4)


@pytest.mark.parametrize("coordinates", ["half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric"])
def test_resizing(coordinates):
    b, random = sl.Builder(), np.random.default_rng(0)
    x, outputs = conv(b.input("x", "float32", [2, 3, 14, 9]), 4), {}
    for way in ["linear", "floor", "ceil", "round_prefer_floor", "round_prefer_ceil"]:
        how = {"mode": "linear"} if way == "linear" else {"nearest_mode": way}
        targets = [(np.float32([1, 1, *pair]),) for pair in [(2, 2), (0.5, 3), (1.5, 0.6), (1, 2.5)]]
        targets += [(None, [2, 4, *random.integers(1, 40, 2)]) for _ in range(6)] + [(None, [2, 4, 1, 14])]
        for target in targets:
            outputs[f"{way} {target}"] = b.op.Resize(
                x, None, *target, coordinate_transformation_mode=coordinates, **how
            )
    model, feeds = b.model(outputs), {"x": normal(2, 3, 14, 9)}
    with sl.Session(model) as session:
        assert_all_close(session.run(feeds), stock_onnxruntime(model, feeds))
        assert not session.report().fallbacks


@pytest.mark.parametrize("shape", [[1, 3, 10, 20], ["n", 3, "height", "width"]])
def test_a_scale_that_float32_holds_too_small(shape):
    b, scales = sl.Builder(), np.float32([1, 1, 0.7, 0.9])
    x = b.input("x", "float32", shape)
    model = b.model(
        {"native": b.op.Resize(conv(x, 4, 1), None, scales), "plain": b.op.Resize(x, None, scales, mode="linear")}
    )
    found = sl.Session(model).run({"x": normal(1, 3, 10, 20)})
    assert [y.shape[2:] for y in found.values()] == [(7, 18)] * 2
    expected = F.interpolate(torch.tensor(normal(1, 3, 10, 20)), scale_factor=(0.7, 0.9), mode="bilinear")
    assert_close(found["plain"], expected)


def test_nan_passes_through_clamps_and_pools():
    b, x = sl.Builder(), np.ones((1, 20, 4), np.float32)
    x[0, :, 0] = np.nan
    y = b.op.Clip(b.op.Conv(b.input("x", "float32", x.shape), np.ones((20, 20, 1), np.float32)), 0, 6)
    found = sl.Session(b.model({"y": b.op.MaxPool(y, kernel_shape=[2], strides=[2])})).run({"x": x})["y"]
    assert_close(found, np.broadcast_to([np.nan, 6], (1, 20, 2)))


@pytest.mark.parametrize("name", ["ResNet", "MobileNetV2", "ConvNext", "Whisper"])
@pytest.mark.sampled
def test_published_architectures_have_no_island(name, tmp_path):
    import transformers
    from transformers.models.whisper.modeling_whisper import WhisperEncoder

    torch.manual_seed(0)
    if name == "Whisper":
        sizes = {"d_model": 32, "encoder_layers": 1, "encoder_attention_heads": 2, "max_source_positions": 20}
        module, x = WhisperEncoder(transformers.WhisperConfig(**sizes)), normal(2, 80, 40)
    else:
        sizes = {"hidden_sizes": [16, 32], "depths": [1, 1], "num_stages": 2, "depth_multiplier": 0.25}
        config = getattr(transformers, f"{name}Config")(**sizes, initializer_range=0.3, out_features=None)
        module, x = transformers.AutoModelForImageClassification.from_config(config), normal(2, 3, 37, 41)
    torch.onnx.export(module.eval(), torch.tensor(x), path := tmp_path / "m.onnx", dynamo=False, input_names=["x"])
    with sl.Session(path) as session:
        assert_close(next(iter(session.run({"x": x}).values())), module(torch.tensor(x))[0], 1e-4)
        assert not session.report().fallbacks
    with training(sl.with_loss(path, "mse")) as session:
        session.run({"x": x, "labels": 0 * module(torch.tensor(x))[0].detach().numpy()})
        assert not session.report().fallbacks
