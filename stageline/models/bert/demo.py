"""Pretraining with no download and no data file, on Python's own reference manual."""

import math
import os
import statistics
import tempfile
from pathlib import Path
from typing import Any

from stageline.ir.errors import Error, whole_number
from stageline.ir.files import PathLike, as_path
from stageline.models.bert.data import Vocabulary, prepare_documents
from stageline.models.bert.pretraining import pretrain
from stageline.models.training.job import Result
from stageline.models.training.runs import default_folder
from stageline.train.callbacks import Callback

_TOKENS, _FEWEST_WORDS, _TRIAL_STEPS = 2048, 8, 12
_LONGEST = 86_400  # seconds
_SETTINGS: dict[str, Any] = {"devices": 2, "micro_batch_size": 2, "accumulation": 8, "lr": 3e-3}


def demo(
    folder: PathLike | None = None, *, seconds: float = 60, steps: int | None = None, listener: Callback | None = None
) -> Result:
    """Makes `steps` updates, or as many as a short trial says will take `seconds`."""
    try:
        from pydoc_data.topics import topics
    except ImportError:
        raise Error(
            "This Python was installed without pydoc_data, the demo's text. Try `stageline bert pretrain`."
        ) from None
    if not 0 < seconds <= _LONGEST:
        raise Error(f"seconds must be above 0 and at most {_LONGEST:,}, not {seconds}.")
    steps = None if steps is None else whole_number("steps", steps)
    listener, folder = listener or Callback(), Path(os.path.expanduser(as_path(folder or default_folder("demo"))))
    if os.path.isdir(folder) and any(folder.glob("*")):
        raise Error(f"{folder} is not empty. Choose another folder for the demo.")
    # Topics repeat each other, which would leak held-out text. Paragraphs of their own length give packing work to do.
    paragraphs = (" ".join(part.split()) for topic in topics.values() for part in topic.split("\n\n"))
    documents = [paragraph for paragraph in dict.fromkeys(paragraphs) if paragraph.count(" ") >= _FEWEST_WORDS]
    listener.on_message(
        f"Learning a WordPiece vocabulary from {len(documents):,} paragraphs of Python's reference manual."
    )
    prepare_documents(documents, folder / "text", Vocabulary.train(documents, _TOKENS))
    if steps is None:
        listener.on_message("Compiling, and timing a few updates.")
        with tempfile.TemporaryDirectory() as scratch:
            quiet: dict[str, Any] = {"no_validation": True, "no_model_save": True}
            trial = pretrain(folder / "text", output=scratch, steps=_TRIAL_STEPS, **quiet, **_SETTINGS)
        steps = math.ceil(seconds / statistics.median(numbers["seconds"] for numbers in trial.updates.values()))
    return pretrain(folder / "text", output=folder, steps=steps, listener=listener, **_SETTINGS)
