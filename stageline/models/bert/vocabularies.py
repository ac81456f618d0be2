"""Which vocabulary a command uses: the one named, the one beside the weights, or one learnt from the text."""

import warnings
from collections.abc import Iterable

from stageline.ir.errors import Error
from stageline.ir.files import PathLike
from stageline.models.bert.data import Vocabulary
from stageline.models.bert.weights import Pretrained
from stageline.models.common.tokenizer import LEARNT_TOKENS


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
    vocabulary = Vocabulary.load(chosen, pretrained.lower_case if pretrained and lower_case is None else lower_case)
    if pretrained:
        check_fit(vocabulary, str(chosen), pretrained)
    return vocabulary


def check_fit(vocabulary: Vocabulary, origin: str, pretrained: Pretrained) -> None:
    if len(vocabulary) > (rows := pretrained.config.vocab_size):
        raise Error(f"The vocabulary of {origin} has {len(vocabulary):,} tokens, and the weights have only {rows:,}.")
    if pretrained.vocabulary and list(Vocabulary.load(pretrained.vocabulary).tokens) != list(vocabulary.tokens):
        warnings.warn(f"The vocabulary of {origin} is not the weights' own, {pretrained.vocabulary}.", stacklevel=2)


def learnt_vocabulary(texts: Iterable[str], size: int | None, lower_case: bool | None) -> Vocabulary:
    return Vocabulary.train(texts, LEARNT_TOKENS if size is None else size, lower_case is not False)
