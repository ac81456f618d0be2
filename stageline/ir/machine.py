"""How much of this machine the process may use. Containers and schedulers limit that through Linux's control groups."""

import functools
import math
import os
import sys
from contextlib import suppress
from pathlib import Path, PurePosixPath

_MEMBERSHIP, _MOUNT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
_THREAD_SETTINGS = ("OMP_NUM_THREADS", "TORCHINDUCTOR_COMPILE_THREADS")  # every BLAS and PyTorch read the first


def control_groups(controller: str) -> list[Path]:
    """The folders of this process's group and of those around it, in both versions of cgroups."""
    names = {"": "/", controller: "/"}  # version 2 has one tree, with no name
    with suppress(OSError, ValueError):
        for _, controllers, name in (line.split(":", 2) for line in _MEMBERSHIP.read_text().splitlines()):
            names |= {tree: name for tree in controllers.split(",") if tree in names}
    folders = []
    for tree, name in names.items():
        parts = [part for part in PurePosixPath(name).parts if part not in ("/", "..")]
        # A container may see only its own branch of the tree, while the name starts at the host's root.
        while parts and not os.path.isdir(_MOUNT.joinpath(tree, *parts)):
            del parts[0]
        folders += [_MOUNT.joinpath(tree, *parts[:depth]) for depth in range(len(parts) + 1)]
    return folders


@functools.cache
def _quotas() -> dict[str, int]:
    """The cores' worth of time that each group is allowed, rounded up. A group without a limit is left out."""
    found = {}
    for folder in control_groups("cpu"):
        for files in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with suppress(OSError, ValueError):
                quota, period = (int(word) for file in files for word in (folder / file).read_text().split())
                if quota > 0 and period > 0:
                    status = folder.stat()  # the same in every container that sees the group, unlike its path
                    found[f"group {status.st_dev}:{status.st_ino}"] = math.ceil(quota / period)
    return found


def _usable_cores() -> list[int]:
    return sorted(os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1))


def allowances() -> dict[str, int]:
    """Each limit on this process's cores. Processes of one machine that name the same limit must share it."""
    usable = _usable_cores()
    return {f"cores {usable}": len(usable), **_quotas()}


def cores() -> int:
    """How many threads can be kept busy."""
    return min(allowances().values())


def hold_libraries_to_quota() -> None:
    """BLAS and OpenMP count the cores that they see, and their spinning threads would use up a quota at once."""
    if (count := cores()) == len(_usable_cores()) or os.environ.get("OMP_NUM_THREADS"):
        return
    from threadpoolctl import ThreadpoolController

    for name in _THREAD_SETTINGS:  # for libraries that are yet to load
        os.environ[name] = os.environ.get(name) or str(count)
    if (torch := sys.modules.get("torch")) and torch.get_num_threads() > count:
        torch.set_num_threads(count)
    for library in ThreadpoolController().lib_controllers:
        if library.get_num_threads() > count:
            library.set_num_threads(count)
