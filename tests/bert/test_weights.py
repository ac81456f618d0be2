"""Loading from TensorFlow's files and from our own."""

import re
from dataclasses import replace

import ml_dtypes
import numpy as np
import onnx
import pytest
from bert.weight_files import CONFIG, model_garden, random_weights, write_google_config
from data.tensorflow_files import VALUE, graph, write_checkpoint, write_saved_model
from data.wire import mutations
from onnx import helper, numpy_helper

from stageline import Error
from stageline.models.bert.weights import load
from stageline.runtime.checkpoint import Progress, save_checkpoint

HEADS = ("pooler", "mlm", "nsp", "squad")
WEIGHTS = random_weights(*HEADS)
QUERY = "bert/encoder/layer_10/attention/self/query/kernel"


def assert_holds(pretrained, weights, unused=()):
    assert pretrained.config == CONFIG
    assert pretrained.unused == unused
    assert pretrained.weights.keys() == weights.keys()
    for name, values in weights.items():
        np.testing.assert_array_equal(pretrained.weights[name], values.astype(np.float32), name, strict=True)
        assert pretrained.weights[name].flags.writeable


@pytest.fixture
def folder(tmp_path):
    write_google_config(tmp_path)
    return tmp_path


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16, np.float64])
def test_a_checkpoint_of_any_float_type(folder, dtype):
    weights = {name: values.astype(dtype) for name, values in WEIGHTS.items()}
    write_checkpoint(folder / "bert_model.ckpt", weights, shards=3, sliced=True)
    (folder / "vocab.txt").touch()
    pretrained = load(folder / "bert_model.ckpt")
    assert_holds(pretrained, weights)
    assert (pretrained.heads, pretrained.vocabulary, pretrained.lower_case) == (set(HEADS), folder / "vocab.txt", None)


def test_training_state_is_neither_read_nor_listed(folder):
    state = [f"{QUERY}/{slot}" for slot in ("adam_m", "adam_v", "Adam", "Adam_1", "Momentum")] + ["global_step"]
    others = dict.fromkeys([*state, "output_weights", f"teacher/{QUERY}"], np.zeros((8, 8), "f"))
    write_checkpoint(folder / "model", WEIGHTS | others)
    shard = folder / "model.data-00000-of-00001"
    shard.write_bytes(shard.read_bytes()[: sum(values.nbytes for values in WEIGHTS.values())])
    assert_holds(load(folder), WEIGHTS, unused=("output_weights", f"teacher/{QUERY}"))


@pytest.mark.parametrize("prefix", ["", "import/", "module/tower_0/"])
@pytest.mark.parametrize("heads", [(), ("squad",), ("pooler", "nsp")])
def test_a_pruned_frozen_graph(folder, prefix, heads):
    weights = random_weights(*heads)
    operands = {"bert/encoder/ones": np.ones((1, 4), "f"), "mul/y": np.array(0.5, "f"), "shape": np.int32([-1, 8])}
    (folder / "frozen.pb").write_bytes(graph({prefix + name: values for name, values in (weights | operands).items()}))
    assert_holds(load(folder), weights)
    assert load(folder / "frozen.pb").heads == set(heads)


@pytest.mark.parametrize("kind", ["constants", "variables"])
@pytest.mark.parametrize("given", ["", "saved_model/1", "saved_model/1/saved_model.pb"])
def test_a_saved_model(folder, kind, given):
    export = write_saved_model(folder / "saved_model" / "1", **{kind: WEIGHTS})
    (export / "assets").mkdir()
    (export / "assets" / "vocab.txt").touch()
    assert_holds(load(folder / given), WEIGHTS)
    assert load(folder / given).vocabulary == export / "assets" / "vocab.txt"


@pytest.mark.parametrize("named", [True, False], ids=["object graph", "keys alone"])
@pytest.mark.parametrize("numbered", [True, False], ids=["first encoder", "second encoder"])
@pytest.mark.parametrize(
    ("wrapper", "heads"), [("", ()), ("model/", ()), ("encoder/", ("mlm",)), ("model/layer_with_weights-0/", ("mlm",))]
)
def test_model_garden_checkpoints_need_no_config(tmp_path, wrapper, heads, numbered, named):
    weights = random_weights("pooler", *heads)
    tensors, names = model_garden(weights, wrapper, numbered)
    some = next(iter(tensors))
    for key in (some.replace(VALUE, "/.OPTIMIZER_SLOT/optimizer/m"), "optimizer/_variables/1", "save_counter"):
        tensors[key + VALUE], names[key + VALUE] = np.array(0), f"m/{names[some]}"
    write_checkpoint(tmp_path / "ckpt-1", tensors, names=names if named else None)
    assert_holds(load(tmp_path), weights)


def with_head(folder, heads, variables):
    tensors, names = model_garden(random_weights("pooler", *heads), "model/", numbered=True)
    for number, (name, values) in enumerate(variables.items()):
        tensors[f"head/{number}{VALUE}"], names[f"head/{number}{VALUE}"] = values, name
    return load(write_checkpoint(folder / "ckpt", tensors, names=names))


def next_sentence(scope):
    kernel, bias = (WEIGHTS[f"cls/seq_relationship/output_{leaf}"] for leaf in ("weights", "bias"))
    return {f"{scope}/kernel": kernel.T, f"{scope}/bias": bias}


def test_the_model_gardens_generic_head_is_next_sentence_only_in_pretraining(folder):
    head = next_sentence("predictions/transform/logits")
    assert_holds(with_head(folder, ["mlm"], head), random_weights("pooler", "mlm", "nsp"))
    assert_holds(with_head(folder, [], head), random_weights("pooler"), (f"head/0{VALUE}", f"head/1{VALUE}"))


def test_a_next_sentence_head_is_kept_only_on_the_encoders_pooler(folder):
    def head(shift):
        pooler = {
            f"next_sentence/pooler_dense/{x}": WEIGHTS[f"bert/pooler/dense/{x}"] + shift for x in ("kernel", "bias")
        }
        return pooler | next_sentence("next_sentence/logits")

    assert_holds(with_head(folder, [], head(0)), random_weights("pooler", "nsp"))
    assert_holds(with_head(folder, [], head(1)), random_weights("pooler"), tuple(f"head/{n}{VALUE}" for n in range(4)))


def test_a_frozen_keras_model(folder):
    readers = {"kernel": "einsum/Einsum", "bias": "add", "gamma": "batchnorm/mul", "beta": "batchnorm"}
    tensors, names = model_garden(random_weights("pooler"), "", numbered=True)
    constants = {}
    for key, values in tensors.items():
        scope, _, leaf = names[key].rpartition("/")
        constants[f"bert_encoder/{scope}/{readers.get(leaf, 'MatMul')}/ReadVariableOp/resource"] = values
    (folder / "frozen.pb").write_bytes(graph(constants))
    assert_holds(load(folder), random_weights("pooler"))


def test_a_config_is_needed_for_the_number_of_heads(tmp_path):
    prefix = write_checkpoint(tmp_path / "weights" / "model", WEIGHTS)
    with pytest.raises(Error, match="do not tell the number of attention heads"):
        load(prefix)
    assert_holds(load(prefix, CONFIG), WEIGHTS)
    (tmp_path / "heads.json").write_text('{"num_attention_heads": 2}')
    assert_holds(load(prefix, tmp_path / "heads.json"), WEIGHTS)


def test_surplus_layers_are_listed(folder):
    pretrained = load(write_checkpoint(folder / "model", WEIGHTS), replace(CONFIG, layers=10))
    assert set(pretrained.unused) == {name for name in WEIGHTS if "layer_10" in name}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({QUERY: None}, f"The encoder is missing '{QUERY}'"),
        ({"cls/predictions/output_bias": None}, "The mlm head is missing 'cls/predictions/output_bias'"),
        ({"bert/pooler/dense/kernel": None, "bert/pooler/dense/bias": None}, "The pooler head is missing"),
        ({QUERY: np.ones((4, 16), "f")}, f"{QUERY} has the shape [4, 16], but the config calls for [8, 8]"),
        ({QUERY: np.ones((8, 4, 2), "f")}, "has the shape [8, 4, 2], but the config calls for [8, 2, 4]"),
        ({"cls/squad/output_weights": np.ones((8, 2), "f")}, "cls/squad/output_weights has the shape [8, 2]"),
        ({QUERY: np.ones((8, 8), np.int32)}, "holds int32"),
        ({QUERY: None, f"a/{QUERY}": np.ones((8, 8)), f"b/{QUERY}": np.zeros((8, 8))}, f"either could be {QUERY}"),
        (dict.fromkeys(WEIGHTS) | {"conv/kernel": np.ones(1)}, "none of BERT's weights. Its tensors are 'conv/kernel'"),
    ],
    ids=range(9),
)
def test_a_wrong_tensor_is_named(folder, changes, message):
    write_checkpoint(folder / "model", {name: v for name, v in (WEIGHTS | changes).items() if v is not None})
    with pytest.raises(Error, match=f"model.index.*{re.escape(message)}"):
        load(folder)


@pytest.mark.parametrize("name", ["model.safetensors", "model.onnx", "model.pb", "model.index"])
def test_a_git_lfs_pointer_is_named(folder, name):
    (folder / name).write_text("version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n")
    with pytest.raises(Error, match=f"{name} is a Git LFS pointer"):
        load(folder)


@pytest.mark.parametrize("name", ["", "absent", "absent/model.ckpt", "x" * 5000], ids=range(4))
def test_a_path_with_no_weights(folder, name):
    with pytest.raises(Error, match="no TensorFlow, safetensors or Stageline weights|too long"):
        load(folder / name)


def write_onnx(path, weights=WEIGHTS, **options):
    initializers = [numpy_helper.from_array(values, name) for name, values in weights.items()]
    initializers += [numpy_helper.from_array(np.array([-1, 8]), "shape")]
    model = helper.make_model(helper.make_graph([], "bert", [], [], initializers))
    helper.set_model_props(model, {"stageline.bert.config": CONFIG.to_json()})
    onnx.save(model, path, **options)
    return path


@pytest.mark.parametrize("external", [False, True])
def test_our_onnx_file(tmp_path, external):
    write_google_config(tmp_path, hidden_act="relu")  # the file's own config comes first
    path = write_onnx(tmp_path / "bert.onnx", save_as_external_data=external, location="bert.data", size_threshold=0)
    assert_holds(load(path), WEIGHTS)
    assert_holds(load(tmp_path), WEIGHTS)


def test_external_data_must_be_whole_and_inside_the_folder(tmp_path):
    path = write_onnx(tmp_path / "bert.onnx", save_as_external_data=True, location="aaabert.data", size_threshold=0)
    (tmp_path / "inner").mkdir()
    (tmp_path / "inner" / "bert.onnx").write_bytes(path.read_bytes().replace(b"aaabert.data", b"../bert.data"))
    (tmp_path / "bert.data").write_bytes((tmp_path / "aaabert.data").read_bytes())
    with pytest.raises(Error, match="outside"):
        load(tmp_path / "inner")
    (tmp_path / "aaabert.data").write_bytes((tmp_path / "bert.data").read_bytes()[:1000])
    with pytest.raises(Error, match=r"bert.onnx: cannot read .* from 'aaabert.data', offset \d+"):
        load(path)


def test_damage_to_an_onnx_file_is_never_a_crash(tmp_path):
    path = write_onnx(
        tmp_path / "bert.onnx", {name: v for name, v in WEIGHTS.items() if "layer_" not in name or "r_0" in name}
    )
    refused = 0
    for content in mutations(path.read_bytes(), 400):
        path.write_bytes(content)
        try:
            load(path, replace(CONFIG, layers=1))
        except Error as error:
            assert "bert.onnx" in str(error)
            refused += 1
    assert 100 < refused < 400


@pytest.mark.parametrize(
    ("given", "seed"),
    [
        ("", 10),
        ("checkpoints", 10),
        ("checkpoints/step-00000009", 9),
        ("checkpoints/step-00000009/checkpoint.safetensors", 9),
    ],
)
def test_our_checkpoints(tmp_path, given, seed):
    for step in (9, 10):
        checkpoint = tmp_path / "checkpoints" / f"step-{step:08}"
        save_checkpoint(checkpoint, random_weights(seed=step), Progress(extra={"bert_config": CONFIG.to_json()}))
    (tmp_path / "checkpoints" / ".step-00000011.1234.partial").mkdir()
    (tmp_path / "vocab.txt").touch()
    assert_holds(load(tmp_path / given), random_weights(seed=seed))
    assert load(tmp_path / given).vocabulary == tmp_path / "vocab.txt"


def test_the_keras_bert_checkpoint(shared):
    pretrained = load(shared("tf_checkpoint_tiny_bert"))
    assert (pretrained.heads, pretrained.unused) == ({"pooler", "mlm", "nsp"}, ())
    assert pretrained.weights["bert/embeddings/word_embeddings"].shape == (15, 4)
    assert pretrained.vocabulary.name == "vocab.txt"


def test_googles_index_has_every_name_and_shape_and_lacks_only_its_data(shared):
    with pytest.raises(Error, match="bert_model.ckpt.data-00000-of-00001: No such file"):
        load(shared("tf_index_bert_base"))
