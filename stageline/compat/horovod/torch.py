"""`horovod.torch`"""

from collections.abc import Iterable, Mapping
from typing import Any

import torch

from stageline.compat.horovod.common import *  # noqa: F403
from stageline.compat.instances import from_root
from stageline.ir.errors import unknown
from stageline.runtime.distributed.world import launched_world

Average, Sum = "Average", "Sum"


def broadcast(tensor: torch.Tensor, root_rank: int, name: str | None = None) -> torch.Tensor:
    raw = tensor.detach().contiguous().reshape(-1).view(torch.uint8)  # since NumPy lacks some of PyTorch's types
    return torch.from_numpy(from_root(raw.numpy(), root_rank)).view(tensor.dtype).reshape(tensor.shape)


def broadcast_(tensor: torch.Tensor, root_rank: int, name: str | None = None) -> torch.Tensor:
    with torch.no_grad():
        return tensor.copy_(broadcast(tensor, root_rank))


def broadcast_parameters(params: Mapping[str, torch.Tensor] | Iterable[Any], root_rank: int) -> None:
    for _, tensor in sorted(dict(params).items()):
        broadcast_(tensor, root_rank)


def _of_all(tensor: torch.Tensor) -> list[torch.Tensor]:
    world = launched_world()
    shapes = world.gather(list(tensor.shape))
    return [broadcast(tensor if x == world.rank else tensor.new_empty(shape), x) for x, shape in enumerate(shapes)]


def allgather(tensor: torch.Tensor, name: str | None = None) -> torch.Tensor:
    return torch.cat(_of_all(tensor))


def allreduce(
    tensor: torch.Tensor, average: bool | None = None, name: str | None = None, *, op: str | None = None
) -> torch.Tensor:
    if op not in (None, Average, Sum):
        raise unknown("reduction", op, [Average, Sum])
    parts = torch.stack(_of_all(tensor))
    total = parts.sum(0)
    return (total if op == Sum or average is False else total / len(parts)).to(tensor.dtype)
