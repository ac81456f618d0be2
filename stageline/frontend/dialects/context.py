"""What a dialect's operator may need to know beyond its inputs."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from stageline.ops.tensor import Tensor


@dataclass(frozen=True)
class Context:
    builder: Any
    replicas: int
    dropout: Callable[[Tensor, float], Tensor]  # at this rate and with this node's own mask, if the session trains
