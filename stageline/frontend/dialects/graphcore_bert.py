"""The custom operators that Graphcore's BERT applications bring as C++, in 2019 and in SDK 2.6."""

from typing import Any

from stageline.frontend.dialects.context import Context
from stageline.ir.dtypes import INT64
from stageline.ops.tensor import Tensor

_HIDDEN = -10000.0


def attention_mask(sequences: Tensor, like: Tensor, **_: Any) -> Tensor:
    """What packed rows add to their scores, [batch, 1, length, length]: 0 between tokens of the same sequence."""
    numbers = sequences.reshape(like.shape[0], 1, like.shape[3], 1).astype(like.dtype)
    return sequences.op.Tanh(abs(numbers - numbers.swapaxes(2, 3))) * _HIDDEN


def embedding_gather(table: Tensor, indices: Tensor, **_: Any) -> Tensor:
    """The table is stored transposed, as the tied projection reads it."""
    return table.op.Gather(table.T, indices.astype(INT64))


def attention(
    context: Context,
    joined: Tensor,
    mask: Tensor,
    *,
    heads: int = 12,
    sequence_length: int = 128,
    dropout_modifier: int = 0,
    dropout_ratio: float = 0.15,
    **_: Any,
) -> tuple[Tensor, ...]:
    """Of queries, keys and values side by side. Its further outputs are what its gradient read on an IPU."""
    size = joined.shape[-1] // (3 * heads)
    parts = joined.reshape(-1, sequence_length, 3, heads, size).transpose(2, 0, 3, 1, 4)
    query, key, value = parts[0], parts[1].swapaxes(2, 3), parts[2]
    weights = joined.op.Softmax(query @ key * size**-0.5 + mask, axis=-1)
    weights = weights if dropout_modifier == -1 else context.dropout(weights, dropout_ratio)
    result = (weights @ value).swapaxes(1, 2).reshape(-1, heads * size)
    return result, *(x.reshape(-1, *x.shape[2:]) for x in (query, key, value, weights, weights))
