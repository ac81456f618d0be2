"""Weights made elsewhere, through our graphs, against what their makers' code computes."""

from dataclasses import replace

import numpy as np
import onnx
import pytest
import torch
import transformers
from bert.corpora import write_corpus, write_squad
from oracles import assert_all_close, assert_close, stock_onnxruntime

import stageline as sl
from stageline.cli import main
from stageline.models import bert
from stageline.models.bert import squad_data
from stageline.models.bert.data import Vocabulary, open_dataset

INPUTS = ("input_ids", "attention_mask", "token_type_ids")


@pytest.mark.parametrize("case", ["checkpoint", "frozen", "sharded", "tf2"])
def test_tensorflows_outputs(shared, tmp_path, case):
    expected, path = np.load(shared(f"tf_bert/{case}/expected.npz")), tmp_path / "model.onnx"
    assert main(["bert", "export", str(shared(f"tf_bert/{case}")), "-o", str(path), "--devices", "2"]) == 0
    feeds = {name: expected[name].astype(np.int64) for name in INPUTS}
    for outputs in (stock_onnxruntime(path, feeds), sl.Session(path).run(feeds)):
        assert (
            list(outputs)
            == ["last_hidden_state", "pooler_output", "mlm_logits", "nsp_logits"][: 2 if case == "tf2" else 4]
        )
        for name, array in outputs.items():
            np.testing.assert_allclose(array, expected[name], rtol=0, atol=1e-4, err_msg=name)


def test_tensorflows_gradients(shared):
    expected, source = np.load(shared("tf_bert/checkpoint/expected.npz")), bert.load(shared("tf_bert/checkpoint"))
    model = bert.pretraining_model(replace(source.config, dropout=0, attention_dropout=0), source.weights, packed=False)
    feeds = {name: expected[name] for name in INPUTS} | {
        "mlm_positions": expected["masked_lm_positions"],
        "mlm_labels": np.where(expected["masked_lm_weights"], expected["masked_lm_ids"], -100),
        "nsp_labels": expected["next_sentence_labels"],
    }
    out = sl.Session(model, loss="loss", optimizer=sl.optim.SGD(), outputs=["loss", *map(sl.grad, source.weights)]).run(
        feeds
    )
    assert_close(out["loss"], expected["loss"])
    assert len(source.weights) == 46
    for name in source.weights:
        noise = name.endswith("key/bias")
        assert_close(out[sl.grad(name)] + noise, expected[f"grad/{name}"] + noise, 1e-4, name)


def test_the_keras_bert_checkpoint_runs(shared, tmp_path):
    bert.export(shared("tf_checkpoint_tiny_bert"), tmp_path / "model.onnx")
    feeds = dict.fromkeys(INPUTS, np.ones((2, 16), np.int64))
    assert_all_close(
        sl.Session(tmp_path / "model.onnx").run(feeds), stock_onnxruntime(tmp_path / "model.onnx", feeds), 1e-4
    )


def test_export_of_a_question_answering_model_and_back(tmp_path):
    sizes = {
        "vocab_size": 50,
        "hidden_size": 16,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "intermediate_size": 8,
    }
    theirs = transformers.BertForQuestionAnswering(transformers.BertConfig(**sizes, initializer_range=0.5)).eval()
    theirs.save_pretrained(tmp_path / "theirs")
    result = bert.export(tmp_path / "theirs", tmp_path / "model.onnx", devices=3)
    assert result.fresh == ("bert/pooler/dense/kernel", "bert/pooler/dense/bias")
    output = onnx.load(result.path).graph.output[-1]
    assert (output.name, [dim.dim_param for dim in output.type.tensor_type.shape.dim]) == (
        "end_logits",
        ["batch", "length"],
    )

    assert main(["bert", "export", str(result.path), "-o", str(tmp_path / "back"), "--format", "hf"]) == 0
    back = transformers.BertForQuestionAnswering.from_pretrained(tmp_path / "back")
    with sl.Session(result.path, outputs=["start_logits", "end_logits"]) as session:
        for batch, length in [(1, 1), (2, 5), (3, 3)]:
            ids = torch.arange(batch * length).reshape(batch, length)
            inputs = {"input_ids": ids, "attention_mask": (ids % 5 < 4).long(), "token_type_ids": ids % 2}
            assert_all_close(session.run(inputs), dict(theirs(**inputs)), 1e-4)
            assert_all_close(session.run(inputs), dict(back(**inputs)), 1e-4)
        assert len(session.report().devices) == 3
        with pytest.raises(sl.Error, match="index 512 .*position_lookup.* has 512 entries"):
            session.run(dict.fromkeys(INPUTS, np.ones((1, 513), np.int64)))


@pytest.mark.slow
@pytest.mark.hub
def test_bert_base_matches_transformers_and_knows_the_capital_of_france(hub, capsys):
    folder = hub("google-bert/bert-base-uncased")
    texts = ["The capital of France is [MASK].", "A second, rather longer sentence makes the first one padded."]
    inputs = dict(transformers.AutoTokenizer.from_pretrained(folder)(texts, padding=True, return_tensors="pt"))
    theirs, source = transformers.BertForPreTraining.from_pretrained(folder), bert.load(folder)
    with torch.no_grad():
        predicted = theirs(**inputs)
        expected = {**theirs.bert(**inputs), "mlm_logits": predicted[0], "nsp_logits": predicted[1]}
    assert_all_close(
        sl.Session(bert.inference_model(source.config, source.weights, heads=source.heads)).run(inputs), expected, 1e-4
    )
    assert main(["bert", "fill-mask", texts[0], "--weights", str(folder)]) == 0
    assert capsys.readouterr().out.split()[1] == "paris"


@pytest.fixture(
    params=[
        "made here",
        *(
            pytest.param(name, marks=pytest.mark.hub)
            for name in ("google/bert_uncased_L-2_H-128_A-2", "sentence-transformers/all-MiniLM-L6-v2")
        ),
    ]
)
def start(request, hub, tmp_path):
    """Saves a BERT with the heads of a transformers class and no dropout, for both sides to start from."""

    def save(architecture):
        torch.manual_seed(0)
        calm = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
        if request.param == "made here":
            vocabulary = Vocabulary.train(write_corpus(tmp_path / "words.txt").read_text().splitlines(), 99)
            sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 64}
            model = architecture(transformers.BertConfig(vocab_size=len(vocabulary), **sizes, **calm))
        else:
            vocabulary = Vocabulary.load(hub(request.param) / "vocab.txt")
            model = architecture.from_pretrained(hub(request.param), **calm)
        model.save_pretrained(tmp_path / "start")
        vocabulary.save(tmp_path / "start" / "vocab.txt")
        return model.train(), vocabulary

    return save


RECIPE = {"steps": 20, "lr": 2e-4, "warmup_steps": 4, "sequence_length": 32, "micro_batch_size": 2, "accumulation": 2}
RECIPE |= {"devices": 2, "no_validation": True, "no_model_save": True, "shuffle": False, "lr_warmup_start": 0}


def assert_follows(result, model, batches):
    """The usual transformers recipe: AdamW that spares biases and norms, clipping at 1, warm-up and linear decay."""
    groups = [
        {"params": [x for x in model.parameters() if x.ndim == rank], "weight_decay": 0.01 * (rank - 1)}
        for rank in (1, 2)
    ]
    optimizer = torch.optim.AdamW(groups, RECIPE["lr"], eps=1e-6)
    schedule, expected = transformers.get_linear_schedule_with_warmup(optimizer, 4, 20), []
    for batch in batches:
        loss = model(**{name: torch.tensor(array) for name, array in batch.items()}).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        expected.append(loss.item())
    np.testing.assert_allclose([numbers["loss"] for numbers in result.updates.values()], expected, rtol=1e-3)


@pytest.mark.slow
def test_continued_pretraining_follows_transformers(start, tmp_path):
    (model, vocabulary), corpus = start(transformers.BertForPreTraining), write_corpus(tmp_path / "corpus.txt")
    result = bert.pretrain(corpus, weights=tmp_path / "start", output=tmp_path / "run", packed=False, **RECIPE)
    data = open_dataset(corpus, vocabulary=vocabulary, sequence_length=32, packed=False, shuffle=False)

    def batch(step):
        rows, labels = data.rows(4 * step, 4), np.full((4, 32), -100)
        row, slot = np.nonzero(rows["mlm_labels"] != -100)
        labels[row, rows["mlm_positions"][row, slot]] = rows["mlm_labels"][row, slot]
        return {name: rows[name] for name in INPUTS} | {"labels": labels, "next_sentence_label": rows["nsp_labels"]}

    assert_follows(result, model, map(batch, range(20)))


@pytest.mark.slow
def test_squad_fine_tuning_follows_transformers(start, tmp_path):
    (model, vocabulary), file = start(transformers.BertForQuestionAnswering), write_squad(tmp_path / "squad.json")
    result = bert.squad(file, weights=tmp_path / "start", output=tmp_path / "run", **RECIPE)
    arrays = squad_data.features(squad_data.read_examples(file), vocabulary, 32).arrays
    batches = (
        {name.replace("labels", "positions"): x[at : at + 4] for name, x in arrays.items()} for at in range(0, 80, 4)
    )
    assert_follows(result, model, batches)
