"""Checks the CUDA path against the CPU, then times BERT beside PyTorch. It needs no network, and ends within 8 minutes.

    python tools/gpu_check.py [--rehearse]

Each contender is a process, so that all compile at once. Then they take turns. One that is not ready by its deadline is
reported as such; what it had compiled is cached, so a second run gets further. `--rehearse` runs in small on the CPU.
"""

import argparse
import multiprocessing
import sys
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import peers
import torch

sys.path.insert(0, str(Path(__file__).parents[1]))  # it runs from a checkout, with nothing installed

import stageline as sl
from stageline.models import bert

SMALL = replace(bert.PRESETS["tiny"], max_positions=64, hidden_size=64, intermediate_size=128)
DEADLINES = {"base": 220, "large": 430}  # seconds from the start, by which each size's contenders must be ready
ROUNDS = 5
# Devices, precision, packing, and attention's dropout. `check_dropout` tries that in half precision.
LAYOUTS = (1, "float32", False, 0.0), (2, "float32", True, 0.1), (1, "float16", False, 0.0), (2, "bfloat16", True, 0.0)


def hardware(rehearsing):
    return {"backend": "torch"} if rehearsing else {"target": "cuda"}


def generated(config, packed, length):
    """All lengths are equally likely, so half of a padded row is real, as with Wikipedia at 512."""
    return bert.data.generated(config.vocab_size, packed=packed, sequence_length=length, histogram=[1] * length)


def pretraining(config, packed, length, rows, count, optimizer, **options):
    data = generated(config, packed, length)
    feeds = {name: x.reshape(count, rows, *x.shape[1:]) for name, x in data.rows(0, rows * count).items()}
    model = bert.pretraining_model(config, packed=packed)
    return sl.Session(model, loss="loss", outputs=["loss"], optimizer=optimizer, accumulation=count, **options), feeds


def updates(dropout, packed, **options):
    """What four steps change. By the last, every program has been captured and replayed."""
    config = replace(SMALL, vocab_size=512, attention_dropout=dropout)
    session, feeds = pretraining(config, packed, 64, 4, 4, sl.optim.SGD(0.1, loss_scale=256), **options)
    with session:
        before = session.weights()
        for _ in range(4):
            session.run(feeds)
        return np.concatenate([(x - before[name]).ravel() for name, x in session.weights().items()])


def check_layout(rehearsing, devices, precision, packed, dropout):
    found = updates(dropout, packed, devices=devices, precision=precision, **hardware(rehearsing))
    name = f"{devices} device(s), {precision}, {'packed' if packed else 'padded'}"
    return name, found, updates(dropout, packed, precision=precision), 1e-4 if precision == "float32" else 3e-2


def check_dropout(rehearsing):
    """With the identity for values, attention's result is its weights, and shows which the gradient must follow."""
    b, random = sl.Builder(), np.random.default_rng(0)
    q, v = b.weight("q", random.normal(size=(2, 64, 64)).astype("float32")), np.tile(np.eye(64), (2, 1, 1))
    y, dy = (
        b.attention(q, q, b.weight("v", v.astype("float32")), heads=1, dropout=0.25, scale=0.01),
        random.normal(size=v.shape),
    )
    options = {"outputs": ["y", sl.grad("v")], "precision": "bfloat16", **hardware(rehearsing)}
    model = b.model({"y": y, "loss": (y * dy.astype("float32")).sum()})
    with sl.Session(model, loss="loss", optimizer=sl.optim.SGD(0), **options) as session:
        *_, earlier, out = (session.run({}) for _ in range(4))
    fresh = abs((out["y"] * earlier["y"] != 0).mean() - 0.75**2) < 0.03
    return "attention's dropout", out[sl.grad("v")] * fresh, out["y"].mT @ dy, 3e-2


def verdict(check, *arguments):
    name, found, expected, tolerance = check(*arguments)
    error = np.linalg.norm(found - expected) / np.linalg.norm(expected)
    return lambda: (
        error <= tolerance,
        f"{name:30} {'agrees' if error <= tolerance else 'DIFFERS'}: {error:.1e} of the CPU's",
    )


def our_step(rehearsing, config, length, rows, count, packed):
    options = {"precision": "bfloat16", **hardware(rehearsing)}
    session, feeds = pretraining(config, packed, length, rows, count, sl.optim.AdamW(1e-4), **options)
    return timed(lambda: session.run(feeds))


def torch_step(rehearsing, config, length, rows, count, compiled):
    """Its padded rows need no mask, and are on the device already."""
    device = "cpu" if rehearsing else "cuda"
    model, predictions = peers.TorchBert(config).to(device), generated(config, False, length).predictions
    if compiled:
        peers.compile_parts(model)
    batches = peers.micro_batches(peers.batch(rows * count, length, predictions), rows)
    model.forward = torch.autocast(device, torch.bfloat16)(model.forward)
    return timed(peers.module_step(model, [{name: x.to(device) for name, x in each.items()} for each in batches]))


def product_step(rehearsing, size):
    x = torch.randn(size, size, dtype=torch.bfloat16, device="cpu" if rehearsing else "cuda")
    return timed(lambda: [x @ x for _ in range(10)])


def timed(step):
    def seconds():
        start = time.perf_counter()
        step()
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        return time.perf_counter() - start

    for _ in range(3):
        seconds()
    return seconds


def serve(pipe, make, arguments):
    answer = make(*arguments)
    pipe.send(None)
    while pipe.recv():
        pipe.send(answer())


class Contender:
    """A process that gets ready, and then answers each time that it is asked."""

    def __init__(self, make, *arguments):
        context = multiprocessing.get_context("spawn")
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=serve, args=(theirs, make, arguments))
        self.process.start()
        theirs.close()

    def is_ready(self, name, deadline):
        try:
            if self.pipe.poll(max(deadline - time.monotonic(), 0)):
                return self.pipe.recv() is None
            print(f"{name}: NOT READY in time", flush=True)
        except EOFError:
            print(f"{name}: FAILED, as shown above", flush=True)
        self.close()
        return False

    def ask(self):
        self.pipe.send(True)
        if not self.pipe.poll(30):
            sys.exit("A contender has stopped answering.")
        return self.pipe.recv()

    def close(self):
        self.process.kill()
        self.process.join()


def race(name, config, sizes, rehearsing, deadline):
    """Returns whether all finished. Work is counted as in docs/performance.md, and all rows' places count."""
    common, side = (rehearsing, config, *sizes), 256 if rehearsing else 8192
    contenders = {
        "Stageline, padded": Contender(our_step, *common, False),
        "Stageline, packed": Contender(our_step, *common, True),
        "PyTorch eager": Contender(torch_step, *common, False),
        **({} if rehearsing else {"torch.compile": Contender(torch_step, *common, True)}),
        "product": Contender(product_step, rehearsing, side),
    }
    ready = {label: x for label, x in contenders.items() if x.is_ready(f"{name}, {label}", deadline)}
    times = dict(zip(ready, np.median([[x.ask() for x in ready.values()] for _ in range(ROUNDS)], 0), strict=True))
    for contender in ready.values():
        contender.close()
    (length, rows, count), width, rates = sizes, config.hidden_size, {}
    peak = 20 * side**3 / times.pop("product", np.nan)
    print(
        f"\n{config.describe()}\n{count} x {rows} rows of {length}. A large product runs at {peak / 1e12:.3g} TFLOP/s."
    )
    for label, seconds in times.items():
        data = generated(config, "packed" in label, length)
        layers = length * config.layers * (12 * width**2 + 2 * length * width)
        work = 6 * rows * count * (layers + data.predictions * width * (width + config.vocab_size))
        rates[label] = data.efficiency * rows * count * length / seconds
        share = f"{work / seconds / peak:4.0%} of that rate"
        print(f"  {label:18} {seconds * 1e3:8.1f} ms {rates[label]:12,.0f} real tokens/s  {share}")
    for label in (label for label in rates if "Stageline" in label and "torch.compile" in rates):
        print(f"  {label} is {rates[label] / rates['torch.compile']:.2f} times as fast as torch.compile")
    return len(ready) == len(contenders)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rehearse", action="store_true")
    rehearsing, start, passed = parser.parse_args().rehearse, time.monotonic(), []
    if not rehearsing and not torch.cuda.is_available():
        sys.exit("PyTorch finds no GPU. To try this script on the CPU, add --rehearse.")
    print("The CPU" if rehearsing else torch.cuda.get_device_name(), f"with PyTorch {torch.__version__}", flush=True)
    checks = [Contender(verdict, check_layout, rehearsing, *x) for x in LAYOUTS]
    checks.append(Contender(verdict, check_dropout, rehearsing))
    sizes = {"base": (SMALL, (64, 2, 2))} if rehearsing else {x: (bert.PRESETS[x], (512, 12, 8)) for x in DEADLINES}
    for name, each in sizes.items():
        passed.append(race(name, *each, rehearsing, start + DEADLINES[name]))
    print()
    for check in checks:
        agrees, line = check.ask() if check.is_ready("A check", start + DEADLINES["large"]) else (False, "")
        print(line, flush=True)
        passed.append(agrees)
    sys.exit(0 if all(passed) else 1)


if __name__ == "__main__":
    try:
        main()
    finally:
        for process in multiprocessing.active_children():
            process.kill()
