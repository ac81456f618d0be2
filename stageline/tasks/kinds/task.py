"""What a task is: examples from a table, a head with its loss, and scores."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np

from stageline.builder.builder import Builder
from stageline.data.datasets import ArrayRows, Arrays
from stageline.frontend import decoders
from stageline.frontend.attaching.feeding import self_fed
from stageline.frontend.source import Source
from stageline.ir.errors import Error
from stageline.ops.tensor import Tensor
from stageline.tasks import heads
from stageline.tasks.reading import columns
from stageline.tasks.reading.inputs import Images, Texts, image_input
from stageline.tasks.reading.published import POOLING, Published
from stageline.tasks.reading.table import Table
from stageline.tasks.settings import TaskSettings
from stageline.train.session import Session

LOGITS, LABELS, LOSS = "logits", "labels", "loss"
HEAD = "new_head"  # the start of the names of a head's own weights

Randoms = Sequence[np.random.Generator]  # one for each example

_IMAGES = ("image", "img", "image_path", "path", "file", "file_name", "filename")
_POOLED_BY = {"cls_token": "first", "lasttoken": "last", "max_tokens": "max", "mean_tokens": "mean"}
_DEVIATION = 0.02  # of a new layer's weights


class Example(NamedTuple):
    row: int  # of its table
    input: Any
    target: Any = None


class Task:
    """`record` is what it has learnt of the data, such as its columns and labels. The tuned folder keeps that."""

    suffix: ClassVar[str] = ""  # of the class in transformers that the tuned model is
    result: ClassVar[str] = LOGITS  # the output that the head adds
    longest: ClassVar[int] = 512  # tokens, by default
    takes_images: ClassVar[bool] = False

    def __init__(self, model: Published, source: Source, s: TaskSettings, record: Mapping[str, Any]) -> None:
        self.model, self.source, self.s, self.record = model, source, s, dict(record)
        picture = image_input(source)
        if picture and not self.takes_images:
            raise Error(f"{model.name} takes images, and the task {s.task} is for text.")
        self.inputs: Any = Images(model, picture, s) if picture else Texts(model, source, s, self.longest)
        self.confusions: list[tuple[str, str, int]] = []  # at the latest scoring: right, predicted, and how often

    @classmethod
    def new_names(cls, source: Source) -> list[str]:
        """Those that its head gives to tensors."""
        return [cls.result, LOSS, LABELS]

    def learn(self, table: Table) -> None:
        """Fills the record from the training data."""
        self.record["inputs"] = self.input_columns(table)

    def assume(self, classes: Sequence[str]) -> None:
        """Fills as much of the record as the head needs, when there is no data."""
        if classes:
            raise Error(f"The task {self.s.task} has no classes.")

    def examples(self, table: Table, labelled: bool = True) -> list[Example]:
        """Rows that cannot be used are noted in the table."""
        raise NotImplementedError

    def head(self, b: Builder, tensors: heads.Tensors) -> dict[str, Tensor]:
        """The result, the loss and any other scalars."""
        raise NotImplementedError

    def batch(self, examples: Sequence[Example], randoms: Randoms, training: bool) -> Arrays:
        feeds = self.inputs.feeds([x.input for x in examples], randoms if training else None)
        return feeds if examples[0].target is None else feeds | {LABELS: self.targets(examples)}

    def targets(self, examples: Sequence[Example]) -> np.ndarray:
        return np.array([x.target for x in examples])

    def score(self, session: Session, data: "Examples", size: int) -> dict[str, float]:
        raise NotImplementedError

    def predictions(self, results: Any, examples: Sequence[Example]) -> dict[str, list[Any]]:
        """New columns, from each example's result."""
        raise NotImplementedError

    def config(self) -> dict[str, Any]:
        """What changes in config.json."""
        return {}

    def fed(self, source: Source) -> Source:
        """The model as `batch` feeds it."""
        return source if isinstance(self.inputs, Images) else self_fed(source, self.inputs.names.values())

    def results(self, session: Session, data: "Examples", size: int) -> Any:
        return session.predict(data, batch_size=size, outputs=[self.result])[self.result]

    def input_columns(self, table: Table, taken: Sequence[str] = ()) -> list[str]:
        """As in the training data, if the table has those."""
        before = self.record.get("inputs", [])
        if before and (found := columns.as_before(table, self.s.text_column or before)):
            return found
        found = self.find_inputs(table, taken)
        if before and len(found) != len(before):
            raise Error(f"The model was tuned on {len(before)} columns of text, and {table.name} has {len(found)}.")
        return found

    def find_inputs(self, table: Table, taken: Sequence[str]) -> list[str]:
        is_text = isinstance(self.inputs, Texts)
        usual = (*columns.PAIRS, *columns.TEXTS) if is_text else _IMAGES
        found = columns.find(table, "--text-column", self.s.text_column, usual, columns.TEXT_TESTS, taken)
        if len(found) > 1 + is_text:
            raise Error(f"The task {self.s.task} takes one image, one text or a pair of texts, and not {len(found)}.")
        if is_text and table.origins[0][1] is None:
            raise Error(f"{table.name} holds images, and {self.model.name} takes text.")
        return found

    def label_columns(
        self, table: Table, usual: columns.Usual, tests: Sequence[columns.Test] = (columns.is_anything, columns.repeats)
    ) -> list[str]:
        if found := columns.as_before(table, self.record.get("targets", [])):
            return found
        given = self.s.label_column
        named = columns.as_before(table, given) if given else columns.by_name(table, usual, self.s.text_column)
        return columns.find(table, "--label-column", given, usual, tests, self.input_columns(table, named))

    def pooled(self, tensors: heads.Tensors, features: str) -> Tensor:
        x, mask = tensors[features], None
        if isinstance(self.inputs, Texts) and x.ndim == 3:
            names = self.inputs.names
            mask = tensors[names["mask"]] if "mask" in names else tensors[names["ids"]] != self.inputs.tokens.pad
        return heads.pooled(x, mask, self.pooling)

    @property
    def pooling(self) -> str:
        modes = self.model.settings(POOLING)
        own = [name for mode, name in _POOLED_BY.items() if modes.get(f"pooling_mode_{mode}")]
        own += [name for mode, name in _POOLED_BY.items() if mode.startswith(modes.get("pooling_mode") or "?")]
        is_causal = decoders.caches(self.source) or "CausalLM" in str(self.model.config.get("architectures"))
        usual = "first" if isinstance(self.inputs, Images) else "last" if is_causal else "mean"
        return self.s.pooling or next(iter(own), usual)

    def dense(self, b: Builder, x: Tensor, width: int, layer: str = "dense") -> Tensor:
        scope = self.new_scope(layer)
        kernel = np.random.default_rng(self.s.seed).normal(0, _DEVIATION, (x.shape[-1], width)).astype(np.float32)
        return x @ b.weight(f"{scope}/kernel", kernel) + b.weight(f"{scope}/bias", np.zeros(width, np.float32))

    def new_scope(self, layer: str) -> str:
        """A model that is tuned again has an earlier head's names."""
        scope = f"{HEAD}/{layer}"
        while any(name.startswith(f"{scope}/") for name in self.source.names):
            scope += "_again"
        return scope


class Examples:
    """A `Dataset`. An example's masks and crops follow from its number in the stream, whatever batch it is in."""

    def __init__(self, task: Task, examples: Sequence[Example], training: bool = False) -> None:
        self.task, self.examples, self.training, self.rows_per_epoch = task, examples, training, len(examples)
        self._order = ArrayRows({"at": np.arange(len(examples))}, task.s.seed, training and task.s.shuffle)

    @property
    def fingerprint(self) -> str:
        digest = hashlib.sha256()
        for part in _as_bytes(self.examples):
            digest.update(part)
        return digest.hexdigest()

    def rows(self, start: int, count: int) -> Arrays:
        chosen = [self.examples[at] for at in self._order.rows(start, count)["at"]]
        randoms = [np.random.default_rng([self.task.s.seed, number]) for number in range(start, start + count)]
        return self.task.batch(chosen, randoms, self.training)


def _as_bytes(x: Any) -> Iterator[bytes]:
    if isinstance(x, list | tuple):
        yield f"{len(x)} items".encode()
        for item in x:
            yield from _as_bytes(item)
    elif isinstance(x, np.ndarray):
        yield f"{x.dtype} {x.shape}".encode() + x.tobytes()
    else:
        yield ascii(x).encode()


def joined(inputs: Sequence[Any], targets: Sequence[Any] | None) -> list[Example]:
    """The rows that have an input, and if there are `targets` one of those."""
    rows = (Example(at, x, targets[at] if targets else None) for at, x in enumerate(inputs) if x is not None)
    return [row for row in rows if targets is None or row.target is not None]
