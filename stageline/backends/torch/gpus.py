"""The target "cuda": the GPUs that PyTorch finds."""

import torch

from stageline.compiler.targets import Target, gpus
from stageline.ir.errors import Error

_USABLE = 0.9  # of a GPU's memory. The rest is for CUDA's context, its libraries and the graphs' pools.


def check_for_a_gpu() -> None:
    if not torch.cuda.is_available():
        cause = "PyTorch finds no GPU" if torch.version.cuda else f"PyTorch {torch.__version__} was built without CUDA"
        advice = "To run the same plan on the CPU, use the target 'cpu' with the backend 'torch'."
        raise Error(f"The target 'cuda' needs an NVIDIA GPU, and {cause}. {advice} To plan for one, use 'h100'.")


def find_gpus(ranks: int) -> Target:
    """Under MPI, each rank is taken to have one at least."""
    count = torch.cuda.device_count()
    smallest = min(torch.cuda.get_device_properties(number).total_memory for number in range(count))
    return gpus(max(count, ranks), _USABLE * smallest)
