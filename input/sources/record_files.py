"""TFRecord framing and `tf.train.Example`, without the seconds that importing TensorFlow takes."""

import functools
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import google_crc32c

from trainer.base.errors import UsageError

_KINDS = {"bytes_list": "TYPE_BYTES", "float_list": "TYPE_FLOAT", "int64_list": "TYPE_INT64"}


def is_record(start: bytes) -> bool:
    return len(start) >= 12 and _checksum(start[:8]) == start[8:12]


def records(content: Path, name: Path) -> Iterator[tuple[int, bytes]]:
    """Each record of an uncompressed file, with its offset. Messages call the file `name`."""
    size, offset, number = content.stat().st_size, 0, 0
    with content.open("rb") as file:
        while header := file.read(12):
            number += 1
            length = int.from_bytes(header[:8], "little")
            if len(header) == 12 and not is_record(header):
                raise _broken(name, number, offset, "damaged")
            if offset + length + 16 > size:
                raise _broken(name, number, offset, "cut short")
            data = file.read(length)
            if _checksum(data) != file.read(4):
                raise _broken(name, number, offset, "damaged")
            yield offset + 12, data
            offset += length + 16


def features(record: bytes, where: str) -> dict[str, tuple[str, Any]]:
    """Each feature's kind (`bytes_list`, `float_list` or `int64_list`) and values."""
    from google.protobuf.message import DecodeError

    try:
        entries = _example().FromString(record).features.feature
    except DecodeError:
        entries = []
    found = {
        entry.key: (kind, getattr(entry.value, kind).value)
        for entry in entries
        if (kind := entry.value.WhichOneof("kind"))
    }
    if not found:
        raise UsageError(
            f"{where} is not a tf.train.Example with features. Read other kinds of record with a "
            "function of your own: --dataset=FILE.py:NAME."
        )
    return found


def _broken(name: Path, number: int, offset: int, how: str) -> UsageError:
    return UsageError(
        f"{name}, record {number:,} (byte {offset:,}) is {how}. Copy or write the file again."
    )


def _checksum(data: bytes) -> bytes:
    crc = google_crc32c.value(data)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)


@functools.cache
def _example() -> Any:
    """A message class with the wire format of `tf.train.Example`."""
    from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

    file = descriptor_pb2.FileDescriptorProto(name="example.proto", syntax="proto3")
    one, many = {"label": "LABEL_OPTIONAL"}, {"label": "LABEL_REPEATED"}
    messages: dict[str, dict[str, dict[str, Any]]] = {
        **{kind: {"value": {"type": type_, **many}} for kind, type_ in _KINDS.items()},
        "Feature": {kind: {"type_name": f".{kind}", "oneof_index": 0, **one} for kind in _KINDS},
        "Entry": {"key": {"type": "TYPE_STRING", **one}, "value": {"type_name": ".Feature", **one}},
        "Features": {"feature": {"type_name": ".Entry", **many}},
        "Example": {"features": {"type_name": ".Features", **one}},
    }
    for name, fields in messages.items():
        message = file.message_type.add(name=name)
        if name == "Feature":
            message.oneof_decl.add(name="kind")
        for number, (field, options) in enumerate(fields.items(), 1):
            message.field.add(name=field, number=number, **options)
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Example"))
