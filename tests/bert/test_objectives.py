"""What is masked and how text is cut, with other choices than those of BERT's paper."""

import numpy as np
import pyarrow
import pytest
from bert.corpora import SMALL
from language.relatives import unpacked
from pyarrow import parquet

from stageline.models import bert
from stageline.models.bert.data import Objective, Vocabulary, open_dataset

VOCABULARY = Vocabulary(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", ".", "a", "b", "c", "##x", "##y"])
DOCUMENTS = [" ".join(np.random.default_rng(n).choice(["a", "bx", "cxy", "b."], 4 + n % 20)) for n in range(300)]


def epoch(folder, **objective):
    """Its rows, with the hidden tokens put back, and which those were."""
    parquet.write_table(pyarrow.table({"text": DOCUMENTS}), folder / "a.parquet")
    data = open_dataset(folder / "a.parquet", vocabulary=VOCABULARY, objective=Objective(**objective))
    rows = data.rows(0, data.rows_per_epoch)
    owners, slots = np.nonzero(rows["mlm_labels"] >= 0)
    where, hidden = (owners, rows["mlm_positions"][owners, slots]), np.zeros(rows["input_ids"].shape, bool)
    rows["input_ids"][where], hidden[where] = rows["mlm_labels"][owners, slots], True
    return rows, hidden


def test_whole_documents_are_packed_with_no_partner(tmp_path):
    rows, hidden = epoch(tmp_path, mask_rate=0.4, next_sentence=False, whole_documents=True)
    found = sorted(ids.tolist() for ids in unpacked(rows, "input_ids", "sequence_ids"))
    assert found == sorted([2, *VOCABULARY.encode(text), 3] for text in DOCUMENTS)
    assert hidden.sum() / (rows["sequence_ids"] > 0).sum() == pytest.approx(0.4, abs=0.01)


def test_the_pieces_of_a_word_are_hidden_together(tmp_path):
    rows, hidden = epoch(tmp_path, mask_rate=0.3, whole_words=True, next_sentence=False)
    continues = rows["input_ids"][:, 1:] >= 9
    assert (hidden[:, 1:] == hidden[:, :-1])[continues].all()
    assert hidden.sum() / (rows["sequence_ids"] > 0).sum() == pytest.approx(0.3, abs=0.02)


@pytest.mark.slow
@pytest.mark.timeout(300)
def test_a_run_on_weighted_tables_has_no_loss_for_next_sentences(tmp_path):
    parquet.write_table(pyarrow.table({"body": DOCUMENTS}), tmp_path / "a.parquet")
    (tmp_path / "b.csv").write_text("id,body\n" + "".join(f"{n},{text}\n" for n, text in enumerate(DOCUMENTS)))
    settings = {"input_weights": [3, 1], "text_column": "body", "nsp": False, "whole_word_masking": True}
    files = [tmp_path / "a.parquet", tmp_path / "b.csv"]
    before, after = bert.pretrain(files, output=tmp_path / "run", steps=20, **settings, **SMALL).validations.values()
    assert after["loss"] == after["mlm_loss"] < before["mlm_loss"]
    assert "nsp" not in bert.load(tmp_path / "run").heads
