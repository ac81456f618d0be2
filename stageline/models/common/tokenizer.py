"""A tokenizer of the tokenizers library, with the files that transformers keeps beside a model."""

import hashlib
import json
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Self

import tokenizers
from tokenizers import decoders, models, pre_tokenizers, processors, trainers

from stageline.data.binary import read_bytes
from stageline.data.text import read_json_object
from stageline.ir.errors import Error, listed
from stageline.ir.files import PathLike, as_path, atomic
from stageline.models.common import hub

_MAIN, _CONFIG = "tokenizer.json", "tokenizer_config.json"
FILES = (_MAIN, _CONFIG, "special_tokens_map.json", "added_tokens.json", "vocab.json", "merges.txt", "spiece.model")
LEARNT_TOKENS = 8192

_USUAL_ENDS = ("<|endoftext|>", "</s>")


def files_in(folder: Path) -> dict[str, Path]:
    return {name: folder / name for name in FILES if (folder / name).is_file()}


class Tokenizer:
    """`end` is the id of the token that ends a text. `files` are the contents that `save` writes."""

    def __init__(self, backend: tokenizers.Tokenizer, files: Mapping[str, bytes], end: int) -> None:
        backend.no_padding()
        backend.no_truncation()
        self._backend, self.files, self.end = backend, files, end
        self.vocabulary = backend.get_vocab()
        self.size = max(self.vocabulary.values()) + 1

    @classmethod
    def load(cls, source: PathLike) -> Self:
        """From a tokenizer.json, or a folder or hub name that has one, or else GPT-2's vocab.json and merges.txt."""
        name = os.path.expanduser(source if isinstance(source, str) else as_path(source))
        path = hub.download(name, FILES) if not os.path.lexists(name) and hub.could_name_a_model(name) else Path(name)
        if not os.path.exists(path):
            raise Error(f"There is no tokenizer at {source}.")
        files = files_in(path) if path.is_dir() else files_in(path.parent) if path.name in FILES else {_MAIN: path}
        if _MAIN not in files and not {"vocab.json", "merges.txt"} <= files.keys():
            raise Error(f"{source} has no {_MAIN}. To get one, load the tokenizer in transformers and save it.")
        contents = {name: read_bytes(file) for name, file in files.items()}
        try:
            if _MAIN in files:
                backend = tokenizers.Tokenizer.from_str(contents[_MAIN].decode("utf-8-sig"))
            else:
                backend = _byte_level(models.BPE.from_file(str(files["vocab.json"]), str(files["merges.txt"])))
                backend.add_special_tokens([x for x in _USUAL_ENDS[:1] if backend.token_to_id(x) is not None])
        except Exception as error:  # the library raises no narrower class
            raise Error(f"{files.get(_MAIN, source)} is not a tokenizer: {error}.") from None
        named = read_json_object(files[_CONFIG]).get("eos_token") if _CONFIG in files else None
        named = named.get("content") if isinstance(named, dict) else named
        ends = [str(named)] if named else _USUAL_ENDS
        if not (found := [number for token in ends if (number := backend.token_to_id(token)) is not None]):
            raise Error(f"{source} has none of {listed(ends)} to end a text. Name one as eos_token in {_CONFIG}.")
        return cls(backend, contents, found[0])

    @classmethod
    def learn(cls, texts: Iterable[str], size: int | None, end: str, pad: str | None = None) -> Self:
        """Byte pairs, as in GPT-2. With a `pad` token it is for T5, where transformers expects `end` to be appended."""
        special = {name: token for name, token in (("pad_token", pad), ("eos_token", end)) if token}
        alphabet = pre_tokenizers.ByteLevel.alphabet()
        if (size := size or LEARNT_TOKENS) < (least := len(alphabet) + len(special)):
            raise Error(f"A vocabulary of byte pairs needs at least {least} tokens, not {size}.")
        backend = _byte_level(models.BPE())
        trainer = trainers.BpeTrainer(
            vocab_size=size, special_tokens=list(special.values()), initial_alphabet=alphabet, show_progress=False
        )
        backend.train_from_iterator(map(_valid, texts), trainer)
        if pad:
            backend.post_processor = processors.TemplateProcessing(f"$A {end}", special_tokens=[(end, 1)])
        config = json.dumps({"tokenizer_class": "PreTrainedTokenizerFast", **special}, indent=2) + "\n"
        return cls(backend, {_MAIN: backend.to_str().encode(), _CONFIG: config.encode()}, len(special) - 1)

    @property
    def fingerprint(self) -> str:
        return hashlib.sha256(f"{self.end} {self._backend.to_str()}".encode()).hexdigest()

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        """With no token added at either end."""
        return [each.ids for each in self._backend.encode_batch_fast([*map(_valid, texts)], add_special_tokens=False)]

    def save(self, folder: Path) -> None:
        for name, content in self.files.items():
            with atomic(folder / name) as scratch:
                scratch.write_bytes(content)


def _byte_level(model: models.BPE) -> tokenizers.Tokenizer:
    backend = tokenizers.Tokenizer(model)
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    return backend


def _valid(text: str) -> str:
    """JSON can spell half of a surrogate pair, which the library refuses."""
    return re.sub("[\ud800-\udfff]", "\ufffd", text)
