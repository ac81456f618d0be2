"""Short ways to run what PopART's builder has made."""

import numpy as np
from oracles import assert_close, normal

from stageline.compat import popart

GRADIENT = popart.reservedGradientPrefix()


def options(**values):
    result = popart.SessionOptions()
    for name, value in values.items():
        setattr(result, name, value)
    return result


def opened(model, anchors, loss=None, optimizer=None, batches=1, ipus=1, **values):
    """A session that is ready to run."""
    model = model.getModelProto() if isinstance(model, popart.Builder) else model
    common = {
        "dataFlow": popart.DataFlow(batches, anchors),
        "deviceInfo": popart.DeviceManager().createIpuModelDevice({"numIPUs": ipus}),
        "userOptions": options(**values),
    }
    if loss:
        session = popart.TrainingSession(model, loss=loss, optimizer=optimizer or popart.ConstSGD(0.1), **common)
    else:
        session = popart.InferenceSession(model, **common)
    session.prepareDevice()
    session.weightsFromHost()
    return session


def run(session, feeds):
    anchors = session.initAnchorArrays()
    session.run(popart.PyStepIO(feeds, anchors))
    return anchors


def read(session, *names):
    arrays = {name: np.empty(session.getInfo(name).shape(), session.getInfo(name).data_type_lcase()) for name in names}
    session.weightsToHost()
    session.readWeights(popart.PyWeightsIO(arrays))
    return arrays


def fed(builder, *arrays):
    """An input for each array, as a dict of feeds."""
    return {builder.addInputTensor(popart.TensorInfo(array)): array for array in arrays}


def with_gradients(builder, y, feeds, names):
    """`y`, and the gradients of the sum of its products with `normal(*y.shape, seed=9)`."""
    factors = builder.aiOnnx.constant(normal(*builder.getTensorShape(y), seed=9))
    loss = builder.aiGraphcore.identityloss([builder.aiOnnx.mul([y, factors])], popart.ReductionType.Sum)
    return list(run(opened(builder, [y, *(GRADIENT + name for name in names)], loss), feeds).values())


def assert_as_in_pytorch(builder, y, feeds, function):
    """Compares `y` and the gradients of the float feeds. `function` takes all the feeds."""
    import torch  # which the programs that other processes run do without

    tensors = [
        torch.tensor(x, requires_grad=True) if x.dtype == "f" else torch.tensor(x.astype(int)) for x in feeds.values()
    ]
    floats = {name: x for name, x in zip(feeds, tensors, strict=True) if x.requires_grad}
    expected = function(*tensors)
    (expected * torch.tensor(normal(*expected.shape, seed=9))).sum().backward()
    gradients = (torch.zeros_like(x) if x.grad is None else x.grad for x in floats.values())
    for found, wanted in zip(with_gradients(builder, y, feeds, floats), (expected, *gradients), strict=True):
        assert_close(found, wanted.detach().numpy())
