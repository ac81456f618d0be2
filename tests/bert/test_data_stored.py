"""Stored examples. The tests write the same sequences in each of the four formats, and expect them all back."""

import gzip
from typing import NamedTuple

import numpy as np
import pytest
from data import wire

from stageline import Error
from stageline.models.bert.data import open_dataset
from stageline.models.bert.data.opening import input_kind

S, M, D = 32, 5, 3
P = M + D - 1


class Sequence(NamedTuple):
    tokens: tuple
    segments: tuple
    labels: tuple  # of (position, id)
    random_next: int


def make_packs(count=30):
    rng = np.random.default_rng(0)

    def sequence(length):
        middle = int(rng.integers(2, length - 2))
        tokens = [101, *rng.integers(200, 1000, length - 2).tolist(), 102]
        predicted = sorted(rng.choice(np.arange(1, length - 1), 1 + length // 8, replace=False).tolist())
        labels = tuple((position, int(rng.integers(200, 1000))) for position in predicted)
        return Sequence(tuple(tokens), tuple(int(n > middle) for n in range(length)), labels, int(rng.integers(2)))

    return [[sequence(n) for n in [(S,), (9, 20), (8, 16, 8), (6,)][index % 4]] for index in range(count)]


PACKS = make_packs()
SEQUENCES = [sequence for sequences in PACKS for sequence in sequences]


def padded(values, width, filler=0):
    return [*values, *[filler] * (width - len(values))]


def record(**features):
    """Arrays hold floats, and lists integers."""
    typed = {name: np.array(x, "f" if isinstance(x, np.ndarray) else np.int64) for name, x in features.items()}
    return wire.record(wire.example(typed))


def google_record(sequence, **changes):
    positions, ids = zip(*sequence.labels, strict=True)
    features = {
        "input_ids": padded(sequence.tokens, S),
        "input_mask": padded([1] * len(sequence.tokens), S),
        "segment_ids": padded(sequence.segments, S),
        "masked_lm_positions": padded(positions, M),
        "masked_lm_ids": padded(ids, M),
        "masked_lm_weights": np.array(padded([1] * len(ids), M)),
        "next_sentence_labels": [sequence.random_next],
    }
    return record(**features | changes)


def slots_of(sequence, owner):
    """For each token: its id, owner, segment, position and label."""
    labels = dict(sequence.labels)
    return [(token, owner, sequence.segments[n], n, labels.get(n, 0)) for n, token in enumerate(sequence.tokens)]


def packed_slots(sequences, masked_first):
    slots = [slot for owner, sequence in enumerate(sequences, 1) for slot in slots_of(sequence, owner)]
    body = sorted((slot for slot in slots if slot[3]), key=lambda slot: masked_first and not slot[4])
    row = padded(body, S - len(sequences), (0,) * 5) + [slot for slot in slots if not slot[3]][::-1]
    nsp = padded([sequence.random_next for sequence in sequences], D)[::-1], padded([1] * len(sequences), D)[::-1]
    return *map(list, zip(*row, strict=True)), *nsp


def packed_record(sequences):
    tokens, owners, segments, positions, labels, random_next, present = packed_slots(sequences, masked_first=False)
    predicted = [slot for slot in range(S) if labels[slot]]
    return record(
        packed_input_ids=tokens,
        packed_input_mask=owners,
        packed_segment_ids=segments,
        packed_position_ids=positions,
        packed_masked_lm_positions=padded(predicted, P),
        packed_masked_lm_ids=padded([labels[slot] for slot in predicted], P),
        packed_masked_lm_mask=np.array(padded([owners[slot] for slot in predicted], P)),
        packed_next_sentence_labels=random_next,
        packed_next_sentence_mask=np.array(present),
    )


def packed_row(sequences):
    tokens, owners, segments, positions, labels, random_next, present = packed_slots(sequences, masked_first=True)
    weights = [owners[slot] if labels[slot] else 0 for slot in range(P)]
    return np.array(tokens + owners + segments + positions + labels[:P] + weights + random_next + present, "<i4")


def unpacked_row(sequence):
    slots, padding = slots_of(sequence, 1), (0, 0, 0, 384, 0)
    row = padded([slot for slot in slots if slot[4]], M, padding) + [slot for slot in slots if not slot[4]]
    tokens, _, segments, positions, labels = zip(*padded(row, S, padding), strict=True)
    ends = len(sequence.labels), len(row)
    return np.array([*tokens, *positions, *segments, *ends, *labels[:M], sequence.random_next], "<i4")


FORMATS = {
    "google": [google_record(sequence) for sequence in SEQUENCES],
    "packed records": [packed_record(sequences) for sequences in PACKS],
    "binary": [unpacked_row(sequence).tobytes() for sequence in SEQUENCES],
    "packed binary": [packed_row(sequences).tobytes() for sequences in PACKS],
}


def sequences_in(data, epoch=0):
    rows, found = data.rows(epoch * data.rows_per_epoch, data.rows_per_epoch), []
    for row, owners in enumerate(rows["sequence_ids" if data.packed else "attention_mask"]):
        for number in range(1, owners.max() + 1):
            (at,) = (owners == number).nonzero()
            predictions = zip(rows["mlm_positions"][row], rows["mlm_labels"][row], strict=True)
            labels = tuple((place - at[0], label) for place, label in predictions if label != -100 and place in at)
            random_next = np.atleast_1d(rows["nsp_labels"][row])[number - 1]
            tokens, segments = tuple(rows["input_ids"][row, at]), tuple(rows["token_type_ids"][row, at])
            found.append(Sequence(tokens, segments, labels, random_next))
    return found


@pytest.fixture
def file(tmp_path):
    def write(rows, name="data"):
        (tmp_path / name).write_bytes(b"".join(rows))
        return tmp_path / name

    return write


@pytest.mark.parametrize("options", [{}, {"packed": False}, {"max_per_pack": 5, "mask_tokens": M}])
@pytest.mark.parametrize("name", FORMATS)
def test_each_format_gives_back_every_sequence(file, name, options):
    path = file(FORMATS[name])
    assert input_kind(path) == ("binary" if "binary" in name else "tfrecord")
    data = open_dataset(path, sequence_length=S, **options)
    assert sorted(sequences_in(data)) == sorted(sequences_in(data, epoch=4)) == sorted(SEQUENCES)
    assert data.largest_token == max(max(*s.tokens, *dict(s.labels).values()) for s in SEQUENCES)
    assert data.rows_per_epoch <= (len(PACKS) if data.packed else len(SEQUENCES))


def test_records_know_their_length_and_fit_longer_rows(file):
    path = file([gzip.compress(b"".join(FORMATS["google"]))])
    assert open_dataset(path).sequence_length == S
    assert sorted(sequences_in(open_dataset(path, sequence_length=100, mask_tokens=1))) == sorted(SEQUENCES)
    with pytest.raises(Error, match="sequences of 32 tokens, but the sequence length is 16"):
        open_dataset(path, sequence_length=16)


def test_each_epoch_reads_the_next_part_of_every_file(file):
    paths = [file(FORMATS["binary"][:12], "a"), file(FORMATS["binary"][12:18], "b")]
    data = open_dataset(paths, sequence_length=S, packed=False, shuffle=False, duplication_factor=3)
    for epoch, part in enumerate([0, 1, 2, 0]):
        assert sequences_in(data, epoch) == SEQUENCES[4 * part :][:4] + SEQUENCES[12 + 2 * part :][:2]
    shuffled = open_dataset(paths, sequence_length=S, packed=False, duplication_factor=3)
    assert sorted(sequences_in(shuffled, 4)) == sorted(sequences_in(data, 1))


def test_ids_beyond_the_vocabulary_become_unknown(file):
    with pytest.warns(UserWarning, match=r"become \[UNK\]"):
        data = open_dataset(file(FORMATS["binary"]), sequence_length=S, vocab_size=600, packed=False, shuffle=False)
    for found, stored in zip(sequences_in(data), SEQUENCES, strict=True):
        assert found.tokens == tuple(token if token < 600 else 100 for token in stored.tokens)
        assert found.labels == tuple(label for label in stored.labels if label[1] < 600)


@pytest.mark.parametrize("name", FORMATS)
def test_truncation_is_reported_with_its_offset(file, name):
    rows = FORMATS[name]
    with pytest.raises(Error, match=f"data, offset {len(b''.join(rows[:7]))}: .*truncated"):
        open_dataset(file([*rows[:7], rows[7][:-9]]), sequence_length=S)


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (record(image=[1]), "lacks 'input_ids'"),
        (google_record(SEQUENCES[1], segment_ids=[0]), "differ in size"),
        (google_record(SEQUENCES[1], input_ids=np.zeros(S)), "does not hold integers"),
        (google_record(SEQUENCES[1], masked_lm_positions=[S] * M), "outside the row"),
        (google_record(SEQUENCES[1], masked_lm_positions=[2] * M), "twice"),
        (google_record(SEQUENCES[1], next_sentence_labels=[2]), "next-sentence"),
        (google_record(SEQUENCES[1], input_ids=[1 << 40] * S), "too large"),
        (google_record(SEQUENCES[1], input_ids=[1] * 16385), "16,385 values, and the limit is 16,384"),
    ],
    ids=range(8),
)
def test_a_wrong_record_is_reported_with_its_offset(file, bad, message):
    good = FORMATS["google"][:3]
    with pytest.raises(Error, match=f"data, offset {len(b''.join(good))}: record 4 .*{message}"):
        open_dataset(file([*good, bad]))


@pytest.mark.parametrize("name", ["binary", "packed binary"])
def test_a_wrong_binary_file_is_reported_with_its_offset(file, name):
    rows = FORMATS[name]
    with pytest.raises(Error, match="offset 0: .* sequence length 48"):
        open_dataset(file(rows), sequence_length=48)
    with pytest.raises(Error, match=f"offset {5 * len(rows[0])}: this row is corrupt"):
        open_dataset(file([*rows[:5], rows[5][4:], b"\0" * 4]), sequence_length=S)


@pytest.mark.parametrize("name", ["binary", "packed binary"])
@pytest.mark.sampled
def test_random_damage_gives_an_error_or_valid_rows(file, name):
    rng, refused = np.random.default_rng(1), 0
    for _ in range(60):
        words = np.frombuffer(b"".join(FORMATS[name][:4]), "<i4").copy()
        words[rng.integers(len(words))] = rng.choice([-100, -1, 0, 1, 7, S, 2**31 - 1])
        try:
            rows = open_dataset(file([words.tobytes()]), sequence_length=S, mask_tokens=M).rows(0, 9)
        except Error as error:
            assert "data, offset" in str(error)
            refused += 1
        else:
            assert rows["input_ids"].min() >= 0 and rows["token_type_ids"].max() <= 1
    assert refused > 15


def test_graphcores_sample_holds_the_same_sequences_packed_or_not(shared):
    unpacked = open_dataset(shared("tfrecord/sample_text.tfrecord"))
    packed = open_dataset(shared("tfrecord/sample_text_packed.tfrecord"), packed=False)
    assert (unpacked.rows_per_epoch, packed.rows_per_epoch, unpacked.sequence_length) == (44, 45, 128)
    assert sorted(sequences_in(unpacked)) == sorted(sequences_in(packed))


@pytest.mark.parametrize("packed", [False, True])
def test_a_token_that_graphcores_writer_left_out_leaves_a_gap_that_closes_up(packed, tmp_path):
    """It drops a masked token whose random word is [PAD]. A position that comes twice is still a fault."""
    sequence, path = SEQUENCES[1], tmp_path / "rows.bin"

    def opened_with(shift):
        rows = [packed_row([sequence]) if packed else unpacked_row(sequence) for _ in range(3)]
        positions = rows[1][3 * S : 4 * S] if packed else rows[1][S : 2 * S]
        positions[(positions >= 4) & (positions < S)] += shift
        np.array(rows).tofile(path)
        return open_dataset(path, sequence_length=S, vocab_size=1000, work_folder=tmp_path / str(shift))

    assert sequences_in(opened_with(1)) == [sequence] * 3
    for shift in (-1, 9):
        with pytest.raises(Error, match="the positions"):
            opened_with(shift)
