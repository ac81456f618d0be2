"""RoBERTa, DistilBERT and ModernBERT beside transformers."""

import json

import numpy as np
import pytest
import torch
import transformers
from bert.corpora import SMALL, write_corpus
from language.relatives import padded, their_logits, theirs, unpacked
from oracles import assert_close, stock_onnxruntime

import stageline as sl
from stageline.cli import main
from stageline.models import bert

pytestmark = pytest.mark.timeout(300)

TOKENS = 120
USUAL = {"vocab_size": TOKENS, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
USUAL |= {"intermediate_size": 24, "max_position_embeddings": 64, "initializer_range": 0.2}
DISTIL = {"vocab_size": TOKENS, "dim": 16, "n_layers": 2, "n_heads": 2, "hidden_dim": 20, "initializer_range": 0.2}
MODERN = USUAL | {"num_hidden_layers": 3, "local_attention": 6, "global_attn_every_n_layers": 2, "pad_token_id": 0}
MODERN |= {"bos_token_id": 2, "eos_token_id": 3, "cls_token_id": 2, "sep_token_id": 3}
BIASES = dict.fromkeys(["norm_bias", "attention_bias", "mlp_bias", "classifier_bias"], True) | {"decoder_bias": False}
UNTIED = {"tie_word_embeddings": False}
FORMS = {
    "roberta": ("Roberta", USUAL | {"type_vocab_size": 1}),
    "xlm-r": ("XLMRoberta", USUAL | UNTIED | {"hidden_act": "relu", "layer_norm_eps": 1e-3}),
    "camembert": ("Camembert", USUAL | {"pad_token_id": 0}),
    "distilbert": ("DistilBert", DISTIL),
    "distilbert with waves": ("DistilBert", DISTIL | UNTIED | {"sinusoidal_pos_embds": True, "activation": "relu"}),
    "modernbert": ("ModernBert", MODERN),
    "modernbert with biases": ("ModernBert", MODERN | BIASES | UNTIED | {"hidden_activation": "silu"}),
}


def saved(form, folder):
    name, settings = FORMS[form]
    torch.manual_seed(0)
    kind = getattr(transformers, f"{name}ForMaskedLM")
    model = kind(kind.config_class(**settings))
    with torch.no_grad():
        for weight in model.parameters():
            weight += 0.05 * torch.randn_like(weight) * weight.requires_grad
    model.save_pretrained(folder)
    return theirs(folder)


def feeds_for(model, sequences):
    mask = padded([0 * ids + 1 for ids in sequences])
    return {"input_ids": padded(sequences, model.config.pad_token_id), "attention_mask": mask}


def their_loss(model, rows):
    labels = np.full(rows["input_ids"].shape, -100)
    owners, slots = np.nonzero(rows["mlm_labels"] >= 0)
    labels[owners, rows["mlm_positions"][owners, slots]] = rows["mlm_labels"][owners, slots]
    feeds = feeds_for(model, unpacked(rows, "input_ids", "sequence_ids"))
    feeds["labels"] = padded(unpacked(rows | {"labels": labels}, "labels", "sequence_ids"), -100)
    return model(**{name: torch.tensor(x) for name, x in feeds.items()}).loss


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.sampled
def test_logits_in_stock_onnx_runtime_and_back_in_transformers(form, tmp_path):
    model = saved(form, tmp_path / "in")
    assert main(["bert", "export", str(tmp_path / "in"), "-o", str(tmp_path / "model.onnx")]) == 0
    feeds = feeds_for(model, [np.random.default_rng(length).integers(4, TOKENS, length) for length in (23, 4, 11)])
    expected, real = their_logits(model, feeds), feeds["attention_mask"] > 0
    assert_close(stock_onnxruntime(tmp_path / "model.onnx", feeds)["mlm_logits"][real], expected[real], 1e-4)
    bert.export(tmp_path / "model.onnx", tmp_path / "out", format="hf")
    assert_close(their_logits(theirs(tmp_path / "out"), feeds), expected, 1e-6)
    assert bert.load(tmp_path / "out").config == bert.load(tmp_path / "in").config


@pytest.mark.slow
@pytest.mark.parametrize(
    ("form", "devices", "options"),
    [
        ("roberta", 2, {}),
        ("xlm-r", 2, {"backend": "onnxruntime"}),
        ("distilbert", 2, {}),
        ("modernbert", 2, {}),
        ("modernbert", 1, {"shards": 2}),
        ("modernbert with biases", 2, {"backend": "torch"}),
    ],
)
def test_ten_updates_on_packed_rows(form, devices, options, tmp_path):
    model, source = saved(form, tmp_path), bert.load(tmp_path)
    objective = bert.data.Objective(0.3, next_sentence=False)
    data = bert.data.generated(TOKENS, sequence_length=32, histogram=[3, 2, 1, 1], sequences=200, objective=objective)
    graph = bert.pretraining_model(source.config.without_dropout(), source.weights, devices=devices)
    optimizer = torch.optim.SGD(model.parameters(), 0.05)
    with sl.Session(graph, loss="loss", optimizer=sl.optim.SGD(0.05), **options) as session:
        for step in range(10):
            rows = data.rows(4 * step, 4)
            loss = their_loss(model, rows)
            assert_close(session.run(rows)["loss"], loss, 1e-4)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        assert "backend" in options or "On ONNX Runtime" not in str(session.report())
    assert data.sequences_per_row > 1.5


@pytest.mark.slow
def test_the_modern_recipe_learns_and_gives_a_model_for_transformers(tmp_path):
    corpus = write_corpus(tmp_path / "corpus.txt")
    result = bert.pretrain(corpus, output=tmp_path / "run", recipe="modern", steps=40, devices=2, **SMALL)
    before, after = result.validations.values()
    assert after["mlm_loss"] < before["mlm_loss"] - 1 and "nsp_loss" not in after
    bert.export(tmp_path / "run", tmp_path / "out", format="hf")
    model, tokenizer = theirs(tmp_path / "out"), transformers.AutoTokenizer.from_pretrained(tmp_path / "out")
    feeds = {
        key: tokenizer("The cat [MASK] milk.", return_tensors="np")[key] for key in ("input_ids", "attention_mask")
    }
    assert model.config.model_type == "modernbert"
    assert_close(stock_onnxruntime(result.model, feeds)["mlm_logits"], their_logits(model, feeds), 1e-4)


@pytest.mark.parametrize("extra", [[], ["--dry-run"]])
def test_an_unknown_family_is_refused_from_its_config(extra, tmp_path, capsys):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "deberta-v2"}))
    assert main(
        ["bert", "pretrain", "--generated-data", "--weights", str(tmp_path), "-o", str(tmp_path / "run"), *extra]
    )
    assert "deberta-v2" in capsys.readouterr().err


# The last is longer than ModernBERT's window.
TEXTS = [
    "The capital of France is Paris.",
    "Él llegó  tarde, naïve 東京!",
    "The river rose all night, and by morning the old bridge was under water. Farmers drove their cattle up to the "
    "church, where the school had already opened a kitchen. Nobody could reach the station for three days, so the post "
    "came by boat. When the flood drew back, it left a foot of grey mud in every cellar, and the council at last "
    "agreed to pay for the wall that its engineer had asked for ten years before.",
]


@pytest.mark.slow
@pytest.mark.hub
@pytest.mark.timeout(600)
@pytest.mark.parametrize(
    "name",
    [
        "FacebookAI/roberta-base",
        "FacebookAI/xlm-roberta-base",
        "distilbert/distilbert-base-uncased",
        "answerdotai/ModernBERT-base",
    ],
)
def test_published_models(hub, name):
    folder = hub(name, ["config.json", "model.safetensors", "tokenizer*.json", "special_tokens_map.json", "vocab.txt"])
    source, model = bert.load(folder), transformers.AutoModelForMaskedLM.from_pretrained(folder).eval()
    encoded = transformers.AutoTokenizer.from_pretrained(folder)(TEXTS, padding=True, return_tensors="np")
    feeds = {key: encoded[key] for key in ("input_ids", "attention_mask")}
    with sl.Session(bert.inference_model(source.config, source.weights, heads=["mlm"])) as session:
        found = session.run(feeds)["mlm_logits"]
    real = feeds["attention_mask"] > 0
    expected = their_logits(model, feeds)[real]
    differences = abs(found[real] - expected).max(1)
    # At a few tokens ModernBERT magnifies rounding so much that transformers' float32 is itself 1e-3 off its float64.
    rounding = abs(expected - their_logits(model.double(), feeds)[real]).max()
    print(f"\n{name}: logits {np.sort(differences)[-4:]}, and transformers' own rounding {rounding:.1e}")
    assert np.quantile(differences, 0.95) < 1e-3 and differences.max() < max(1e-3, 5 * rounding)

    vocabulary, tokenizer = bert.data.load_vocabulary(folder), transformers.AutoTokenizer.from_pretrained(folder)
    assert [vocabulary.encode(text) for text in TEXTS] == tokenizer(TEXTS, add_special_tokens=False)["input_ids"]
    own = (vocabulary.cls, vocabulary.sep, vocabulary.mask, vocabulary.pad)
    assert own == (tokenizer.cls_token_id, tokenizer.sep_token_id, tokenizer.mask_token_id, tokenizer.pad_token_id)
