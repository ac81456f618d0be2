"""Next-token prediction: on plain text, or on the answers in conversations."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from stageline.builder import losses
from stageline.builder.builder import Builder
from stageline.data.chat import Messages
from stageline.data.text import encodable
from stageline.frontend.source import Source
from stageline.ir.errors import Error
from stageline.ops.tensor import Tensor
from stageline.tasks import heads
from stageline.tasks.kinds.mlm import OfTokens
from stageline.tasks.kinds.task import LABELS, LOGITS, LOSS, Example
from stageline.tasks.reading import columns
from stageline.tasks.reading.cells import as_list
from stageline.tasks.reading.inputs import Text
from stageline.tasks.reading.table import Table

_PROMPTS = ("instruction input", "instruction context", "prompt", "instruction", "question", "input", "query", "user")
_ANSWERS = ("completion", "answer", "response", "output", "assistant", "target")
_CONVERSATIONS = ("messages", "conversation", "conversations")
_ROLES = {"human": "user", "gpt": "assistant"}  # as ShareGPT has them


class Lm(OfTokens):
    """An example's target is its tokens one place further on, where those are to be learnt."""

    suffix, longest = "ForCausalLM", 1024

    @classmethod
    def new_names(cls, source: Source) -> list[str]:
        return [LOSS, LABELS] if LOGITS in source.outputs else super().new_names(source)

    def learn(self, table: Table) -> None:
        if "mask_token" in self.inputs.tokens.special and self.pooling != "last":
            raise Error(f"{self.model.name} is an encoder, which would see the tokens to predict. Its task is mlm.")
        if "eos_token" not in self.inputs.tokens.special:
            raise Error(f"The tokenizer of {self.model.name} has no token that ends a text.")
        has_answers = self.s.label_column or (not self.s.text_column and columns.by_name(table, _ANSWERS))
        self.record["targets"] = self.label_columns(table, _ANSWERS)[:1] if has_answers else []
        self.record["inputs"] = self.input_columns(table, self.record["targets"])
        self.record["chat"] = bool(has_answers) or any(map(_conversation, table.cells(self.record["inputs"][0])[:100]))

    def find_inputs(self, table: Table, taken: Sequence[str]) -> list[str]:
        usual = (*_PROMPTS, *columns.TEXTS) if taken else (*_CONVERSATIONS, *columns.TEXTS, *_PROMPTS)
        return columns.find(table, "--text-column", self.s.text_column, usual, columns.TEXT_TESTS, taken)

    def prompts(self, table: Table) -> list[Any]:
        """Each row's conversation, or its columns of text as paragraphs. None if it has neither."""
        found = self.input_columns(table, columns.by_name(table, _ANSWERS) if self.record.get("targets") else ())
        rows = list(zip(*map(table.cells, found), strict=True))
        texts = [encodable("\n\n".join(str(x) for x in row if x is not None)) for row in rows]
        for at in (at for at, text in enumerate(texts) if not text):
            table.note(at, f"an empty {found[0]!r}")
        return [_conversation(row[0]) or text or None for row, text in zip(rows, texts, strict=True)]

    def examples(self, table: Table, labelled: bool = True) -> list[Example]:
        prompts = self.prompts(table)
        if not self.record["chat"]:
            return self._windows({at: text for at, text in enumerate(prompts) if isinstance(text, str)})
        turns = [[{"role": "user", "content": x}] if isinstance(x, str) else x for x in prompts]
        if self.record["targets"]:
            column = self.label_columns(table, _ANSWERS)[0]
            for at, cell in enumerate(table.cells(column)):
                answer = _conversation(cell) or [{"role": "assistant", "content": encodable(str(cell))}]
                turns[at] = turns[at] and [*turns[at], *([] if cell is None else answer)]
        return self._answers(table, {at: messages for at, messages in enumerate(turns) if messages})

    def _windows(self, texts: dict[int, str]) -> list[Example]:
        """A long text is several examples."""
        tokens, size, examples = self.inputs.tokens, self.inputs.longest, []
        for at, encoding in zip(texts, tokens.encode(list(texts.values())), strict=True):
            ids = np.array([*encoding.ids, tokens.id_of("eos_token")], np.int32)
            windows = (ids[start : start + size + 1] for start in range(0, len(ids) - 1, size))
            examples += [Example(at, Text(window[:-1]), window[1:]) for window in windows]
        return examples

    def _answers(self, table: Table, conversations: dict[int, Messages]) -> list[Example]:
        tokens, template, examples = self.inputs.tokens, self.inputs.tokens.chat_template(), []
        for at, messages in conversations.items():
            try:
                text, spans = template.with_answers(messages)
            except Error as error:
                raise Error(f"{table.place(at)}: {error}") from None
            (encoding,) = tokens.encode([text], specials=not tokens.has_chat_template)
            ids, ends = np.array(encoding.ids, np.int32), np.array([end for _, end in encoding.offsets])
            is_answer = sum(((start < ends) & (ends <= end) for start, end in spans), np.zeros(len(ids), bool))
            labels = np.where(is_answer, ids, losses.IGNORED)[1 : self.inputs.longest + 1]
            if (labels == losses.IGNORED).all():
                table.note(at, f"no answer within its first {self.inputs.longest} tokens" if spans else "no answer")
                continue
            if len(labels) < len(ids) - 1:
                self.inputs.note_cut(table, at)
            examples.append(Example(at, Text(ids[: len(labels)]), labels))
        return examples

    def targets(self, examples: Sequence[Example]) -> np.ndarray:
        return self.inputs.padded([x.target for x in examples], losses.IGNORED)

    def head(self, b: Builder, tensors: heads.Tensors) -> dict[str, Tensor]:
        if (logits := self.own_logits(tensors)) is None:
            raise Error(f"{self.model.name} has no output that scores each next token. Export it for text generation.")
        return self.with_loss(b, logits)


def _conversation(cell: Any) -> Messages | None:
    turns = as_list(cell)
    if not turns or not all(isinstance(turn, dict) for turn in turns):
        return None
    spoken = ((str(x.get("role") or x.get("from")), x.get("content") or x.get("value") or "") for x in turns)
    return [{"role": _ROLES.get(role, role), "content": encodable(str(content))} for role, content in spoken]
