import numpy as np
import pytest
import torch
from oracles import BACKENDS, assert_all_close, mlp, mlp_feeds, torch_mlp, torch_weights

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
]


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(("name", "arguments"), ROWS)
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
