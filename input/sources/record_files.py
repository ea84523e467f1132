"""Makes columns of TFRecord files, in one pass of TensorFlow's reader.

Numbers and text go into the cache. Encoded images stay where they are: it has only their offsets.
"""

import bisect
import contextlib
import struct
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate
from pathlib import Path
from typing import Any

import google_crc32c
import numpy as np

from trainer.base.errors import UsageError
from trainer.devices.startup import load_tensorflow

from . import packed, pictures
from .cache import cached, progress
from .column_files import ColumnWriter, open_columns
from .columns import Column, OpenFile
from .picture_columns import Decoding, Pictures
from .request import listed

_BEFORE, _AFTER = 12, 4  # The bytes of a record's length and checksums.
# Each feature's kind (`bytes_list`, `float_list` or `int64_list`) and values.
Features = dict[str, tuple[str, Any]]
# From a record and its place to its values by name: arrays, texts, and bytes for encoded images.
Parse = Callable[[bytes, str], dict[str, Any]]


class Records:
    """The records of some files. `key` is JSON that stands for what `parse` does."""

    def __init__(self, files: Sequence[Path], key: Any, parse: Parse) -> None:
        self._files, self._contents = files, [packed.plain(path).absolute() for path in files]
        folder, entry = cached("records", files, key, lambda folder: self._scan(parse, folder))
        self._columns, self._starts = open_columns(folder, entry["columns"]), entry["starts"]
        self.seen: dict[str, pictures.Survey] = entry["seen"]  # for the features that are images

    def __len__(self) -> int:
        return self._starts[-1]

    def where(self, row: int) -> str:
        file = bisect.bisect(self._starts, row) - 1
        return f"{self._files[file]}, record {row - self._starts[file] + 1:,}"

    def column(self, name: str, decoding: Decoding, is_only: bool, is_mask: bool = False) -> Column:
        def fetch(row: int) -> tuple[bytes, str]:
            file, offset, size = self._columns[name][np.array([row])][0].tolist()
            # Opened for each image: a set may have more shards than a process has descriptors.
            return OpenFile(self._contents[file]).read(offset, size), self.where(row)

        if name not in self.seen:
            return self._columns[name]
        how = decoding.of("" if is_only else name, self.seen[name], is_mask)
        return Pictures(len(self), fetch, how)

    def _scan(self, parse: Parse, folder: Path) -> dict[str, Any]:
        counts = [0] * len(self._files)
        seen: dict[str, pictures.Survey] = {}
        with ColumnWriter(folder) as writer:
            for record, where, file, offset in records(self._files):
                counts[file] += 1
                for name, value in parse(record, where).items():
                    if isinstance(value, bytes):
                        pictures.extend(seen.setdefault(name, {}), pictures.survey(value, where))
                        value = np.array([file, offset + record.index(value), len(value)])
                    _add(writer, name, value, where)
        return {"columns": writer.written, "starts": [0, *accumulate(counts)], "seen": seen}


def is_record(start: bytes) -> bool:
    """By the checksum of the first length, so that no other file has to wait for TensorFlow."""
    crc = google_crc32c.value(start[:8])
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF) == start[8:12]


def records(files: Sequence[Path]) -> Iterator[tuple[bytes, str, int, int]]:
    """Each record, its place for messages, its file's number, and its offset once uncompressed."""
    load_tensorflow()
    import tensorflow as tf

    contents, where = [packed.plain(path).absolute() for path in files], ""
    sizes = [path.stat().st_size for path in contents]
    with progress(None, "Checking records", total=sum(sizes), unit="B") as bar:
        for index, path in enumerate(files):
            offset, number = 0, 1
            # Unlike tf.data, this starts no runtime, which would fix the devices.
            with contextlib.suppress(tf.errors.DataLossError):
                for record in tf.compat.v1.io.tf_record_iterator(str(contents[index])):
                    where = f"{path}, record {number:,}"
                    yield record, where, index, offset + _BEFORE
                    offset, number = offset + _BEFORE + len(record) + _AFTER, number + 1
                    bar.update(_BEFORE + len(record) + _AFTER)
            if offset != sizes[index]:
                raise UsageError(
                    f"{path}, record {number:,} (byte {offset:,}) is damaged or cut short. Copy or "
                    "write the file again."
                )
    if not where:
        raise UsageError(f"{listed(files)}: there are no records. Write the files again.")


def examples(files: Sequence[Path]) -> Iterator[tuple[Features, str]]:
    return ((features(record, where), where) for record, where, _, _ in records(files))


def features(record: bytes, where: str) -> Features:
    load_tensorflow()
    import tensorflow as tf
    from google.protobuf.message import DecodeError

    try:
        features = tf.train.Example.FromString(record).features.feature
    except DecodeError:
        features = {}
    found = {
        name: (kind, getattr(feature, kind).value)
        for name, feature in features.items()
        if (kind := feature.WhichOneof("kind"))
    }
    if not found:
        raise UsageError(
            f"{where} is not a tf.train.Example with features. Read other kinds of record with a "
            "function of your own: --dataset=FILE.py:NAME."
        )
    return found


def _add(writer: ColumnWriter, name: str, value: Any, where: str) -> None:
    if isinstance(value, str):
        writer.add_texts(name, [value])
        return
    if name in writer.written and (first := writer.written[name]["shape"][1:]) != [*value.shape]:
        raise UsageError(
            f"{where}: {name} has shape {value.shape}, and the first example's is {tuple(first)}. "
            "Pad them in a function of your own: --dataset=FILE.py:NAME."
        )
    writer.add_rows(name, value[None])
