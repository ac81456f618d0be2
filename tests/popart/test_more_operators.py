"""Where PopART has more to an operator than ONNX, and Graphcore's rarer operators, beside PyTorch and NumPy."""

import numpy as np
import pytest
import torch
from oracles import assert_all_close, assert_close, normal
from popart_programs import assert_as_in_pytorch, fed, opened, read, run
from scipy.interpolate import BSpline
from torch.nn import functional as F

from stageline.compat import popart

CUBE, IMAGE, PICKS = normal(2, 4, 3), normal(3, 2, 4, 4), np.uint32([[2, 0, 2], [1, 1, 0]])
SUM = popart.ScatterReduction.Sum


def copied_runs(source, target, *runs):
    result = target.clone()
    for length, start, place in zip(*runs, strict=True):
        result[place : place + length] = source[start : start + length]
    return result


def dilated(x, weight, bias):
    wide = torch.zeros(3, 2, 7, 10)
    wide[..., ::2, ::3] = x
    return F.pad(F.conv2d(wide, weight), (0, 1, 2, 0)) + bias[:, None, None]


DIFFERENTIABLE = {
    "groupedgather": (
        [CUBE, PICKS],
        lambda g, x: g.groupedgather(x, axis=2, group_size=2),
        lambda x, at: torch.stack([x[n][:, at[n]] for n in range(2)]),
    ),
    "groupedscatterreduce": (
        [CUBE, PICKS],
        lambda g, x: g.groupedscatterreduce(x, 5, 2, SUM, 2),
        lambda x, at: torch.zeros(2, 4, 5).scatter_add(2, at[:, None].expand(2, 4, 3), x),
    ),
    "scatterreduce without broadcast": (
        [CUBE[0], PICKS],
        lambda g, x: g.scatterreduce(x, 3, 0, SUM, 0),
        lambda x, at: torch.zeros(3, 3).scatter_add(0, at, x[:2]),
    ),
    "sequenceslice": (
        [normal(5, 2), normal(6, 2), *np.uint32([[2, 1], [3, 0], [0, 4]])],
        lambda g, x: g.sequenceslice(x),
        copied_runs,
    ),
    "reducemedian": ([CUBE], lambda g, x: g.reducemedian(x, [1], 0)[0], lambda x: x.median(1).values),
    "tensorremap": ([CUBE], lambda g, x: g.tensorremap(x, popart.TensorRemapType.Fwd), lambda x: x),
    "replicatedreducescatter": ([CUBE], lambda g, x: g.replicatedreducescatter(x), torch.flatten),
    "multiconv": (
        [IMAGE, normal(2, 2, 2, 2), normal(2)],
        lambda g, x: g.multiconv([x], inDilations=[[2, 3]], outPads=[[2, 0, 0, 1]])[0],
        dilated,
    ),
    "splineweighting": (
        [normal(2, 4), normal(3, 4, 5), normal(2, 3), PICKS],
        lambda g, x: g.splineweighting(x),
        lambda x, weights, basis, at: torch.einsum("ei,esio,es->eo", x, weights[at], basis),
    ),
}


@pytest.mark.parametrize("name", DIFFERENTIABLE)
@pytest.mark.slow
def test_values_and_gradients(name):
    (arrays, write, oracle), b = DIFFERENTIABLE[name], popart.Builder()
    feeds = fed(b, *arrays)
    assert_as_in_pytorch(b, write(b.aiGraphcore, list(feeds)), feeds, oracle)


TIES, STEPS = np.float32([-2.5, -0.5, 0.49999997, 0.5, 1.5, 2.2]), np.float32([-0.5, 0.5, 2])
PLAIN = {
    "round": ([TIES], lambda g, x: g.round(x), np.float32([-3, -1, 0, 1, 2, 2])),
    "nearbyint": ([TIES], lambda g, x: g.nearbyint(x), np.rint(TIES)),
    "incrementmod": ([PICKS], lambda g, x: g.incrementmod(x, 2, 3), (PICKS + 2) % 3),
    "bucketize": ([TIES, STEPS], lambda g, x: g.bucketize(x), np.int32(STEPS.searchsorted(TIES))),
    "bucketize right": ([TIES, STEPS], lambda g, x: g.bucketize(x, 1), np.int32(STEPS.searchsorted(TIES, "right"))),
    "median's index": ([CUBE], lambda g, x: g.reducemedian(x)[1], np.int32([[[CUBE.ravel().argsort()[11]]]])),
    "normalize_image": (
        [np.uint8(PICKS), np.float16(STEPS), np.float16([1, 2, 3])],
        lambda g, x: g.normalize_image(x, 0.5),
        np.float16(np.pad((PICKS / 2 - STEPS) * [1, 2, 3], [(0, 0), (0, 1)])),
    ),
}


@pytest.mark.parametrize("name", PLAIN)
@pytest.mark.sampled
def test_values_and_types(name):
    (arrays, write, expected), b = PLAIN[name], popart.Builder()
    feeds = fed(b, *arrays)
    y = write(b.aiGraphcore, list(feeds))
    np.testing.assert_array_equal(run(opened(b, [y]), feeds)[y], expected, strict=True)


@pytest.mark.parametrize("degree", [1, 2, 3])
@pytest.mark.slow
def test_a_spline_s_basis_is_scipy_s(degree):
    b, points, sizes = popart.Builder(), np.float32([[0.1, 0.7], [0.55, 0.3]]), np.int32([5, 6])
    feeds = fed(b, points, sizes, np.uint8([1, 1]))
    basis, index = run(opened(b, b.aiGraphcore.splinebasis(list(feeds), degree)), feeds).values()
    first, second = (
        BSpline.design_matrix(x * (size - degree), np.arange(-degree, size + 1.0), degree).toarray()
        for x, size in zip(points.T.astype(float), sizes, strict=True)
    )
    np.put_along_axis(found := np.zeros((2, 30)), index, basis, 1)
    assert_close(found, (second[:, :, None] * first[:, None]).reshape(2, 30))


@pytest.mark.parametrize("opset", [10, 11])
@pytest.mark.sampled
def test_clip_has_no_gradient_at_its_limits(opset):
    b = popart.Builder(opsets={"ai.onnx": opset})
    (x,) = feeds = fed(b, TIES)
    limits = [b.aiOnnx.constant(np.float32([at])) for at in (-0.5, 1.5)]
    y = b.aiOnnx.clip([x, *limits]) if opset == 11 else b.aiOnnx.clip([x], min=-0.5, max=1.5)
    assert_as_in_pytorch(b, y, feeds, lambda x: F.hardtanh(x, -0.5, 1.5))


def normed(b, x, shape, detached=False):
    factors = dict(zip("gbmv", abs(normal(4, *shape)), strict=True))
    names = [b.addInitializedInputTensor(array, name) for name, array in factors.items()]
    return [x, *names[:2], *(b.aiGraphcore.detach([name]) if detached else name for name in names[2:])], factors


@pytest.mark.parametrize("form", ["standard", "by element", "detached", "graphcore"])
@pytest.mark.parametrize("training", [True, False])
@pytest.mark.slow
def test_a_batch_norm_with_five_outputs_uses_the_batch_s_statistics(form, training):
    b, axes = popart.Builder(opsets={"ai.onnx": 7}), 0 if form == "by element" else (0, 2, 3)
    (x,) = feeds = fed(b, IMAGE)
    mean, variance = IMAGE.mean(axes), IMAGE.var(axes, ddof=int(form == "graphcore"))
    inputs, factors = normed(b, x, mean.shape, form == "detached")
    if form == "graphcore":
        outputs = b.aiGraphcore.batchnormalization(inputs, 5, momentum=0.8)
    else:
        outputs = b.aiOnnx.batchnormalization(inputs, 5, momentum=0.8, spatial=int(form != "by element"))
    loss = training and b.aiGraphcore.l1loss(outputs[:1], 1)
    session = opened(b, outputs, loss, popart.ConstSGD(0.1, weight_decay=0.5))
    running = {"m": 0.8 * factors["m"] + 0.2 * mean, "v": 0.8 * factors["v"] + 0.2 * variance}
    unit = (IMAGE - IMAGE.mean(axes, keepdims=True)) / np.sqrt(IMAGE.var(axes, keepdims=True) + 1e-5)
    gain, shift = (factors[name].reshape(IMAGE.mean(axes, keepdims=True).shape) for name in "gb")
    expected = unit * gain + shift, *running.values(), mean, variance
    assert_all_close(run(session, feeds), dict(zip(outputs, expected, strict=True)))
    assert_all_close(read(session, "m", "v"), running if training else {name: factors[name] for name in "mv"})


@pytest.mark.slow
def test_a_batch_norm_by_element_has_pytorch_s_gradients():
    b = popart.Builder(opsets={"ai.onnx": 7})
    feeds = fed(b, IMAGE, *abs(normal(4, 2, 4, 4)))

    def oracle(x, gain, shift, *_):
        return F.batch_norm(x.flatten(1), None, None, gain.flatten(), shift.flatten(), True).reshape(x.shape)

    assert_as_in_pytorch(b, b.aiOnnx.batchnormalization(list(feeds), 5, spatial=0)[0], feeds, oracle)


def test_a_weight_is_overwritten_after_each_batch_until_the_program_aborts():
    b = popart.Builder()
    x, total = b.addInputTensor("FLOAT", [1]), b.addInitializedInputTensor(np.float32([0]), "total")
    y = b.aiGraphcore.copyvarupdate([total, b.aiOnnx.add([total, x])])
    b.aiGraphcore.abort([b.aiOnnx.greater([y, b.aiOnnx.constant(np.float32(7))])])
    session, feeds = opened(b, [y], batches=3, constantWeights=False), {x: np.float32([1, 2, 3])}
    assert run(session, feeds)[y].ravel().tolist() == [1, 3, 6] and read(session, total)[total] == 6
    with pytest.raises(popart.poplar_runtime_error, match="aborted"):
        run(session, feeds)


def test_a_tensor_is_printed_in_the_format_given(capsys):
    b = popart.Builder()
    feeds = fed(b, STEPS)
    how = {"digits": 2, "floatFormat": 1, "separator": ",", "openBracket": "(", "closeBracket": ")"}
    run(opened(b, [b.aiGraphcore.printtensor(list(feeds), title="x", **how)]), feeds)
    assert capsys.readouterr().err == "x: (-0.50,0.50,2.00)\n"


@pytest.mark.parametrize("shape", [(2, 0, 3), (0, 2, 3)])
@pytest.mark.slow
def test_tensors_with_no_elements_train(shape):
    b = popart.Builder()
    x, at = feeds = fed(b, normal(*shape), np.int32([2, 1]))
    y = b.aiOnnx.gather([b.aiOnnx.batchnormalization(normed(b, x, shape[1:2])[0], 5)[0], at], 2)
    assert_as_in_pytorch(b, y, feeds, lambda x, at: x[..., at])
