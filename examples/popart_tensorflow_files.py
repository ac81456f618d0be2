"""Writes float32 arrays as a TensorFlow checkpoint or frozen graph, so that the examples need no download."""

import struct
from pathlib import Path

import google_crc32c


def varint(number):
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)


def field(number, content):
    if isinstance(content, int):
        return varint(number << 3) + varint(content)
    return varint(number << 3 | 2) + varint(len(content)) + content


def checksum(content):
    crc = google_crc32c.value(content)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32)


def described(array):
    return field(1, 1) + field(2, b"".join(field(2, field(1, size)) for size in array.shape))


def write_frozen_graph(path, weights):
    with open(path, "wb") as file:
        for name, array in weights.items():
            value = field(1, b"value") + field(2, field(8, described(array) + field(4, array.tobytes())))
            file.write(field(1, field(1, name.encode()) + field(2, b"Const") + field(5, value)))
    return path


def write_checkpoint(prefix, weights):
    entries, data, index = {b"": field(1, 1)}, bytearray(), bytearray()
    for name, array in sorted(weights.items()):
        place = field(4, len(data)) + field(5, array.nbytes)
        entries[name.encode()] = described(array) + place + b"\x35" + checksum(array.tobytes())
        data += array.tobytes()

    def block(rows):
        """Appends it to the index, and returns its handle."""
        body = b"".join(b"\0" + varint(len(key)) + varint(len(value)) + key + value for key, value in rows.items())
        body += struct.pack("<IIB", 0, 1, 0)
        handle = varint(len(index)) + varint(len(body) - 1)
        index.extend(body + checksum(body))
        return handle

    handles = {max(entries): block(entries)}
    footer = (block({}) + block(handles)).ljust(40, b"\0") + struct.pack("<Q", 0xDB4775248B80FB57)
    Path(f"{prefix}.index").write_bytes(index + footer)
    Path(f"{prefix}.data-00000-of-00001").write_bytes(data)
    return prefix
