"""What each launcher's environment is taken to mean. No MPI is loaded."""

import os
import sys

import pytest

import stageline as sl
from stageline.runtime.distributed.launcher import check_launch, console
from stageline.runtime.distributed.world import ALONE, launched_world

SRUN_PMIX = "PMIX_RANK=0 PMIX_NAMESPACE=slurm.pmix.17.0"


@pytest.fixture
def launched(monkeypatch):
    for name in [name for name in os.environ if name.startswith(("PMI", "OMPI", "SLURM"))]:
        monkeypatch.delenv(name)
    monkeypatch.setitem(sys.modules, "mpi4py", None)
    monkeypatch.delitem(sys.modules, "stageline.runtime.distributed.mpi", raising=False)
    return lambda settings: [monkeypatch.setenv(*setting.split("=")) for setting in settings.split()]


@pytest.mark.parametrize(
    "settings",
    [
        f"{SRUN_PMIX} SLURM_NTASKS=1",
        f"{SRUN_PMIX} SLURM_NTASKS=8 SLURM_STEP_NUM_TASKS=1",
        "PMIX_RANK=0 OMPI_COMM_WORLD_SIZE=1 SLURM_NTASKS=8",
        "PMI_SIZE=1",
        "SLURM_NTASKS=8",  # the batch script itself
        "SLURM_STEP_NUM_TASKS=8",  # srun --mpi=none, whose tasks are independent
    ],
)
def test_a_single_task_needs_no_mpi4py(settings, launched):
    launched(settings)
    assert launched_world.__wrapped__() is ALONE


@pytest.mark.parametrize(
    "settings",
    [
        f"{SRUN_PMIX} SLURM_STEP_NUM_TASKS=2",
        "PMIX_RANK=0",
        "PMIX_RANK=0 PMIX_NAMESPACE=prterun-node-1@1 SLURM_NTASKS=1",
        "PMIX_RANK=0 OMPI_COMM_WORLD_SIZE=4 PMI_SIZE=1 SLURM_STEP_NUM_TASKS=1",
    ],
)
def test_a_task_that_may_have_company_does(settings, launched):
    launched(settings)
    with pytest.raises(sl.Error, match=r"stageline\[mpi\]"):
        launched_world.__wrapped__()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("PMI_SIZE=4", r"started 4 processes \(PMI_SIZE\), but MPICH, which mpi4py loaded, sees 1"),
        ("OMPI_COMM_WORLD_SIZE=4 PMI_SIZE=1", "started 4 processes"),
        (f"{SRUN_PMIX} SLURM_STEP_NUM_TASKS=4", "started 4 processes"),
        ("PMIX_RANK=3", "made this rank 3"),
    ],
)
def test_a_communicator_of_one_in_a_larger_job_is_refused(settings, message, launched):
    launched(settings)
    with pytest.raises(sl.Error, match=message):
        check_launch(0, 1, "MPICH")
    check_launch(3, 4, "MPICH")


def test_open_mpis_terminal_gets_no_live_bar(launched, monkeypatch):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    assert console().is_terminal
    launched("OMPI_COMM_WORLD_SIZE=1")
    assert not console().is_terminal


def test_mpiexec_may_run_inside_srun(launched):
    """Slurm then starts one helper on each node, and the ranks inherit its variables."""
    launched("PMIX_RANK=5 OMPI_COMM_WORLD_SIZE=8 PMI_SIZE=2 SLURM_STEP_NUM_TASKS=2")
    check_launch(5, 8, "Open MPI")
    with pytest.raises(sl.Error, match="started 8 processes"):
        check_launch(0, 1, "MPICH")
