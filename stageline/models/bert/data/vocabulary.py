"""A WordPiece vocabulary, which tokenises as BERT's does."""

import hashlib
import os
import re
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path

import numpy as np
from tokenizers import Encoding, Tokenizer, models, normalizers, pre_tokenizers

from stageline.data.text import encodable, read_json, read_lines
from stageline.ir.errors import Error, listed, whole_number
from stageline.ir.files import PathLike, as_path, atomic
from stageline.models.bert.data.wordpieces import count_words, learn_pieces

SPECIAL_TOKENS = ("[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]")


class Vocabulary:
    """`tokens[i]` is the token with id i. `pad`, `unk`, `cls`, `sep` and `mask` are the ids of the special ones."""

    def __init__(self, tokens: Iterable[str], lower_case: bool | None = None) -> None:
        self.tokens = tuple(tokens)
        self._ids = {token: number for number, token in enumerate(self.tokens)}
        if missing := [token for token in SPECIAL_TOKENS if token not in self._ids]:
            raise Error(f"A BERT vocabulary needs the tokens {listed(missing)}.")
        if len(self._ids) == len(SPECIAL_TOKENS):
            raise Error("The vocabulary holds nothing but the special tokens.")
        self.pad, self.unk, self.cls, self.sep, self.mask = (self._ids[token] for token in SPECIAL_TOKENS)
        if lower_case is None:
            lower_case = all(token == token.lower() for token in self.tokens if not token.startswith(("[", "<")))
        self.lower_case = lower_case

    @staticmethod
    def load(path: PathLike, lower_case: bool | None = None) -> "Vocabulary":
        """Reads a vocab.txt or a tokenizer.json, or the one in a folder.

        With `lower_case` None, a tokenizer.json decides, or else text is lower-cased if no token has a capital.
        """
        path = Path(os.path.expanduser(as_path(path)))
        if os.path.isdir(path):
            path /= "tokenizer.json" if os.path.exists(path / "tokenizer.json") else "vocab.txt"
        tokens, stated = _read_tokenizer(path) if path.suffix.lower() == ".json" else (_read_tokens(path), None)
        try:
            return Vocabulary(tokens, stated if lower_case is None else lower_case)
        except Error as error:
            raise Error(f"{path}: {error}") from None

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

    def save(self, path: PathLike) -> None:
        """Writes a vocab.txt."""
        with atomic(path) as scratch:
            scratch.write_bytes("".join(f"{token}\n" for token in self.tokens).encode())

    def __len__(self) -> int:
        return len(self.tokens)

    def encode(self, text: str) -> list[int]:
        """The ids of a prompt, in which "[MASK]" and its like are the special tokens. None is added."""
        parts = re.split(f"({'|'.join(map(re.escape, SPECIAL_TOKENS))})", text)
        ids = []
        for part, encoding in zip(parts, self.encode_plain(parts), strict=True):
            ids += [self._ids[part]] if part in SPECIAL_TOKENS else encoding.ids
        return ids

    def encode_plain(self, texts: Sequence[str]) -> list[Encoding]:
        """The `ids` and character `offsets` of each text. A "[SEP]" in a corpus is ordinary text."""
        return self._tokenizer.encode_batch([encodable(text) for text in texts], add_special_tokens=False)

    @cached_property
    def ordinary_ids(self) -> np.ndarray:
        """Every id but those of the special tokens."""
        return np.delete(np.arange(len(self)), [self.pad, self.unk, self.cls, self.sep, self.mask])

    @cached_property
    def fingerprint(self) -> str:
        """Equal for two vocabularies only if they tokenise alike."""
        return hashlib.sha256(ascii((self.tokens, self.lower_case)).encode()).hexdigest()

    @cached_property
    def _tokenizer(self) -> Tokenizer:
        tokenizer = Tokenizer(models.WordPiece(self._ids, unk_token="[UNK]"))
        tokenizer.normalizer = normalizers.BertNormalizer(lowercase=self.lower_case)
        tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
        return tokenizer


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


def _read_tokenizer(path: Path) -> tuple[list[str], bool | None]:
    """The tokens of a tokenizer.json, and whether it lower-cases, if it says."""
    match content := read_json(path):
        case {"model": {"vocab": dict(ids)} as model} if model.get("type", "WordPiece") == "WordPiece":
            if {number for number in ids.values() if type(number) is int} != set(range(len(ids))):
                raise Error(f"{path}: the ids in model.vocab are not the numbers 0 to {len(ids) - 1}.")
        case _:
            raise Error(f"{path} is not the tokenizer.json of a WordPiece tokenizer.")
    tokens = [encodable(token) for token in sorted(ids, key=ids.__getitem__)]
    match content:
        case {"normalizer": {"lowercase": bool(lower_case)}}:
            return tokens, lower_case
    return tokens, None
