"""Runs some training steps' kernels on an emulated 64-bit Arm, and compares what each leaves with this machine's.

    python tools/check_neon.py

It needs Debian's gcc-aarch64-linux-gnu and qemu-user. It says nothing of speed.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from onnx import helper, numpy_helper

import stageline as sl
from stageline.backends.native.backend import NativeBackend
from stageline.backends.native.toolchain import FLAGS, c_file
from stageline.compiler.views import View
from stageline.models import bert

# The file holds the number of arguments, each with whether it is an offset into the file, and then the arrays.
DRIVER = """
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
int main(int count, char **words) {
    static char workspace[1 << 24] __attribute__((aligned(64))), content[1 << 27] __attribute__((aligned(64)));
    FILE *file = fopen(words[2], "r+b");
    i64 size = fread(content, 1, sizeof content, file), *head = (i64 *)content, a[1024];
    for (i64 i = 0; i < head[0]; i++) a[i] = head[1 + 2 * i] + head[2 + 2 * i] * (i64)content;
    int failed = 0;
    for (int i = 3; i < count; i++) {
        int (*kernel)(const i64 *, Share *) = dlsym(dlopen(words[1], RTLD_NOW), words[i]);
        failed |= kernel(a, &(Share){0, 1, workspace, sizeof workspace, 0});
    }
    rewind(file), fwrite(content, 1, size, file), fclose(file);
    return failed;
}
"""
HEAD = 2**14


def built(source, path, *flags):
    if not path.exists():
        command = ["aarch64-linux-gnu-gcc", *FLAGS, *flags, "-x", "c", "-", "-o", path, "-lm"]
        subprocess.run(command, input=c_file("prelude.h") + source, text=True, check=True)
    return path


def emulated(calls, arrays, sizes, folder, processor):
    """The arrays after a kernel's calls, which share their source and their arguments."""
    call = calls[0]
    starts = dict(zip(arrays, HEAD + np.cumsum([0, *(-(-x.nbytes // 64) * 64 for x in arrays.values())]), strict=False))
    head = [len(call.arguments)]
    for x in call.arguments:
        plain = np.float64(x).view(np.int64) if isinstance(x, float) else sizes(x)
        head += [starts[x.base] + sizes(x.offset) * x.base.dtype.itemsize, 1] if isinstance(x, View) else [plain, 0]
    with (data := folder / "data").open("wb") as file:
        file.write(np.array(head, np.int64).tobytes())
        for value, array in arrays.items():
            file.seek(starts[value])
            file.write(array.tobytes())
    library = built(call.source, folder / f"{hash((call.source, processor))}.so", "-shared", f"-march={processor}")
    command = [
        "qemu-aarch64",
        "-cpu",
        "max",
        "-L",
        "/usr/aarch64-linux-gnu",
        built(DRIVER, folder / "driver"),
        library,
        data,
    ]
    subprocess.run([*command, *(each.function for each in calls)], check=True)
    return {x: np.fromfile(data, x.dtype, a.size, offset=starts[x]).reshape(a.shape) for x, a in arrays.items()}


def transformer():
    sizes = {"vocab_size": 301, "hidden_size": 72, "heads": 2, "intermediate_size": 270, "max_positions": 150}
    model = bert.pretraining_model(bert.Config(layers=1, **sizes))
    return model, bert.data.generated(301, sequence_length=150).rows(0, 2), {"freeze": "*key/bias"}


def convolutions():
    """Strided, by Winograd's tiles, depthwise, grouped and transposed, and both pools."""
    b, random = sl.Builder(), np.random.default_rng(0)

    def filters(*shape):
        return b.weight(f"filters{shape}", random.normal(0, 0.1, shape).astype("float32"))

    x = b.op.Relu(b.op.Conv(b.input("x", "float32", [2, 3, 31, 27]), filters(66, 3, 5, 5), filters(66), strides=[2, 2]))
    x = b.op.Conv(b.op.Conv(x, filters(66, 66, 3, 3), pads=[1] * 4), filters(66, 1, 3, 3), group=66, pads=[1] * 4)
    x = b.op.Conv(b.op.MaxPool(x, kernel_shape=[3, 3], strides=[2, 2]), filters(18, 22, 1, 1), group=3)
    x = b.op.AveragePool(b.op.ConvTranspose(x, filters(18, 5, 3, 3), strides=[2, 2]), kernel_shape=[2, 2])
    return b.model({"loss": (x * x).mean()}), {"x": random.normal(size=(2, 3, 31, 27))}, {}


def quantised():
    """A product of bytes, whose gradient dequantises them, and one of four bits."""
    b, random = sl.Builder(), np.random.default_rng(0)
    rounded, scale, zero = b.op.DynamicQuantizeLinear(
        b.input("x", "float32", [13, 1030]) * b.weight("w", np.ones(1030, "f"))
    )
    codes = random.integers(-128, 128, (1030, 70), np.int8)
    x = b.op.MatMulInteger(rounded, codes, zero, codes[0]).astype("float32") * (scale * np.float32(0.01))
    arrays = {
        "codes": random.integers(256, size=(21, 3, 16), dtype=np.uint8),
        "scales": random.random((21, 3), np.float32),
    }
    model = b.model({"h": x})
    model.graph.node.append(
        helper.make_node("MatMulNBits", ["h", *arrays], ["y"], domain="com.microsoft", K=70, N=21, block_size=32)
    )
    model.graph.node.append(helper.make_node("ReduceSumSquare", ["y"], ["loss"], keepdims=0))
    model.graph.initializer.extend(numpy_helper.from_array(array, name) for name, array in arrays.items())
    model.opset_import.add(domain="com.microsoft", version=1)
    return model, {"x": random.normal(size=(13, 1030))}, {"trainable": "w"}


def in_pairs():
    """This machine does the same products with a stand-in for the instruction."""
    os.environ["CC"] = "cc -DPLAIN_PAIRS"
    b, random = sl.Builder(), np.random.default_rng(0)
    x = b.weight("x", random.normal(size=(13, 301)).astype("f")) @ b.weight(
        "w", random.normal(size=(301, 70)).astype("f")
    )
    return b.model({"loss": (x * x).mean()}), {}, {"precision": "bfloat16"}


JOBS = [
    (transformer, "armv8-a"),
    (convolutions, "armv8-a"),
    (quantised, "armv8-a"),
    (quantised, "armv8.2-a+dotprod"),
    (in_pairs, "armv8.6-a"),
]


def main():
    errors, bind = [], NativeBackend._bind_calls

    def checked(backend, calls, storage):
        def run():
            for kernel in dict.fromkeys(kernel for kernel, _ in calls):
                own = [call for owner, call in calls if owner is kernel]
                arrays = {x.base: storage(x.base) for x in own[0].arguments if isinstance(x, View)}
                theirs = emulated(own, arrays, storage.sizes, folder, processor)
                bind(backend, [(kernel, call) for call in own], storage)()
                for x in (x for x in arrays if x in kernel.outputs or x.is_variable):
                    ours = arrays[x].astype(float)
                    errors.append(abs(theirs[x] - ours).max() / (abs(ours).max() or 1))

        return run

    NativeBackend._bind_calls = checked
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])  # so that each kernel has one thread
    largest = []
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for job, processor in JOBS:
            model, data, options = job()
            sl.Session(model, loss="loss", optimizer=sl.optim.SGD(0.1), **options).run(data)
            largest.append(np.max(errors))
            print(f"{job.__name__}, {processor}: {len(errors)} arrays differ by {largest[-1]:.1e} of their largest")
            errors.clear()
    return not np.max(largest) < 1e-4


if __name__ == "__main__":
    sys.exit(main())
