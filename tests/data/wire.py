"""Writes protobuf fields, checksums and records by hand, so that the readers meet bytes they had no part in."""

import random
import struct

import google_crc32c
import numpy as np


def varint(number):
    number &= (1 << 64) - 1
    out = bytearray()
    while number > 0x7F:
        out.append(number & 0x7F | 0x80)
        number >>= 7
    return bytes([*out, number])


def field(number, value):
    """An int is a varint, a float takes four bytes, and text and bytes are length-delimited."""
    if isinstance(value, int):
        return varint(number << 3) + varint(value)
    if isinstance(value, float):
        return varint(number << 3 | 5) + struct.pack("<f", value)
    value = value.encode() if isinstance(value, str) else value
    return varint(number << 3 | 2) + varint(len(value)) + value


def checksum(data):
    crc = google_crc32c.value(bytes(data))
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32)


def record(payload):
    length = struct.pack("<Q", len(payload))
    return length + checksum(length) + payload + checksum(payload)


def example(features, packed=True):
    entries = b""
    for name, values in features.items():
        values = np.asarray(values)
        number = {"O": 1, "f": 2, "i": 3}[values.dtype.kind]
        if number == 1 or not packed:
            body = b"".join(field(1, value) for value in values.tolist())
        elif number == 2:
            body = field(1, values.astype("<f4").tobytes())
        else:
            body = field(1, b"".join(map(varint, values.tolist())))
        entries += field(1, field(1, name) + field(2, field(number, body)))
    return field(1, entries)


def mutations(data, count, seed=0):
    """Copies of `data`, each cut short or with one bit flipped."""
    rng = random.Random(seed)
    for _ in range(count):
        at = rng.randrange(len(data))
        if rng.random() < 0.3:
            yield data[:at]
        else:
            yield data[:at] + bytes([data[at] ^ 1 << rng.randrange(8)]) + data[at + 1 :]
