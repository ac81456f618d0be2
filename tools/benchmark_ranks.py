"""Times the step of tools/benchmark.py on one rank and on two, each on a core of its own, and a rank's memory.

    python tools/benchmark_ranks.py [--size mini] [--rounds 9]

The contenders take turns, step by step, in one job. While one rank is timed, the other has nothing to do.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import timeit
from pathlib import Path

import numpy as np

import stageline as sl
from stageline.compiler.samples import sample_batches
from stageline.frontend.source import Source
from stageline.models import bert
from stageline.models.catalogue import built_in

SEQUENCES = 64
CONTENDERS = {  # the micro-batch size and the layout
    "one rank": (16, {}),
    "two replicas": (16, {"replicas": 2, "shard_optimizer": True}),
    "two stages": (8, {"devices": 2, "schedule": "auto"}),
    "two shards": (16, {"shards": 2}),
    "PyTorch DDP": (16, "ddp"),
    "PyTorch pipelining": (4, "pipelining"),
}


def stageline_step(config, data, micro_batch, layout):
    count = SEQUENCES // micro_batch
    options = {"outputs": ["mlm_loss"], "accumulation": count // layout.get("replicas", 1), **layout}
    model = bert.pretraining_model(config, packed=False)
    session = sl.Session(model, loss="mlm_loss", optimizer=sl.optim.AdamW(1e-4), **options)
    feeds = {name: array.reshape(count, micro_batch, -1) for name, array in data.items()}
    return lambda: session.run(feeds)


def pipelining_step(config, data, micro_batch, rank):
    """1F1B, cut at the layer that evens out the work. Both ranks have the tied embedding, and add up its gradient."""
    import torch
    from peers import LENGTH, PREDICTIONS, TorchBert
    from torch.distributed.pipelining import PipelineStage, Schedule1F1B

    whole, width = TorchBert(config), config.hidden_size
    head = PREDICTIONS * config.vocab_size / (LENGTH * (12 * width + 256))
    cut = round((config.layers + head) / 2)
    whole.layers = whole.layers[cut:] if rank else whole.layers[:cut]
    whole.forward = whole.layers.forward if rank else lambda ids, types: whole.layers(whole.embed(ids, types))
    stage = PipelineStage(whole, rank, 2, torch.device("cpu"))
    schedule = Schedule1F1B(stage, SEQUENCES // micro_batch, lambda x, wanted: whole.score(x, *wanted.unbind(1)))
    optimizer = torch.optim.AdamW(whole.parameters(), 1e-4, fused=True)
    tensors = {name: torch.from_numpy(array) for name, array in data.items()}
    wanted = torch.stack([tensors["mlm_positions"], tensors["mlm_labels"]], 1)

    def step():
        optimizer.zero_grad()
        schedule.step(target=wanted) if rank else schedule.step(tensors["input_ids"], tensors["token_type_ids"])
        torch.distributed.all_reduce(whole.words.weight.grad)
        optimizer.step()

    return step


def compare(size, rounds, rank, meeting):
    import torch
    from peers import batch, ddp_rank_step, join_group

    join_group(meeting, rank, 2)
    config, data, peers = bert.PRESETS[size], batch(SEQUENCES), {"ddp": ddp_rank_step, "pipelining": pipelining_step}
    steps = {
        name: peers[layout](config, data, micro, rank)
        if isinstance(layout, str)
        else stageline_step(config, data, micro, layout)
        for name, (micro, layout) in CONTENDERS.items()
    }
    times = {name: [] for name in steps}
    for _ in range(1 + rounds):  # the first warms up
        for name, step in steps.items():
            torch.distributed.barrier()
            times[name].append(timeit.timeit(lambda step=step: (step(), torch.distributed.barrier()), number=1))
    for name, each in times.items() if rank == 0 else ():
        low, ratio, high = statistics.quantiles(np.divide(times["one rank"], each)[1:], n=4)
        print(
            f"{name:18} {statistics.median(each[1:]):5.2f} s  {ratio:.2f}x one rank (quartiles {low:.2f} to {high:.2f})"
        )


def resident_bytes(devices, memory):
    """Of this process, after a step of BERT-base on 8 micro-batches of 2 x 128."""
    model, shapes = built_in("bert-base", {}, 2, 128, hollow=False)
    feeds = sample_batches(Source(model, hollow=True), shapes, 8)
    layout = {"devices": devices, "accumulation": 8, "memory": memory}
    with sl.Session(model, loss="loss", optimizer=sl.optim.AdamW(), **layout) as session:
        del model
        session.run(feeds)
        return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE")


def launch(ranks, *words):
    """The greatest of the ranks' results."""
    with tempfile.TemporaryDirectory() as folder:
        command = [Path(sys.executable).with_name("mpiexec"), "-n", str(ranks), sys.executable, __file__]
        subprocess.run([*command, "--folder", folder, *words], check=True)
        return max((float(np.loadtxt(path)) for path in Path(folder).glob("result*")), default=None)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", default="mini", choices=bert.PRESETS)
    parser.add_argument("--rounds", type=int, default=9)
    for name in ("--part", "--folder", "--memory"):
        parser.add_argument(name, help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.folder:
        rank, ranks = int(os.environ["PMI_RANK"]), int(os.environ["PMI_SIZE"])
        os.sched_setaffinity(0, [sorted(os.sched_getaffinity(0))[rank]])
        if given.part == "time":
            compare(given.size, given.rounds, rank, Path(given.folder, "meeting"))
        else:
            Path(given.folder, f"result{rank}").write_text(str(resident_bytes(ranks, given.memory)))
        return
    launch(2, "--part", "time", "--size", given.size, "--rounds", str(given.rounds))
    one = launch(1)
    print(f"BERT-base: one rank holds {one / 1e6:,.0f} MB")
    for words in ([], ["--memory", "1.15GB"]):
        two = launch(2, *words)
        print(f"The larger of two holds {two / 1e6:,.0f} MB ({two / one:.0%})", *words)


if __name__ == "__main__":
    main()
