"""A WordPiece vocabulary, which tokenises as BERT's does."""

import hashlib
import json
import os
import re
import warnings
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from functools import cached_property
from pathlib import Path

import numpy as np
from tokenizers import Encoding, Tokenizer, normalizers, pre_tokenizers

from stageline.data.text import encodable, read_json, read_lines
from stageline.data.tokenizer import blamed
from stageline.ir.errors import Error, listed, whole_number
from stageline.ir.files import PathLike, as_path, atomic
from stageline.models.bert.data.tokenizer_options import (
    CONFIG,
    SPECIAL_TOKENS,
    TOKENIZER,
    TOKENS,
    Json,
    TokenizerOptions,
)
from stageline.models.bert.data.wordpieces import count_words, learn_pieces

_MISFITS = (AttributeError, LookupError, RecursionError, TypeError, ValueError)  # of JSON that has another structure


class Vocabulary:
    """`tokens[i]` is the token with id i. `pad`, `unk`, `cls`, `sep` and `mask` are the ids of the special ones.

    The word `pieces` come first, and then any tokens that the `options` add.
    """

    keeps_spaces = False  # whether the space before a sentence is part of its first token

    def __init__(
        self, tokens: Iterable[str], lower_case: bool | None = None, *, options: TokenizerOptions | None = None
    ) -> None:
        options = options or TokenizerOptions()
        self.pieces = tuple(tokens)
        known = set(self.pieces)
        added = [token["content"] for token in options.added if token["content"] not in known]
        self.tokens = (*self.pieces, *added)
        self._ids = {token: number for number, token in enumerate(self.tokens)}
        if missing := [token for token in options.special if token not in self._ids]:
            raise Error(f"A BERT vocabulary needs the tokens {listed(missing)}.")
        if self._ids.keys() <= set(options.special):
            raise Error("The vocabulary holds nothing but the special tokens.")
        self.pad, self.unk, self.cls, self.sep, self.mask = (self._ids[token] for token in options.special)
        self.between_texts = [self.sep]  # of a pair
        if lower_case is None:
            lower_case = options.lower_case
        if lower_case is None:
            lower_case = all(token == token.lower() for token in self.pieces if not token.startswith(("[", "<")))
        others = [x for x in options.added if x["content"] not in known or x["content"] not in options.special]
        options = replace(options, added=tuple(sorted(others, key=lambda token: self._ids[token["content"]])))
        self.lower_case, self.options = lower_case, options.settled(bool(lower_case))

    @staticmethod
    def load(path: PathLike, lower_case: bool | None = None, *, config: PathLike | None = None) -> "Vocabulary":
        """Reads a vocab.txt or a tokenizer.json, or the one in a folder, with transformers' other files beside it.

        With `lower_case` None, those files decide, or else text is lower-cased if no token has a capital.
        `config` is a tokenizer_config.json to take the switches from, for a list of tokens that has none.
        """
        path = Path(os.path.expanduser(as_path(path)))
        if os.path.isdir(path):
            path /= TOKENIZER if os.path.exists(path / TOKENIZER) else TOKENS
        tokens, own = _read_tokenizer(path) if path.suffix.lower() == ".json" else _read_list(path)
        options = own or TokenizerOptions()
        if config and not own:
            options = options.switched(Path(config))
        try:
            if path.name in (TOKENS, TOKENIZER):
                options = options.configured(path.parent)
        except _MISFITS as error:
            raise Error(
                f"The tokenizer's settings in {path.parent} are not as transformers writes them: {error}."
            ) from None
        try:
            vocabulary = Vocabulary(tokens, lower_case, options=options)
            if not vocabulary.options.are_usual:
                vocabulary.encode_plain([""])  # so that a step which `tokenizers` refuses is blamed on its file
        except (Error, *_MISFITS) as error:
            raise Error(f"{path}: {error}") from None
        return vocabulary

    @staticmethod
    def train(texts: Iterable[str], size: int, lower_case: bool = True) -> "Vocabulary":
        """Learns `size` tokens, or fewer if the texts run out of repeated pieces. Equal texts give equal tokens."""
        size = whole_number("The vocabulary's size", size, least=len(SPECIAL_TOKENS) + 1)
        normalizer, splitter = normalizers.BertNormalizer(lowercase=lower_case), pre_tokenizers.BertPreTokenizer()

        def words(text: str) -> list[str]:
            return [word for word, _ in splitter.pre_tokenize_str(normalizer.normalize_str(encodable(text)))]

        counts = count_words([texts] if isinstance(texts, str) else texts, words)
        if not counts:
            raise Error("There is no text to train a vocabulary on.")
        return Vocabulary([*SPECIAL_TOKENS, *learn_pieces(counts, size - len(SPECIAL_TOKENS))], lower_case)

    @property
    def is_a_list(self) -> bool:
        """Whether a vocab.txt, and whether to lower-case, say all of it."""
        return self.options.are_usual

    def save(self, path: PathLike) -> None:
        """Writes a vocab.txt, which holds the pieces and no option."""
        with atomic(path) as scratch:
            scratch.write_bytes("".join(f"{token}\n" for token in self.pieces).encode())

    def save_tokenizer(self, folder: PathLike, **settings: object) -> None:
        """Writes the files that `load` and transformers read all of it from. `settings` join tokenizer_config.json."""
        folder = as_path(folder)
        self.save(folder / TOKENS)
        _write_json(folder / CONFIG, self.options.config() | settings)
        if not self.options.are_usual or (folder / TOKENIZER).exists():  # one that was left would be read first
            self.save_json(folder)

    def save_json(self, folder: Path) -> None:
        _write_json(folder / TOKENIZER, self.options.tokenizer(self._ids, self.pieces, whole=True))

    def __len__(self) -> int:
        return len(self.tokens)

    def encode(self, text: str) -> list[int]:
        """The ids of a prompt, in which "[MASK]" and its like are the special tokens. None is added."""
        parts = re.split(f"({'|'.join(map(re.escape, self.options.special))})", text)
        ids = []
        for part, encoding in zip(parts, self.encode_plain(parts), strict=True):
            ids += [self._ids[part]] if part in self.options.special else encoding.ids
        return ids

    def encode_plain(self, texts: Sequence[str]) -> list[Encoding]:
        """The `ids` and character `offsets` of each text. A "[SEP]" in a corpus is ordinary text."""
        with blamed("The tokenizer cannot encode this text"):
            return self._tokenizer.encode_batch([encodable(text) for text in texts], add_special_tokens=False)

    @cached_property
    def ordinary_ids(self) -> np.ndarray:
        """Every id but those of the special tokens."""
        return np.delete(np.arange(len(self)), [self.pad, self.unk, self.cls, self.sep, self.mask])

    @cached_property
    def continues_a_word(self) -> np.ndarray:
        """For each id."""
        return np.array([token.startswith("##") for token in self.tokens])

    def spell(self, token: int) -> str:
        return self.tokens[token]

    @cached_property
    def fingerprint(self) -> str:
        """Equal for two vocabularies only if they tokenise alike."""
        # Stored data and runs hold this, so for the usual options it must stay as it is.
        unusual = () if self.options.are_usual else (json.dumps(asdict(self.options), sort_keys=True),)
        return hashlib.sha256(ascii((self.tokens, self.lower_case, *unusual)).encode()).hexdigest()

    @cached_property
    def _tokenizer(self) -> Tokenizer:
        with blamed("This is not a tokenizer that `tokenizers` can run"):
            return Tokenizer.from_str(json.dumps(self.options.tokenizer(self._ids, self.pieces, whole=False)))


def own_vocabulary(path: Path) -> Path:
    """A model's vocab.txt, unless the tokenizer.json beside it has other tokens: transformers would read that."""
    with suppress(Error):  # a bad file is reported to whoever loads the vocabulary
        if path.name == TOKENS and (beside := path.with_name(TOKENIZER)).is_file():
            tokens = _read_tokenizer(beside)[0]
            return path if tokens == [line.strip(" \t") for _, line in read_lines(path)] else beside
    return path


def _write_json(path: Path, content: Json) -> None:
    with atomic(path) as scratch:
        scratch.write_text(json.dumps(content, indent=2) + "\n")


def _read_list(path: Path) -> tuple[list[str], TokenizerOptions | None]:
    """The tokens of a vocab.txt, and the options of a tokenizer.json beside it that has the same."""
    tokens = _read_tokens(path)
    if path.name == TOKENS and (beside := path.with_name(TOKENIZER)).is_file():
        try:
            theirs, options = _read_tokenizer(beside)
            if theirs != tokens:
                raise Error(f"{beside} has other tokens.")
            return tokens, options
        except Error as error:
            warnings.warn(f"{path} is used without the {TOKENIZER} beside it. {error}", stacklevel=3)
    return tokens, None


def _read_tokens(path: Path) -> list[str]:
    tokens = [line.strip(" \t") for _, line in read_lines(path)]
    while tokens and not tokens[-1]:
        tokens.pop()
    for number, token in enumerate(tokens, 1):
        if not token or " " in token or "\t" in token:
            raise Error(
                f"{path}, line {number}: expected one token, not {repr(token[:40]) if token else 'a blank line'}. "
                "A token's id is its line's place in the file, so every line counts."
            )
    return tokens


def _read_tokenizer(path: Path) -> tuple[list[str], TokenizerOptions | None]:
    match content := read_json(path):
        case {"model": {"vocab": dict(ids)} as model} if model.get("type", "WordPiece") == "WordPiece":
            if {number for number in ids.values() if type(number) is int} != set(range(len(ids))):
                raise Error(f"{path}: the ids in model.vocab are not the numbers 0 to {len(ids) - 1}.")
        case _:
            raise Error(f"{path} is not the tokenizer.json of a WordPiece tokenizer.")
    try:
        return [encodable(token) for token in sorted(ids, key=ids.__getitem__)], TokenizerOptions.of_tokenizer(content)
    except _MISFITS as error:
        raise Error(f"{path} is not as `tokenizers` writes it: {error!r}.") from None
