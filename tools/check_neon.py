"""Runs a training step's C kernels on an emulated 64-bit Arm, and compares what each leaves with this machine's.

    python tools/check_neon.py

It needs Debian's gcc-aarch64-linux-gnu and qemu-user. It says nothing of speed.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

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


def emulated(calls, arrays, folder):
    """The arrays after a kernel's calls, which share their source and their arguments."""
    call = calls[0]
    starts = dict(zip(arrays, HEAD + np.cumsum([0, *(-(-x.nbytes // 64) * 64 for x in arrays.values())]), strict=False))
    head = [len(call.arguments)]
    for x in call.arguments:
        plain = np.float64(x).view(np.int64) if isinstance(x, float) else x
        head += [starts[x.base] + x.offset * x.base.dtype.itemsize, 1] if isinstance(x, View) else [plain, 0]
    with (data := folder / "data").open("wb") as file:
        file.write(np.array(head, np.int64).tobytes())
        for value, array in arrays.items():
            file.seek(starts[value])
            file.write(array.tobytes())
    library = built(call.source, folder / f"{hash(call.source)}.so", "-shared")
    command = ["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu", built(DRIVER, folder / "driver"), library, data]
    subprocess.run([*command, *(each.function for each in calls)], check=True)
    return {x: np.fromfile(data, x.dtype, x.size, offset=starts[x]).reshape(x.shape) for x in arrays}


def main():
    errors, bind = [], NativeBackend._bind_calls

    def checked(backend, calls, storage):
        def run():
            for kernel in dict.fromkeys(kernel for kernel, _ in calls):
                own = [call for owner, call in calls if owner is kernel]
                arrays = {x.base: storage(x.base) for x in own[0].arguments if isinstance(x, View)}
                theirs = emulated(own, arrays, folder)
                bind(backend, [(kernel, call) for call in own], storage)()
                for x in (x for x in arrays if x in kernel.outputs or x.is_variable):
                    ours = arrays[x].astype(float)
                    errors.append(abs(theirs[x] - ours).max() / (abs(ours).max() or 1))

        return run

    NativeBackend._bind_calls = checked
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])  # so that each kernel has one thread
    sizes = {"vocab_size": 301, "hidden_size": 72, "heads": 2, "intermediate_size": 270, "max_positions": 150}
    data = bert.data.generated(301, sequence_length=150).rows(0, 2)
    with tempfile.TemporaryDirectory() as name:
        folder, model = Path(name), bert.pretraining_model(bert.Config(layers=1, **sizes))
        sl.Session(model, loss="loss", optimizer=sl.optim.SGD(0.1), freeze="*key/bias").run(data)
    print(f"{len(errors)} arrays. The largest difference is {np.max(errors):.1e} of its array's largest element.")
    return not np.max(errors) < 1e-4


if __name__ == "__main__":
    sys.exit(main())
