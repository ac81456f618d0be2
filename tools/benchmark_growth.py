"""How the time and memory to compile and take a first step grow with the graph: each kind at one size and at ten times.

python tools/benchmark_growth.py [KIND ...]
"""

import multiprocessing
import resource
import sys
import time
from concurrent.futures import ProcessPoolExecutor

import numpy as np

import stageline as sl
from stageline.models import bert

WIDTH = 16


def transformer(scale):
    config = bert.Config(vocab_size=1000, hidden_size=64, layers=12 * scale, heads=2)
    return bert.pretraining_model(config), bert.data.generated(vocab_size=1000, sequence_length=32).rows(0, 2)


def built(network):
    """With no mark on its weights, as in another tool's file."""

    def build(scale):
        b = sl.Builder()
        model = b.model({"loss": network(b, b.input("x", "float32", [4, WIDTH]), scale).mean()})
        for tensor in model.graph.initializer:
            tensor.ClearField("metadata_props")
        return model, {"x": np.ones((4, WIDTH))}

    return build


@built
def chain(b, x, scale):
    for _ in range(100 * scale):
        x = sl.layers.dense(x, WIDTH, "tanh")
    return x


@built
def fan(b, x, scale):
    return b.op.Concat(*(sl.layers.dense(x, WIDTH, "tanh") for _ in range(100 * scale)), axis=1)


@built
def loop(b, x, scale):
    w = b.weight("w", np.eye(WIDTH, dtype="float32"))
    body = b.subgraph(lambda _, go, h: (go, b.op.Tanh(h @ w)), [("int64", []), ("bool", []), ("float32", x.shape)])
    return b.op.Loop(200 * scale, True, x, body=body)


KINDS = {"transformer": transformer, "chain": chain, "fan": fan, "loop": loop}


def measure(kind, scale):
    """Seconds of processor time, and megabytes by which the peak rose."""
    sl.Session(chain(1)[0]).close()  # loads the libraries
    model, feeds = KINDS[kind](scale)
    before, start = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.process_time()
    with sl.Session(model, loss="loss", optimizer=sl.optim.AdamW(), devices=2) as session:
        session.run(feeds)
    return time.process_time() - start, (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1000


def main():
    print("| Graph | Seconds | At ten times | MB | At ten times |\n|---|---|---|---|---|")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        for kind in sys.argv[1:] or KINDS:
            (seconds, size), (longer, larger) = (pool.submit(measure, kind, scale).result() for scale in (1, 10))
            print(f"| {kind} | {seconds:.1f} | {longer:.1f} | {size:.0f} | {larger:.0f} |", flush=True)


if __name__ == "__main__":
    main()
