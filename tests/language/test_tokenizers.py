"""Tokenizers' files as people have them."""

import json

import pytest
import tokenizers
import transformers

import stageline as sl
from stageline.data.tokenizer import Tokenizer
from stageline.models import gpt

TEXT = "The café sells crème brûlée in 北京."
LEARNT = Tokenizer.learn([TEXT] * 2, 300, "<|endoftext|>")


@pytest.fixture
def folders(tmp_path):
    LEARNT.save(tmp_path / "one")
    (tmp_path / "two").mkdir()
    tokenizers.Tokenizer.from_file(str(tmp_path / "one" / "tokenizer.json")).model.save(str(tmp_path / "two"))
    return tmp_path / "one", tmp_path / "two"


@pytest.mark.parametrize(("encoding", "end"), [("utf-8-sig", "\r\n"), ("utf-16", " \r\n\r\n"), ("utf-8", "\r")])
def test_every_saved_form_gives_the_same_tokens_and_is_copied_as_utf8(folders, encoding, end):
    for folder in folders:
        for path in folder.iterdir():
            path.write_bytes(path.read_text().replace("\n", end).encode(encoding))
        tokenizer = Tokenizer.load(folder)
        assert tokenizer.encode([TEXT]) == LEARNT.encode([TEXT])
        assert all(content.decode()[0] in "{#" for content in tokenizer.files.values())


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("merges.txt", "#version: 0.2\na b c\n", "merges.txt, line 2: expected two tokens"),
        ("merges.txt", "", "merges.txt holds no merges"),
        ("merges.txt", "not known\n", "two is not a tokenizer"),
        ("vocab.json", "{\n,", "vocab.json, line 2"),
        ("vocab.json", "version https://git-lfs.github.com/spec/v1\n", "vocab.json is a Git LFS pointer"),
    ],
)
def test_a_bad_file_is_named(folders, name, content, message):
    (folders[1] / name).write_text(content)
    with pytest.raises(sl.Error, match=message):
        Tokenizer.load(folders[1])


def test_a_tokenizer_that_fails_only_on_some_text(tmp_path):
    model = {"type": "WordLevel", "vocab": {"</s>": 0, "a": 1}, "unk_token": "absent"}
    (tmp_path / "tokenizer.json").write_text(json.dumps({"model": model}))
    assert Tokenizer.load(tmp_path).encode(["a"]) == [[1]]
    with pytest.raises(sl.Error, match="cannot encode"):
        Tokenizer.load(tmp_path).encode(["b"])


@pytest.mark.parametrize("blank", ["\n", " \t\n", " "], ids=repr)
def test_a_long_run_of_white_space_is_prepared_as_the_whole_text_is(folders, blank):
    text = f"{blank * 3}The café{blank * 20_000}sells \n\n crème"
    folders[0].with_name("text.txt").write_text(text)
    file = gpt.prepare(folders[0].with_name("text.txt"), folders[0].with_name("tokens"), folders[0])
    whole = tokenizers.Tokenizer.from_file(str(folders[0] / "tokenizer.json")).encode(text).ids
    assert file.read(0, file.tokens).tolist() == [*whole, LEARNT.end]


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_space_goes_before_a_document_and_not_before_each_of_its_lines(folders, tmp_path):
    theirs = transformers.GPT2Tokenizer.from_pretrained(folders[1], add_prefix_space=True)
    theirs.save_pretrained(tmp_path / "spaced")
    text = "The café\nsells<|endoftext|>crème\n\n\tbrûlée"
    (tmp_path / "text.txt").write_text(text)
    file = gpt.prepare(tmp_path / "text.txt", tmp_path / "tokens", tmp_path / "spaced")
    assert file.read(0, file.tokens).tolist() == [*theirs.encode(text), theirs.eos_token_id]


def test_settings_that_only_the_config_has_are_named(folders):
    (folders[1] / "tokenizer_config.json").write_text(json.dumps({"add_prefix_space": True}))
    (folders[1] / "added_tokens.json").write_text(json.dumps({"<sep>": LEARNT.size}))
    with pytest.warns(UserWarning, match="the added tokens '<sep>' and add_prefix_space"):
        Tokenizer.load(folders[1])
