"""Flags, config files, and what they come to."""

import json
import subprocess
import sys

import pytest

import stageline as sl
from stageline.cli import main
from stageline.models.bert import PRESETS
from stageline.models.bert.recipe import model_config
from stageline.models.bert.resolving import resolve
from stageline.models.training import recipe
from stageline.train.options.optimizer import Schedules, make_optimizer


def settings(tmp_path=None, file=None, notes=None, task="pretrain", **given):
    if file is not None:
        (tmp_path / "config.json").write_text(json.dumps(file))
    return resolve(task, given, file and tmp_path / "config.json", ([] if notes is None else notes).append)


def optimizer_of(s, config, steps, steps_per_epoch):
    schedules = Schedules(s, recipe.peak_rate(s, config), steps, steps_per_epoch)
    return make_optimizer(schedules, config.offsets, config.gains)


def dry_run(capsys, *words):
    assert main(["bert", *map(str, words), "--dry-run"]) == 0
    pairs = (line.split(": ", 1) for line in capsys.readouterr().out.splitlines() if not line.startswith("These"))
    return {name: json.loads(value) for name, value in pairs}


def test_every_real_config_loads(shared, capsys):
    found = {}
    for path in shared("configs").glob("*.json"):
        found[path.stem] = dry_run(capsys, "squad" if "squad" in path.name else "pretrain", "--config", path)
    assert len(found) == 9
    base = found["pretrain_base_128"]
    assert (base["layout"], base["micro-batches in an update"], base["optimizer"]) == (
        [0, 4, 4, 4],
        2048,
        "lamb_no_bias",
    )
    assert found["packed_pretrain_large_512"]["layout"] == [3, 7, 7, 7]
    assert found["legacy_2020_squad_base_inference"]["layout"] == [6, 6]
    assert found["squad_base_384"]["validation_files"] == ["data/squad/dev-v1.1.json"]


@pytest.mark.slow
def test_a_real_config_trains(shared, tmp_path, capsys):
    words = ["--config", shared("configs/packed_pretrain_tiny_128.json"), "--generated-data", "--steps", 2]
    assert main(["bert", "pretrain", *map(str, words), "--global-batch-size", "12", "-o", str(tmp_path)]) == 0
    out = capsys.readouterr().out
    assert "3 stages on 2 devices" in out and "4 x 3 rows of 128" in out and out.count("stochastic_rounding") == 1


def test_flags_win_over_the_file_and_the_file_over_its_defaults(tmp_path):
    notes = []
    file = {"training_steps": 9, "learning_rate": "1e-4", "layers_per_ipu": 1, "shuffle": "False", "split_qkv": True}
    s = settings(tmp_path, file, notes, epochs="2", lr=0.5)
    assert (s.training_steps, s.epochs, s.learning_rate, s.shuffle, s.optimizer) == (None, 2, 0.5, False, "sgd")
    assert (s.hidden_size, recipe.layout(s, 2)) == (768, [1, 1])
    assert len(notes) == 1 and notes[0].endswith("split_qkv.")
    assert model_config(settings(tmp_path, file, preset="mini"), None, 30522) == PRESETS["mini"]


def test_switches_take_an_optional_true_or_false(capsys):
    found = dry_run(
        capsys, "pretrain", "--packed", "false", "--no-dropout", "a.txt", "--shuffle=False", "--pipeline", "b.txt"
    )
    assert (found["use_packed_sequence_format"], found["no_dropout"], found["shuffle"]) == (False, True, False)
    assert found["input_files"] == ["a.txt", "b.txt"]
    found = dry_run(capsys, "pretrain", "--packed", "0", "--shuffle", "No", "--recompute", "1", "a.txt")
    assert (found["use_packed_sequence_format"], found["shuffle"], found["recompute"]) == (False, False, True)


def test_flags_that_shape_the_rate_displace_a_configs_schedule(tmp_path):
    s = settings(tmp_path, {"lr_schedule_by_step": {"0": 0.1}}, lr=1, warmup_steps=2)
    assert [optimizer_of(s, PRESETS["tiny"], 4, 1).settings(step).lr for step in (1, 2)] == pytest.approx([0.5, 1])


def rates(name="lr", steps=10, **given):
    optimizer = optimizer_of(settings(**given), PRESETS["tiny"], steps, steps_per_epoch=2.5)
    return pytest.approx([getattr(optimizer.settings(step), name) for step in range(steps)], abs=1e-6)


def test_schedules():
    assert rates(lr=1, warmup_steps=2, steps=6) == [0, 0.5, 1, 0.75, 0.5, 0.25]
    assert rates(lr=1, warmup_steps=2, steps=6, lr_steps_per_decay_update=2) == [0, 0.5, 1, 1, 0.5, 0.5]
    assert rates(lr=1, warmup_steps=0, steps=3, learning_rate_function="Cosine") == [1, 0.75, 0.25]
    assert rates(lr=1, steps=4, lr_schedule_by_step=["1:0.5", "3:0.1"]) == [1, 0.5, 0.5, 0.1]
    assert rates("loss_scale", steps=6, ls_schedule_by_epoch={"0": 8, "1": 4, "2": 2}) == [8, 8, 8, 4, 4, 2]


def test_biases_and_norms_do_not_decay():
    optimizer = optimizer_of(settings(optimizer="LAMB"), PRESETS["tiny"], 1, 1)
    groups = optimizer.groups_of(["a/kernel", "a/word_embeddings", "a/bias", "a/output_bias", "a/gamma", "a/beta"])
    found = [optimizer.settings(0, globs) for globs in groups.values()]
    assert [each.weight_decay for each in found] == [0.01, 0.01, 0, 0, 0, 0]
    assert [each.trust_ratio for each in found] == [True, True, False, False, True, False]


@pytest.mark.parametrize(
    ("file", "message"),
    [
        ({"lerning_rate": 1}, "config.json: .*'lerning_rate'. Did you mean 'learning_rate'"),
        ({"stocastic_rounding": True}, "Did you mean 'stochastic_rounding'"),
        ({"validation_config": {"input_file": "x"}}, "Did you mean 'input_files'"),
        ({"num_layers": 2.5}, "num_layers must be a whole number, at least 1, not 2.5"),
        ({"learning_rate": "0,1"}, "learning_rate must be a number"),
        ({"no_mask": True}, "no_mask is not supported"),
        ({"task": "SQUAD"}, "stageline bert squad"),
        ({"global_batch_size": 10, "micro_batch_size": 4}, r"global_batch_size \(10\)"),
    ],
)
def test_bad_configs(tmp_path, file, message):
    with pytest.raises(sl.Error, match=message):
        recipe.accumulation(settings(tmp_path, file))


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["pretrain", "absent.txt"], "absent.txt"),
        (["pretrain"], "Name the text"),
        (["pretrain", "--learning-rat", "1"], "Did you mean '--learning-rate'"),
        (["pretrain", "--generated-data", "--devices", "9"], "3 devices at most"),
        (["pretrain", "--generated-data", "--steps", "many"], "must be a whole number"),
        (["export", "absent/folder/x", "-o", "x.onnx"], "absent/folder/x"),
        (["fill-mask", "nothing to fill"], "needs a [MASK]"),
    ],
)
def test_a_mistake_gives_one_line_and_leaves_nothing(tmp_path, monkeypatch, capsys, words, message):
    monkeypatch.chdir(tmp_path)
    assert main(["bert", *words]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("error: ") and message in line
    assert not [path for path in tmp_path.rglob("*") if path.name != "runs"]


def test_help_loads_nothing_heavy():
    code = "import sys, stageline.cli\ntry: stageline.cli.main([])\nfinally: print({'numpy', 'onnx'} & {*sys.modules})"
    out = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert "demo" in out and out.endswith("set()\n")
