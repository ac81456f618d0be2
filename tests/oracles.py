"""Independent references, and the comparison that the suite shares."""

import itertools

import numpy as np
import onnx

import stageline as sl

BACKENDS = ["native", "onnxruntime", "torch"]


def stock_onnxruntime(model, feeds):
    """The model's outputs by name, from ONNX Runtime with nothing of ours in between."""
    import onnxruntime

    onnx.checker.check_model(model, full_check=True)
    given = model.SerializeToString() if isinstance(model, onnx.ModelProto) else str(model)
    session = onnxruntime.InferenceSession(given, providers=["CPUExecutionProvider"])
    return dict(zip([output.name for output in session.get_outputs()], session.run(None, feeds), strict=True))


def assert_close(actual, expected, tolerance=1e-5, name=""):
    """Equal to within `tolerance` of the expected tensor's largest element."""
    actual, expected = (np.asarray(x.detach() if hasattr(x, "detach") else x) for x in (actual, expected))
    assert actual.shape == expected.shape, name
    scale = np.abs(expected[np.isfinite(expected)].astype(float)).max(initial=0)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * scale, err_msg=name)


def assert_all_close(actual, expected, tolerance=1e-5):
    assert actual.keys() == expected.keys()
    for name in expected:
        assert_close(actual[name], expected[name], tolerance, name)


def normal(*shape, seed=0, scale=1.0):
    return (np.random.default_rng([seed, *shape]).standard_normal(shape) * scale).astype(np.float32)


def mlp(places=(None, None, None), batch=4, dropout=0.0):
    """Three layers and a loss. The first layer's output skips the second, and its weight is used again in the third."""
    b = sl.Builder()
    x, y = b.input("x", "float32", [batch, 8]), b.input("y", "int64", [batch])
    tied, middle = b.weight("tied", normal(8, 8, scale=0.4)), b.weight("middle", normal(8, 8, seed=1, scale=0.4))
    scopes = [b.place(*(place or ())) for place in places]
    with scopes[0]:
        first = b.op.Tanh(x @ tied, name="first")
    with scopes[1]:
        second = b.op.Dropout(b.op.Gelu(first @ middle + b.weight("bias", normal(8))), dropout, True, name="second")
    with scopes[2]:
        logits = b.op.MatMul(first + second, tied.T, name="logits")
        loss = b.op.SoftmaxCrossEntropyLoss(logits, y, ignore_index=-100, name="loss")
    return b.model([loss, logits])


def torch_mlp(weights, x, y):
    """`mlp` in PyTorch, without dropout: its named tensors."""
    import torch

    x = torch.as_tensor(x)
    first = torch.tanh(x @ weights["tied"])
    second = torch.nn.functional.gelu(first @ weights["middle"] + weights["bias"])
    logits = (first + second) @ weights["tied"].T
    loss = torch.nn.functional.cross_entropy(logits, torch.as_tensor(y))
    return {"first": first, "second": second, "logits": logits, "loss": loss}


def torch_weights(session):
    import torch

    return {name: torch.tensor(array, requires_grad=True) for name, array in session.weights().items()}


def mlp_feeds(count, batch=4, seed=0):
    return {"x": normal(count, batch, 8, seed=seed), "y": np.random.default_rng(seed).integers(8, size=(count, batch))}


def exported_mlp(opset, last="Identity", batch="batch"):
    """Two layers as an exporter writes them: no loss, a nameless matrix, and IR 3 at the oldest opsets."""
    helper = onnx.helper
    arrays = {"onnx::MatMul_1": normal(4, 5), "head.weight": normal(3, 5), "head.bias": normal(3)}
    nodes = [
        helper.make_node("MatMul", ["x", "onnx::MatMul_1"], ["product"], "/body/MatMul"),
        helper.make_node("Tanh", ["product"], ["hidden"]),
        helper.make_node("Gemm", ["hidden", "head.weight", "head.bias"], ["logits"], "/head/Gemm", transB=1),
        helper.make_node(last, ["logits"], ["y"]),
    ]
    imports = [helper.make_opsetid("", opset)]
    version = helper.find_min_ir_version_for(imports)
    shapes = {"x": [batch, 4]} | ({name: x.shape for name, x in arrays.items()} if version < 4 else {})
    inputs = [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape) for name, shape in shapes.items()]
    output = helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, [batch, 3])
    initializers = [onnx.numpy_helper.from_array(array, name) for name, array in arrays.items()]
    graph = helper.make_graph(nodes, "mlp", inputs, [output], initializers)
    model = helper.make_model(graph, opset_imports=imports, ir_version=version, producer_name="someone")
    model.metadata_props.add(key="licence", value="MIT")
    return model


def parsed(opset, text):
    return onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": {opset}]> {text}')


def training(model, **options):
    return sl.Session(model, loss="loss", optimizer=sl.optim.SGD(1.0), **options)


def chain(widths, batch=16, stages=None, devices=None):
    """Dense layers in a row, each in its stage and on its stage's device, where those are given."""
    b = sl.Builder()
    x = b.input("x", "float32", [batch, widths[0]])
    for number, shape in enumerate(itertools.pairwise(widths)):
        stage = stages and stages[number]
        with b.place(stage, devices[stage] if devices else None):
            x = b.op.Tanh(x @ b.weight(f"w{number}", normal(*shape, seed=number, scale=0.1)), name=f"h{number}")
    return b.model({"loss": x.mean()})
