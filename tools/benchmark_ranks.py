"""Times the step of tools/benchmark.py on one rank and on two, each on a core of its own, and a rank's memory.

    python tools/benchmark_ranks.py [--size mini] [--rounds 3]

Each contender is a job of its own, and the jobs take turns.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import timeit
from contextlib import nullcontext
from pathlib import Path

import numpy as np

import stageline as sl
from stageline.compiler.reading.source import Source
from stageline.compiler.samples import sample_batches
from stageline.models import bert
from stageline.models.catalogue import built_in

SEQUENCES = 64
JOBS = {  # the ranks, the micro-batch size and the layout
    "one rank": (1, 16, {}),
    "two replicas": (2, 16, {"replicas": 2, "shard_optimizer": True}),
    "two stages": (2, 4, {"devices": 2, "schedule": "auto"}),
    "PyTorch DDP": (2, 16, None),
}


def stageline_step(config, data, micro_batch, layout):
    count = SEQUENCES // micro_batch
    options = {"outputs": ["mlm_loss"], "accumulation": count // layout.get("replicas", 1), **layout}
    model = bert.pretraining_model(config, packed=False)
    session = sl.Session(model, loss="mlm_loss", optimizer=sl.optim.AdamW(1e-4), **options)
    feeds = {name: array.reshape(count, micro_batch, -1) for name, array in data.items()}
    return lambda: session.run(feeds)


def ddp_step(config, data, micro_batch, rank, meeting):
    import torch
    from benchmark import TorchBert

    torch.set_num_threads(1)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.distributed.init_process_group("gloo", f"file://{meeting}", rank=rank, world_size=2)
    model = torch.nn.parallel.DistributedDataParallel(TorchBert(config), gradient_as_bucket_view=True)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
    parts = {name: torch.from_numpy(array).split(micro_batch)[rank::2] for name, array in data.items()}
    batches = [dict(zip(parts, each, strict=True)) for each in zip(*parts.values(), strict=True)]

    def step():
        optimizer.zero_grad()
        for each in batches:
            with nullcontext() if each is batches[-1] else model.no_sync():
                (model(**each) / len(batches)).backward()
        optimizer.step()

    return step


def time_job(name, size, rank, meeting):
    from benchmark import batch

    (_, micro_batch, layout), config, data = JOBS[name], bert.PRESETS[size], batch(SEQUENCES)
    if layout is None:
        step = ddp_step(config, data, micro_batch, rank, meeting)
    else:
        step = stageline_step(config, data, micro_batch, layout)
    return statistics.median(timeit.repeat(step, number=1, repeat=4)[1:])


def resident_bytes(devices):
    """Of this process, after a step of BERT-base on 8 micro-batches of 2 x 128."""
    model, shapes = built_in("bert-base", {}, 2, 128, hollow=False)
    feeds = sample_batches(Source(model, hollow=True), shapes, 8)
    with sl.Session(model, loss="loss", optimizer=sl.optim.AdamW(), devices=devices, accumulation=8) as session:
        del model
        session.run(feeds)
        return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE")


def launch(ranks, *words):
    """The greatest of the ranks' results."""
    with tempfile.TemporaryDirectory() as folder:
        command = [Path(sys.executable).with_name("mpiexec"), "-n", str(ranks), sys.executable, __file__]
        subprocess.run([*command, "--folder", folder, *words], check=True)
        return max(float(np.loadtxt(path)) for path in Path(folder).glob("result*"))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", default="mini", choices=bert.PRESETS)
    parser.add_argument("--rounds", type=int, default=3)
    for name in ("--job", "--folder"):
        parser.add_argument(name, help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.folder:
        rank, ranks = int(os.environ["PMI_RANK"]), int(os.environ["PMI_SIZE"])
        os.sched_setaffinity(0, [sorted(os.sched_getaffinity(0))[rank]])
        meeting = Path(given.folder, "meeting")
        result = time_job(given.job, given.size, rank, meeting) if given.job else resident_bytes(ranks)
        Path(given.folder, f"result{rank}").write_text(str(result))
        return
    times = {name: [] for name in JOBS}
    for _ in range(given.rounds):
        for name, (ranks, *_) in JOBS.items():
            times[name].append(launch(ranks, "--job", name, "--size", given.size))
    medians = {name: statistics.median(each) for name, each in times.items()}
    for name, seconds in medians.items():
        print(f"{name:14} {seconds * 1e3:7,.0f} ms  {medians['one rank'] / seconds:.2f}x one rank", flush=True)
    one, two = launch(1), launch(2)
    print(f"BERT-base: one rank holds {one / 1e6:,.0f} MB, and the larger of two {two / 1e6:,.0f} MB ({two / one:.0%})")


if __name__ == "__main__":
    main()
