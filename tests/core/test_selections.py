"""Training through what a mask selects, whose size the data decides."""

import itertools

import numpy as np
import pytest
import torch
from oracles import assert_close, normal, parsed, stock_onnxruntime, training
from torch import nn
from torch.nn import functional as F

pytestmark = [pytest.mark.timeout(120), pytest.mark.filterwarnings("ignore")]


def assigned(module, h, labels):
    y = h.clone()
    y[labels < 0] = 0.5
    y[h > 1] = 0
    return (y * h).mean()


def updated(module, h, labels):
    y, chosen = h.clone(), h[..., 0] > 0
    y[chosen] = module.second(h[chosen]).softmax(-1)
    return (y * h).mean()


def routed(module, h, labels):
    h = h.reshape(-1, 4)
    (shares, experts), y = h.softmax(-1).topk(2), torch.zeros_like(h)
    for expert in range(2):
        rows, ranks = torch.where(experts == expert)
        made = module.second(h[rows] + expert) * shares[rows, ranks, None]
        y = y.scatter_add(0, rows[:, None].expand_as(made), made)
    return y.sin().mean()


LOSSES = {
    "labelled": lambda module, h, labels: F.cross_entropy(module.second(h[labels >= 0]), labels[labels >= 0]),
    "positive": lambda module, h, labels: h[h > 0].sqrt().mean() + h[h < 0].max() + h[labels >= 0].sum(0).std(),
    "assigned": assigned,
    "updated": updated,
    "filled": lambda module, h, labels: (h.masked_scatter(h > 1, module.second(h[0])) * h).mean(),
    "routed": routed,
}


class Selecting(nn.Module):
    def __init__(self, loss):
        super().__init__()
        self.first, self.second, self.loss = nn.Linear(4, 4), nn.Linear(4, 4), loss

    def forward(self, x, labels):
        return self.loss(self, self.first(x), labels)


CANNOT_BE_EXPORTED = [("labelled", True), ("assigned", False)]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "dynamo"), [case for case in itertools.product(LOSSES, [True, False]) if case not in CANNOT_BE_EXPORTED]
)
def test_selections_follow_pytorch_with_another_mask_in_each_update(name, dynamo, tmp_path):
    torch.manual_seed(0)
    module, path = Selecting(LOSSES[name]).eval(), tmp_path / "model.onnx"
    xs, labels = torch.randn(4, 2, 5, 4), torch.randint(-3, 4, (4, 2, 5))
    names = {"input_names": ["x", "labels"], "output_names": ["loss"]}
    torch.onnx.export(module, (xs[0], labels[0]), path, dynamo=dynamo, verbose=False, **names)
    optimizer, expected = torch.optim.SGD(module.parameters(), 1.0), []
    for batch in zip(xs, labels, strict=True):
        optimizer.zero_grad()
        expected.append(module(*batch))
        expected[-1].backward()
        optimizer.step()
    feeds = {"x": xs} if name in ("updated", "filled", "routed") else {"x": xs, "labels": labels}
    with training(path, batches_per_step=4, devices=2) as session:
        assert_close(session.run(feeds)["loss"], torch.stack(expected))


@pytest.mark.parametrize(
    "loss", [LOSSES["labelled"], lambda module, h, labels: h[labels >= 0].square().mean()], ids=["scored", "mean"]
)
@pytest.mark.sampled
def test_a_mean_over_a_selection_does_not_depend_on_the_batches(loss, tmp_path):
    torch.manual_seed(0)
    module, path = Selecting(loss), tmp_path / "model.onnx"
    data = {"x": torch.randn(8, 5, 4), "labels": torch.randint(-3, 4, (8, 5))}
    data["labels"][:2] = -1
    names = {"input_names": list(data), "output_names": ["loss"], "dynamic_axes": {name: {0: "n"} for name in data}}
    torch.onnx.export(module, tuple(data.values()), path, dynamo=False, **names)
    (expected := module(**data)).backward()
    with training(path, accumulation=4, devices=2) as session:
        assert_close(session.evaluate(data, batch_size=3)["loss"], expected)
        session.fit(data, batch_size=8, shuffle=False, progress=False)
        assert_close(session.weights()["first.bias"], module.first.bias - module.first.bias.grad)


def compressing(body):
    return parsed(
        18,
        f"""g (float[4, 2] x, bool[4] keep) => (float loss) <float[2] w = {{1, 2}}> {{
            h = Mul(x, w) rows = Compress<axis = 0>(h, keep) {body} loss = ReduceSum<keepdims = 0>(y) }}""",
    )


@pytest.mark.parametrize("keep", [[0, 0, 0, 0], [0, 0, 1, 0], [1, 1, 1, 1]], ids=str)
def test_none_one_or_all_may_be_selected(keep):
    x, keep = normal(4, 2), np.array(keep, bool)
    with training(compressing("y = Exp(rows)")) as session:
        assert_close(session.run({"x": x, "keep": keep})["loss"], np.exp(x[keep] * [1, 2]).sum())
        assert_close(session.weights()["w"], [1, 2] - (x * np.exp(x * [1, 2]))[keep].sum(0))


@pytest.mark.parametrize(
    ("body", "formula"),
    [
        ("y = Atan(rows)", torch.atan),
        ("last = Constant<value = int64 {1}>() y = CumSum(rows, last)", lambda rows: rows.cumsum(1)),
        ('y = Einsum<equation = "ni,nj->nij">(rows, rows)', lambda rows: rows[:, :, None] * rows[:, None]),
        ("one = Constant<value = int64[1] {1}>() y, at = TopK(rows, one)", lambda rows: rows.amax(1)),
        ("last = Constant<value = int64[1] {1}>() y = ReduceProd(rows, last)", lambda rows: rows.prod(1)),
    ],
)
def test_any_operator_that_maps_the_rows_trains(body, formula):
    x, keep, w = normal(4, 2), np.array([False, True, True, False]), torch.tensor([1.0, 2.0], requires_grad=True)
    (expected := formula(torch.tensor(x[keep]) * w).sum()).backward()
    with training(compressing(body)) as session:
        assert_close(session.run({"x": x, "keep": keep})["loss"], expected)
        assert_close(session.weights()["w"], w - w.grad)


@pytest.mark.parametrize(
    "body",
    [
        "first = Constant<value = int64 {0}>() y = CumSum<reverse = 1>(rows, first)",
        'y = Einsum<equation = "ni,mi->n">(rows, rows)',
        "s = Softmax<axis = 0>(rows) y = Mul(s, rows)",
        "y = Concat<axis = 0>(rows, rows)",
        "t = Transpose(rows) y = MatMul(t, rows)",
        "i = Constant<value = int64 {-1}>() y = Gather(rows, i)",
        "t = Transpose(rows) s = Constant<value = int64[1] {-1}>() y = Reshape(t, s)",
    ],
)
def test_operators_that_mix_the_rows_never_see_the_padding(body):
    x, keep = normal(4, 2), np.array([False, True, True, False])
    with training(compressing(body)) as session:
        expected = stock_onnxruntime(compressing(body), {"x": x, "keep": keep})["loss"]
        assert_close(session.run({"x": x, "keep": keep})["loss"], expected)
