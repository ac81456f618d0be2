"""A model's chat template, which turns a conversation into the text that the model was trained on."""

import datetime
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from stageline.ir.errors import Error

Messages = Sequence[Mapping[str, Any]]

# For a model that has none: each turn is a line, and an answer ends the text.
PLAIN = "{% for m in messages %}{{ m.content + (eos_token if m.role == 'assistant' else '\\n') }}{% endfor %}"


class ChatTemplate:
    """It comes with a download, so it runs in Jinja's sandbox. `tokens` has the special ones, such as eos_token."""

    def __init__(self, text: str, tokens: Mapping[str, str]) -> None:
        from jinja2 import TemplateError, sandbox

        jinja = sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        jinja.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False} | options)
        jinja.globals |= {"raise_exception": _refuse, "strftime_now": datetime.datetime.now().strftime, **tokens}
        # transformers has a tag of its own to mark the answers, which changes no text.
        text = re.sub(r"(\{%-?\s*)generation\b", r"\1if true", re.sub(r"(\{%-?\s*)endgeneration\b", r"\1endif", text))
        try:
            self._template = jinja.from_string(text)
        except TemplateError as error:
            raise Error(f"The model's chat template is not valid: {error}.") from None

    def text(self, messages: Messages, opens_answer: bool = False) -> str:
        try:
            return self._template.render(messages=messages, add_generation_prompt=opens_answer)
        except Exception as error:  # a template is a program
            raise Error(f"The model's chat template fails on this conversation: {error}") from None

    def with_answers(self, messages: Messages) -> tuple[str, list[tuple[int, int]]]:
        """The text, and where the assistant's turns start and end in it. Some templates rewrite all but the last."""
        whole, spans = self.text(messages), []
        for at in (at for at, message in enumerate(messages) if at and message["role"] == "assistant"):
            before, through = self.text(messages[:at], opens_answer=True), self.text(messages[: at + 1])
            if whole.startswith(through):
                start = next(
                    (n for n, pair in enumerate(zip(before, through, strict=False)) if len(set(pair)) > 1), None
                )
                spans.append((len(before) if start is None else start, len(through)))
        return whole, spans


def _refuse(reason: str) -> None:
    raise ValueError(reason)
