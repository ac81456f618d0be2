"""Modules train here as they do in PyTorch."""

import copy

import numpy as np
import pytest
import torch
import transformers as tf
from oracles import assert_all_close, assert_close, stock_onnxruntime
from torch import nn

import stageline as sl
from stageline.compat.pytorch import copy_weights, from_module

pytestmark = pytest.mark.timeout(240)


def follow(module, model, batches, loss_of, steps=3, **options):
    """Trains both, and checks each loss and then all that copying the weights back gives."""
    ours, optimizer = copy.deepcopy(module), torch.optim.SGD(module.parameters(), 0.02)
    with sl.Session(model, loss="loss", optimizer=sl.optim.SGD(0.02), **options) as session:
        for batch in (batches * steps)[:steps]:
            optimizer.zero_grad()
            (loss := loss_of(batch)).backward()
            optimizer.step()
            assert_close(session.run(batch)["loss"], loss, 1e-4)
        copy_weights(session, ours)
    states = ({name: x for name, x in each.state_dict().items() if "tracked" not in name} for each in (ours, module))
    assert_all_close(*states, 1e-4)
    return session


class Awkward(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.head = nn.Embedding(7, 4, padding_idx=0), nn.Linear(4, 7, bias=False)
        self.head.weight = self.words.weight
        self.blocks = nn.ModuleList(nn.Linear(4, 4) for _ in range(2))
        self.blocks[0].weight.requires_grad = False
        self.norm, self.still = nn.BatchNorm1d(4, momentum=0.3), nn.BatchNorm1d(4).eval()
        self.temperature, self.unused = nn.Parameter(torch.tensor(2.0)), nn.Parameter(torch.ones(3))
        self.register_buffer("shift", torch.randn(4))

    def forward(self, ids, power=1):
        x = self.still(self.norm(self.words(ids).sum(1)) + self.shift)
        for block in self.blocks:
            x = block(x).tanh()
        with torch.no_grad():
            size = x.abs().mean()
        return {"loss": (self.head(x * x.detach()) / self.temperature - size).pow(power).mean(), "x": x}


@pytest.mark.slow
def test_names_ties_frozen_weights_buffers_statistics_and_stages():
    torch.manual_seed(0)
    module = Awkward()
    before = copy.deepcopy(module.state_dict())
    model = from_module(module, (torch.tensor([[1, 2], [0, 3]]), 2), stages=["blocks.1", "head"])
    assert_all_close(module.state_dict(), before, 0)
    batches = [{"ids": torch.randint(7, shape)} for shape in [(5, 3), (4, 1)]]
    session = follow(module, model, batches, lambda batch: module(**batch, power=2)["loss"])
    assert stock_onnxruntime(model, {"ids": batches[0]["ids"].numpy()})["x"].shape == (5, 4)
    trained = {name for name, w in module.named_parameters() if w.grad is not None}
    assert set(session.report().trainable) == trained
    assert [stage.weights for stage in session.report().stages][1] == ("blocks.1.weight", "blocks.1.bias")


@pytest.mark.slow
def test_dropout_follows_the_modules_mode_and_the_file_runs_anywhere(tmp_path):
    module, x = nn.TransformerEncoderLayer(4, 2, 8, dropout=0.0, batch_first=True), torch.randn(3, 5, 4)
    module.self_attn.dropout = 0.5
    model = sl.with_loss(from_module(module, x[:1]), "mse")
    with sl.Session(model, loss="loss", optimizer=sl.optim.SGD(0)) as session:
        assert len({float(session.run({"src": x, "labels": x})["loss"]) for _ in range(3)}) == 3
        assert_close(session.predict(x)["output"], module.eval()(x))
        session.export(tmp_path / "layer.onnx")
    assert_close(stock_onnxruntime(tmp_path / "layer.onnx", {"src": x.numpy()})["output"], module(x))


@pytest.mark.slow
def test_a_random_mt5_matches_transformers_on_two_devices():
    torch.manual_seed(0)
    config = tf.MT5Config(vocab_size=50, d_model=16, d_kv=8, d_ff=24, num_layers=2, num_heads=2, dropout_rate=0.0)
    module = tf.MT5ForConditionalGeneration(config).train()

    def batch(rows, length):
        ids, labels = torch.randint(2, 50, (rows, length)), torch.randint(2, 50, (rows, length - 2))
        labels[0, -1] = -100
        return {"input_ids": ids, "attention_mask": (ids > 8).long(), "labels": labels}

    model, batches = from_module(module, batch(2, 6), stages="decoder"), [batch(2, 6), batch(3, 9)]
    assert_close(sl.Session(model).run(batches[1])["logits"], module(**batches[1]).logits, 1e-4)
    assert len(follow(module, model, batches, lambda batch: module(**batch).loss, steps=10).report().devices) == 2


class Nested(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell = nn.LSTMCell(3, 2)

    def forward(self, batch, state):
        return {"loss": (self.cell(batch["x"], state)[0] * batch["scale"]).sum()}


@pytest.mark.slow
def test_tensors_inside_tuples_and_dicts_are_inputs():
    def arguments(x, hidden, cell):
        return {"x": x, "scale": 2}, (hidden, cell)

    torch.manual_seed(0)
    module = Nested()
    model = from_module(module, arguments(torch.ones(2, 3), torch.zeros(2, 2), torch.zeros(2, 2)))
    batch = {"batch_x": torch.randn(5, 3), "state_0": torch.randn(5, 2), "state_1": torch.randn(5, 2)}
    follow(module, model, [batch], lambda batch: module(*arguments(*batch.values()))["loss"])


class StochasticDepth(nn.Module):
    def forward(self, x):
        return x * x.new_empty(x.shape[0], 1, 1, 1).bernoulli_(0.5) / 0.5 if self.training else x


@pytest.mark.slow
@pytest.mark.parametrize("noise", [nn.Dropout2d(inplace=True), nn.AlphaDropout(), StochasticDepth()], ids=str)
def test_every_kind_of_dropout_is_off_outside_training(noise, tmp_path):
    module, x = nn.Sequential(nn.Conv2d(2, 4, 1), noise), torch.randn(16, 2, 2, 2)
    model, labels = sl.with_loss(from_module(module, x), "mse"), torch.zeros(16, 4, 2, 2)
    with sl.Session(model, loss="loss", optimizer=sl.optim.SGD(0)) as session:
        assert len({float(session.run({"input": x, "labels": labels})["loss"]) for _ in range(3)}) == 3
        assert_close(session.predict(x)["output"], module.eval()(x))
        session.export(tmp_path / "model.onnx")
    assert_close(stock_onnxruntime(tmp_path / "model.onnx", {"input": x.numpy()})["output"], module(x))


def test_noise_that_cannot_be_switched_off_is_warned_of():
    class Noisy(nn.Sequential):
        def forward(self, x):
            return super().forward(x + torch.randn_like(x) * self.training)

    with pytest.warns(UserWarning, match="'Noisy' will draw random numbers"):
        from_module(Noisy(nn.Linear(2, 2)), torch.ones(2, 2))


@pytest.mark.slow
def test_layer_drop_is_exported_if_its_chance_is_zero():
    def make(chance):
        sizes = {"hidden_size": 8, "ffn_dim": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 20}
        return tf.OPTForCausalLM(tf.OPTConfig(**sizes, dropout=0.0, layerdrop=chance, enable_bias=False)).train()

    torch.manual_seed(0)
    module, ids = make(0.0), torch.randint(2, 20, (2, 5))
    batch = {"input_ids": ids, "labels": ids}
    follow(module, from_module(module, batch), [batch], lambda batch: module(**batch).loss)
    with pytest.raises(sl.Error, match=r"LayerDrop. Set its chance to 0 instead of 0\.1"):
        from_module(make(0.1), batch)


class Translator(nn.Transformer):
    def forward(self, x, y):
        mask = self.generate_square_subsequent_mask(y.shape[1])
        return {"loss": super().forward(x, y, tgt_mask=mask, src_key_padding_mask=x[..., 0] > 1).sin().mean()}


@pytest.mark.slow
def test_pytorchs_own_transformer_with_a_causal_mask():
    torch.manual_seed(0)
    module = Translator(4, 2, 1, 1, 8, dropout=0.0, batch_first=True)
    batch = {"x": torch.randn(2, 5, 4), "y": torch.randn(2, 3, 4)}
    follow(module, from_module(module, batch), [batch], lambda batch: module(**batch)["loss"])


class Bags(nn.Module):
    def __init__(self):
        super().__init__()
        self.even, self.uneven = nn.EmbeddingBag(9, 3, padding_idx=0), nn.EmbeddingBag(9, 3, include_last_offset=True)
        self.weighted = nn.EmbeddingBag(9, 3, mode="sum")

    def forward(self, ids, offsets):
        flat = ids.flatten()
        parts = self.even(ids), self.uneven(flat, offsets), self.weighted(flat, offsets, flat.float().cos())
        return {"loss": torch.cat(parts).exp().mean()}


@pytest.mark.slow
def test_embedding_bags_take_other_offsets_at_each_step_and_export(tmp_path):
    torch.manual_seed(0)
    module, ids = Bags(), torch.tensor([[1, 0, 2], [0, 0, 0], [3, 3, 8]])
    batches = [{"ids": ids, "offsets": torch.tensor(offsets)} for offsets in ([0, 2, 5, 9], [0, 0, 4, 4, 9])]
    model = from_module(module, batches[0])
    assert all(node.op_type != "Loop" for node in model.graph.node)
    follow(module, model, batches, lambda batch: module(**batch)["loss"]).export(tmp_path / "bags.onnx")
    feeds = {name: x.numpy() for name, x in batches[1].items()}
    assert_close(stock_onnxruntime(tmp_path / "bags.onnx", feeds)["loss"], module(**batches[1])["loss"])


class Branching(nn.Module):
    def forward(self, x):
        return x if x.sum() > 0 else -x


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (
            lambda: from_module(Branching(), torch.ones(2)),
            "Branching cannot be exported.*must not depend on the content",
        ),
        (lambda: from_module(nn.Linear(3, 2), torch.ones(2, 4)), "Linear fails on the example inputs"),
        (lambda: from_module(torch.relu, torch.ones(2)), "takes a torch.nn.Module"),
        (lambda: from_module(nn.ReLU(), 3), "must hold a tensor"),
        (lambda: from_module(Awkward(), torch.ones(2), stages="block.1"), "Did you mean 'blocks.1'"),
        (lambda: copy_weights({"weight": torch.ones(3)}, nn.Linear(3, 2)), r"has shape \[2, 3\]"),
        (lambda: copy_weights({"other": torch.ones(3)}, nn.Linear(3, 2)), "no tensors named 'other'"),
    ],
)
def test_mistakes_are_named(attempt, message):
    with pytest.raises(sl.Error, match=message):
        attempt()


def test_a_dynamic_axis_may_count_from_the_end():
    model = from_module(nn.Linear(4, 2), torch.ones(3, 5, 4), dynamic_axes={"input": [-2]})
    assert [size.dim_value for size in model.graph.input[0].type.tensor_type.shape.dim] == [3, 0, 4]


@pytest.mark.parametrize(
    ("axes", "message"),
    [(["input"], "must be a dict"), ({"input": 0}, "must be a dict"), ({"input": [2]}, "no axis 2")],
)
def test_a_dynamic_axis_must_exist(axes, message):
    with pytest.raises(sl.Error, match=message):
        from_module(nn.Linear(4, 2), torch.ones(3, 4), dynamic_axes=axes)


def test_no_weight_is_copied_if_one_is_not_numbers():
    module = nn.Linear(4, 2)
    with pytest.raises(sl.Error, match="'bias' must be float64"):
        copy_weights({"weight": np.zeros((2, 4)), "bias": np.array(["a", "b"])}, module)
    assert module.weight.any()
