"""PopART's equations, written out in NumPy, against sessions that accumulate, scale and clip."""

import numpy as np
import onnx
import pytest
from oracles import assert_all_close, assert_close, normal
from popart_programs import opened, read, run

from stageline.compat import popart

START, DATA = {"w": normal(3, 4), "v": normal(5)}, {"w": normal(4, 2, 3, 4, seed=1), "v": normal(4, 2, 5, seed=1)}
CLIP, SEPARATE = popart.ClipNormSettings, popart.SGDAccumulatorAndMomentum.Separate
L2 = popart.WeightDecayMode.L2Regularization


def model():
    """The gradient of each weight is 2 x its input x itself. They are on two IPUs."""
    b, terms = popart.Builder(), []
    for ipu, (name, array) in enumerate(START.items()):
        w, x = b.addInitializedInputTensor(array, name), b.addInputTensor(popart.TensorInfo(array), f"x_{name}")
        with b.virtualGraph(ipu):
            terms.append(
                b.aiGraphcore.identityloss([b.aiOnnx.mul([b.aiOnnx.mul([w, w]), x])], popart.ReductionType.Sum)
            )
            loss = b.aiOnnx.sum(terms)
    return b.getModelProto(), loss


MODEL, LOSS = model()


def session_for(optimizer, given=MODEL, **values):
    layout = {
        "enableGradientAccumulation": True,
        "accumulationFactor": 2,
        "virtualGraphMode": popart.VirtualGraphMode.Manual,
    }
    return opened(given, [], LOSS, optimizer, ipus=2, **layout, **values)


def step(session, t):
    run(session, {f"x_{name}": data[t] for name, data in DATA.items()})


def trained(optimizer, **values):
    session = session_for(optimizer, **values)
    for t in range(4):
        step(session, t)
    return read(session, *START)


def by_hand(update, share=1):
    """`update` takes the step's number, and dicts of the weights, their gradients and their state."""
    weights, state = {name: x.astype(float) for name, x in START.items()}, {name: [0, 0, 0] for name in START}
    for t in range(4):
        update(t + 1, weights, {name: share * 2 * DATA[name][t].sum(0) * weights[name] for name in START}, state)
    return weights


def values(**numbers):
    return {
        key if key in ("lossScaling", "nesterov") else f"default{key[0].upper()}{key[1:]}": (x, False)
        for key, x in numbers.items()
    }


def clipped(arrays, groups):
    factors = {
        x: most / max(np.sqrt(sum((arrays[y] ** 2).sum() for y in names)), most)
        for names, most in groups
        for x in names
    }
    return {name: array * factors.get(name, 1) for name, array in arrays.items()}


GROUPS = [[], [("wv", 0.5)], [("w", 0.5), ("v", 2.0)], [("v", 0.3)]]


def settings(groups):
    return [
        CLIP.clipAllWeights(most) if len(names) == 2 else CLIP.clipWeights(list(names), most) for names, most in groups
    ]


@pytest.mark.parametrize("groups", GROUPS, ids=str)
def test_sgd_without_momentum_clips_the_scaled_gradient(groups):
    def update(t, w, g, _):
        for name, x in clipped({name: 8 * x for name, x in g.items()}, groups).items():
            w[name] = w[name] - 0.1 * (x / 8 + 0.05 * w[name])

    assert_all_close(trained(popart.ConstSGD(0.1, 0.05, 8, settings(groups))), by_hand(update))


@pytest.mark.parametrize(("nesterov", "groups"), [(0, []), (1, []), (0, GROUPS[1])], ids=str)
@pytest.mark.parametrize("kind", popart.SGDAccumulatorAndMomentum)
def test_sgd_with_momentum(kind, nesterov, groups):
    def update(t, w, g, s):
        for name in w:
            s[name][0] = 0.9 * s[name][0] + 0.7 * (g[name] + 0.05 * w[name])
        steps = {x: 2 * (g[x] + 0.05 * w[x] + 0.9 * s[x][0] if nesterov else s[x][0]) for x in w}
        w |= {name: w[name] - 0.1 * x / 2 for name, x in clipped(steps, groups).items()}

    given = values(momentum=0.9, dampening=0.3, weightDecay=0.05, velocityScaling=2, lossScaling=4, nesterov=nesterov)
    mean = {"accumulationAndReplicationReductionType": popart.ReductionType.Mean}
    assert_all_close(trained(popart.SGD(given, settings(groups), kind), **mean), by_hand(update, share=0.5))


@pytest.mark.parametrize("kind", popart.SGDAccumulatorAndMomentum)
def test_a_new_momentum_acts_one_step_late_if_combined(kind):
    def update(t, w, g, s):
        for name in w:
            s[name][0] = (0.9 if t < 3 + (kind is not SEPARATE) else 0.2) * s[name][0] + g[name]
            w[name] = w[name] - 0.1 * s[name][0]

    session = session_for(popart.SGD(values(momentum=0.9), accumulatorAndMomentum=kind))
    for t in range(4):
        session.updateOptimizerFromHost(popart.SGD(values(momentum=0.9 if t < 2 else 0.2), accumulatorAndMomentum=kind))
        step(session, t)
    assert_all_close(read(session, *START), by_hand(update))
    assert session._program.engine.report().compiles == 1


@pytest.mark.parametrize(("decay", "groups"), [(popart.WeightDecayMode.Decay, []), (L2, GROUPS[2])], ids=str)
@pytest.mark.parametrize("mode", popart.AdamMode)
@pytest.mark.sampled
def test_adam(mode, decay, groups):
    def update(t, w, g, s):
        for name, x in clipped({name: g[name] + 0.1 * w[name] * (decay is L2) for name in w}, groups).items():
            lr, b1, most = (0.02, 0.5, 0) if name == "v" else (0.1, 0.9, 2)
            m = s[name][0] = b1 * s[name][0] + (1 - b1) * x
            if mode.name == "AdaMax":
                s[name][1] = np.maximum(0.999 * s[name][1], abs(x))
                x = m / (1 - b1**t) / (s[name][1] + 1e-6)
            else:
                v = s[name][1] = 0.999 * s[name][1] + 0.001 * x**2
                x = (
                    m / (v**0.5 + 1e-6)
                    if "NoBias" in mode.name
                    else m / (1 - b1**t) / ((v / (1 - 0.999**t)) ** 0.5 + 1e-6)
                )
            x = x + 0.1 * w[name] * (decay is not L2)
            ratio = min(np.linalg.norm(w[name]), most) / np.linalg.norm(x) if "Lamb" in mode.name and most else 1
            w[name] = w[name] - lr * ratio * x

    given = values(weightDecay=0.1, lossScaling=16) | {"maxWeightNorm": (2, True)}
    optimizer = popart.Adam(given, mode, decay, clip_norm_settings=settings(groups))
    optimizer.insertSpecific("v", {"learningRate": (0.02, True), "beta1": (0.5, True), "maxWeightNorm": (0, True)})
    assert (optimizer.learningRates().get("v").val(), optimizer.beta1s().getDefault().val()) == (0.02, 0.9)
    assert_all_close(trained(optimizer), by_hand(update))


@pytest.mark.parametrize(("momentum", "decay"), [(0, L2), (0.5, popart.WeightDecayMode.Decay)])
@pytest.mark.parametrize("name", [*(mode.name for mode in popart.AdaptiveMode), "TF RMSProp", "TF CenteredRMSProp"])
@pytest.mark.sampled
def test_adaptive(name, momentum, decay):
    mode, tensorflow = name.removeprefix("TF "), name.startswith("TF")

    def update(t, weights, gradients, state):
        for key, s in state.items():
            w, g = weights[key], gradients[key] + 0.1 * weights[key] * (decay is L2)
            s[0] = s[0] + g**2 if mode == "AdaGrad" else 0.9 * (1 if tensorflow and t == 1 else s[0]) + 0.1 * g**2
            s[1] = 0.9 * s[1] + 0.1 * g if mode == "CenteredRMSProp" else s[1]
            spread = s[0] - s[1] ** 2 * (mode == "CenteredRMSProp")
            x = g / (spread + 1e-6) ** 0.5 if tensorflow else g / (spread**0.5 + 1e-6)
            if mode == "AdaDelta":
                x = g * (s[1] + 1e-6) ** 0.5 / (s[0] + 1e-6) ** 0.5
                s[1] = 0.9 * s[1] + 0.1 * x**2
            before, after = (0.01, 1) if tensorflow and momentum else (1, 0.01)
            s[2] = momentum * s[2] + before * x
            weights[key] = w - after * (s[2] + 0.1 * w * (decay is not L2))

    given = values(alpha=0.9, weightDecay=0.1) | {"defaultMomentum": (momentum, True)}
    assert_all_close(
        trained(popart.Adaptive(given, popart.AdaptiveMode[mode], decay, rmsprop_tf_variant=tensorflow)),
        by_hand(update),
    )


@pytest.mark.parametrize(
    ("optimizer", "prefixes"),
    [
        (popart.ConstSGD(0.1), ""),
        (popart.SGD(values(momentum=0.9, weightDecay=0.1)), "Accl"),
        (popart.SGD(values(momentum=0.9), [], SEPARATE), "Accl1"),
        (popart.Adam(), "Accl1 Accl2 Step"),
        (popart.Adam({}, popart.AdamMode.LambNoBias), "Accl1 Accl2"),
        (popart.Adaptive(values(momentum=0.5), popart.AdaptiveMode.AdaDelta), "Accl1 Accl2 Accl3"),
    ],
)
@pytest.mark.sampled
def test_a_saved_model_has_the_state_and_a_new_session_goes_on_from_it(optimizer, prefixes, tmp_path):
    first = session_for(optimizer)
    step(first, 0), step(first, 1)
    first.modelToHost(path := str(tmp_path / "saved.onnx"))
    saved = {x.name: np.array(x.float_data).reshape(x.dims) for x in onnx.load(path).graph.initializer}
    assert set(saved) == {*START, *(f"{prefix}___{name}" for prefix in prefixes.split() for name in START)}
    assert_close(saved["w"], read(first, "w")["w"], 0)
    assert saved.get("Step___v", 2) == 2
    second = session_for(optimizer, path)
    step(second, 2), step(second, 3)
    assert_all_close(read(second, *START), trained(optimizer), 0)


def test_bad_values_and_replacements_are_refused():
    for mistake, message in [
        (lambda: popart.SGD({"learningRate": (0.1, True)}), "Invalid key"),
        (lambda: popart.SGD(values(learningRate=-1)), "Negative learning rate"),
        (lambda: popart.ConstSGD(0), "Constant, zero learning rate"),
        (lambda: session_for(popart.Adam(clip_norm_settings=[CLIP.clipAllWeights(1), CLIP(["w"], 1)])), "only one"),
        (lambda: session_for(popart.ConstSGD(1, clip_norm_settings=[CLIP(["u"], 1)])), "'u', which is not a weight"),
    ]:
        with pytest.raises(popart.popart_exception, match=message):
            mistake()
    session, specific = session_for(popart.SGD(values(learningRate=0))), popart.SGD(values(learningRate=1))
    specific.insertSpecific("w", {})
    others = [popart.Adam(), popart.ConstSGD(1), popart.SGD(values(learningRate=1), [CLIP(["w"], 1)]), specific]
    for other in [*others, popart.SGD(values(learningRate=1) | {"defaultWeightDecay": (0.1, True)})]:
        with pytest.raises(popart.popart_exception, match="not a valid replacement"):
            session.updateOptimizerFromHost(other)
