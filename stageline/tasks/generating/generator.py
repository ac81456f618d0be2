"""From prompts to text, a token at a time."""

import itertools
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, Self

import numpy as np

from stageline.data.chat import Messages
from stageline.data.text import encodable
from stageline.frontend.source import Source
from stageline.ir.errors import Error
from stageline.ir.files import PathLike
from stageline.tasks.generating.decoding import Decoder
from stageline.tasks.generating.sampling import Sampling
from stageline.tasks.reading.published import GENERATION, Published
from stageline.tasks.reading.tokens import Tokens
from stageline.train.options.layout import LayoutSettings

Prompt = str | Messages

_ROWS = 16  # of a micro-batch, at most
_CONTEXT = 4  # of a prompt's tokens, after which the new ones are spelt with the right spaces


class Generator:
    """Holds a model, for any number of prompts. `layout` has a session's options, such as `devices`."""

    def __init__(self, model: PathLike, *, tokenizer: str | None = None, **layout: Any) -> None:
        arguments, published = LayoutSettings(**LayoutSettings.read(layout)).session_arguments(), Published(model)
        self._open(published, *published.graphs(), tokenizer, arguments)

    @classmethod
    def of(cls, *arguments: Any) -> Self:
        """For a model that has been read already."""
        generator = cls.__new__(cls)
        generator._open(*arguments)
        return generator

    def _open(
        self, model: Published, encoder: Source | None, source: Source, tokenizer: str | None, layout: Mapping[str, Any]
    ) -> None:
        self._model, self._tokens = model, Tokens(model, tokenizer)
        if "mask_token" in self._tokens.special and not any(name.startswith("past") for name in source.feeds):
            raise Error(f"{model.name} is an encoder, which does not generate text.")
        self._settings = model.config | model.settings(GENERATION)
        ends = self._settings.get("eos_token_id", self._tokens.id_of("eos_token"))
        self._ends = {*(ends if isinstance(ends, list) else [ends])}
        self._ends |= {self._tokens.id_of("eos_token")} if model.record else set()  # which ended the tuning's texts
        self._devices = layout["devices"] if isinstance(layout["devices"], int) else 1
        self._decoder = Decoder(encoder, source, layout)

    def tokens(self, prompts: Sequence[Prompt], **sampling: Any) -> Iterator[tuple[int, int]]:
        """A prompt's number and its next token, as each is chosen. The last may be one that ends a text."""
        s = self._sampling(sampling)
        return self._generated([self._encoded(prompt, s) for prompt in prompts], s)

    def stream(self, prompts: Sequence[Prompt], **sampling: Any) -> Iterator[tuple[int, str | None]]:
        """A prompt's number and the next piece of its text, or None at its end."""
        s = self._sampling(sampling)
        encoded, spell = [self._encoded(prompt, s) for prompt in prompts], self._tokens.backend.decode
        ids = [[] if self._decoder.has_encoder or s.chat else each[-_CONTEXT:] for each in encoded]
        shown, left = [len(spell(each)) for each in ids], [self._room(each, s) for each in encoded]
        for number, token in self._generated(encoded, s):
            ids[number] += [] if token in self._ends else [token]
            left[number] = 0 if token in self._ends else left[number] - 1
            text = spell(ids[number])
            if len(text) > shown[number] and not (left[number] and text.endswith("\ufffd")):  # half of a letter waits
                yield number, text[shown[number] :]
                shown[number] = len(text)
            if not left[number]:
                yield number, None

    def texts(self, prompts: Sequence[Prompt], **sampling: Any) -> list[str]:
        texts = [""] * len(prompts)
        for number, piece in self.stream(prompts, **sampling):
            texts[number] += piece or ""
        return texts

    def _sampling(self, given: Mapping[str, Any]) -> Sampling:
        s = Sampling(**Sampling.read(given))
        chat = bool(self._model.record.get("chat")) if s.chat is None else s.chat
        return replace(
            s, chat=chat, repetition_penalty=s.repetition_penalty or self._settings.get("repetition_penalty")
        )

    def _encoded(self, prompt: Prompt, s: Sampling) -> list[int]:
        is_chat = s.chat or not isinstance(prompt, str)
        if is_chat:
            messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
            prompt = self._tokens.chat_template().text(messages, opens_answer=True)
        specials = not (is_chat and self._tokens.has_chat_template)
        ids = self._tokens.encode([encodable(str(prompt))], specials=specials)[0].ids
        if not ids and (start := self._tokens.id_of("bos_token")) is not None:
            ids = [start]
        if not ids:
            raise Error("A prompt is empty, and the model has no token that starts a text.")
        if (room := self._room(ids, s)) < 1:
            raise Error(f"A prompt has {len(ids):,} tokens, and the model has {self._tokens.positions:,} positions.")
        if room < s.max_new_tokens:
            warnings.warn(f"After a prompt of {len(ids):,} tokens, the model has room for {room:,} more.", stacklevel=3)
        return ids

    def _room(self, prompt: Sequence[int], s: Sampling) -> int:
        positions = None if self._decoder.has_encoder else self._tokens.positions
        return min(s.max_new_tokens, positions - len(prompt)) if positions else s.max_new_tokens

    def _generated(self, prompts: list[list[int]], s: Sampling) -> Iterator[tuple[int, int]]:
        """Each device has a micro-batch or more to work on. Prompts that have the same room go together."""
        rows, count = (_ROWS, self._devices) if self._decoder.takes_padding else (1, 4 * self._devices - 3)
        for room, alike in itertools.groupby(range(len(prompts)), lambda number: self._room(prompts[number], s)):
            while numbers := list(itertools.islice(alike, rows * count)):
                groups = [part.tolist() for part in np.array_split(numbers, min(count, len(numbers)))]
                yield from self._together(groups, prompts, room, s)

    def _together(
        self, groups: list[list[int]], prompts: list[list[int]], room: int, s: Sampling
    ) -> Iterator[tuple[int, int]]:
        pad, start = self._tokens.pad, self._settings.get("decoder_start_token_id") or 0
        batches = [self._decoder.batch([prompts[number] for number in group], pad, start) for group in groups]
        going = {number: np.random.default_rng([s.seed, number]) for group in groups for number in group}
        for left in reversed(range(room)):
            for group, batch, logits in zip(groups, batches, self._decoder.step(batches, left), strict=True):
                chosen = [pad] * len(group)
                for row, number in ((row, number) for row, number in enumerate(group) if number in going):
                    if np.isnan(logits[row].max()):
                        raise Error(f"{self._model.name} gives NaN for the next token.")
                    chosen[row] = s.choose(logits[row], batch.ids[row, batch.mask[row] > 0], going[number])
                    yield number, chosen[row]
                    if chosen[row] in self._ends:
                        del going[number]
                batch.append(chosen)
            if not going:
                return

    def close(self) -> None:
        self._decoder.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def generate(model: PathLike, prompts: str | Sequence[Prompt], **settings: Any) -> Any:
    """The text that follows a prompt, or a list for several. The `settings` are the flags of `stageline generate`."""
    sampling = {name: settings.pop(name) for name in Sampling.options() if name in settings}
    Sampling.read(sampling)
    with Generator(model, **settings) as generator:
        texts = generator.texts([prompts] if isinstance(prompts, str) else prompts, **sampling)
    return texts[0] if isinstance(prompts, str) else texts
