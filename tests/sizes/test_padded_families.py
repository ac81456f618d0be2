"""Transformers from both of PyTorch's exporters skip their padding, at any size, and train as they do in PyTorch."""

import numpy as np
import pytest
import torch
import transformers as tf
from oracles import assert_close
from torch import nn

import stageline as sl
from stageline.compiler.rows import packing

pytestmark = [pytest.mark.slow, pytest.mark.timeout(300), pytest.mark.filterwarnings("ignore")]

SIZES = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 24, "vocab_size": 40}
MODERN = {"local_attention": 4, "global_attn_every_n_layers": 2, **dict.fromkeys(("bos_token_id", "cls_token_id"), 1)}
MODERN |= {"pad_token_id": 0, "eos_token_id": 2, "sep_token_id": 2}
T5 = {"d_model": 16, "d_kv": 8, "d_ff": 24, "num_layers": 2, "num_heads": 2, "attn_implementation": "eager"}
FAMILIES = {
    "bert": lambda: tf.BertForSequenceClassification(tf.BertConfig(num_labels=3, **SIZES)),
    "roberta": lambda: tf.RobertaForMaskedLM(tf.RobertaConfig(**SIZES)),
    "distilbert": lambda: tf.DistilBertForTokenClassification(
        tf.DistilBertConfig(dim=16, n_layers=2, n_heads=2, hidden_dim=24, vocab_size=40, num_labels=40)
    ),
    "modernbert": lambda: tf.ModernBertForMaskedLM(tf.ModernBertConfig(**MODERN, **SIZES)),
    "deberta": lambda: tf.DebertaV2ForMaskedLM(
        tf.DebertaV2Config(relative_attention=True, pos_att_type=["c2p", "p2c"], max_relative_positions=8, **SIZES)
    ),
    "gpt2": lambda: tf.GPT2LMHeadModel(tf.GPT2Config(n_embd=16, n_layer=2, n_head=2, vocab_size=40, use_cache=False)),
    "llama": lambda: tf.LlamaForCausalLM(tf.LlamaConfig(num_key_value_heads=1, use_cache=False, **SIZES)),
    "t5": lambda: tf.T5ForConditionalGeneration(tf.T5Config(vocab_size=40, use_cache=False, **T5)),
}


class Loss(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, input_ids, attention_mask, labels):
        decoder = {"decoder_input_ids": labels.clamp(min=0).roll(1, 1)} if self.model.config.model_type == "t5" else {}
        return self.model(input_ids=input_ids, attention_mask=attention_mask, labels=labels, **decoder).loss


def batch(family, rows, length, padding, seed=0):
    random = np.random.default_rng([seed, rows, length])
    real = np.arange(length) < random.integers(2, length + 1, (rows, 1))
    real = {"right": real, "left": real[:, ::-1], "holes": random.permuted(real, axis=1)}[padding]
    ids = random.integers(3, 40, (rows, length))
    real[0, :2] = True
    # The exporters and PyTorch disagree on what a query gives that sees no key, so none is asked for the next token.
    labelled = real & (random.random(real.shape) < 0.7) & (np.cumsum(real, 1) > 1)
    labels = np.where(labelled, ids, -100)
    labels[0, 1] = 5
    if family == "bert":
        labels = random.integers(3, size=rows)
    if family == "t5":
        labels = np.pad(labels, [(0, 0), (0, 2)], constant_values=-100)
    return {"input_ids": ids, "attention_mask": real.astype(np.int64), "labels": labels}


def exported(family, dynamo, path):
    torch.manual_seed(0)
    module = Loss(FAMILIES[family]()).eval()
    with torch.no_grad():  # an exporter merges tensors that are equal, as fresh biases are
        for parameter in module.parameters():
            parameter += 0.2 * torch.randn_like(parameter)
    example = {name: torch.tensor(x) for name, x in batch(family, 3, 7, "right").items()}
    if dynamo:
        axes = {"dynamic_shapes": [dict.fromkeys(range(x.ndim), torch.export.Dim.AUTO) for x in example.values()]}
    else:
        names = {
            name: {0: "batch", 1: "answer" if (family, name) == ("t5", "labels") else "length"} for name in example
        }
        axes = {"dynamic_axes": {name: dict([*names[name].items()][: x.ndim]) for name, x in example.items()}}
    ends = {"input_names": list(example), "output_names": ["loss"]}
    if not path.exists():
        torch.onnx.export(module, tuple(example.values()), path, dynamo=dynamo, verbose=False, **ends, **axes)
    return module


def check(family, module, path, devices):
    sizes = [(3, 9, "right"), (4, 6, "holes"), (2, 13, "left"), (1, 5, "right"), (5, 11, "right")]
    batches, optimizer = [batch(family, *each) for each in sizes], torch.optim.SGD(module.parameters(), 0.2)
    expected = []
    for feeds in batches:
        optimizer.zero_grad()
        (loss := module(*map(torch.tensor, feeds.values()))).backward()
        expected.append([loss.item(), torch.nn.utils.clip_grad_norm_(module.parameters(), 1e9).item()])
        optimizer.step()
    for count in devices:
        with sl.Session(path, loss="loss", optimizer=sl.optim.SGD(0.2), devices=count) as session:
            found = [[session.run(feeds)["loss"], session.gradient_norm] for feeds in batches]
            report = session.report()
        for ours, theirs in zip(np.transpose(found), np.transpose(expected), strict=True):
            assert_close(ours, theirs, 1e-4)
    return report


@pytest.mark.parametrize("dynamo", [True, False], ids=["dynamo", "torchscript"])
@pytest.mark.parametrize("family", FAMILIES)
def test_batches_of_any_size_and_padding_follow_pytorch(tmp_path, monkeypatch, family, dynamo):
    if family == "deberta" and dynamo:
        pytest.skip("that exporter folds several of its parameters into one")
    monkeypatch.setattr(packing, "_WORTHWHILE", 0)
    module = exported(family, dynamo, tmp_path / "model.onnx")
    report = check(family, module, tmp_path / "model.onnx", (1, 3))
    skipped = "" if family == "deberta" else "skipped"  # its attention is not the usual one, so the work is done
    assert (report.padding, report.compiles, report.fallbacks) == (skipped, 2, {})
