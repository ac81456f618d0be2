"""What each kind of work costs on this machine: two small models run, and prices are fitted to their kernels."""

import contextlib
import hashlib
import json
import math
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module
from pathlib import Path

import numpy as np
import onnx
import scipy

from stageline.backends import find_backend
from stageline.backends.native.toolchain import cache_folder, find_toolchain
from stageline.builder import layers
from stageline.builder.builder import Builder, Hollow
from stageline.compiler.lowering.cost import kernel_work
from stageline.compiler.plan import Kernel, Request
from stageline.compiler.samples import sample_shapes
from stageline.compiler.targets import TYPICAL_CPU, TYPICAL_PRICES, Target, cores, cpu, read_target
from stageline.compiler.training.optimizers import AdamW
from stageline.frontend.source import Source
from stageline.ir.errors import Error
from stageline.ir.files import PathLike, atomic
from stageline.runtime.checkpoint import Progress
from stageline.runtime.distributed.world import world
from stageline.runtime.pipeline import Pipeline
from stageline.runtime.runner import Runner, Shared
from stageline.runtime.variables import Variables
from stageline.runtime.worker import Stopwatch

_VERSION = 3  # of the probes and of the kinds of work
_ROUNDS = 7
_WORDS = 4096
_MOST_NEIGHBOURS = 4  # single cores that are measured side by side
_TRUST = 0.02  # in the typical prices, which decide a kind that the probes hardly show

Sample = tuple[dict[str, float], float]  # a kernel's work and its seconds


def is_cuda(target: PathLike) -> bool:
    return isinstance(target, str) and target == "cuda"


def find_target(name: PathLike, measure: bool = False) -> Target:
    """For "cpu" the stored measurement. If there is none, a new one or else typical figures."""
    if is_cuda(name):
        find_backend(None, cuda=True)
        return import_module("stageline.backends.torch.gpus").find_gpus(world().size)
    if not isinstance(name, str) or name != "cpu":
        return read_target(name)
    if world().size > 1:  # all ranks must come to one plan, whatever their machines
        return Target("cpu", TYPICAL_CPU.chips[:1], TYPICAL_CPU.host, usual=world().size)
    if (path := _file()) is None:
        return TYPICAL_CPU
    with contextlib.suppress(OSError, ValueError, TypeError, KeyError):
        tables = [{kind: float(x[kind]) for kind in TYPICAL_PRICES} for x in json.loads(path.read_bytes())]
        if len(tables) == 2 and all(0 < price < math.inf for x in tables for price in x.values()):
            return cpu(tables[0], tables[1], measured=True)
    return calibrate() if measure else TYPICAL_CPU


def calibrate() -> Target:
    """Measures anew, which takes some seconds and wants an idle machine."""
    if (path := _file()) is None:
        return TYPICAL_CPU
    with contextlib.closing(Probes(whole=False)) as single, contextlib.closing(Probes(whole=True)) as shared:
        for _ in range(_ROUNDS):  # in turn, so that a slow moment does not spoil all of a kernel's times
            single.run()
            shared.run()
        one, whole = single.prices(), shared.prices()
    with contextlib.suppress(Error), atomic(path) as scratch:
        scratch.write_text(json.dumps([one, whole]))
    return cpu(one, whole, measured=True)


def _file() -> Path | None:
    if toolchain := find_toolchain():
        key = hashlib.sha256(toolchain.identity + f"{_VERSION}/{cores()}".encode()).hexdigest()
        return cache_folder("targets") / f"cpu-{key[:32]}.json"
    return None


def _models() -> Iterator[onnx.ModelProto]:
    """Blocks of several sizes, so that the prices of arithmetic and of moving bytes can be told apart."""
    b = Builder(weights=Hollow())
    ids = b.input("ids", "int64", [4, 128])
    x = layers.embedding(ids, _WORDS, 128)
    for width in (128, 256, 640):
        x = layers.layer_norm(layers.dense(x, width))
        x = x + layers.dropout(layers.attention(x, width // 64, dropout=0.1), 0.1)
        x = x + layers.dense(layers.dense(x, 4 * width, "gelu"), width)
    logits = layers.dense(layers.dense(x, 128), 12288).reshape(-1, 12288)
    yield b.model({"loss": b.op.SoftmaxCrossEntropyLoss(logits, ids.reshape(-1))})

    b = Builder(weights=Hollow())
    x = images = b.input("images", "float32", [4, 16, 64, 64])
    for channels in (32, 96, 256):
        depthwise = b.weight(f"depthwise{channels}", np.ones((x.shape[1], 1, 3, 3), np.float32))
        x = b.op.Conv(x, depthwise, group=x.shape[1], pads=[1] * 4)
        x = layers.max_pool(b.op.Relu(layers.batch_norm(layers.conv2d(x, channels, 3, padding=1))), 2)
    for channels, stride in ((96, 1), (256, 2)):
        y = layers.conv2d(images, channels, 1)
        depthwise = b.weight(f"wide{channels}", np.ones((channels, 1, 3, 3), np.float32))
        x = x.mean() + b.op.Conv(y, depthwise, group=channels, pads=[1] * 4, strides=[stride] * 2).mean()
    for depth, width in ((512, 1024), (1024, 2560)):
        codes = b.op.MatMulInteger(b.input(f"bytes{depth}", "uint8", [512, depth]), np.ones((depth, width), np.int8))
        x = x + codes.astype("float32").mean()
    yield b.model({"loss": x})


class Probes:
    """The models on a device of all cores, or else on several devices of one core, side by side."""

    def __init__(self, whole: bool, models: Iterable[onnx.ModelProto] | None = None) -> None:
        self.chip, self.kind = TYPICAL_CPU.chips[whole], find_backend("native")
        copies = 1 if whole else min(cores(), _MOST_NEIGHBOURS)
        sources = [Source(model, hollow=True) for model in models or _models()]
        self.groups = [[self._runner(source) for _ in range(copies)] for source in sources]
        self.watch, self.pool = Stopwatch(), ThreadPoolExecutor(copies)

    def _runner(self, source: Source) -> Runner:
        shapes, trainable = sample_shapes(source, None), source.chosen(None, "trainable")
        request = Request(source, shapes, ["loss"], [], self.kind.lowering, loss="loss", trainable=trainable)
        pipeline = Pipeline(self.kind, Variables(), self.chip.threads)
        return Runner(Shared(self.kind, pipeline, Progress(), AdamW()), request)

    def run(self) -> None:
        def step(runner: Runner) -> None:
            random, declared = np.random.default_rng(0), runner.feeds.values()
            feeds = {x.name: random.uniform(0, _WORDS, (1, *x.shape)).astype(x.dtype) for x in declared}
            runner.run(feeds, 1, 1, self.watch)

        for runners in self.groups:
            list(self.pool.map(step, runners))

    def samples(self) -> dict[Kernel, Sample]:
        """From the runs since it was last asked."""
        plans = [runner.shared.latest for runners in self.groups for runner in runners]
        kernels = [(x, program) for plan in filter(None, plans) for program in plan.programs for x in program.kernels]
        times, self.watch = self.watch.kernels, Stopwatch()
        return {x: (kernel_work(x, program), float(np.median(np.diff(times[x])))) for x, program in kernels}

    def prices(self) -> dict[str, float]:
        return _fitted(list(self.samples().values()), self.chip.prices)

    def close(self) -> None:
        self.pool.shutdown()
        for runner in (runner for runners in self.groups for runner in runners):
            runner.shared.pipeline.close()


def _fitted(samples: list[Sample], typical: dict[str, float]) -> dict[str, float]:
    """Least squares, in which a kernel counts by its time. The unknowns are multiples of the typical prices."""
    kinds, seconds = list(TYPICAL_PRICES), np.array([time for _, time in samples])
    shares = np.array([[work.get(kind, 0) * typical[kind] for kind in kinds] for work, _ in samples])
    weights = 1 / np.sqrt(np.maximum(seconds, 1e-6) * seconds.sum())
    usual = seconds.sum() / shares.sum()
    prior = _TRUST / usual * np.eye(len(kinds))
    factors, _ = scipy.optimize.nnls(
        np.vstack([shares * weights[:, None], prior]), np.r_[seconds * weights, [_TRUST] * len(kinds)]
    )
    factors = np.maximum(factors, usual / 100)
    factors *= seconds.sum() / (shares @ factors).sum()
    return {kind: float(factor * typical[kind]) for kind, factor in zip(kinds, factors, strict=True)}
