"""A quick look at what a BERT knows: filling in [MASK]."""

import re

import numpy as np
import scipy

from stageline.ir.errors import Error, whole_number
from stageline.ir.files import PathLike
from stageline.models.bert.graphs import inference_model
from stageline.models.bert.vocabularies import stored_vocabulary
from stageline.models.bert.weights import load
from stageline.train.session import Session

DEFAULT_WEIGHTS = "google-bert/bert-base-uncased"


def fill_mask(
    text: str, weights: PathLike = DEFAULT_WEIGHTS, *, top: int = 5, vocab_file: PathLike | None = None
) -> list[list[tuple[str, float]]]:
    """For each [MASK] in the text, the `top` likeliest tokens and their probabilities."""
    top = whole_number("top", top)
    if "[MASK]" not in text and "<mask>" not in text:
        raise Error('The text needs a [MASK] to fill, as in "The capital of France is [MASK]."')
    source = load(weights)
    if "mlm" not in source.heads:
        raise Error(f"{weights} has no masked-word head, so it cannot fill a mask.")
    vocabulary = stored_vocabulary(vocab_file, None, source, needed=True)
    assert vocabulary
    mask = vocabulary.tokens[vocabulary.mask]  # which a tokenizer may spell otherwise
    ids = np.array(
        [[vocabulary.cls, *vocabulary.encode(re.sub(r"\[MASK\]|<mask>", lambda _: mask, text)), vocabulary.sep]]
    )
    if ids.size > source.config.max_positions:
        raise Error(f"The text has {ids.size} tokens, and the model has {source.config.max_positions} positions.")
    with Session(inference_model(source.config, source.weights, heads=["mlm"]), outputs="mlm_logits") as session:
        types = {"token_type_ids": 0 * ids} if source.config.takes_types else {}
        (logits,) = session.run({"input_ids": ids, "attention_mask": np.ones_like(ids), **types}).values()
    chances = scipy.special.softmax(logits[ids == vocabulary.mask], axis=-1)[:, : len(vocabulary)]
    return [
        [(vocabulary.spell(int(i)), float(row[i])) for i in np.argsort(-row, kind="stable")[:top]] for row in chances
    ]
