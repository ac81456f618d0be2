"""Automatic loss scaling, the optimizer's scalars as anchors, the forward-only program, and what a session keeps."""

import numpy as np
import onnx
import pytest
from oracles import assert_close, normal
from popart_programs import GRADIENT, fed, opened, read, run

from stageline.compat import popart

Method, X = popart.GradientTensorTrackingMethod, np.float32([1, -2, 4])


def linear(dtype=np.float32):
    """The gradient of its weight is X."""
    b = popart.Builder()
    (x,) = feeds = fed(b, X.astype(dtype))
    with b.virtualGraph(0):
        y = b.aiOnnx.mul([x, b.addInitializedInputTensor(np.ones(3, dtype), "w")])
    with b.virtualGraph(1):
        return b, b.aiGraphcore.identityloss([y], popart.ReductionType.Sum), feeds


def scaled(scale=(1024, False), dtype=np.float16, batches=1, anchors=(), **settings):
    b, loss, feeds = linear(dtype)
    optimizer = popart.SGD({"defaultLearningRate": (0.125, True), "lossScaling": scale})
    automatic = popart.AutomaticLossScalingSettings(True, **settings)
    session = opened(b, anchors, loss, optimizer, batches, automaticLossScalingSettings=automatic)
    return session, {name: np.tile(x, batches) for name, x in feeds.items()}


@pytest.mark.parametrize(("period", "factors"), [(1, [1, 2, 1, 2]), (2, [1, 2, 2, 1])])
@pytest.mark.slow
def test_the_scale_doubles_until_a_gradient_nears_overflow(period, factors):
    anchors = ["finalLossScale", "lossScaleUpdateFactor", GRADIENT + "w"]
    session, feeds = scaled(batches=4, anchors=anchors, updatePeriod=period)
    scales, found, gradients = run(session, feeds).values()
    assert found.tolist() == factors and (scales == 1024 * found).all()  # 4 * 2048 is past an eighth of 65504
    assert_close(gradients, scales[:, None] * X, 0)
    assert_close(read(session, "w")["w"], 1 - 4 * 0.125 * X, 0)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"scale": (8, True)}, "must have non-const loss scaling"),
        ({"dtype": np.float32}, "No tracked gradient tensors of type fp16"),
        ({"binEdgeLocation": 2}, "Out of range value for 'binEdgeLocation'"),
        ({"toTrackTensors": []}, "An empty list"),
        ({"toTrackTensors": ["absent"]}, "do not exist in the model"),
        ({"toTrackTensors": ["w"]}, "gradientTensorTrackingMethod has not been set"),
        ({"gradientTensorTrackingMethod": Method.GradientsOfUserSpecifiedTensors}, "'toTrackTensors' has not been set"),
    ],
)
def test_automatic_scaling_has_popart_s_checks(settings, message):
    with pytest.raises(popart.popart_exception, match=message):
        scaled(**settings)


@pytest.mark.slow
def test_the_optimizer_s_scalars_are_anchors():
    b, loss, feeds = linear()
    values = {"defaultLearningRate": (0.5, False), "defaultWeightDecay": (0.1, False), "lossScaling": (4, True)}
    optimizer = popart.SGD(values, [popart.ClipNormSettings(["w"], 1)])
    rate, decay = popart.reservedDefaultScaledLearningRate0Prefix(), "weightDecayScaleFactor0___default___"
    session = opened(b, [f"{rate}FLOAT", f"{decay}FLOAT", "GlobalNorm___0"], loss, optimizer)
    assert_close(list(run(session, feeds).values()), [0.5 / 4, 1 - 0.5 * 0.1, 4 * np.linalg.norm(X)])


@pytest.mark.slow
def test_the_forward_only_program_trains_nothing():
    b, loss, feeds = linear()
    values = {"enableGradientAccumulation": True, "accumulationFactor": 3, "enablePipelining": True}
    values |= {"virtualGraphMode": popart.VirtualGraphMode.Manual, "createImplicitPipeliningFwdOnlyProgram": True}
    session = opened(b, [loss], loss, popart.Adam(), ipus=2, **values)
    io = popart.PyStepIO({name: np.tile(X, 3) for name in feeds}, found := session.initAnchorArrays())
    session.run("implicitPipeliningFwdOnly", io)
    assert found[loss].tolist() == [X.sum()] * 3 and read(session, "Step___w")["Step___w"] == 0
    session.run(io)
    assert_close(read(session, "w")["w"], 1 - 0.1 * np.sign(X))
    with pytest.raises(popart.popart_exception, match="Program other not found"):
        session.run("other", io)


@pytest.mark.slow
def test_the_random_state_can_be_kept_and_restored():
    b = popart.Builder()
    y = b.aiOnnx.randomnormal([4])
    session = opened(b, [y], enableLoadAndOffloadRNGState=True)
    first, state, second = run(session, {})[y], session.getRNGState(), run(session, {})[y]
    session.setRNGState(state)
    assert (run(session, {})[y] == second).all() and (first != second).all()


def test_without_checks_a_run_goes_on_where_the_last_one_ended():
    b = popart.Builder()
    y = b.aiOnnx.neg([x := b.addInputTensor("FLOAT", [4])])
    session, io = opened(b, [y]), popart.PyStepIO({x: normal(2, 4)}, {y: (found := np.zeros((2, 4), np.float32))})
    io.enableRuntimeAsserts(False)
    session.run(io), session.run(io)
    assert_close(found, -normal(2, 4), 0)


@pytest.mark.slow
def test_external_data_replaces_a_file_and_moves_at_once(tmp_path):
    (b, loss, _), old, new = linear(), tmp_path / "old", tmp_path / "new"
    old.write_text("of an earlier run")
    b.saveInitializersExternally(["w"], old)
    b.saveInitializersExternally([b.addInitializedInputTensor(X)], old)
    assert np.fromfile(old, np.float32).tolist() == [1, 1, 1, *X]
    opened(b, [], loss).updateExternallySavedTensorLocations(old, new)
    assert new.read_bytes() == old.read_bytes()


def test_the_transformer_converts_types_and_makes_constants():
    b = popart.Builder()
    x, _ = fed(b, X, X)
    y = b.aiOnnx.gather(
        [b.aiOnnx.mul([x, b.addInitializedInputTensor(X, "w")]), b.addInitializedInputTensor(np.array([2]), "at")]
    )
    transformer = popart.GraphTransformer(b.getModelProto())
    transformer.convertFloatsToHalfs(), transformer.convertINT64ToINT32(), transformer.removeUnusedInputs()
    transformer.convertAllFixedPointInitializersToConstants()
    assert [each.name for each in onnx.load_from_string(transformer.getModelProto()).graph.input] == [x, "w"]
    found = run(opened(transformer.getModelProto(), [y]), {x: np.float16(X)})[y]
    np.testing.assert_array_equal(found, np.float16([16]), strict=True)
    b.addInitializedInputTensor(np.array([2**40]))
    with pytest.raises(popart.popart_exception, match="number is too large"):
        popart.GraphTransformer(b.getModelProto()).convertINT64ToINT32()


def test_the_numerics_report_compares_two_runs_changes(tmp_path):
    for number, weight in enumerate([X, 2 * X, X, 3 * X]):
        b = popart.Builder()
        b.addInitializedInputTensor(weight, "w")
        b.saveModelProto(tmp_path / str(number))
    report = popart.NumericsReport(*(tmp_path / str(number) for number in range(4)))
    assert report.getRelativeErrors() == pytest.approx({"w": 0.5}) and "0.5" in report.fullReport()
