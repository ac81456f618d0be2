"""Which parts of BERT a set of weights makes up: always the whole encoder, and each head whole or not at all."""

from collections.abc import Collection

from stageline.ir.errors import Error, listed
from stageline.models.bert.config import HEADS, Config, Shape, head_of, weight_shapes


def heads_among(names: Collection[str]) -> frozenset[str]:
    """The heads that have at least one weight here."""
    return frozenset(head for name in names if (head := head_of(name)))


def present_shapes(config: Config, names: Collection[str]) -> dict[str, Shape]:
    """The shapes of the encoder's weights and of the heads among `names`, none of which may be missing."""
    heads = heads_among(names)
    if "nsp" in heads:
        heads |= {"pooler"}
    shapes = {name: shape for name, shape in weight_shapes(config).items() if head_of(name) in {None, *heads}}
    for head in (None, *HEADS):
        if missing := [name for name in shapes if head_of(name) == head and name not in names]:
            raise Error(f"The {head + ' head' if head else 'encoder'} is missing {listed(missing)}.")
    return shapes
