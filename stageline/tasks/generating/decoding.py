"""A decoder's steps, with each layer's keys and values left on the device that made them."""

import warnings
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from stageline.frontend import decoders
from stageline.frontend.attaching.feeding import builder_for, self_fed, with_computed_feeds, with_nodes
from stageline.frontend.decoders import BRANCH, IDS, MASK, POSITIONS
from stageline.frontend.source import Source
from stageline.ir import protos
from stageline.ir.errors import Error, listed
from stageline.ir.graph import Value
from stageline.runtime.distributed.world import world
from stageline.runtime.outputs import RESIDENT, Mode
from stageline.runtime.runner import Runner
from stageline.runtime.session import BareSession
from stageline.tasks.heads import main_output

_NEXT = "stageline/next_logits"
_SOURCE_MASK, _MEMORY = "encoder_attention_mask", "encoder_hidden_states"


@dataclass
class Batch:
    """Sequences that grow together, as one micro-batch. They are padded on the left."""

    ids: np.ndarray
    mask: np.ndarray
    kept: dict[str, Any] = field(default_factory=dict)  # feeds from earlier steps, and from an encoder
    cached: int = 0  # tokens

    def append(self, tokens: Sequence[int]) -> None:
        self.ids = np.column_stack([self.ids, tokens])
        self.mask = np.column_stack([self.mask, np.ones(len(tokens), np.int64)])


class Decoder:
    """The first step runs the model with no cache, and the later ones a token at a time. Both share the weights."""

    def __init__(self, encoder: Source | None, source: Source, layout: Mapping[str, Any]) -> None:
        if world().size > 1:
            raise Error("Text is generated in one process. Run it without mpiexec.")
        caches, self._stack = decoders.caches(source), ExitStack()
        known = {IDS, MASK, POSITIONS, BRANCH, *caches, *((_SOURCE_MASK, _MEMORY) if encoder else ())}
        if IDS not in source.feeds or not known.issuperset(source.feeds):
            raise Error(f"The model has the inputs {listed(source.feeds)}, which are not those of a decoder of text.")
        from_encoder = [x for x in caches if encoder and x.replace("past_key_values", "present") in encoder.outputs]
        self._caches = {name: present for name, present in caches.items() if present and name not in from_encoder}
        if not self._caches:
            warnings.warn("The model has no key/value cache, so each token runs all of the text again.", stacklevel=4)
        # Padding on the left needs a mask and positions. GroupQueryAttention takes all padding to be on the right.
        counts_itself = any(node.op_type == "GroupQueryAttention" for node in protos.all_nodes(source.nodes))
        has_room = not isinstance(source.feeds[IDS].shape[0], int)
        self.takes_padding = has_room and (
            bool(encoder) or ({MASK, POSITIONS} <= source.feeds.keys() and not counts_itself)
        )
        self.has_encoder = bool(encoder)

        source = _with_next_logits(source)
        first = self_fed(source, [name for name in source.feeds if name not in (*self._caches, BRANCH)])
        later = with_computed_feeds(source, lambda b: {BRANCH: b.constant([True])} if BRANCH in source.feeds else {})
        with self._stack as stack:
            self._session = stack.enter_context(BareSession(source, outputs=[_NEXT], **layout))
            self._encoder = encoder and stack.enter_context(BareSession(encoder, **layout))
            self._stack = stack.pop_all()
        self._first = self._runner(first, list(self._caches))
        self._later = self._runner(later, [name for name in self._caches if not decoders.is_of_encoder(name)])

    def _runner(self, source: Source, caches: Sequence[str]) -> Runner:
        modes: dict[str, Mode] = {_NEXT: 1, **{self._caches[name]: RESIDENT for name in caches}}
        request = replace(self._session._main.request, source=source, outputs=list(modes))
        return Runner(self._session._shared, request, modes)

    def batch(self, prompts: Sequence[Sequence[int]], pad: int, start: int) -> Batch:
        """With an encoder, that reads the prompts, and the decoder begins with the token `start`."""
        ids, mask = (np.full((len(prompts), max(map(len, prompts))), x, np.int64) for x in (pad, 0))
        for row, prompt in enumerate(prompts):
            place = slice(0, len(prompt)) if self._encoder else slice(-len(prompt), None)
            ids[row, place], mask[row, place] = prompt, 1
        if not self._encoder:
            return Batch(ids, mask)
        results = self._encoder.run({IDS: ids, MASK: mask})
        kept = {name.replace("present", "past_key_values"): x for name, x in results.items()}
        kept |= {_SOURCE_MASK: mask, _MEMORY: next(iter(results.values()))}
        return Batch(np.full((len(ids), 1), start), np.ones((len(ids), 1), np.int64), kept)

    def step(self, batches: Sequence[Batch], more: int) -> list[np.ndarray]:
        """The logits of each sequence's next token. So many `more` steps may follow."""
        runner = self._later if batches[0].cached else self._first
        feeds = [_feeds(batch, runner.feeds) for batch in batches]
        with self._session._in_use():
            plan, outputs = runner.run({name: [x[name] for x in feeds] for name in runner.feeds}, 1, len(batches))
        for number, batch in enumerate(batches if self._caches else ()):
            batch.kept |= {name: outputs[x][number] for name, x in self._caches.items() if x in outputs}
            batch.cached = batch.ids.shape[1]
            if runner is self._first:
                self._later.plans.expect(self._shapes_after(batch, more), like=plan)
        return [logits[:, 0] for logits in outputs[_NEXT]]

    def _shapes_after(self, batch: Batch, steps: int) -> tuple[tuple[str, tuple[int, ...]], ...]:
        """Of the later steps' feeds, so that one plan serves them all."""
        shapes = {
            name: [*x.shape] for name, x in _feeds(replace(batch, cached=batch.cached - 1), self._later.feeds).items()
        }
        for name, shape in shapes.items():
            if name == MASK:
                shape[1] += steps + 1
            elif name in self._caches and not decoders.is_of_encoder(name):
                shape[-2] += steps
        return tuple((name, tuple(shape)) for name, shape in shapes.items())

    def close(self) -> None:
        self._stack.close()


def _with_next_logits(source: Source) -> Source:
    b, logits = builder_for(source), main_output(source)
    scores = b.tensor(Value(logits, source.declared_types[logits], (None, None, None)))
    return with_nodes(source, b, {_NEXT: scores[:, -1:]})


def _feeds(batch: Batch, wanted: Mapping[str, Value]) -> dict[str, Any]:
    positions = np.maximum(batch.mask.cumsum(1) - 1, 0)
    new = {IDS: batch.ids[:, batch.cached :], MASK: batch.mask, POSITIONS: positions[:, batch.cached :]}
    return {name: new[name] if name in new else batch.kept[name] for name in wanted}
