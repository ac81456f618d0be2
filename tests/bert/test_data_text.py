"""From text to rows. Each word of the corpus occurs once, so a token's id says where it came from."""

import gzip
import json
from itertools import pairwise

import numpy as np
import pytest

from stageline import Error
from stageline.models.bert.data import (
    Vocabulary,
    dataset,
    generated,
    open_dataset,
    preparation,
    prepare,
    prepare_documents,
    read_texts,
)
from stageline.models.bert.data.opening import input_kind

WORDS = range(5, 30_005)
VOCABULARY = Vocabulary(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *(f"w{n}" for n in WORDS)])
CLS, SEP, MASK = 2, 3, 4


def make_documents():
    rng, documents, word = np.random.default_rng(0), [], WORDS.start
    while word < WORDS.stop:
        documents.append([])
        for length in rng.choice([1, 3, 5, 8, 13, 90], rng.integers(1, 9), p=[0.1, 0.2, 0.3, 0.2, 0.18, 0.02]):
            documents[-1].append(" ".join(f"w{n}" for n in range(word, min(word + length, WORDS.stop))))
            word += length
    return documents


DOCUMENTS = make_documents()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("prepared")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(preparation, "_SHARD_TOKENS", 7000)
        prepare_documents(DOCUMENTS, folder, VOCABULARY)
    return folder


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(dataset, "_BLOCK_TOKENS", 0)
    monkeypatch.setattr(dataset, "_LEAST_BLOCK", 500)


def epoch(data, number=0):
    return data.rows(number * data.rows_per_epoch, data.rows_per_epoch)


def same(first, second):
    return first.keys() == second.keys() and all(np.array_equal(first[name], second[name]) for name in first)


def pairs(rows):
    """Each sequence's A, B and label, with the masking undone. The rows' layout is checked on the way."""
    found = []
    for row in (dict(zip(rows, values, strict=True)) for values in zip(*rows.values(), strict=True)):
        tokens, used = row["input_ids"].copy(), row["mlm_labels"] != -100
        tokens[row["mlm_positions"][used]] = row["mlm_labels"][used]
        assert not row["mlm_positions"][~used].any() and (row["mlm_labels"][used] > MASK).all()
        owners, labels = row.get("sequence_ids", row.get("attention_mask")), np.atleast_1d(row["nsp_labels"])
        start = 0
        for number in range(1, owners.max() + 1):
            own = slice(start, start + (owners == number).sum())
            sequence = tokens[own].tolist()
            middle = sequence.index(SEP)
            assert (owners[own] == number).all() and (sequence[0], sequence[-1]) == (CLS, SEP)
            assert row["token_type_ids"][own].tolist() == [int(n > middle) for n in range(len(sequence))]
            if "position_ids" in row:
                assert row["position_ids"][own].tolist() == list(range(len(sequence)))
                assert row["nsp_positions"][number - 1] == start
            found.append((sequence[1:middle], sequence[middle + 1 : -1], labels[number - 1]))
            start = own.stop
        assert not tokens[start:].any() and not owners[start:].any() and (labels[owners.max() :] == -100).all()
    return found


def words_in(rows):
    return sorted(word for a, b, _ in pairs(rows) for word in a + b)


@pytest.mark.parametrize(
    "options",
    [{}, {"packed": False}, {"shuffle": False}, {"sequence_length": 8}, {"sequence_length": 128, "max_per_pack": 9}],
)
@pytest.mark.sampled
def test_every_epoch_holds_every_word_once(folder, options):
    data = open_dataset(folder, **{"sequence_length": 32} | options)
    for number in 0, 7:
        rows = epoch(data, number)
        assert words_in(rows) == list(WORDS)
        assert all(values.dtype == np.int64 for values in rows.values())
        assert rows["input_ids"].shape == (data.rows_per_epoch, data.sequence_length)
        assert rows["mlm_labels"].shape[1] == data.predictions <= 0.15 * data.sequence_length + data.max_per_pack
        assert rows["nsp_labels"].shape[1:] == ((data.max_per_pack,) if data.packed else ())
        assert data.efficiency == pytest.approx((rows["input_ids"] != 0).mean())
        assert data.sequences_per_row == pytest.approx(len(pairs(rows)) / data.rows_per_epoch)


def test_next_sentence_labels_tell_the_truth(folder):
    found = pairs(epoch(open_dataset(folder, sequence_length=48)))
    home = {int(word[1:]): n for n, lines in enumerate(DOCUMENTS) for word in " ".join(lines).split()}
    assert all(label == (b[0] != a[-1] + 1) for a, b, label in found)
    assert np.mean([label for _, _, label in found]) == pytest.approx(0.5, abs=0.01)
    assert all(home[a[-1]] != home[b[-1]] for a, b, label in found if label)
    openings = {int(line.split()[0][1:]) for lines in DOCUMENTS for line in lines if line}
    for wanted in 0, 1:
        assert np.mean([b[0] in openings for _, b, label in found if label == wanted]) > 0.65


def test_masks_follow_the_recipe_and_are_fresh(folder):
    data = open_dataset(folder, sequence_length=64)
    rows = data.rows(0, 3 * data.rows_per_epoch)
    used = rows["mlm_labels"] != -100
    shown, labels = np.take_along_axis(rows["input_ids"], rows["mlm_positions"], 1)[used], rows["mlm_labels"][used]
    assert used.sum() / (rows["input_ids"] != 0).sum() == pytest.approx(0.15, abs=0.005)
    assert ((shown == MASK).mean(), (shown == labels).mean()) == pytest.approx((0.8, 0.1), abs=0.015)
    assert shown.min() >= MASK and (rows["input_ids"] == MASK).sum() == (shown == MASK).sum()
    assert len(set(labels)) > 0.8 * len(labels)
    assert open_dataset(folder, packed=False, mask_tokens=3).rows(0, 9)["mlm_labels"].shape == (9, 3)


@pytest.mark.slow
def test_a_row_depends_only_on_its_number(folder):
    data = open_dataset(folder, sequence_length=32)
    whole, other = data.rows(0, 3000), open_dataset(folder, sequence_length=32)
    for start, stop in reversed(list(pairwise([0, 1, 500, data.rows_per_epoch, 2222, 3000]))):
        assert same(other.rows(start, stop - start), {name: values[start:stop] for name, values in whole.items()})
    assert same(data.rows(10**15, 2), other.rows(10**15, 2))
    assert data.fingerprint == other.fingerprint
    changes = [{"seed": 1}, {"shuffle": False}, {"mask_tokens": 2}, {"max_per_pack": 7}, {"sequence_length": 33}]
    for change in [*changes, {"packed": False}]:
        changed = open_dataset(folder, **{"sequence_length": 32} | change)
        assert changed.fingerprint != data.fingerprint and not same(changed.rows(0, 3000), whole)


def test_held_out_text_is_apart_fixed_and_capped(folder):
    data = open_dataset(folder, sequence_length=32)
    train, held = data.split(0.1)
    assert sorted(words_in(epoch(train, 2)) + words_in(epoch(held))) == list(WORDS)
    assert held.sequences / data.sequences == pytest.approx(0.1, abs=0.01)
    assert (held.predictions, held.max_per_pack) == (train.predictions, train.max_per_pack)
    assert same(epoch(held), epoch(open_dataset(folder, sequence_length=32, seed=5).split(0.1)[1], 3))
    assert len({data.fingerprint, train.fingerprint, held.fingerprint}) == 3
    assert 40 <= data.split(0.5, most=50)[1].sequences <= 60
    with pytest.raises(Error, match="above 0 and below 1"):
        data.split(1)


def test_text_files_and_json_lines_agree(tmp_path):
    documents = [lines for lines in DOCUMENTS[:99] if len(lines) > 1]
    (tmp_path / "a b.txt").write_bytes("\r\n \r\n".join(map("\r\n".join, documents)).encode("utf-16"))
    lines = "".join(json.dumps({"body": "\n".join(lines)}) + "\n" for lines in documents)
    (tmp_path / "b.gz").write_bytes(gzip.compress(lines.encode()))
    prepare_documents(documents, tmp_path / "c", VOCABULARY)
    assert [input_kind(path) for path in sorted(tmp_path.iterdir())] == ["text", "text", "prepared"]
    opened = [open_dataset(path, vocabulary=VOCABULARY, field="body") for path in tmp_path.iterdir()]
    assert len({data.fingerprint for data in opened}) == 1


@pytest.mark.parametrize("separator", ["\n", " ", "\n\n"])
def test_text_without_documents_or_lines_is_kept_whole(tmp_path, separator):
    (tmp_path / "text").write_text(separator.join(f"w{n}" for n in WORDS))
    rows = epoch(open_dataset(tmp_path / "text", vocabulary=VOCABULARY))
    assert words_in(rows) == list(WORDS)
    assert np.mean([label for _, _, label in pairs(rows)]) == pytest.approx(0.5, abs=0.02)


def test_paragraphs_are_split_and_headings_open_a_document(tmp_path):
    text = ' \n = Title = \n \n Mr. J. Doe left, e.g. by car. "Why?" He knew .\n\n= Next =\n\n北区。力加。\n'
    (tmp_path / "text").write_text(text, encoding="utf-8")
    sentences = ["= Title =", "Mr. J. Doe left, e.g. by car.", '"Why?"', "He knew .", "= Next =", "北区。", "力加。"]
    assert list(read_texts(tmp_path / "text")) == sentences
    assert prepare(tmp_path / "text", tmp_path / "out", VOCABULARY).documents == 2
    assert prepare_documents(["w5 w6\nw7 w8\n\nw9 w10"], tmp_path / "wrapped", VOCABULARY).sentences == 2


def test_decomposed_accents_read_as_composed(tmp_path):
    (tmp_path / "text").write_text("cafe\u0301", encoding="utf-8")
    assert list(read_texts(tmp_path / "text")) == ["caf\xe9"]


def test_conversions_are_reused_until_the_text_changes_or_they_rot(tmp_path):
    def fingerprint():
        return open_dataset(tmp_path, vocabulary=VOCABULARY, work_folder=tmp_path / "work").fingerprint

    (tmp_path / "text").write_text("w5 w6 w7")
    first = fingerprint()
    (tokens,) = tmp_path.rglob("*.tokens")
    written = tokens.stat().st_mtime_ns
    assert fingerprint() == first and tokens.stat().st_mtime_ns == written
    tokens.write_bytes(b"rotten")
    assert fingerprint() == first
    (tmp_path / "text").write_text("w5 w6 w8 ")
    assert fingerprint() != first


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("00000.tokens", lambda data: data[:-2], r"00000.tokens ends at offset \d+"),
        ("00000.sentences", lambda data: b"\xff" + data[1:], "00000.sentences fails its checksum .* offset 0"),
        ("shards.json", lambda data: data.replace(b'"version": 1', b'"version": 2'), "format version 2"),
        ("shards.json", lambda data: data.replace(b"<u2", b"O"), "shards.json is damaged"),
        ("shards.json", lambda data: data[:50], "shards.json, line 1"),
        ("vocab.txt", lambda data: data + b"extra\n", "another vocabulary"),
    ],
)
def test_a_damaged_folder_is_refused(tmp_path, name, damage, message):
    prepare_documents(DOCUMENTS[:9], tmp_path, VOCABULARY)
    (tmp_path / name).write_bytes(damage((tmp_path / name).read_bytes()))
    with pytest.raises(Error, match=message):
        open_dataset(tmp_path)


def test_refusals_leave_nothing_behind(tmp_path, folder):
    (tmp_path / "blank").write_text("\n \n")
    (tmp_path / "bad").write_bytes(b"w5 w6\n" * 99 + b"\xff")
    for attempt, message in [
        (lambda: prepare(tmp_path / "blank", tmp_path / "out", VOCABULARY), "no text in .*blank"),
        (lambda: prepare(tmp_path / "bad", tmp_path / "out", VOCABULARY), "bad, line 100"),
        (lambda: prepare(tmp_path / "bad", folder, VOCABULARY), "already exists"),
        (lambda: open_dataset(tmp_path / "bad"), "needs a vocabulary"),
        (lambda: open_dataset([tmp_path / "bad", folder]), "of one kind"),
        (lambda: open_dataset(folder, vocab_size=100), "ids up to 30004"),
        (lambda: open_dataset(folder, vocabulary=Vocabulary(VOCABULARY.tokens[:9])), "another vocabulary"),
        (lambda: open_dataset(folder, sequence_length=4), "at least 8"),
        (lambda: generated(100, histogram=[0, 0]), "not all zero"),
    ]:
        with pytest.raises(Error, match=message):
            attempt()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["bad", "blank"]


def test_generated_lengths_follow_the_histogram():
    data = generated(50, sequence_length=64, histogram=[3, 0, 1, 0], sequences=2000)
    rows = epoch(data)
    lengths = [len(a) + len(b) + 3 for a, b, _ in pairs(rows)]
    assert set(lengths) == {16, 48} and lengths.count(48) == pytest.approx(500, abs=60)
    assert data.efficiency > 0.99 and rows["input_ids"].max() == data.largest_token == 49
    assert generated(50, packed=False).efficiency == 1


def test_wikipedias_lengths_pack_twice_as_densely(shared, monkeypatch):
    monkeypatch.undo()
    options = {"sequence_length": 512, "histogram": shared("histograms/wikipedia_512.txt")}
    assert generated(99, **options).efficiency > 1.96 * generated(99, packed=False, **options).efficiency


@pytest.mark.parametrize(
    ("name", "documents", "efficiency"), [("wikitext-2-valid", 560, 0.97), ("sample_text", 3, 0.8)]
)
@pytest.mark.sampled
def test_real_text(shared, tmp_path, name, documents, efficiency):
    path = shared(f"text/{name}.txt")
    vocabulary = Vocabulary.train(read_texts(path), 2000)
    assert prepare(path, tmp_path, vocabulary).documents == pytest.approx(documents, rel=0.1)
    data = open_dataset(tmp_path)
    assert words_in(epoch(data)) == sorted(vocabulary.encode(path.read_text(encoding="utf-8")))
    assert data.efficiency > efficiency
