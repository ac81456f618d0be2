"""How a BERT's text is cut into tokens, beyond its list of them, and the files in which transformers says so.

tokenizer.json has every step. tokenizer_config.json has switches for BERT's normalizer, and names the special tokens.
"""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from stageline.data.text import encodable, read_json_object
from stageline.data.values import truth

Json = dict[str, Any]

TOKENS, TOKENIZER, CONFIG = "vocab.txt", "tokenizer.json", "tokenizer_config.json"
_OLD_SPECIAL, _OLD_ADDED = "special_tokens_map.json", "added_tokens.json"
FILES = (TOKENS, TOKENIZER, CONFIG, _OLD_SPECIAL, _OLD_ADDED)

SPECIAL_TOKENS = ("[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]")
_ROLES = ("pad_token", "unk_token", "cls_token", "sep_token", "mask_token")

# Each key of the config, and what tokenizer.json's normalizer calls it.
_SWITCHES = {
    "do_lower_case": "lowercase",
    "strip_accents": "strip_accents",
    "tokenize_chinese_chars": "handle_chinese_chars",
}
# These classes run tokenizer.json as it is, whatever the switches say.
_GENERIC_CLASSES = ("PreTrainedTokenizerFast", "TokenizersBackend")


def _bert_normalizer() -> Json:
    """A `lowercase` of None is not settled yet. A `strip_accents` of None follows it."""
    switches = {"clean_text": True, "handle_chinese_chars": True, "strip_accents": None, "lowercase": None}
    return {"type": "BertNormalizer", **switches}


@dataclass(frozen=True)
class TokenizerOptions:
    """The steps are in the form that they have in tokenizer.json. The defaults are those of Google's BERT."""

    normalizer: Json | None = field(default_factory=_bert_normalizer)
    pre_tokenizer: Json | None = field(default_factory=lambda: {"type": "BertPreTokenizer"})
    prefix: str = "##"  # of the pieces that go on with a word
    longest_word: int = 100
    special: tuple[str, ...] = SPECIAL_TOKENS
    added: tuple[Json, ...] = ()  # tokens that are found in the text before it is cut into words

    @classmethod
    def of_tokenizer(cls, content: Json) -> Self:
        """From the content of a tokenizer.json."""
        usual, model = cls(), content["model"]
        normalizer = content.get("normalizer", usual.normalizer)
        if isinstance(normalizer, dict) and normalizer.get("type", "BertNormalizer") == "BertNormalizer":
            normalizer = _bert_normalizer() | normalizer
        pad, unk, *others = SPECIAL_TOKENS
        return cls(
            normalizer,
            content.get("pre_tokenizer", usual.pre_tokenizer),
            model.get("continuing_subword_prefix", usual.prefix),
            model.get("max_input_chars_per_word", usual.longest_word),
            (pad, model.get("unk_token", unk), *others),
            _in_order({token["id"]: token for token in content.get("added_tokens", ())}),
        )

    def switched(self, config: Path) -> Self:
        """With the casing, the accents and the Chinese characters as a tokenizer_config.json has them."""
        switches = read_switches(config)
        if _is_bert(self.normalizer) or (switches and self.normalizer is None):
            return replace(self, normalizer=(self.normalizer or _bert_normalizer()) | switches)
        return self

    def configured(self, folder: Path) -> Self:
        """With all that the other files in the tokenizer's folder say."""
        config, old_special, old_added = (_read(folder / name) for name in (CONFIG, _OLD_SPECIAL, _OLD_ADDED))
        _warn_of_ignored(config, folder / CONFIG)
        if "added_tokens_decoder" not in config:  # transformers wrote the two older files instead
            config |= old_special
        special = tuple(_text(config.get(role) or usual) for role, usual in zip(_ROLES, self.special, strict=True))

        more = config.get("extra_special_tokens") or config.get("additional_special_tokens") or []
        more = [_text(token) for token in (more.values() if isinstance(more, dict) else more)]
        numbered = config.get("added_tokens_decoder") or {
            number: {"content": text, "special": text in more} for text, number in old_added.items()
        }
        tokens = [*self.added, *_in_order(numbered), *(_added({"content": text, "special": True}) for text in more)]
        added: dict[str, Json] = {}
        for token in tokens:
            added.setdefault(token["content"], token)

        options = replace(self, special=special, added=tuple(added.values()))
        return options.switched(folder / CONFIG) if (folder / CONFIG).is_file() else options

    @property
    def lower_case(self) -> bool | None:
        return _lower_cases(self.normalizer)

    def settled(self, lower_case: bool) -> Self:
        """With this casing, and in one spelling, so that options which do the same are equal."""
        normalizer = self.normalizer if self.lower_case == lower_case else _cased(self.normalizer, lower_case)
        if normalizer and _is_bert(normalizer) and normalizer["strip_accents"] == lower_case:
            normalizer = normalizer | {"strip_accents": None}
        return replace(self, normalizer=normalizer)

    @property
    def are_usual(self) -> bool:
        """Whether a vocab.txt and the casing say all."""
        return self == TokenizerOptions().settled(bool(self.lower_case))

    def tokenizer(self, ids: Mapping[str, int], pieces: Sequence[str], *, whole: bool) -> Json:
        """The content of a tokenizer.json. Unless it is `whole`, it neither finds nor adds the special tokens."""
        _, unk, cls, sep, _ = self.special
        special = [_added({"content": text, "special": True}) for text in self.special if whole]
        tokens = {token["content"]: token for token in (*special, *self.added)}
        added = [{"id": ids[text], **token} for text, token in tokens.items()]
        framing = {"type": "BertProcessing", "cls": [cls, ids[cls]], "sep": [sep, ids[sep]]}
        return {
            "version": "1.0",
            "added_tokens": sorted(added, key=lambda token: token["id"]),
            "normalizer": self.normalizer,
            "pre_tokenizer": self.pre_tokenizer,
            "post_processor": framing if whole else None,
            "decoder": {"type": "WordPiece", "prefix": self.prefix, "cleanup": True},
            "model": {
                "type": "WordPiece",
                "unk_token": unk,
                "continuing_subword_prefix": self.prefix,
                "max_input_chars_per_word": self.longest_word,
                "vocab": {token: number for number, token in enumerate(pieces)},
            },
        }

    def config(self) -> Json:
        """The content of a tokenizer_config.json. It names BERT's own class only if that can do the same."""
        names = dict(zip(_ROLES, self.special, strict=True))
        normalizer = self.normalizer or {}
        rest = replace(self, normalizer=_bert_normalizer(), special=SPECIAL_TOKENS, added=())
        if _is_bert(normalizer) and normalizer["clean_text"] and rest == TokenizerOptions():
            switches = {key: normalizer[name] for key, name in _SWITCHES.items()}
            return {"tokenizer_class": "BertTokenizer", **switches, **names}
        inputs = ["input_ids", "token_type_ids", "attention_mask"]
        return {"tokenizer_class": _GENERIC_CLASSES[0], "model_input_names": inputs, **names}


def read_switches(config: Path) -> dict[str, bool | None]:
    """Those that a tokenizer_config.json sets, under the normalizer's names."""
    content = read_json_object(config)
    if content.get("tokenizer_class") in _GENERIC_CLASSES and config.with_name(TOKENIZER).is_file():
        return {}
    stated = {key: content[key] for key in _SWITCHES if content.get(key) is not None}
    following = {"strip_accents": None} if "strip_accents" in content else {}  # null, unless it is stated
    return {**following, **{_SWITCHES[key]: truth(f"{config}: {key}", value) for key, value in stated.items()}}


def _warn_of_ignored(config: Json, path: Path) -> None:
    """These are options of tokenizers that are written in Python, which `tokenizers` has no steps for."""
    usual = {
        "do_basic_tokenize": True,
        "never_split": [],
        "word_tokenizer_type": "basic",
        "subword_tokenizer_type": "wordpiece",
    }
    for key, value in usual.items():
        if config.get(key) not in (None, value):
            warnings.warn(f"{path} sets {key}, which is not supported. Text is tokenised without it.", stacklevel=2)


def _read(path: Path) -> Json:
    return read_json_object(path) if path.is_file() else {}


def _text(token: Any) -> str:
    """transformers writes a token as its text, or as an object that has it."""
    text = token["content"] if isinstance(token, dict) else token
    if not isinstance(text, str) or not text:
        raise ValueError(f"a token must be text, not {text!r}")
    return encodable(text)


def _added(token: Json) -> Json:
    """An added token, with every field that tokenizer.json needs."""
    special = bool(token.get("special"))
    fields = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": not special, "special": special}
    return {"content": _text(token), **{name: bool(token.get(name, usual)) for name, usual in fields.items()}}


def _in_order(numbered: Mapping[Any, Json]) -> tuple[Json, ...]:
    return tuple(_added(numbered[number]) for number in sorted(numbered, key=int))


def _is_bert(normalizer: Json | None) -> bool:
    return normalizer is not None and normalizer.get("type") == "BertNormalizer"


def _lower_cases(normalizer: Json | None) -> bool | None:
    match normalizer:
        case {"type": "Sequence", "normalizers": steps}:
            return any(map(_lower_cases, steps))
        case {"type": "BertNormalizer", "lowercase": lower_case}:
            return lower_case
        case {"type": "Lowercase"}:
            return True
    return False


def _cased(normalizer: Json | None, lower_case: bool) -> Json | None:
    """The normalizer with lower-casing added to it, or taken out."""
    if normalizer and _is_bert(normalizer):
        return normalizer | {"lowercase": lower_case}
    steps = [] if normalizer is None else normalizer.get("normalizers", [normalizer])
    if lower_case:
        steps = [*steps, {"type": "Lowercase"}]
    else:
        steps = [_cased(step, False) if _lower_cases(step) else step for step in steps if step["type"] != "Lowercase"]
    return {"type": "Sequence", "normalizers": steps}
