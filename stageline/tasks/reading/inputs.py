"""How texts or images become the feeds of a model."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from tokenizers import Encoding

from stageline.data import images
from stageline.data.text import read_json_object
from stageline.frontend import decoders
from stageline.frontend.source import Source
from stageline.ir.dtypes import is_float
from stageline.ir.errors import Error, listed
from stageline.ir.graph import Value
from stageline.ir.machine import cores
from stageline.tasks.reading.published import PREPROCESSOR, Published
from stageline.tasks.reading.table import Table
from stageline.tasks.reading.tokens import Tokens
from stageline.tasks.settings import TaskSettings

_ROLES = {
    "ids": ("input_ids", "input_word_ids", "ids", "tokens", "token_ids"),
    "mask": ("attention_mask", "input_mask", "mask", "padding_mask"),
    "types": ("token_type_ids", "segment_ids", "input_type_ids"),
}
_USUAL_SIDE = 224
_OF_VALUES = ("do_rescale", "rescale_factor", "do_normalize", "image_mean", "image_std", "resample")


class Text(NamedTuple):
    ids: np.ndarray
    types: np.ndarray | int = 0

    @classmethod
    def of(cls, encoding: Encoding) -> "Text":
        return cls(np.array(encoding.ids, np.int32), np.array(encoding.type_ids, np.int8))


class Texts:
    """`longest` is the most tokens that a text has by default."""

    def __init__(self, model: Published, source: Source, s: TaskSettings, longest: int) -> None:
        self.tokens = Tokens(model, s.tokenizer)
        own = {*decoders.caches(source), decoders.POSITIONS, decoders.BRANCH}
        feeds = [name for name in source.feeds if name not in own]
        plain = {name.lower().removesuffix(":0"): name for name in feeds}
        self.names = {role: plain[x] for role, usual in _ROLES.items() for x in usual if x in plain}
        if len(feeds) == 1 and source.feeds[feeds[0]].dtype.kind in "iu":
            self.names = {"ids": feeds[0]}
        if "ids" not in self.names or set(feeds) - set(self.names.values()):
            usual = listed(names[0] for names in _ROLES.values())
            raise Error(f"{model.name} has the inputs {listed(feeds)}. Text can be fed only to such as {usual}.")
        declared = source.feeds[self.names["ids"]].shape[-1:]
        self.fixed = declared[0] if declared and isinstance(declared[0], int) else None
        self.longest = s.max_length or self.fixed or self.tokens.usual_length(longest)
        if self.longest > (most := self.fixed or self.tokens.positions or self.longest):
            raise Error(f"--max-length is {self.longest}, but {model.name} takes {most} tokens at most.")
        if self.longest <= self.tokens.backend.num_special_tokens_to_add(True) + 1:
            raise Error(f"--max-length is {self.longest}, which leaves no room beside the special tokens.")

    @property
    def files(self) -> dict[str, bytes]:
        return self.tokens.files

    def encode(self, table: Table, texts: Sequence[Any]) -> list[Encoding | None]:
        """A text or a pair for each row, or None. One that is too long is cut."""
        found = iter(self.tokens.encode([text for text in texts if text is not None], self.longest))
        encodings = [None if text is None else next(found) for text in texts]
        for at, encoding in enumerate(encodings):
            if encoding is not None and encoding.overflowing:
                self.note_cut(table, at)
        return encodings

    def note_cut(self, table: Table, at: int) -> None:
        table.note(at, f"more than {self.longest} tokens", "cut short")

    def read(self, table: Table, columns: Sequence[str]) -> list[Text | None]:
        rows = zip(*(table.texts(column) for column in columns), strict=True)
        texts = [None if None in row else row if len(row) > 1 else row[0] for row in rows]
        return [Text.of(x) if x is not None and x.ids else None for x in self.encode(table, texts)]

    def feeds(self, texts: Sequence[Text], randoms: Any = None) -> dict[str, np.ndarray]:
        arrays = {
            "ids": self.padded([text.ids for text in texts], self.tokens.pad),
            "mask": self.padded([np.ones_like(text.ids) for text in texts], 0),
            "types": self.padded([np.broadcast_to(text.types, text.ids.shape) for text in texts], 0),
        }
        return {name: arrays[role] for role, name in self.names.items()}

    def padded(self, rows: Sequence[np.ndarray], filler: int) -> np.ndarray:
        array = np.full((len(rows), self.fixed or max(map(len, rows))), filler, np.int64)
        for into, row in zip(array, rows, strict=True):
            into[: len(row)] = row
        return array


def image_input(source: Source) -> Value | None:
    """The model's only input, if it takes pictures."""
    feeds = list(source.feeds.values())
    return feeds[0] if len(feeds) == 1 and len(feeds[0].shape) == 4 else None


class Images:
    """`settings` are those of a preprocessor_config.json, which is written if the model came with none."""

    def __init__(self, model: Published, feed: Value, s: TaskSettings) -> None:
        self.feed, self.augment = feed, tuple(name for name in s.augment if name in images.AUGMENTATIONS)
        self.channels_last = feed.shape[3] in (1, 3) and feed.shape[1] not in (1, 3)
        channels, *sides = (feed.shape[3], *feed.shape[1:3]) if self.channels_last else feed.shape[1:]
        self.mode = "L" if channels == 1 else "RGB"
        height, width = (side if isinstance(side, int) else s.image_size or _USUAL_SIDE for side in sides)
        path = Path(s.preprocessor or model.folder)
        path = path / PREPROCESSOR if path.is_dir() else path
        self.is_guessed = not (s.preprocessor or path.exists() or "pretrained_cfg" in model.config)
        try:
            self.settings = images.settings_for(height, width, len(self.mode))
            if s.preprocessor or path.exists():
                self.settings = read_json_object(path)
            elif "pretrained_cfg" in model.config:
                self.settings = images.settings_of_timm(model.config["pretrained_cfg"])
            if not is_float(feed.dtype):
                self.settings |= {"do_rescale": False, "do_normalize": False}
            self.preprocessor = images.Preprocessor.of(self.settings)
        except (LookupError, TypeError, ValueError, AttributeError) as error:
            raise Error(f"The preprocessing in {path} is not as transformers writes it: {error!r}.") from None
        given = s.image_size or any(isinstance(side, int) for side in sides)
        if given and self.preprocessor.size != (width, height):
            kept = {name: x for name, x in self.settings.items() if name in _OF_VALUES}
            self.settings = images.settings_for(height, width, len(self.mode)) | kept
            self.preprocessor = images.Preprocessor.of(self.settings)
        if s.image_size and (width, height) != (s.image_size, s.image_size):
            raise Error(f"--image-size is {s.image_size}, but {model.name} takes only {height} by {width} pixels.")

    def read(self, table: Table, columns: Sequence[str]) -> list[Path | bytes | None]:
        """Each image is decoded once now, so that a broken one is known before any training."""
        cells = table.cells(columns[0])
        files = [_file(cell, origin) for cell, (origin, _) in zip(cells, table.origins, strict=True)]
        with ThreadPoolExecutor(cores()) as pool:
            are_whole = list(pool.map(_is_whole, files))
        for at in (at for at, is_whole in enumerate(are_whole) if not is_whole):
            table.note(at, "an image that is missing or cannot be read")
            files[at] = None
        return files

    def feeds(
        self, files: Sequence[Path | bytes], randoms: Sequence[np.random.Generator] | None
    ) -> dict[str, np.ndarray]:
        """With `randoms` they are augmented."""
        opened = enumerate(images.open_image(file, self.mode) for file in files)
        augment = self.augment if randoms else ()
        pixels = np.stack([self.preprocessor.pixels(image, augment, randoms and randoms[at]) for at, image in opened])
        pixels = pixels if self.channels_last else pixels.transpose(0, 3, 1, 2)
        return {self.feed.name: np.ascontiguousarray(pixels, self.feed.dtype)}


def _file(cell: Any, table: Path | None) -> Path | bytes | None:
    """A table has a path from its own folder, or the image itself, as the datasets library stores it."""
    cell = cell.get("bytes") or cell.get("path") if isinstance(cell, dict) else cell
    if isinstance(cell, str):
        beside = table.parent / cell.strip() if table else None
        return beside if beside and beside.exists() else Path(cell.strip())
    return cell if isinstance(cell, Path | bytes) else None


def _is_whole(file: Path | bytes | None) -> bool:
    try:
        return file is not None and bool(images.open_image(file))
    except Error:
        return False
