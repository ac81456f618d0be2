import json
import os
import subprocess
import sys
from pydoc_data.topics import topics

import pytest

from stageline import Error
from stageline.models.bert.data import Vocabulary

SPECIAL = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
AWKWARD = [
    "The Café's naïve [MASK], isn't it?[SEP]x [mask]",
    "力加勝北区 ᴵᴺᵀᵃ ছজট İstanbul ΟΔΟΣ 😀",
    "tab\there\x00 zero\u200bwidth\xa0space \ufffd",
    "a" * 100 + " " + "a" * 101,
    "",
    topics["assert"],
]


def assert_tokenises_as_transformers(vocabulary):
    from transformers import BertTokenizer

    ids = {token: number for number, token in enumerate(vocabulary.tokens)}
    oracle = BertTokenizer(vocab=ids, do_lower_case=vocabulary.lower_case)
    for text in AWKWARD:
        assert vocabulary.encode(text) == oracle.encode(text, add_special_tokens=False)


@pytest.mark.parametrize("lower_case", [True, False])
def test_a_trained_vocabulary_covers_its_text_and_survives_saving(tmp_path, lower_case):
    vocabulary = Vocabulary.train(topics.values(), 1000, lower_case)
    assert len(set(vocabulary.tokens)) == len(vocabulary) == 1000
    assert len(vocabulary.encode("the statement")) == 2
    assert vocabulary.unk not in vocabulary.encode(topics["specialnames"])
    assert_tokenises_as_transformers(vocabulary)
    vocabulary.save(tmp_path / "vocab.txt")
    loaded = Vocabulary.load(tmp_path)
    assert (loaded.tokens, loaded.lower_case) == (vocabulary.tokens, lower_case)


def test_training_merges_the_commonest_pair_first():
    learnt = Vocabulary.train(["ab ab ab cd cd ef abd abd"], 100).tokens
    assert learnt[5:] == ("##b", "a", "##d", "c", "##f", "e", "ab", "abd", "cd")


@pytest.mark.slow
def test_training_does_not_depend_on_hash_order():
    script = (
        "from pydoc_data.topics import topics; from stageline.models.bert.data import Vocabulary;"
        "print(Vocabulary.train(topics.values(), 3000).fingerprint)"
    )
    other = subprocess.check_output([sys.executable, "-c", script], env=os.environ | {"PYTHONHASHSEED": "7"}, text=True)
    assert other.strip() == Vocabulary.train(reversed(topics.values()), 3000).fingerprint


def test_special_tokens_in_a_corpus_are_text():
    vocabulary = Vocabulary([*SPECIAL, "[", "]", "sep"])
    assert vocabulary.encode("[SEP]") == [3]
    assert vocabulary.encode_plain(["[SEP] \ud83d"])[0].ids == [5, 7, 6]


def test_a_vocabulary_saved_on_windows(tmp_path):
    tokens = ["a", *SPECIAL, "\u2028", "é"]
    (tmp_path / "vocab.txt").write_bytes((" \r\n".join(tokens) + "\r\n\r\n").encode("utf-16"))
    vocabulary = Vocabulary.load(tmp_path / "vocab.txt")
    assert list(vocabulary.tokens) == tokens
    assert (vocabulary.pad, vocabulary.unk, vocabulary.cls, vocabulary.sep, vocabulary.mask) == (1, 2, 3, 4, 5)


def test_a_tokenizer_json_says_whether_it_lower_cases(tmp_path):
    ids = {"a": 5} | {token: number for number, token in enumerate(SPECIAL)}
    content = {"normalizer": {"lowercase": False}, "model": {"type": "WordPiece", "vocab": ids}}
    (tmp_path / "tokenizer.json").write_text(json.dumps(content))
    assert Vocabulary.load(tmp_path).encode("a A") == [5, 1]
    assert Vocabulary.load(tmp_path, lower_case=True).encode("a A") == [5, 5]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("vocab.txt", "[PAD]\n[UNK]\n[CLS]\n[SEP]\na", r"vocab.txt: .*needs the tokens '\[MASK\]'"),
        ("vocab.txt", "[PAD]\n\n[UNK]", "line 2: expected one token, not a blank line"),
        ("vocab.txt", "[PAD]\t0", "line 1: expected one token"),
        ("tokenizer.json", '{"model": {"type": "BPE", "vocab": {}}}', "not the tokenizer.json of a WordPiece"),
        ("tokenizer.json", '{"model": {"vocab": {"a": 1}}}', "not the numbers 0 to 0"),
    ],
)
def test_bad_vocabularies(tmp_path, name, content, message):
    (tmp_path / name).write_text(content)
    with pytest.raises(Error, match=message):
        Vocabulary.load(tmp_path / name)


@pytest.mark.hub
@pytest.mark.parametrize(("model", "lower_case"), [("bert-base-uncased", True), ("bert-base-cased", False)])
@pytest.mark.sampled
def test_googles_vocabularies(model, lower_case):
    from huggingface_hub import hf_hub_download

    try:
        paths = [hf_hub_download(f"google-bert/{model}", name) for name in ("vocab.txt", "tokenizer.json")]
    except Exception as error:
        pytest.skip(f"the hub cannot be reached: {error}")
    vocabulary, from_json = map(Vocabulary.load, paths)
    assert (vocabulary.lower_case, vocabulary.mask) == (lower_case, 103)
    assert vocabulary.fingerprint == from_json.fingerprint
    assert_tokenises_as_transformers(vocabulary)
