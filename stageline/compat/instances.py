"""PopDist's instances: processes that each feed their own replicas of one model, and see only their own results."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np

from stageline.frontend.source import Model, as_source
from stageline.ir.errors import Error
from stageline.runtime.distributed.world import launched_world, together
from stageline.train.session import Session

DEVICE_IDS = 1 << 16  # this and a number of IPUs add up to the id of a device that has so many


def check_place(offset: int, local: int, total: int) -> None:
    """An instance is a rank, and has the next `local` of all replicas."""
    world = launched_world()
    if (offset, total) != (world.rank * local, world.size * local):
        raise Error(
            f"The options give this process {local} of {total} replicas, from number {offset}, but it is rank "
            f"{world.rank} of {world.size}. Start the instances with mpiexec -n {max(total // local, 1)}."
        )


def from_root(array: np.ndarray, root: int = 0) -> np.ndarray:
    copy = np.array(array, order="C")
    launched_world().broadcast(copy.reshape(-1).view(np.uint8), root)
    return copy


class InstanceSession(Session):
    """`replicas` are this instance's own, and so are the rows of its feeds and outputs, whose mode must be "all".

    All instances open it and run it together, from the first one's weights and seed. Any may read its weights alone.
    """

    def __init__(self, model: Model, *, replicas: int = 1, seed: int = 0, **options: Any) -> None:
        world, source, self._own = launched_world(), as_source(model), replicas
        source.initial = {name: from_root(array) for name, array in source.initial.items()}
        with together():
            super().__init__(source, replicas=replicas * world.size, seed=world.gather(seed)[0], **options)
        self._variables.reads_only_here = True

    def run(self, feeds: Mapping[str, Any]) -> dict[str, Any]:
        world = self._world
        self.seed = world.gather(self.seed)[0]

        def for_all(rows: np.ndarray) -> np.ndarray:
            """A rank reads only its own rows, so they may stand in for the others' too."""
            by_step = rows.reshape(len(rows) // self._own, 1, self._own, *rows.shape[1:])
            return by_step.repeat(world.size, 1).reshape(len(rows) * world.size, *rows.shape[1:])

        def own(rows: np.ndarray) -> np.ndarray:
            return rows[np.arange(len(rows)) // self._own % world.size == world.rank]

        with together():
            outputs = super().run({name: for_all(np.asarray(rows)) for name, rows in feeds.items()})
        return {name: own(rows) for name, rows in outputs.items()}

    @contextmanager
    def _reading(self, purpose: str) -> Iterator[None]:
        with self._lock:
            yield
