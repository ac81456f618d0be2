"""What a model says about itself while it is traced: its blocks, losses, checkpoints and prints."""

from contextvars import ContextVar
from typing import Any

import torch

from stageline.compat.poptorch.options.strategies import PipelinedExecution
from stageline.compat.poptorch.tracing.leniency import LOSSES, call_leniently


class Recording(torch.overrides.TorchFunctionMode):
    """Each marked tensor becomes an output of the export, which is how it is found again among the nodes."""

    def __init__(self, strategy: PipelinedExecution) -> None:
        super().__init__()
        self.strategy = strategy
        self.marked: dict[str, torch.Tensor] = {}
        self.devices: dict[str, int] = {}  # by the mark at which each block begins
        self.titles: dict[str, str] = {}  # of the marks that are printed
        self.blocks: list[str] = []
        self.host_functions: list[str] = []  # the names of those from `poptorch.CPU`
        self.next_id = 0

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = call_leniently(function, args, kwargs or {})
        return self.mark("loss", result) if function in LOSSES else result

    def _name(self, kind: str) -> str:
        return f"{kind}_{len(self.marked)}"

    def mark(self, kind: str, x: torch.Tensor) -> torch.Tensor:
        name = self._name(kind)
        self.marked[name] = x.clone()
        return self.marked[name]

    def named(self, kind: str) -> list[str]:
        return [name for name in self.marked if name.startswith(f"{kind}_")]

    def show(self, x: torch.Tensor, title: str) -> None:
        self.titles[self._name("print")] = title
        self.mark("print", x)

    def begin(self, user_id: str | None, ipu_id: int | None) -> None:
        if user_id is None:
            user_id, self.next_id = str(self.next_id), self.next_id + 1
        if user_id not in self.blocks:
            self.blocks.append(user_id)
        self.devices[self._name("block")] = self.strategy.device(user_id, ipu_id, self.blocks)
        self.mark("block", torch.full((1,), len(self.marked)))


current: ContextVar[Recording | None] = ContextVar("recording", default=None)
