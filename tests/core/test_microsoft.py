"""ONNX Runtime's own operators: values against its kernels, gradients against its finite differences."""

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from oracles import assert_all_close, normal

import stageline as sl
from stageline.frontend.dialects.microsoft import FUSED

X, GAIN, SHIFT = normal(2, 5, 8), normal(8, seed=1), normal(8, seed=2)
IDS, MASK = np.arange(10, dtype=np.int32).reshape(2, 5) % 7, np.array([[1] * 5, [1, 1, 1, 0, 0]], np.int32)
PROJECTION = [X, normal(8, 24, scale=0.3), normal(24)]

CASES = [
    ("Gelu", [X], {}, 1),
    ("BiasGelu", [X, SHIFT], {}, 1),
    ("FastGelu", [X, SHIFT], {}, 1),
    ("QuickGelu", [X], {"alpha": 1.5}, 1),
    ("FusedMatMul", [X, normal(3, 8)], {"alpha": 0.5, "transB": 1}, 1),
    ("SkipLayerNormalization", [X, X[::-1], GAIN, SHIFT, GAIN], {"epsilon": 1e-3}, 1),
    ("SkipSimplifiedLayerNormalization", [X, X[::-1], GAIN], {"epsilon": 1e-3}, 1),
    ("SimplifiedLayerNormalization", [X, GAIN], {"epsilon": 1e-3, "axis": -1}, 1),
    ("EmbedLayerNormalization", [IDS, IDS % 2, normal(7, 8), normal(6, 8), normal(2, 8), GAIN, SHIFT, MASK], {}, 3),
    ("Attention", [*PROJECTION, MASK], {"num_heads": 2}, 1),
    ("Attention", [*PROJECTION, MASK.sum(1, np.int32), None, normal(1, 2, 5, 5)], {"num_heads": 2, "scale": 0.3}, 1),
    ("Attention", [*PROJECTION, np.int32([[1], [0]])], {"num_heads": 2}, 1),
    ("Attention", [*PROJECTION, np.int32([[0]])], {"num_heads": 2}, 1),
    ("Attention", [*PROJECTION, np.int32([4, 5, 1, 2])], {"num_heads": 2}, 1),
    ("Attention", [*PROJECTION, np.int32([[1, -1, 2, 0, 1], [0, 1, -5, 1, 0]])], {"num_heads": 2}, 1),
    ("Attention", PROJECTION, {"num_heads": 4, "unidirectional": 1}, 1),
    ("MultiHeadAttention", [normal(2, 3, 8), X, X[::-1], normal(24), MASK], {"num_heads": 2}, 1),
]


def one_node(op, arrays, attrs, count):
    names = ["" if array is None else f"x{number}" for number, array in enumerate(arrays)]
    domain = "" if op == "SimplifiedLayerNormalization" else "com.microsoft"
    outputs = [f"y{number}" for number in range(count)]
    nodes = [
        helper.make_node(op, names, outputs, domain=domain, **attrs),
        helper.make_node("Sin", ["y0"], ["wavy"]),
        helper.make_node("ReduceSum", ["wavy"], ["loss"], keepdims=0),
    ]
    stored = [numpy_helper.from_array(array, name) for name, array in zip(names, arrays, strict=True) if name]
    graph = helper.make_graph(nodes, op, [], [onnx.ValueInfoProto(name=name) for name in (*outputs, "loss")], stored)
    imports = [helper.make_opsetid("", 17), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, opset_imports=imports, ir_version=8)


def stock(model):
    import onnxruntime

    results = onnxruntime.InferenceSession(model.SerializeToString()).run(None, {})
    return {output.name: result for output, result in zip(model.graph.output, results, strict=True)}


@pytest.mark.parametrize(("op", "arrays", "attrs", "count"), CASES, ids=[case[0] for case in CASES])
@pytest.mark.sampled
def test_fused_operators_train(op, arrays, attrs, count):
    model = one_node(op, arrays, attrs, count)
    with sl.Session(model, loss="loss", optimizer=sl.optim.SGD(1)) as session:
        before = session.weights()
        assert_all_close(session.run({}), stock(model), 1e-4)
        gradients = {name: array - session.weights()[name] for name, array in before.items()}
    for name, gradient in gradients.items():
        number, step = int(name[1:]), 0.01 * gradient / np.linalg.norm(gradient)
        moved = ([*arrays[:number], arrays[number] + sign * step, *arrays[number + 1 :]] for sign in (1, -1))
        up, down = (stock(one_node(op, each, attrs, count))["loss"] for each in moved)
        assert (up - down) / 2 == pytest.approx((gradient * step).sum(), rel=0.01)


def test_every_fused_operator_has_a_case():
    assert {op.rpartition(".")[2] for op in FUSED} == {case[0] for case in CASES}


def test_others_run_as_they_are_and_are_named_if_they_block_training():
    model = one_node("Inverse", [normal(3, 3)], {}, 1)
    assert_all_close(sl.Session(model).run({}), stock(model))
    with pytest.raises(sl.Error, match="no gradient:\\s+com.microsoft.Inverse: 'y0'"):
        sl.Session(model, loss="loss", optimizer=sl.optim.SGD())
