"""A model's inputs, and how far the names of their sizes can be trusted."""

from collections.abc import Collection
from dataclasses import replace

import onnx

from stageline.ir import annotations, protos
from stageline.ir.graph import Value


class LooseName(str):
    """The name of a size that is probably, but not surely, the same wherever the name stands."""


def read_feeds(model: onnx.ModelProto, stored: Collection[str]) -> dict[str, Value]:
    """The inputs that have no initializer.

    Exporters give one name to sizes that may differ, such as an encoder's length and a decoder's.
    So in their files a name is binding only if it stands on first axes alone, where it counts examples.
    """
    feeds = {x.name: protos.typed_value(x.name, x.type) for x in model.graph.input if x.name not in stored}
    if any(entry.key == annotations.FORMAT[0] for entry in model.metadata_props):  # our builder wrote it
        return feeds
    loose = {size for feed in feeds.values() for size in feed.shape[1:] if isinstance(size, str)}
    return {
        name: replace(feed, shape=tuple(LooseName(size) if size in loose else size for size in feed.shape))
        for name, feed in feeds.items()
    }
