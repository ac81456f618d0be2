"""A model that differs from its module is refused by name, and one that only rounds or draws otherwise is not."""

import copy
import random

import pytest
import torch
from oracles import assert_all_close, assert_close, training
from torch import nn
from torch.nn import functional

import stageline as sl
from stageline.compat import poptorch
from stageline.compat.pytorch import from_module
from stageline.compat.pytorch.translations.table import TRANSLATIONS

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def between_layers(function):
    return nn.Sequential(nn.Linear(4, 4), nn.Sequential(nn.Tanh(), Apply(function)), nn.Linear(4, 2))


class Reversal(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.view_as(x)

    @staticmethod
    def backward(context, dy):
        return -dy


class Square(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(context, dy):
        return 2 * dy * context.saved_tensors[0]


@pytest.mark.slow
def test_a_wrong_output_names_its_function_and_submodule(monkeypatch):
    monkeypatch.delitem(TRANSLATIONS, functional.avg_pool2d)
    module = between_layers(lambda x: functional.avg_pool2d(x[None], 1, divisor_override=2)[0])
    with pytest.raises(sl.Error, match=r"output 'output' is off.*avg_pool2d in '1\.1' \(Apply\).*check=False"):
        from_module(module, torch.randn(3, 4), dynamic_axes={})


def test_a_wrong_gradient_names_its_function_and_submodule():
    module, x = between_layers(Reversal.apply), torch.randn(3, 4)
    with pytest.raises(sl.Error, match=r"gradient of '0\.weight' is off by 2 .*Reversal.* in '1\.1' \(Apply\)"):
        from_module(module, x, dynamic_axes={})
    with sl.Session(from_module(module, x, dynamic_axes={}, check=False), backend="onnxruntime") as session:
        assert_close(session.run({"input": x})["output"], module(x))


def test_a_gradient_that_is_not_finite_is_refused(monkeypatch):
    monkeypatch.delitem(TRANSLATIONS, torch.Tensor.std)
    module = between_layers(lambda x: x + (x * 0).std())
    with pytest.raises(sl.Error, match=r"is not finite.*std in '1\.1'"):
        from_module(module, torch.randn(3, 4), dynamic_axes={})


@pytest.mark.slow
def test_poptorch_compares_the_gradients_that_it_trains_by():
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.body = between_layers(Reversal.apply)

        def forward(self, x):
            return poptorch.identity_loss(self.body(x) ** 2, "mean")

    module, x = Net(), torch.randn(3, 4)
    with pytest.raises(
        poptorch.Error, match=r"gradient of 'body\.0\.weight'.*'body\.1\.1'.*checkAgainstEager\(False\)"
    ):
        poptorch.trainingModel(module)(x)
    expected = module(x)
    assert_close(poptorch.trainingModel(module, None, torch.optim.SGD(module.body[2].parameters(), 0))(x), expected)
    assert_close(poptorch.trainingModel(module, poptorch.Options().checkAgainstEager(False))(x), expected)


@pytest.mark.slow
def test_noise_is_held_fixed_and_the_module_is_left_as_it_was():
    def noisy(x):
        with torch.no_grad():
            top, _ = x.max(1, keepdim=True)
        return functional.gumbel_softmax(Square.apply(x) * top + torch.randn_like(x) * torch.rand_like(x))

    class Recurrent(nn.RNN):
        def forward(self, x):
            return super().forward(x)[0]

    module = nn.Sequential(between_layers(noisy), nn.BatchNorm1d(2), nn.Dropout(), Recurrent(2, 2, 2, dropout=0.3))
    before, x = copy.deepcopy(module.state_dict()), torch.randn(3, 4)
    state = torch.get_rng_state()
    from_module(module, x, dynamic_axes={})
    assert_all_close(module.state_dict(), before, 0)
    assert torch.equal(torch.get_rng_state(), state) and all(x.grad is None for x in module.parameters())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_what_rounding_decides_is_not_refused(dtype):
    """A sum with a large number leaves few digits, and the two sides round it apart."""
    module = between_layers(lambda x: (x + 3e4).mean(0) - 3e4 + x.cumsum(0)).to(dtype)
    from_module(module, torch.randn(50, 4).to(dtype), dynamic_axes={})


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_the_callers_mode_stops_no_gradient(mode):
    module, x = nn.Linear(4, 2), torch.randn(3, 4)
    with mode():
        model = from_module(module, x, dynamic_axes={})
    (module(x) ** 2).mean().backward()
    with training(sl.with_loss(model, "mse"), backend="onnxruntime") as session:
        session.run({"input": x, "labels": torch.zeros(3, 2)})
        assert_close(session.weights()["weight"], module.weight - module.weight.grad)


def test_a_module_that_was_made_in_inference_mode_is_served():
    with torch.inference_mode():
        module, x = between_layers(torch.relu), torch.randn(3, 4)
        with sl.Session(from_module(module, x, dynamic_axes={}), backend="onnxruntime") as session:
            assert_close(session.run({"input": x})["output"], module(x))


def test_a_backward_pass_that_pytorch_refuses_is_warned_of():
    with pytest.warns(UserWarning, match="outputs agree, but PyTorch gave no gradients.*inplace"):
        from_module(between_layers(lambda x: x.sigmoid().mul_(2)), torch.randn(3, 4), dynamic_axes={})


def test_a_module_without_gradients_is_still_compared():
    module = between_layers(lambda x: torch.linalg.det(x[:2, :2]) * x.sigmoid().mul_(2) + torch.compiler.is_exporting())
    with pytest.raises(sl.Error, match="output 'output' is off"):
        from_module(module, torch.randn(3, 4), dynamic_axes={})


def test_what_cannot_be_compared_or_carried_on_is_warned_of():
    def restless(x):
        module.count += 1
        return x + random.random() + torch.randint(99, ())

    module = between_layers(restless)
    module.register_buffer("count", torch.zeros(()))
    x, state = torch.randn(3, 4), random.getstate()
    with pytest.warns(UserWarning) as caught:
        from_module(module.eval(), x, dynamic_axes={})
    for words in ("changes 'count'", "random numbers from Python", "cannot be held fixed"):
        assert any(words in str(each.message) and each.filename == __file__ for each in caught), words
    assert module.count == 0 and random.getstate() == state


class Restless(nn.Module):
    """Each call shortens rows of the table, refines the spectral norm and replaces a buffer."""

    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(5, 4, max_norm=0.5)
        self.layer, self.lazy = nn.utils.parametrizations.spectral_norm(nn.Linear(4, 4)), nn.LazyLinear(2)
        self.register_buffer("average", torch.zeros(4))

    def forward(self, ids):
        x = self.layer(self.table(ids))
        self.average = 0.9 * self.average + 0.1 * x.detach().mean(0)
        scores = self.lazy(x - self.average)
        return scores, scores.argmax(1), scores > 0


def test_a_module_that_writes_to_itself_is_left_as_it_was():
    module = Restless()
    before = {name: x.clone() for name, x in module.state_dict().items() if "lazy" not in name}
    with pytest.warns(UserWarning, match="changes 'average', 'table.weight'"):
        from_module(module, torch.tensor([1, 4, 1]), dynamic_axes={})
    assert_all_close({name: module.state_dict()[name] for name in before}, before, 0)
    assert module.lazy.weight.shape == (2, 4)
