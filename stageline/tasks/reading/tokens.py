"""A published model's tokenizer, with its special tokens, its longest text and its chat template."""

import tempfile
from pathlib import Path
from typing import Any

from tokenizers import Encoding

from stageline.data import chat, hub, tokenizer
from stageline.data.text import read_json_object, read_text
from stageline.ir.errors import Error
from stageline.models.bert.data.vocabulary import Vocabulary
from stageline.tasks.reading.published import SENTENCE, Published

_MAIN, _CONFIG, _TEMPLATE, _LIST = "tokenizer.json", "tokenizer_config.json", "chat_template.jinja", "vocab.txt"
_USUAL = {
    "pad_token": ("[PAD]", "<pad>"),
    "mask_token": ("[MASK]", "<mask>"),
    "eos_token": ("<|endoftext|>", "</s>"),
    "bos_token": (),
    "unk_token": (),
}
_COUNT_FROM_TWO = ("roberta", "xlm-roberta", "camembert", "mpnet", "longformer")  # their first position


class Tokens:
    """`given` names a tokenizer to use in place of the model's. `files` are what a tuned folder needs of it."""

    def __init__(self, model: Published, given: str | None = None) -> None:
        self.model, self.files = model, _files(model, given)
        with tempfile.TemporaryDirectory() as folder:
            for name, content in self.files.items():
                Path(folder, name).write_bytes(content)
            files = tokenizer.files_in(Path(folder))
            self.backend = tokenizer.open_backend(files, given or model.name)
            self.settings: dict[str, Any] = {}
            for name in (name for name in ("special_tokens_map.json", _CONFIG) if name in files):
                self.settings |= {key: x for key, x in read_json_object(files[name]).items() if x is not None}
            self._template = read_text(files[_TEMPLATE]) if _TEMPLATE in files else self.settings.get("chat_template")
        self.special = {role: token for role in _USUAL if (token := self._token(role))}
        self.pad = self.id_of("pad_token") or 0

    def _token(self, role: str) -> str | None:
        named = self.settings.get(role)
        named = named.get("content") if isinstance(named, dict) else named
        return next((x for x in ([named] if named else _USUAL[role]) if self.backend.token_to_id(x) is not None), None)

    def id_of(self, role: str) -> int | None:
        return self.backend.token_to_id(self.special[role]) if role in self.special else None

    @property
    def positions(self) -> int | None:
        """How many the model has, if its config says."""
        config = self.model.config
        count = config.get("max_position_embeddings") or (
            not config.get("is_encoder_decoder") and config.get("n_positions")
        )
        return count - 2 * (config.get("model_type") in _COUNT_FROM_TWO) if count else None

    def usual_length(self, most: int) -> int:
        limits = (self.settings.get("model_max_length"), self.model.settings(SENTENCE).get("max_seq_length"))
        return int(min(filter(None, (*limits, self.positions, most))))

    @property
    def has_chat_template(self) -> bool:
        return bool(self._template)

    def chat_template(self) -> chat.ChatTemplate:
        text = self._template or chat.PLAIN
        if isinstance(text, list):  # several, by name
            text = next((each for each in text if each["name"] == "default"), text[0])["template"]
        return chat.ChatTemplate(text, self.special)

    def encode(self, texts: list[Any], longest: int | None = None, specials: bool = True) -> list[Encoding]:
        """Texts, or pairs of them. What is cut off one is its `overflowing`."""
        with tokenizer.blamed("The tokenizer cannot encode this text"):
            self.backend.enable_truncation(longest) if longest else self.backend.no_truncation()
            return self.backend.encode_batch(texts, add_special_tokens=specials)


def _files(model: Published, given: str | None) -> dict[str, bytes]:
    name, names = hub.as_name(given or model.tokenizer_folder), (*tokenizer.FILES, _LIST)
    path = Path(name) if Path(name).exists() or not hub.could_name_a_model(name) else hub.download(name, names)
    if not path.exists():
        raise Error(f"There is no tokenizer at {name}.")
    folder = path if path.is_dir() else path.parent
    files = {each: folder / each for each in names if (folder / each).is_file()}
    if not path.is_dir() and path.name not in names:
        files = {_MAIN if path.suffix.lower() == ".json" else _LIST: path}
    if files.keys().isdisjoint([_MAIN, _LIST, "merges.txt"]):
        raise Error(f"There is no {_MAIN} or {_LIST} in {folder}. Name the model's tokenizer with --tokenizer.")
    contents = tokenizer.contents_of(files)
    if _MAIN not in files and _LIST in files:
        with tempfile.TemporaryDirectory() as scratch:
            Vocabulary.load(files[_LIST]).save_json(Path(scratch))
            contents[_MAIN] = Path(scratch, _MAIN).read_bytes()
    return contents
