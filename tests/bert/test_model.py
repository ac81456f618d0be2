"""Our BERT against transformers', and against itself on other layouts."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers
from oracles import BACKENDS, assert_all_close, assert_close, normal, stock_onnxruntime

import stageline as sl
from stageline.models import bert
from stageline.models.architecture import ACTIVATIONS
from stageline.models.bert.config import weight_shapes
from stageline.models.bert.config_file import transformers_settings
from stageline.models.bert.weights import from_huggingface, to_huggingface

pytestmark = pytest.mark.timeout(180)

CONFIG = bert.Config(vocab_size=99, hidden_size=32, layers=3, heads=4, max_positions=40, dropout=0, attention_dropout=0)
LENGTH, PREDICTIONS, IGNORED = 16, 4, -100


def random_weights(config=CONFIG):
    """Far from the usual initial values, so that every bias and gain matters."""
    shapes = {name: shape for name, shape in weight_shapes(config).items() if "squad" not in name}
    return {
        name: normal(*shape, seed=i, scale=0.2) + name.endswith("gamma")
        for i, (name, shape) in enumerate(shapes.items())
    }


def reference(config=CONFIG):
    model = transformers.BertForPreTraining(transformers.BertConfig(**transformers_settings(config)))
    state = {name: torch.tensor(array) for name, array in to_huggingface(random_weights(config)).items()}
    assert not model.load_state_dict(state, strict=False).unexpected_keys
    return model


def padded_rows(lengths, counts, seed=0):
    """Rows with these numbers of real tokens and of predictions."""
    random, rows = np.random.default_rng(seed), len(lengths)
    mask = (np.arange(LENGTH) < np.array(lengths)[:, None]).astype(np.int64)
    used = np.arange(PREDICTIONS) < np.array(counts)[:, None]
    return {
        "input_ids": random.integers(1, 99, (rows, LENGTH)) * mask,
        "token_type_ids": random.integers(2, size=(rows, LENGTH)) * mask,
        "attention_mask": mask,
        "mlm_positions": np.array([np.resize(random.permutation(length), PREDICTIONS) for length in lengths]) * used,
        "mlm_labels": np.where(used, random.integers(99, size=used.shape), IGNORED),
        "nsp_labels": random.integers(2, size=rows),
    }


def micro_batches(rows, count):
    return {name: array.reshape(count, -1, *array.shape[1:]) for name, array in rows.items()}


def reference_inputs(rows):
    labels = np.full(rows["input_ids"].shape, IGNORED)
    row, slot = np.nonzero(rows["mlm_labels"] != IGNORED)
    labels[row, rows["mlm_positions"][row, slot]] = rows["mlm_labels"][row, slot]
    inputs = {name: rows[name] for name in ("input_ids", "attention_mask", "token_type_ids")}
    return {
        name: torch.tensor(x)
        for name, x in (inputs | {"labels": labels, "next_sentence_label": rows["nsp_labels"]}).items()
    }


def parameters(model, part=lambda parameter: parameter):
    return from_huggingface({name: part(parameter).detach().numpy() for name, parameter in model.named_parameters()})


def without_key_bias(tensors):
    """It cancels in the softmax, so its gradient is rounding noise."""
    return {name: tensor for name, tensor in tensors.items() if not name.replace(".", "/").endswith("key/bias")}


def gradients(model, feeds, **options):
    """The loss of the last micro-batch, and the update's gradients."""
    names = list(random_weights())
    outputs = {"loss": "final"} | {sl.grad(name): "sum" for name in names}
    with sl.Session(model, loss="loss", optimizer=sl.optim.SGD(0), outputs=outputs, **options) as session:
        out = session.run(feeds)
    return out["loss"], {name: out[sl.grad(name)] for name in names}


ROWS = padded_rows([16, 9, 12, 5], [4, 1, 0, 3])


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("activation", ["gelu", "gelu_tanh"])
@pytest.mark.sampled
def test_loss_and_every_gradient_match_transformers(activation, backend):
    config = replace(CONFIG, activation=activation)
    theirs = reference(config)
    expected = theirs(**reference_inputs(ROWS)).loss
    expected.backward()
    loss, found = gradients(bert.pretraining_model(config, random_weights(), packed=False), ROWS, backend=backend)
    assert_close(loss, expected, 1e-5)
    assert_all_close(without_key_bias(found), without_key_bias(parameters(theirs, lambda x: x.grad)), 1e-4)
    assert max(np.abs(found[name]).max() for name in found.keys() - without_key_bias(found).keys()) < 1e-6


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(("name", "arguments"), [("SGD", {"lr": 0.05, "momentum": 0.9}), ("AdamW", {"lr": 1e-3})])
@pytest.mark.sampled
def test_five_steps_match_transformers(name, arguments, backend):
    theirs, model = reference(), bert.pretraining_model(CONFIG, random_weights(), packed=False, devices=2)
    optimizer = getattr(torch.optim, name)(theirs.parameters(), **arguments)
    ours = getattr(sl.optim, name)(**arguments)
    with sl.Session(model, loss="loss", optimizer=ours, accumulation=2, backend=backend) as session:
        for step in range(5):
            rows = padded_rows([16, 9, 12, 5], [4, 2, 0, 3], seed=step)
            session.run(micro_batches(rows, 2))
            optimizer.zero_grad()
            theirs(**reference_inputs(rows)).loss.backward()
            optimizer.step()
        compared = dict if name == "SGD" else without_key_bias
        assert_all_close(compared(session.weights()), compared(parameters(theirs)), 1e-4)


@pytest.mark.parametrize("activation", sorted(set(ACTIVATIONS) - {"leaky_relu"}))
@pytest.mark.sampled
def test_inference_matches_transformers_here_and_in_stock_onnx_runtime(activation):
    config = replace(CONFIG, activation=activation)
    model = bert.inference_model(config, random_weights(), heads=["mlm", "nsp"], devices=2)
    feeds = {name: ROWS[name] for name in ("input_ids", "attention_mask", "token_type_ids")}
    theirs, inputs = reference(config), {name: torch.tensor(array) for name, array in feeds.items()}
    encoded, predicted = theirs.bert(**inputs), theirs(**inputs)
    expected = {**encoded, "mlm_logits": predicted.prediction_logits, "nsp_logits": predicted.seq_relationship_logits}
    assert_all_close(sl.Session(model).run(feeds), expected)
    assert_all_close(stock_onnxruntime(model, feeds), expected)


def pack(rows, packs):
    """The same sequences, end to end in the given rows."""
    width, depth = 2 * LENGTH, 3
    packed = {
        name: np.zeros((len(packs), width), int)
        for name in ("input_ids", "token_type_ids", "position_ids", "sequence_ids")
    }
    for task, slots in (("mlm", depth * PREDICTIONS), ("nsp", depth)):
        packed[f"{task}_positions"], packed[f"{task}_labels"] = (
            np.zeros((len(packs), slots), int),
            np.full((len(packs), slots), IGNORED),
        )
    for row, members in enumerate(packs):
        start = 0
        for number, member in enumerate(members):
            length = rows["attention_mask"][member].sum()
            span, slots = (
                (row, slice(start, start + length)),
                (row, slice(number * PREDICTIONS, (number + 1) * PREDICTIONS)),
            )
            for name in ("input_ids", "token_type_ids"):
                packed[name][span] = rows[name][member, :length]
            packed["position_ids"][span], packed["sequence_ids"][span] = np.arange(length), number + 1
            packed["mlm_positions"][slots], packed["mlm_labels"][slots] = (
                rows["mlm_positions"][member] + start,
                rows["mlm_labels"][member],
            )
            packed["nsp_positions"][row, number], packed["nsp_labels"][row, number] = start, rows["nsp_labels"][member]
            start += length
    return packed


@pytest.mark.slow
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("mlm_loss", ["token", "sequence"])
def test_a_packed_batch_gives_the_loss_and_gradients_of_its_sequences(mlm_loss, backend):
    padded, packed = (
        bert.pretraining_model(CONFIG, random_weights(), packed=x, mlm_loss=mlm_loss) for x in (False, True)
    )
    expected_loss, expected = gradients(padded, ROWS, backend=backend)
    feeds = pack(ROWS, [[3, 0, 1], [2]])
    loss, found = gradients(packed, feeds, backend=backend)
    assert_close(loss, expected_loss)
    assert_all_close(without_key_bias(found), without_key_bias(expected), 1e-4)
    _, accumulated = gradients(packed, micro_batches(feeds, 2), backend=backend, accumulation=2)
    assert_all_close(without_key_bias(accumulated), without_key_bias(expected), 1e-4)


def test_the_per_sequence_loss_is_the_mean_of_each_sequences_own():
    theirs = reference()
    inputs = reference_inputs(ROWS)
    pairs = zip(theirs(**inputs).prediction_logits, inputs["labels"], strict=True)
    each = [torch.nn.functional.cross_entropy(logits, labels).nan_to_num() for logits, labels in pairs]
    model = bert.pretraining_model(CONFIG, random_weights(), packed=False, mlm_loss="sequence")
    assert_close(sl.Session(model).run(ROWS)["mlm_loss"], sum(each) / 4)


def test_accuracy_counts_only_labelled_slots():
    logits = reference()(**reference_inputs(ROWS)).prediction_logits.detach().numpy()
    best = np.take_along_axis(logits.argmax(-1), ROWS["mlm_positions"], 1)
    labels = np.where(ROWS["mlm_labels"] == IGNORED, IGNORED, best)
    labels[0, 0] = (labels[0, 0] + 1) % 99
    out = sl.Session(bert.pretraining_model(CONFIG, random_weights(), packed=False)).run(ROWS | {"mlm_labels": labels})
    assert (out["mlm_correct"], out["mlm_count"], out["nsp_count"]) == (7, 8, 4)


@pytest.mark.parametrize("backend", BACKENDS)
def test_changing_one_sequence_leaves_its_neighbours_unchanged(backend):
    feeds = pack(ROWS, [[3, 0, 1]])
    middle = feeds["sequence_ids"] == 2
    with sl.Session(
        bert.pretraining_model(CONFIG, random_weights()), outputs="last_hidden_state", backend=backend
    ) as session:
        (before,) = session.run(feeds).values()
        (after,) = session.run(feeds | {"input_ids": np.where(middle, 7, feeds["input_ids"])}).values()
    assert np.array_equal(before[~middle], after[~middle])
    assert (before[middle] != after[middle]).all()


def trained_with_dropout(accumulation, layout=1, **options):
    config = replace(CONFIG, dropout=0.1, attention_dropout=0.1)
    model = bert.pretraining_model(config, random_weights(), devices=layout)
    optimizer = sl.optim.SGD(0.1, momentum=0.9, max_grad_norm=1)
    with sl.Session(model, loss="loss", optimizer=optimizer, accumulation=accumulation, seed=3, **options) as session:
        for step in range(3):
            counts = np.resize([0, 0, 4, 3, 1, 0], 2 * accumulation)  # the first micro-batch predicts nothing
            rows = padded_rows(np.resize([16, 9, 12], 2 * accumulation), counts, seed=step)
            session.run(micro_batches(pack(rows, np.arange(2 * accumulation).reshape(-1, 2)), accumulation))
        report = session.report()
        assert report.backend == "onnxruntime" or not report.fallbacks
        assert len(report.devices) == options.get("devices", layout)
        return session.weights()


@pytest.mark.slow
@pytest.mark.parametrize("accumulation", [1, 2, 6])
def test_every_layout_gives_the_same_weights_with_dropout_on(accumulation):
    expected = trained_with_dropout(accumulation)
    assert np.abs(expected["bert/pooler/dense/bias"] - random_weights()["bert/pooler/dense/bias"]).max() > 1e-3
    for schedule in ("gpipe", "1f1b"):
        for layout in ({"layout": 1}, {"layout": 2}, {"layout": 4}, {"devices": 2}, {"devices": 4}):
            assert_all_close(trained_with_dropout(accumulation, schedule=schedule, **layout), expected)
    assert_all_close(trained_with_dropout(accumulation, 2, recompute=True), expected)
    for backend in BACKENDS[1:]:
        assert_all_close(trained_with_dropout(accumulation, 4, backend=backend), expected)


def test_the_embedding_is_tied_between_the_first_and_last_stage_on_one_device():
    with sl.Session(bert.pretraining_model(CONFIG, packed=False, devices=[0, 2, 1])) as session:
        session.run(ROWS)
        stages = session.report().stages
    assert [stage.device for stage in stages] == [0, 1, 2, 0]
    assert ["bert/embeddings/word_embeddings" in stage.weights for stage in stages] == [True, False, False, True]


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("input_ids", 99, "index 99 from 'input_ids' in micro-batch 1 .*word_lookup.* has 99 entries"),
        ("token_type_ids", 2, "index 2 from 'token_type_ids'"),
        ("mlm_positions", LENGTH, "index 16 from 'mlm_positions'"),
        ("mlm_labels", 99, "index 99 from 'mlm_labels'"),
    ],
)
@pytest.mark.sampled
def test_an_id_out_of_range_is_refused_before_any_update(name, value, message):
    feeds = {key: array.copy() for key, array in micro_batches(ROWS, 2).items()}
    feeds[name][1, 1, 0] = value
    model = bert.pretraining_model(CONFIG, random_weights(), packed=False, devices=2)
    with sl.Session(model, loss="loss", optimizer=sl.optim.AdamW(), batches_per_step=2) as session:
        with pytest.raises(sl.Error, match=message):
            session.run(feeds)
        assert_all_close(session.weights(), random_weights(), 0)


class Loss(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, input_ids, attention_mask, token_type_ids, labels, next_sentence_label):
        options = {"labels": labels, "next_sentence_label": next_sentence_label}
        return self.model(input_ids, attention_mask, token_type_ids, **options).loss


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("attention", ["eager", "sdpa"])
@pytest.mark.parametrize("dynamo", [True, False])
def test_a_bert_exported_from_pytorch_gets_pytorchs_gradients(tmp_path, dynamo, attention):
    theirs, inputs, path = Loss(reference()).eval(), reference_inputs(ROWS), tmp_path / "bert.onnx"
    theirs.model.set_attn_implementation(attention)
    unfolded = {"optimize": False} if dynamo else {"do_constant_folding": False}  # keeps parameters' names and ties
    names = {"input_names": list(inputs), "output_names": ["loss"]}
    torch.onnx.export(theirs, tuple(inputs.values()), path, dynamo=dynamo, verbose=False, **names, **unfolded)
    loss = theirs(**inputs)
    loss.backward()
    expected = {name: x - x.grad for name, x in theirs.named_parameters(remove_duplicate=False)}
    for options in ({"devices": 3}, {"backend": "onnxruntime"}, {"backend": "torch"}):
        with sl.Session(path, loss="loss", optimizer=sl.optim.SGD(1), **options) as session:
            assert_close(session.run(inputs)["loss"], loss)
            found = {name: array for name, array in session.weights().items() if name in session.report().trainable}
        assert len(found) == len(list(theirs.parameters()))
        assert_all_close(found, {name: expected[name] for name in found})


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("options", [{"dynamo": True}, {"dynamo": False, "opset_version": 14}])
def test_a_default_export_trains_as_pytorch_does_with_its_embedding_tied_again(tmp_path, options):
    theirs, inputs, path = Loss(reference()).eval(), reference_inputs(ROWS), tmp_path / "bert.onnx"
    names = {"input_names": list(inputs), "output_names": ["loss"]}
    torch.onnx.export(theirs, tuple(inputs.values()), path, verbose=False, **names, **options)
    optimizer = torch.optim.SGD(theirs.parameters(), 0.1)
    with sl.Session(path, loss="loss", optimizer=sl.optim.SGD(0.1), devices=2) as session:
        for _ in range(3):
            optimizer.zero_grad()
            loss = theirs(**inputs)
            assert_close(session.run(inputs)["loss"], loss)
            loss.backward()
            optimizer.step()
        assert "so they are one weight" in str(session.report())
        session.export(tmp_path / "tuned.onnx")
    feeds = {name: tensor.numpy() for name, tensor in inputs.items()}
    assert_close(stock_onnxruntime(tmp_path / "tuned.onnx", feeds)["loss"], theirs(**inputs))
