import json
import math

import numpy as np
import pytest
import torch
from transformers.activations import ACT2FN

from stageline import Error
from stageline.models.architecture import ACTIVATIONS
from stageline.models.bert.config import PRESETS, Config, head_of, weight_shapes
from stageline.models.bert.config_file import read_config, transformers_settings

GOOGLE = {
    "attention_probs_dropout_prob": 0.2,
    "directionality": "bidi",
    "hidden_act": "gelu",
    "hidden_dropout_prob": 0.3,
    "hidden_size": 8,
    "initializer_range": 0.05,
    "intermediate_size": 12,
    "max_position_embeddings": 16,
    "num_attention_heads": 2,
    "num_hidden_layers": 3,
    "pooler_fc_size": 8,
    "type_vocab_size": 4,
    "vocab_size": 30,
}
MEANT = Config(30, 8, 3, 2, 12, 16, 4, "gelu_tanh", dropout=0.3, attention_dropout=0.2, initializer_range=0.05)


@pytest.fixture
def read(tmp_path):
    def read(changes=(), name="bert_config.json", **options):
        (tmp_path / name).write_text(json.dumps(GOOGLE | dict(changes)))
        return read_config(tmp_path / name, **options)

    return read


@pytest.mark.parametrize(("preset", "count"), [("tiny", 4_385_920), ("base", 109_482_240), ("large", 335_141_888)])
def test_presets_have_the_published_sizes(preset, count):
    shapes = weight_shapes(PRESETS[preset])
    assert sum(math.prod(shape) for name, shape in shapes.items() if head_of(name) in (None, "pooler")) == count


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"layers": 0}, "layers must be a whole number"),
        ({"layers": 10**9}, "layers must be at most"),
        ({"hidden_size": "768"}, "hidden_size must be a whole number"),
        ({"vocab_size": True}, "vocab_size must be"),
        ({"heads": 7}, "multiple of heads"),
        ({"activation": "gelu_tan"}, "Did you mean 'gelu_tanh'"),
        ({"dropout": 1}, "dropout must be below 1"),
        ({"attention_dropout": -0.1}, "attention_dropout must be"),
        ({"norm_epsilon": 0}, "above 0"),
        ({"initializer_range": math.nan}, "finite"),
    ],
)
def test_bad_settings_are_named(settings, message):
    with pytest.raises(Error, match=message):
        Config(**settings)


def test_our_json_round_trips(tmp_path):
    config = Config(hidden_size=np.int64(24), dropout=np.float32(0.5), activation="leaky_relu", relu_leak=0.3)
    assert config.intermediate_size == 96
    assert Config.from_json(config.to_json()) == config
    (tmp_path / "ours.json").write_text(config.to_json())
    assert read_config(tmp_path / "ours.json") == config


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("{", "not JSON"),
        ("[]", "not a JSON object"),
        ('{"format_version": 2}', "format version 2"),
        ('{"format_version": 1, "layer": 2}', "Did you mean 'layers'"),
    ],
)
def test_other_json_is_not_ours(text, message):
    with pytest.raises(Error, match=message):
        Config.from_json(text)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("spell", [lambda value: value, lambda value: f" {value}".upper()], ids=["plain", "as text"])
def test_googles_file_as_people_save_it(tmp_path, encoding, spell):
    text = json.dumps({key: spell(value) for key, value in (GOOGLE | {"is_decoder": False}).items()}, indent=2)
    (tmp_path / "a file.json").write_bytes(text.replace("\n", "\r\n").encode(encoding))
    assert read_config(tmp_path / "a file.json") == MEANT


@pytest.mark.parametrize(
    ("name", "marked", "from_transformers", "activation"),
    [
        ("bert_config.json", False, None, "gelu_tanh"),
        ("bert_config.json", True, False, "gelu_tanh"),
        ("bert_config.json", False, True, "gelu"),
        ("config.json", False, None, "gelu"),
        ("config.json", False, False, "gelu_tanh"),
        ("config.json", True, False, "gelu"),
        ("other.json", False, None, "gelu_tanh"),
        ("other.json", True, None, "gelu"),
    ],
)
def test_what_gelu_means(read, name, marked, from_transformers, activation):
    changes = {"model_type": "bert"} if marked else {}
    assert read(changes, name, from_transformers=from_transformers).activation == activation


FORMULAS = {
    "gelu": lambda x: x * (1 + torch.erf(x / 2**0.5)) / 2,
    "gelu_tanh": lambda x: x * (1 + torch.tanh((2 / math.pi) ** 0.5 * (x + 0.044715 * x**3))) / 2,
    "relu": torch.relu,
    "tanh": torch.tanh,
    "linear": lambda x: x,
    "silu": lambda x: x * x.sigmoid(),
    "quick_gelu": lambda x: x * (1.702 * x).sigmoid(),
    "leaky_relu": lambda x: x.maximum(0.01 * x),
}


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activations_mean_the_same_to_transformers(read, activation):
    config = Config(activation=activation, relu_leak=0.01 if activation == "leaky_relu" else 0.1, norm_epsilon=1e-5)
    settings, x = transformers_settings(config), torch.linspace(-4, 4, 33)
    torch.testing.assert_close(ACT2FN[settings["hidden_act"]](x), FORMULAS[activation](x))
    assert read(settings, "config.json") == config


@pytest.mark.parametrize("name", ["gelu_new", "gelu_fast", "gelu_pytorch_tanh"])
def test_the_names_of_the_tanh_form(read, name):
    assert read({"hidden_act": name}, "config.json", from_transformers=True) == MEANT


def test_a_slope_that_transformers_lacks_is_refused():
    with pytest.raises(Error, match="slope 0.01, not 0.1"):
        transformers_settings(Config(activation="leaky_relu"))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "roberta"}, "model_type is 'roberta'"),
        ({"position_embedding_type": "relative_key"}, "relative"),
        ({"is_decoder": "True"}, "a decoder"),
        ({"pruned_heads": {"0": [1]}}, "pruned"),
        ({"embedding_size": 4}, "factored"),
        ({"hidden_act": "mish"}, "no hidden_act named 'mish'"),
        ({"hidden_act": None}, "no hidden_act named None"),
        ({"layer_norm_epsilon": 1e-5}, "Did you mean 'layer_norm_eps'"),
        ({"hidden_size": 8.5}, "hidden_size must be a whole number"),
        ({"Layer_Norm_Eps": 1e-5}, "Did you mean 'layer_norm_eps'"),
        ({"num_attention_heads": None}, "no num_attention_heads"),
    ],
)
def test_other_models_and_slips_are_refused_by_name(read, changes, message):
    with pytest.raises(Error, match=f"bert_config.json: .*{message}"):
        read(changes)


@pytest.mark.parametrize(("text", "message"), [('{\n"a": True}', "line 2"), ("[1]", "one JSON object")])
def test_malformed_files(tmp_path, text, message):
    (tmp_path / "c.json").write_text(text)
    with pytest.raises(Error, match=f"c.json.*{message}"):
        read_config(tmp_path / "c.json")


def test_googles_own_file(shared):
    config = read_config(shared("tf_index_bert_base/bert_config.json"))
    assert config == Config(vocab_size=21128, activation="gelu_tanh")
