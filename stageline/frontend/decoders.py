"""The inputs that exporters give a decoder for the sake of generation, under the names that they all use."""

from stageline.frontend.source import Source
from stageline.ir.graph import Value

IDS, MASK, POSITIONS, BRANCH = "input_ids", "attention_mask", "position_ids", "use_cache_branch"


def caches(source: Source) -> dict[str, str | None]:
    """Each input for earlier tokens' keys or values, with the output that is to take its place if there is one."""
    found: dict[str, str | None] = {}
    for name in (name for name, feed in source.feeds.items() if name.startswith("past") and len(feed.shape) > 2):
        spellings = (name.replace(old, "present", 1) for old in ("past_key_values", "past"))
        found[name] = next((each for each in spellings if each != name and each in source.outputs), None)
    return found


def batch_axis(cache: Value) -> int:
    """Older exports stack keys and values along one more axis, in front."""
    return int(len(cache.shape) == 5)


def is_of_encoder(cache: str) -> bool:
    """Such a cache holds what cross-attention reads, and does not grow."""
    return ".encoder." in cache


def empty_shape(cache: Value, batch: int) -> tuple[int, ...]:
    sizes = [size if isinstance(size, int) else 0 for size in cache.shape]
    sizes[batch_axis(cache)] = batch
    return tuple(sizes)
