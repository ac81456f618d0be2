"""Times one BERT optimizer step in Stageline and in PyTorch eager, interleaved in one run.

    python tools/benchmark.py [tiny mini base] [--rounds 7] [--lengths HISTOGRAM | --exported]

The step is masked-word prediction in float32: length 128, vocabulary 30,522, tied embedding, 20 predictions for each
sequence, dropout 0.1, AdamW. Each side has every core, and first picks its own best micro-batch size and layout.

With --lengths, it instead compares packed with padded pretraining at length 512, on sequences with those lengths.
With --exported, it compares our own BERT with the PyTorch one exported to ONNX, both in Stageline.
"""

import argparse
import functools
import os
import statistics
import tempfile
import time
import warnings

import numpy as np
import torch
from torch import nn
from torch.nn import functional

import stageline as sl
from stageline.models import bert

LENGTH, PREDICTIONS, VOCABULARY, DROPOUT = 128, 20, 30522, 0.1
SEQUENCES = {"tiny": 64, "mini": 64, "base": 32}


def batch(sequences):
    generator = np.random.default_rng(0)
    return {
        "input_ids": generator.integers(VOCABULARY, size=(sequences, LENGTH)),
        "token_type_ids": generator.integers(2, size=(sequences, LENGTH)),
        "attention_mask": np.ones((sequences, LENGTH), np.int64),
        "mlm_positions": np.sort(generator.random((sequences, LENGTH)).argsort()[:, :PREDICTIONS]),
        "mlm_labels": generator.integers(VOCABULARY, size=(sequences, PREDICTIONS)),
    }


def stageline_step(config, data, micro_batch, devices):
    count = len(data["input_ids"]) // micro_batch
    model = bert.pretraining_model(config, packed=False, devices=devices)
    session = sl.Session(
        model, loss="mlm_loss", outputs=["mlm_loss"], optimizer=sl.optim.AdamW(1e-4), accumulation=count
    )
    feeds = {name: array.reshape(count, micro_batch, -1) for name, array in data.items()}
    return lambda: session.run(feeds)


class TorchLayer(nn.Module):
    def __init__(self, config):
        super().__init__()
        width, self.heads = config.hidden_size, config.heads
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        context = functional.scaled_dot_product_attention(q, k, v, dropout_p=DROPOUT).transpose(1, 2).flatten(2)
        x = self.norm1(x + functional.dropout(self.out(context), DROPOUT))
        return self.norm2(x + functional.dropout(self.down(functional.gelu(self.up(x))), DROPOUT))


class TorchBert(nn.Module):
    """Leaner than transformers' BERT: one product for q, k and v, no mask, and the head only where it is scored."""

    def __init__(self, config):
        super().__init__()
        width = config.hidden_size
        self.words, self.types = nn.Embedding(VOCABULARY, width), nn.Embedding(2, width)
        self.positions, self.norm = nn.Embedding(config.max_positions, width), nn.LayerNorm(width)
        self.layers = nn.Sequential(*(TorchLayer(config) for _ in range(config.layers)))
        self.transform = nn.Sequential(nn.Linear(width, width), nn.GELU(), nn.LayerNorm(width))
        self.bias = nn.Parameter(torch.zeros(VOCABULARY))
        for parameter in self.parameters():
            if parameter.ndim == 2:
                nn.init.normal_(parameter, std=0.02)

    def forward(self, input_ids, token_type_ids, mlm_positions, mlm_labels, **_):
        return self.score(self.layers(self.embed(input_ids, token_type_ids)), mlm_positions, mlm_labels)

    def embed(self, input_ids, token_type_ids):
        x = self.words(input_ids) + self.types(token_type_ids) + self.positions.weight[:LENGTH]
        return functional.dropout(self.norm(x), DROPOUT)

    def score(self, x, mlm_positions, mlm_labels):
        predicted = self.transform(x.gather(1, mlm_positions[..., None].expand(-1, -1, x.shape[2])).flatten(0, 1))
        return functional.cross_entropy(
            functional.linear(predicted, self.words.weight, self.bias), mlm_labels.flatten()
        )


def torch_step(config, data, micro_batch):
    model = TorchBert(config)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
    parts = {name: torch.from_numpy(array).split(micro_batch) for name, array in data.items()}
    batches = [dict(zip(parts, each, strict=True)) for each in zip(*parts.values(), strict=True)]

    def step():
        optimizer.zero_grad()
        for each in batches:
            (model(**each) / len(batches)).backward()
        optimizer.step()

    return step


def seconds(step):
    time.sleep(0.05)  # lets the other side's threads stop spinning
    start = time.perf_counter()
    step()
    return time.perf_counter() - start


def fastest(candidates):
    """The label and step of the best candidate, by the better of two steps after one to warm up."""
    best = None
    for label, make in candidates.items():
        step = make()
        step()
        taken = min(seconds(step), seconds(step))
        best = (taken, label, step) if best is None or taken < best[0] else best
    return best[1:]


def compare(size, rounds):
    config, sequences = bert.PRESETS[size], SEQUENCES[size]
    data, width = batch(sequences), config.hidden_size
    work = (
        6
        * sequences
        * (LENGTH * config.layers * (12 * width**2 + 256 * width) + PREDICTIONS * width * (width + VOCABULARY))
    )
    sizes = [8, 16] if size == "base" else [4, 8, 16, 32, 64]
    layouts = [(micro, 1) for micro in sizes] + [(micro, 2) for micro in (2, 4) if torch.get_num_threads() > 1]
    contenders = {
        "Stageline": fastest(
            {f"micro-batch {m}, {d} device(s)": lambda m=m, d=d: stageline_step(config, data, m, d) for m, d in layouts}
        ),
        "PyTorch eager": fastest({f"micro-batch {m}": lambda m=m: torch_step(config, data, m) for m in sizes}),
    }
    times = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, (_, step) in contenders.items():
            times[name].append(seconds(step))
    medians = {name: statistics.median(each) for name, each in times.items()}
    for name, (label, _) in contenders.items():
        print(f"{size:5} {name:14} {medians[name] * 1e3:8.0f} ms {work / medians[name] / 1e9:5.0f} GFLOP/s  {label}")
    print(f"{size:5} Stageline is {medians['PyTorch eager'] / medians['Stageline']:.2f}x as fast")


def compare_exports(size, rounds, micro_batch=8):
    """At opset 14, TorchScript spells out attention, the norms and GELU."""
    config, data = bert.PRESETS[size], batch(SEQUENCES[size])
    steps = {"our own": stageline_step(config, data, micro_batch, 1)}
    feeds = {name: x.reshape(-1, micro_batch, x.shape[1]) for name, x in data.items() if name != "attention_mask"}
    example = tuple(torch.from_numpy(x[0]) for x in feeds.values())
    old = {"dynamo": False, "opset_version": 14, "training": torch.onnx.TrainingMode.TRAINING}
    for name, options in (("dynamo", {}), ("TorchScript", old)):
        with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
            path, names = f"{folder}/bert.onnx", {"input_names": list(feeds), "output_names": ["loss"]}
            torch.onnx.export(TorchBert(config), example, path, verbose=False, **names, **options)
            count = len(feeds["input_ids"])
            session = sl.Session(path, loss="loss", optimizer=sl.optim.AdamW(1e-4), accumulation=count)
        steps[name] = functools.partial(session.run, feeds)
    times = np.median([[seconds(step) for step in steps.values()] for _ in range(rounds + 1)][1:], axis=0)
    for name, taken in zip(steps, times, strict=True):
        print(f"{size:5} {name:12} {taken * 1e3:8.0f} ms {taken / times[0]:5.2f}x our own's time")


def compare_packing(size, histogram, rounds, rows=16, micro_batch=2):
    """Real tokens a second, over the same number of fresh rows of each kind."""
    contenders = {}
    for name, packed in (("packed", True), ("padded", False)):
        data = bert.data.generated(VOCABULARY, sequence_length=512, histogram=histogram, packed=packed)
        model = bert.pretraining_model(bert.PRESETS[size], packed=packed)
        session = sl.Session(model, loss="loss", optimizer=sl.optim.AdamW(1e-4), accumulation=rows // micro_batch)
        contenders[name] = data, session, []
    for step in range(rounds + 1):
        for data, session, times in contenders.values():
            feeds = {name: x.reshape(-1, micro_batch, *x.shape[1:]) for name, x in data.rows(step * rows, rows).items()}
            times.append(seconds(functools.partial(session.run, feeds)))
    rates = {}
    for name, (data, _, times) in contenders.items():
        # The data set's own share of real tokens, which a few rows would only estimate.
        rates[name] = rows * 512 * data.efficiency / statistics.median(times[1:])
        print(f"{size:5} {name:7} {data.efficiency:6.1%} real {rates[name]:8,.0f} real tokens/s")
    print(f"{size:5} packing is {rates['packed'] / rates['padded']:.2f}x as fast")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sizes", nargs="*", default=["tiny", "mini"], help=f"of {', '.join(SEQUENCES)}")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--lengths", metavar="HISTOGRAM", help="line n counts the sequences of length n")
    parser.add_argument("--exported", action="store_true")
    arguments = parser.parse_args()
    torch.set_num_threads(len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count())
    print(
        f"{torch.get_num_threads()} cores, PyTorch {torch.__version__}, median of {arguments.rounds} interleaved steps"
    )
    for size in arguments.sizes:
        if arguments.lengths:
            compare_packing(size, arguments.lengths, arguments.rounds)
        elif arguments.exported:
            compare_exports(size, arguments.rounds)
        else:
            compare(size, arguments.rounds)


if __name__ == "__main__":
    main()
