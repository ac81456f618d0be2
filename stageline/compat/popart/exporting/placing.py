"""An IPU and a pipeline stage as one scope of PopART's builder."""

from contextlib import ExitStack
from dataclasses import dataclass, field

from stageline.compat.popart.builder import Builder


@dataclass
class Scope:
    """It can be entered any number of times. What is None stays as it is."""

    builder: Builder = field(repr=False)
    virtualGraph: int | None
    pipelineStage: int | None
    _open: list[ExitStack] = field(default_factory=list, repr=False)

    def __enter__(self) -> "Scope":
        self._open.append(stack := ExitStack())
        if self.virtualGraph is not None:
            stack.enter_context(self.builder.virtualGraph(self.virtualGraph))
        if self.pipelineStage is not None:
            stack.enter_context(self.builder.pipelineStage(self.pipelineStage))
        return self

    def __exit__(self, *_: object) -> None:
        self._open.pop().close()
