"""GPT-2, Llama and T5 beside transformers, with tiny random weights."""

import json
from dataclasses import replace

import numpy as np
import onnx
import pytest
import safetensors.numpy
import torch
from language.relatives import FORMS, TOKENS, padded, saved, their_logits, their_loss, theirs
from oracles import assert_close, stock_onnxruntime
from transformers.models.t5.modeling_t5 import T5Attention

import stageline as sl
from stageline.cli import main
from stageline.models import gpt, t5
from stageline.models.t5.network import bucket_table

pytestmark = pytest.mark.timeout(120)


def sequences(*lengths):
    random = np.random.default_rng(lengths)
    return [random.integers(2, TOKENS, length) for length in lengths]


def inference_feeds(family, *lengths):
    ids = padded(sequences(*lengths))
    feeds = {"input_ids": ids, "attention_mask": (ids > 0).astype(np.int64)}
    return feeds | ({"decoder_input_ids": padded(sequences(*[13] * len(lengths)))} if family is t5 else {})


def packed_rows(family, folder):
    """Four rows, with several sequences in each, padding, and distances beyond the last bucket."""
    if family is t5:
        pairs = zip(sequences(17, 3, 9, 1, 5, 12, 4, 8, 20), sequences(2, 14, 5, 3, 1, 6, 4, 7, 12), strict=True)
        data = t5.PairRows(list(pairs), 28, 21)
    else:
        with sl.data.write_tokens(folder / "tokens", TOKENS) as writer:
            for document in sequences(5, 1, 30, 7, 9, 3, 12):
                writer.add(document)
        data = sl.data.TokenRows([sl.data.TokenFile(folder / "tokens")], 18)
    rows = data.rows(0, 4)
    assert rows["sequence_ids"].max() > 2 and rows["sequence_ids"].min() == 0
    return {name: array.reshape(2, 2, -1) for name, array in rows.items()}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.sampled
def test_logits_in_stock_onnx_runtime_and_back_in_transformers(form, tmp_path):
    family, model = saved(form, tmp_path / "in")
    assert family.export(tmp_path / "in", tmp_path / "model.onnx", devices=2).unused == ()
    for feeds in (inference_feeds(family, 23, 4, 11), inference_feeds(family, 1)):
        expected = their_logits(model, feeds)
        assert_close(stock_onnxruntime(tmp_path / "model.onnx", feeds)["logits"], expected)
    family.export(tmp_path / "model.onnx", tmp_path / "out", format="hf")
    assert_close(their_logits(theirs(tmp_path / "out"), feeds), expected, 1e-6)
    assert family.load(tmp_path / "out").config == family.load(tmp_path / "in").config
    assert family.load(tmp_path / "in").config.tied != FORMS[form][3]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("form", "devices", "backend"),
    [
        ("gpt", 2, "native"),
        ("gpt untied", 1, "onnxruntime"),
        ("t5", [1, 2, 1], "native"),
        ("t5 1.1", 1, "onnxruntime"),
        ("gpt", 1, "torch"),
        ("t5", 2, "torch"),
    ],
)
def test_packed_rows_give_the_loss_and_gradients_of_their_sequences(form, devices, backend, tmp_path):
    family, model = saved(form, tmp_path)
    source, rows = family.load(tmp_path), packed_rows(family, tmp_path)
    graph = family.training_model(source.config.without_dropout(), source.weights, devices=devices)
    outputs = {"loss": "all", "count": "all"} | {sl.grad(name): "sum" for name in source.weights}
    options = {"optimizer": sl.optim.SGD(), "accumulation": 2, "backend": backend}
    with sl.Session(graph, loss="loss", outputs=outputs, **options) as session:
        found = session.run(rows)
        assert backend != "native" or "On ONNX Runtime" not in str(session.report())
    loss = their_loss(model, rows)
    loss.backward()
    assert_close(np.average(found["loss"], weights=found["count"]), loss)
    gradients = family.to_huggingface(source.config, {name: found[sl.grad(name)] for name in source.weights})
    assert gradients.keys() == dict(model.named_parameters()).keys()
    for name, weight in model.named_parameters():
        assert_close(gradients[name], weight.grad, 1e-4, name)


@pytest.mark.slow
@pytest.mark.parametrize(("form", "shards"), [("llama", 1), ("qwen2", 1), ("llama 3", 2)])
def test_ten_updates_on_two_devices(form, shards, tmp_path):
    family, model = saved(form, tmp_path)
    source, rows = family.load(tmp_path), packed_rows(family, tmp_path)
    graph = family.training_model(source.config, source.weights, devices=2 // shards)
    optimizer = torch.optim.SGD(model.parameters(), 0.05)
    with sl.Session(graph, loss="loss", optimizer=sl.optim.SGD(0.05), shards=shards) as session:
        for step in range(10):
            batch = {name: array[step % 2] for name, array in rows.items()}
            loss = their_loss(model, batch)
            assert_close(session.run(batch)["loss"], loss, 1e-4)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        assert "On ONNX Runtime" not in str(session.report())


def test_padding_on_the_left_changes_nothing(tmp_path):
    _, model = saved("gpt", tmp_path)
    source, ids = gpt.load(tmp_path), padded(sequences(6))
    feeds = {"input_ids": np.pad(ids, [(0, 0), (3, 0)]), "attention_mask": np.array([[0] * 3 + [1] * 6])}
    with sl.Session(gpt.inference_model(source.config, source.weights, devices=2)) as session:
        assert_close(session.run(feeds)["logits"][:, 3:], their_logits(model, {"input_ids": ids}))


@pytest.mark.parametrize(("family", "lengths"), [(gpt, ["length"]), (t5, ["target_length", "length"])])
def test_outputs_name_their_sizes(family, lengths):
    model = family.inference_model(replace(family.PRESETS["tiny"], vocab_size=10))
    onnx.checker.check_model(model, full_check=True)
    names = [[dim.dim_param for dim in x.type.tensor_type.shape.dim[:2]] for x in model.graph.output]
    assert names == [["batch", length] for length in lengths]


@pytest.mark.parametrize(("buckets", "distance"), [(32, 128), (8, 10), (64, 256), (32, 64), (128, 2048), (7, 27)])
@pytest.mark.parametrize("both_ways", [True, False])
def test_buckets(buckets, distance, both_ways):
    offsets = np.arange(-3 * distance, 3 * distance)
    table = bucket_table(t5.Config(buckets=buckets, max_distance=distance), both_ways=both_ways)
    expected = T5Attention._relative_position_bucket(torch.tensor(offsets), both_ways, buckets, distance)
    assert table[offsets.clip(-distance, distance) + distance].tolist() == expected.tolist()


@pytest.mark.parametrize("form", ["gpt", "t5"])
def test_new_weights_start_as_transformers_starts_them(form, tmp_path):
    family, model = saved(form, tmp_path)
    sizes = {"d_model": 64, "d_ff": 128, "num_heads": 16} if family is t5 else {"n_embd": 64}
    model = type(model)(type(model.config)(**FORMS[form][2] | sizes))
    model.save_pretrained(tmp_path)
    config = family.load(tmp_path).config
    drawn = {x.name: onnx.numpy_helper.to_array(x) for x in family.training_model(config).graph.initializer}
    for name, values in family.to_huggingface(config, drawn).items():
        assert np.sqrt(np.mean(values**2)) == pytest.approx(model.state_dict()[name].square().mean().sqrt(), 0.25), name


@pytest.mark.parametrize(("form", "dtype"), [("gpt", torch.float16), ("t5 1.1", torch.bfloat16), ("t5", torch.float64)])
def test_shards_of_any_float_type(form, dtype, tmp_path):
    family, model = saved(form, tmp_path, dtype, max_shard_size="12KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 1
    source = family.load(tmp_path)
    for name, values in family.to_huggingface(source.config, source.weights).items():
        assert np.array_equal(values, model.state_dict()[name]), name


def edit(folder, settings=None, tensors=None):
    config, file = folder / "config.json", folder / "model.safetensors"
    merged = json.loads(config.read_text()) | (settings or {})
    config.write_text(json.dumps({key: value for key, value in merged.items() if value is not None}))
    if tensors:
        safetensors.numpy.save_file(tensors(safetensors.numpy.load(file.read_bytes())), file, {"format": "pt"})


def test_files_of_older_releases(tmp_path):
    _, model = saved("t5 1.1", tmp_path / "t5")
    old = dict.fromkeys(["scale_decoder_outputs", "dense_act_fn", "is_gated_act"]) | {"tie_word_embeddings": False}
    edit(tmp_path / "t5", old, lambda x: x | {"encoder.embed_tokens.weight": x["shared.weight"].copy()})
    source, feeds = t5.load(tmp_path / "t5"), inference_feeds(t5, 5)
    found = stock_onnxruntime(t5.inference_model(source.config, source.weights), feeds)
    assert_close(found["logits"], their_logits(model, feeds))

    saved("gpt", tmp_path / "gpt")
    extra = {"h.0.attn.bias": np.ones((1, 1, 4, 4), bool), "score.weight": np.ones((2, 16), np.float32)}
    edit(tmp_path / "gpt", {"n_ctx": 64}, lambda x: {k.removeprefix("transformer."): v for k, v in x.items()} | extra)
    assert gpt.load(tmp_path / "gpt").unused == ("score.weight",)


@pytest.mark.parametrize(
    ("form", "settings", "tensors", "message"),
    [
        ("gpt", {"add_cross_attention": True}, None, "add_cross_attention is True"),
        ("gpt", {"pruned_heads": {"0": [1]}}, None, "pruned_heads"),
        ("gpt", {"rotary_dim": 8}, None, "does not implement 'rotary_dim'"),
        ("gpt", {"activation_function": "mish"}, None, "activation_function named 'mish'"),
        ("gpt", {"model_type": "gpt_neo"}, None, "model_type is 'gpt_neo'"),
        ("gpt", {"hidden_size": 8}, None, "another key makes it"),
        ("gpt", {"n_positions": 32}, None, r"wpe.weight' has the shape \[64, 16\]"),
        ("gpt", {"tie_word_embeddings": False}, None, "lacks 'lm_head.weight'"),
        ("gpt", {}, lambda x: {k: v.astype(np.int8) for k, v in x.items()}, "must be floating point"),
        ("t5", {"model_type": "umt5"}, None, "model_type is 'umt5'"),
        ("t5", {"feed_forward_proj": "sparse-relu"}, None, "feed_forward_proj"),
        ("t5", {"quantization_config": {"bits": 8}}, None, "quantization_config"),
        ("t5", {"tie_encoder_decoder": True}, None, "tie_encoder_decoder"),
        ("t5", {"relative_attention_max_distance": 2}, None, "max_distance must be above"),
        ("t5", {}, lambda x: {k: v for k, v in x.items() if "decoder" not in k}, "lacks 'decoder.block.0"),
        ("t5", {}, lambda x: x | {"decoder.embed_tokens.weight": -x["shared.weight"]}, "differ"),
    ],
)
def test_what_is_not_implemented_is_named(form, settings, tensors, message, tmp_path):
    family, _ = saved(form, tmp_path)
    edit(tmp_path, settings, tensors)
    with pytest.raises(sl.Error, match=message):
        family.load(tmp_path)


def test_exports_refuse_another_family_and_keep_their_source(tmp_path, capsys):
    saved("gpt", tmp_path / "gpt")
    model = str(tmp_path / "model.onnx")
    assert main(["gpt", "export", str(tmp_path / "gpt"), "-o", model]) == 0
    for words, message in [
        (["t5", "export", str(tmp_path / "gpt"), "-o", model], "model_type is 'gpt2'"),
        (["t5", "export", model, "-o", str(tmp_path / "t5.onnx")], "is not a T5"),
        (["gpt", "export", model, "-o", model], "would replace"),
        (["gpt", "export", model, "-o", str(tmp_path / "gpt"), "--format", "hf"], "not an empty folder"),
    ]:
        assert main(words) == 1 and message in capsys.readouterr().err
