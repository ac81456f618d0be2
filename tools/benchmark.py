"""Times Stageline beside PyTorch, JAX and ONNX Runtime. It needs the extra `benchmark`.

    python tools/benchmark.py [PART ...] [--sizes tiny mini base] [--rounds 5] [--lengths HISTOGRAM] [--text WIKITEXT]

Contenders have every core, pick their own best micro-batch size and layout, and then take turns. A ratio is the median
of the rounds' own ratios. docs/performance.md describes each part. All of them take an estimated hour on two cores.
"""

import argparse
import functools
import gc
import tempfile
import time
import warnings

import images
import numpy as np
import onnxruntime
import peers
import real_jobs
import startup
import torch
import transformers
from peers import LENGTH, PREDICTIONS, VOCABULARY, TorchBert, batch

import stageline as sl
from stageline.compat.pytorch import from_module
from stageline.ir.machine import cores
from stageline.models import bert

SEQUENCES = {"tiny": 64, "mini": 64, "base": 32}
ENCODERS = {"BERT-base": {}, "MiniLM": {"hidden_size": 384, "num_hidden_layers": 6, "intermediate_size": 1536}}
CORES = cores()
OURS = "Stageline"
PEERS = {
    "PyTorch eager": peers.torch_step,
    "torch.compile": functools.partial(peers.torch_step, compiled=True),
    "DDP": peers.DdpStep,
    "JAX": peers.jax_step,
}


def seconds(step):
    time.sleep(0.05)  # lets the other side's threads stop spinning
    start = time.perf_counter()
    step()
    return time.perf_counter() - start


def in_turns(steps, rounds):
    """Each one's times, after a step to warm up."""
    times = np.array([[seconds(step) for step in steps.values()] for _ in range(rounds + 1)][1:])
    return dict(zip(steps, times.T, strict=True))


def show(title, times, work=0.0):
    for name, each in times.items():
        rate = f"{work / np.median(each) / 1e9:4.0f} GFLOP/s" * bool(work)
        ratio = f"{np.median(each / next(iter(times.values()))):5.2f}x as long"
        print(f"{title:22} {name:44} {np.median(each) * 1e3:9,.1f} ms {ratio} {rate}", flush=True)


def session_step(model, data, micro_batch, replicas=1, loss="mlm_loss", **options):
    count = len(next(iter(data.values()))) // micro_batch
    layout = {"accumulation": count // replicas, "replicas": replicas, "shard_optimizer": True, **options}
    session = sl.Session(model, loss=loss, outputs=[loss], optimizer=sl.optim.AdamW(1e-4), **layout)
    return functools.partial(
        session.run, {name: x.reshape(count, micro_batch, *x.shape[1:]) for name, x in data.items()}
    )


def fastest(name, make, choices, tries=2):
    """The label and the step of the best of the choices, each of which is a dict of arguments for `make`."""
    best = None
    for choice in choices:
        step = make(**choice)
        taken = min(in_turns({name: step}, tries)[name]) if len(choices) > 1 else 0
        best = (taken, choice, step) if best is None or taken < best[0] else best
        del step
        gc.collect()
    return {f"{name}, " + ", ".join(f"{key.replace('_', '-')} {x}" for key, x in best[1].items()): best[2]}


def our_layouts(sizes):
    return [{"micro_batch": size, "replicas": replicas} for size in sizes for replicas in {1, CORES}]


def large_products():
    """The operations of a large sgemm on all cores, and the step that does them."""
    x = np.ones((4096, 4096), np.float32)
    return 2 * 4096**3, functools.partial(np.matmul, x, x, out=np.empty_like(x))


def training(given):
    for size in given.sizes:
        config, data = bert.PRESETS[size], batch(SEQUENCES[size])
        width, sizes, tries = config.hidden_size, *(([8], 1) if size == "base" else ([8, 16], 2))
        each = LENGTH * config.layers * (12 * width**2 + 256 * width) + PREDICTIONS * width * (width + VOCABULARY)
        model = bert.pretraining_model(config, packed=False)
        steps = fastest(OURS, functools.partial(session_step, model, data), our_layouts(sizes), tries)
        for name in given.peers:
            steps |= fastest(name, functools.partial(PEERS[name], config, data), [{"micro_batch": n} for n in sizes])
        operations, product = large_products()
        times = in_turns(steps | {"sgemm": product}, min(given.rounds, 3) if size == "base" else given.rounds)
        work, rates = 6 * SEQUENCES[size] * each, operations / times.pop("sgemm")
        show(size, times, work)
        share = np.median(work / next(iter(times.values())) / rates)
        print(f"{size:22} a large sgemm runs at {np.median(rates) / 1e9:.0f} GFLOP/s, and {OURS} at {share:.0%} of it")


def exported(given, micro_batch=8):
    """At opset 14, TorchScript spells out attention, the norms and GELU."""
    for size in (size for size in given.sizes if size != "base"):
        config, data = bert.PRESETS[size], batch(SEQUENCES[size])
        steps = {"our own": session_step(bert.pretraining_model(config, packed=False), data, micro_batch)}
        del data["attention_mask"]
        example = tuple(torch.from_numpy(x[:micro_batch]) for x in data.values())
        old = {"dynamo": False, "opset_version": 14, "training": torch.onnx.TrainingMode.TRAINING}
        for name, options in (("dynamo", {}), ("TorchScript", old)):
            with tempfile.TemporaryDirectory() as folder:
                path, names = f"{folder}/bert.onnx", {"input_names": list(data), "output_names": ["loss"]}
                torch.onnx.export(TorchBert(config), example, path, verbose=False, **names, **options)
                steps[name] = session_step(path, data, micro_batch, loss="loss")
        show(f"exported {size}", in_turns(steps, 3 * given.rounds))


def precision(given, micro_batch=8):
    for size in given.sizes:
        model, data = bert.pretraining_model(bert.PRESETS[size], packed=False), batch(2 * micro_batch)
        steps = {name: session_step(model, data, micro_batch, precision=name) for name in ("bfloat16", "float32")}
        show(size, in_turns(steps, given.rounds))


def packed(given, rows=16, length=512):
    """Times are for as many real tokens as the packed rows hold. The peers' padded rows need no mask."""
    if not given.lengths:
        return print("packed: give --lengths, a file whose line n counts the sequences of length n")
    config, how = bert.PRESETS["mini"], {"sequence_length": length, "histogram": given.lengths}
    full, padded = (bert.data.generated(VOCABULARY, packed=x, **how) for x in (True, False))
    make = functools.partial(session_step, bert.pretraining_model(config), full.rows(0, rows), loss="loss")
    steps, data = fastest(OURS, make, our_layouts([2])), batch(rows, length, padded.predictions)
    for name in given.peers:
        steps |= fastest(name, functools.partial(PEERS[name], config, data), [{"micro_batch": 2}])
    (ours, own), *others = in_turns(steps, given.rounds).items()
    return show("packed mini", {ours: own} | {name: x * full.efficiency / padded.efficiency for name, x in others})


def models(given):
    ids = np.random.default_rng(0).integers(50257, size=(4, 256))
    data = {"input_ids": ids, "labels": ids}
    module = transformers.GPT2LMHeadModel(transformers.GPT2Config(use_cache=False)).train()
    batches = peers.micro_batches(data, 2)
    ours = functools.partial(session_step, from_module(module, batches[0]), data, loss="loss")
    steps = fastest(OURS, ours, our_layouts([2]), tries=1)
    steps["PyTorch eager"] = peers.module_step(module, batches, lambda result: result.loss)
    show("GPT-2 small", in_turns(steps, given.rounds))


def convolutions(given):
    for name in images.NETWORKS:
        show(f"train {name}", in_turns(images.trainers(name), 2 * given.rounds))
        times = in_turns(images.servers(name), 4 * given.rounds)
        show(f"serve {name}", {side: each / images.IN_A_ROW for side, each in times.items()})


def encoder_file(name, folder):
    """As PyTorch exports it, with random weights."""
    module, ids = transformers.BertModel(transformers.BertConfig(**ENCODERS[name])).eval(), torch.ones(2, 16, dtype=int)
    inputs, path = {"input_ids": ids, "attention_mask": ids.clone()}, f"{folder}/{name}.onnx"
    open_sizes = {key: dict.fromkeys((0, 1), torch.export.Dim.AUTO) for key in inputs}
    torch.onnx.export(module, (), path, kwargs=inputs, dynamic_shapes=open_sizes, verbose=False)
    return path


def inference(given):
    for name in ENCODERS:
        with tempfile.TemporaryDirectory() as folder:
            path, options = encoder_file(name, folder), onnxruntime.SessionOptions()
            options.intra_op_num_threads = CORES
            ours, theirs = sl.Session(path), onnxruntime.InferenceSession(path, options)
        for rows in (1, 8):
            feeds = {key: x for key, x in batch(rows).items() if key in ("input_ids", "attention_mask")}
            steps = {
                OURS: functools.partial(ours.run, feeds),
                "ONNX Runtime": functools.partial(theirs.run, None, feeds),
            }
            show(f"{name}, batch {rows}", in_turns(steps, 4 * given.rounds))


PARTS = (
    real_jobs.real,
    real_jobs.quantised,
    real_jobs.anywhere,
    training,
    exported,
    precision,
    packed,
    models,
    convolutions,
    inference,
    startup.start,
    startup.memory,
)
PARTS = {part.__name__: part for part in PARTS}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", default=list(PARTS), help=f"of {', '.join(PARTS)}")
    parser.add_argument("--sizes", nargs="+", default=list(SEQUENCES), choices=SEQUENCES)
    parser.add_argument("--peers", nargs="+", default=list(PEERS), choices=PEERS)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--lengths", metavar="HISTOGRAM", help="line n counts the sequences of length n")
    parser.add_argument("--text", metavar="WIKITEXT", help="a file of its articles, for the real batches")
    given = parser.parse_args()
    torch.set_num_threads(CORES)
    warnings.simplefilter("ignore")
    print(f"{CORES} cores, PyTorch {torch.__version__}, ONNX Runtime {onnxruntime.__version__}", flush=True)
    for part in given.parts:
        PARTS[part](given)


if __name__ == "__main__":
    main()
