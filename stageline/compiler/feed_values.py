"""The contents of feeds that decide a shape. A plan that has looked at one is good for that content only."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

import numpy as np

from stageline.ir.errors import Error, listed


class NoFeeds(Error):
    """The model was to be compiled from shapes alone, and cannot be."""


@dataclass
class FeedValues:
    """`content` gives a feed's value, or None if the micro-batches have different ones."""

    content: Callable[[str], np.ndarray | None] | None = None
    known: dict[str, np.ndarray] = field(default_factory=dict)
    varying: set[str] = field(default_factory=set)

    def look_up(self, names: Iterable[str]) -> None:
        for name in names:
            if self.content is None:
                raise NoFeeds(f"The content of {listed(names)} decides a shape, so the model compiles when it is run.")
            if (array := self.content(name)) is None:
                self.varying.add(name)
            else:
                self.known[name] = array

    @property
    def key(self) -> tuple[tuple[str, bytes], ...]:
        return tuple((name, self.known[name].tobytes()) for name in sorted(self.known))
