"""A tokenizer of the tokenizers library, with the files that transformers keeps beside a model."""

import hashlib
import json
import os
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

import tokenizers
from tokenizers import decoders, models, pre_tokenizers, processors, trainers

from stageline.data import hub
from stageline.data.binary import read_bytes
from stageline.data.text import encodable, read_json_object, read_lines, read_text
from stageline.ir.errors import Error, listed
from stageline.ir.files import PathLike, atomic

_MAIN, _CONFIG, _ADDED = "tokenizer.json", "tokenizer_config.json", "added_tokens.json"
FILES: tuple[str, ...] = (_MAIN, _CONFIG, "special_tokens_map.json", _ADDED, "vocab.json", "merges.txt", "spiece.model")
FILES += ("chat_template.jinja",)
LEARNT_TOKENS = 8192

_MOST_LEARNT = 1 << 22  # the library makes room for all at once, and ends the process if it cannot
_USUAL_ENDS = ("<|endoftext|>", "</s>")


def files_in(folder: Path) -> dict[str, Path]:
    return {name: folder / name for name in FILES if (folder / name).is_file()}


def contents_of(files: Mapping[str, Path]) -> dict[str, bytes]:
    """Text as plain UTF-8, which is all that transformers reads, however the files were saved."""
    return {
        name: read_bytes(file) if name == "spiece.model" else f"{read_text(file)}\n".encode()
        for name, file in files.items()
    }


def open_backend(files: Mapping[str, Path], source: PathLike) -> tokenizers.Tokenizer:
    if _MAIN not in files and not {"vocab.json", "merges.txt"} <= files.keys():
        raise Error(f"{source} has no {_MAIN}. To get one, load the tokenizer in transformers and save it.")
    with blamed(f"{files.get(_MAIN, source)} is not a tokenizer"):
        backend = tokenizers.Tokenizer.from_str(read_text(files[_MAIN])) if _MAIN in files else _from_merges(files)
    backend.no_padding()
    backend.no_truncation()
    return backend


class Tokenizer:
    """`end` is the id of the token that ends a text. `files` are the contents that `save` writes."""

    def __init__(self, backend: tokenizers.Tokenizer, files: Mapping[str, bytes], end: int) -> None:
        self._backend, self.files, self.end = backend, files, end
        self.vocabulary = backend.get_vocab()
        self.size = max(self.vocabulary.values()) + 1

    @classmethod
    def load(cls, source: PathLike) -> Self:
        """From a tokenizer.json, or a folder or hub name that has one, or else GPT-2's vocab.json and merges.txt."""
        name = hub.as_name(source)
        path = hub.download(name, FILES) if not os.path.lexists(name) and hub.could_name_a_model(name) else Path(name)
        if not os.path.exists(path):
            raise Error(f"There is no tokenizer at {source}.")
        files = files_in(path) if path.is_dir() else files_in(path.parent) if path.name in FILES else {_MAIN: path}
        backend, contents = open_backend(files, source), contents_of(files)
        config = read_json_object(files[_CONFIG]) if _CONFIG in files else {}
        added = read_json_object(files[_ADDED]) if _ADDED in files else {}
        if ignored := _ignored(backend, config, added):
            advice = f"To have them in a {_MAIN}, load the tokenizer in transformers and save it."
            warnings.warn(f"Text is tokenised without these settings of {source}: {ignored}. {advice}", stacklevel=2)
        named = config.get("eos_token")
        named = named.get("content") if isinstance(named, dict) else named
        ends = [encodable(str(named))] if named else _USUAL_ENDS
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
        if size > _MOST_LEARNT:
            raise Error(f"A vocabulary that is learnt can have at most {_MOST_LEARNT:,} tokens, not {size:,}.")
        backend = _byte_level(models.BPE())
        trainer = trainers.BpeTrainer(
            vocab_size=size, special_tokens=list(special.values()), initial_alphabet=alphabet, show_progress=False
        )
        backend.train_from_iterator(map(encodable, texts), trainer)
        if pad:
            backend.post_processor = processors.TemplateProcessing(f"$A {end}", special_tokens=[(end, 1)])
        config = json.dumps({"tokenizer_class": "PreTrainedTokenizerFast", **special}, indent=2) + "\n"
        return cls(backend, {_MAIN: backend.to_str().encode(), _CONFIG: config.encode()}, len(special) - 1)

    @property
    def fingerprint(self) -> str:
        return hashlib.sha256(f"{self.end} {self._backend.to_str()}".encode()).hexdigest()

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        """With no token added at either end."""
        with blamed("The tokenizer cannot encode this text"):
            encodings = self._backend.encode_batch_fast([*map(encodable, texts)], add_special_tokens=False)
        return [each.ids for each in encodings]

    def encode_pieces(self, pieces: Sequence[str], continuing: Sequence[bool]) -> list[list[int]]:
        """A tokenizer may put a space before a text. A piece that continues one gets none: it follows a stand-in."""
        marked = "".join(self._backend.encode("a", add_special_tokens=False).tokens).startswith("▁")
        if not marked and not _adds_a_space(self._backend):
            return self.encode(pieces)
        leads = ["a" * (continues and piece[:1].isspace()) for piece, continues in zip(pieces, continuing, strict=True)]
        whole = self.encode([lead + piece for lead, piece in zip(leads, pieces, strict=True)])
        return [ids[len(lead) :] for ids, lead in zip(whole, self.encode(leads), strict=True)]

    def save(self, folder: Path) -> None:
        for name, content in self.files.items():
            with atomic(folder / name) as scratch:
                scratch.write_bytes(content)


def _adds_a_space(backend: tokenizers.Tokenizer) -> bool:
    return isinstance(backend.pre_tokenizer, pre_tokenizers.ByteLevel) and backend.pre_tokenizer.add_prefix_space


def _ignored(backend: tokenizers.Tokenizer, config: Mapping[str, Any], added: Iterable[str]) -> str:
    """What the other files ask for, and the tokenizer's own do not."""
    numbered = config.get("added_tokens_decoder")
    tokens = [x.get("content") for x in numbered.values() if isinstance(x, dict)] if isinstance(numbered, dict) else []
    absent = [x for x in dict.fromkeys(map(str, (*tokens, *added))) if backend.token_to_id(encodable(x)) is None]
    settings = [f"the added tokens {listed(absent)}"] if absent else []
    by_bytes = isinstance(backend.pre_tokenizer, pre_tokenizers.ByteLevel)
    if by_bytes and config.get("add_prefix_space") not in (None, _adds_a_space(backend)):
        settings.append("add_prefix_space")
    return " and ".join(settings)


def _byte_level(model: models.BPE) -> tokenizers.Tokenizer:
    backend = tokenizers.Tokenizer(model)
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    return backend


def _from_merges(files: Mapping[str, Path]) -> tokenizers.Tokenizer:
    """From GPT-2's two files."""
    path, merges = files["merges.txt"], []
    for number, line in read_lines(path):
        match line.split():
            case [] | ["#version:", *_]:
                pass
            case [left, right]:
                merges.append((left, right))
            case _:
                raise Error(f"{path}, line {number}: expected two tokens with a space between them, not {line[:40]!r}.")
    if not merges:
        raise Error(f"{path} holds no merges.")
    backend = _byte_level(models.BPE(read_json_object(files["vocab.json"]), merges))
    backend.add_special_tokens([x for x in _USUAL_ENDS[:1] if backend.token_to_id(x) is not None])
    return backend


@contextmanager
def blamed(what: str) -> Iterator[None]:
    """The library raises plain Exceptions, and its panics are not even that."""
    try:
        yield
    except BaseException as error:
        if isinstance(error, Error | MemoryError | KeyboardInterrupt | SystemExit):
            raise
        raise Error(f"{what}: {error}.") from None
