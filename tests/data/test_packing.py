import numpy as np
import pytest

from stageline import Error
from stageline.data import pack

ALGORITHMS = ["auto", "spfhp", "lpfhp", "nnlshp"]


def checked_count(lengths, capacity, depth, algorithm):
    """The number of packs, once they are found valid."""
    numbers = pack(lengths, capacity, depth, algorithm)
    assert numbers.shape == (len(lengths),) and numbers.dtype == np.int64
    members = np.bincount(numbers)
    assert members.min() >= 1 and members.max() <= (depth or capacity)
    assert np.bincount(numbers, weights=lengths).max() <= capacity
    return len(members)


@pytest.mark.parametrize("algorithm", ALGORITHMS)
@pytest.mark.parametrize("depth", [None, 1, 2, 3, 5])
def test_packs_are_valid_and_their_number_ignores_order(algorithm, depth):
    rng = np.random.default_rng(depth or 0)
    for capacity in 1, 2, 7, 16, 33:
        for _ in range(6):
            lengths = rng.choice(rng.integers(1, capacity + 1, rng.integers(1, 12)), rng.integers(1, 900))
            count = checked_count(lengths, capacity, depth, algorithm)
            assert checked_count(np.sort(lengths), capacity, depth, algorithm) == count


@pytest.mark.parametrize(
    ("algorithm", "lengths", "expected"),
    [
        ("spfhp", [7, 6, 2], [0, 1, 1]),  # the most room
        ("lpfhp", [7, 6, 2], [0, 1, 0]),  # the tightest fit
        ("spfhp", [5, 5], [0, 1]),
        ("lpfhp", [5, 5], [0, 0]),
    ],
)
def test_each_greedy_algorithm_follows_its_rule(algorithm, lengths, expected):
    assert pack(lengths, 10, algorithm=algorithm).tolist() == expected


def test_least_squares_finds_a_perfect_packing_that_greed_misses():
    rng = np.random.default_rng(0)
    cuts = np.sort([rng.choice(np.arange(1, 64), 2, replace=False) for _ in range(3000)])
    lengths = np.diff(cuts, prepend=0, append=64).ravel()
    assert checked_count(lengths, 64, 3, "lpfhp") > 3200
    assert checked_count(lengths, 64, 3, "nnlshp") < 3030
    assert checked_count(lengths, 64, 3, "auto") < 3030


def test_edges():
    assert pack([], 8).tolist() == []
    assert pack(np.array([4.0, 4.0]), 8).tolist() == [0, 0]
    assert pack(np.array([200, 200], np.uint8), 512).tolist() == [0, 0]
    assert checked_count(np.arange(1, 3001), 10**12, None, "auto") == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([3, 9], 8), "Sequence 1 has length 9"),
        (([0], 8), "Sequence 0 has length 0"),
        (([2.5], 8), "length 2.5"),
        (([np.nan], 8), "length nan"),
        (([[1, 2]], 8), "flat list"),
        (([[1, 2], [3]], 8), "flat list"),
        ((["1"], 8), "flat list"),
        (([1], 0), "capacity"),
        (([1], 8, 0), "max_per_pack"),
        (([1], 8, 3, "lpfh"), "Did you mean 'lpfhp'"),
        (([1], 5000, 3, "nnlshp"), "too slow"),
    ],
)
def test_refusals(arguments, message):
    with pytest.raises(Error, match=message):
        pack(*arguments)


def lengths_of(path):
    counts = np.loadtxt(path, dtype=np.int64)
    return np.repeat(np.arange(1, len(counts) + 1, dtype=np.uint16), counts)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algorithm", "depth", "published"),
    [("spfhp", 3, 9_094_695), ("lpfhp", 8, 8_207_569), ("auto", None, 8_138_483), ("nnlshp", 3, 8_154_754)],
)
def test_wikipedia_packs_as_well_as_published(shared, algorithm, depth, published):
    assert checked_count(lengths_of(shared("histograms/wikipedia_512.txt")), 512, depth, algorithm) <= published


@pytest.mark.parametrize(("algorithm", "published"), [("spfhp", 97.55), ("lpfhp", 97.74)])
def test_squad_packs_as_published(shared, algorithm, published):
    lengths = lengths_of(shared("histograms/squad_1.1_384.txt"))
    assert round(100 * int(lengths.sum()) / 384 / checked_count(lengths, 384, 3, algorithm), 2) == published
