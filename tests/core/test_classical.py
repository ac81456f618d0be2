"""The operators of ai.onnx.ml: values against ONNX Runtime's kernels, and training against PyTorch."""

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnx import helper, numpy_helper
from oracles import assert_close, normal, training
from torch.nn import functional

import stageline as sl

X = np.concatenate([normal(4, 4), np.zeros((1, 4), "f"), -abs(normal(1, 4))])
W, BIAS, CLASSES = normal(3, 4, seed=1), normal(3), np.array([0, 2, 1, 1, 0, 2])
LINEAR = {"coefficients": W.ravel().tolist(), "intercepts": BIAS.tolist()}
SCALER = {"offset": [1.0, 0.0, -1.0, 2.0], "scale": [0.5, 2.0, 1.0, 0.25]}


def ml(op, inputs, outputs, **attrs):
    return helper.make_node(op, inputs.split(), outputs.split(), domain="ai.onnx.ml", **attrs)


def model_of(nodes, outputs, x=X, producer="", **stored):
    given = helper.make_tensor_value_info("x", helper.np_dtype_to_tensor_dtype(x.dtype), [None, 4][-x.ndim :])
    arrays = [numpy_helper.from_array(array, name) for name, array in stored.items()]
    graph = helper.make_graph(nodes, "g", [given], [onnx.ValueInfoProto(name=name) for name in outputs], arrays)
    imports = [helper.make_opsetid("ai.onnx.ml", 1), helper.make_opsetid("", 9)]
    return helper.make_model(graph, opset_imports=imports, ir_version=8, producer_name=producer)


def stock(model, x=X):
    given = model.SerializeToString() if isinstance(model, onnx.ModelProto) else str(model)
    return onnxruntime.InferenceSession(given).run(None, {"x": x})


CASES = [
    (ml("Scaler", "x", "y", **SCALER), X),
    (ml("Scaler", "x", "y", offset=[1e6], scale=[2.0]), X.astype("float64") + 1e6),
    (ml("Scaler", "x", "y", **SCALER), (X * 9).astype("int64")),
    *((ml("Normalizer", "x", "y", norm=norm), X) for norm in ("MAX", "L1", "L2")),
    (ml("Imputer", "x", "y", imputed_value_floats=[7.0], replaced_value_float=np.nan), np.where(X > 0, X, np.nan)),
    (ml("Imputer", "x", "y", imputed_value_floats=[1.0, 2.0, 3.0, 4.0], replaced_value_float=0.0), X),
    *((ml("ArrayFeatureExtractor", "x picks", "y"), x) for x in (X, X[0])),
    (ml("LinearRegressor", "x", "y", targets=3, **LINEAR), X[0]),
    (ml("LinearRegressor", "x", "y", targets=3, post_transform="LOGISTIC", **LINEAR), X),
    (ml("LinearRegressor", "x", "y", coefficients=W[0].tolist()), X),
    *(
        (ml("LinearClassifier", "x", "label y", classlabels_ints=[5, 3, 9], post_transform=transform, **LINEAR), X)
        for transform in ("NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO")
    ),
    (ml("LinearClassifier", "x", "label y", classlabels_strings=["a", "b", "c"], **LINEAR), X),
    (ml("LinearClassifier", "x", "label y", classlabels_ints=[0, 1], coefficients=W[0].tolist(), intercepts=[1.0]), X),
]


@pytest.mark.parametrize(("node", "x"), CASES, ids=[node.op_type for node, _ in CASES])
def test_definitions_give_what_onnx_runtimes_kernels_do(node, x):
    model = model_of([node], node.output, x, picks=np.array([[3, 0]]))
    with sl.Session(model, backend="onnxruntime") as session:
        *labels, scores = session.run({"x": x}).values()
    *expected_labels, expected = stock(model, x)
    assert_close(scores, expected)
    assert [each.tolist() for each in labels] == [each.tolist() for each in expected_labels]


def table(maps):
    return np.array([list(row.values()) for row in maps], "float32")


def logistic_regression(classes, **attrs):
    """As skl2onnx writes a pipeline of MinMaxScaler, StandardScaler and LogisticRegression."""
    nodes = [
        helper.make_node("Mul", ["x", "spread"], ["ranged"]),
        ml("Scaler", "ranged", "scaled", **SCALER),
        ml("LinearClassifier", "scaled", "label scores", classlabels_ints=classes, **attrs),
        *([ml("Normalizer", "scores", "chances", norm="L1")] if len(classes) > 2 else []),
        ml("ZipMap", "chances" if len(classes) > 2 else "scores", "named", classlabels_int64s=classes),
    ]
    return model_of(nodes, ["label", "named"], producer="skl2onnx", spread=np.float32([1, 2, 3, 4]))


FEATURES = torch.tensor((X * [1, 2, 3, 4] - SCALER["offset"]) * SCALER["scale"], dtype=torch.float32)


@pytest.mark.parametrize("binary", [False, True])
def test_a_logistic_regression_takes_pytorchs_step_and_keeps_its_form(binary, tmp_path):
    w, bias = (torch.tensor(each[:1] if binary else each, requires_grad=True) for each in (W, BIAS))

    def logits(w, bias):
        return functional.pad(functional.linear(FEATURES, w, bias), (int(binary), 0))

    if binary:
        both = {"coefficients": [*-W[0].astype(float), *W[0].astype(float)], "intercepts": [-BIAS[0], BIAS[0]]}
        model, labels = logistic_regression([0, 1], post_transform="LOGISTIC", **both), CLASSES % 2
    else:
        model, labels = logistic_regression([0, 1, 2], post_transform="SOFTMAX", **LINEAR), CLASSES
    (loss := functional.cross_entropy(logits(w, bias), torch.tensor(labels))).backward()
    with training(sl.with_loss(model, "cross_entropy")) as session:
        assert_close(session.run({"x": X, "labels": labels})["loss"], loss)
        assert set(session.report().trainable) == {"scores/coefficients", "scores/intercepts"}
        session.export(tmp_path / "tuned.onnx")
    label, named = stock(tmp_path / "tuned.onnx")
    assert_close(table(named), (expected := logits(w - w.grad, bias - bias.grad)).softmax(1), 1e-4)
    assert label.tolist() == expected.argmax(1).tolist()
    tuned = onnx.load(tmp_path / "tuned.onnx")
    assert [node.op_type for node in tuned.graph.node] == [node.op_type for node in model.graph.node]
    assert (tuned.opset_import, tuned.graph.initializer) == (model.opset_import, model.graph.initializer)


def test_gradients_pass_through_to_earlier_weights(tmp_path):
    nodes = [
        helper.make_node("MatMul", ["x", "first"], ["hidden"]),
        ml("Scaler", "hidden", "scaled", offset=[0.0] * 4, scale=SCALER["scale"]),
        ml("Normalizer", "scaled", "unit", norm="L2"),
        ml("LinearRegressor", "unit", "y", targets=3, **LINEAR),
        helper.make_node("ReduceSumSquare", ["y"], ["loss"], keepdims=0),
    ]
    first, w, bias = (torch.tensor(each, requires_grad=True) for each in (normal(4, 4, seed=2), W, BIAS))

    def predicted(first, w, bias):
        return functional.normalize(torch.tensor(X) @ first * torch.tensor(SCALER["scale"])) @ w.T + bias

    predicted(first, w, bias).square().sum().backward()
    with training(model_of(nodes, ["y", "loss"], first=first.detach().numpy()), devices=2) as session:
        session.run({"x": X})
        session.export(tmp_path / "tuned.onnx")
    assert_close(stock(tmp_path / "tuned.onnx")[0], predicted(*(x - x.grad for x in (first, w, bias))), 1e-4)


def test_what_differs_from_scikit_learn_is_said():
    model = logistic_regression([1, 2, 3], post_transform="SOFTMAX", **LINEAR)
    with pytest.warns(UserWarning, match="classes are 1, 2, 3. As labels, give their positions"):
        session = training(sl.with_loss(model, "cross_entropy"), backend="onnxruntime")
    with session:
        session.compile({"x": [2, 4], "labels": [2]})
        said = " ".join(str(session.report()).split())
    assert "penalty" in said and "'spread' are in no layer" in said


@pytest.mark.parametrize("trainable", [None, ["*", "y/intercepts"]])
def test_an_intercept_that_was_not_fitted_stays_zero_unless_it_is_named(trainable, tmp_path):
    node = ml("LinearRegressor", "x", "y", coefficients=W[0].tolist(), intercepts=[0.0])
    model, errors = model_of([node], ["y"], producer="skl2onnx"), X @ W[0] - 1
    with training(sl.with_loss(model, "mse", output="y"), trainable=trainable, backend="onnxruntime") as session:
        session.run({"x": X, "labels": np.ones((6, 1), "f")})
        session.export(tmp_path / "tuned.onnx")
    intercept = -2 * errors.mean() if trainable else 0
    assert_close(stock(tmp_path / "tuned.onnx")[0][:, 0], X @ (W[0] - 2 * errors @ X / 6) + intercept)


def test_the_statistics_of_an_estimator_without_layers_are_named():
    model = model_of([helper.make_node("Mul", ["x", "sigma"], ["y"])], ["y"], producer="skl2onnx", sigma=normal(4))
    with pytest.warns(UserWarning, match="no linear layer.*'sigma'"):
        training(sl.with_loss(model, "mse", output="y")).close()


def test_stages_keep_the_files_own_operators(tmp_path):
    model, tensors = logistic_regression([0, 1, 2], post_transform="SOFTMAX", **LINEAR), {"x": X}
    for stage in sl.split(model, tmp_path, devices=2)["stages"]:
        session = onnxruntime.InferenceSession(str(tmp_path / stage["file"]))
        results = session.run(stage["outputs"], {name: tensors[name] for name in stage["inputs"]})
        tensors |= zip(stage["outputs"], results, strict=True)
    assert_close(table(tensors["named"]), table(stock(model)[1]))


def test_coefficients_that_make_no_matrix_are_refused():
    with pytest.raises(sl.Error, match="5 coefficients, which do not make 3 equal rows"):
        sl.Session(model_of([ml("LinearRegressor", "x", "y", targets=3, coefficients=[1.0] * 5)], ["y"]))
