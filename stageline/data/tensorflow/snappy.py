"""Snappy decompression, which early checkpoints used for their index."""

from stageline.data.binary import varint


def decompress(data: bytes) -> bytes:
    """Raises ValueError for a corrupt stream. The output is at most 22 times the input, whatever it claims."""
    size, at = varint(data, 0)
    out = bytearray()

    def take(count: int) -> bytes:
        nonlocal at
        at += count
        if at > len(data):
            raise ValueError("its Snappy data ends early")
        return data[at - count : at]

    while at < len(data):
        argument, kind = divmod(take(1)[0], 4)
        if kind == 0:  # a literal, with its length in the tag or in the next one to four bytes
            out += take(1 + (argument if argument < 60 else int.from_bytes(take(argument - 59), "little")))
            continue
        if kind == 1:
            length, distance = 4 + (argument & 7), argument >> 3 << 8 | take(1)[0]
        else:
            length, distance = 1 + argument, int.from_bytes(take(2 if kind == 2 else 4), "little")
        if not 0 < distance <= len(out):
            raise ValueError("its Snappy data refers to bytes before the start")
        # A copy may run into its own output, which repeats it.
        source = out[len(out) - distance : len(out) - distance + length]
        out += (source * (length // len(source) + 1))[:length]
    if len(out) != size:
        raise ValueError(f"its Snappy data holds {len(out)} bytes, not {size}")
    return bytes(out)
