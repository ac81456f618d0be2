"""Writes docs/operators.md from the compiler's own tables."""

from pathlib import Path

import onnx

from stageline.backends.native.expressions import EXPRESSIONS
from stageline.backends.native.lowering import LOWERING, TEMPLATES
from stageline.compiler.importing.functions import BY_FUNCTION
from stageline.compiler.importing.randomness import DRAWN
from stageline.compiler.importing.sequences import SEQUENCES
from stageline.ir.operators import VIEWS
from stageline.ops.tables import DECOMPOSITIONS, GRADIENTS, SIMPLIFY

PAGE = Path(__file__).parents[1] / "docs" / "operators.md"

NATIVE = {*DRAWN, *EXPRESSIONS, *TEMPLATES, *VIEWS, *(op for table in LOWERING.rules for op in table)}
DIFFERENTIABLE = {*GRADIENTS, *DECOMPOSITIONS, *SIMPLIFY, *BY_FUNCTION}
# What the tables cannot tell: operators that the importer resolves.
LISTS = ("as a list if its length is fixed, else ONNX Runtime", "as a list")
OTHERWISE = {
    **dict.fromkeys([*SEQUENCES, "SequenceEmpty", "SequenceMap"], LISTS),
    **dict.fromkeys(["Loop", "Scan"], ("unrolled if its trips are known, else ONNX Runtime", "if unrolled")),
    **dict.fromkeys(["Constant", "Shape", "Size"], ("while compiling", "")),
    "Compress": ("native if its condition is known, else ONNX Runtime", "if native, or row by row"),
    **dict.fromkeys(["Conv", "ConvTranspose", "AveragePool"], ("native in float32, on up to three axes", "yes")),
    "MaxPool": ("native in float32, on up to three axes, without its indices", "yes"),
    "Resize": ("native between convolutions, if nearest or linear", "yes"),
    **dict.fromkeys(["QuantizeLinear", "DequantizeLinear"], ("native", "as a pair")),
    **dict.fromkeys(["DynamicQuantizeLinear", "MatMulInteger"], ("native", "together, by a stored matrix")),
    "Dropout": ("native", "yes"),
    "If": ("inlined if its condition is known, else ONNX Runtime", "yes"),
}

INTRODUCTION = """\
# Operators

`python tools/operator_table.py` writes this page from the compiler's tables.

Stageline runs a standard operator in a native kernel or hands it to ONNX Runtime. A native operator also goes to ONNX
Runtime for the types that its kernel lacks, such as integer division. The gradient column is empty where no float
goes in or none comes out.

## Limits of the gradients

Training stops before it starts, with one error that lists the nodes, if an operator marked "no" or one of these cases
lies between a trained weight and the loss.

| Operator | Has no gradient with |
|---|---|
| Convolutions, `AveragePool`, `LpPool` | Automatic padding below -1, where ONNX and ONNX Runtime disagree |
| `ConvTranspose` | An `output_shape` smaller than the input |
| `Det` | More than 32 rows |
| `GatherND` | Batch axes that are broadcast |
| `If` | Branches of different shapes, unless the feeds alone choose between them |
| `LSTM`, `GRU`, `RNN` | `clip`, `layout=1`, or activations other than `Sigmoid`, `Tanh` and `Relu` |
| `Resize` | `keep_aspect_ratio_policy`, a `roi` that is not constant, or an axis that is stretched but keeps its size |
| `RoiAlign` | `mode="max"`. Its regions get none |

The backward pass of a recurrent layer is unrolled over time, so it takes longer to compile for longer sequences.
[Register](onnx.md#your-own-operators) a gradient to add or replace one.

## Every operator

| Operator | Runs | Gradient |
|---|---|---|
"""


def has_floats(formals) -> bool:
    return any(kind in ("tensor(float)", "seq(tensor(float))") for formal in formals for kind in formal.types)


def row(schema: onnx.defs.OpSchema) -> str:
    op = schema.name
    runs, gradient = "native" if op in NATIVE else "ONNX Runtime", "yes" if op in DIFFERENTIABLE else "no"
    runs = "as its function body" if op in BY_FUNCTION else runs
    if not (has_floats(schema.inputs) and has_floats(schema.outputs)):
        gradient = ""
    return "| `{}` | {} | {} |\n".format(op, *OTHERWISE.get(op, (runs, gradient)))


def page() -> str:
    names = sorted({schema.name for schema in onnx.defs.get_all_schemas() if not schema.domain})
    schemas = map(onnx.defs.get_schema, names)
    return INTRODUCTION + "".join(row(schema) for schema in schemas if not schema.deprecated)


if __name__ == "__main__":
    PAGE.write_text(page())
