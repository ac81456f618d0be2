"""What a release stored, and the calls that it offered, stay for good. The files in released/ are never rewritten.

tools/pin_release.py wrote `stored/` with the release itself. Its expected.json says how the release went on from there.
"""

import importlib
import json
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from interfaces import broken_calls, broken_commands, find, flags_of, parser_of, signature_of
from oracles import assert_all_close, assert_close, stock_onnxruntime, torch_mlp

import stageline as sl
from stageline.cli import main
from stageline.compat import popart
from stageline.models import bert, gpt, t5

FIRST = Path(__file__).parent / "released" / "0.1.0"
SIGNATURES, FLAGS, SETTINGS, EXPECTED = (
    json.loads((FIRST / f"{name}.json").read_text()) for name in ("signatures", "flags", "settings", "stored/expected")
)
DATA = {"x": np.float32(EXPECTED["data"]["x"]), "labels": np.int64(EXPECTED["data"]["labels"])}
ROUNDING = 1e-4  # another processor adds up in another order, and a few updates build on that


@pytest.fixture
def stored(tmp_path, monkeypatch):
    """A copy of the release's files, as the present folder."""
    monkeypatch.chdir(shutil.copytree(FIRST / "stored", tmp_path / "stored"))
    return Path.cwd()


def test_the_first_model_and_checkpoint_go_on_as_pytorch_does():
    """The model is `oracles.mlp` in three stages, and the checkpoint is from after two of these three updates."""
    story = json.loads((FIRST / "run.json").read_text())
    weights = {name: torch.tensor(x, requires_grad=True) for name, x in story["initial"].items()}
    optimizer = torch.optim.AdamW(weights.values(), 0.05)
    for _ in range(3):
        optimizer.zero_grad()
        torch_mlp(weights, np.float32(story["feeds"]["x"]), story["feeds"]["y"])["loss"].backward()
        optimizer.step()
    with sl.Session(FIRST / "annotated.onnx", loss="loss", optimizer=sl.optim.AdamW(0.05)) as session:
        assert session.restore(FIRST / "checkpoint") == {"note": "déjà vu"}
        assert (session.step, session.seed, len(session.report().devices)) == (2, 7, 3)
        session.run(story["feeds"])
        assert_all_close(session.weights(), weights)


def test_a_newer_checkpoint_is_refused_by_its_format(tmp_path):
    content = (FIRST / "checkpoint" / "checkpoint.safetensors").read_bytes()
    (tmp_path / "checkpoint.safetensors").write_bytes(content.replace(b'format\\": 1', b'format\\": 9'))
    with pytest.raises(sl.Error, match="checkpoint format 9, and this release reads 1"):
        sl.Session(FIRST / "annotated.onnx").restore(tmp_path)


@pytest.mark.parametrize(("module", "names"), json.loads((FIRST / "names.json").read_text()).items())
def test_no_public_name_has_gone(module, names):
    imported = importlib.import_module(module)
    assert set(names) <= set(imported.__all__) and all(hasattr(imported, name) for name in names)


def test_every_call_that_worked_still_does():
    """`find` fails for a name that has gone: PopART's and PopTorch's, their options and their enumerations too."""
    breaks = {path: broken_calls(old, signature_of(find(path))) for path, old in SIGNATURES.items()}
    assert {path: reasons for path, reasons in breaks.items() if reasons} == {}


@pytest.mark.parametrize("command", FLAGS)
def test_every_command_line_that_worked_still_does(command):
    assert broken_commands(FLAGS[command], flags_of(parser_of(command))) == []


@pytest.mark.parametrize("command", SETTINGS)
def test_a_run_has_the_defaults_that_it_had(command, capsys):
    assert main([*command.split(), "--dry-run", "-o", "run"]) == 0
    shown = dict(line.split(": ", 1) for line in capsys.readouterr().out.splitlines())
    assert {name: json.loads(shown[name]) for name in SETTINGS[command]} == SETTINGS[command]


@pytest.mark.parametrize(
    ("old", "new", "complaint"),
    [
        ("(a, b=1)", "(a, b=1, c=2, *more, d=3, **rest)", None),
        ("(a, *, b)", "(a=0, b=1)", None),
        ("(a, /, b=1)", "(first, b=1)", None),
        ("(a, b=1)", "(a, c=2, b=1)", "b is no longer argument 2"),
        ("(a, b=1)", "(a, *, b=1)", "b is no longer argument 2"),
        ("(a, b=1)", "(x, b=1)", "a is no longer a keyword"),
        ("(a, b=1)", "(a, b=2)", "the default of b was 1"),
        ("(a, b=1)", "(a, b)", "b must now be given"),
        ("(a)", "(a, *, b)", "b must now be given"),
        ("(a, **rest)", "(a)", "it no longer takes **keywords"),
        ("(a, *more)", "(a, b=1, *more)", "b takes what went to *args"),
    ],
)
def test_a_signature_may_only_grow(old, new, complaint):
    assert complaint in broken_calls(old, new) if complaint else not broken_calls(old, new)


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"--kind": {"words": "+", "choices": ["a", "b", "c"]}, "--new": {"words": 0}}, None),
        ({"--kind": None}, "--kind has gone"),
        ({"--kind": {"words": 0}}, "--kind takes another number of words"),
        ({"--kind": {"words": 1, "choices": ["a"]}}, "--kind has fewer choices"),
        ({"--kind": {"words": 1, "default": "b"}}, "the default of --kind was a"),
        ({"1": {"words": 1, "required": True}}, "1 must now be given"),
    ],
)
def test_a_command_may_only_grow(change, complaint):
    old = {"--kind": {"words": 1, "choices": ["a", "b"], "default": "a"}}
    new = {flag: facts for flag, facts in (old | change).items() if facts}
    assert broken_commands(old, new) == ([complaint] if complaint else [])


RUNS = {"bert": bert.pretrain, "squad": bert.squad, "gpt": gpt.pretrain, "t5": t5.finetune}


def moved_here(name):
    """A run names its data by whole paths, which were those of the machine that wrote it."""
    path = Path("runs", name, "settings.json")
    content = json.loads(path.read_text())
    content["settings"]["input_files"] = [
        str(Path(Path(x).name).absolute()) for x in content["settings"]["input_files"]
    ]
    path.write_text(json.dumps(content))
    return path.parent


@pytest.mark.slow
@pytest.mark.timeout(240)
@pytest.mark.parametrize("name", RUNS)
def test_a_run_that_was_stopped_goes_on_as_it_did(name, stored):
    result, expected = RUNS[name](output=moved_here(name), resume=True), EXPECTED[f"runs/{name}"]
    for number, theirs in (("loss", expected["losses"]), ("gradient_norm", expected["gradient_norms"])):
        assert {str(step): each[number] for step, each in result.updates.items()} == pytest.approx(theirs, ROUNDING)
    validation = {number: result.validations[5][number] for number in expected["validation"]}
    assert validation == pytest.approx(expected["validation"], ROUNDING)
    onnx.checker.check_model(result.model)


def test_an_exported_bert_carries_its_config_and_fills_a_mask_as_it_did(stored):
    (guesses,) = bert.fill_mask("The cat eats [MASK].", "bert.onnx", vocab_file="runs/bert")
    assert dict(guesses) == pytest.approx(dict(EXPECTED["bert.onnx"][0]), ROUNDING)
    assert_all_close(bert.load("bert.onnx").weights, bert.load("runs/bert").weights, 0)


def assert_same_rows(stream, expected):
    """The last row of the first epoch, and the first of the second."""
    assert stream.fingerprint == expected["fingerprint"]
    rows = stream.rows(stream.rows_per_epoch - 1, 2)
    assert {name: rows[name].tolist() for name in expected["rows"]} == expected["rows"]


def test_prepared_shards_give_the_rows_that_they_gave(stored):
    vocabulary = bert.data.Vocabulary.load("prepared")
    dataset = bert.data.open_dataset("prepared", vocabulary=vocabulary, sequence_length=24, seed=3)
    assert_same_rows(dataset, EXPECTED["prepared"])


def test_token_files_give_the_rows_that_they_gave(stored):
    assert_same_rows(sl.data.TokenRows([sl.data.TokenFile("tokens/corpus")], 16, seed=3), EXPECTED["tokens"])


def test_fit_goes_on_with_adapters_and_a_head_and_exports_both(stored):
    expected, feeds = EXPECTED["fit"], {"x": DATA["x"]}
    with sl.Session("attached.onnx", loss="loss", optimizer=sl.optim.AdamW(0.05)) as session:
        history = session.fit(DATA, epochs=4, batch_size=4, checkpoints="fit", resume=True, progress=False)
        assert [logs["loss"] for logs in history] == pytest.approx(expected["losses"], ROUNDING)
        assert_all_close(session.weights(), expected["weights"], ROUNDING)
        session.export("merged.onnx")
        session.export("classifier.onnx", outputs=["scores"])
    merged, original = (onnx.load(name).graph.initializer for name in ("merged.onnx", "inference.onnx"))
    assert {tensor.name for tensor in merged} == {tensor.name for tensor in original}
    outputs = stock_onnxruntime("merged.onnx", feeds) | stock_onnxruntime("classifier.onnx", feeds)
    assert_all_close(outputs, expected["outputs"], ROUNDING)


def test_a_split_chains_by_its_manifest_and_a_new_one_says_as_much(stored):
    old = json.loads(Path("split/manifest.json").read_text())
    new = sl.split("inference.onnx", "again", devices=2)
    assert all(new[key] == old[key] for key in ("version", "inputs", "outputs"))
    whole = stock_onnxruntime("inference.onnx", {"x": DATA["x"]})["embedding"]
    for folder, manifest in (("split", old), ("again", new)):
        tensors = {"x": DATA["x"]}
        for stage in manifest["stages"]:
            assert stage.keys() >= old["stages"][0].keys()
            tensors |= stock_onnxruntime(f"{folder}/{stage['file']}", {name: tensors[name] for name in stage["inputs"]})
        assert_close(tensors["embedding"], whole)


def test_a_sharded_model_is_split_and_trains_as_it_did(stored):
    with sl.Session("sharded.onnx", loss="loss", optimizer=sl.optim.SGD(0.1)) as session:
        session.run({"x": DATA["x"]})
        assert session.report().splits == EXPECTED["sharded.onnx"]["splits"]
        assert_all_close(session.weights(), EXPECTED["sharded.onnx"]["weights"])


def test_a_report_has_the_keys_that_it_had(stored):
    old = json.loads(Path("report.json").read_text())
    new = json.loads(sl.plan("sharded.onnx", loss="loss", target="h100").to_json())
    assert new["version"] == old["version"] and new.keys() >= old.keys()
    assert all(new[part][0].keys() >= old[part][0].keys() for part in ("stages", "devices"))


def test_a_popart_checkpoint_goes_on_with_its_optimizer_state(stored):
    loss, expected = EXPECTED["popart.onnx"]["loss"], EXPECTED["popart.onnx"]["losses"]
    adam, device = popart.Adam({"defaultLearningRate": (0.1, True)}), popart.DeviceManager().createCpuDevice()
    session = popart.TrainingSession("popart.onnx", popart.DataFlow(1, [loss]), loss, adam, device)
    session.prepareDevice()
    session.weightsFromHost()
    anchors = session.initAnchorArrays()
    for theirs in expected:
        session.run(popart.PyStepIO({"x": DATA["x"]}, anchors))
        assert anchors[loss].item() == pytest.approx(theirs, ROUNDING)


def with_version(text, key, version):
    """The JSON with another version, or with none."""
    content = json.loads(text)
    assert content.pop(key) == 1
    return json.dumps(content if version is None else {key: version, **content})


def in_file(path, key, version):
    Path(path).write_text(with_version(Path(path).read_text(), key, version))


def in_metadata(path, name, key, version):
    model = onnx.load(path)
    metadata = {entry.key: entry.value for entry in model.metadata_props}
    before = metadata.pop(name)
    if after := with_version(before, key, version) if key else version:
        metadata[name] = str(after)
    onnx.helper.set_model_props(model, metadata)
    onnx.save(model, path)


# Each opens a stored file whose version has been changed, and says whether it found what is in it.


def annotated_model(version):
    in_metadata(shutil.copy(FIRST / "annotated.onnx", "annotated.onnx"), "stageline.format", None, version)
    return len(sl.plan("annotated.onnx", target="h100").devices) == 3


def attachments(version):
    in_metadata("attached.onnx", "stageline.attachments", "version", version)
    trained = sl.plan("attached.onnx", loss="loss", shapes={"x": [4, 4], "labels": [4]}, target="h100").trainable
    return "first/kernel/lora_left" in trained and "first/kernel" not in trained


def sharding(version):
    in_metadata("sharded.onnx", "stageline.sharding", "version", version)
    return sl.plan("sharded.onnx", loss="loss", target="h100").splits == EXPECTED["sharded.onnx"]["splits"]


def model_config(version):
    in_metadata("bert.onnx", "stageline.bert.config", "format_version", version)
    return bert.load("bert.onnx").config.heads == 2


def prepared_shards(version):
    in_file("prepared/shards.json", "version", version)
    return bert.data.open_dataset("prepared").sequences > 0


def run_settings(version):
    in_file(moved_here("gpt") / "settings.json", "format", version)
    return list(gpt.pretrain(output="runs/gpt", resume=True, no_training=True).validations) == [0]


FORMATS = [annotated_model, attachments, sharding, model_config, prepared_shards, run_settings]


@pytest.mark.parametrize("opens", FORMATS)
def test_a_file_with_no_version_is_of_the_first(opens, stored):
    assert opens(None)


@pytest.mark.parametrize("opens", FORMATS)
def test_a_file_of_a_newer_version_is_refused_as_that(opens, stored):
    with pytest.raises(sl.Error, match=r"(format|version) 99\b.*Upgrade"):
        opens(99)


def test_token_files_of_a_newer_version_are_refused_as_that(stored):
    index = Path("tokens/corpus.idx").read_bytes()
    Path("tokens/corpus.idx").write_bytes(index[:9] + (99).to_bytes(8, "little") + index[17:])
    with pytest.raises(sl.Error, match="version is 99"):
        sl.data.TokenFile("tokens/corpus")
