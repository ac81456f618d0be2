"""Our own few operators, each as the function that checks its inputs and gives its outputs' types.

What they compute is defined by standard operators in `stageline.builder.definitions`.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from stageline.ir.dtypes import FLOAT32, UINT32, is_float, widened
from stageline.ir.errors import Error, whole_number
from stageline.ir.graph import Node, Shape, Value
from stageline.ir.parts import Parts, Sharing, Split, local_shape
from stageline.ir.sizes import is_known, same

DOMAIN = "stageline"
VERSION = 1
MICROSOFT = "com.microsoft"  # ONNX Runtime's own domain
ML = "ai.onnx.ml"

Types = list[tuple[np.dtype, Shape]]
SIGNATURES: dict[str, Callable[..., Types]] = {}


def operator(name: str) -> Callable[[Callable[..., Types]], str]:
    """Registers a signature, and binds the operator's full name in its place."""

    def register(signature: Callable[..., Types]) -> str:
        SIGNATURES[f"{DOMAIN}.{name}"] = signature
        return f"{DOMAIN}.{name}"

    return register


def agree(first: Shape, second: Shape) -> bool:
    """Whether two shapes can be equal, once their named sizes are known."""
    return len(first) == len(second) and all(
        a == b or not is_known((a, b)) or same(a, b) for a, b in zip(first, second, strict=True)
    )


def stretches(shape: Shape, to: Shape) -> bool:
    """Whether `shape` can be broadcast to `to`."""
    pairs = zip(reversed(shape), reversed(to), strict=False)
    return len(shape) <= len(to) and all(a == 1 or agree((a,), (b,)) or same(a, 1) for a, b in pairs)


@operator("Attention")
def ATTENTION(
    q: Value,
    k: Value,
    v: Value,
    bias: Value | None = None,
    segments: Value | None = None,
    key: Value | None = None,
    numbers: Value | None = None,
    query_places: Value | None = None,
    key_places: Value | None = None,
    *,
    heads: int,
    padded: Shape | None = None,
    saves: int = 0,
    causal: int = 0,
    ratio: float = 0.0,
    scale: float | None = None,
    **_: Any,
) -> Types:
    """See `Builder.attention`. It drops out only once the compiler gives it a `key` and a `stream`.

    In a shard, `numbers`, [batch, heads], says which of the whole tensor's rows and heads these are. For a backend
    whose gradient needs them, it `saves` so many numbers for each softmax, such as the logarithm of its total.

    Packed, q, k and v are one row of live tokens. Their `places` count through a batch that is `padded` to so many
    rows, queries and keys. The bias and dropout's mask are those of the padded batch.
    """
    whole_number("heads", heads)
    if causal not in (0, 1) or isinstance(causal, float) or not 0 <= ratio < 1 or not math.isfinite(scale or 0):
        raise Error("causal must be 0 or 1, the dropout ratio at least 0 and below 1, and the scale finite.")
    if not (is_float(q.dtype) and q.dtype == k.dtype == v.dtype):
        raise Error("Queries, keys and values must have one float type.")
    if any(len(x.shape) != 3 or not isinstance(x.shape[2], int) or x.shape[2] % heads for x in (q, k, v)):
        raise Error(
            f"Queries, keys and values must be [batch, length, width], with a fixed width that {heads} divides."
        )
    if not (agree(q.shape[::2], k.shape[::2]) and agree(k.shape[:2], v.shape[:2])):
        raise Error("Keys must have the batch and width of the queries, and the batch and length of the values.")
    batch, queries, keys = padded or (*q.shape[:2], k.shape[1])
    scores = (batch, heads, queries, keys)
    if bias and not (bias.dtype in (q.dtype, widened(q.dtype)) and stretches(bias.shape, scores)):
        raise Error(f"The bias must have the queries' type and broadcast to the scores, {list(scores)}.")
    if segments and not (segments.dtype.kind in "iu" and all(agree(segments.shape, x.shape[:2]) for x in (q, k))):
        raise Error("Segments must be integers shaped [batch, length], and queries and keys equally long.")
    saved: Types = [(FLOAT32, scores[:3])] * saves
    return [(q.dtype, (*q.shape[:2], v.shape[2])), *saved]


@operator("Detach")
def DETACH(x: Value) -> Types:
    """An identity that no gradient passes through."""
    return [(x.dtype, x.shape)]


@operator("Checkpoint")
def CHECKPOINT(x: Value) -> Types:
    """An identity whose result a recomputing stage keeps."""
    return [(x.dtype, x.shape)]


# Those that files may hold. The rest exist only inside the compiler.
WRITTEN = (ATTENTION, DETACH, CHECKPOINT)


@operator("AttentionGrad")
def ATTENTION_GRAD(dy: Value, q: Value, k: Value, v: Value, *rest: Value | None, **_: Any) -> Types:
    """The gradients of attention's queries, keys and values. It reads its inputs, and last whatever it saves."""
    return [(x.dtype, x.shape) for x in (q, k, v)]


class AttentionInputs(NamedTuple):
    """As `ATTENTION` describes them. One that is left out is None."""

    q: Any
    k: Any
    v: Any
    bias: Any = None
    segments: Any = None
    key: Any = None
    numbers: Any = None
    query_places: Any = None
    key_places: Any = None


def attention_inputs(node: Node) -> AttentionInputs:
    """Of attention, or of its gradient, less what that takes before and after them."""
    inputs = node.inputs[node.op == ATTENTION_GRAD :]
    return AttentionInputs(*inputs[: 7 if node.attrs.get("saves") else None])


@operator("RandomBits")
def RANDOM_BITS(key: Value, numbers: Value | None = None, *, shape: Shape, stream: int) -> Types:
    """A hash of (key, stream, element number): the same bits on any backend, layout or second evaluation.

    A shard is given its elements' `numbers` in the whole tensor.
    """
    return [(UINT32, shape)]


@operator("Drop")
def DROP(x: Value, key: Value, numbers: Value | None = None, *, ratio: float, stream: int) -> Types:
    """Dropout by `RandomBits`."""
    return [(x.dtype, x.shape)]


@operator("CrossEntropy")
def CROSS_ENTROPY(logits: Value, labels: Value, *, ignore: int | None) -> Types:
    """The loss (0 where the label is `ignore`), largest logit and log-sum-exp less that, each with a last axis of 1."""
    assert agree(logits.shape[:-1], labels.shape), (logits, labels)
    return [(logits.dtype, (*labels.shape, 1))] * 3


@operator("Take")
def TAKE(x: Value, indices: Value, *, wrap: int) -> Types:
    """y[b, i] = x[b, indices[b, i]] for x of rank 3. With `wrap`, a negative index counts from the end."""
    return [(x.dtype, (*indices.shape, x.shape[2]))]


@operator("Put")
def PUT(updates: Value, indices: Value, *, size: int) -> Types:
    """The adjoint of `Take`: zeros, to which y[b, indices[b, i]] += updates[b, i]."""
    return [(updates.dtype, (updates.shape[0], size, updates.shape[2]))]


@operator("Tap")
def TAP(x: Value, *, of: str) -> Types:
    """An identity that simplifying leaves alone, so that this very tensor can be kept, or its gradient fetched."""
    return [(x.dtype, x.shape)]


@operator("WithGradient")
def WITH_GRADIENT(*inputs: Any, of: str, results: int, attributes: Any) -> Types:
    """An identity of its first inputs, the results of the operator `of`. A user's rule gives the others' gradients."""
    return [(x.dtype, x.shape) for x in inputs[:results]]


@operator("Exchange")
def EXCHANGE(x: Value, *, axis: int, shards: int, source: Sharing, target: Sharing) -> Types:
    """The same tensor, shared in another way along one axis of the mesh. All shards along that axis take part."""
    whole = local_shape(x.shape, Split(source.dim, 0, source.size)) if isinstance(source, Split) else x.shape
    return [(x.dtype, local_shape(whole, target))]


@operator("Move")
def MOVE(x: Value, *, to: tuple[int, ...], source: Parts, target: Parts) -> Types:
    """The same tensor on another mesh, `to`. No program runs it: it says what a message between the two must do."""
    return [(x.dtype, target.shape)]


def _effect(target: Value, x: Value) -> Types:
    assert target.dtype in (x.dtype, widened(x.dtype)) and target.shape == x.shape, (target, x)
    return []


@operator("Store")
def STORE(target: Value, indices: Value, rows: Value) -> Types:
    """Assigns target[indices[0, i]] = rows[i]."""
    assert (target.dtype, (indices.size, *target.shape[1:])) == (rows.dtype, rows.shape), (target, rows)
    return []


# With Store, the only nodes with effects. Assign overwrites a variable, after every earlier node has read it.
# Accumulate adds to one, or to a view of one, which nothing reads in the same phase.
ASSIGN = operator("Assign")(_effect)
ACCUMULATE = operator("Accumulate")(_effect)
EFFECTS = (ASSIGN, ACCUMULATE, STORE)

# Standard operators that give another result each time they run.
RANDOM = ("RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike", "Bernoulli", "Multinomial")

# Standard operators that only re-address their first input.
VIEWS = ("Reshape", "Transpose", "Slice", "Expand")
