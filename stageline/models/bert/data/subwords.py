"""A vocabulary of byte pairs or of SentencePiece's pieces, as BERT's relatives have."""

import hashlib
import json
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from tokenizers import Encoding, pre_tokenizers

from stageline.data import tokenizer
from stageline.data.text import encodable, read_json_object
from stageline.ir.errors import Error, listed
from stageline.ir.files import PathLike, as_path, atomic
from stageline.models.bert.data.tokenizer_options import CONFIG, TOKENIZER, TokenizerOptions
from stageline.models.bert.data.vocabulary import Vocabulary

_USUAL = {
    "pad_token": ("<pad>", "[PAD]"),
    "unk_token": ("<unk>", "[UNK]"),
    "cls_token": ("<s>", "[CLS]"),
    "sep_token": ("</s>", "[SEP]"),
    "mask_token": ("<mask>", "[MASK]"),
}
_SPACES = ("Ġ", "▁")  # as the two kinds spell one


class Subwords(Vocabulary):
    """Its tokenizer.json does all the work, so it has no options, and keeps the case as that file says."""

    def __init__(self, path: Path) -> None:
        files = tokenizer.files_in(path.parent) if path.name in tokenizer.FILES else {TOKENIZER: path}
        self._backend = backend = tokenizer.open_backend(files, path)
        self._settings: dict[str, Any] = {}
        for name in ("special_tokens_map.json", CONFIG):
            self._settings |= read_json_object(files[name]) if name in files else {}
        self._ids = backend.get_vocab()
        self._special = {role: self._token_for(role, path) for role in _USUAL}
        self.pad, self.unk, self.cls, self.sep, self.mask = (self._ids[x] for x in self._special.values())
        backend.add_special_tokens([x for x in self._special.values() if self._ids[x] not in self._added])
        self.tokens = self.pieces = tuple(backend.id_to_token(x) or "" for x in range(max(self._ids.values()) + 1))
        self.lower_case, self.options = False, TokenizerOptions()
        self.keeps_spaces = isinstance(backend.pre_tokenizer, pre_tokenizers.ByteLevel)
        self.between_texts = [self.sep] * (2 if self.tokens[self.sep] == "</s>" else 1)

    @property
    def _added(self) -> dict[int, object]:
        return {number: token for number, token in self._backend.get_added_tokens_decoder().items() if token.special}

    def _token_for(self, role: str, path: Path) -> str:
        named = self._settings.get(role)
        named = named.get("content") if isinstance(named, dict) else named
        candidates = [str(named)] if named else _USUAL[role]
        if not (found := [token for token in candidates if token in self._ids]):
            raise Error(f"{path} is not a masked-word model's tokenizer: it has none of {listed(candidates)}.")
        return found[0]

    @property
    def is_a_list(self) -> bool:
        return False

    def save(self, path: PathLike) -> None:
        raise Error("Only a WordPiece vocabulary is a list of tokens. Use save_tokenizer.")

    def save_tokenizer(self, folder: PathLike, **settings: object) -> None:
        # The plain class runs tokenizer.json as it is, where a family's own would look for further files.
        config = {"tokenizer_class": "PreTrainedTokenizerFast", "model_input_names": ["input_ids", "attention_mask"]}
        config |= self._special | {"bos_token": self._special["cls_token"], "eos_token": self._special["sep_token"]}
        for name, text in {TOKENIZER: self._backend.to_str(), CONFIG: json.dumps(config | settings, indent=2)}.items():
            with atomic(as_path(folder) / name) as scratch:
                scratch.write_bytes(f"{text}\n".encode())

    def encode(self, text: str) -> list[int]:
        return self._encoded([text], specials=True)[0].ids

    def encode_plain(self, texts: Sequence[str]) -> list[Encoding]:
        return self._encoded(texts, specials=False)

    def _encoded(self, texts: Sequence[str], specials: bool) -> list[Encoding]:
        self._backend.encode_special_tokens = not specials
        with tokenizer.blamed("The tokenizer cannot encode this text"):
            return self._backend.encode_batch([encodable(text) for text in texts], add_special_tokens=False)

    def spell(self, token: int) -> str:
        return self._backend.decode([token], skip_special_tokens=False).strip()

    @cached_property
    def ordinary_ids(self) -> np.ndarray:
        return np.setdiff1d(list(self._ids.values()), list(self._added))

    @cached_property
    def continues_a_word(self) -> np.ndarray:
        """A piece does unless it starts with a space or is a mark. One that holds part of a letter does too."""
        texts = self._backend.decode_batch([[number] for number in range(len(self))])
        letters = [text[:1].isalnum() or text[:1] == "\ufffd" for text in texts]
        return np.array(letters) & ~np.array([token.startswith(_SPACES) for token in self.tokens])

    @cached_property
    def fingerprint(self) -> str:
        return hashlib.sha256(ascii((self._special, json.loads(self._backend.to_str()))).encode()).hexdigest()
