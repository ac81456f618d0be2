"""Placement, schedules and transfers: any layout gives the one-device result."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from onnx import helper
from oracles import BACKENDS, assert_all_close, assert_close, chain, mlp, mlp_feeds, normal, torch_mlp, torch_weights

import stageline as sl
from stageline.compiler import schedules
from stageline.compiler.lowering.simulation import check_deadlock
from stageline.compiler.plan import Recv, Send
from stageline.ir.graph import Phase

pytestmark = pytest.mark.timeout(120)

LAYOUTS = {
    "tied across devices": [(0, 0), (1, 1), (2, 2)],
    "tied on one device": [(0, 0), (1, 1), (2, 0)],
    "three stages on one device": [(0, 0), (1, 0), (2, 0)],
    "stages only, with gaps": [(1,), (5,), (9,)],
    "devices only": [(None, 0), (None, 0), (None, 1)],
    "partly annotated": [None, (0, 1), (1, 0)],
}


def trained(model, accumulation=3, **options):
    optimizer = sl.optim.Lamb(0.05, max_grad_norm=0.5)
    options |= {"accumulation": accumulation, "batches_per_step": 3, "seed": 7}
    with sl.Session(model, loss="loss", optimizer=optimizer, **options) as session:
        return session.run(mlp_feeds(3 * accumulation)) | session.weights()


def plan_of(session):
    return session._shared.latest


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(("schedule", "accumulation"), [("gpipe", 4), ("1f1b", 5), ("1f1b", 1)])
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.sampled
def test_annotated_layouts(layout, schedule, accumulation, backend):
    actual = trained(mlp(LAYOUTS[layout], dropout=0.3), accumulation, schedule=schedule, backend=backend)
    assert_all_close(actual, trained(mlp(dropout=0.3), accumulation))


@pytest.mark.parametrize("devices", [1, 2, 5])
@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.sampled
def test_a_device_count_overrides_annotations(devices, recompute):
    model = mlp(LAYOUTS["tied across devices"], dropout=0.3)
    assert len(sl.Session(model, devices=devices).report().devices) == devices
    assert_all_close(trained(model, devices=devices, recompute=recompute), trained(model))


def test_stages_are_balanced_by_work_not_by_node_count():
    report = sl.Session(chain([512, 512, 128, 128, 128, 128, 512, 128]), devices=2).report()
    assert [stage.weights for stage in report.stages] == [("w0",), ("w1", "w2", "w3", "w4", "w5", "w6")]
    report = sl.Session(chain([256] * 9), devices=4).report()
    assert [len(stage.weights) for stage in report.stages] == [2, 2, 2, 2]


def test_a_new_shape_keeps_the_weights_and_the_placement():
    sessions = [sl.Session(mlp(batch="n"), loss="loss", optimizer=sl.optim.Adam(0.1), devices=n) for n in (1, 3)]
    placements = set()
    for batch in (1, 300, 3, 1):
        assert_all_close(*(session.run(mlp_feeds(1, batch)) for session in sessions))
        placements.add(tuple(stage.weights for stage in sessions[1].report().stages))
    assert_all_close(*(session.weights() for session in sessions))
    assert len(placements) == 1
    assert sessions[1].report().compiles == 2  # one for the first size, and one for all others


def test_stashes_follow_the_schedule_and_shrink_with_recomputation():
    def stashes(**options):
        model = chain([64] * 9, stages=[0] * 4 + [1] * 4)
        session = sl.Session(model, loss="loss", optimizer=sl.optim.SGD(), accumulation=8, **options)
        return [device.memory.stashes for device in session.report().devices]

    first, last = stashes(schedule="1f1b")
    assert stashes(schedule="gpipe") == pytest.approx([first * 4, last * 8], rel=0.01)
    assert stashes(recompute=True)[0] < first / 3


def test_scratch_space_is_reused():
    (device,) = sl.Session(chain([64] * 30)).report().devices
    assert device.memory.scratch <= 3 * 16 * 64 * 4


def test_a_frozen_first_stage_has_no_backward_pass():
    b = sl.Builder()
    with b.place(stage=0):
        hidden = b.input("x", "float32", [2, 3]) @ b.weight("frozen", normal(3, 3))
    with b.place(stage=1):
        loss = (hidden @ b.weight("head", np.zeros((3, 1), np.float32))).sum()
    with sl.Session(b.model({"loss": loss}), loss="loss", optimizer=sl.optim.SGD(1), trainable="h*") as session:
        session.run({"x": normal(2, 3)})
        assert session.report().trainable == ("head",)
        assert [program.phase for program in plan_of(session).programs if program.stage == 0] == [Phase.FORWARD]
    expected = {"frozen": normal(3, 3), "head": -(normal(2, 3) @ normal(3, 3)).sum(0)[:, None]}
    assert_all_close(session.weights(), expected)


def test_a_shape_read_before_a_cut_does_not_send_its_tensor():
    b = sl.Builder()
    with b.place(stage=0):
        wide = b.op.Relu(b.input("x", "float32", ["n", 100]))
        narrow = wide.sum(1)
    with b.place(stage=1):
        y = narrow / b.op.Shape(wide)[1].astype("float32")
    with sl.Session(b.model({"y": y})) as session:
        assert_close(session.run({"x": np.ones((3, 100))})["y"], np.ones(3))
        assert [x.value.size for x in plan_of(session).devices[0].instructions if isinstance(x, Send)] == [3]


def test_a_tensor_used_only_inside_a_later_branch_arrives():
    b = sl.Builder()
    with b.place(stage=0):
        early = b.op.Exp(b.input("x", "float32", [3]))
    with b.place(stage=1):
        branches = {"then_branch": b.subgraph(lambda: early + 1), "else_branch": b.subgraph(lambda: -early)}
        y = b.op.If(b.input("up", "bool", []), **branches)
    with sl.Session(b.model({"y": y}), batches_per_step=2) as session:
        assert session.run({"x": np.zeros((2, 3)), "up": [True, False]})["y"].tolist() == [[2] * 3, [-1] * 3]


def test_popart_attributes_place_an_old_model():
    nodes = [
        helper.make_node("Softmax", ["h"], ["y"], __pipeline_stage=1, __ipu_number=1),
        helper.make_node("Relu", ["x"], ["h"], __pipeline_stage=0, __ipu_number=0),
    ]
    x, y = (helper.make_tensor_value_info(name, 1, [2, 3, 4]) for name in "xy")
    model = helper.make_model(helper.make_graph(nodes, "old", [x], [y]), opset_imports=[helper.make_opsetid("", 9)])
    with sl.Session(model) as session:
        expected = torch.tensor(normal(2, 3, 4)).relu().flatten(1).softmax(1).reshape(2, 3, 4)
        assert_close(session.run({"x": normal(2, 3, 4)})["y"], expected)
        assert [stage.device for stage in session.report().stages] == [0, 1]


@pytest.mark.parametrize("layout", ["tied across devices", "tied on one device"])
def test_any_gradient_can_be_fetched(layout):
    names, feeds = ["tied", "bias", "first", "logits", "loss", "x"], mlp_feeds(1)
    with sl.Session(
        mlp(LAYOUTS[layout]), loss="loss", optimizer=sl.optim.SGD(), outputs=map(sl.grad, names)
    ) as session:
        tensors = torch_weights(session) | {"x": torch.tensor(feeds["x"][0], requires_grad=True)}
        tensors |= torch_mlp(tensors, tensors["x"], feeds["y"][0])
        expected = torch.autograd.grad(tensors["loss"], [tensors[name] for name in names])
        assert_all_close(session.run(feeds), {sl.grad(name): x[None] for name, x in zip(names, expected, strict=True)})


def test_a_stage_cannot_depend_on_a_later_one():
    with pytest.raises(sl.Error, match=r"stage 1\) depends on first \(Tanh, stage 2\)"):
        sl.Session(mlp([(2,), (1,), (3,)]))


def test_a_stage_has_one_device():
    with pytest.raises(sl.Error, match="Stage 0 is placed on both device 0 and device 1"):
        sl.Session(mlp([(0, 0), (0, 1), (1, 1)]))


def test_too_many_devices():
    with pytest.raises(sl.Error, match="cannot be split over 50"):
        sl.Session(mlp(), devices=50)


def test_a_schedule_that_cannot_finish_is_refused(monkeypatch):
    monkeypatch.setitem(
        schedules.SCHEDULES, "backwards", lambda *arguments: [lane[::-1] for lane in schedules.gpipe(*arguments)]
    )
    with pytest.raises(sl.Error, match="would deadlock"):
        sl.Session(mlp(), loss="loss", optimizer=sl.optim.SGD(), schedule="backwards")


def test_the_deadlock_check_finds_a_receive_that_comes_too_soon():
    plan = plan_of(sl.Session(mlp(), loss="loss", optimizer=sl.optim.SGD(), devices=2))
    check_deadlock(plan)
    receives_first = sorted(plan.devices[0].passes, key=lambda x: not isinstance(x, Recv))
    plan.devices[0] = replace(plan.devices[0], passes=receives_first)
    with pytest.raises(sl.Error, match="deadlock, with device 0 at `recv .* and device 1 at `recv"):
        check_deadlock(plan)
