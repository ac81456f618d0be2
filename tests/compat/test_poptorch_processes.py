"""PopTorch programs of several processes. Each is run by the launcher, since importing popdist changes a process."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import stageline as sl

MPIEXEC = shutil.which(Path(sys.executable).with_name("mpiexec"))
pytestmark = [pytest.mark.slow, pytest.mark.timeout(400)]


def launch(folder, text, *before, **settings):
    (folder / "job.py").write_text(text)
    paths = os.pathsep.join(filter(None, [str(Path(sl.__file__).parents[1]), os.getenv("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": paths, "STAGELINE_TIMEOUT": "100", **settings}
    command = [*before, sys.executable, "-m", "stageline.compat", "job.py"]
    run = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, timeout=180)
    assert run.returncode == 0, run.stderr
    return run.stdout


CHILDREN = """
import multiprocessing, subprocess, sys

def report():
    import poptorch, torch
    torch.utils.data.Sampler(None)  # as it was called in PopTorch's time
    print(poptorch.Options().deviceIterations(3).device_iterations, flush=True)

if __name__ == "__main__":
    child = multiprocessing.get_context("spawn").Process(target=report)
    child.start()
    child.join()
    subprocess.run([sys.executable, "-c", "from poptorch.enums import OutputMode; print(OutputMode.All.name)"])
"""


def test_child_processes_import_poptorch(tmp_path):
    assert launch(tmp_path, CHILDREN).split() == ["3", "All"]


TRAINING = """
import horovod.torch as hvd, popdist, popdist.poptorch, poptorch, torch

class Net(torch.nn.Linear):
    def forward(self, x, y):
        return torch.nn.functional.mse_loss(super().forward(x), y)

hvd.init()
rank, size = hvd.rank(), hvd.size()
torch.manual_seed(0)
x, y = torch.randn(3, 4, 2, 5, 3), torch.randn(3, 4, 2, 5, 2)  # calls, micro-batches, replicas, rows
torch.manual_seed(rank)
net = Net(3, 2)
hvd.broadcast_parameters(net.state_dict(), root_rank=0)
start = {name: weight.clone() for name, weight in net.state_dict().items()}
options = popdist.poptorch.Options().deviceIterations(2).outputMode(poptorch.OutputMode.Sum)
options.Training.gradientAccumulation(2)
optimizer = poptorch.optim.SGD(net.parameters(), 0.1, momentum=0.9)
model, losses = poptorch.trainingModel(net, options, optimizer), []
for call in zip(x, y):
    own = [each.chunk(size, 1)[rank].flatten(0, 2) for each in call]
    losses.append(hvd.allgather(model(*own).reshape(-1)))
results = {"start": start, "x": x, "y": y, "losses": torch.stack(losses)}
popdist.execute_on_instances({size - 1}, lambda: torch.save(results | {"end": net.state_dict()}, f"{size}.pt"))
"""


@pytest.mark.skipif(not MPIEXEC, reason="no MPI is installed")
def test_two_instances_train_as_two_replicas_and_as_pytorch(tmp_path):
    launch(tmp_path, TRAINING, MPIEXEC, "-n", "2")
    launch(tmp_path, TRAINING, POPDIST_NUM_TOTAL_REPLICAS="2")
    one, two = (torch.load(tmp_path / f"{size}.pt") for size in (1, 2))
    torch.testing.assert_close(two, one)

    plain = torch.nn.Linear(3, 2)
    plain.load_state_dict(two["start"])
    optimizer = torch.optim.SGD(plain.parameters(), 0.1, momentum=0.9)
    for x, y in zip(two["x"].reshape(6, -1, 3), two["y"].reshape(6, -1, 2), strict=True):
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(plain(x), y).backward()
        optimizer.step()
    torch.testing.assert_close(two["end"], plain.state_dict())
