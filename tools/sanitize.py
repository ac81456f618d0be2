"""Runs the native backend's tests, and then spoilt models, with every kernel built under AddressSanitizer.

python tools/sanitize.py [--seconds 120] [PYTEST ARGUMENTS]

It needs gcc and its libasan. A device's values share one arena, in which a sanitizer would see no overrun. So here
each value has an allocation of its own, of exactly its size, as does each device's workspace.
"""

import argparse
import ctypes
import math
import os
import subprocess
import sys
import tempfile
import weakref
from pathlib import Path

ROOT = Path(__file__).parents[1]
TESTS = [f"tests/core/test_{name}.py" for name in ("native", "products", "gradients", "optimizers", "random_graphs")]
TESTS += ["tests/core/test_convolution.py", "tests/core/test_quantised.py"]
TESTS += ["tests/core/test_untrusted.py", "tests/core/test_failures.py", "tests/gpu/test_precision.py"]
TESTS += [f"tests/sizes/test_{name}.py" for name in ("open_sizes", "padding", "native_forms")]
# The first three start compilers or interpreters of their own.
LEFT_OUT = ["generated_code", "cache", "c_compiler", "onnxruntime", "torch", "no_more_memory"]
SANITIZED = "gcc -g -fsanitize=address -fno-omit-frame-pointer"


def exactly(shape, dtype):
    """In place of `aligned`, which leaves some slack on either side."""
    import numpy as np

    libc, address, size = ctypes.CDLL(None), ctypes.c_void_p(), math.prod(shape) * dtype.itemsize
    if libc.posix_memalign(ctypes.byref(address), ctypes.c_size_t(64), ctypes.c_size_t(size)):
        raise MemoryError
    ctypes.memset(address, 0, size)
    content = (ctypes.c_uint8 * size).from_address(address.value)
    weakref.finalize(content, libc.free, address).atexit = False
    return np.frombuffer(content, np.uint8).view(dtype).reshape(shape)


class Apart:
    """In place of an arena. Values that are meant to be one, such as a stash in two programs, have the same bytes."""

    def __init__(self, size, dtype):
        self.size, self.dtype, self.parts = size, dtype, {}

    def __getitem__(self, span):
        assert 0 <= span.start <= span.stop <= self.size
        if (key := (span.start, span.stop)) not in self.parts:
            self.parts[key] = exactly((span.stop - span.start,), self.dtype)
        return self.parts[key]


def set_values_apart():
    from stageline.backends import base
    from stageline.backends.native import backend
    from stageline.runtime import variables, worker

    base.aligned = backend.aligned = variables.aligned = exactly
    load = worker.Worker.load

    def load_apart(self, plan):
        load(self, plan)
        if self.backend.name == "native" and not isinstance(self._arena, Apart):
            self._arena = Apart(self._arena.size, self._arena.dtype)

    def bind_at_its_size(self, program, micro, bind=worker.Worker._bind):
        """A plan with open axes gets new allocations for new sizes."""
        slots, slot = self._bindings.get(program, {}), micro % program.slots
        if slot in slots and micro < len(self._sizes) and slots[slot].storage.sizes is not self._sizes[micro]:
            del slots[slot]
        return bind(self, program, micro)

    worker.Worker.load, worker.Worker._bind = load_apart, bind_at_its_size


def overrun():
    """A kernel that is told of one column too many."""
    import stageline as sl
    from stageline.backends.native import backend

    def longer(*arguments, calls=backend.loop_calls):
        (call,) = calls(*arguments)
        call.arguments[1] += 1
        return [call]

    backend.loop_calls, b = longer, sl.Builder()
    sl.Session(b.model({"y": -b.input("x", "float32", [5])})).run({"x": [0] * 5})


def inside(part, arguments):
    del os.environ["LD_PRELOAD"]  # the compiler is not to be watched
    set_values_apart()
    if part == "overrun":
        return overrun()
    if part == "models":
        import fuzz_models

        return fuzz_models.main(arguments)
    import pytest

    return pytest.main(["-q", "--capture=sys", "-k", " and ".join(f"not {x}" for x in LEFT_OUT), *arguments])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seconds", default="120", help="of spoilt models")
    options, chosen = parser.parse_known_args()
    # C++ exceptions in ONNX and its runtime need the standard library to be there before the sanitizer starts.
    found = (
        subprocess.check_output(["gcc", f"-print-file-name={x}"], text=True) for x in ("libasan.so", "libstdc++.so.6")
    )
    with tempfile.TemporaryDirectory() as cache:
        environment = os.environ | {
            "CC": SANITIZED,
            "LD_PRELOAD": " ".join(map(str.strip, found)),
            "ASAN_OPTIONS": "detect_leaks=0:allocator_may_return_null=1",
            "STAGELINE_CACHE": cache,
        }

        def run(*arguments, **how):
            return subprocess.run([sys.executable, __file__, "--inside", *arguments], env=environment, cwd=ROOT, **how)

        if "heap-buffer-overflow" not in (report := run("overrun", capture_output=True, text=True).stderr):
            return f"The sanitizer missed an overrun that was made on purpose.\n{report}"
        print("The sanitizer catches an overrun of one element.", flush=True)
        failed = run("tests", *(chosen or TESTS)).returncode
        return run("models", "--seconds", options.seconds, "--patience", "120").returncode or failed


if __name__ == "__main__":
    sys.exit(inside(sys.argv[2], sys.argv[3:]) if sys.argv[1:2] == ["--inside"] else main())
