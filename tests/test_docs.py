"""The manual's examples run as they are printed, and its links and commands exist."""

import argparse
import re
import shlex
from pathlib import Path

import numpy as np
import onnx
import pytest
from bert.corpora import write_corpus, write_squad

import stageline as sl
from stageline.cli import main

ROOT = Path(__file__).parents[1]
PAGES = {page.name: page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))}
SLOW = ("layers.md", "poptorch.md", "bert-weights.md", "tasks.md")


def blocks(name, language):
    return re.findall(rf"```{language}\n(.*?)```", PAGES[name].read_text(), re.DOTALL)


def commands(name):
    """The arguments of each line of shell that calls us."""
    lines = "".join(blocks(name, "sh")).replace("\\\n", " ").splitlines()
    found = (shlex.split(line, comments=True) for line in lines)
    return [words[words.index("stageline") + 1 :] for words in found if "stageline" in words]


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=[pytest.mark.slow] * (x in SLOW)) for x in PAGES if blocks(x, "python")]
)
def test_examples_run(name, hub):
    write_corpus(Path("corpus.txt"))
    write_squad(Path("dev-v1.1.json"), paragraphs=4)
    for model in re.findall(r'(?:load|fine_tune)\("([\w-]+/[\w-]+)"', "".join(blocks(name, "python"))):
        hub(model)
    names = {}
    for example in blocks(name, "python"):
        exec(example, names)


@pytest.mark.parametrize("name", [name for name in PAGES if commands(name)])
def test_commands_have_the_flags_that_are_shown(name, monkeypatch):
    class Parsed(Exception):
        pass

    def parse_only(parser, words, parse=argparse.ArgumentParser.parse_known_intermixed_args):
        assert parse(parser, words)[1] == []
        raise Parsed

    monkeypatch.setattr(argparse.ArgumentParser, "parse_known_intermixed_args", parse_only)
    for arguments in commands(name):
        with pytest.raises(Parsed):
            main(arguments)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["README.md", "onnx.md", "planning.md"])
def test_commands_on_a_users_file_run(name):
    b = sl.Builder()
    x = b.input("x", "float32", ["batch", 8])
    for number in range(4):
        w = b.weight(f"layer{number}.query.weight", np.eye(8, dtype="float32"))
        x = b.op.Tanh(b.op.MatMul(x, w, name=f"/layer{number}/query/MatMul"))
    loss = b.op.SoftmaxCrossEntropyLoss(x, b.input("labels", "int64", ["batch"]), name="loss")
    onnx.save(b.model([loss, x]), "model.onnx")
    np.savez("data.npz", x=np.random.default_rng(0).normal(size=(64, 8)), labels=np.arange(64) % 8)
    chosen = [arguments for arguments in commands(name) if arguments[1:2] in (["model.onnx"], ["tuned.onnx"])]
    assert chosen and [arguments for arguments in chosen if main(arguments)] == []


@pytest.mark.parametrize("name", PAGES)
def test_links_lead_somewhere(name):
    def exists(file, heading):
        target = PAGES[name].parent / file if file else PAGES[name]
        headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if heading else []
        return heading in [re.sub(r"[^\w -]", "", x.lower()).replace(" ", "-") for x in headings] or (
            target.exists() and not heading
        )

    links = re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", PAGES[name].read_text())
    assert [link for link in links if not exists(*link)] == []
