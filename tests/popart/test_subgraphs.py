"""Calls, branches, loops and scans, as PopART's programs write them."""

import numpy as np
import pytest
import torch
from oracles import assert_close, normal
from popart_programs import assert_as_in_pytorch, fed, opened, read, run

import stageline as sl
from stageline.compat import popart

X, W = normal(3, 3), normal(3, 3, seed=1)
INFO = popart.TensorInfo(X)


@pytest.mark.parametrize("passed", [True, False])
def test_a_parent_s_tensor_is_passed_or_else_read_where_it_is(passed):
    b = popart.Builder()
    x, w = feeds = fed(b, X, W)
    callee = b.createSubgraphBuilder()
    callee.addInputTensorFromParentGraph(x)
    callee.addOutputTensor(callee.aiOnnx.matmul([x, callee.addUntypedInputTensor()]))
    (y,) = b.aiGraphcore.call([b.aiOnnx.neg([x]), w] if passed else [w], 1, callee)
    assert b.getTensorShape(y) == [3, 3]
    assert_as_in_pytorch(b, y, feeds, lambda x, w: (-x if passed else x) @ w)


@pytest.mark.slow
def test_nested_and_repeated_calls_train_a_weight(tmp_path):
    b = popart.Builder()
    (x,), w = (feeds := fed(b, X)), b.addInitializedInputTensor(W, "w")
    outer = b.createSubgraphBuilder()
    inner = outer.createSubgraphBuilder()
    inner.addOutputTensor(inner.aiOnnx.tanh([inner.aiOnnx.matmul([inner.addInputTensor(INFO), w])]))
    first = outer.addInputTensor(INFO)
    outer.addOutputTensor(outer.aiGraphcore.call(outer.aiGraphcore.call([first], 1, inner), 1, inner)[0])
    outer.addOutputTensor(first)
    y = b.aiOnnx.add(b.aiGraphcore.call(b.aiGraphcore.call([x], 2, outer, debugName="first")[:1], 2, outer))
    b.saveModelProto(filename=tmp_path / "model.onnx")
    weight, layers = torch.tensor(W, requires_grad=True), [torch.tensor(X)]
    for _ in range(4):
        layers.append((layers[-1] @ weight).tanh())
    (expected := layers[4] + layers[2]).abs().mean().backward()
    session = opened(b, [y], b.aiGraphcore.l1loss([y], 1))
    assert_close(run(session, feeds)[y], expected.detach())
    assert_close(read(session, "w")["w"], W - 0.1 * weight.grad.numpy())
    assert_close(sl.Session(tmp_path / "model.onnx").run(feeds)[y], expected.detach())


def test_subgraphs_side_by_side_share_names_and_choose_their_opset():
    b = popart.Builder()
    first, second = b.createSubgraphBuilder(), b.createSubgraphBuilder()
    names = [each.aiOnnx.abs([each.addInputTensor(INFO)]) for each in (first, second)]
    assert names == ["Abs:0"] * 2 and b.aiOnnxOpset11.abs([b.addInputTensor(INFO)]) == "Abs:0/1"
    assert first.aiOnnxOpset9.neg(names[:1]) == "Neg:0" and b.opsets["ai.onnx"] == 11


@pytest.mark.parametrize("condition", [True, False])
@pytest.mark.slow
def test_branches_list_what_they_read(condition):
    b = popart.Builder()
    x, w, flag = feeds = fed(b, X, W, np.array(condition))
    branches = [b.createSubgraphBuilder() for _ in range(2)]
    for branch, op in zip(branches, ("add", "matmul"), strict=True):
        branch.addInputTensorFromParentGraph(x), branch.addInputTensorFromParentGraph(w)
        branch.addOutputTensor(getattr(branch.aiOnnx, op)([x, w]))
    (y,) = b.aiOnnx.logical_if([flag], 1, *branches, name="choice")
    assert_close(run(opened(b, [y]), feeds)[y], X @ W if condition else X + W)
    assert_as_in_pytorch(b, y, feeds, lambda x, w, flag: x @ w if flag else x + w)


@pytest.mark.parametrize("limit", [5, 100])
@pytest.mark.slow
def test_a_loop_that_ends_early_stacks_zeros_for_the_rest(limit):
    b, body = popart.Builder(opsets={"ai.onnx": 11}), popart.Builder(opsets={"ai.onnx": 11})  # their names clash
    (x,) = feeds = fed(b, np.float32([1]))
    *_, carried = (body.addInputTensor(*info) for info in (("INT64", []), ("BOOL", []), ("FLOAT", [1])))
    doubled = body.aiOnnx.add([carried, carried])
    going = body.aiOnnx.less([doubled, body.aiOnnx.constant(np.float32(limit))])
    for name in (body.aiGraphcore.reshape(going, []), doubled, doubled):
        body.addOutputTensor(name)
    last, rows = b.aiOnnx.loop([b.aiOnnx.constant(np.array(4)), b.aiOnnx.constant(np.array(True)), x], 2, body)
    found = run(opened(b, [last, rows]), feeds)
    assert found[rows].tolist() == [[2], [4], [8], [16 * (limit > 8)]] and found[last] == found[rows].max()


def test_a_callee_runs_in_the_stage_of_its_call():
    b = popart.Builder()
    (y,) = feeds = fed(b, X)
    callee = b.createSubgraphBuilder()
    with callee.pipelineStage(0):
        callee.addOutputTensor(callee.aiOnnx.sin([callee.addUntypedInputTensor()]))
    for stage in range(2):
        with b.virtualGraph(stage), b.pipelineStage(stage):
            (y,) = b.aiGraphcore.call([y], 1, callee)
    session = opened(b, [y], ipus=2, enablePipelining=True, virtualGraphMode=popart.VirtualGraphMode.Manual)
    assert_close(run(session, feeds)[y], np.sin(np.sin(X)))


@pytest.mark.slow
def test_a_callback_sees_packed_sequences_a_batch_at_a_time():
    b, lengths = popart.Builder(), np.uint32([2, 3, 1, 3])
    offsets, rows = np.uint32(lengths.cumsum() - lengths), normal(9, 3)
    data, *where = feeds = fed(b, rows, offsets, lengths)
    callback = b.createSubgraphBuilder()
    x = callback.addInputTensor("FLOAT", [2, 3, 3])
    callback.addOutputTensor(callback.aiOnnx.sub([x, callback.aiOnnx.reducesum([x], axes=[1])]))
    y = b.aiGraphcore.packedDataBlock([data, *where, *where], [3], 9, 2, callback)
    expected = np.concatenate([each - each.sum(0) for each in np.split(rows, offsets[1:])])
    assert_close(run(opened(b, [y]), feeds)[y], expected)


@pytest.mark.slow
def test_a_loop_s_counter_and_condition_may_be_of_any_form():
    b = popart.Builder()
    x, trips, going = feeds = fed(b, np.int32([1, 2]), np.int32([3]), np.array([True]))
    body = b.createSubgraphBuilder()
    trip, _, carried = (body.addInputTensor(*info) for info in (("INT32", [1]), ("BOOL", [1]), ("INT32", [2])))
    body.addOutputTensor(going)
    body.addOutputTensor(body.aiOnnx.add([carried, trip]))
    (y,) = b.aiOnnx.loop([trips, going, x], 1, body)
    assert run(opened(b, [y]), feeds)[y].tolist() == [1 + 3, 2 + 3]
