"""Checks the CUDA path against the CPU, then times BERT beside PyTorch. It needs no network, and ends within 8 minutes.

    python tools/gpu_check.py [--rehearse]

Each check and each contender is a process, so that all compile at once. Contenders then take turns. One that is not
ready by its deadline is reported as such; what it had compiled is cached, so a second run gets further. `--rehearse`
runs in small on the CPU.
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
DEADLINES = {"checks": 130, "base": 280, "large": 440}  # seconds from the start, by which each part must be ready
ROUNDS = 5
LAYOUTS = (
    {"precision": "float32", "packed": False},
    {"precision": "bfloat16", "packed": True},
    {"precision": "float32", "packed": True, "devices": 2},
    {"precision": "float16", "packed": False, "recompute": True},
    {"precision": "bfloat16", "packed": False, "shards": 2},
)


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


def updates(packed, **options):
    """What four steps change, with dropout. By the last, every program has been captured and replayed."""
    session, feeds = pretraining(
        replace(SMALL, vocab_size=512), packed, 64, 4, 4, sl.optim.SGD(0.1, loss_scale=256), **options
    )
    with session:
        before = session.weights()
        for _ in range(4):
            session.run(feeds)
        return np.concatenate([(x - before[name]).ravel() for name, x in session.weights().items()])


def check_layout(rehearsing, layout):
    found, expected = (
        updates(**layout, **hardware(rehearsing)),
        updates(layout["packed"], precision=layout["precision"]),
    )
    name = ", ".join(f"{name}={x}" for name, x in layout.items())
    return name, found, expected, 1e-4 if layout["precision"] == "float32" else 3e-2


def check_dropout(rehearsing):
    """With the identity for values, attention's result is its weights, and shows which were kept."""
    b, random = sl.Builder(), np.random.default_rng(0)
    q = b.weight("q", random.normal(size=(64, 64, 64)).astype("float32"))
    y = b.attention(q, q, np.tile(np.eye(64, dtype="float32"), (64, 1, 1)), heads=1, dropout=0.1, scale=0.01)
    options = {"outputs": ["y"], "precision": "bfloat16", **hardware(rehearsing)}
    with sl.Session(b.model({"y": y, "loss": y.sum()}), loss="loss", optimizer=sl.optim.SGD(0), **options) as session:
        *_, earlier, kept = (session.run({})["y"] != 0 for _ in range(4))
    shares = np.array([kept.mean(), (kept & earlier).mean()])
    return f"dropout of 0.1 keeps {shares[0]:.4f}, and {shares[1]:.4f} twice", shares, np.array([0.9, 0.81]), 5e-3


def on_both(rehearsing, model, batches, **options):
    """What the updates change, with CUDA and on the CPU. Sizes recur, so their graphs are captured and replayed."""
    changes = []
    for where in (hardware(rehearsing), {}):
        how = {"loss": "loss", "outputs": ["loss"], "optimizer": sl.optim.SGD(0.05), **options, **where}
        with sl.Session(model, **how) as session:
            before = session.weights()
            for feeds in batches[:1] + batches * 3:
                session.run(feeds)
            changes.append(np.concatenate([(x - before[name]).ravel() for name, x in session.weights().items()]))
    return changes


def check_sizes(rehearsing):
    config = replace(SMALL, vocab_size=512)
    batches = [generated(config, False, length).rows(0, rows) for rows, length in ((4, 64), (3, 40), (5, 23))]
    model = bert.pretraining_model(config, packed=False)
    return "changing sizes, with padding skipped", *on_both(rehearsing, model, batches, padding="skip"), 1e-4


def check_images(rehearsing):
    b, random = sl.Builder(), np.random.default_rng(0)
    x = b.input("images", "float32", ["batch", 3, 16, 16])
    for filters in (8, 16):
        x = sl.layers.max_pool(b.op.Tanh(sl.layers.batch_norm(sl.layers.conv2d(x, filters, 3, padding=1))), 2)
    model = b.model({"loss": (sl.layers.dense(sl.layers.flatten(x), 4) ** 2).mean()})
    batches = [{"images": random.normal(size=(rows, 3, 16, 16))} for rows in (8, 5)]
    return "convolutions, with a shorter last batch", *on_both(rehearsing, model, batches), 1e-3


def verdict(check, *arguments):
    name, found, expected, tolerance = check(*arguments)
    error = np.linalg.norm(found - expected) / np.linalg.norm(expected)
    return lambda: (
        error <= tolerance,
        f"{name:52} {'agrees' if error <= tolerance else 'DIFFERS'}: off by {error:.1e}",
    )


def our_step(rehearsing, config, length, rows, count, kind):
    options = {"precision": "bfloat16", "padding": {"padded": "compute", "skipping": "skip"}.get(kind)}
    options, packed = options | hardware(rehearsing), kind == "packed"
    session, feeds = pretraining(config, packed, length, rows, count, sl.optim.AdamW(1e-4), **options)
    seconds = timed(lambda: session.run(feeds))
    if not rehearsing:
        held, planned = torch.cuda.max_memory_allocated(), session.report().devices[0].peak_bytes
        print(f"{kind.title()}, it holds {held / 1e9:.2f} GB, and the plan says {planned / 1e9:.2f}.", flush=True)
    return seconds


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
        **{f"Stageline, {kind}": Contender(our_step, *common, kind) for kind in ("padded", "packed", "skipping")},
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
    print(f"{count} x {rows} rows of {length}. A large product runs at {peak / 1e12:.3g} TFLOP/s.")
    for label, seconds in times.items():
        data = generated(config, "packed" in label, length)
        layers = length * config.layers * (12 * width**2 + 2 * length * width)
        work = 6 * rows * count * (layers + data.predictions * width * (width + config.vocab_size))
        rates[label] = data.efficiency * rows * count * length / seconds
        share = f"{work / seconds / peak:4.0%} of that rate" * ("skipping" not in label)
        print(f"  {label:19} {seconds * 1e3:8.1f} ms {rates[label]:12,.0f} real tokens/s  {share}")
    for label in (label for label in rates if "Stageline" in label and "torch.compile" in rates):
        print(f"  {label} is {rates[label] / rates['torch.compile']:.2f} times as fast as torch.compile")
    sys.stdout.flush()
    return len(ready) == len(contenders)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rehearse", action="store_true")
    rehearsing, start, passed = parser.parse_args().rehearse, time.monotonic(), []
    if not rehearsing and not torch.cuda.is_available():
        sys.exit("PyTorch finds no GPU. To try this script on the CPU, add --rehearse.")
    deadlines = {part: start + seconds * (3 if rehearsing else 1) for part, seconds in DEADLINES.items()}
    print("The CPU" if rehearsing else torch.cuda.get_device_name(), f"with PyTorch {torch.__version__}", flush=True)
    checks = [Contender(verdict, check_layout, rehearsing, layout) for layout in LAYOUTS]
    for check in (*checks, *[Contender(verdict, x, rehearsing) for x in (check_sizes, check_dropout, check_images)]):
        agrees, line = check.ask() if check.is_ready("A check", deadlines["checks"]) else (False, "")
        print(line, flush=True)
        check.close()
        passed.append(agrees)
    for name in ("base",) if rehearsing else ("base", "large"):
        config, sizes = (SMALL, (64, 2, 2)) if rehearsing else (bert.PRESETS[name], (512, 12, 8))
        print(f"\n{config.describe()}", flush=True)
        passed.append(race(name, config, sizes, rehearsing, deadlines[name]))
    print(f"\nThat took {time.monotonic() - start:.0f} seconds.")
    sys.exit(0 if all(passed) else 1)


if __name__ == "__main__":
    try:
        main()
    finally:
        for process in multiprocessing.active_children():
            process.kill()
