"""Each elementwise operator as a C expression. A new one is one row."""

import numpy as np

from stageline.ir.dtypes import BOOL, FLOAT32, HALF_FLOATS
from stageline.ir.graph import Node

# Keyed by operator: the kinds of input that it is for (NumPy's letters), and its expression. `{T}` is the first
# input's C type, and `{f}` the suffix of its libm functions. Conditions use & and |, which do not branch.
EXPRESSIONS = {
    "Identity": ("biuf", "{0}"),
    "Cast": ("biuf", "{0}"),
    "Add": ("iuf", "{0} + {1}"),
    "Sub": ("iuf", "{0} - {1}"),
    "Mul": ("iuf", "{0} * {1}"),
    "Div": ("f", "{0} / {1}"),  # dividing integers can trap
    "Neg": ("if", "-{0}"),
    "Abs": ("iuf", "{0} <= 0 ? 0 - {0} : {0}"),
    "Sign": ("iuf", "{0} > 0 ? 1 : {0} < 0 ? -1 : {0}"),
    "Relu": ("if", "{0} < 0 ? 0 : {0}"),
    # If these tested their first input for NaN, GCC would join the tests of a Clip's two, and not vectorise it.
    "Max": ("iuf", "({0} <= {1}) | ({1} != {1}) ? {1} : {0}"),
    "Min": ("iuf", "({0} >= {1}) | ({1} != {1}) ? {1} : {0}"),
    "Where": ("biuf", "{0} ? {1} : {2}"),
    "Reciprocal": ("f", "1 / {0}"),
    "Sqrt": ("f", "__builtin_sqrt{f}({0})"),
    "Exp": ("f", "exp_{T}({0})"),
    "Log": ("f", "log_{T}({0})"),
    "Erf": ("f", "erf_{T}({0})"),
    "Tanh": ("f", "tanh_{T}({0})"),
    "Sigmoid": ("f", "1 / (1 + exp_{T}(-{0}))"),
    "Pow": ("f", "__builtin_pow{f}({0}, {1})"),
    "Sin": ("f", "__builtin_sin{f}({0})"),
    "Cos": ("f", "__builtin_cos{f}({0})"),
    "Floor": ("f", "__builtin_floor{f}({0})"),
    "Ceil": ("f", "__builtin_ceil{f}({0})"),
    "Round": ("f", "__builtin_nearbyint{f}({0})"),
    "IsNaN": ("f", "{0} != {0}"),
    "Equal": ("biuf", "{0} == {1}"),
    "Less": ("iuf", "{0} < {1}"),
    "LessOrEqual": ("iuf", "{0} <= {1}"),
    "Greater": ("iuf", "{0} > {1}"),
    "GreaterOrEqual": ("iuf", "{0} >= {1}"),
    "Not": ("b", "{0} ^ 1"),
    "And": ("b", "{0} & {1}"),
    "Or": ("b", "{0} | {1}"),
    "Xor": ("b", "{0} ^ {1}"),
    "BitwiseNot": ("iu", "~{0}"),
    "BitwiseAnd": ("iu", "{0} & {1}"),
    "BitwiseOr": ("iu", "{0} | {1}"),
    "BitwiseXor": ("iu", "{0} ^ {1}"),
}


def has_expression(node: Node) -> bool:
    if any(value.dtype in HALF_FLOATS for value in (*node.operands, *node.outputs)):
        return node.op == "Cast" and FLOAT32 in (node.operands[0].dtype, node.output.dtype)
    return node.op in EXPRESSIONS and all(value.dtype.kind in EXPRESSIONS[node.op][0] for value in node.operands)


def expression(op: str, operands: list[str], given: np.dtype, result: np.dtype) -> str:
    if op == "Cast" and result == BOOL:
        return f"{operands[0]} != 0"
    if given in HALF_FLOATS or result in HALF_FLOATS:
        return f"from_{given.name}({operands[0]})" if given in HALF_FLOATS else f"to_{result.name}({operands[0]})"
    single = given == FLOAT32
    return EXPRESSIONS[op][1].format(*operands, T="float" if single else "double", f="f" if single else "")
