"""The names of our own few operators, and of some kinds of standard ones. `stageline.ops` says what each does."""

from stageline.ir.graph import Shape
from stageline.ir.sizes import is_known, same

DOMAIN = "stageline"
VERSION = 1
MICROSOFT = "com.microsoft"  # ONNX Runtime's own domain
ML = "ai.onnx.ml"

ATTENTION = f"{DOMAIN}.Attention"
ATTENTION_GRAD = f"{DOMAIN}.AttentionGrad"
RANDOM_BITS = f"{DOMAIN}.RandomBits"
DROP = f"{DOMAIN}.Drop"
CROSS_ENTROPY = f"{DOMAIN}.CrossEntropy"
TAKE = f"{DOMAIN}.Take"
PUT = f"{DOMAIN}.Put"
CONVOLVE = f"{DOMAIN}.Convolve"
CORRELATE = f"{DOMAIN}.Correlate"
TO_TILES = f"{DOMAIN}.ToTiles"
FROM_TILES = f"{DOMAIN}.FromTiles"
SUM_POOL = f"{DOMAIN}.SumPool"
MAX_POOL = f"{DOMAIN}.MaxPool"
MAX_POOL_GRAD = f"{DOMAIN}.MaxPoolGrad"
QUANTISED_PRODUCT = f"{DOMAIN}.QuantisedProduct"
INTEGER_PRODUCT = f"{DOMAIN}.ByteProduct"
ROUND_THROUGH = f"{DOMAIN}.RoundThrough"
RECUR = f"{DOMAIN}.Recur"
RECUR_GRAD = f"{DOMAIN}.RecurGrad"
DETACH = f"{DOMAIN}.Detach"
CHECKPOINT = f"{DOMAIN}.Checkpoint"
TAP = f"{DOMAIN}.Tap"
WITH_GRADIENT = f"{DOMAIN}.WithGradient"
EXCHANGE = f"{DOMAIN}.Exchange"
MOVE = f"{DOMAIN}.Move"
ASSIGN = f"{DOMAIN}.Assign"
ACCUMULATE = f"{DOMAIN}.Accumulate"
STORE = f"{DOMAIN}.Store"

# Those that files may hold. The rest exist only inside the compiler.
WRITTEN = (ATTENTION, DETACH, CHECKPOINT)

MATRIX_PRODUCTS = ("MatMul", QUANTISED_PRODUCT)

# Those that walk windows with the channels last.
WINDOWED = (CONVOLVE, CORRELATE, SUM_POOL, MAX_POOL, MAX_POOL_GRAD)

# The only nodes with effects.
EFFECTS = (ASSIGN, ACCUMULATE, STORE)

# Standard operators that give another result each time they run.
RANDOM = ("RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike", "Bernoulli", "Multinomial")

# Standard operators that only re-address their first input.
VIEWS = ("Reshape", "Transpose", "Slice", "Expand")


def agree(first: Shape, second: Shape) -> bool:
    """Whether two shapes can be equal, once their named sizes are known."""
    return len(first) == len(second) and all(
        a == b or not is_known((a, b)) or same(a, b) for a, b in zip(first, second, strict=True)
    )


def stretches(shape: Shape, to: Shape) -> bool:
    """Whether `shape` can be broadcast to `to`."""
    pairs = zip(reversed(shape), reversed(to), strict=False)
    return len(shape) <= len(to) and all(a == 1 or agree((a,), (b,)) or same(a, 1) for a, b in pairs)
