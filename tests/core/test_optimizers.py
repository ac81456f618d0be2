import numpy as np
import pytest
import torch
from oracles import BACKENDS, assert_all_close, mlp, mlp_feeds, normal, torch_mlp, torch_weights

import stageline as sl

PIPELINE = [(0, 0), (1, 1), (2, 2)]


class Lamb(torch.optim.Optimizer):
    """From the paper's Algorithm 2."""

    def __init__(self, params, lr, weight_decay=0.01, bias_correction=True, max_weight_norm=np.inf, trust_ratio=True):
        own = {"corrected": bias_correction, "limit": max_weight_norm, "trust_ratio": trust_ratio}
        super().__init__(params, {"lr": lr, "weight_decay": weight_decay, **own})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for w in group["params"]:
                t, m, v = self.state.get(w) or (0, 0, 0)
                t, m, v = self.state[w] = t + 1, 0.9 * m + 0.1 * w.grad, 0.999 * v + 0.001 * w.grad**2
                if group["corrected"]:
                    m, v = m / (1 - 0.9**t), v / (1 - 0.999**t)
                step = m / (v.sqrt() + 1e-6) + group["weight_decay"] * w
                w -= group["lr"] * (min(w.norm(), group["limit"]) / step.norm() if group["trust_ratio"] else 1) * step


def torch_step(weights, optimizer, feeds, clip=None):
    optimizer.zero_grad()
    torch_mlp(weights, feeds["x"].reshape(-1, 8), feeds["y"].reshape(-1))["loss"].backward()
    norm = torch.nn.utils.clip_grad_norm_(weights.values(), clip or np.inf)
    optimizer.step()
    return float(norm)


ROWS = [
    ("SGD", {"lr": 0.1}),
    ("SGD", {"lr": 0.1, "momentum": 0.9, "dampening": 0.3, "weight_decay": 0.1}),
    ("SGD", {"lr": 0.1, "momentum": 0.9, "nesterov": True, "maximize": True}),
    ("SGD", {"lr": 0.1, "dampening": 0.5}),
    ("Adam", {}),
    ("Adam", {"lr": 0.02, "betas": (0.8, 0.5), "eps": 1e-3, "weight_decay": 0.1, "amsgrad": True}),
    ("AdamW", {"lr": 0.02}),
    ("AdamW", {"lr": 0.02, "weight_decay": 0.3, "maximize": True}),
    ("Lamb", {"lr": 0.02}),
    ("Lamb", {"lr": 0.02, "bias_correction": False, "max_weight_norm": 2.0}),
    ("RMSprop", {}),
    ("RMSprop", {"alpha": 0.8, "eps": 1e-3, "weight_decay": 0.1, "momentum": 0.7, "centered": True, "maximize": True}),
    ("Adagrad", {}),
    ("Adagrad", {"lr": 0.1, "lr_decay": 0.3, "weight_decay": 0.1, "initial_accumulator_value": 0.2}),
]


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(("name", "arguments"), ROWS)
@pytest.mark.sampled
def test_matches_pytorch_with_clipping_and_groups_over_three_devices(name, arguments, backend):
    special = {"weight_decay": 0.0, "lr": 0.05} | ({"trust_ratio": False} if name == "Lamb" else {})
    ours = getattr(sl.optim, name)(**arguments, max_grad_norm=0.5, groups={"b*s": special})
    with sl.Session(mlp(PIPELINE), loss="loss", optimizer=ours, accumulation=2, backend=backend) as session:
        weights = torch_weights(session)
        groups = [{"params": [weights["tied"], weights["middle"]]}, {"params": [weights["bias"]], **special}]
        theirs = getattr(torch.optim, name, Lamb)(groups, **arguments)
        for step in range(5):
            feeds = mlp_feeds(2, seed=step)
            session.run(feeds)
            assert session.gradient_norm == pytest.approx(torch_step(weights, theirs, feeds, clip=0.5), 1e-5)
        assert_all_close(session.weights(), weights)


@pytest.mark.slow
@pytest.mark.parametrize(
    "arguments",
    [
        {},
        {"min_dim_size_to_factor": 3},
        {"min_dim_size_to_factor": 3, "momentum": 0.8, "weight_decay": 0.01, "clipping_threshold": 0.5},
        {"factored": False, "multiply_by_parameter_scale": False, "clipping_threshold": None, "decay_rate": 0.5},
    ],
    ids=str,
)
def test_adafactor_matches_optax_and_resumes(arguments, tmp_path):
    import optax

    b, shapes = sl.Builder(), {"wide": (4, 9), "tall": (9, 4), "square": (5, 5), "deep": (6, 2, 4), "flat": (7,)}
    weights = {name: normal(*shape) * (name != "flat") for name, shape in shapes.items()}
    terms = [(b.weight(x, w) * b.input(f"d_{x}", "float32", w.shape)).sum() for x, w in weights.items()]
    model = b.model({"loss": b.op.Sum(*terms)})
    theirs = optax.adafactor(0.1, **{name.replace("_decay", "_decay_rate"): x for name, x in arguments.items()})
    state = theirs.init(weights)
    for step in range(5):
        gradients = {name: normal(*shape, seed=step + 1) * 2.0**step for name, shape in shapes.items()}
        with sl.Session(model, loss="loss", optimizer=sl.optim.Adafactor(0.1, **arguments)) as session:
            if step:
                session.restore(tmp_path)
            session.run({f"d_{name}": g for name, g in gradients.items()})
            session.save(tmp_path)
        changes, state = theirs.update(gradients, state, weights)
        weights = optax.apply_updates(weights, changes)
    assert_all_close(session.weights(), weights)


def lookups(rows=50):
    b = sl.Builder()
    table, ids = b.weight("table", normal(rows, 4)), b.input("ids", "int64", [3, 2])
    with b.place(0):
        h = b.op.Tanh(table[ids].sum(1) @ b.weight("dense", normal(4, 4)))
    with b.place(1):
        return b.model({"loss": ((h - table[ids[:, 0] // 2]) ** 2.0).mean()})


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(("name", "rows", "devices"), [("SGD", 50, 1), ("Adagrad", 5, 2), ("Adam", 50, 2)])
@pytest.mark.sampled
def test_sparse_updates_match_pytorchs(name, rows, devices, backend):
    ours = getattr(sl.optim, name)(0.1, sparse="tab*", **({} if name == "SGD" else {"eps": 1e-12}))
    options = {"loss": "loss", "accumulation": 2, "devices": devices, "backend": backend}
    with sl.Session(lookups(rows), optimizer=ours, **options) as session:
        table, dense = torch_weights(session).values()
        kinds = {table: "SparseAdam" if name == "Adam" else name, dense: name}
        theirs = [getattr(torch.optim, x)([w], 0.1, **({} if x == "SGD" else {"eps": 1e-12})) for w, x in kinds.items()]
        for step in range(6):
            ids = torch.tensor(np.random.default_rng(step).integers(min(rows, 20), size=(6, 2)))
            session.run({"ids": ids.reshape(2, 3, 2)})
            first, second = (torch.nn.functional.embedding(x, table, sparse=True) for x in (ids, ids[:, 0] // 2))
            ((first.sum(1) @ dense).tanh() - second).square().mean().backward()
            norm = torch.hypot(table.grad.to_dense().norm(), dense.grad.norm())
            assert session.gradient_norm == pytest.approx(float(norm), 1e-5)
            for optimizer in theirs:
                optimizer.step()
                optimizer.zero_grad()
        assert_all_close(session.weights(), {"table": table, "dense": dense})


def test_no_kernel_of_a_sparse_step_is_as_large_as_the_table():
    optimizer = sl.optim.AdamW(sparse="table")
    with sl.Session(lookups(10_000), loss="loss", optimizer=optimizer, devices=1) as session:
        kernels = [kernel for program in session._shared.latest.programs for kernel in program.kernels]
    loops = [node for kernel in kernels if kernel.kind.value != "template" for node in kernel.nodes]
    assert max(value.size for node in loops for value in (*node.operands, *node.outputs)) < 100
    assert max(value.size for kernel in kernels for value in kernel.outputs) < 100


def test_only_a_table_that_is_looked_up_can_be_sparse():
    with pytest.raises(sl.Error, match="dense cannot be sparse"):
        sl.Session(lookups(), loss="loss", optimizer=sl.optim.SGD(sparse="*"))
    with pytest.raises(sl.Error, match="Lamb scales its step"):
        sl.optim.Lamb(sparse="table")


def test_changing_hyperparameters_takes_effect_without_a_recompile():
    with sl.Session(mlp(), loss="loss", optimizer=sl.optim.SGD(0.1)) as session:
        weights = torch_weights(session)
        theirs = torch.optim.SGD(weights.values(), 0.1)
        for name, value in [("lr", 0.3), ("momentum", 0.9), ("weight_decay", 0.2), ("nesterov", True), ("lr", 0)]:
            setattr(session.optimizer, name, value)
            theirs.param_groups[0][name] = value
            session.run(mlp_feeds(1))
            torch_step(weights, theirs, mlp_feeds(1))
        session.optimizer = sl.optim.SGD(0.05, 0.9, max_grad_norm=0.1, loss_scale=1024)
        theirs.param_groups[0].update(lr=0.05, weight_decay=0, nesterov=False)
        session.run(mlp_feeds(1))
        torch_step(weights, theirs, mlp_feeds(1), clip=0.1)
        assert_all_close(session.weights(), weights)
        assert session.report().compiles == 1


def test_schedules_apply_to_each_update_inside_a_run():
    optimizer = sl.optim.AdamW(sl.optim.linear_decay(0.1, 6, warmup=2), loss_scale=sl.optim.piecewise({0: 1, 3: 256}))
    with sl.Session(mlp(), loss="loss", optimizer=optimizer, batches_per_step=3) as session:
        weights, feeds = torch_weights(session), mlp_feeds(3)
        theirs = torch.optim.AdamW(weights.values())
        for step, rate in enumerate([0, 0.05, 0.1, 0.075, 0.05, 0.025]):
            theirs.param_groups[0]["lr"] = rate
            torch_step(weights, theirs, {name: array[step % 3] for name, array in feeds.items()})
        session.run(feeds)
        session.run(feeds)
        assert_all_close(session.weights(), weights)


@pytest.mark.parametrize(
    ("arguments", "places", "options"),
    [
        ({}, PIPELINE, {}),
        ({"nesterov": False, "adjust_lr_fn": "match_rms_adamw"}, PIPELINE, {"backend": "onnxruntime"}),
        pytest.param({"momentum": 0.5, "ns_steps": 3}, [(0, 0)] * 3, {"shards": 2}, marks=pytest.mark.slow),
        pytest.param({}, [(0, 0)] * 3, {"replicas": 2}, marks=pytest.mark.slow),
    ],
)
def test_muon_matches_pytorchs_with_adamw_for_the_rest(arguments, places, options, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "bfloat16", torch.Tensor.clone)  # so that theirs too iterates in float32
    ours = sl.optim.Muon(0.02, adamw="tied", **arguments)
    with sl.Session(mlp(places), loss="loss", optimizer=ours, accumulation=2, **options) as session:
        weights = torch_weights(session)
        muon = torch.optim.Muon([weights["middle"]], 0.02, **arguments)
        rest = torch.optim.AdamW([weights["tied"], weights["bias"]], 0.02, weight_decay=0.1)
        for step in range(5):
            feeds = mlp_feeds(2 * options.get("replicas", 1), seed=step)
            session.run(feeds)
            muon.zero_grad()
            torch_step(weights, rest, feeds)
            muon.step()
        assert_all_close(session.weights(), weights, 1e-4)


def test_stable_decay_is_that_of_transformers():
    from transformers import get_wsd_schedule

    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], 0.5)
    theirs = get_wsd_schedule(optimizer, 4, 10, 30, decay_type="linear")
    ours = sl.optim.stable_decay(0.5, 30, warmup=4)
    assert [ours(step) for step in range(30)] == pytest.approx([0.5 * theirs.lr_lambdas[0](x) for x in range(30)])


def test_cosine_decay():
    rate = sl.optim.cosine_decay(1.0, 12, warmup=4, start=0.2, end=0.1)
    assert [rate(step) for step in (0, 2, 4, 8, 12, 99)] == pytest.approx([0.2, 0.6, 1, 0.55, 0.1, 0.1])


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_gradient_that_is_not_finite_skips_the_update_everywhere(backend):
    options = {"loss": "loss", "backend": backend}
    bad = {**mlp_feeds(1), "x": np.full((1, 4, 8), np.nan)}
    with sl.Session(mlp(PIPELINE), optimizer=sl.optim.Adam(0.1), **options) as session:
        with pytest.warns(UserWarning, match="not finite"):
            session.run(bad)
        session.run(mlp_feeds(1))
        assert (session.step, session.skipped) == (2, 1)
    with sl.Session(mlp(PIPELINE), optimizer=sl.optim.Adam(0.1), **options) as clean:
        clean.run(mlp_feeds(1))
    assert_all_close(session.weights(), clean.weights(), 0)


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: sl.optim.SGD(-1), "lr must be"),
        (lambda: sl.optim.SGD(float("nan")), "lr must be"),
        (lambda: sl.optim.SGD(nesterov=True), "needs momentum"),
        (lambda: sl.optim.Adam(betas=(0.9, 1)), "betas"),
        (lambda: sl.optim.Adam(weight_dekay=1), "Did you mean 'weight_decay'"),
        (lambda: sl.optim.Adam(groups={"*": {"max_grad_norm": 1}}), "a group can set"),
        (lambda: setattr(sl.optim.Lamb(), "learning_rate", 1), "learning_rate"),
        (lambda: sl.optim.piecewise({5: 1.0}), "update 0"),
        (lambda: sl.Session(mlp(), loss="loss", optimizer=sl.optim.SGD(groups={"gamma": {}})), "'gamma' matches none"),
        (lambda: setattr(sl.Session(mlp()), "optimizer", sl.optim.SGD()), "no optimizer"),
    ],
)
def test_bad_settings_are_named(attempt, message):
    with pytest.raises(sl.Error, match=message):
        attempt()
