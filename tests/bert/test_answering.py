import json

import pytest
from bert.corpora import SMALL, write_squad

import stageline as sl
from stageline.cli import main
from stageline.models import bert


def scores(result):
    return [numbers["f1"] for numbers in result.validations.values()]


@pytest.mark.slow
def test_fine_tuning_then_predicting(tmp_path, capsys):
    data = write_squad(tmp_path / "train.json")
    result = bert.squad(data, output=tmp_path / "run", steps=40, lr=0.01, held_out=0.2, devices=2, **SMALL)
    before, after = scores(result)
    assert before < 50 and after > 95

    questions = write_squad(tmp_path / "test.json", 5, answers=False)
    words = [questions, "--weights", result.model, "--no-training", "--sequence-length", 48, "-o", tmp_path / "answers"]
    assert main(["bert", "squad", *map(str, words)]) == 0
    assert "no answers to score" in capsys.readouterr().out
    paragraphs = json.loads(data.read_text())["data"][0]["paragraphs"][:5]
    expected = {question["id"]: question["answers"][0]["text"] for each in paragraphs for question in each["qas"]}
    assert json.loads((tmp_path / "answers" / "predictions.json").read_text()) == expected


def test_what_cannot_work_is_refused(tmp_path):
    with pytest.raises(sl.Error, match="no answer to train on"):
        bert.squad(write_squad(tmp_path / "test.json", answers=False), output=tmp_path / "a")
    with pytest.raises(sl.Error, match="have a SQuAD head"):
        bert.squad(write_squad(tmp_path / "train.json"), output=tmp_path / "b", no_training=True)


@pytest.mark.slow
@pytest.mark.hub
def test_fine_tuning_a_real_bert_on_part_of_xquad_raises_f1_on_the_rest(shared, hub, tmp_path):
    options = {"sequence_length": 192, "held_out": 0.2, "epochs": 2, "accumulation": 2, "no_model_save": True}
    weights = hub("google/bert_uncased_L-2_H-128_A-2")
    before, after = scores(bert.squad(shared("squad/xquad.en.json"), weights=weights, output=tmp_path, **options))
    assert after > before + 3
