"""Times an AdamW update of 4,096 lookups of width 64 in tables of several sizes, dense and by rows, in one run."""

import timeit

import numpy as np

import stageline as sl


def milliseconds(rows, sparse):
    b = sl.Builder()
    bags = sl.layers.embedding(b.input("ids", "int64", [256, 16]), rows, 64, bag="mean")
    model, random = b.model({"loss": (sl.layers.dense(bags, 1) ** 2.0).mean()}), np.random.default_rng(0)
    with sl.Session(model, loss="loss", optimizer=sl.optim.AdamW(sparse=sparse)) as session:
        times = timeit.repeat(lambda: session.run({"ids": random.integers(rows, size=(256, 16))}), number=1, repeat=30)
    return 1e3 * np.median(times[10:])


for rows in (10**4, 10**5, 10**6):
    print(f"{rows:9,} rows: dense {milliseconds(rows, ()):6.1f} ms, sparse {milliseconds(rows, '*/table'):4.1f} ms")
