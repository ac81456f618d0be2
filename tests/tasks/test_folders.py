"""The two commands, and the folder between them."""

import csv
import json
import shutil
import subprocess
import sys

import numpy as np
import onnx
import pytest
import transformers
from language.relatives import saved
from oracles import assert_close
from PIL import Image
from tasks import small_models as small

import stageline as sl
from stageline.cli import main
from stageline.data.images import Preprocessor
from stageline.train.fine_tuning.curves import Curves

pytestmark = pytest.mark.timeout(300)

ODD = {"cat": "=1+1", "dog": "<script>alert(1)</script>", "bird": "naïve, ß"}


@pytest.fixture(scope="module")
def tuned(encoder, tmp_path_factory):
    folder, data = tmp_path_factory.mktemp("job"), small.animals(48)
    table = small.write_csv(folder / "train.csv", data | {"label": [ODD[label] for label in data["label"]]})
    command = ["train", str(encoder), str(table), "--task", "classify", "--validation", str(table), "--lr", "3e-3"]
    assert main([*command, "-o", str(folder / "tuned")]) == 0
    return folder / "tuned"


def test_the_folder(tuned, encoder):
    model, config = onnx.load(tuned / "model.onnx"), transformers.AutoConfig.from_pretrained(tuned)
    assert [x.name for x in model.graph.output] == ["logits"] and model.opset_import[0].version == 14
    assert model.graph.input == onnx.load(encoder / "model.onnx").graph.input
    assert (tuned / "onnx/model.onnx").read_bytes() == (tuned / "model.onnx").read_bytes()
    assert config.architectures == ["BertForSequenceClassification"] and set(config.label2id) == set(ODD.values())
    data = small.animals(48)
    logits = small.in_onnxruntime(tuned, transformers.AutoTokenizer.from_pretrained(tuned)(data["text"], padding=True))
    assert np.mean([config.id2label[n] == ODD[x] for n, x in zip(logits.argmax(1), data["label"], strict=True)]) > 0.9
    page = (tuned / "report.html").read_text()
    assert "<script" not in page and "&lt;script&gt;" in page and page.count("<svg") == 3
    assert sorted(path.name for path in tuned.parent.iterdir()) == ["train.csv", "tuned"]


def test_predictions_keep_every_row_and_hold_no_formula(tuned, tmp_path):
    texts = ["cat sat", "", "bird flew over the sky and then over the sea", "@dog", "-3"]
    table = small.write_csv(tmp_path / "new.csv", {"id": range(5), "Text": texts})
    with pytest.warns(UserWarning, match="1 of 5 has an empty 'Text'.*row 3"):
        expected = sl.predict(tuned, table)
    for name in ("p.csv", "p.jsonl"):
        assert main(["run", str(tuned), str(table), "-o", str(tmp_path / name)]) == 0
    assert [json.loads(line)["prediction"] for line in (tmp_path / "p.jsonl").open()] == expected["prediction"]
    rows = list(csv.DictReader((tmp_path / "p.csv").open(encoding="utf-8-sig", newline="")))
    assert [row["Text"] for row in rows] == [*texts[:3], "'@dog", "-3"]
    assert [row["prediction"] for row in rows[:2]] == ["'=1+1", ""]
    assert [row["prediction"].removeprefix("'") or None for row in rows] == expected["prediction"]


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["train", "M", "T"], "give a --task"),
        (["train", "M", "T", "--task", "classify", "-o", "M"], "holds the model"),
        (["train", "M", "T", "--task", "classify", "-o", "full"], "already holds 'mine.txt'"),
        (["train", "M", "T", "--task", "classify", "--loss", "mse"], "--loss is for training on arrays"),
        (["train", "M", "T", "--task", "classify", "--max-length", "33"], "takes 32 tokens at most"),
        (["train", "M", "T", "--task", "regress"], "has no numbers in 'label'"),
        (["train", "M", "T", "--task", "lm"], "is an encoder"),
        (["run", "M", "T"], "has no head"),
        (["run", "M", "T", "-o", "T"], "would replace one of the inputs"),
    ],
)
def test_mistakes(arguments, said, encoder, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "full").mkdir()
    (tmp_path / "full/mine.txt").write_text("mine")
    names = {"M": str(encoder), "T": str(small.write_csv(tmp_path / "t.csv", small.animals()))}
    assert main([names.get(word, word) for word in arguments]) == 1
    assert said in capsys.readouterr().err
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["full", "mine.txt", "t.csv"]


@pytest.mark.slow
def test_a_stopped_run_resumes_to_the_same_folder_and_a_second_replaces_it(encoder, tmp_path, monkeypatch):
    def run(name, model=encoder, task="mlm"):
        sl.fine_tune(model, small.animals(), task=task, output=tmp_path / name, steps=8, batch_size=4)
        return {path.name: path.read_bytes() for path in (tmp_path / name).iterdir() if path.is_file()}

    def stopping(curves, session, logs, on_update=Curves.on_update):
        on_update(curves, session, logs)
        if session.step == 3:
            raise KeyboardInterrupt

    whole = run("whole")
    monkeypatch.setattr(Curves, "on_update", stopping)
    with pytest.raises(KeyboardInterrupt):
        run("parts")
    assert run("parts") == whole  # which would stop again, had it begun again
    monkeypatch.undo()
    again = run("parts", tmp_path / "whole", "classify")
    assert len(json.loads(again["config.json"])["id2label"]) == 3


def test_curves_stay_small():
    curves = Curves("loss", {})
    for step in range(1, 5001):
        curves.on_update(type("Session", (), {"step": step}), {"loss": float(step)})
    assert 128 <= len(curves.training) <= 256 and curves.training[0] == (32, 16.5) and curves.training[-1][0] == 5000


@pytest.mark.parametrize(
    "kind",
    [
        ("ViTImageProcessorPil", {"size": {"height": 20, "width": 24}}),
        ("ConvNextImageProcessorPil", {"size": {"shortest_edge": 24}, "crop_pct": 0.875}),
        ("CLIPImageProcessorPil", {"size": {"shortest_edge": 30}, "crop_size": {"height": 24, "width": 24}}),
    ],
    ids=lambda kind: kind[0],
)
def test_images_are_prepared_as_transformers_does(kind):
    image = Image.fromarray(np.random.default_rng(0).integers(256, size=(37, 53, 3), dtype=np.uint8))
    theirs = getattr(transformers, kind[0])(**kind[1])
    ours = Preprocessor.of(json.loads(theirs.to_json_string()))
    assert_close(ours.pixels(image).transpose(2, 0, 1), theirs(image)["pixel_values"][0])
    first, second = (ours.pixels(image, ("crop", "flip"), np.random.default_rng(seed)) for seed in (0, 1))
    assert first.shape == second.shape == ours.pixels(image).shape and not np.allclose(first, second)


LOADING = """
import { env, pipeline } from "@huggingface/transformers";
env.allowRemoteModels = false;
env.localModelPath = process.argv[2];
const classify = await pipeline("text-classification", "tuned", { dtype: "fp32" });
console.log(JSON.stringify(await classify(JSON.parse(process.argv[3]))));
"""


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("npm"), reason="needs Node.js")
def test_transformers_js_loads_it(tuned, tmp_path):
    install = ["npm", "install", "--prefix", ".", "--ignore-scripts", "--no-audit", "@huggingface/transformers@3"]
    subprocess.run(install, cwd=tmp_path, check=True, capture_output=True)
    (tmp_path / "load.mjs").write_text(LOADING)
    texts = small.animals(6)["text"]
    result = subprocess.run(
        ["node", "load.mjs", tuned.parent, json.dumps(texts)], cwd=tmp_path, capture_output=True, text=True
    )
    assert not result.returncode, result.stderr[-2000:]
    found, expected = json.loads(result.stdout), sl.predict(tuned, {"text": texts})
    assert [x["label"] for x in found] == expected["prediction"]
    np.testing.assert_allclose([x["score"] for x in found], expected["confidence"], atol=1e-4)


@pytest.mark.slow
def test_a_decoder_of_onnxruntime_genai_trains_with_lora_and_runs_there(tmp_path):
    genai = pytest.importorskip("onnxruntime_genai")
    _, model = saved("llama", tmp_path / "small")
    config = transformers.LlamaConfig(**model.config.to_dict() | {"hidden_size": 64, "head_dim": 16, "eos_token_id": 0})
    transformers.LlamaForCausalLM(config).save_pretrained(tmp_path / "m")
    tokenizer = small.add_byte_pairs(tmp_path / "m", small.CHAT)
    build = [
        "-m",
        "onnxruntime_genai.models.builder",
        "-i",
        "m",
        "-o",
        "built",
        "-p",
        "fp32",
        "-e",
        "cpu",
        "-c",
        "cache",
    ]
    subprocess.run([sys.executable, *build], cwd=tmp_path, check=True, capture_output=True)
    data = {"prompt": ["cat", "the big fish"] * 4, "answer": ["sat on the mat", "swam"] * 4}
    how = {"lora": "*proj*", "lr": 1e-2, "steps": 80, "devices": 2}
    tuned = sl.fine_tune(tmp_path / "built", data, task="lm", output=tmp_path / "t", **how)
    assert sl.predict(tuned.folder, {"prompt": data["prompt"][:2]})["prediction"] == data["answer"][:2]

    prompt = tokenizer("<user>\ncat<end>\n<assistant>\n")["input_ids"]
    theirs = genai.Model(str(tuned.folder))
    generator = genai.Generator(theirs, genai.GeneratorParams(theirs))
    generator.append_tokens(prompt)
    while not generator.is_done():
        generator.generate_next_token()
    assert tokenizer.decode(generator.get_sequence(0)[len(prompt) :], skip_special_tokens=True) == "sat on the mat"
