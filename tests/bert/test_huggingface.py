"""Weights to and from transformers, which is the oracle for their names and layouts."""

import json
import re
from dataclasses import replace

import huggingface_hub
import numpy as np
import pytest
import torch
import transformers
from bert.weight_files import CONFIG, TOKENS, random_weights
from data.tensorflow_files import VALUE, write_saved_model
from safetensors.numpy import save_file

from stageline import Error
from stageline.models.bert.config_file import transformers_settings
from stageline.models.bert.weights import from_huggingface, load, save_huggingface, to_huggingface

ARCHITECTURES = {
    "BertModel": {"pooler"},
    "BertForPreTraining": {"pooler", "mlm", "nsp"},
    "BertForMaskedLM": {"mlm"},
    "BertForNextSentencePrediction": {"pooler", "nsp"},
    "BertForQuestionAnswering": {"squad"},
}
WEIGHTS = random_weights("pooler", "mlm", "nsp")


def make(architecture, **changes):
    torch.manual_seed(0)
    settings = transformers_settings(replace(CONFIG, activation="gelu", norm_epsilon=1e-5)) | changes
    model = getattr(transformers, architecture)(transformers.BertConfig(**settings))
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter)
    return model


def arrays(model):
    return {name: tensor.float().numpy() for name, tensor in model.state_dict().items()}


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_a_round_trip_through_our_names_loses_nothing(tmp_path, architecture):
    original = make(architecture)
    original.save_pretrained(tmp_path / "theirs")
    pretrained = load(tmp_path / "theirs")
    assert (pretrained.heads, pretrained.unused) == (ARCHITECTURES[architecture], ())
    assert pretrained.config == replace(CONFIG, activation="gelu", norm_epsilon=1e-5)
    np.testing.assert_equal(from_huggingface(arrays(original)), pretrained.weights)

    save_huggingface(tmp_path / "ours", pretrained.config, pretrained.weights)
    assert transformers.AutoConfig.from_pretrained(tmp_path / "ours").architectures == [architecture]
    copy, report = type(original).from_pretrained(tmp_path / "ours", output_loading_info=True)
    assert not any(report.values())
    np.testing.assert_equal(arrays(copy), arrays(original))


def test_kernels_are_in_by_out():
    layer = make("BertModel").encoder.layer[3].attention.self.query
    weights = from_huggingface({f"encoder.layer.3.attention.self.query.{n}": t for n, t in layer.state_dict().items()})
    x, scope = torch.randn(2, 8), "bert/encoder/layer_3/attention/self/query"
    ours = x.numpy() @ weights[f"{scope}/kernel"] + weights[f"{scope}/bias"]
    np.testing.assert_allclose(ours, layer(x).detach(), atol=1e-5)


@pytest.mark.parametrize("given", ["", "model.safetensors.index.json", "model-00002-of-*"])
def test_bfloat16_shards(tmp_path, given):
    model = make("BertForMaskedLM").to(torch.bfloat16)
    model.save_pretrained(tmp_path, max_shard_size=4000)
    source = next(tmp_path.glob(given)) if given else tmp_path
    np.testing.assert_equal(load(source).weights, from_huggingface(arrays(model)))


def test_old_names_tied_copies_and_other_heads(tmp_path):
    tensors = to_huggingface(WEIGHTS)
    tensors = {n.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): t for n, t in tensors.items()}
    tensors["cls.predictions.decoder.weight"] = tensors.pop("bert.embeddings.word_embeddings.weight")
    tensors["cls.predictions.decoder.bias"] = tensors["cls.predictions.bias"]
    tensors |= {"bert.embeddings.position_ids": np.arange(9), "classifier.bias": np.ones(3)}
    save_file(tensors, tmp_path / "old.safetensors")
    pretrained = load(tmp_path, CONFIG)
    np.testing.assert_equal(pretrained.weights, WEIGHTS)
    assert pretrained.unused == ("classifier.bias",)


def test_a_saved_model_from_transformers(tmp_path):
    variables, names = {}, {}
    for number, (name, values) in enumerate(WEIGHTS.items()):
        for pattern, theirs in {
            r"layer_": "layer_._",
            r"word_embeddings": "word_embeddings/weight",
            r"(position|type)_embeddings": r"\g<0>/embeddings",
            r"cls/predictions": "mlm___cls/predictions",
            r"cls/seq_relationship": "nsp___cls/seq_relationship",
            r"output_bias": "bias",
            r"output_weights": "kernel",
        }.items():
            name = re.sub(pattern, theirs, name)
        variables[f"variables/{number}{VALUE}"] = values.T if name.endswith("relationship/kernel") else values
        names[f"variables/{number}{VALUE}"] = f"tf_bert_for_pre_training/{name}"
    write_saved_model(tmp_path / "saved_model" / "1", variables=variables, names=names)
    (tmp_path / "config.json").write_text('{"num_attention_heads": 2, "hidden_act": "gelu"}')
    pretrained = load(tmp_path)
    np.testing.assert_equal(pretrained.weights, WEIGHTS)
    assert pretrained.config == replace(CONFIG, activation="gelu")


def test_an_untied_decoder_is_refused(tmp_path):
    model = make("BertForMaskedLM", tie_word_embeddings=False)
    model.save_pretrained(tmp_path)
    with pytest.raises(Error, match="cls.predictions.decoder.weight.*untied"):
        load(tmp_path)
    with pytest.raises(Error, match="Untied"):
        from_huggingface(arrays(model))


def test_roberta_is_refused_whatever_the_config(tmp_path):
    tensors = {name.replace("bert.", "roberta."): t for name, t in to_huggingface(random_weights()).items()}
    save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(Error, match="holds a roberta model"):
        load(tmp_path, CONFIG)


@pytest.mark.parametrize("given", ["", "pytorch_model.bin"])
def test_a_pickle_is_refused_with_advice(tmp_path, given):
    (tmp_path / "pytorch_model.bin").write_bytes(b"PK")
    with pytest.raises(Error, match="pytorch_model.bin is a pickle.*save_pretrained"):
        load(tmp_path / given)


@pytest.mark.parametrize(("lower_case", "ids"), [(None, [2, 5, 6, 11, 3]), (False, [2, 1, 6, 11, 3])])
def test_the_tokenizer_goes_with_the_weights(tmp_path, lower_case, ids):
    (tmp_path / "words.txt").write_bytes("\r\n".join(TOKENS).encode("utf-16"))
    save_huggingface(tmp_path / "out", CONFIG, WEIGHTS, tmp_path / "words.txt", lower_case)
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "out")("The cats")["input_ids"] == ids
    pretrained = load(tmp_path / "out")
    assert (pretrained.vocabulary, pretrained.lower_case) == (tmp_path / "out" / "vocab.txt", lower_case is None)
    assert pretrained.config == CONFIG


@pytest.mark.parametrize(
    ("changes", "vocabulary", "message"),
    [
        ({"cls/squad/output_bias": np.ones(2)}, None, "squad head is missing"),
        ({"cls/predictions/output_bias": np.ones(2)}, None, r"has the shape \[2\]"),
        ({"classifier": np.ones(2)}, None, "no place for 'classifier'"),
        ({}, "absent.txt", "absent.txt"),
    ],
)
def test_a_failed_save_leaves_nothing(tmp_path, changes, vocabulary, message):
    with pytest.raises(Error, match=message):
        save_huggingface(tmp_path / "out", CONFIG, WEIGHTS | changes, vocabulary and tmp_path / vocabulary)
    assert list(tmp_path.iterdir()) == []


def test_a_folder_in_use_is_kept(tmp_path):
    (tmp_path / "notes.txt").touch()
    with pytest.raises(Error, match="not an empty folder"):
        save_huggingface(tmp_path, CONFIG, WEIGHTS)
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]


def test_only_likely_names_go_to_the_hub(tmp_path, monkeypatch):
    def download(name, allow_patterns):
        if name == "team/absent":
            raise ConnectionError("no route")
        return tmp_path / name.replace("/", "--")

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    monkeypatch.chdir(tmp_path)
    save_huggingface("team--bert", CONFIG, WEIGHTS)
    assert load("team/bert").config == CONFIG
    for name, message in {
        "team/absent": "not a file or folder.*no route",
        "team/pickled": "no safetensors weights",
        "./team/bert": "There are no",
        "team/model.ckpt": "There are no",
    }.items():
        with pytest.raises(Error, match=message):
            load(name)


@pytest.mark.parametrize("case", ["checkpoint", "frozen", "sharded", "tf2"])
def test_tensorflows_outputs_are_reproduced(shared, tmp_path, case):
    pretrained, expected = load(shared(f"tf_bert/{case}")), np.load(shared(f"tf_bert/{case}/expected.npz"))
    assert pretrained.unused == ()
    save_huggingface(tmp_path, pretrained.config, pretrained.weights)
    architecture = json.loads((tmp_path / "config.json").read_text())["architectures"][0]
    model = getattr(transformers, architecture).from_pretrained(tmp_path)
    feeds = {name: torch.tensor(expected[name]).long() for name in ("input_ids", "attention_mask", "token_type_ids")}
    with torch.no_grad():
        outputs = dict(model.base_model(**feeds))
        if "mlm_logits" in expected:
            outputs["mlm_logits"], outputs["nsp_logits"] = model(**feeds)[:2]
    for name, values in outputs.items():
        np.testing.assert_allclose(values, expected[name], atol=1e-4, rtol=0, err_msg=name)


@pytest.mark.slow
@pytest.mark.hub
@pytest.mark.parametrize(
    ("name", "architecture"),
    [("sentence-transformers/all-MiniLM-L6-v2", "BertModel"), ("google-bert/bert-base-uncased", "BertForPreTraining")],
)
def test_a_model_from_the_hub(name, architecture, hub):
    hub(name)
    pretrained = load(name)
    assert (pretrained.heads, pretrained.unused) == (ARCHITECTURES[architecture], ())
    assert (pretrained.config.activation, pretrained.lower_case) == ("gelu", True)
    theirs = getattr(transformers, architecture).from_pretrained(pretrained.vocabulary.parent).state_dict()
    for key, values in to_huggingface(pretrained.weights).items():
        assert np.array_equal(values, theirs[key if key in theirs else key.removeprefix("bert.")]), key
