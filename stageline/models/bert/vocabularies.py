"""Which vocabulary a command uses: the one named, the one beside the weights, or one learnt from the text."""

import warnings
from collections.abc import Iterable
from dataclasses import replace

from stageline.data.tokenizer import LEARNT_TOKENS
from stageline.ir.errors import Error, listed
from stageline.ir.files import PathLike
from stageline.models.bert.data import Vocabulary
from stageline.models.bert.data.loading import load_vocabulary
from stageline.models.bert.weights import Pretrained


def stored_vocabulary(
    file: PathLike | None, lower_case: bool | None, pretrained: Pretrained | None, *, needed: bool
) -> Vocabulary | None:
    """None if there is none, which is an error if it is `needed` for weights that were trained with one."""
    own = pretrained.vocabulary if pretrained else None
    if not (chosen := file or own):
        if pretrained and needed:
            raise Error(
                "The weights have no vocab.txt beside them. Give the one they were trained with as --vocab-file."
            )
        return None
    if not pretrained:
        return load_vocabulary(chosen, lower_case)
    lower_case = pretrained.lower_case if lower_case is None else lower_case
    vocabulary = load_vocabulary(chosen, lower_case, config=pretrained.tokenizer_config)
    rows = pretrained.config.vocab_size
    if len(vocabulary.pieces) <= rows < len(vocabulary):
        beyond = listed(vocabulary.tokens[rows:])
        warnings.warn(
            f"The weights have no rows for the added tokens {beyond}, so they are ordinary text.", stacklevel=2
        )
        vocabulary = _within(vocabulary, rows)
    check_fit(vocabulary, str(chosen), pretrained)
    return vocabulary


def _within(vocabulary: Vocabulary, rows: int) -> Vocabulary:
    """Without the added tokens from this id on."""
    if not (beyond := set(vocabulary.tokens[max(rows, len(vocabulary.pieces)) :])):
        return vocabulary
    added = tuple(token for token in vocabulary.options.added if token["content"] not in beyond)
    return Vocabulary(vocabulary.pieces, vocabulary.lower_case, options=replace(vocabulary.options, added=added))


def check_fit(vocabulary: Vocabulary, origin: str, pretrained: Pretrained) -> None:
    if len(vocabulary) > (rows := pretrained.config.vocab_size):
        raise Error(f"The vocabulary of {origin} has {len(vocabulary):,} tokens, and the weights have only {rows:,}.")
    if not (path := pretrained.vocabulary):
        return
    own = _within(load_vocabulary(path, vocabulary.lower_case, config=pretrained.tokenizer_config), rows)
    if own.tokens != vocabulary.tokens:
        warnings.warn(f"The vocabulary of {origin} is not the weights' own, {path}.", stacklevel=2)
    elif own.options != vocabulary.options:
        warnings.warn(f"The tokenizer of {origin} has other options than the weights' own, {path}.", stacklevel=2)


def learnt_vocabulary(texts: Iterable[str], size: int | None, lower_case: bool | None) -> Vocabulary:
    return Vocabulary.train(texts, LEARNT_TOKENS if size is None else size, lower_case is not False)
