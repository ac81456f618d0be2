"""A container's limits, from files laid out as Linux lays them out, on what seems to be a machine of 64 cores."""

import os
import subprocess
import sys
from pathlib import Path

import onnxruntime
import pytest
from oracles import mlp, mlp_feeds

import stageline as sl
from stageline.ir import limits, machine


def version_1(folder, quota):
    return {f"cpu/{folder}/cpu.cfs_quota_us": f"{quota}\n", f"cpu/{folder}/cpu.cfs_period_us": "100000\n"}


@pytest.fixture
def container(monkeypatch, tmp_path):
    def enter(membership, files):
        (tmp_path / "membership").write_text(membership)
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        machine._quotas.cache_clear()

    monkeypatch.setattr(machine, "_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(machine, "_MOUNT", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda process: set(range(64)))
    yield enter
    machine._quotas.cache_clear()


@pytest.mark.parametrize(
    ("membership", "files", "cores"),
    [
        ("0::/\n", {"cpu.max": "200000 100000\n"}, 2),
        ("0::/\n", {"cpu.max": "max 100000\n"}, 64),
        ("0::/\n", {"cpu.max": "75000 50000\n"}, 2),
        ("0::/\n", {"cpu.max": "10000 100000\n"}, 1),
        ("0::/\n", {"cpu.max": "12800000 100000\n"}, 64),
        ("0::/pod/box\n", {"pod/cpu.max": "300000 100000\n", "pod/box/cpu.max": "max 100000\n"}, 3),
        ("0::/pod/box\n", {"pod/cpu.max": "800000 100000\n", "pod/box/cpu.max": "400000 100000\n"}, 4),
        ("0::/pod/box\n", {"pod/box/cpu.max": "max 100000\n", "pod/other/cpu.max": "100000 100000\n"}, 64),
        ("4:cpu,cpuacct:/job\n3:cpuset:/b\n0::/\n", version_1("job", 500000) | version_1("b", 100000), 5),
        ("4:cpu,cpuacct:/job\n", version_1("job", -1), 64),
        ("4:cpu,cpuacct:/docker/1f\n", version_1("", 200000), 2),
        ("4:cpu,cpuacct:/docker/1f/inner\n", version_1("", 800000) | version_1("inner", 300000), 3),
        ("nonsense", {"cpu.max": "5 0\n", "cpu/cpu.cfs_quota_us": ""}, 64),
    ],
)
def test_the_tightest_quota_around_the_process_limits_its_cores(membership, files, cores, container):
    container(membership, files)
    assert machine.cores() == cores


def test_memory_is_limited_likewise(container):
    container("0::/pod/box\n", {"pod/memory.max": "1000000\n", "pod/box/memory.max": "max\n"})
    assert limits.machine_memory.__wrapped__() == 1000000


@pytest.mark.parametrize("backend", ["native", "onnxruntime"])
def test_devices_share_the_quota(backend, container, monkeypatch):
    container("0::/\n", {"cpu.max": "400000 100000\n"})
    asked, opened = [], onnxruntime.InferenceSession
    monkeypatch.setattr(
        onnxruntime, "InferenceSession", lambda x, y, z: asked.append(y.intra_op_num_threads) or opened(x, y, z)
    )
    with sl.Session(mlp(), devices=2, backend=backend) as session:
        session.run(mlp_feeds(1))
        assert [worker.backend.threads for worker, _ in session._shared.pipeline._workers.values()] == [2, 2]
    assert backend == "native" or max(asked) == 2


LIBRARIES = """
import os, pathlib, numpy, threadpoolctl, torch
os.sched_getaffinity = lambda process: set(range(64))
threadpoolctl.threadpool_limits(8), torch.set_num_threads(8)
read = pathlib.Path.read_text
pathlib.Path.read_text = lambda x, **k: "100000 100000" if x.name == "cpu.max" else read(x, **k)

import stageline, scipy.linalg
from concurrent.futures import ThreadPoolExecutor
pools = threadpoolctl.threadpool_info()
assert len(pools) >= 3 and {x["num_threads"] for x in pools} == {1}, pools
assert ThreadPoolExecutor().submit(torch.get_num_threads).result() == 1
"""


@pytest.mark.slow
def test_blas_and_pytorch_keep_to_the_quota_whenever_they_are_loaded():
    inherited = {name: x for name, x in os.environ.items() if not name.endswith("_NUM_THREADS")}
    command, root = [sys.executable, "-c", LIBRARIES], Path(sl.__file__).parents[1]
    result = subprocess.run(command, cwd=root, env=inherited, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
