"""The class, the time and the words of errors, on which programs match. And the names that they use."""

import numpy as np
import onnx
import pytest
from oracles import normal
from popart_programs import fed, opened, options, run

from stageline.compat import popart

Refusal, AtRunTime = popart.popart_exception, popart.popart_runtime_error
CPU = popart.DeviceManager().createCpuDevice()


def message_of(action, kind=Refusal):
    with pytest.raises(kind) as caught:
        action()
    return caught.value.args[0]


def test_the_builder_s():
    b = popart.Builder()
    x, w = fed(b, normal(1, 2, 4, 4), normal(2, 2, 3, 3))
    callee = b.createSubgraphBuilder()
    for expected, action in {
        "Unknown tensor 'y' (valid tensors are input, input/1).": lambda: b.aiOnnx.abs(["y"]),
        "Add has invalid number of inputs 1. Must be between 2..2": lambda: b.aiOnnx.add([x]),
        "Length of strides vector 1 != number of spatial dimensions 2": lambda: b.aiOnnx.conv([x, w], strides=[1]),
        "Window parameter values combine to give invalid spatial output shape: [-2 4]": lambda: b.aiOnnx.maxpool(
            [x], 1, [7, 1]
        ),
        "Strides invalid. 0 stride at index 1": lambda: b.aiGraphcore.subsample([x], [1, 0]),
        "Tensor 'input' is not an initializer": lambda: b.saveInitializersExternally([x], "unwritten"),
        "For CallOp 'f', number of inputs (1) does not match that of the callee subgraph (0)": lambda: (
            b.aiGraphcore.call([x], 1, callee, "f")
        ),
    }.items():
        assert message_of(action) == expected


@pytest.mark.parametrize(
    ("op", "shapes", "attributes", "expected"),
    [
        ("add", [[2, 3], [4]], {}, "np broadcasting failed on 'Op 100 (ai.onnx.Add:7)', frames [2, 3] and [4] are not"),
        ("matmul", [[2, 3], [4, 5]], {}, "contracting dimensions unequal: lhs 'input' [2 3], rhs 'input/1' [4 5]"),
        ("gather", [[2, 3], [1]], {"axis": 2}, "GatherOp::setup axis = 2 is outside the acceptable range [-2, 1]"),
        ("concat", [[2, 3], [3, 4]], {"axis": 0}, "Input 1 to concat does not have matching shape."),
        ("conv", [[1, 3, 4], [2, 2, 1]], {}, "number of input channels (3) / group (1) should be equal to the weight"),
        ("reducesum", [[2]], {"axes": [1]}, "Axis 1 is out of acceptable range [-1, 0]"),
        ("transpose", [[2, 3]], {"perm": [0, 2, 1]}, "Rank of permutation tensor [0 2 1], rank 3 must be equal to"),
        ("split", [[5]], {"num_outputs": 2, "split": [2, 2]}, "splits [2 2] invalid for dimension of size 5"),
        (
            "batchnormalization",
            [[2, 3, 4], [3], [4], [3], [3]],
            {"num_outputs": 5},
            "expected shape of batch norm input tensor B ([4]) to be [3] to match dimension 1 of X ([2 3 4])",
        ),
    ],
)
def test_an_operator_s(op, shapes, attributes, expected):
    b = popart.Builder()
    y = getattr(b.aiOnnx, op)([b.addInputTensor("FLOAT", shape) for shape in shapes], **attributes)
    assert expected in message_of(lambda: opened(b, [y] if isinstance(y, str) else y))


def test_a_session_s():
    b = popart.Builder()
    x = b.addInputTensor("INT32", [2])
    y = b.aiOnnx.neg([x])
    session, feed = opened(b, [y]), np.int32([1, 2])
    for expected, action in {
        "No tensor input provided in PyStepIO's inputs": lambda: run(session, {}),
        "No tensor Neg:0 provided in PyStepIO's outputs": lambda: session.run(popart.PyStepIO({x: feed}, {})),
        "Unexpected number of input elements for Tensor input. Expected 2, but received 1.": lambda: run(
            session, {x: feed[:1]}
        ),
        "Type discrepancy for tensor input. User provided : FLOAT and expected : INT32.": lambda: run(
            session, {x: normal(2)}
        ),
        "Cannot call resetHostWeights when constantWeights is set": lambda: session.resetHostWeights(b""),
        "Must call run before getCycleCount.": session.getCycleCount,
    }.items():
        assert message_of(action, AtRunTime) == expected

    b.virtualGraph(y, 1)
    manual = options(virtualGraphMode=popart.VirtualGraphMode.Manual)
    session = popart.InferenceSession(b.getModelProto(), popart.DataFlow(1, [y]), CPU, userOptions=manual)
    assert message_of(session.prepareDevice).endswith("has been assigned to an invalid virtual graph 1. numIPUs = 1.")
    b.addInputTensor("FLOAT", [1], "Gradient___z")
    assert message_of(lambda: opened(b, [y])).endswith("invalid name: clash with reserved prefix Gradient___")


def test_an_optimizer_s():
    def sgd(rate, constant=True):
        return popart.SGD(pyd={"defaultLearningRate": (rate, constant)}, debugContext="sgd")

    assert message_of(lambda: sgd(-1)) == "Negative learning rate (-1) in SGD, bailing as this might be a user error."
    for other, ending in [
        (popart.Adam(values={}), "Can not replace optimizer of type SGD with new optimizer of type Adam"),
        (sgd(2), "learning rates. Default value is not a valid replacement. Values are constant but do not match."),
        (sgd(1, False), "Can not replace a constant value with a non constant value."),
    ]:
        message = message_of(lambda other=other: sgd(1).check_replacement(other), AtRunTime)
        assert message.startswith("New optimizer is not a valid replacement. ") and message.endswith(ending)


def test_external_data_s(tmp_path):
    b, path = popart.Builder(), str(tmp_path / "data")
    y = b.aiOnnx.neg([w := b.addInitializedInputTensor(normal(2), "w")])
    assert message_of(lambda: b.saveInitializersExternally([w], f"{path}/in")).endswith("directory does not exist")
    b.saveInitializersExternally([w], path)
    again = message_of(lambda: b.saveInitializersExternally([w], path))
    assert again == "Tensor 'w' already has an external data_location"
    for entry, value, expected in [
        (0, "absent", "Unrecognised file name 'absent'"),
        (0, "", "No location information"),
        (2, "-1", "Invalid 'offset' information (-1)"),
    ]:
        model = onnx.load_from_string(b.getModelProto())
        model.graph.initializer[0].external_data[entry].value = value
        assert message_of(lambda model=model: opened(model, [y])) == f"{expected} for externally stored tensor 'w'"


def test_settings_take_each_of_popart_s_forms():
    off, on, io = popart.TensorStorage.OffChip, popart.ReplicatedTensorSharding.On, popart.TileSet.IO
    assert popart.TensorLocation(off, on) == popart.TensorLocation(storage=off, replicatedTensorSharding=on)
    assert popart.TensorLocationSettings(off, 0).location.storage is off
    assert popart.InputSettings(io).tileSet() is popart.AnchorReturnType("All", tileSet=io).tileSet() is io
    assert popart.BatchSerializationTransformContext.Backward is popart.BatchSerializationTransformContext.Bwd
    assert str(popart.syncPatternFromString("singlePipeline")) == "singlePipeline" and str(CPU.type) == "cpu"
    across = popart.VariableSettings(popart.CommGroup(popart.CommGroupType.Orthogonal, 2))
    assert across.groups(6) == [[0, 3], [1, 4], [2, 5]] and across.numReplicasReturningVariable(6) == 3
    assert popart.reservedSpecificAdamBeta1Prefix() == "adamBeta1___specific___"
    assert popart.Patterns(level=popart.PatternsLevel.All).InPlace and popart.SessionOptions().strictOpVersions
