"""Every standard operator in every opset beside ONNX Runtime, and Graphcore's own beside PyTorch."""

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from oracles import assert_close, normal
from popart_programs import GRADIENT, fed, opened, run
from torch.nn import functional as F

import stageline as sl
from stageline.compat import popart
from stageline.frontend.dialects import popart_files

IMAGE, ROWS = normal(2, 4, 6, 6), normal(3, 4)
UNIT, FLAGS, BYTES = np.tanh(ROWS), ROWS > 0, (abs(IMAGE) * 50).astype(np.uint8)
UNARY = """abs atan asinh ceil cos cosh elu erf exp floor hardsigmoid identity isinf isnan leakyrelu neg reciprocal relu
    round selu sigmoid sign sin sinh softplus softsign tan tanh thresholdedrelu shrink flatten transpose shape size
    softmax logsoftmax hardmax argmax argmin lpnormalization reducel1 reducel2 reducelogsumexp reducemax reducemean
    reducemin reduceprod reducesum reducesumsquare globalaveragepool globalmaxpool globallppool
    meanvariancenormalization"""


def ints(*numbers):
    return np.array(numbers, np.int64)


def floats(*numbers):
    return np.array(numbers, np.float32)


SCALE, ZERO, POOL = np.array(0.1, np.float32), np.array(3, np.uint8), {"kernel_shape": [2, 2]}
# The first input is fed and the others are constants. A key of (name, opset) holds from that opset on.
CALLS = {
    **{name: ([IMAGE], {}) for name in UNARY.split()},
    **{name: ([UNIT], {}) for name in ("acos", "asin", "atanh")},
    **{name: ([abs(ROWS) + 1], {}) for name in ("acosh", "log", "sqrt", "reducelogsum")},
    **{name: ([abs(ROWS), UNIT], {}) for name in "add sub mul div pow max min sum mean less greater prelu".split()},  # noqa: SIM905
    **{f"logical_{name}": ([FLAGS, FLAGS[::-1].copy()], {}) for name in ("and", "or", "xor")},
    **{name: ([IMAGE], POOL) for name in ("averagepool", "maxpool", "lppool")},
    **{
        name: ([normal(5, 2, 3), normal(1, 4 * n, 3), normal(1, 4 * n, 4)], {"hidden_size": 4, "num_outputs": 2})
        for name, n in (("rnn", 1), ("gru", 3), ("lstm", 4))
    },
    **{name: ([ROWS, ints([1, 0, 2, 0]), UNIT[:1]], {}) for name in ("scatter", "scatterelements")},
    "logical_not": ([FLAGS], {}),
    ("maxpool", 8): ([IMAGE], {"num_outputs": 2, **POOL}),
    "batchnormalization": ([IMAGE, *abs(normal(4, 4))], {"num_outputs": 1}),
    "bitshift": ([BYTES, BYTES % 3], {"direction": "LEFT"}),
    "cast": ([ROWS * 9], {"to": "INT32"}),
    "clip": ([ROWS], {"min": -0.5, "max": 0.2}),
    ("clip", 11): ([ROWS, -SCALE, SCALE], {}),
    "compress": ([ROWS, FLAGS[0]], {"axis": 1}),
    "concat": ([ROWS, UNIT], {"axis": 1}),
    "conv": ([IMAGE, normal(6, 2, 3, 3)], {"group": 2, "pads": [1, 0, 1, 0], "strides": [], "dilations": [1, 2]}),
    "convinteger": ([BYTES, BYTES[..., :2, :2].copy()], {}),
    "convtranspose": ([IMAGE, normal(4, 2, 3, 3)], {"strides": [2, 2]}),
    "cumsum": ([ROWS, np.array(1, np.int32)], {}),
    "depthtospace": ([IMAGE], {"blocksize": 2}),
    "dequantizelinear": ([BYTES, SCALE, ZERO], {}),
    "det": ([IMAGE], {}),
    "dropout": ([ROWS], {"num_outputs": 1}),
    "dynamicquantizelinear": ([ROWS], {}),
    "equal": ([FLAGS.astype(np.int32), np.ones((3, 4), np.int32)], {}),
    "expand": ([ROWS, ints(2, 1, 1)], {}),
    "eyelike": ([ROWS], {"k": 1}),
    "gather": ([ROWS, ints(2, 0)], {"axis": 1}),
    "gatherelements": ([ROWS, ints([1, 0, 2, 0])], {}),
    "gathernd": ([ROWS, ints([1, 0], [2, 3])], {}),
    "gemm": ([ROWS, UNIT, normal(3, 3)], {"transB": 1, "alpha": 0.5}),
    "instancenormalization": ([IMAGE, *normal(2, 4)], {}),
    "lrn": ([IMAGE], {"size": 3}),
    "matmul": ([IMAGE, normal(6, 2)], {}),
    "matmulinteger": ([BYTES, BYTES], {}),
    "maxroipool": ([IMAGE, floats([1, 0, 0, 4, 4])], {"pooled_shape": [2, 2]}),
    "maxunpool": ([normal(1, 1, 1, 2), ints([[[1, 6]]])], {"strides": [2, 2], **POOL}),
    "mod": ([ROWS, UNIT], {"fmod": 1}),
    "onehot": ([ints(1, 0, 2), ints(4), floats(-1, 2)], {}),
    "pad": ([ROWS], {"pads": [1, 0, 0, 2], "value": 3.0}),
    ("pad", 11): ([ROWS, ints(1, 0, 0, 2)], {"mode": "edge"}),
    "qlinearconv": ([BYTES, SCALE, ZERO, BYTES[..., :2, :2].copy(), SCALE, ZERO, SCALE * 50, ZERO], {}),
    "qlinearmatmul": ([BYTES, SCALE, ZERO, BYTES, SCALE, ZERO, SCALE * 50, ZERO], {}),
    "quantizelinear": ([ROWS, SCALE, ZERO], {}),
    "reshape": ([IMAGE, ints(0, -1)], {}),
    "resize": ([IMAGE, floats(1, 1, 2, 1.5)], {}),
    ("resize", 11): ([IMAGE, floats(), floats(1, 1, 2, 1.5)], {"mode": "linear"}),
    "reversesequence": ([ROWS, ints(1, 2, 3, 2)], {}),
    "roialign": ([IMAGE, floats([0, 0, 4, 4]), ints(1)], {}),
    "scatternd": ([ROWS, ints([1]), UNIT[:1]], {}),
    "slice": ([IMAGE], {"starts": [1], "ends": [3], "axes": [2]}),
    ("slice", 10): ([IMAGE, ints(1), ints(3), ints(2)], {}),
    "spacetodepth": ([IMAGE], {"blocksize": 2}),
    "split": ([IMAGE], {"num_outputs": 2, "axis": 1, "split": [1, 3]}),
    "squeeze": ([ROWS[None]], {"axes": [0]}),
    "tile": ([ROWS, ints(2, 1)], {}),
    "topk": ([ROWS], {"k": 2}),
    ("topk", 10): ([ROWS, ints(2)], {}),
    "unsqueeze": ([ROWS], {"axes": [1]}),
    ("upsample", 7): ([IMAGE], {"scales": [1, 1, 2, 2]}),
    ("upsample", 9): ([IMAGE, floats(1, 1, 2, 2)], {}),
    "where": ([FLAGS, ROWS, UNIT], {}),
}


def every_call(version):
    """One model that applies each operator of the opset. Returns its builder, feeds, and outputs by operator."""
    b, feeds, outputs = popart.Builder(opsets={"ai.onnx": version}), {}, {}
    keys = {(key, 0) if isinstance(key, str) else key: key for key in CALLS}
    for name, key in {name: key for (name, since), key in sorted(keys.items()) if since <= version}.items():
        if name in dir(b.aiOnnx):
            (first, *rest), attributes = CALLS[key]
            feeds |= (own := fed(b, first))
            result = getattr(b.aiOnnx, name)([*own, *map(b.aiOnnx.constant, rest)], **attributes)
            outputs[name] = [result] if isinstance(result, str) else result
    return b, feeds, outputs


def stock(version, name):
    """ONNX Runtime starts at opset 7, and has no operator that ONNX has deprecated."""
    version = {"upsample": min(version, 9), "scatter": min(version, 10), "globallppool": 10}.get(name, version)
    b, feeds, outputs = EVERY[max(version, 7)]
    model = onnx.load_from_string(b.getModelProto())
    popart_files.unpack(model.graph, marked=True)
    nodes = [node for _, node in sl.ir.protos.nodes_needed(model.graph.node, outputs[name])]
    inputs = [x for x in model.graph.input if x.name in nodes[-1].input]
    graph = onnx.helper.make_graph(nodes, name, inputs, [onnx.ValueInfoProto(name=x) for x in outputs[name]])
    alone = onnx.helper.make_model(graph, opset_imports=model.opset_import[:1], ir_version=4)
    return onnxruntime.InferenceSession(alone.SerializeToString()).run(None, {x.name: feeds[x.name] for x in inputs})


EVERY = {version: every_call(version) for version in range(6, 12)}


@pytest.mark.slow
@pytest.mark.parametrize("version", EVERY)
def test_standard_operators(version):
    b, feeds, outputs = EVERY[version]
    found = run(opened(b, [name for names in outputs.values() for name in names]), feeds)
    for name, names in outputs.items():
        for output, expected in zip(names, stock(version, name), strict=False):
            assert found[output].dtype == (np.int32 if expected.dtype == np.int64 else expected.dtype), name
            assert_close(found[output], expected, name=name)
            assert not b.hasValueInfo(output) or all(
                x in (-1, y) for x, y in zip(b.getTensorShape(output), expected.shape, strict=True)
            )


def test_operators_without_inputs_and_random_ones():
    b = popart.Builder(opsets={"ai.onnx": 11})
    op, (x,) = b.aiOnnx, (feeds := fed(b, np.zeros((50, 40), np.float32)))
    filled = op.constantofshape([op.constant(ints(2, 3))], floats(7))
    steps = op.range([op.constant(np.array(n, np.int32)) for n in (1, 8, 3)])
    zeros = b.aiGraphcore.init([2], popart.DataType.FLOAT16, popart.InitType.Zero)
    draws = [op.randomnormal([50, 40], 1, 3.0, 2.0), op.randomnormallike([x], mean=3, scale=2)]
    draws += [op.randomuniform([50, 40], high=6.5, low=-0.5), op.randomuniformlike([x], high=6.5, low=-0.5)]
    classes = op.multinomial([op.constant(np.log(floats([0.2, 0.8])))], sample_size=2000)
    found = run(opened(b, [filled, steps, zeros, classes, *draws]), feeds)
    assert found[classes].mean() == pytest.approx(0.8, abs=0.03)
    assert found[filled].tolist() == [[7] * 3] * 2 and found[steps].tolist() == [1, 4, 7]
    assert found[zeros].dtype == np.float16 and not found[zeros].any()
    assert [(found[x].mean(), found[x].std()) for x in draws] == [pytest.approx((3, 2), abs=0.2)] * 4


def group_norm(x, gain, shift, groups):
    rows = x.reshape(len(x) * groups, -1)
    return F.group_norm(x, groups, gain, shift), rows.mean(1), (rows.var(1, unbiased=False) + 1e-5) ** -0.5


def lstm(x, kernels, biases, state):
    (h, c), outputs = state, []
    for row in x:
        forget, take, candidate, give = torch.cat([row, h], 1) @ kernels + biases[:, None]
        c = forget.sigmoid() * c + take.sigmoid() * candidate.tanh()
        outputs.append(h := give.sigmoid() * c.tanh())
    return torch.stack(outputs), c


def window(x, new):
    y = x.clone()
    y[:, 1:3, 2:5] = new
    return y


SUM, MEAN, NONE = popart.ReductionType
LABELS, CHANCES = np.array([[1, 3, 0], [3, 2, 2]], np.uint32), abs(normal(2, 3, 4)) / 5
WINDOW, OFFSET, PART = {"axes": [1, 2], "sizes": [2, 3]}, np.array([1, 2], np.uint32), normal(2, 2, 3, 6)
WHOLE, PLACES = (ROWS * 20).astype(np.int32), np.array([[0, 0, 4, 1], [2, 2, 2, 0], [1, 4, 1, 1]], np.int32)
CTC = [normal(7, 3, 5), *(np.array(x, np.uint32) for x in ([[1, 1, 2], [3, 4, 0], [2, 0, 0]], [7, 5, 6], [3, 2, 1]))]


def picked(logs, labels, **how):
    return F.nll_loss(logs.movedim(-1, 1), labels, **how)


def scattered(kind):
    start = torch.full((3, 5), float(kind == "prod"))
    return lambda x, i: start.scatter_reduce(1, i, x, kind, include_self=False)


# The method, its inputs, its further arguments, and the same in PyTorch.
GRAPHCORE = [
    ("groupnormalization", [IMAGE, *normal(2, 4)], [2], lambda *x: group_norm(*x, 2)),
    ("groupnormalization", [ROWS, *normal(2, 4)], [1], lambda *x: group_norm(*x, 1)),
    ("gelu", [ROWS], [], lambda x: F.gelu(x, approximate="tanh")),
    ("geluerf", [ROWS], [], F.gelu),
    ("swish", [ROWS], [], F.silu),
    ("expm1", [ROWS * floats(1e-6, 1, 0, 5)], [], torch.expm1),
    ("log1p", [abs(ROWS) * floats(1e-6, 1, 0, 5)], [], torch.log1p),
    ("atan2", [ROWS * floats(1, 1, 0, 1), normal(3, 4, seed=1) * floats(0, 1, 1, 1)], [], torch.atan2),
    ("fmod", [ROWS * 5, UNIT[::-1].copy()], [], torch.fmod),
    ("remainder", [ROWS * 5, UNIT[::-1].copy()], [], torch.remainder),
    ("round", [ROWS * 3], [], torch.round),
    ("bitwisenot", [WHOLE], [], torch.bitwise_not),
    *((f"bitwise{x}", [WHOLE, PLACES], [], getattr(torch, f"bitwise_{x}")) for x in ("and", "or", "xor")),
    ("bitwisexnor", [WHOLE, PLACES], [], lambda a, b: ~(a ^ b)),
    ("nllloss", [CHANCES, LABELS], [], lambda p, y: picked(p.log(), y)),
    ("nllloss", [CHANCES, LABELS], [MEAN, 3], lambda p, y: picked(p.log(), y, ignore_index=3)),
    ("nllloss", [CHANCES, LABELS], [NONE, 2, True], lambda p, y: picked(p, y, ignore_index=2, reduction="none")),
    ("nllloss", [CHANCES, LABELS * 0], [MEAN, 0], lambda p, y: p.sum() * 0),
    ("l1loss", [ROWS], [0.1], lambda x: 0.1 * x.abs().mean()),
    ("l1loss", [ROWS], [2, NONE], lambda x: 2 * x.abs()),
    ("identityloss", [ROWS], [SUM], torch.sum),
    ("nop", [ROWS], [], torch.clone),
    ("detach", [ROWS], [], lambda x: x.detach() + 0 * x),
    ("replicatedallreduce", [ROWS], [], torch.clone),
    ("scale", [ROWS], [3], lambda x: 3 * x),
    ("scaledadd", [ROWS, UNIT], [2, -1], lambda a, b: 2 * a - b),
    ("dynamicslice", [IMAGE, OFFSET], WINDOW, lambda x, _: x[:, 1:3, 2:5]),
    ("dynamicupdate", [IMAGE, OFFSET, PART], WINDOW, lambda x, _, s: window(x, s)),
    ("dynamicadd", [IMAGE, OFFSET, PART], WINDOW, lambda x, _, s: x + window(x * 0, s)),
    ("dynamiczero", [IMAGE, OFFSET], WINDOW, lambda x, _: window(x, 0)),
    ("reshape", [ROWS], [[2, -1]], lambda x: x.reshape(2, 6)),
    ("slice", [ROWS], [[3], [1], [1]], lambda x: x[:, 1:3]),
    ("reverse", [IMAGE], [[0, 2]], lambda x: x.flip(0, 2)),
    ("subsample", [ROWS], [[2, 3]], lambda x: x[::2, ::3]),
    ("depthtospace", [IMAGE], [2, "CRD"], lambda x: F.pixel_shuffle(x, 2)),
    ("sort", [ROWS], [0, True], lambda x: tuple(x.sort(0, descending=True))),
    *(
        ("scatterreduce", [ROWS, PLACES], [5, 1, popart.ScatterReduction[ours]], scattered(theirs))
        for ours, theirs in {"Sum": "sum", "Max": "amax", "Min": "amin", "Mul": "prod"}.items()
    ),
    ("lstm", [normal(5, 2, 3), normal(4, 7, 4), normal(4, 4), normal(2, 2, 4)], [], lstm),
]


def check(build, arrays, oracle, **options):
    """The values, with their types and shapes, and the gradients of a weighted sum of the first."""
    b = popart.Builder()
    feeds, tensors = (
        fed(b, *arrays),
        [torch.tensor(x) if x.dtype.kind == "f" else torch.tensor(x.astype(int)) for x in arrays],
    )
    learnt = {
        GRADIENT + name: x.requires_grad_() for name, x in zip(feeds, tensors, strict=True) if x.is_floating_point()
    }
    outputs, expected = build(b, list(feeds)), oracle(*tensors)
    outputs, expected = ([outputs], [expected]) if isinstance(outputs, str) else (outputs, expected)
    loss = None
    if learnt:
        weights = normal(*expected[0].shape, seed=5)
        loss = b.aiGraphcore.identityloss([b.aiOnnx.mul([outputs[0], b.aiOnnx.constant(weights)])], SUM)
        (expected[0] * torch.tensor(weights)).sum().backward()
    found = run(opened(b, [*outputs, *learnt], loss, **options), feeds)
    for name, tensor in zip(outputs, expected, strict=True):
        assert found[name].dtype == (np.float32 if tensor.is_floating_point() else np.int32)
        assert b.getTensorShape(name) == list(tensor.shape)
        assert_close(found[name], tensor)
    for name, tensor in learnt.items():
        assert_close(found[name], tensor.grad, name=name)


@pytest.mark.parametrize(("method", "arrays", "more", "oracle"), GRAPHCORE, ids=[case[0] for case in GRAPHCORE])
@pytest.mark.sampled
def test_graphcores_operators(method, arrays, more, oracle):
    arguments, keywords = ([], more) if isinstance(more, dict) else (more, {})
    check(lambda b, ids: getattr(b.aiGraphcore, method)(ids, *arguments, **keywords), arrays, oracle)


@pytest.mark.parametrize(("ours", "theirs"), [(MEAN, "mean"), (NONE, "none")])
@pytest.mark.sampled
def test_ctc_loss(ours, theirs):
    def build(b, ids):
        return b.aiGraphcore.ctcloss([b.aiOnnx.logsoftmax(ids[:1], axis=2), *ids[1:]], ours)

    check(build, CTC, lambda x, *rest: F.ctc_loss(x.log_softmax(2), *rest, reduction=theirs))


def test_the_likelihood_of_a_softmax_is_cut_off_but_keeps_its_gradient():
    def oracle(x, y):
        losses = F.cross_entropy(x, y, reduction="none")
        return losses - (losses + np.log(1e-7)).clamp(min=0).detach()

    arrays = [ROWS * 30, ints(0, 1, 2).astype(np.int32)]
    check(lambda b, ids: b.aiGraphcore.nllloss([b.aiOnnx.softmax(ids[:1]), ids[1]], NONE), arrays, oracle)


def test_strided_groups():
    def oracle(x, gain, shift):
        order = [0, 2, 1, 3]
        return F.group_norm(x[:, order], 2, gain[order], shift[order])[:, order]

    check(
        lambda b, ids: b.aiGraphcore.groupnormalization(ids, 2)[0],
        [IMAGE, *normal(2, 4)],
        oracle,
        groupNormStridedChannelGrouping=True,
    )


def test_several_convolutions():
    def oracle(x, w, v):
        return F.conv2d(x, w, stride=2), F.conv2d(x, v, groups=2) + 0 * w.sum()

    def build(b, ids):
        first, second = b.aiGraphcore.multiconv([ids[:2], ids[::2]], strides=[[2, 2], [1, 1]])
        return b.aiOnnx.add([first, b.aiOnnx.reducesum([second], keepdims=0)])

    check(build, [IMAGE, normal(3, 4, 2, 2), normal(2, 2, 3, 3)], lambda *x: oracle(*x)[0] + oracle(*x)[1].sum())


def test_subgraphs_are_called_looped_scanned_and_chosen():
    def body(b, count, make):
        inner = b.createSubgraphBuilder()
        for result in make(inner, *(inner.addUntypedInputTensor() for _ in range(count))):
            inner.addOutputTensor(result)
        return inner

    def build(b, ids):
        (x, w, flag), op = ids, b.aiOnnx
        layer = body(b, 1, lambda s, y: [s.aiGraphcore.gelu([s.aiOnnx.softmax([s.aiOnnx.matmul([y, w])])])])
        layer.addInputTensorFromParentGraph(w)
        twice = b.aiGraphcore.call(b.aiGraphcore.call([x], 1, layer), 1, layer)
        looped = body(b, 3, lambda s, i, go, y: [s.aiOnnx.identity([go]), s.aiOnnx.matmul([y, w])])
        thrice = op.loop([op.constant(np.array(3)), op.constant(np.array(True)), *twice], 1, looped)
        summed = body(b, 2, lambda s, total, row: [s.aiOnnx.add([total, row]), s.aiOnnx.mul([total, row])])
        _, rows = op.scan([op.constant(np.ones(4, np.float32)), *thrice], 2, summed, 1)
        branches = (body(b, 0, lambda s, name=name: [getattr(s.aiOnnx, name)([rows])]) for name in ("neg", "tanh"))
        return op.logical_if([op.cast([flag], "BOOL")], 1, *branches)[0]

    def oracle(x, w, flag):
        for _ in range(2):
            x = F.gelu((x @ w).softmax(1), approximate="tanh")
        x = x @ w @ w @ w
        return ((1 + x.cumsum(0) - x) * x).tanh()

    check(build, [ROWS, normal(4, 4) / 2, np.array(1, np.int32)], oracle)


def test_unsigned_indices_and_popart_s_32_bit_results():
    def build(b, ids):
        rows = b.aiOnnx.gather(ids[:2])
        right = b.aiOnnx.equal([b.aiOnnx.argmax([rows], axis=1, keepdims=0), ids[1]])
        return b.aiOnnx.mul([b.aiOnnx.reducesum([rows], [1], 0), b.aiOnnx.cast([right], "FLOAT")])

    check(
        build,
        [np.eye(3, dtype=np.float32)[[0, 2, 2]] + 1, np.array([2, 1, 0], np.uint32)],
        lambda t, i: t[i].sum(1) * (t[i].argmax(1) == i),
    )


def test_dropout_acts_in_training_alone_and_follows_the_seed():
    b = popart.Builder()
    (x,) = feeds = fed(b, np.ones((40, 50), np.float32))
    (plain, mask), shaped = b.aiOnnx.dropout([x], 2, 0.25), b.aiGraphcore.shapeddropout([x], [40, 1], 0.5)
    anchors, loss = [plain, shaped], b.aiGraphcore.identityloss([b.aiOnnx.add([plain, shaped])], SUM)
    assert all((array == 1).all() for array in run(opened(b, anchors), feeds).values())
    session = opened(b, [*anchors, mask, GRADIENT + x], loss)
    session.setRandomSeed(7)
    first, second = run(session, feeds), run(session, feeds)
    assert_close(first[plain], first[mask] / 0.75)
    assert_close(first[GRADIENT + x], first[plain] + first[shaped])
    assert first[mask].mean() == pytest.approx(0.75, abs=0.04) and (first[mask] != second[mask]).any()
    assert set(first[shaped].sum(1)) == {0, 100}
    session.setRandomSeed(session.getRandomSeed())
    assert_close(run(session, feeds)[plain], first[plain], 0)


def test_batch_norm_trains_only_with_five_outputs():
    for count in (1, 5):
        b = popart.Builder()
        (x,) = feeds = fed(b, IMAGE)
        factors = abs(normal(4, 4))
        y = b.aiOnnx.batchnormalization([x, *map(b.addInitializedInputTensor, factors)], count)[0]
        gain, shift, mean, variance = map(torch.tensor, factors)
        found = run(opened(b, [y], b.aiGraphcore.l1loss([y], 1)), feeds)[y]
        assert_close(found, F.batch_norm(torch.tensor(IMAGE), mean, variance, gain, shift, training=count == 5))


def test_a_tensor_and_its_gradient_are_printed(capsys):
    b = popart.Builder()
    feeds = fed(b, floats(1, -2))
    y = b.aiGraphcore.printtensor(list(feeds), title="seen")
    assert run(opened(b, [y], b.aiGraphcore.l1loss([y], 3, SUM)), feeds)[y].tolist() == [1, -2]
    assert capsys.readouterr().err == "seen: [ 1. -2.]\nseen_gradient: [ 3. -3.]\n"
