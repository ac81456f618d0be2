"""What PopART takes although ONNX, its version converter or ONNX Runtime does not."""

import numpy as np
import onnx
import pytest
import torch
from oracles import assert_close, normal
from popart_programs import GRADIENT, fed, opened, read, run
from torch.nn import functional as F

import stageline as sl
from stageline.compat import popart

SUM, X, IMAGE = popart.ReductionType.Sum, normal(3, 4), normal(2, 4, 3, 3)
COUNTS, KERNEL = np.array([5, 2, 3], np.uint32), normal(2, 4, 2, 2)


def ints(*numbers, dtype=np.int64):
    return np.array(numbers, dtype)


def response_norm(x, size):
    sums = [(x[:, max(c - (size - 1) // 2, 0) : c + size // 2 + 1] ** 2).sum(1) for c in range(x.shape[1])]
    return x / (1 + torch.stack(sums, 1) / size) ** 0.75


def by_element(x):
    return (x - 0.5) / (0.5 + 1e-5) ** 0.5 * 0.5 + 0.5


def recurrence(x):
    first = (x[0] @ torch.tensor(X).T).tanh()
    return torch.stack([first, (x[1] @ torch.tensor(X).T + first @ torch.tensor(X[:, :3]).T).tanh()])[:, None]


WIDE = {"kernel_shape": [2, 2], "pads": [2, 0, 0, 0]}
# The opset, the method, its fed input, its constant ones, its attributes, and the same in PyTorch.
FORMS = [
    (10, "flatten", IMAGE, [], {"axis": -1}, lambda x: x.flatten(0, 2)),
    (10, "concat", X, [X], {"axis": -1}, lambda x: torch.cat([x, torch.tensor(X)], 1)),
    (10, "unsqueeze", X, [], {"axes": [-1]}, lambda x: x[..., None]),
    (6, "add", X[:, :1].copy(), [X[0]], {}, lambda x: x + torch.tensor(X[0])),
    (11, "topk", X, [np.array(2)], {}, lambda x: x.topk(2)[0]),
    (9, "topk", COUNTS, [], {"k": 2}, lambda x: np.array([5, 3], np.uint32)),
    (10, "slice", X, [ints(1, dtype=np.int32), ints(3), ints(0, dtype=np.uint32)], {}, lambda x: x[1:]),
    (10, "gather", X, [ints()], {}, lambda x: x[:0]),
    (10, "logical_and", X.clip(0), [X], {}, lambda x: X > 0),
    (10, "sum", COUNTS, [COUNTS], {}, lambda x: COUNTS * 2),
    (10, "pow", COUNTS, [COUNTS], {}, lambda x: COUNTS**COUNTS),
    (
        10,
        "onehot",
        COUNTS,
        [np.array(6, np.int32), ints(0, 1, dtype=np.int32)],
        {},
        lambda x: np.eye(6, dtype="i")[COUNTS],
    ),
    (10, "lrn", IMAGE, [], {"size": 2, "alpha": 1}, lambda x: response_norm(x, 2)),
    (10, "lrn", IMAGE[0], [], {"size": 3, "alpha": 1}, lambda x: response_norm(x, 3)),
    (10, "conv", IMAGE, [KERNEL], {"pads": [-1, 0, 0, 0]}, lambda x: F.conv2d(x[:, :, 1:], torch.tensor(KERNEL))),
    (
        10,
        "averagepool",
        IMAGE,
        [],
        {"count_include_pad": 1, **WIDE},
        lambda x: F.avg_pool2d(F.pad(x, [0, 0, 2, 0]), 2, 1),
    ),
    (7, "batchnormalization", IMAGE, [np.full((4, 3, 3), 0.5, "f")] * 4, {"num_outputs": 1, "spatial": 0}, by_element),
    (10, "rnn", normal(2, 1, 4), [X[None], X[None, :, :3]], {"num_outputs": 1}, recurrence),
]


@pytest.mark.parametrize(("opset", "method", "x", "rest", "attrs", "oracle"), FORMS, ids=[x[1] for x in FORMS])
@pytest.mark.sampled
def test_shapes_values_and_gradients(opset, method, x, rest, attrs, oracle):
    b = popart.Builder(opsets={"ai.onnx": opset})
    (name,) = feeds = fed(b, x)
    y = getattr(b.aiOnnx, method)([name, *map(b.aiOnnx.constant, rest)], **attrs)
    y, leaf = y if isinstance(y, str) else y[0], torch.tensor(x, requires_grad=x.dtype.kind == "f")
    expected = oracle(leaf)
    assert b.getTensorShape(y) == list(expected.shape)
    if isinstance(expected, np.ndarray):
        np.testing.assert_array_equal(run(opened(b, [y]), feeds)[y], expected, strict=True)
        return
    found = run(opened(b, [y, GRADIENT + name], b.aiGraphcore.l1loss([y], 1, SUM)), feeds)
    expected.abs().sum().backward()
    assert_close(found[y], expected.detach().numpy())
    assert_close(found[GRADIENT + name], leaf.grad.numpy())


def test_the_builder_folds_what_decides_a_shape():
    b = popart.Builder()
    op, (x,) = b.aiOnnx, (feeds := fed(b, X))
    columns = op.gather([op.shape([x]), op.constant(ints(1))])
    y = op.reshape([x, op.concat([columns, op.constant(ints(-1))], 0)])
    scales = [b.addInitializedInputTensor(np.array([n], np.float32)) for n in (1, 2)]
    z = op.resize([y, op.concat(scales, 0)])
    assert b.getTensorShape(z) == [4, 6]
    assert_close(run(opened(b, [z]), feeds)[z], X.reshape(4, 3).repeat(2, 1))


@pytest.mark.parametrize("count", [1, 5])
def test_only_batches_move_a_batch_norm_s_statistics(count):
    b = popart.Builder()
    feeds, weights = fed(b, X), [b.addInitializedInputTensor(np.ones(4, np.float32), name) for name in "gbmv"]
    outputs = b.aiOnnx.batchnormalization([*feeds, *weights], count)[:3]
    session = opened(b, outputs, b.aiGraphcore.l1loss(outputs[:1], 1), popart.ConstSGD(0.1, weight_decay=0.5))
    found, share = run(session, feeds), 0.1 * (count > 1)
    expected = {"m": 1 + share * (X.mean(0) - 1), "v": 1 + share * (X.var(0) - 1)}
    for name, array in read(session, "m", "v").items():
        assert_close(array, expected[name])
    for output, name in zip(outputs[1:], "mv", strict=False):
        assert_close(found[output], expected[name])


@pytest.mark.parametrize("opset", [6, 9])
def test_an_old_dropout_s_mask_can_be_read(opset):
    b = popart.Builder(opsets={"ai.onnx": opset})
    y, mask = b.aiOnnx.dropout(list(feeds := fed(b, IMAGE)), 2, ratio=0.5)
    found = run(opened(b, [y, mask], b.aiGraphcore.l1loss([y], 1)), feeds)
    assert 0 < found[mask].mean() < 1
    assert_close(found[y], 2 * IMAGE * found[mask])


@pytest.mark.parametrize(("going", "trips"), [(True, 2), (False, 3), (True, 0)])
def test_any_operator_in_bodies_that_inputs_steer(going, trips):
    b = popart.Builder()
    x, condition, limit = feeds = fed(b, X, np.array(going), np.array(trips, np.int32))
    body = b.createSubgraphBuilder()
    _, more, carried = (body.addUntypedInputTensor() for _ in range(3))
    then, otherwise = body.createSubgraphBuilder(), body.createSubgraphBuilder()
    then.addOutputTensor(then.aiGraphcore.scaledadd([then.aiOnnx.softmax([carried]), then.aiGraphcore.detach([x])], 2))
    otherwise.addOutputTensor(carried)
    body.addOutputTensor(more)
    body.addOutputTensor(body.aiOnnx.logical_if([condition], 1, otherwise, then)[0])
    y = b.aiGraphcore.scale(b.aiOnnx.loop([limit, b.aiOnnx.constant(np.array(True)), x], 1, body), 3)
    expected = torch.tensor(X)
    for _ in range(trips * going):
        expected = 2 * expected.softmax(1) + torch.tensor(X)
    assert_close(run(opened(b, [y]), feeds)[y], 3 * expected.numpy())
    with pytest.raises(popart.popart_exception, match="a loop's trips"):
        opened(b, [GRADIENT + x], b.aiGraphcore.l1loss([y], 1))


def test_a_file_without_outputs_gives_its_last_results():
    b = popart.Builder()
    y = b.aiGraphcore.scale([b.aiOnnx.relu(list(feeds := fed(b, X)))], 2)
    found = sl.Session(onnx.load_from_string(b.getModelProto())).run(feeds)
    assert list(found) == [y]
    assert_close(found[y], 2 * X.clip(0))


def test_an_attribute_of_one_s_own_keeps_its_kind():
    b = popart.Builder()
    y = b.aiOnnx.relu(list(fed(b, X)))
    b.addNodeAttribute("scale", 3, {y})
    assert b.getInt64NodeAttribute("scale", {y}) == 3
