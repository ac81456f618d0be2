"""What mpiexec or srun says of the job, in the environment that it gives each process."""

import os

from rich.console import Console

from stageline.ir.errors import Error

_MPI_SIZES = ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE")  # Open MPI's; and that of MPICH, its relatives and srun --mpi=pmi2
_SLURM_SIZES = ("SLURM_STEP_NUM_TASKS", "SLURM_NTASKS")


def is_alone() -> bool:
    """Whether this is surely the job's only process. PMIx itself tells a process its rank, but not the size."""
    sizes = _sizes()
    return all(size <= 1 for size in sizes.values()) if sizes else "PMIX_RANK" not in os.environ


def check_launch(rank: int, size: int, library: str) -> None:
    """Under another MPI's launcher, the library takes each process for a job of its own, and raises no error."""
    several = {name: count for name, count in _sizes().items() if count > 1}
    if several and size not in several.values():
        name, count = next(iter(several.items()))
        found = f"The launcher started {count} processes ({name}), but {library}, which mpi4py loaded, sees {size}."
    elif size == 1 and (given := _numbers("PMIX_RANK").get("PMIX_RANK", 0)) != rank:
        found = f"The launcher made this rank {given} (PMIX_RANK), but {library}, which mpi4py loaded, sees no other."
    else:
        return
    advice = f"Start the job with {library}'s own mpiexec, or give srun the --mpi that it was built for."
    raise Error(f"{found} Each would run alone, and write the same files. {advice}")


def console() -> Console:
    """Open MPI gives each process a terminal, even if the job's output goes to a file. A live bar would flood that."""
    return Console(force_terminal=False if "OMPI_COMM_WORLD_SIZE" in os.environ else None)


def _sizes() -> dict[str, int]:
    """There may be two, as one launcher can run inside another. Slurm's counts only if it started this process."""
    if sizes := _numbers(*_MPI_SIZES):
        return sizes
    if "PMIX_RANK" in os.environ and os.environ.get("PMIX_NAMESPACE", "slurm").startswith("slurm"):
        return dict(list(_numbers(*_SLURM_SIZES).items())[:1])  # a step may have fewer tasks than its job
    return {}


def _numbers(*names: str) -> dict[str, int]:
    return {name: int(os.environ[name]) for name in names if os.environ.get(name, "").isdecimal()}
