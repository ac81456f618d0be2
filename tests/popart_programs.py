"""Short ways to run what PopART's builder has made."""

import numpy as np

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
