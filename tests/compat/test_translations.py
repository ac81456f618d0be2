"""Functions of PyTorch with options that are not the default, and at their edges, give PyTorch's results.

The cases of a group are one module, because each export takes a second or more.
"""

import pytest
import torch
from oracles import assert_close
from torch import nn, tensor
from torch.nn import functional as F
from torch.utils._pytree import tree_leaves

import stageline as sl
from stageline.compat.pytorch import from_module, tracing
from stageline.compat.pytorch.translations.table import TRANSLATIONS

pytestmark = pytest.mark.slow
generator = torch.Generator().manual_seed(0)


def normal(*shape):
    return torch.randn(shape, generator=generator)


def floats(*numbers):
    return tensor(numbers, dtype=torch.float32)


LABELS, SHARES = tensor([0, 2, 1, 2]), floats(0.2, 1.5, 0.7)
ROWS = floats([0, 0, 0], [0.1, 0.1, 0.1], [1, 0, -2], [3, 3, -1])  # zeros, a constant row, and ties
STEPS, FAR = floats(-2, -1, 0, 0.5, 1, 6, 7), floats(-200, -20, 0, 20, 200)
SPELT = tensor([[1, 1, 2], [2, 0, 0]])
SEEN = tensor([[True, False], [False, False], [True, True]])


def blind_heads(queries, keys, inner, outer):
    unused = dict.fromkeys(["in_proj_bias", "bias_k", "bias_v", "out_proj_bias"])
    options = {"add_zero_attn": False, "dropout_p": 0, "need_weights": False, "attn_mask": ~SEEN}
    return F.multi_head_attention_forward(queries, keys, keys, 4, 2, inner, out_proj_weight=outer, **unused, **options)[
        0
    ]


# Each is a function, and the weights that it is applied to.
LOSSES = {
    "smoothing": (lambda x: F.cross_entropy(x, LABELS, SHARES, ignore_index=1, label_smoothing=0.3), normal(4, 3)),
    "smoothed pixels": (
        lambda x: F.cross_entropy(x, LABELS[None], reduction="none", label_smoothing=0.3),
        normal(1, 3, 4),
    ),
    "soft labels": (
        lambda x, y: F.cross_entropy(x, y, SHARES, label_smoothing=0.1),
        normal(2, 3, 2),
        normal(2, 3, 2).abs(),
    ),
    "smoothing after a product": (
        lambda x, w: F.linear_cross_entropy(x, w, LABELS, label_smoothing=0.3),
        normal(4, 2),
        normal(3, 2),
    ),
    "no batch": (lambda x: F.cross_entropy(x, tensor(1)), normal(3)),
    "confident logits": (
        lambda x, y: F.binary_cross_entropy_with_logits(x, y, FAR.abs() + 1, pos_weight=floats(3), reduction="sum"),
        FAR,
        floats(1, 0, 0.3, 1, 0),
    ),
    "a saturated sigmoid": (lambda x: F.binary_cross_entropy(x.sigmoid(), floats(0, 1, 1)), floats(-200, 0.5, 200)),
    "many labels": (lambda x: F.multilabel_soft_margin_loss(x, floats([1, 0, 1, 1, 0])), FAR[None]),
    "gaussian": (lambda x, v: F.gaussian_nll_loss(x, ROWS, v, full=True, eps=0.3), normal(4, 3), floats(0, 0.2, 1, 2)),
    "triplets": (lambda a, n: F.triplet_margin_loss(a, ROWS, n, 9, p=3, eps=0, swap=True), ROWS, normal(4, 3)),
    "ctc": (lambda x: F.ctc_loss(x.log_softmax(2), SPELT, [5, 4], [3, 1]), normal(5, 2, 3)),
    "ctc of joined labels, one too long": (
        lambda x: F.ctc_loss(x, tensor([0, 0, 1, 0]), tensor([2, 4]), tensor([2, 2]), 2, "none", zero_infinity=True),
        normal(4, 2, 3),
    ),
    "ctc without a batch": (lambda x: F.ctc_loss(x, SPELT[0, :2], tensor(4), tensor(2), reduction="sum"), normal(4, 3)),
}
REDUCTIONS = {
    "running products": (lambda x: (x.cumprod(0), torch.cumprod(x, -1)), ROWS),
    "medians": (lambda x: (x.median(), x.median(1).values, torch.median(x, dim=0, keepdim=True)[0]), ROWS),
    "extremes of all": (lambda x: (x.amax(), torch.amin(x, keepdim=True)), ROWS),
    "reduced rows": (
        lambda x, y: [x.index_reduce(-2, LABELS, y, how, include_self=False) for how in ("mean", "amax", "prod")],
        normal(4, 2),
        normal(4, 2),
    ),
    "std": (lambda x: (x.std(1), torch.std_mean(x, axis=-1, correction=0, keepdims=True)), ROWS),
    "norms": (lambda x: (x.norm(dim=1), x.norm(3, 1), torch.linalg.norm(x, 0.5, 1)), ROWS),
    "a norm that keeps all axes": (lambda x: torch.linalg.vector_norm(x, keepdim=True), ROWS),
    "normalize": (lambda x: F.normalize(x, 1.5, eps=0.1), ROWS),
    "distances": (lambda x: (x.dist(ROWS, 3), F.pairwise_distance(x, ROWS, 4, 0)), ROWS),
    "cdist": (lambda x: (torch.cdist(x, x), torch.cdist(x, x.round(), 2, "use_mm_for_euclid_dist")), ROWS.round()),
    "cosine": (lambda a, b: F.cosine_similarity(a, b, eps=0.5), ROWS, normal(1, 3)),
    "ties": (lambda x: (x.max(1).values, torch.min(x, dim=0, keepdim=True)[0], x.sort(stable=True)[0]), ROWS),
    "scattered means": (
        lambda x, y: [x.scatter_reduce(0, LABELS, y, "mean", include_self=own) for own in (True, False)],
        normal(4),
        normal(4),
    ),
}
ELEMENTWISE = {
    "a sum of truths": (lambda x: x * ((x > 0) + (x > 1)), STEPS),
    "a range of mixed numbers": (lambda x: x * torch.arange(0, 7.0), STEPS),
    "the bucket of a scalar": (lambda x: x * torch.bucketize(x[3], STEPS, right=True), STEPS),
    "rrelu at rest": (F.rrelu, STEPS),
    "a certain draw": (lambda x: x * torch.empty(7).uniform_(2, to=2), STEPS),
    "filled with an integer": (lambda x: x.index_fill(0, LABELS[:2], tensor(5)), STEPS),
    "clamp": (lambda x, y: (x.clamp(0, 1), (x * 1).clip_(min=y)), STEPS, STEPS.flip(0)),
    "one bound": (lambda x, y: (x.clamp_min(y), x.clamp_max(y), x.clamp_min(0)), STEPS, STEPS.flip(0)),
    "bounded activations": (lambda x: (F.relu6(x * 1, inplace=True), F.hardtanh(x)), STEPS),
    "far from zero": (lambda x: (F.logsigmoid(x), torch.logaddexp(x, x + 1)), FAR),
    "near zero": (lambda x: (x.log1p(), x.expm1()), floats(-1e-9, 0, 1e-6)),
    "around the end of a series": (lambda x: (x.log1p(), x.expm1()), floats(-0.018, 0.018, 0.02, 0.5)),
    "on the axes": (
        lambda y, x: (y.atan2(x), y.sinc()),
        floats(0, 0, 0, 1, -1, -2, 1),
        floats(0, 1, -1, 0, 0, -3, -0.5),
    ),
    "a factor of 0": (lambda x, y: (x.xlogy(y), x[:1].xlogy(floats(0))), floats(0, 0, 2), floats(0.5, 3, 0.1)),
    "hypot": (torch.hypot, floats(0, 3), floats(1, -4)),
}
LAYERS = {
    "a term left out": (lambda m, v: torch.addmv(floats(torch.nan), m, v, beta=0, alpha=2), normal(2, 3), normal(3)),
    "the first axis of 3": (torch.cross, normal(3, 3), normal(3, 3)),
    "folded without a batch": (lambda x: F.fold(x, (3, 3), 2), normal(4, 4)),
    "a blind query": (
        lambda *x: F.scaled_dot_product_attention(*x, SEEN, enable_gqa=True),
        *(normal(1, heads, length, 2) for heads, length in [(4, 3), (2, 2), (2, 2)]),
    ),
    "a blind query of many heads": (blind_heads, normal(3, 1, 4), normal(2, 1, 4), normal(12, 4), normal(4, 4)),
    "no heads": (lambda q, k: F.scaled_dot_product_attention(q, k, k, SEEN.float().log()), normal(3, 2), normal(2, 2)),
    "causal": (
        lambda q, k: F.scaled_dot_product_attention(q, k, k, is_causal=True, scale=-2),
        normal(2, 2),
        normal(3, 2),
    ),
    "a divisor": (lambda x: F.avg_pool2d(x, (3, 2), 2, 1, ceil_mode=True, divisor_override=5), normal(2, 6, 5)),
    "a divisor in 3D": (lambda x: F.avg_pool3d(x, 2, divisor_override=1), normal(1, 1, 2, 3, 4)),
    "adaptive in 3D": (lambda x: F.adaptive_avg_pool3d(x, (1, None, 2)), normal(1, 2, 2, 3, 4)),
    "global max": (lambda x: [getattr(F, f"adaptive_max_pool{n}d")(x[(None,) * n], 1) for n in (1, 2, 3)], ROWS),
    "uneven windows": (lambda x: F.adaptive_max_pool2d(x[None], (3, 2)), ROWS),
    "no bias in 3D": (lambda x, w: F.conv3d(x, w, padding=1), normal(1, 1, 2, 2, 2), normal(2, 1, 2, 2, 2)),
    "by frequency": (lambda table: F.embedding(LABELS, table, padding_idx=1, scale_grad_by_freq=True), normal(4, 2)),
    "max_norm": (lambda table: F.embedding(LABELS, table * 1, max_norm=1.0), ROWS),
    "bags": (lambda table: F.embedding_bag(LABELS, table, tensor([0, 1]), padding_idx=1), normal(3, 2)),
    "a certain sample": (lambda x: F.gumbel_softmax(x, hard=True), floats(0, 200, 0)),
}
GROUPS = {"losses": LOSSES, "reductions": REDUCTIONS, "elementwise": ELEMENTWISE, "layers": LAYERS}


class Cases(nn.Module):
    def __init__(self, cases):
        super().__init__()
        self.cases = cases
        self.weights = nn.ModuleDict({name: nn.ParameterList(x.clone() for x in cases[name][1:]) for name in cases})

    def forward(self, unused):
        results = {name: tree_leaves(function(*self.weights[name])) for name, (function, *_) in self.cases.items()}
        # A plain sum would hide a wrong gradient: that of a softmax is constant.
        flat = torch.cat([x.flatten() for parts in results.values() for x in parts])
        return results | {"loss": flat @ torch.arange(len(flat)).cos()}


@pytest.mark.parametrize("group", GROUPS)
@pytest.mark.filterwarnings("ignore:.*will draw random numbers")
def test_values_and_gradients(group):
    module, unused = Cases(GROUPS[group]), torch.zeros(())
    model = from_module(module, unused, check=False)
    expected = module(unused)
    expected.pop("loss").backward()
    expected = {f"{name}_{number}": x for name, parts in expected.items() for number, x in enumerate(parts)}
    expected |= {sl.grad(name): x.grad for name, x in module.named_parameters()}
    with sl.Session(model, loss="loss", optimizer=sl.optim.SGD(), outputs=list(expected), backend="onnxruntime") as s:
        found = s.run({})
    for name, x in expected.items():
        assert x.isfinite().all(), name
        assert_close(found[name], x, name=name)


def test_every_translation_has_a_case(monkeypatch):
    seen = set()
    monkeypatch.setattr(tracing, "translated", lambda function, *_: seen.add(TRANSLATIONS.get(function)))
    monkeypatch.setattr(tracing, "_stopped", lambda result: result)
    for cases in GROUPS.values():
        with tracing.Faithful(module := Cases(cases)):
            module(None)
    # PyTorch cannot replay our dropout, so the recurrences are left to the check, which holds it fixed.
    assert set(TRANSLATIONS.values()) - seen == {TRANSLATIONS[torch.rnn_tanh], TRANSLATIONS[torch.rnn_relu]}


class Smoothed(nn.Linear):
    def forward(self, x, y, soft):
        scores = super().forward(x)
        plain, weighted = (F.cross_entropy(scores, y, weight, label_smoothing=0.2) for weight in (None, SHARES))
        return {"loss": plain + weighted + F.cross_entropy(scores, soft)}


def test_micro_batches_with_other_numbers_of_labels_train_as_one_batch():
    module = Smoothed(2, 3)
    batch = {"x": normal(6, 2), "y": tensor([0, 1, -100, 2, -100, -100]), "soft": normal(6, 3).softmax(1)}
    model = from_module(module, batch)
    module(**batch)["loss"].backward()
    with sl.Session(model, loss="loss", optimizer=sl.optim.SGD(1.0), accumulation=3, backend="onnxruntime") as session:
        session.run({name: x.unflatten(0, (3, 2)) for name, x in batch.items()})
        assert_close(session.weights()["weight"], module.weight - module.weight.grad)
