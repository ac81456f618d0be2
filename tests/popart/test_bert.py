"""Graphcore's BERT interface, against transformers and against TensorFlow's own results."""

import pickle
from dataclasses import replace

import numpy as np
import onnx
import pytest
import torch
import transformers
from data.tensorflow_files import graph, write_checkpoint
from popart_programs import GRADIENT, fed, opened, read, run

from stageline.compat import popart
from stageline.compat.popart.bert import Bert, BertConfig, ExecutionMode, load_initializers_from_tf, load_model_from_tf
from stageline.compiler.passes import read as read_graph

B, S, M, V, H = 3, 16, 4, 99, 32
SIZES = {"sequence_length": S, "mask_tokens": M, "vocab_length": V, "hidden_size": H, "attention_heads": 4}
SMALL = BertConfig(B, **SIZES, max_positional_length=40, ff_size=64, popart_dtype="FLOAT", no_dropout=True)
GOOGLE = SMALL._replace(attention_bias=True, projection_bias=True, layer_norm_eps=1e-12)
PIPELINED = {"enablePipelining": True, "virtualGraphMode": popart.VirtualGraphMode.Manual}
TOKENS = [np.random.default_rng(n).integers(n, size=(B, S), dtype=np.uint32) for n in (V, 40, 2)]
MASKED, ENDS = np.uint32([[1], [4], [3]]), np.uint32([[16], [9], [5]])
ACTIVATIONS = {"Gelu": "gelu_new", "SGelu": "quick_gelu", "LRelu": "leaky_relu", "Relu": "relu"}


def flat(arrays):
    return [np.array(x, np.uint32).reshape(-1) for x in arrays]


def built(config, masks=(), *arguments, **keywords):
    model = Bert(config, *arguments, **keywords)
    tokens, masks = fed(model.builder, *flat(TOKENS)), fed(model.builder, *masks)
    return model, model.build_graph(*tokens, list(masks) or None), tokens | masks


def twin(config):
    """transformers' model, and a function that gives its parameters under Graphcore's names."""
    torch.manual_seed(0)
    sizes = {"num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 64, "max_position_embeddings": 40}
    maths = {"hidden_act": ACTIVATIONS[config.activation_type], "layer_norm_eps": config.layer_norm_eps}
    theirs = transformers.BertConfig(vocab_size=V, hidden_size=H, pad_token_id=None, **sizes, **maths)
    model = transformers.BertForPreTraining(theirs).eval()
    model.spans, head, tables = torch.nn.Linear(H, 2), model.cls.predictions, model.bert.embeddings
    for name, parameter in model.named_parameters():
        absent = "attention" in name and "Norm" not in name and name.endswith("bias") and not config.attention_bias
        absent |= parameter.shape == (V,) and not config.projection_bias
        parameter.data.normal_(float(name.endswith("Norm.weight")), 0.2).mul_(not absent)
    parts = {"Embedding/Positional_Dict": [tables.position_embeddings.weight], "MLM/ProjectionB": [head.decoder.bias]}
    parts["Embedding/Segment_Dict"] = [tables.token_type_embeddings.weight]
    parts["Embedding/Embedding_Dict"] = [tables.word_embeddings.weight]
    turned = {"Embedding/Embedding_Dict"} if config.task == "PRETRAINING" else set()

    def add(weight, bias, *modules):
        parts.update({weight: [x.weight for x in modules], bias: [x.bias for x in modules]})
        turned.add(weight)

    add("Embedding/Gamma", "Embedding/Beta", tables.LayerNorm)
    for i, layer in enumerate(model.bert.encoder.layer):
        own, a, f = layer.attention.self, f"Layer{i}/Attention/", f"Layer{i}/FF/"
        for group in "QKV" if config.split_qkv else ["QKV"]:
            add(a + group, f"{a}{group}_Bias", *({"Q": own.query, "K": own.key, "V": own.value}[x] for x in group))
        add(a + "Out", a + "Out_Bias", layer.attention.output.dense)
        add(a + "Gamma", a + "Beta", layer.attention.output.LayerNorm)
        add(f + "1/W", f + "1/B", layer.intermediate.dense)
        add(f + "2/W", f + "2/B", layer.output.dense)
        add(f + "Gamma", f + "Beta", layer.output.LayerNorm)
    add("CLS/LMPredictionW", "CLS/LMPredictionB", head.transform.dense)
    add("CLS/Gamma", "CLS/Beta", head.transform.LayerNorm)
    add("NSP/PoolW", "NSP/PoolB", model.bert.pooler.dense)
    add("NSP/NspW", "NSP/NspB", model.cls.seq_relationship)
    add("Squad/SquadW", "Squad/SquadB", model.spans)

    def weights():
        joined = {name: torch.cat(each).detach().numpy() for name, each in parts.items()}
        return {name: array.T if name in turned else array for name, array in joined.items()}

    return model, weights


def twins_logits(model, config, masks):
    ids, positions, types = (torch.tensor(x.astype(np.int64)) for x in TOKENS)
    slots, visible = np.arange(S), np.ones((B, S, S), bool)
    if config.use_packed_sequence_format:
        visible = masks[0].reshape(B, S, 1) == masks[0].reshape(B, 1, S)
    elif masks and not config.no_mask:
        visible &= ((slots < masks[-1]) & ((slots < masks[0]) | (slots >= M)))[:, None]
    words = model.bert.embeddings.word_embeddings(ids)
    words = words if config.update_embedding_dict else words.detach()
    x = model.bert.embeddings(inputs_embeds=words, token_type_ids=types, position_ids=positions)
    x = model.bert.encoder(x, torch.tensor(np.float32(visible[:, None] - 1.0) * 1000)).last_hidden_state
    if config.task == "SQUAD":
        return list(model.spans(x).unbind(-1))
    firsts = x[:, -config.max_sequences_per_pack :] if config.use_packed_sequence_format else x[:, M]
    order = model.cls.seq_relationship(model.bert.pooler.dense(firsts).tanh())
    head = model.cls.predictions.decoder if config.no_cls_layer else model.cls.predictions
    return [head(x[:, : config.max_lm_predictions]), order][config.task == "NSP" :]


VARIANTS = {
    "defaults": (SMALL, [MASKED, ENDS]),
    "google": (GOOGLE._replace(split_qkv=True, encoder_start_ipu=1, layers_per_ipu=1), [MASKED, ENDS]),
    "packed": (
        GOOGLE._replace(use_packed_sequence_format=True, max_sequences_per_pack=3, activation_type="SGelu"),
        flat([np.random.default_rng(0).integers(4, size=(B, S))]),
    ),
    "squad": (GOOGLE._replace(task="SQUAD", activation_type="LRelu", relu_leak=0.01), [ENDS]),
    "nsp": (SMALL._replace(task="NSP", activation_type="Relu", encoder_start_ipu=0), []),
    "bare": (SMALL._replace(no_cls_layer=True, no_mask=True, update_embedding_dict=False), [MASKED, ENDS]),
}


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.sampled
def test_logits_and_a_step_of_training_agree_with_transformers(variant):
    config, masks = VARIANTS[variant]
    theirs, weights = twin(config)
    model, outputs, feeds = built(config, masks, weights(), pipeline=variant != "nsp")
    with model.final_loss_scope:
        loss = model.builder.aiOnnx.sum([model.builder.aiGraphcore.l1loss([x], 2.0) for x in outputs])
    session = opened(model.builder, list(outputs), loss, ipus=model.total_ipus, **PIPELINED if model.pipeline else {})
    found, expected = run(session, feeds), twins_logits(theirs, config, masks)
    for name, logits in zip(outputs, expected, strict=True):
        np.testing.assert_allclose(found[name], logits.detach().numpy(), atol=2e-5, strict=True)
    sum(2 * x.abs().mean() for x in expected).backward()
    torch.optim.SGD(theirs.parameters(), 0.1).step()
    names, trained = [name for stage in model.tensors.values() for name in stage], weights()
    assert sorted(names) == sorted(model.builder.getTrainableTensorIds())
    for name, array in read(session, *names).items():
        np.testing.assert_allclose(array, trained[name], atol=2e-5, err_msg=name, strict=True)


@pytest.mark.parametrize("opset", [9, 10, 11])
def test_half_floats_at_each_opset(opset):
    config, builder = GOOGLE._replace(popart_dtype="FLOAT16"), popart.Builder(opsets={"ai.onnx": opset})
    theirs, weights = twin(config)
    _, outputs, feeds = built(config, [MASKED, ENDS], weights(), builder=builder)
    types = {builder.getTensorDtypeString(x) for x in builder.getValueTensorIds() + builder.getInputTensorIds()}
    assert "float32" not in types and "float16" in types
    found = run(opened(builder, list(outputs)), feeds)
    for name, logits in zip(outputs, twins_logits(theirs, config, [MASKED, ENDS]), strict=True):
        np.testing.assert_allclose(found[name], logits.detach().half().numpy(), atol=2e-2, strict=True)


@pytest.mark.parametrize("variant", ["defaults", "packed"])
def test_it_trains_on_the_kernels_of_our_own_bert(variant):
    config, masks = VARIANTS[variant]
    model, outputs, feeds = built(config._replace(no_dropout=False), masks)
    session = opened(
        model.builder,
        list(outputs),
        model.builder.aiGraphcore.l1loss([outputs[0]], 1.0),
        popart.SGD({"defaultLearningRate": (0.0, False)}),
    )
    assert not np.array_equal(*(run(session, feeds)[outputs[0]] for _ in range(2)))  # it drops out
    assert "ONNX Runtime" not in session.getSummaryReport()
    request = replace(session._program.engine._main.request, shapes={name: x.shape for name, x in feeds.items()})
    ops = [node.op for node in read_graph(request).graph.nodes]
    counts = [ops.count(op) for op in ("stageline.Attention", "LayerNormalization", "Gelu", "Softmax")]
    assert counts == [2, 6, 3 * (variant == "defaults"), 0]


@pytest.mark.parametrize("name", ["checkpoint/bert_model.ckpt", "frozen/frozen_model.pb", "sharded/bert_model.ckpt"])
@pytest.mark.sampled
def test_tensorflows_files_give_tensorflows_logits(name, shared):
    path = shared("tf_bert") / name
    expected = np.load(path.parent / "expected.npz")
    tokens = [expected["input_ids"], np.tile(np.arange(S), (B, 1)), expected["token_type_ids"]]
    lengths = expected["attention_mask"].sum(1, keepdims=True).astype(np.uint32)
    for task, count, key in (("PRETRAINING", 8, "mlm_logits"), ("NSP", 0, "nsp_logits")):
        config = GOOGLE._replace(task=task, mask_tokens=count, inference=True)
        model = Bert(config, load_initializers_from_tf(path, path.suffix != ".pb", config, task))
        feeds, masks = fed(model.builder, *flat(tokens)), fed(model.builder, lengths * 0 + count, lengths)
        logits = model.build_graph(*feeds, list(masks))[0]
        found = run(opened(model.builder, [logits]), feeds | masks)[logits]
        np.testing.assert_allclose(found, expected[key][:, : count or None], atol=2e-5)


def test_gradients_are_tensorflows(shared):
    """The masked slots cover the row, and the loss picks out those that Google's does."""
    folder, config = shared("tf_bert/checkpoint"), GOOGLE._replace(mask_tokens=S - 1)
    expected = np.load(folder / "expected.npz")
    model = Bert(config, load_initializers_from_tf(folder / "bert_model.ckpt", True, config))
    labels, lengths = np.zeros((B, S - 1), np.uint32), expected["attention_mask"].sum(1, keepdims=True)
    for row, slot in np.argwhere(expected["masked_lm_weights"]):
        labels[row, expected["masked_lm_positions"][row, slot]] = expected["masked_lm_ids"][row, slot]
    b, tokens = model.builder, [expected["input_ids"], np.tile(np.arange(S), (B, 1)), expected["token_type_ids"]]
    feeds = fed(b, *flat([*tokens, lengths, lengths]), labels)
    mlm, _ = model.build_graph(*list(feeds)[:3], list(feeds)[3:5])
    loss = b.aiGraphcore.nllloss([b.aiOnnx.softmax([mlm], 2), list(feeds)[5]], ignoreIndex=0)
    names = {"CLS/LMPredictionW": "transform/dense/kernel", "MLM/ProjectionB": "output_bias"}
    found = run(opened(b, [loss, *(GRADIENT + name for name in names)], loss), feeds)
    np.testing.assert_allclose(found[loss], expected["masked_lm_loss"], rtol=1e-5)
    for ours, theirs in names.items():
        np.testing.assert_allclose(found[GRADIENT + ours], expected[f"grad/cls/predictions/{theirs}"], atol=1e-5)


def test_keras_heads_are_flattened(shared):
    weights = load_initializers_from_tf(shared("tf_bert/tf2") / "bert_model.ckpt-1", True, GOOGLE, "SQUAD")
    assert [weights[f"Layer1/Attention/{x}"].shape for x in ("QKV", "QKV_Bias", "Out")] == [(H, 96), (96,), (H, H)]


@pytest.mark.parametrize("is_checkpoint", [True, False])
@pytest.mark.filterwarnings("ignore:.* lacks ", "ignore:Without attention_bias")
def test_loading_joins_turns_pads_cuts_and_skips(is_checkpoint, tmp_path):
    scope = "bert/encoder/layer_{}/attention/self/{}/kernel"
    shapes = {scope.format(i, x): (H, H) for i in (0, 2) for x in ("query", "key", "value")}
    shapes |= {"bert/embeddings/word_embeddings": (90, H), "cls/predictions/output_bias": (90,), "global_step": ()}
    shapes |= {"cls/squad/output_weights": (2, H), "cls/squad/output_weights/adam_m": (2, H)}
    stored = {name: np.random.default_rng(n).random(x, np.float32) for n, (name, x) in enumerate(shapes.items())}
    path, words = tmp_path / "model", stored["bert/embeddings/word_embeddings"]
    write_checkpoint(path, stored) if is_checkpoint else path.write_bytes(graph(stored))

    found = load_initializers_from_tf(path, is_checkpoint, SMALL, "PRETRAINING")
    assert found.keys() == {"Embedding/Embedding_Dict", "MLM/ProjectionB", "Layer0/Attention/QKV"}
    np.testing.assert_array_equal(found["Embedding/Embedding_Dict"], np.pad(words, [(0, 9), (0, 0)]).T)
    joined = np.hstack([stored[scope.format(0, x)] for x in ("query", "key", "value")])
    np.testing.assert_array_equal(found["Layer0/Attention/QKV"], joined)
    with pytest.warns(UserWarning, match="cut to vocab_length"):
        config = SMALL._replace(vocab_length=80, popart_dtype="FLOAT16")
        found = load_initializers_from_tf(path, is_checkpoint, config, "SQUAD")
    np.testing.assert_array_equal(found["Embedding/Embedding_Dict"], np.float16(words[:80]), strict=True)
    np.testing.assert_array_equal(found["Squad/SquadW"], np.float16(stored["cls/squad/output_weights"].T))

    model, proto, outputs = load_model_from_tf(path, is_checkpoint, SMALL, "ids", "positions", None, "SQUAD")
    assert [model.builder.getTensorShape(x) for x in outputs] == [[B, S], [B, S]]
    np.testing.assert_array_equal(read(opened(proto, list(outputs)), "Layer0/Attention/QKV").popitem()[1], joined)


@pytest.mark.parametrize(
    ("changes", "ipus", "homes"),
    [
        ({}, [0, 1, 2, 3, 1, 0], {"Embedding/Gamma": 1, "Layer2/FF/1/W": 3, "NSP/PoolW": 4}),
        ({"encoder_start_ipu": 1, "layers_per_ipu": [1, 2]}, [0, 1, 2, 0], {"Layer1/FF/1/W": 2, "CLS/Beta": 3}),
        ({"layer_offset": 0, "layers_per_ipu": 2, "inference": True}, [0, 1, 0, 0], {"Embedding/Segment_Dict": 0}),
        ({"task": "SQUAD"}, [0, 1, 2, 3, 0], {"Squad/SquadW": 4}),
        ({"task": "SQUAD", "squad_wrap_final_layer": False}, [0, 1, 2, 3], {"Squad/SquadW": 3}),
        ({"task": "NSP"}, [0, 1, 2, 3, 1], {"NSP/NspW": 4, "Embedding/Embedding_Dict": 0}),
    ],
)
def test_placement(changes, ipus, homes):
    model, *_ = built(SMALL._replace(num_layers=3, **changes), [ENDS], execution_mode=ExecutionMode.PIPELINE)
    proto = onnx.load_from_string(model.builder.getModelProto())
    hints = [{x.name: x.i for x in node.attribute} for node in proto.graph.node]
    assert sorted({(x["__pipeline_stage"], x["__ipu_number"]) for x in hints}) == list(enumerate(ipus))
    assert (model.total_ipus, model.total_pipeline_stages, model.ipu) == (max(ipus) + 1, len(ipus), ipus[-1])
    assert all(name in model.tensors[stage] for name, stage in homes.items())


def test_the_legacy_spellings():
    config = BertConfig(batch_size=B, layers_per_ipu=1, custom_ops=["gather"], popart_dtype="FLOAT", **SIZES)
    assert (config.micro_batch_size, config.layer_offset, config.ff_size, config.qkv_length) == (B, 2, 4 * H, 8)
    assert BertConfig(batch_size=1, inference=True).layer_offset == 1
    assert BertConfig(inference=True, squeeze_model=True).layer_offset == 0
    assert BertConfig(inference=True).encoder_start_ipu == 2 and pickle.loads(pickle.dumps(config)) == config
    model = Bert(config._replace(no_dropout=True), builder=(builder := popart.Builder()))
    feeds = fed(builder, *flat([*TOKENS[:2], np.zeros((B, S))]))
    without, zeros = model.build_graph(*list(feeds)[:2])[0], model.build_graph(*feeds)[0]
    (loss := popart.L1Loss(without, "l1", 0.1)).virtualGraph(model.ipu)
    found = run(opened(builder, [without, zeros, "l1"], [loss], ipus=4, enableVirtualGraphs=True), feeds)
    np.testing.assert_allclose(found[without], found[zeros], atol=1e-6)
    np.testing.assert_allclose(found["l1"], 0.1 * abs(found[zeros]).sum((1, 2)), rtol=1e-5)


def test_initializers_are_flipped_split_or_drawn():
    words, joined = (np.random.default_rng(0).random(shape, np.float32) for shape in ((V, H), (H, 3 * H)))
    config = SMALL._replace(split_qkv=True)
    with pytest.warns(UserWarning, match="Embedding_Dict is given transposed"):
        model, outputs, _ = built(config, (), {"Embedding/Embedding_Dict": words, "Layer0/Attention/QKV": joined})
    found = read(opened(model.builder, list(outputs)), *model.tensors[0])
    np.testing.assert_array_equal(found["Embedding/Embedding_Dict"], words.T)
    np.testing.assert_array_equal(found["Layer0/Attention/K"], joined[:, H : 2 * H])
    assert abs(found["Layer1/FF/1/W"]).max() <= 0.04 and 0.016 < found["Layer1/FF/1/W"].std() < 0.019
    assert (found["CLS/Gamma"] == 1).all() and not found["NSP/PoolB"].any()
    assert not [name for name in found if name.endswith(("_Bias", "ProjectionB"))]


def test_squad_inference_has_a_single_output():
    model, outputs, _ = built(SMALL._replace(task="SQUAD", inference=True, host_embedding="ALL"), [ENDS])
    assert [model.builder.getTensorShape(x) for x in outputs] == [[B * S, 2]]


@pytest.mark.parametrize(
    ("changes", "initializers", "message"),
    [
        ({"task": "GLUE"}, {}, "task"),
        ({"host_embedding": "WORD"}, {}, "host_embedding"),
        ({"mask_tokens": S}, {}, "mask_tokens is 16"),
        ({"layers_per_ipu": [1, 1], "num_layers": 3}, {}, "room for 2 layers"),
        ({"batch_size": 2}, {}, "indices must be 2 x 16 integers"),
        ({}, {"Embedding/Positional_Dict": np.zeros((512, H))}, r"Positional_Dict has shape \[512, 32\]"),
    ],
)
def test_refusals(changes, initializers, message):
    with pytest.raises(popart.popart_exception, match=message):
        built(SMALL._replace(**changes), (), initializers)
