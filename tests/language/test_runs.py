"""Whole runs of GPT-2 and T5, and the rows that they train on."""

import json
import os
import shutil
import signal

import numpy as np
import pytest
import transformers
from bert.corpora import ANIMALS, PLACES, flags, write_corpus
from language.relatives import saved, their_logits, theirs, unpacked
from oracles import assert_all_close, assert_close, stock_onnxruntime

import stageline as sl
from stageline.cli import main
from stageline.data.tokenizer import Tokenizer
from stageline.models import bert, gpt, t5
from stageline.models.training.settings import FamilySettings
from stageline.runtime.checkpoint import read_checkpoint
from stageline.train.options.optimizer import Schedules, make_optimizer
from stageline.train.run_folder import checkpoints_in

pytestmark = pytest.mark.timeout(120)

SMALL = {"layers": 1, "hidden_size": 32, "heads": 2, "sequence_length": 32, "micro_batch_size": 2, "accumulation": 2}
RUNS = {"gpt": (gpt, gpt.pretrain, "a.txt"), "t5": (t5, t5.finetune, "pairs.jsonl")}


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = write_corpus(tmp_path / "a.txt", 40).read_text()
    pairs = [(f"What does the {x} by the {place} eat?", food) for x, food in ANIMALS.items() for place in PLACES]
    (tmp_path / "pairs.jsonl").write_text("".join(json.dumps({"input": x, "target": y}) + "\n" for x, y in pairs))
    Tokenizer.learn([text], 300, "<|endoftext|>").save(tmp_path / "tokenizer")


def state(folder):
    return read_checkpoint(checkpoints_in(folder)[-1])[0]


class StopAtSeven(gpt.Listener):
    def updated(self, step, numbers):
        if step == 7:
            os.kill(os.getpid(), signal.SIGINT)


@pytest.mark.slow
@pytest.mark.parametrize("name", RUNS)
def test_a_run_learns_resumes_exactly_and_goes_to_transformers(name, tmp_path):
    family, run, data = RUNS[name]
    options = SMALL | {"steps": 40, "devices": 2, "lr": 0.02}
    whole = run(data, output="whole", **options)
    before, after = (numbers["loss"] for numbers in whole.validations.values())
    assert after < before - 1

    with pytest.raises(KeyboardInterrupt):
        run(data, output="cut", listener=StopAtSeven(), **options)
    with pytest.raises(sl.Error, match="other data"):
        run(output="cut", resume=True, sequence_length=31)
    assert list(run(output="cut", resume=True).updates) == list(range(8, 41))
    assert_all_close(state(tmp_path / "cut"), state(tmp_path / "whole"), 0)
    with pytest.raises(sl.Error, match=f"a run of `stageline {name} "):
        bert.pretrain(output="cut", resume=True)

    assert main([name, "export", "whole", "-o", "hf", "--format", "hf"]) == 0
    tokenizer, ours = transformers.AutoTokenizer.from_pretrained("hf"), Tokenizer.load("whole")
    feeds = {key: tokenizer(["The cat eats"], return_tensors="np")[key] for key in ("input_ids", "attention_mask")}
    assert feeds["input_ids"].tolist() == [ours.encode(["The cat eats"])[0] + [ours.end] * (family is t5)]
    feeds |= {"decoder_input_ids": np.array([[0, 5]])} if family is t5 else {}
    model = theirs(tmp_path / "hf")
    assert model.config.eos_token_id == tokenizer.eos_token_id == ours.end
    assert_close(stock_onnxruntime(whole.model, feeds)["logits"], their_logits(model, feeds))


@pytest.mark.slow
def test_token_files_train_as_their_text_does(tmp_path, capsys):
    assert main(["gpt", "prepare", "a.txt", "-o", "data/a", "--tokenizer", "tokenizer"]) == 0
    options = flags(SMALL | {"steps": 2, "split": "8,1,1"})
    assert main(["gpt", "pretrain", "a.txt", "-o", "text", "--tokenizer", "tokenizer/tokenizer.json", *options]) == 0
    assert main(["gpt", "pretrain", "data/a", "-o", "tokens", "--vocab-size", "300", *options]) == 0
    assert_all_close(state(tmp_path / "text"), state(tmp_path / "tokens"), 0)
    assert "accuracy" in capsys.readouterr().out

    source = gpt.load("tokens")
    data = sl.data.TokenRows([sl.data.TokenFile("data/a")], 32, split="8,1,1", part=2)
    with sl.Session(gpt.training_model(source.config, source.weights)) as session:
        expected = session.run(data.rows(0, data.rows_per_epoch))["loss"]
    scored = gpt.pretrain("data", weights="tokens", no_training=True, split="8,1,1", sequence_length=32)
    assert_close(scored.validations[0]["loss"], expected)


def test_a_prefix_and_a_split_hold_from_any_directory(tmp_path, monkeypatch):
    gpt.prepare("a.txt", "data [1]/a", "tokenizer")
    monkeypatch.chdir("data [1]")
    gpt.pretrain("a", output="../run", vocab_size=300, split="8,1,1", steps=1, **SMALL)
    monkeypatch.chdir(tmp_path)
    assert list(gpt.pretrain(output="run", resume=True, steps=2).updates) == [2]


def test_text_is_tokenised_as_a_whole(tmp_path):
    text = "\n  The cat eats milk.  \n\n\n\tThe dog\n" + "eats bones " * 1000 + "é"
    (tmp_path / "b.txt").write_text(text + "\n")
    (tmp_path / "c.jsonl").write_text('{"text": "The\\nowl"}\n{"text": ""}\n{"text": "\\ud800"}\n')
    tokenizer = Tokenizer.learn([text], 300, "<|endoftext|>")
    tokenizer.save(tmp_path / "own")
    file = gpt.prepare(["b.txt", "c.jsonl"], "b", "own")
    documents = np.split(file.read(0, file.tokens), file.document_starts(0, file.tokens))
    expected = tokenizer.encode([text, "The\nowl", "\ufffd"])
    assert [each.tolist() for each in documents] == [[*ids, tokenizer.end] for ids in expected]


def test_tokenizers_never_cut_or_pad_and_may_come_as_gpt2s_two_files(tmp_path):
    import tokenizers

    backend, text = tokenizers.Tokenizer.from_file("tokenizer/tokenizer.json"), "The cat eats milk near the barn."
    expected = backend.encode(text).ids
    backend.enable_truncation(2)
    backend.enable_padding(length=50)
    backend.save("cutting.json")
    (tmp_path / "two").mkdir()
    backend.model.save("two")
    for source in ("cutting.json", "two", "two/vocab.json"):
        assert Tokenizer.load(source).encode([text]) == [expected]


@pytest.mark.parametrize(("name", "form"), [("gpt", "gpt"), ("t5", "t5 1.1")])
@pytest.mark.sampled
def test_starting_from_transformers_weights(name, form, tmp_path):
    family, run, data = RUNS[name]
    saved(form, tmp_path / "hf")
    options = {"weights": "hf", "steps": 1, "micro_batch_size": 2, "accumulation": 1, "no_validation": True}
    with pytest.raises(sl.Error, match="no tokenizer beside them"):
        run(data, **options)
    Tokenizer.learn([(tmp_path / "a.txt").read_text()], 400, "</s>").save(tmp_path / "large")
    with pytest.raises(sl.Error, match="the weights have only 300"):
        run(data, tokenizer="large", **options)
    shutil.copytree("tokenizer", "hf", dirs_exist_ok=True)
    with pytest.raises(sl.Error, match="the weights have 16"):
        run(data, hidden_size=32, **options)
    before, after = family.load("hf"), family.load(run(data, update_embedding_dict=False, **options).folder)
    assert before.config == after.config and after.tokenizer
    same = [key for key, x in before.weights.items() if np.array_equal(x, after.weights[key]) and "key/bias" not in key]
    assert same == ["tokens/table"]


def test_pairs_are_packed_once_an_epoch_and_keep_their_end():
    random = np.random.default_rng(0)
    pairs = [([n] * random.integers(1, 25) + [1], [n] * random.integers(1, 9) + [1]) for n in range(2, 302)]
    data, orders = t5.PairRows(pairs, 20, 12, start_token=999), []
    expected = sorted(([*source[:-1][:19], 1], target, [999, *target[:-1]]) for source, target in pairs)
    for epoch in range(2):
        rows = data.rows(epoch * data.rows_per_epoch, data.rows_per_epoch)
        sides = [unpacked(rows, name, "decoder_sequence_ids") for name in ("labels", "decoder_input_ids")]
        found = [tuple(map(list, x)) for x in zip(unpacked(rows, "input_ids", "sequence_ids"), *sides, strict=True)]
        assert sorted(found) == expected and ((rows["labels"] < 0) == (rows["decoder_sequence_ids"] == 0)).all()
        orders.append(found)
    assert orders[0] != orders[1] and data.cut == sum(len(source) > 20 for source, _ in pairs)
    single, usual = t5.PairRows(pairs, max_per_pack=1), t5.PairRows(pairs)
    assert (single.rows_per_epoch, single.length, single.target_length) == (300, 25, 9)
    assert usual.cut == 0 and usual.efficiency > 1.3 * single.efficiency


@pytest.mark.parametrize("name", ["Adafactor", "RMSprop", "Adagrad"])
@pytest.mark.sampled
def test_any_family_takes_any_optimizer(name):
    result = gpt.pretrain("a.txt", tokenizer="tokenizer", optimizer=name, steps=8, lr=0.01, **SMALL)
    assert result.validations[8]["loss"] < result.validations[0]["loss"]
    assert read_checkpoint(checkpoints_in(result.folder)[-1])[1].optimizer == name


def test_adafactors_decay_follows_the_rate():
    settings = FamilySettings(optimizer="adafactor", weight_decay=0.1, lr_schedule_by_step={0: 0.5, 1: 0.25})
    optimizer = make_optimizer(Schedules(settings, 0.5, 2, 1))
    assert [optimizer.settings(step).weight_decay for step in (0, 1)] == [0.05, 0.025]


def test_a_config_file_and_a_dry_run(tmp_path, capsys):
    (tmp_path / "run.json").write_text('{"preset": "base-1.1", "lr": 0.5, "devices": 2}')
    assert main(["t5", "finetune", "--config", "run.json", "--lr", "0.25", "--dry-run"]) == 0
    shown = capsys.readouterr().out.splitlines()
    assert {'preset: "base-1.1"', "learning_rate: 0.25", 'optimizer: "adafactor"', "layout: 2"} <= set(shown)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("gpt pretrain", "Name the token files"),
        ("gpt pretrain a.txt tokens.idx", "must be of one kind"),
        ("gpt pretrain tokens --vocab-size 50", "tokens.bin, offset 100: the token 50 is beyond the vocabulary"),
        ("gpt pretrain tokens", "tokens to validate on"),
        ("gpt pretrain tokens --split 0,1", "too few"),
        ("gpt pretrain tokens --split 9,1 --held-out 0.1", "not both"),
        ("gpt pretrain tokens --validation-files a.txt", "Give the tokenizer"),
        ("gpt pretrain a.txt --sequence-length 20 --max-positional-length 10", "has 10 positions"),
        ("gpt pretrain a.txt --tokenizer a.txt", "is not a tokenizer"),
        ("gpt pretrain a.txt --tokenizer ./absent", "no tokenizer at"),
        ("gpt pretrain a.txt --mask-tokens 3", "no option named"),
        ("gpt pretrain pairs.jsonl", "no field 'text'"),
        ("gpt pretrain empty", "no text in empty"),
        ("t5 finetune", "Name a file of pairs"),
        ("t5 finetune empty", "no pairs in empty"),
        ("t5 finetune a.txt", "a tab between them"),
        ("t5 finetune pairs.jsonl --held-out 1", "Cannot hold out"),
        ("t5 finetune pairs.jsonl --devices 6", "5 devices at most"),
    ],
)
def test_a_mistake_gives_one_line_and_leaves_nothing(words, message, tmp_path, capsys):
    (tmp_path / "empty").touch()
    with sl.data.write_tokens("tokens", 100) as writer:
        writer.add(range(100))
    assert main(words.split()) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("error: ") and message in line
    assert not list(tmp_path.glob("runs/*"))
