"""Opens a vocabulary of either kind."""

import os
from pathlib import Path

from stageline.data.text import read_json
from stageline.ir.files import PathLike, as_path
from stageline.models.bert.data.subwords import Subwords
from stageline.models.bert.data.tokenizer_options import TOKENIZER, TOKENS
from stageline.models.bert.data.vocabulary import Vocabulary


def load_vocabulary(path: PathLike, lower_case: bool | None = None, *, config: PathLike | None = None) -> Vocabulary:
    """As `Vocabulary.load`, but it also reads the tokenizers of BERT's relatives."""
    file = Path(os.path.expanduser(as_path(path)))
    if os.path.isdir(file):
        file = next((file / name for name in (TOKENIZER, TOKENS, "vocab.json") if (file / name).exists()), file)
    return Subwords(file) if _has_subwords(file) else Vocabulary.load(path, lower_case, config=config)


def _has_subwords(file: Path) -> bool:
    if file.name == "vocab.json":
        return True
    if file.suffix.lower() != ".json":
        return False
    match read_json(file):
        case {"model": {"type": kind}}:
            return kind in ("BPE", "Unigram")
        case {"model": {"merges": list()} | {"vocab": list()}}:  # older files do not name the type
            return True
    return False
