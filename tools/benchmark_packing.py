"""Measures each packing algorithm on the shuffled lengths of a histogram.

python tools/benchmark_packing.py wikipedia_512.txt
"""

import argparse
import time

import numpy as np

from stageline.data import pack

CASES = [
    ("auto", None),
    ("auto", 3),
    ("spfhp", 3),
    ("spfhp", None),
    ("lpfhp", 3),
    ("lpfhp", 8),
    ("lpfhp", None),
    ("nnlshp", 3),
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("histogram", help="a text file whose line n is the number of sequences of length n")
    counts = np.loadtxt(parser.parse_args().histogram, dtype=np.int64)
    capacity = len(counts)
    lengths = np.random.default_rng(0).permutation(np.repeat(np.arange(1, capacity + 1), counts))
    print(f"{len(lengths):,} sequences, {lengths.mean() / capacity:.2%} efficient unpacked\n")
    print("| algorithm | depth | packs | efficiency | seconds |\n|---|---|---|---|---|")
    for algorithm, depth in CASES:
        start = time.perf_counter()
        numbers = pack(lengths, capacity, depth, algorithm)
        seconds = time.perf_counter() - start
        filled = np.bincount(numbers, weights=lengths)
        assert filled.min() > 0 and filled.max() <= capacity and np.bincount(numbers).max() <= (depth or capacity)
        print(f"| {algorithm} | {depth or 'any'} | {len(filled):,} | {filled.mean() / capacity:.3%} | {seconds:.1f} |")


if __name__ == "__main__":
    main()
