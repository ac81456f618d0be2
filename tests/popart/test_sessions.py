"""Anchors, step IO, host and device weights, placement and options."""

import numpy as np
import onnx
import pytest
import torch
from oracles import assert_all_close, assert_close, normal
from popart_programs import GRADIENT, fed, opened, options, read, run

from stageline.compat import popart

pytestmark = pytest.mark.timeout(120)

SUM, MANUAL = popart.ReductionType.Sum, popart.VirtualGraphMode.Manual
Kind, Refusal = popart.AnchorReturnType, popart.popart_exception


def network(places=((), (), ()), dtype=np.float32):
    """Three layers, of which the first and the last share a weight. A place is an IPU, and perhaps a stage."""
    b = popart.Builder()
    x = y = b.addInputTensor(popart.TensorInfo(dtype, [1, 4]), "x")
    w, v = (b.addInitializedInputTensor(normal(4, 4, seed=n).astype(dtype) / 2, name) for n, name in enumerate("wv"))
    for weight, place in zip((w, v, w), places, strict=True):
        made = [product := b.aiOnnx.matmul([y, weight]), y := b.aiOnnx.tanh([product])]
        made += [loss := b.aiGraphcore.l1loss([y], 0.5, SUM)]
        for name in made:
            for annotate, number in zip((b.virtualGraph, b.pipelineStage), place, strict=False):
                annotate(name, number)
    return b, x, y, loss


def in_pytorch(data, share=1.0):
    """For [batches, micro-batches, 1, 4]: the outputs, the inputs' gradients, and the weights at the end."""
    w, v = (torch.tensor(normal(4, 4, seed=n) / 2, requires_grad=True) for n in range(2))
    optimizer, outputs, inputs = torch.optim.SGD([w, v], 0.1 * share), [], torch.tensor(data, requires_grad=True)
    for x in inputs:
        optimizer.zero_grad()
        outputs.append((((x @ w).tanh() @ v).tanh() @ w).tanh())
        (0.5 * outputs[-1].abs().sum()).backward()
        optimizer.step()
    return (
        torch.stack(outputs).detach().numpy(),
        inputs.grad.numpy(),
        {"w": w.detach().numpy(), "v": v.detach().numpy()},
    )


def counts(a, r):
    return {
        "enableGradientAccumulation": a > 1,
        "accumulationFactor": a,
        "enableReplicatedGraphs": True,
        "replicatedGraphCount": r,
    }


@pytest.mark.parametrize(("n", "a", "r"), [(4, 3, 2), (4, 1, 1), (2, 1, 2), (2, 3, 1)])
@pytest.mark.parametrize("kind", ["ALL", "Final", "sum", "EveryN"])
@pytest.mark.sampled
def test_anchors_have_popart_s_shapes(kind, n, a, r):
    (b, x, y, loss), data = network(), normal(n, a * r, 1, 4)
    art = Kind(kind, 2) if kind == "EveryN" else Kind(kind)
    session = opened(b, dict.fromkeys([y, GRADIENT + x], art), loss, popart.ConstSGD(0.1, 0, 4), n, r, **counts(a, r))
    found, (outputs, gradients, weights) = run(session, {x: data.reshape(-1)}), in_pytorch(data)
    for name, rows in ((y, outputs), (GRADIENT + x, 4 * gradients)):
        rows = rows.reshape(n * a, r, 1, 4)
        kept = {
            "ALL": (rows, [n, a]),
            "Final": (rows[-1], []),
            "sum": (rows.sum(0), []),
            "EveryN": (rows[1::2], [n // 2, a]),
        }
        expected, leading = kept[kind]
        assert_close(found[name], expected.reshape(*(size for size in (*leading, r) if size > 1), 1, 4))
    assert_all_close(read(session, "w", "v"), weights)


def test_a_scalar_is_a_0_d_array_and_halves_stay_halves():
    b, x, y, loss = network(dtype=np.float16)
    found = run(opened(b, [y, loss, GRADIENT + "v"], loss), {x: normal(1, 1, 1, 4).astype(np.float16)})
    assert [(array.dtype, array.shape) for array in found.values()] == [(np.float16, s) for s in ((1, 4), (), (4, 4))]
    assert_close(found[y], in_pytorch(normal(1, 1, 1, 4))[0][0, 0], 3e-3)


def test_anchors_of_weights_and_of_the_optimizer():
    b, x, _, loss = network()
    optimizer = popart.Adam({"lossScaling": (2, True)})
    names = ["w", "UpdatedVar___w", GRADIENT + "w", "Accum___w", "Accl1___w", "Step___w", "lossScaling_FLOAT"]
    session = opened(b, names, loss, optimizer, batches=2, **counts(3, 1))
    before, after, gradients, sums, means, steps, scale = run(session, {x: normal(6, 4)}).values()
    assert_close(before[0, 0], normal(4, 4) / 2), assert_close(before[1], after[0])
    assert_close(after[1, 2], read(session, "w")["w"]), assert_close(sums, gradients.cumsum(1))
    assert_close(means[0, 0], 0.1 * sums[0, 2] / 2)
    assert steps[:, 0].tolist() == [1, 2] and (scale == 2).all()


def test_callbacks_exchange_one_micro_batch_at_a_time():
    (b, x, y, _), data, events = network(), normal(3, 1, 4), []
    replies, results = iter([np.array(0), *data]), np.zeros((3, 1, 4), np.float32)
    buffers = iter(results)
    io = popart.PyStepIOCallback(
        lambda id, prefetch: next(replies), events.append, lambda id: next(buffers), events.append
    )
    opened(b, [y], batches=3).run(io)
    assert_close(results, in_pytorch(data[None])[0][0])
    assert events == [x] * 3 + [y] * 3


def test_step_io_checks_its_arrays():
    b, x, y, _ = network()
    session = opened(b, [y], batches=2)
    with pytest.raises(Refusal, match="not c-contiguous"):
        popart.PyStepIO({x: normal(4, 2).T}, {})
    for inputs, outputs, message in [
        ({x: normal(4)}, session.initAnchorArrays(), "Expected 8, but received 4"),
        ({x: normal(8)}, {y: normal(4)}, "number of output elements"),
        ({}, session.initAnchorArrays(), "No buffer"),
    ]:
        with pytest.raises(Refusal, match=message):
            session.run(popart.PyStepIO(inputs, outputs))
    lax = popart.PyStepIO({x: normal(4)}, found := session.initAnchorArrays())
    lax.enableRuntimeAsserts(False)
    session.run(lax)
    assert_close(found[y][1], in_pytorch(normal(4).reshape(1, 1, 1, 4))[0][0, 0])


def test_host_and_device_have_weights_of_their_own():
    b, x, y, loss = network()
    flow, device = popart.DataFlow(1, {y: Kind("All")}), popart.DeviceManager().createCpuDevice()
    session, feeds = (
        popart.TrainingSession(b.getModelProto(), flow, loss, popart.ConstSGD(0.1), device),
        {x: normal(1, 4)},
    )
    for message, remedy in (("prepareDevice", session.prepareDevice), ("weightsFromHost", session.weightsFromHost)):
        with pytest.raises(Refusal, match=f"Must call {message}"):
            run(session, feeds)
        remedy()
    first, held = run(session, feeds), {"w": np.empty((4, 4), np.float32)}
    session.readWeights(popart.PyWeightsIO(held))
    assert_close(held["w"], normal(4, 4) / 2, 0)
    session.writeWeights(popart.PyWeightsIO({"w": np.zeros(16, np.float32)}))
    assert run(session, feeds)[y].any()
    session.weightsFromHost()
    assert not run(session, feeds)[y].any()
    session.resetHostWeights(b.getModelProto())
    session.weightsFromHost()
    assert_all_close(run(session, feeds), first, 0)
    b.addInitializedInputTensor(normal(2), "extra")
    session.resetHostWeights(b.getModelProto(), ignoreWeightsInModelWithoutCorrespondingHostWeight=True)
    with pytest.raises(Refusal, match="no tensor 'extra'"):
        session.resetHostWeights(b.getModelProto())


def test_inference_freezes_its_initializers_unless_told_otherwise():
    b = popart.Builder()
    (x,) = feeds = fed(b, normal(3))
    y = b.aiOnnx.gather([x, b.addInitializedInputTensor(np.array([0], np.int32), "index")])
    io = popart.PyWeightsIO({"index": np.array([2], np.int32)})
    with pytest.raises(Refusal, match="when constantWeights is set"):
        opened(b, [y]).writeWeights(io)
    session = opened(b, [y], constantWeights=False)
    session.writeWeights(io)
    session.weightsFromHost()
    assert run(session, feeds)[y] == normal(3)[2]


def test_external_weights_are_read_and_saved_elsewhere(tmp_path):
    (b, x, _, loss), data = network(), normal(1, 1, 1, 4)
    old, new = (str(tmp_path / name) for name in ("old.bin", "new.bin"))
    b.saveInitializersExternally(["v", "w"], old)
    entries = onnx.load_from_string(b.getModelProto()).graph.initializer[0].external_data
    assert {x.key: x.value for x in entries} == {"location": old, "length": "64", "offset": "64"}
    session = opened(b, [], loss)
    run(session, {x: data})
    with pytest.raises(Refusal, match="already exists"):
        session.updateExternallySavedTensorLocations(old, old)
    session.updateExternallySavedTensorLocations(old, new)
    session.modelToHost(tmp_path / "model.onnx")
    assert_close(np.fromfile(old, np.float32)[16:], normal(4, 4).ravel() / 2, 0)
    assert_all_close(read(opened(str(tmp_path / "model.onnx"), [], loss), "w", "v"), in_pytorch(data)[2])


def test_saving_keeps_the_offsets_that_the_first_proto_holds(tmp_path):
    (b, x, _, loss), data = network(), normal(1, 1, 1, 4)
    b.saveInitializersExternally(["v", "w"], tmp_path / "weights.bin")
    run(session := opened(b, [], loss), {x: data})
    session.modelToHost(tmp_path / "model.onnx")
    assert_all_close(read(opened(b, [], loss), "w", "v"), in_pytorch(data)[2])


@pytest.mark.parametrize("path", ["given/model.onnx", "model.onnx"])
def test_data_that_lay_beside_a_model_is_saved_beside_the_new_one(path, tmp_path, monkeypatch):
    (b, x, _, loss), data = network(), normal(1, 1, 1, 4)
    (tmp_path / "given").mkdir()
    monkeypatch.chdir(tmp_path / "given")
    b.saveInitializersExternally(["w"], "notes")
    b.saveModelProto("model.onnx")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "notes").write_text("of something else")
    run(session := opened("given/model.onnx", [], loss), {x: data})
    session.modelToHost(path)
    assert (tmp_path / "notes").read_text() == "of something else"
    assert_all_close(read(opened(path, [], loss), "w", "v"), in_pytorch(data)[2])


@pytest.mark.parametrize("name", ["model.onnx", "weights.bin"])
@pytest.mark.parametrize(
    ("content", "message"),
    [(b"", "is empty|truncated"), (b"version https://git-lfs.github.com/spec/v1\n" + b"0" * 90, "Git LFS pointer")],
)
def test_a_file_that_is_not_all_there_is_named(name, content, message, tmp_path):
    b, _, y, _ = network()
    b.saveInitializersExternally(["w"], tmp_path / "weights.bin")
    b.saveModelProto(tmp_path / "model.onnx")
    (tmp_path / name).write_bytes(content)
    with pytest.raises(Refusal, match=message):
        opened(str(tmp_path / "model.onnx"), [y])


def test_options_come_in_their_own_class():
    b, _, y, _ = network()
    device = popart.DeviceManager().createCpuDevice()
    with pytest.raises(Refusal, match="must be a SessionOptions"):
        popart.InferenceSession(b.getModelProto(), popart.DataFlow(1, [y]), device, userOptions={"logDir": "."})


def test_floats_are_not_cut_down_to_fit_a_buffer():
    b, x, y, _ = network()
    session = opened(b, [y])
    with pytest.raises(Refusal, match="cannot hold its floats"):
        session.run(popart.PyStepIO({x: normal(1, 4)}, {y: np.zeros((1, 4), int)}))
    with pytest.raises(Refusal, match="cannot hold its floats"):
        session.readWeights(popart.PyWeightsIO({"w": np.zeros((4, 4), int)}))


def test_a_file_cannot_name_data_just_anywhere(tmp_path):
    b, _, y, _ = network()
    b.saveInitializersExternally(["w"], tmp_path / "ours.bin")
    (tmp_path / "ours.bin").rename(tmp_path / "them.bin")
    (path := tmp_path / "inner" / "model.onnx").parent.mkdir()
    path.write_bytes(b.getModelProto().replace(b"ours.bin", b"them.bin"))
    with pytest.raises(Refusal, match="lies outside"):
        opened(str(path), [y])


@pytest.mark.parametrize(
    ("places", "values", "stages"),
    [
        ([(0,), (1,), (0,)], {"virtualGraphMode": MANUAL}, [0, 1, 0]),
        ([(1,), (0,), (1,)], {"virtualGraphMode": MANUAL, "enablePipelining": True}, [1, 0, 1]),
        ([(0, 0), (0, 1), (1, 2)], {"virtualGraphMode": MANUAL, "enablePipelining": True}, [0, 0, 1]),
        ([(0, 2), (0, 1), (1, 0)], {"virtualGraphMode": MANUAL}, [0, 1]),
        ([(0,), (1,), (0,)], {}, [0]),
        ([(), (), ()], {"virtualGraphMode": popart.VirtualGraphMode.Auto, "enablePipelining": True}, None),
        (
            [(0,), (1,), (1,)],
            {"enableVirtualGraphs": True, "autoRecomputation": popart.RecomputationType.Pipeline},
            [0, 1],
        ),
    ],
    ids=str,
)
def test_placement_changes_no_result(places, values, stages):
    (b, x, y, loss), data = network(places), normal(2, 4, 1, 4)
    mean = {"accumulationAndReplicationReductionType": popart.ReductionType.Mean}
    session = opened(b, [y], loss, batches=2, ipus=4, **counts(2, 2), **mean, **values)
    outputs, _, weights = in_pytorch(data, share=1 / 4)
    assert_close(run(session, {x: data})[y], outputs.reshape(2, 2, 2, 1, 4))
    assert_all_close(read(session, "w", "v"), weights)
    report = session._program.engine.report()
    assert [stage.device for stage in report.stages] == stages or (stages is None and len(report.devices) == 2)
    assert all(stage.recomputes == ("autoRecomputation" in values) for stage in report.stages)
    assert "stage" in session.getSummaryReport() and session.getCycleCount() > 0


PIPELINED = {"virtualGraphMode": MANUAL, "enablePipelining": True}


@pytest.mark.parametrize(
    ("places", "values", "message"),
    [
        ([(0,)] * 3, {**PIPELINED, "ipus": 1}, "Pipelining requires more than 1 IPU"),
        ([(0, 0), (1,), (1, 1)], {**PIPELINED, "ipus": 2}, "Only some ops have had their pipeline stage set."),
        ([(0,), (1,), (2,)], {**PIPELINED, "ipus": 2}, "virtual graph 2"),
        ([()] * 3, counts(1, 2), "too few for 2 replicas"),
        ([(0, 0), (1, 0), (1, 1)], {**PIPELINED, "ipus": 2}, "the same pipeline stage 0, but different virtual graph"),
    ],
    ids=str,
)
def test_what_cannot_run_is_refused_by_name(places, values, message):
    b, _, y, loss = network(places)
    with pytest.raises(Refusal, match=message):
        opened(b, [y], loss, **values)


def test_graph_errors_surface_in_the_constructor():
    b, x, y, _ = network()
    wrong, reduced = b.aiOnnx.matmul([x, x]), b.aiGraphcore.replicatedallreduce([x])
    for arguments, values, message in [
        ([[wrong]], {}, "cannot multiply"),
        ([["absent"]], {}, "Anchor tensor `absent'"),
        ([[]], {}, "at least one anchor"),
        ([[], y], {}, "must be a scalar"),
        ([[y]], counts(2, 1), "only available when training"),
        ([[reduced]], {"ipus": 2, **counts(1, 2)}, "ReplicatedAllReduce"),
    ]:
        with pytest.raises(Refusal, match=message):
            opened(b, *arguments, **values)
    for mistake in (lambda: Kind("EveryN"), lambda: Kind("Some"), lambda: popart.DataFlow(4, {y: Kind("EveryN", 3)})):
        with pytest.raises(Refusal):
            mistake()


def test_symbolic_sizes_shared_inputs_and_synthetic_data():
    b, device = popart.Builder(), popart.DeviceManager().acquireAvailableDevice(2)
    x = b.addInputTensor("FLOAT", [-1], popart.InputSettings(popart.ReplicatedStreamMode.Broadcast))
    y, shapes = b.aiOnnx.neg([x]), popart.InputShapeInfo()
    with pytest.raises(Refusal, match="InputShapeInfo"):
        opened(b, [y])
    shapes.add(x, popart.TensorInfo("FLOAT", [3]))
    for mode, feeds, expected in [("Off", {x: normal(3)}, -normal(3)), ("RandomNormal", {}, np.zeros(3))]:
        values = options(syntheticDataMode=popart.SyntheticDataMode[mode], **counts(1, 2))
        session = popart.InferenceSession(
            b.getModelProto(), popart.DataFlow(1, [y]), device, shapes, userOptions=values
        )
        session.prepareDevice()
        assert_close(run(session, feeds)[y], [expected] * 2)


def test_options_patterns_devices_and_exceptions(tmp_path):
    values = options(engineOptions={"a": "b"}, outlineThreshold=2.0)
    values.enableExplicitIR(True)
    values.executionPhaseSettings.phases = 3
    values.weightTensorLocationSettings.location.storage = popart.TensorStorage.OffChip
    assert values.useHostCopyOps and popart.SessionOptions().executionPhaseSettings.phases == 0
    with pytest.raises(AttributeError, match="Did you mean 'enablePipelining'"):
        values.enablePipeline = True
    patterns = popart.Patterns(["MatMulOp"]).enablePattern("InPlace", True).enableRuntimeAsserts(False)
    assert patterns.InPlace and popart.Patterns().InPlace and not popart.Patterns(popart.PatternsLevel.Minimal).InPlace

    manager = popart.DeviceManager()
    manager.setOnDemandAttachTimeout(5)
    with manager.tryAcquireAvailableDevice(numIpus=4) as device:
        assert (device.numIpus, device.tilesPerIpu, device.isAttached, device.type) == (
            4,
            1472,
            True,
            popart.DeviceType.Ipu,
        )
    assert not device.isAttached and device.attach() and manager.acquireDeviceById(3).id == 3
    assert manager.enumerateDevices(numIpus=2)[0].numIpus == manager.createSimDevice({"numIPUs": "2"}).numIpus == 2

    b, x, y, _ = network()
    offline = popart.InferenceSession(
        b.getModelProto(),
        popart.DataFlow(1, [y]),
        manager.createOfflineIPUDevice({}),
        patterns=patterns,
        userOptions=values,
    )
    offline.compileAndExport(tmp_path / "exe"), offline.loadExecutable(tmp_path / "exe"), offline.prepareDevice()
    with pytest.raises(Refusal, match="offline") as refusal:
        run(offline, {x: normal(4)})
    assert "Offline" in refusal.value.args[0] and issubclass(popart.OutOfMemoryException, Refusal)
    assert issubclass(popart.poplar_runtime_error, popart.poplar_exception) and not issubclass(
        popart.poplar_exception, Refusal
    )
    with pytest.warns(UserWarning, match="no random behaviour"):
        offline.setRandomSeed(1)
    popart.getLogger().setLevel("DEBUG"), popart.getLogger("ir").setLevel("OFF")


def test_the_losses_and_the_optimizer_of_2019():
    (b, x, y, _), data = network([(0,), (1,), (1,)]), normal(1, 1, 1, 4)
    with b.virtualGraph(1):
        chances, label = b.aiOnnx.softmax([y]), b.addInputTensor("INT32", [1])
    losses = [popart.L1Loss(y, "l1", 0.5), popart.NllLoss(chances, label, "nll")]
    for loss in losses:
        loss.virtualGraph(1)
    common = {
        "deviceInfo": popart.DeviceManager().acquireAvailableDevice(2),
        "userOptions": options(enableVirtualGraphs=True),
    }
    trainer = popart.TrainingSession(
        b.getModelProto(), dataFeed=popart.DataFlow(1, ["l1"]), losses=losses[:1], optimizer=popart.SGD(9.0), **common
    )
    server = popart.InferenceSession(b.getModelProto(), dataFeed=popart.DataFlow(1, ["nll"]), losses=losses, **common)
    for session in (trainer, server):
        session.prepareDevice(), session.weightsFromHost()
    trainer.updateOptimizer(popart.SGD(learning_rate=0.1)), trainer.optimizerFromHost()
    outputs, _, weights = in_pytorch(data)
    assert_close(run(trainer, {x: data})["l1"], [0.5 * abs(outputs).sum()])
    assert_all_close(read(trainer, "w", "v"), weights)
    assert_close(run(server, {x: data, label: np.array([2])})["nll"], -torch.tensor(outputs[0, 0]).log_softmax(1)[:, 2])
