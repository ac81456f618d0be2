"""TensorFlow's protobuf messages, cut down to the fields that we read.

They live in a private pool, so they cannot clash with a TensorFlow in the same process. Text is declared as
bytes, a map as its list of entries and an enum as its number: the wire format is the same.
"""

from contextlib import suppress
from functools import cache
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.message import DecodeError, Message

from stageline.data.binary import damaged, varint
from stageline.ir.files import PathLike

_DEEPEST_SEARCH = 8

# Each field is "number name type", and a star marks a repeated one.
_SCHEMA = {
    # Records
    "Example": "1 features Features",
    "Features": "1 entries FeatureEntry*",
    "FeatureEntry": "1 name bytes, 2 feature Feature",
    "Feature": "1 strings Strings, 2 floats Floats, 3 integers Integers",
    "Strings": "1 values bytes*",
    "Floats": "1 values float*",
    "Integers": "1 values int64*",
    # Checkpoints
    "BundleHeader": "1 shards int32, 2 big_endian int32",
    "BundleEntry": (
        "1 dtype int32, 2 shape Shape, 3 shard int32, 4 offset int64, 5 size int64, 6 crc fixed32, 7 slices Slice*"
    ),
    "Shape": "2 axes Axis*",
    "Axis": "1 size int64",
    "Slice": "1 extents Extent*",
    "Extent": "1 start int64, 2 length int64",
    "ObjectGraph": "1 objects Object*",
    "Object": "2 variables Variable*",
    "Variable": "2 name bytes, 3 key bytes",
    # Graphs
    "SavedModel": "2 meta_graphs MetaGraph*",
    "MetaGraph": "2 graph GraphDef",
    "GraphDef": "1 nodes Node*, 2 library Library",
    "Library": "1 functions Function*",
    "Function": "3 nodes Node*",
    "Node": "1 name bytes, 2 op bytes, 3 inputs bytes*, 5 attributes AttributeEntry*",
    "AttributeEntry": "1 name bytes, 2 value Attribute",
    "Attribute": "8 tensor Tensor",
    "Tensor": (
        "1 dtype int32, 2 shape Shape, 4 content bytes, 5 floats float*, 6 doubles double*, 7 int32s int32*, "
        "8 strings bytes*, 9 complex64s float*, 10 int64s int64*, 11 bools bool*, 12 complex128s double*, "
        "13 halves int32*, 16 uint32s uint32*, 17 uint64s uint64*, 18 float8s bytes"
    ),
}


def parse(kind: str | type[Message], data: bytes, path: PathLike, offset: int = 0) -> Any:
    """The message in `data`, which came from `offset` in the file `path`. `kind` is a name above, or any class."""
    message = _classes()[kind] if isinstance(kind, str) else kind
    try:
        return message.FromString(data)
    except DecodeError:
        cause = f"this is not a whole {message.DESCRIPTOR.name} message: truncated, corrupt or another format."
        raise damaged(path, offset + _first_bad_field(message.DESCRIPTOR, data), cause) from None


def text(name: bytes) -> str:
    return name.decode(errors="backslashreplace")


@cache
def _classes() -> dict[str, Any]:
    field_type = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name="tensorflow.proto", package="tf")
    for kind, fields in _SCHEMA.items():
        message = file.message_type.add(name=kind)
        for number, name, declared in map(str.split, fields.split(",")):
            label = field_type.LABEL_REPEATED if declared.endswith("*") else field_type.LABEL_OPTIONAL
            field = message.field.add(name=name, number=int(number), label=label)
            element = declared.rstrip("*")
            if element in _SCHEMA:
                field.type, field.type_name = field_type.TYPE_MESSAGE, f".tf.{element}"
            else:
                field.type = field_type.Type.Value(f"TYPE_{element.upper()}")
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return {kind: message_factory.GetMessageClass(pool.FindMessageTypeByName(f"tf.{kind}")) for kind in _SCHEMA}


def _first_bad_field(descriptor: Any, data: bytes, depth: int = 0) -> int:
    """Where parsing breaks down. The library does not say, so we hand it the fields one at a time."""
    message = message_factory.GetMessageClass(descriptor)
    start = 0
    with suppress(ValueError):
        while start < len(data):
            tag, body = varint(data, start)
            if tag & 7 == 2:
                size, body = varint(data, body)
                end = body + size
            else:
                end = body + {1: 8, 5: 4}[tag & 7] if tag & 7 in (1, 5) else varint(data, body)[1]
            try:
                message.FromString(data[start:end])
            except DecodeError:
                field = descriptor.fields_by_number.get(tag >> 3)
                if field and field.message_type and tag & 7 == 2 and depth < _DEEPEST_SEARCH:
                    return body + _first_bad_field(field.message_type, data[body:end], depth + 1)
                break
            start = end
    return start
