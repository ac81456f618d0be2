"""From the files that a user names to a data set."""

import atexit
import os
import shutil
import tempfile
import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Literal, TypeVar

from numpy.typing import ArrayLike

from stageline.data.formats.tfrecord import is_tfrecord
from stageline.data.tables import columnar_format, find_corpus_files
from stageline.data.text import Inputs, files_key, is_text
from stageline.ir.errors import Error, whole_number
from stageline.ir.files import PathLike
from stageline.models.bert.data.binaries import read_binary
from stageline.models.bert.data.corpus import Corpus
from stageline.models.bert.data.dataset import Dataset, Options, runs_of
from stageline.models.bert.data.examples import Examples, copy_examples
from stageline.models.bert.data.generation import RandomText
from stageline.models.bert.data.objectives import Objective
from stageline.models.bert.data.preparation import prepare
from stageline.models.bert.data.sentences import read_sentences
from stageline.models.bert.data.sequences import SequenceSource, row_length
from stageline.models.bert.data.shards import MANIFEST, VERSION
from stageline.models.bert.data.tfrecords import read_tfrecord
from stageline.models.bert.data.tokenizer_options import FILES, SPECIAL_TOKENS
from stageline.models.bert.data.vocabulary import Vocabulary

Kind = Literal["text", "prepared", "tfrecord", "binary"]
T = TypeVar("T")

_USUAL_LENGTH = 128


def input_kind(inputs: Inputs) -> Kind:
    """What the inputs hold, judged by their content. They must all be of one kind."""
    return _survey(inputs)[0]


def read_texts(inputs: Inputs, field: str = "text") -> Iterator[str]:
    """The sentences of text files or tables, to train a vocabulary on."""
    return filter(None, read_sentences(inputs, field))


def open_dataset(
    inputs: Inputs,
    *,
    vocabulary: Vocabulary | None = None,
    vocab_size: int | None = None,
    sequence_length: int | None = None,
    packed: bool = True,
    max_per_pack: int | None = None,
    mask_tokens: int | None = None,
    seed: int = 0,
    shuffle: bool = True,
    duplication_factor: int = 1,
    field: str = "text",
    work_folder: PathLike | None = None,
    objective: Objective | None = None,
) -> Dataset:
    """The rows of text files, prepared folders, TFRecord files or Graphcore's binary files.

    Text needs a `vocabulary`. `vocab_size` is the model's, which the data must fit. `sequence_length` defaults to that
    of TFRecords, or else 128, and `max_per_pack` to the least that packs well. `mask_tokens` caps the predictions in a
    sequence of text, and never drops a stored one. With a `duplication_factor` d, each epoch reads the next 1/d of
    every file of stored examples. Whatever is not a prepared folder is first converted into `work_folder`, where it is
    found again while the files are unchanged; by default that is a temporary folder. Text is paired and masked as
    the `objective` says.
    """
    options = _options(packed, max_per_pack, seed, shuffle)
    length = row_length(_USUAL_LENGTH if sequence_length is None else sequence_length)
    mask_tokens, vocab_size = _optional("mask_tokens", mask_tokens), _optional("vocab_size", vocab_size)
    duplication_factor = whole_number("duplication_factor", duplication_factor)
    (kind, files), objective = _survey(inputs), objective or Objective()

    source: SequenceSource
    if kind == "prepared":
        source = Corpus(files, length, mask_tokens, objective)
        if vocabulary and source.vocabulary:
            _check_prepared_with(vocabulary, source.vocabulary, files[0])
    elif kind == "text":
        if vocabulary is None:
            raise Error(f"{files[0]} is text, which needs a vocabulary.")
        source = _converted(
            _folder_for(files, (vocabulary.fingerprint, field), work_folder),
            lambda folder: prepare(files, folder, vocabulary, field=field),
            lambda folder: Corpus([folder], length, mask_tokens, objective),
        )
    else:
        if objective.mask_rate != Objective.mask_rate or objective.whole_words:
            raise Error(f"{files[0]} is masked already. To choose how, train on text.")
        read_rows = partial(read_binary, sequence_length=length, mask_tokens=mask_tokens, max_per_pack=max_per_pack)
        source = _converted(
            _folder_for(files, length if kind == "binary" else None, work_folder),
            lambda folder: copy_examples(files, read_rows if kind == "binary" else read_tfrecord, folder),
            lambda folder: Examples(folder, sequence_length and length, vocabulary, vocab_size),
        )

    if (longest := len(source.most_predictions) - 1) > source.sequence_length:
        raise Error(f"{files[0]} has sequences of {longest} tokens, but the sequence length is {length}.")
    if vocab_size and source.largest_token >= vocab_size:
        raise Error(f"{files[0]} needs token ids up to {source.largest_token}, but vocab_size is {vocab_size}.")
    # Text is masked afresh in each epoch, which is what duplicated files are for.
    return Dataset(source, runs_of(source, duplication_factor if kind in ("tfrecord", "binary") else 1), options)


def generated(
    vocab_size: int,
    *,
    sequence_length: int = _USUAL_LENGTH,
    histogram: ArrayLike | PathLike | None = None,
    sequences: int = 16384,
    packed: bool = True,
    max_per_pack: int | None = None,
    mask_tokens: int | None = None,
    seed: int = 0,
    objective: Objective | None = None,
) -> Dataset:
    """Rows of random tokens, for benchmarks. An epoch has this many `sequences`.

    They fill their rows, unless a `histogram`, or a file of one, gives the number of sequences of length 1, 2 and so
    on. One that was made for another sequence length is stretched to this one.
    """
    vocab_size = whole_number("vocab_size", vocab_size, least=len(SPECIAL_TOKENS) + 1)
    count, length = whole_number("sequences", sequences), row_length(sequence_length)
    source = RandomText(
        count, vocab_size, length, _optional("mask_tokens", mask_tokens), histogram, objective or Objective()
    )
    return Dataset(source, runs_of(source, 1), _options(packed, max_per_pack, seed, shuffle=True))


def _check_prepared_with(given: Vocabulary, own: Vocabulary, folder: Path) -> None:
    if given.fingerprint == own.fingerprint:
        return
    # The first release kept no options. What it prepared with this very vocabulary still opens.
    if not own.options.are_usual or (given.pieces, given.lower_case) != (own.pieces, own.lower_case):
        raise Error(f"{folder} was prepared with another vocabulary than the one given, or another casing or options.")
    warnings.warn(f"{folder} was prepared without the tokenizer's options. Prepare the text again.", stacklevel=3)


def _options(packed: bool, max_per_pack: int | None, seed: int, shuffle: bool) -> Options:
    depth = _optional("max_per_pack", max_per_pack)
    return Options(bool(packed), depth, whole_number("seed", seed, least=0), bool(shuffle))


def _optional(name: str, value: int | None) -> int | None:
    return None if value is None else whole_number(name, value)


def _survey(inputs: Inputs) -> tuple[Kind, list[Path]]:
    """The one kind of the inputs, and their files, or their folders if they are prepared. Empty files do not count."""
    found: dict[Kind, list[Path]] = {}
    files = find_corpus_files(inputs)
    for path in files:
        if (path.parent / MANIFEST).exists() and (path.name in (MANIFEST, *FILES) or path.stem.isdigit()):
            if path.parent not in found.setdefault("prepared", []):
                found["prepared"].append(path.parent)
        elif not path.is_file() or path.stat().st_size:
            found.setdefault(_kind(path), []).append(path)
    if not found:
        raise Error(f"{files[0]} is empty" + (", and so are the other inputs." if files[1:] else "."))
    if len(found) > 1:
        examples = " and ".join(f"{paths[0]} is {kind}" for kind, paths in found.items())
        raise Error(f"The inputs must be of one kind, but {examples}.")
    return next(iter(found.items()))


def _kind(path: Path) -> Kind:
    # The name counts too, so that a TFRecord file with a damaged start is reported as that.
    if is_tfrecord(path) or path.suffix.lower() in (".tfrecord", ".tfrecords", ".tf_record"):
        return "tfrecord"
    return "text" if columnar_format(path) or is_text(path) else "binary"


def _folder_for(files: list[Path], settings: object, work_folder: PathLike | None) -> Path:
    """Where the conversion of these files, as they now are, belongs."""
    if work_folder is None:
        work_folder = tempfile.mkdtemp(prefix="stageline-data-")
        atexit.register(shutil.rmtree, work_folder, ignore_errors=True)
    # Hidden, so that a work folder inside the corpus's own folder is not read as more of the corpus.
    return Path(work_folder, f".shards-{files_key(files, (VERSION, settings))}")


def _converted(folder: Path, write: Callable[[Path], object], read: Callable[[Path], T]) -> T:
    """Reads a conversion, making it first if it is missing or damaged."""
    if os.path.exists(folder):
        with suppress(Error):
            return read(folder)
        shutil.rmtree(folder, ignore_errors=True)
    try:
        write(folder)
    except Error:
        if not os.path.exists(folder / MANIFEST):  # or else another process has just made the same one
            raise
    return read(folder)
