"""Compiles every Triton kernel of BERT's training step for a GPU, with no GPU, and checks what each would take.

    python tools/gpu_compile.py [--preset base] [--precision bfloat16] [--packed] [--capability 90]

It fails if a kernel does not compile, needs more shared memory than such a GPU has, or allocates more than the plan
counts for it. Unless the rows are packed, their padding is skipped. It prints each kernel's registers, and
the bytes of them that spill.
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

os.environ["TRITON_INTERPRET"] = "0"

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget

import stageline as sl
from stageline.backends.torch.arrays import torch_type
from stageline.backends.torch.sizing import at_sizes
from stageline.backends.torch.triton.launches import Launches
from stageline.backends.torch.triton.lowering import is_triton, launches, workspace
from stageline.models import bert

SHARED_MEMORY = {80: 163 * 1024, 86: 99 * 1024, 89: 99 * 1024, 90: 227 * 1024}  # the most for one program


def without_a_gpu(capability):
    """Triton is told what to compile for. Returns `sl.plan` for such a GPU."""
    target = GPUTarget("cuda", capability, 32)
    answers = {"get_current_target": target, "get_current_device": 0, "get_current_stream": 0}
    triton.runtime.driver.set_active(mock.Mock(**{f"{name}.return_value": x for name, x in answers.items()}))
    gpu = {
        "is_available": lambda: True,
        "device_count": lambda: 1,
        "get_device_properties": lambda _: SimpleNamespace(total_memory=80e9),
    }

    def plan(model, **options):
        with mock.patch.multiple(torch.cuda, **gpu):
            return sl.plan(model, target="cuda", **options)._plan

    return plan


def bound(kernel, program):
    """On tensors that have only a type and an alignment, which is all that Triton compiles for."""

    def tensor(x):
        offset = 0 if isinstance(x, str | np.ndarray) else program.view(x).offset % 16
        return torch.empty(32, dtype=torch.int64 if isinstance(x, str) else torch_type(x.dtype))[offset:]

    return Launches(launches(kernel, program, lambda node: 1), tensor, "cpu")


def resources(compiled):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
        text = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return [int(re.search(rf"{name}:(\d+)", text)[1]) for name in ("REG", "STACK")]


def check(plan, capability):
    """Returns whether all is well."""
    seen, well = set(), True
    for kernel, program in ((x, each) for each in plan.programs for x in each.kernels if is_triton(x)):
        ready = bound(*at_sizes(kernel, program, plan.open.capacity)) if plan.open else bound(kernel, program)
        ops = " ".join(x.op.split(".")[-1] for x in kernel.nodes)
        if ready.scratch_bytes > workspace(kernel):
            print(f"ALLOCATES {ready.scratch_bytes} bytes, where the plan has {workspace(kernel)}: {ops}")
            well = False
        for compiled in (job() for job in ready.compilations().values()):
            if compiled.hash not in seen:
                seen.add(compiled.hash)
                (registers, spilt), shared = resources(compiled), compiled.metadata.shared
                well &= (fits := shared <= SHARED_MEMORY[capability])
                sizes = f"{registers:3} registers {spilt:5} spilt {shared:6} shared{' TOO MUCH' * (not fits)}"
                print(f"{sizes}  {compiled.name}: {ops[:80]}", flush=True)
    print(f"{len(seen)} kernels compile for sm_{capability}.")
    return well


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--preset", choices=bert.PRESETS, default="base")
    parser.add_argument("--precision", default="bfloat16")
    parser.add_argument("--packed", action="store_true")
    parser.add_argument("--capability", type=int, choices=SHARED_MEMORY, default=90)
    given = parser.parse_args()
    config = replace(bert.PRESETS[given.preset], layers=2)  # later layers repeat the second's kernels
    rows = bert.data.generated(config.vocab_size, packed=given.packed, sequence_length=512).rows(0, 12)
    plan = without_a_gpu(given.capability)(
        bert.pretraining_model(config, packed=given.packed),
        loss="loss",
        optimizer=sl.optim.AdamW(),
        shapes={name: x.shape for name, x in rows.items()},
        accumulation=8,
        precision=given.precision,
    )
    sys.exit(not check(plan, given.capability))


if __name__ == "__main__":
    main()
