"""The parts of tools/benchmark.py that need a fresh process for each figure: the time to start, and memory."""

import os
import re
import subprocess
import sys
import tempfile
import time
import timeit
from dataclasses import replace
from pathlib import Path

import numpy as np

import stageline as sl
from stageline.models import bert


def feeds(count, rows):
    ones = np.ones((count, rows, 128), np.int64)
    names = ("input_ids", "token_type_ids", "attention_mask")
    return dict.fromkeys(names, ones) | dict.fromkeys(("mlm_positions", "mlm_labels"), ones[..., :20])


def opened(config, accumulation=1):
    model = bert.pretraining_model(config, packed=False)
    began, options = time.perf_counter(), {"outputs": ["mlm_loss"], "accumulation": accumulation}
    return sl.Session(model, loss="mlm_loss", optimizer=sl.optim.AdamW(1e-4), **options), began


def first_step(layers, width):
    """Seconds from the model until its first step can begin, and until that has ended."""
    sizes = {"layers": layers, "hidden_size": width, "intermediate_size": 4 * width, "heads": width // 64}
    session, began = opened(replace(bert.PRESETS["base"], **sizes))
    session.compile({name: x.shape[1:] for name, x in feeds(1, 1).items()})
    ready = time.perf_counter() - began
    session.run(feeds(1, 1))
    return ready, time.perf_counter() - began


def resident():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE")


def peak():
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def our_peak(rows):
    session, _ = opened(bert.PRESETS["base"], accumulation=2)
    session.run(feeds(2, rows))
    return [peak()]


def torch_peak(rows):
    import peers

    step = peers.torch_step(bert.PRESETS["base"], peers.batch(2 * rows), rows)
    step(), step()  # the optimizer's state is made in the first
    return [peak()]


def growth(steps):
    session, _ = opened(replace(bert.PRESETS["tiny"], layers=1, hidden_size=16, intermediate_size=16, vocab_size=16))
    sizes = [(session.run(feeds(1, 1)), resident())[1] for _ in range(steps + 100)]
    return sizes[100], sizes[-1]


def apart(function, *arguments, **settings):
    words = [sys.executable, __file__, function.__name__, *map(str, arguments)]
    return list(map(float, subprocess.check_output(words, env=os.environ | settings).split()))


def start(_):
    with tempfile.TemporaryDirectory() as cache:
        for label, sizes in (
            ("base, cold", (12, 768)),
            ("base, cached", (12, 768)),
            *((f"{n} layers of 128", (n, 128)) for n in (12, 12, 120)),
        ):
            ready, done = apart(first_step, *sizes, STAGELINE_CACHE=cache)
            print(f"{label:22} compiled after {ready:.2f} s, first step done after {done:.2f} s", flush=True)
    command = [Path(sys.executable).with_name("stageline"), "--help"]
    print(
        f"{'stageline --help':22} {np.median(timeit.repeat(lambda: subprocess.check_output(command), number=1)):.2f} s"
    )
    b = sl.Builder()
    session, given = sl.Session(b.model({"y": b.input("x", "float32", [4]) + 1})), {"x": np.ones(4, np.float32)}
    thousand = np.median(timeit.repeat(lambda: session.run(given), number=1000, repeat=9))
    print(f"{'a trivial run':22} {thousand * 1e3:.0f} us")


def memory(_):
    (ours,), (theirs,) = apart(our_peak, 8), apart(torch_peak, 8)
    print(f"base, micro-batch 8    peak {ours / 1e6:,.0f} MB, {ours / theirs:.2f} of PyTorch's {theirs / 1e6:,.0f} MB")
    before, after = apart(growth, 10_000)
    print(f"{'10,000 steps':22} from {before / 1e6:.1f} MB to {after / 1e6:.1f} MB")


if __name__ == "__main__":
    print(*globals()[sys.argv[1]](*map(int, sys.argv[2:])))
