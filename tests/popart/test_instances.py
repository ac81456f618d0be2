"""PopDist and Horovod: two ranks, beside one process with two replicas."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from oracles import assert_all_close, assert_close

import stageline as sl

MPIEXEC = os.getenv("MPIEXEC") or shutil.which(Path(sys.executable).with_name("mpiexec"))
OPEN_MPI = {"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1"}

PROGRAM = """
import sys
import numpy as np
import horovod.popart as hvd
import popart, popdist, popdist.popart

hvd.init()
rank, ranks, random = hvd.rank(), hvd.size(), np.random.default_rng(0)
data, start = random.standard_normal((3, 2, 2, 5, 4), "f"), random.standard_normal((4, 3), "f")
b = popart.Builder()
x, w = b.addInputTensor("FLOAT", [5, 4]), b.addInitializedInputTensor(start + rank, "w")
loss = b.aiGraphcore.l1loss([b.aiOnnx.tanh([b.aiOnnx.matmul([x, w])])], 1.0)

options = popart.SessionOptions()
options.enableGradientAccumulation, options.accumulationFactor = True, 2
options.accumulationAndReplicationReductionType = popart.ReductionType.Mean
popdist.popart.configureSessionOptions(options)
optimizer = popart.SGD({"defaultLearningRate": (0.5, True), "defaultMomentum": (0.9, True)})
session = hvd.DistributedTrainingSession(
    b.getModelProto(), popart.DataFlow(3, [loss]), loss, optimizer, popdist.popart.getDevice(1), userOptions=options
)
session.prepareDevice()
hvd.broadcast_weights(session)
session.weightsFromHost()

own, losses = np.ascontiguousarray(data[:, :, rank::ranks]), []
for step in range(2):
    session.run(popart.PyStepIO({x: own}, anchors := session.initAnchorArrays()))
    losses.append(anchors[loss])
    if rank == 0:
        session.modelToHost(f"{sys.argv[1]}.onnx")
np.save(f"{sys.argv[1]}{rank}.npy", losses)
"""


@pytest.mark.skipif(not MPIEXEC, reason="no MPI is installed")
@pytest.mark.timeout(200)
@pytest.mark.slow
def test_two_instances_train_as_two_replicas_and_the_first_saves_alone(tmp_path):
    (tmp_path / "train.py").write_text(PROGRAM)
    paths = filter(None, [str(Path(sl.__file__).parents[1]), os.getenv("PYTHONPATH")])
    settings = os.environ | OPEN_MPI | {"PYTHONPATH": os.pathsep.join(paths), "STAGELINE_TIMEOUT": "60"}
    settings["POPDIST_NUM_TOTAL_REPLICAS"] = "2"
    for name, launcher in {"alone": [], "rank": [MPIEXEC, "-n", "2"]}.items():
        command = [*launcher, sys.executable, "-m", "stageline.compat", "train.py", name]
        run = subprocess.run(command, cwd=tmp_path, env=settings, capture_output=True, text=True, timeout=90)
        assert run.returncode == 0, run.stderr

    def saved(name):
        return {x.name: onnx.numpy_helper.to_array(x) for x in onnx.load(tmp_path / f"{name}.onnx").graph.initializer}

    losses = np.stack([np.load(tmp_path / f"rank{rank}.npy") for rank in range(2)], -1)
    assert_close(losses, np.load(tmp_path / "alone0.npy"))
    assert_all_close(saved("rank"), saved("alone"))
    assert set(saved("rank")) == {"w", "Accl___w"}
