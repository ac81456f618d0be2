"""Jobs under mpiexec, on this machine.

The MPI is the one in Python's own environment, unless MPIEXEC names another launcher and MPI4PY_LIBMPI its library.
"""

import json
import os
import shutil
import signal
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import numpy as np
import pytest
from oracles import assert_all_close
from safetensors.numpy import load_file
from transformers_in_small import trained

import stageline as sl

OWN_MPIEXEC = Path(sys.executable).with_name("mpiexec")
MPIEXEC = os.getenv("MPIEXEC") or shutil.which(OWN_MPIEXEC)
pytestmark = [pytest.mark.timeout(200), pytest.mark.skipif(not MPIEXEC, reason="no MPI is installed")]

IS_OPEN_MPI = bool(MPIEXEC) and "open-mpi" in subprocess.check_output([MPIEXEC, "--version"], text=True)
# By default it refuses root, and more ranks than cores.
OPEN_MPI = {"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1"}
OPEN_MPI |= {"PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe", "OMPI_MCA_rmaps_base_oversubscribe": "1"}

HEAD = """
import os, signal, sys, time
import numpy as np
import stageline as sl
from oracles import chain, mlp, mlp_feeds, normal
launched = os.getenv("PMI_RANK") or os.getenv("OMPI_COMM_WORLD_RANK")
rank = int(launched or 0)

def opened(replicas=1, model=None, **options):
    optimizer = sl.optim.Lamb(0.05, max_grad_norm=0.5)
    counts = {"replicas": replicas, "accumulation": 4 // replicas}
    return sl.Session(model or mlp(batch="n", dropout=0.3), loss="loss", optimizer=optimizer, **counts, **options)
"""


def environment(**more):
    folders = (Path(__file__).parents[1], Path(sl.__file__).parents[1], os.getenv("PYTHONPATH"))
    paths = os.pathsep.join(str(folder) for folder in folders if folder)
    return os.environ | OPEN_MPI | {"PYTHONPATH": paths, "STAGELINE_TIMEOUT": "100", **more}


def launch(folder, ranks, *words, wrapper=(), **settings):
    command = [*([MPIEXEC, "-n", str(ranks)] if ranks else []), *wrapper, sys.executable, *words]
    return subprocess.run(command, cwd=folder, env=environment(**settings), capture_output=True, text=True, timeout=150)


def script(folder, ranks, text, **settings):
    (folder / "job.py").write_text(HEAD + textwrap.dedent(text))
    return launch(folder, ranks, "job.py", **settings)


LAYOUTS = """
    layouts = [{}, {"devices": 2}, {"replicas": 2}, {"devices": 2, "replicas": 2, "shard_optimizer": True}]
    layouts += [{"devices": 2, "schedule": "interleaved", "offload": "optimizer"}]
    # The short last batch has equal parts, so that every backend cuts it alike and drops out alike.
    results, data = {}, {name: array[0] for name, array in mlp_feeds(1, batch=22).items()}
    for number, layout in enumerate(layouts):
        outputs = {"loss": "all", "logits": 3, "first": "sum", "second": "final"}
        with opened(batches_per_step=5, outputs=outputs, backend=os.getenv("BACKEND"), **layout) as session:
            found = session.run(mlp_feeds(20)) | session.evaluate(data)
            session.save(f"saved{number}")
            session.restore(f"saved{number}")
            session.fit(data, batch_size=16, checkpoints=f"run{number}")
            session.export("tuned.onnx")
            found |= session.weights() | {"norm": session.gradient_norm}
            results |= {f"{number}/{name}": array for name, array in found.items()}
    np.savez(f"rank{rank}.npz", **results)
    assert ("mpi4py" in sys.modules) == bool(launched)
"""


@pytest.fixture(scope="module")
def one_process(tmp_path_factory):
    folder = tmp_path_factory.mktemp("alone")
    result = script(folder, 0, LAYOUTS)
    assert result.returncode == 0, result.stderr
    return dict(np.load(folder / "rank0.npz"))


@pytest.mark.slow
@pytest.mark.parametrize(("ranks", "backend"), [(2, "native"), (4, "native"), (2, "torch")])
def test_every_rank_gets_the_one_device_results_on_every_layout(ranks, backend, one_process, tmp_path):
    result = script(tmp_path, ranks, LAYOUTS, BACKEND=backend)
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("epoch 1/1") == 5
    first, *others = (dict(np.load(tmp_path / f"rank{rank}.npz")) for rank in range(ranks))
    assert_all_close(first, {name: one_process["0" + name[1:]] for name in one_process})
    for other in others:
        assert_all_close(other, first, 0)


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [2, 8])
def test_stages_replicas_and_shards_give_the_one_device_weights(ranks, tmp_path):
    text = f"""
        import itertools
        from transformers_in_small import trained
        sizes = [x for x in itertools.product([1, 2], repeat=3) if {ranks} == 2 or x == (2, 2, 2)]
        layouts = [dict(zip(("devices", "replicas", "shards"), x)) for x in sizes]
        for number, layout in enumerate(layouts + [{{"mesh": [{{"model": 3}}, {{"data": 2}}]}}] * ({ranks} == 2)):
            np.savez(f"{{number}}-{{rank}}.npz", **trained("bert", layers=1, **layout))
    """
    result, expected = script(tmp_path, ranks, text), trained("bert", layers=1)
    assert result.returncode == 0, result.stderr
    found = list(tmp_path.glob("*.npz"))
    assert len(found) == {2: 18, 8: 8}[ranks]
    for path in found:
        assert_all_close(dict(np.load(path)), expected, 1e-4)


@pytest.mark.slow
def test_gloo_carries_the_torch_backends_tensors(tmp_path):
    text = """
        from stageline.runtime.nccl import wire as nccl
        from stageline.runtime.distributed import transport
        from transformers_in_small import trained
        transport.Wire.send = transport.Wire.receive = None
        for number, layout in enumerate([{"devices": 2, "replicas": 2}, {"shards": 3}, {"devices": 2, "shards": 2}]):
            np.savez(f"{number}-{rank}.npz", **trained("bert", layers=1, backend="torch", **layout))
    """
    result, expected = script(tmp_path, 3, text), trained("bert", layers=1)
    assert result.returncode == 0, result.stderr
    found = list(tmp_path.glob("*.npz"))
    assert len(found) == 9
    for path in found:
        assert_all_close(dict(np.load(path)), expected, 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    "layout", [{"backend": "torch", "devices": 2}, {"backend": "torch", "shards": 2}, {"devices": 2}, {"replicas": 2}]
)
def test_ranks_take_any_size_and_skip_padding_unless_they_are_shards(tmp_path, layout):
    text = f"""
        from sizes.test_padding import batch, model_of
        how = dict(loss="loss", outputs="loss", padding="skip", **{layout} if launched else dict())
        how["accumulation"] = 2 // how.get("replicas", 1)
        model, random = model_of(["attention", "dense", "causal"], "labels"), np.random.default_rng(0)
        with sl.Session(model, optimizer=sl.optim.SGD(0.1), **how) as session:
            for size in ((2, 9), (3, 30), (4, 17), (1, 5)):
                parts = [batch(random, *size, "right") for _ in range(2)]
                session.run({{name: np.stack([x[name] for x in parts]) for name in parts[0]}})
            assert (session.report().padding == "skipped", session.report().compiles) == ("shards" not in how, 2)
            np.savez(f"{{launched}}.npz", **session.weights())
    """
    for ranks in (0, 2):
        result = script(tmp_path, ranks, text)
        assert result.returncode == 0, result.stderr
    assert_all_close(*(dict(np.load(tmp_path / f"{name}.npz")) for name in (0, None)), 1e-4)


SPY = """
    import json, random, threading
    from torch import distributed
    from stageline.runtime.worker import Worker

    log, working, gloo, replay = [], [], distributed.ProcessGroupGloo, Worker.replay

    class Spy:
        _Options, create_device = gloo._Options, gloo.create_device

        def __init__(self, store, *arguments):
            assert not working, "a group was opened in the middle of a step"
            self.group, self.side = gloo(store, *arguments), arguments[0]
            store.set(f"rank of {self.side}", str(rank))
            self.peer = int(store.get(f"rank of {1 - self.side}"))

        def __getattr__(self, name):
            def noted(tensors, *arguments):
                log.append([threading.get_ident(), name, self.peer, tensors[0].numel()])
                return getattr(self.group, name)(tensors, *arguments)

            return noted if name in ("send", "recv") else getattr(self.group, name)

    def jittery(*arguments):
        working.append(None)
        time.sleep(random.random() / 50)
        replay(*arguments)
        working.pop()

    distributed.ProcessGroupGloo, Worker.replay = Spy, jittery
"""


@pytest.mark.slow
def test_one_thread_makes_a_ranks_transfers_in_an_order_that_needs_no_buffers(tmp_path):
    """The weight is tied, ranks have several workers, and the last update is short of micro-batches."""
    text = """
    layouts = [{"devices": 2, "replicas": 2, "shard_optimizer": True}, {"devices": 2, "shards": 2}]
    layouts += [{"devices": 3, "schedule": "zero-bubble", "offload": "optimizer"}, {"replicas": 4}]
    data, logs, results = {name: array[0] for name, array in mlp_feeds(1, batch=21).items()}, [], {}
    for number, layout in enumerate([{}, *layouts, *layouts]):
        with opened(backend="torch", **layout) as session:
            session.fit(data, batch_size=16)
            results |= {f"{number}/{name}": x for name, x in (session.evaluate(data) | session.weights()).items()}
        logs.append(log[:])
        log.clear()
    np.savez(f"rank{rank}.npz", **results)
    with open(f"rank{rank}.json", "w") as file:
        json.dump(logs[1:], file)
    """
    result = script(tmp_path, 3, SPY + text)
    assert result.returncode == 0, result.stderr
    found = dict(np.load(tmp_path / "rank2.npz"))
    assert_all_close(found, {name: found["0" + name[1:]] for name in found})
    logs = [json.loads((tmp_path / f"rank{rank}.json").read_text()) for rank in range(3)]
    for own in logs:
        assert len({thread for log in own for thread, *_ in log}) == 1
        assert all(own) and own[:4] == own[4:]
    for session in zip(*logs, strict=True):
        lines = [[tuple(entry[1:]) for entry in log] for log in session]
        while any(lines):  # a transfer happens only when it is the next thing that both ranks do
            sends = [(rank, *line[0][1:]) for rank, line in enumerate(lines) if line and line[0][0] == "send"]
            met = [(rank, peer) for rank, peer, size in sends if lines[peer][0] == ("recv", rank, size)]
            assert met, "NCCL would deadlock"
            for rank in met[0]:
                del lines[rank][0]


@pytest.mark.slow
def test_a_rank_that_stops_while_gloo_waits_for_it_ends_the_job(tmp_path):
    text = """
        from stageline.runtime.worker import Worker
        from stageline.runtime.distributed.world import world
        with opened(devices=2, backend="torch") as session:
            session.run(mlp_feeds(4))
            world()._limit = 2
            if rank == 1:
                Worker._send = lambda *_: os.kill(os.getpid(), signal.SIGSTOP)
            session.run(mlp_feeds(4))
    """
    result = script(tmp_path, 2, text)
    assert result.returncode and "because rank 1 has not answered for 2 seconds" in result.stderr


def test_a_rank_reads_only_its_replicas_micro_batches(tmp_path):
    text = """
        feeds, results = mlp_feeds(4), []
        feeds["y"][1, 1:] = -100
        for blank in (False, True):
            with opened(replicas=2, model=mlp()) as session:
                assert session.own_batches == [rank, rank + 2]
                for array in feeds.values() if blank else ():
                    array[1 - rank :: 2] = 99
                results.append(session.run(feeds) | session.weights())
        assert all(np.array_equal(results[0][name], results[1][name]) for name in results[0])
        feeds["y"][0] = 8
        try:
            opened(replicas=2).run(feeds)
        except sl.Error as error:
            assert "The index 8 from 'y' in micro-batch 0" in str(error)
        else:
            raise AssertionError
    """
    result = script(tmp_path, 2, text)
    assert result.returncode == 0, result.stderr


@pytest.mark.slow
def test_a_rank_holds_only_its_own_devices_weights(tmp_path):
    text = """
        with opened(model=chain([64] * 5, stages=[0, 0, 1, 1])) as session:
            session.run({"x": normal(4, 16, 64)})
            held = {name[-2:] for name, copies in session._variables._copies.items() if copies}
            assert held == [{"w0", "w1"}, {"w2", "w3"}][rank], held
    """
    result = script(tmp_path, 2, text)
    assert result.returncode == 0, result.stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("raise ValueError('out of ink')", "because rank 1 failed. ValueError: out of ink"),
        ("sys.exit(0)", "because rank 1 has ended"),
        ("time.sleep(999)", "because rank 1 has not answered for 3 seconds"),
        ("os.kill(os.getpid(), signal.SIGSTOP)", "because rank 1 has not answered for 3 seconds"),
        ("os.kill(os.getpid(), signal.SIGKILL)", "because rank 1 was killed"),
        ("session.weights()", "make different calls"),
    ],
)
def test_a_failing_rank_ends_the_job_and_leaves_the_checkpoint_whole(fault, message, tmp_path):
    text = f"""
        from stageline.runtime.distributed.world import world
        with opened(devices=2) as session:
            session.run(mlp_feeds(4))
            session.save("saved")
            world()._limit = 3  # only now, as a busy machine may start one rank long after the other
            if rank == 1:
                {fault}
            session.run(mlp_feeds(4))
            session.save("saved")
    """
    # A killed rank is named only if the launcher leaves it a moment. A shell that outlives the rank makes sure of that.
    lingering = ["sh", "-c", '"$@"; status=$?; sleep 1; exit $status', "sh"]
    result = script(tmp_path, 2, text, wrapper=lingering if "SIGKILL" in fault else ())
    assert result.returncode and message in result.stdout + result.stderr
    assert sl.runtime.checkpoint.read_checkpoint(tmp_path / "saved")[1].step == 1


@pytest.mark.slow
def test_ranks_that_differ_are_refused(tmp_path):
    text = """
        def refusal(action):
            try:
                action()
            except sl.Error as error:
                return str(error)

        assert "differ in their seed" in refusal(lambda: opened(seed=rank))
        assert "differ in their model" in refusal(lambda: opened(model=mlp(dropout=rank / 2)))
        assert "differ in their feeds' shapes" in refusal(lambda: opened().run(mlp_feeds(4, batch=1 + rank)))
        assert "Cannot write" in refusal(lambda: opened().save("job.py/saved"))
    """
    result = script(tmp_path, 2, text)
    assert result.returncode == 0, result.stderr
    assert "STAGELINE_TIMEOUT must be a number" in script(tmp_path, 2, "opened()", STAGELINE_TIMEOUT="soon").stderr


@pytest.mark.slow
def test_a_launcher_that_the_library_does_not_understand_is_refused(tmp_path):
    """MPICH's mpiexec is such a one to Open MPI. Failing that, a lone process is given a launcher's variable."""
    foreign = IS_OPEN_MPI and shutil.which(OWN_MPIEXEC.with_name("mpiexec.hydra"))
    command = [*([foreign, "-n", "2"] if foreign else []), sys.executable, "-c", HEAD + "opened().save('saved')"]
    settings = environment() if foreign else environment(OMPI_COMM_WORLD_SIZE="2")
    result = subprocess.run(command, cwd=tmp_path, env=settings, capture_output=True, text=True, timeout=150)
    assert result.returncode and "The launcher started 2 processes" in result.stderr
    assert not (tmp_path / "saved").exists()


@pytest.mark.slow
def test_ranks_divide_the_quota_of_the_container_that_they_share(tmp_path):
    """Each is bound to 32 cores of its own, so their affinity says nothing of it."""
    for group, quota in {"shared": 8, "own0": 2, "own1": 2}.items():
        (tmp_path / group).mkdir()
        (tmp_path / group / "cpu.max").write_text(f"{quota}00000 100000")
    text = """
        from pathlib import Path
        from stageline.ir import machine
        from stageline.runtime.distributed.mpi import MpiWorld

        def threads(group, first):
            os.sched_getaffinity = lambda _: set(range(first, first + 32))
            machine.control_groups = lambda _: [Path(group)]
            machine._quotas.cache_clear()
            return machine.cores() / MpiWorld().sharing

        assert threads("shared", 32 * rank) == threads("shared", 0) == 4
        assert threads(f"own{rank}", 0) == 2
        assert (threads("none", 0), threads("none", 32 * rank)) == (16, 32)
    """
    result = script(tmp_path, 2, text)
    assert result.returncode == 0, result.stderr


def pretraining(folder, steps, *layout):
    words = ["-m", "stageline", "bert", "pretrain", "corpus.txt", "-o", folder, "--resume", *layout]
    sizes = ["--hidden-size", 32, "--sequence-length", 32, "--micro-batch-size", 2, "--global-batch-size", 8]
    rate = ["--optimizer", "sgd", "--lr-schedule-by-step", "0:0.1", "--training-steps", steps]
    return list(map(str, [*words, *sizes, *rate]))


@pytest.fixture
def corpus(tmp_path):
    """Writes one, and gives a function that reads the weights at a step of a run."""
    random = np.random.default_rng(0)
    sentences = [" ".join(f"w{n}" for n in random.integers(50, size=9)) + "." for _ in range(600)]
    (tmp_path / "corpus.txt").write_text("\n\n".join("\n".join(sentences[i : i + 5]) for i in range(0, 600, 5)))

    def weights(folder, step):
        tensors = load_file(tmp_path / folder / "checkpoints" / f"step-{step:08}" / "checkpoint.safetensors")
        return {name: x for name, x in tensors.items() if not name.startswith("stageline/") and "key/bias" not in name}

    return weights


@pytest.mark.slow
def test_packed_pretraining_moves_between_layouts_and_ranks(corpus, tmp_path):
    for ranks, words in [
        (2, pretraining("moved", 3, "--devices", 2)),
        (2, pretraining("moved", 6, "--devices", 1, "--replicas", 2)),
        (2, pretraining("moved", 8, "--replicas", 1, "--shards", 2)),
        (0, pretraining("steady", 8)),
    ]:
        result = launch(tmp_path, ranks, *words)
        assert result.returncode == 0, result.stderr
        assert result.stdout.count("Wrote") == 1
    assert_all_close(corpus("moved", 8), corpus("steady", 8), 1e-4)


@pytest.fixture
def namespaces():
    """Two network namespaces, joined by a veth pair."""
    first, second = names = [f"stageline{os.getpid()}{side}" for side in "ab"]
    commands = [f"netns add {first}", f"netns add {second}"]
    commands += [f"link add wire netns {first} type veth peer name wire netns {second}"]
    for number, name in enumerate(names, start=1):
        settings = (f"addr add 10.77.0.{number}/24 dev wire", "link set wire up", "link set lo up")
        commands += [f"-n {name} {setting}" for setting in settings]
    if not shutil.which("ip"):
        pytest.skip("iproute2 is not installed")
    try:
        if any(subprocess.run(["ip", *command.split()], capture_output=True).returncode for command in commands):
            pytest.skip("network namespaces cannot be made here")
        yield names
    finally:
        for name in names:
            subprocess.run(["ip", "netns", "delete", name], capture_output=True)


@pytest.mark.slow
def test_pretraining_across_a_network_survives_a_killed_rank(namespaces, corpus, tmp_path):
    first, second = (["ip", "netns", "exec", name] for name in namespaces)

    def start(folder):
        rank = [sys.executable, *pretraining(folder, 60, "--devices", 2, "--steps-per-save", 5)]
        noted = ["sh", "-c", 'echo $$ > rank1.pid; exec "$@"', "-", *rank]
        local = [] if IS_OPEN_MPI else ["-localhost", "127.0.0.1"]
        command = [*first, MPIEXEC, *local, "-n", "1", *rank, ":", "-n", "1", *second, *noted]
        settings = environment(MPIR_CVAR_NOLOCAL="1", UCX_TLS="tcp,self", OMPI_MCA_pml="ob1", OMPI_MCA_btl="tcp,self")
        settings |= {"PMIX_MCA_ptl_base_if_include": "wire", "OMPI_MCA_btl_tcp_if_include": "wire"}
        return subprocess.Popen(command, cwd=tmp_path, env=settings, stdout=subprocess.DEVNULL)

    job = start("killed")
    while not list(tmp_path.glob("killed/checkpoints/step-*")) and job.poll() is None:
        time.sleep(0.01)
    os.kill(int((tmp_path / "rank1.pid").read_text()), signal.SIGKILL)
    assert job.wait(60) and not (tmp_path / "killed" / "model.onnx").exists()
    assert start("killed").wait(90) == start("steady").wait(90) == 0
    assert_all_close(corpus("killed", 60), corpus("steady", 60), 0)
    carried = subprocess.run([*second, "cat", "/sys/class/net/wire/statistics/rx_bytes"], capture_output=True)
    assert int(carried.stdout) > 2 * 60 * 8 * 32 * 32 * 4  # each update's activations
