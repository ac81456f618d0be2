"""How well plans predict this machine: step time on one and two devices, kernels by kind, and resident memory.

python tools/benchmark_planner.py [time] [kernels] [memory] [--rounds N]
"""

import argparse
import collections
import contextlib
import ctypes
import gc
import logging
import os
import statistics
import subprocess
import sys
import tempfile
import timeit
from functools import partial
from pathlib import Path

import numpy as np
import onnx
from onnxruntime.quantization import quantize_dynamic
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

import stageline as sl
from stageline import layers
from stageline.compiler.lowering.simulation import predict
from stageline.compiler.samples import sample_batches
from stageline.compiler.targets import cores, cpu
from stageline.frontend.source import Source
from stageline.ir.operators import (
    CONVOLVE,
    CORRELATE,
    FROM_TILES,
    INTEGER_PRODUCT,
    QUANTISED_PRODUCT,
    TO_TILES,
    WINDOWED,
)
from stageline.models.catalogue import built_in
from stageline.ops.convolution import is_channelwise
from stageline.runtime.calibration import Probes


def resnet18(batch, size, classes=1000):
    b = sl.Builder()

    def unit(x, channels, kernel, stride):
        return layers.batch_norm(layers.conv2d(x, channels, kernel, stride=stride, padding=kernel // 2, bias=False))

    x = layers.max_pool(
        b.op.Relu(unit(b.input("images", "float32", [batch, 3, size, size]), 64, 7, 2)), 3, stride=2, padding=1
    )
    for number, channels in enumerate(np.repeat([64, 128, 256, 512], 2).tolist()):
        with b.scope(f"block{number}"):
            stride = channels // x.shape[1]
            y = unit(b.op.Relu(unit(x, channels, 3, stride)), channels, 3, 1)
            x = b.op.Relu(y + (x if stride == 1 else unit(x, channels, 1, stride)))
    loss = b.op.SoftmaxCrossEntropyLoss(layers.dense(x.mean((2, 3)), classes), b.input("labels", "int64", [batch]))
    return b.model({"loss": loss}), {"images": [batch, 3, size, size], "labels": [batch]}


MODELS = {
    "BERT mini, 8 x 4 x 128": lambda: (*built_in("bert-mini", {}, 4, 128, hollow=False), 8),
    "BERT base, 4 x 2 x 128": lambda: (*built_in("bert-base", {}, 2, 128, hollow=False), 4),
    "GPT mini, 4 x 2 x 256": lambda: (*built_in("gpt-mini", {}, 2, 256, hollow=False), 4),
    "GPT small, 4 x 1 x 128": lambda: (*built_in("gpt-small", {}, 1, 128, hollow=False), 4),
    "ResNet-18, 4 x 8 x 64": lambda: (*resnet18(8, 64), 4),
    "ResNet-18, 4 x 4 x 224": lambda: (*resnet18(4, 224), 4),
}


def opened(model, shapes, accumulation, **options):
    feeds = sample_batches(Source(model, hollow=True), shapes, accumulation)
    session = sl.Session(model, loss="loss", optimizer=sl.optim.AdamW(1e-5), accumulation=accumulation, **options)
    return session, feeds


def step_times(rounds):
    """A shared machine's speed drifts within seconds, so the calibration's probes run between the steps."""
    probes = Probes(whole=False), Probes(whole=True)
    print(f"{'micro-batches x rows x size':28} devices  predicted  measured  error")
    for name, make in MODELS.items():
        model, shapes, accumulation = make()
        for devices in (1, 2):
            session, feeds = opened(model, shapes, accumulation, devices=devices)
            kinds = [probes[1]] if devices == 1 else probes[: 1 + (cores() > 2)]
            with session:
                session.run(feeds)
                times = []
                for _ in range(rounds):
                    for kind in kinds:
                        kind.run()
                    times.append(timeit.timeit(partial(session.run, feeds), number=1))
                prices = [kind.prices() for kind in kinds]
                predicted = predict(session.report()._plan, cpu(prices[0], prices[-1], measured=True)).seconds
            measured = statistics.median(times)
            error = predicted / measured - 1
            print(f"{name:28} {devices:7} {predicted:8.3f} s {measured:7.3f} s {error:+6.1%}", flush=True)
    for kind in probes:
        kind.close()


def mobilenet(batch, size):
    """The inverted residuals of MobileNetV2."""
    b = sl.Builder()
    x = layers.conv2d(b.input("images", "float32", [batch, 3, size, size]), 32, 3, stride=2, padding=1)
    for n, (channels, stride) in enumerate([(16, 1), (24, 2), (24, 1), (32, 2), (32, 1), (64, 2), (96, 1), (160, 2)]):
        wide = b.op.Relu(layers.conv2d(x, 6 * x.shape[1], 1)) if n else x
        filters = b.weight(f"depthwise{n}", np.ones((wide.shape[1], 1, 3, 3), np.float32))
        wide = b.op.Conv(wide, filters, group=wide.shape[1], pads=[1] * 4, strides=[stride] * 2)
        x = layers.conv2d(b.op.Relu(wide), channels, 1)
    return b.model({"loss": x.mean()})


def quantised(bits, rows=512):
    """Frozen feed-forward layers of two widths, as ONNX Runtime's quantisers write them, after one that trains."""
    b = sl.Builder()
    x = layers.dense(b.input("x", "float32", [rows, 8]), 384)
    for n, width in enumerate([384, 1536, 384, 768, 3072, 768]):
        x = b.op.Relu(
            x @ b.weight(f"frozen{n}", np.random.default_rng(n).normal(0, 0.05, (x.shape[1], width)).astype("f"))
        )
    model = b.model({"loss": x.mean()})
    kept = [next(node.name for node in model.graph.node if node.op_type == "MatMul")]
    if bits == 4:
        (quantiser := MatMulNBitsQuantizer(model, block_size=32, is_symmetric=True, nodes_to_exclude=kept)).process()
        return quantiser.model.model
    with tempfile.TemporaryDirectory() as folder:
        quantize_dynamic(model, f"{folder}/model.onnx", nodes_to_exclude=kept)
        return onnx.load(f"{folder}/model.onnx")


def kind_of(node):
    if node.op == QUANTISED_PRODUCT:
        return f"dequantising products, {node.attrs['bits']} bits"
    if node.op in (CONVOLVE, CORRELATE):
        return "depthwise convolutions" if is_channelwise(node) else "convolutions"
    if node.op in (TO_TILES, FROM_TILES):
        return "Winograd's tiles"
    return "pools" if node.op in WINDOWED else "integer products" if node.op == INTEGER_PRODUCT else None


def kernel_times(rounds):
    """The sums for each kind, in training steps of models that the calibration has not seen."""
    logging.disable(logging.WARNING)  # the quantisers'
    models = [resnet18(4, 224, 4096)[0], mobilenet(4, 224), quantised(8), quantised(4)]
    print(f"{'kernels':32} threads  predicted   measured  error")
    for whole in (False, True):
        with contextlib.closing(Probes(whole)) as known, contextlib.closing(Probes(whole, models)) as new:
            for _ in range(rounds):
                known.run()
                new.run()
            prices, sums = known.prices(), collections.defaultdict(lambda: np.zeros(2))
            for kernel, (work, seconds) in new.samples().items():
                if kind := kind_of(kernel.nodes[0]):
                    sums[kind] += sum(amount * prices[name] for name, amount in work.items()), seconds
        for kind, (predicted, measured) in sorted(sums.items()):
            times = f"{predicted * 1e3:7.1f} ms {measured * 1e3:7.1f} ms {predicted / measured - 1:+6.1%}"
            print(f"{kind:32} {new.chip.threads:7} {times}", flush=True)


def resident():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE")


def growth(devices, memory):
    """From before the session opens, to the highest point of a step."""
    model, shapes = built_in("bert-base", {}, 8, 128, hollow=False)
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)  # or the session would reuse what building the model freed
    Path("/proc/self/clear_refs").write_text("5")  # which resets the high-water mark
    before = resident()
    session, feeds = opened(model, shapes, devices, devices=devices, memory=memory)
    with session:
        session.run(feeds)
        highest = int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024
        report = session.report()
    planned, grown = sum(x.peak_bytes for x in (*report.devices, report.host) if x), highest - before
    budget = memory or "none"
    print(f"{devices:7} {budget:>7} {planned / 1e6:7,.0f} MB {grown / 1e6:6,.0f} MB {planned / grown - 1:+6.1%}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["time", "kernels", "memory"])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--growth", nargs=2, help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.growth:
        return growth(int(given.growth[0]), given.growth[1] or None)
    if "time" in given.parts:
        step_times(given.rounds)
    if "kernels" in given.parts:
        kernel_times(given.rounds)
    if "memory" in given.parts:
        print("BERT base, rows of 8 x 128\ndevices  budget    planned    growth  error", flush=True)
        for layout in (("1", ""), ("2", ""), ("1", "2GB")):  # each in a process of its own
            subprocess.run([sys.executable, __file__, "--growth", *layout], check=True)
    return None


if __name__ == "__main__":
    main()
