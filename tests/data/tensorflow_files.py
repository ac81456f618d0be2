"""Writes TensorFlow's checkpoints and graphs from the description of their formats."""

import struct
from itertools import pairwise
from pathlib import Path

import numpy as np
from data.wire import checksum, field, varint

TYPES = {"float32": 1, "float64": 2, "int32": 3, "object": 7, "int64": 9, "bool": 10, "bfloat16": 14, "float16": 19}
VALUE = "/.ATTRIBUTES/VARIABLE_VALUE"


def described(dtype, shape):
    """The type and shape fields, which an index entry and a constant share."""
    return field(1, TYPES[np.dtype(dtype).name]) + field(2, b"".join(field(2, field(1, size)) for size in shape))


def snappy(data):
    """A greedy compressor that copies the longest recent match."""
    out, at = varint(len(data)), 0
    while at < len(data):
        matches = [(size, data.rfind(data[at : at + size], 0, at + size - 1)) for size in (32, 8, 4)]
        size, start = next(((n, start) for n, start in matches if start >= 0 and at + n <= len(data)), (0, 0))
        out += struct.pack("<BH", size - 1 << 2 | 2, at - start) if size else bytes([0, data[at]])
        at += size or 1
    return out


def table(rows, compressed=False, rows_per_block=7):
    out = bytearray()

    def block(rows):
        body, previous = b"", b""
        for key, value in rows:
            shared = max(n for n in range(len(key) + 1) if previous.startswith(key[:n]))
            body += varint(shared) + varint(len(key) - shared) + varint(len(value)) + key[shared:] + value
            previous = key
        body += struct.pack("<II", 0, 1)
        body = snappy(body) + b"\1" if compressed else body + b"\0"
        handle = varint(len(out)) + varint(len(body) - 1)
        out.extend(body + checksum(body))
        return handle

    rows = sorted(rows.items())
    groups = [rows[start : start + rows_per_block] for start in range(0, len(rows), rows_per_block)]
    index = [(group[-1][0], block(group)) for group in groups]
    footer = (block([]) + block(index)).ljust(40, b"\0")
    return bytes(out) + footer + struct.pack("<Q", 0xDB4775248B80FB57)


def slice_key(name, bounds):
    def signed(number):
        return bytes([0x80 + number]) if number < 64 else (0xC000 + number).to_bytes(2)

    return b"\0" + name.encode() + bytes([0, 1, 1, len(bounds)]) + b"".join(signed(n) for pair in bounds for n in pair)


def write_checkpoint(prefix, tensors, *, shards=1, sliced=False, compressed=False, names=None, edit=None):
    """`names` gives the variable names of an object graph, by key. `edit` may change the rows of the index."""
    rows = {b"": field(1, shards)}
    data = [b""] * shards
    if names is not None:
        nodes = (field(1, field(2, field(2, name) + field(3, key))) for key, name in names.items())
        tensors = {**tensors, "_CHECKPOINTABLE_OBJECT_GRAPH": np.array(b"".join(nodes), object)}

    def store(key, array):
        content = checked = array.tobytes()
        if array.dtype == object:
            lengths = np.array([len(text) for text in array.flat], "<u4")
            tail = checksum(lengths.tobytes()) + b"".join(array.flat)
            content, checked = b"".join(map(varint, lengths.tolist())) + tail, lengths.tobytes() + tail
        shard = len(rows) % shards
        place = field(3, shard) + field(4, len(data[shard])) + field(5, len(content))
        rows[key] = described(array.dtype, array.shape) + place + b"\x35" + checksum(checked)
        data[shard] += content

    for name, array in tensors.items():
        if not sliced or array.ndim == 0:
            store(name.encode(), array)
            continue
        axis, slices = len(name) % array.ndim, b""
        for start, end in pairwise([0, array.shape[axis] // 3, array.shape[axis]]):
            bounds = [(start, end - start) if each == axis else (0, -1) for each in range(array.ndim)]
            store(slice_key(name, bounds), array.take(range(start, end), axis))
            slices += field(7, b"".join(field(1, b"" if n < 0 else field(1, at) + field(2, n)) for at, n in bounds))
        rows[name.encode()] = described(array.dtype, array.shape) + slices
    if edit:
        edit(rows)
    Path(prefix).parent.mkdir(parents=True, exist_ok=True)
    Path(f"{prefix}.index").write_bytes(table(rows, compressed))
    for shard, content in enumerate(data):
        Path(f"{prefix}.data-{shard:05}-of-{shards:05}").write_bytes(content)
    return prefix


def node(name, op, *inputs, tensor=None):
    value = b"" if tensor is None else field(5, field(1, "value") + field(2, field(8, tensor)))
    return field(1, field(1, name) + field(2, op) + b"".join(field(3, each) for each in inputs) + value)


def graph(tensors):
    return b"".join(
        node(name, "Const", tensor=described(array.dtype, array.shape) + field(4, array.tobytes()))
        + node(f"{name}/read", "Identity", name)
        for name, array in tensors.items()
    )


def write_saved_model(folder, *, constants=None, variables=None, names=None):
    folder.mkdir(parents=True, exist_ok=True)
    body = node("input_ids", "Placeholder") + graph(constants or {})
    (folder / "saved_model.pb").write_bytes(field(1, 1) + field(2, field(2, body)))
    if variables:
        write_checkpoint(folder / "variables" / "variables", variables, names=names)
    return folder
