import json
import unicodedata

import numpy as np
import pytest

from stageline import Error
from stageline.models.bert import squad_data as squad
from stageline.models.bert.data import Vocabulary

CONTEXT = "Zoë  visited 北京 (in 1999), then São Paulo. " + " ".join(f"w{n}" for n in range(60)) + " The end"
TRUTHS = {"a": "Zoë", "b": "北京", "c": "1999", "d": "São Paulo", "e": "w30 w31 w32", "f": "The end"}
VOCABULARY = Vocabulary.train([CONTEXT, "which one? " * 2], 80)


def question(name, text, **changes):
    answers = [{"text": text, "answer_start": CONTEXT.find(text)}]
    return {"id": name, "question": "Which one?", "answers": answers} | changes


@pytest.fixture
def read(tmp_path):
    def write_and_read(questions):
        content = {"data": [{"paragraphs": [{"context": CONTEXT, "qas": questions}]}]}
        (tmp_path / "dev.json").write_text(json.dumps(content, ensure_ascii=False), encoding="utf-8-sig")
        return squad.read_examples(tmp_path / "dev.json")

    return write_and_read


def oracle(features):
    peaks = 10 * np.eye(features.arrays["input_ids"].shape[1])
    return peaks[features.arrays["start_labels"]], peaks[features.arrays["end_labels"]]


@pytest.mark.parametrize(("length", "stride"), [(32, 4), (48, 16), (384, None)])
def test_the_labels_decode_to_the_answers_as_written(read, length, stride):
    features = squad.features(read([question(*truth) for truth in TRUTHS.items()]), VOCABULARY, length, stride)
    assert squad.best_answers(squad.decode(features, *oracle(features))) == TRUTHS


@pytest.mark.parametrize("stride", [5, 1000])
def test_windows_show_the_whole_context(read, stride):
    features = squad.features(read([question("e", TRUTHS["e"])]), VOCABULARY, 32, stride, max_question=2)
    context, answer, central = VOCABULARY.encode(CONTEXT), VOCABULARY.encode(TRUTHS["e"]), []
    assert all(values.dtype == np.int64 for values in features.arrays.values())
    for row, window in enumerate(features.windows):
        ids, types, mask, start, end = (values[row].tolist() for values in features.arrays.values())
        shown = context[row * min(stride, 27) :][:27]
        padding = [0] * (27 - len(shown))
        assert ids == [2, *VOCABULARY.encode("which one"), 3, *shown, 3, *padding]
        assert types == [0] * 4 + [1] * (len(shown) + 1) + padding and mask == [1] * (len(shown) + 5) + padding
        holds = any(shown[n : n + len(answer)] == answer for n in range(27))
        assert ids[start : end + 1] == answer if holds else start == end == 0
        central += np.array(shown)[window.central].tolist()
    assert central == context


def test_decoding_keeps_only_valid_spans_and_ranks_them(tmp_path):
    vocabulary = Vocabulary.train(["a b c d e q"], 20)
    features = squad.features([squad.Example("x", "q", "A b c d e")], vocabulary, 10)
    #          CLS q SEP  A  b   c  d   e SEP pad
    starts = [[9, 9, 9, 1, 0, -9, 4, -9, 9, 9]]
    ends = [[9, 9, 9, -9, 3, 2, -2, -9, 9, 9]]
    candidates = squad.decode(features, starts, ends, n_best=3, max_answer=2)
    assert [candidate.text for candidate in candidates["x"]] == ["A b", "b", "d"]
    odds = np.exp([4, 3, 2])
    assert [candidate.probability for candidate in candidates["x"]] == pytest.approx(odds / odds.sum())

    squad.write_predictions(candidates, tmp_path / "out")
    assert json.loads((tmp_path / "out/predictions.json").read_text()) == {"x": "A b"}
    best = json.loads((tmp_path / "out/nbest_predictions.json").read_text())["x"][0]
    assert best == {"text": "A b", "probability": pytest.approx(0.665241), "start_logit": 1, "end_logit": 3}
    with pytest.raises(Error, match=r"shape \[1, 9\]"):
        squad.decode(features, np.zeros((1, 9)), ends)
    with pytest.raises(Error, match="not all finite"):
        squad.decode(features, starts, np.full((1, 10), np.nan))


def test_unanswerable_and_unlabelled_questions(read):
    none = question("none", "", answers=[], is_impossible=True)
    examples = read([question("c", "1999", is_impossible="False"), none, {"id": 7, "question": "Which?"}])
    features = squad.features(examples, VOCABULARY, 32, 8)
    answers = squad.best_answers(squad.decode(features, *oracle(features)))
    assert answers == {"c": "1999", "none": "", "7": ""}
    assert squad.score(examples, answers) == {"exact_match": 100, "f1": 100}
    assert squad.score(examples, answers | {"none": "Zoë"}) == {"exact_match": 50, "f1": 50}
    with pytest.raises(Error, match="answer to score against"):
        squad.score(examples[2:], answers)


def test_an_empty_context_has_an_empty_answer():
    features = squad.features([squad.Example("x", "", " ")], VOCABULARY, 16)
    assert squad.best_answers(squad.decode(features, *oracle(features))) == {"x": ""}


@pytest.mark.parametrize("start", [0, "45", 44.0, -1])
def test_a_drifted_offset_finds_the_nearest_occurrence(read, start):
    (example,) = read([question("x", "", answers=[{"text": "W1 ", "answer_start": start}])])
    assert example.answers[0].start == CONTEXT.index("w1")


@pytest.mark.parametrize(
    ("questions", "message"),
    [
        ([], "holds no questions"),
        ([{"id": "a"}], r"dev.json: \$.data\[0\].paragraphs\[0\].qas\[0\] has no field 'question'"),
        (["text"], "must be an object"),
        ([question("a", "Zoë", question=None)], "question must be a string, not null"),
        ([question("a", "Lisbon")], "'Lisbon' is not in its context"),
        ([question("a", "Zoë")] * 2, r"qas\[1\] has the id 'a'"),
        ([question("a", "", answers=[{"text": "Zoë", "answer_start": "x"}])], "whole number"),
    ],
)
def test_bad_files(read, questions, message):
    with pytest.raises(Error, match=message):
        read(questions)


@pytest.mark.parametrize(
    ("prediction", "truths", "exact", "f1"),
    [
        ("The  Eiffel Tower!", ["eiffel tower"], 100, 100),
        ("U.S.", ["America", "US"], 100, 100),
        ("red red fox", ["red dog", "red fox jumps high"], 0, 400 / 7),
        ("theatre", ["atre"], 0, 0),
        ("a–b", ["b"], 0, 0),  # only ASCII punctuation is removed
        ("the", ["an"], 100, 0),
        (None, ["fox"], 0, 0),
    ],
)
def test_scores_follow_the_official_definition(prediction, truths, exact, f1):
    example = squad.Example("x", "", "", tuple(squad.Answer(text, 0, 0) for text in truths))
    scores = squad.score([example], {} if prediction is None else {"x": prediction})
    assert scores == pytest.approx({"exact_match": exact, "f1": f1})


@pytest.mark.slow
@pytest.mark.parametrize("length", [128, 384])
def test_xquad_with_oracle_logits(shared, length):
    examples = squad.read_examples(shared("squad/xquad.en.json"))
    features = squad.features(examples, Vocabulary.train({example.context for example in examples}, 8000), length)
    scores = squad.score(examples, squad.best_answers(squad.decode(features, *oracle(features), max_answer=64)))
    assert len(examples) == 1190 and scores["exact_match"] > 99.5 and scores["f1"] > 99.7


def test_decomposed_accents_give_the_same_questions(tmp_path):
    def read(form):
        context = unicodedata.normalize(form, "é" * 9 + " Zoë, Zoë")
        answer = {"text": context[-4:].strip(), "answer_start": context.index("Z")}
        asked = {"id": 1, "question": context, "is_impossible": "False", "answers": [answer]}
        (tmp_path / form).write_text(json.dumps({"data": [{"paragraphs": [{"context": context, "qas": [asked]}]}]}))
        return squad.read_examples(tmp_path / form)

    assert read("NFD") == read("NFC") and read("NFD")[0].answers == (("Zoë", 10, 13),)
