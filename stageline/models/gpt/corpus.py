"""From the files that a user names to token files."""

import glob
import io
import itertools
import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from stageline.data.formats.megatron import SUFFIXES, TokenFile, write_tokens
from stageline.data.tables import find_corpus_files, read_documents
from stageline.data.text import Inputs, files_key, read_lines
from stageline.data.tokenizer import Tokenizer
from stageline.ir.errors import Error
from stageline.ir.files import PathLike

_LONGEST = 1 << 12  # characters; longer lines are read in pieces
_BATCH = 256  # pieces that are tokenised together


def prepare(inputs: Inputs, prefix: PathLike, tokenizer: PathLike, *, field: str = "text") -> TokenFile:
    """Tokenises text into PREFIX.bin and PREFIX.idx. A row of a table is a document, and so is a file of text."""
    return _write(find_corpus_files(inputs), prefix, Tokenizer.load(tokenizer), field)


def find_corpus(inputs: Sequence[str]) -> list[Path]:
    """Files of text, or else the indices of token files, which may be named by their prefix."""
    files = find_corpus_files(f"{x}.idx" if _is_prefix(os.path.expanduser(x)) else x for x in inputs)
    indices = list(dict.fromkeys(file.with_suffix(".idx") for file in files if file.suffix in SUFFIXES))
    if indices and (texts := [file for file in files if file.suffix not in SUFFIXES]):
        raise Error(f"The inputs must be of one kind, but {indices[0]} is for tokens and {texts[0]} is not.")
    return indices or files


def is_tokenised(files: Sequence[Path]) -> bool:
    return files[0].suffix in SUFFIXES


def read_texts(files: Sequence[Path], field: str) -> Iterator[str]:
    return (text for text, _ in _sequences(files, field))


def tokenised(files: Sequence[Path], tokenizer: Tokenizer, field: str, folder: Path) -> TokenFile:
    """The token file of these texts, which is found again in `folder` while they are unchanged."""
    # Hidden, so that a run's folder inside the corpus's own is not read as more of the corpus.
    prefix = folder / f".tokens-{files_key(files, (tokenizer.fingerprint, field))}"
    with suppress(Error):
        return TokenFile(prefix, tokenizer.size)
    for suffix in SUFFIXES:
        Path(f"{prefix}{suffix}").unlink(missing_ok=True)
    return _write(files, prefix, tokenizer, field)


def _is_prefix(name: str) -> bool:
    """A resumed run has its prefixes as globs, because they name no file."""
    return os.path.isfile(f"{name}.idx") or (not glob.glob(name, recursive=True) and bool(glob.glob(f"{name}.idx")))


def _write(files: Sequence[Path], prefix: PathLike, tokenizer: Tokenizer, field: str) -> TokenFile:
    sequences, ended = _sequences(files, field), True
    with write_tokens(prefix, tokenizer.size) as writer:
        while batch := list(itertools.islice(sequences, _BATCH)):
            texts, ends = zip(*batch, strict=True)
            continuing = [not each for each in (ended, *ends[:-1])]
            for ids, last, continues in zip(tokenizer.encode_pieces(texts, continuing), ends, continuing, strict=True):
                writer.add([*ids, tokenizer.end] if last else ids, continues=continues)
            ended = ends[-1]
        if not writer.tokens:
            raise Error(f"There is no text in {files[0]}" + (", or in the other inputs." if files[1:] else "."))
    return TokenFile(prefix, tokenizer.size)


def _sequences(files: Sequence[Path], field: str) -> Iterator[tuple[str, bool]]:
    """Texts, each with whether it ends a document."""
    for path in files:
        if path.is_file() and not path.stat().st_size:
            continue
        if (documents := read_documents(path, field)) is not None:
            yield from ((text, True) for text in documents if text.strip())
        else:
            for piece, following in itertools.pairwise(itertools.chain(_pieces(path), [""])):
                yield piece, not following


def _pieces(path: Path) -> Iterator[str]:
    """Each line with the white space before it, since that is where cutting a text changes none of GPT-2's tokens."""
    space, previous = io.StringIO(), 1  # adding to a string would copy a long run of blank lines at each of them
    for number, line in read_lines(path, _LONGEST):
        space.write("\n" * (number - previous))
        previous = number
        if text := line.rstrip():
            yield space.getvalue() + text
            space = io.StringIO()
        space.write(line[len(text) :])
