"""Learning word pieces, by merging the most frequent pair again and again.

The trainer in `tokenizers` does the same, but breaks ties in hash order, so that two runs give two vocabularies.
Here ties go to the pair that sorts first.
"""

import heapq
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from itertools import pairwise

_MOST_WORDS = 200_000  # rarer words than these hardly change the pieces, and would cost memory without bound
_LONGEST_WORD = 100  # BERT reads a longer word as [UNK]


def count_words(texts: Iterable[str], words: Callable[[str], list[str]]) -> Counter[str]:
    """How often each word occurs. `words` is slow, so it sees each distinct run of non-spaces only once."""
    counts: Counter[str] = Counter()
    runs: Counter[str] = Counter()

    def tally() -> None:
        for run, count in runs.items():
            for word in words(run):
                if len(word) <= _LONGEST_WORD:
                    counts[word] += count
        runs.clear()
        for word, _ in counts.most_common()[_MOST_WORDS:]:
            del counts[word]

    for text in texts:
        runs.update(text.split())
        if len(runs) > _MOST_WORDS:
            tally()
    tally()
    return counts


def learn_pieces(counts: Counter[str], size: int) -> list[str]:
    """At most `size` pieces: the characters, commonest first, then the merges in the order they were made."""
    words = [[word[0], *(f"##{letter}" for letter in word[1:])] for word in counts]
    weights = list(counts.values())
    letters: Counter[str] = Counter()
    pairs: Counter[tuple[str, str]] = Counter()
    holders: dict[tuple[str, str], set[int]] = defaultdict(set)  # the words in which a pair occurs
    for index, word in enumerate(words):
        for letter in word:
            letters[letter] += weights[index]
        for pair in pairwise(word):
            pairs[pair] += weights[index]
            holders[pair].add(index)

    pieces = dict.fromkeys(sorted(letters, key=lambda letter: (-letters[letter], letter))[:size])
    queue = sorted((-count, pair) for pair, count in pairs.items())
    while queue and len(pieces) < size:
        priority, best = heapq.heappop(queue)
        if -priority != pairs[best]:
            continue  # its count has changed, and it was queued again
        if pairs[best] < 2:
            break
        piece = best[0] + best[1].removeprefix("##")
        pieces[piece] = None
        changes: Counter[tuple[str, str]] = Counter()
        for index in holders.pop(best):
            for pair in pairwise(words[index]):
                changes[pair] -= weights[index]
            words[index] = _merged(words[index], best, piece)
            for pair in pairwise(words[index]):
                changes[pair] += weights[index]
                holders[pair].add(index)
        for pair, change in changes.items():
            if change:
                pairs[pair] += change
                heapq.heappush(queue, (-pairs[pair], pair))
    return list(pieces)


def _merged(word: list[str], pair: tuple[str, str], piece: str) -> list[str]:
    merged: list[str] = []
    for symbol in word:
        if merged and (merged[-1], symbol) == pair:
            merged[-1] = piece
        else:
            merged.append(symbol)
    return merged
