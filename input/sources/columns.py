"""Arrays that stay on disk and are read by row.

They use `pread`, which needs no lock between threads and, unlike a memory map, leaves the pages
that it has touched out of the process's resident memory.
"""

import math
import os
import weakref
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from trainer.base.errors import UsageError


class Column(Protocol):
    """The part of a NumPy array that a split needs."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> np.dtype: ...

    def __getitem__(self, rows: np.ndarray, /) -> np.ndarray: ...


class OpenFile:
    """A file kept open, so that a run survives its being renamed or removed."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)

    def __reduce__(self) -> tuple[Any, ...]:
        return OpenFile, (self.path,)

    def read(self, offset: int, size: int) -> bytes:
        data = os.pread(self._descriptor, size, offset)
        if len(data) < size:
            rest = bytearray(size - len(data))
            self.read_into(memoryview(rest), offset + len(data))
            data += rest
        return data

    def read_into(self, buffer: memoryview, offset: int) -> None:
        while buffer:  # One call gives at most 2 GB.
            count = os.preadv(self._descriptor, [buffer], offset)
            if not count:
                raise UsageError(f"{self.path} got shorter while it was in use. Start again.")
            buffer, offset = buffer[count:], offset + count


class FileArray:
    """A C-ordered array at an offset in a file."""

    def __init__(self, path: Path, offset: int, shape: Sequence[int], dtype: Any) -> None:
        self._file, self._offset, self._stored = OpenFile(path), offset, np.dtype(dtype)
        self.shape = tuple(shape)
        self.dtype = self._stored.newbyteorder("=")
        self._row_bytes = math.prod(self.shape[1:]) * self._stored.itemsize

    def __getitem__(self, rows: np.ndarray) -> np.ndarray:
        if (span := _span(rows, self.shape[0])) is not None and len(span) > len(rows):
            return self[span][rows - span[0]]
        size, done = self._row_bytes, 0
        data = np.empty(len(rows) * size, np.uint8)
        view = data.data
        for start, count in _runs(rows, self.shape[0]):
            self._file.read_into(view[done : done + count * size], self._offset + start * size)
            done += count * size
        array = data.view(self._stored).reshape(len(rows), *self.shape[1:])
        return array.astype(self.dtype, copy=False)


class FileTexts:
    """Strings as UTF-8 in one file, with their int64 offsets in another."""

    dtype = np.dtype(object)

    def __init__(self, texts: Path, offsets: Path, rows: int) -> None:
        self._texts, self._offsets = OpenFile(texts), OpenFile(offsets)
        self.shape = (rows,)

    def __getitem__(self, rows: np.ndarray) -> np.ndarray:
        if (span := _span(rows, self.shape[0])) is not None:
            import pyarrow as pa

            ends = np.frombuffer(self._offsets.read(8 * span[0], 8 * len(span) + 8), np.int64)
            content = self._texts.read(ends[0], ends[-1] - ends[0])
            buffers = pa.py_buffer(ends - ends[0]), pa.py_buffer(content)
            every = pa.LargeStringArray.from_buffers(len(span), *buffers)
            return every.take(rows - span[0]).to_numpy(zero_copy_only=False, writable=True)
        texts: list[str] = []
        for start, count in _runs(rows, self.shape[0]):
            edges = memoryview(self._offsets.read(8 * start, 8 * count + 8)).cast("q").tolist()
            first = edges[0]
            data = self._texts.read(first, edges[-1] - first)
            texts += [data[edges[i] - first : edges[i + 1] - first].decode() for i in range(count)]
        return np.array(texts, object)


class Mapped:
    """A column seen through a function of some rows."""

    def __init__(self, column: Column, function: Callable[[np.ndarray], np.ndarray]) -> None:
        self._column, self._function = column, function
        none = function(column[np.arange(0)])
        self.shape, self.dtype = (column.shape[0], *none.shape[1:]), none.dtype

    def __getitem__(self, rows: np.ndarray) -> np.ndarray:
        return self._function(self._column[rows])


class Joined:
    """Columns end to end."""

    def __init__(self, columns: Sequence[Column]) -> None:
        self._columns = columns
        self._starts = np.cumsum([0, *(column.shape[0] for column in columns)])
        self.shape = (int(self._starts[-1]), *columns[0].shape[1:])
        self.dtype = columns[0].dtype

    def __getitem__(self, rows: np.ndarray) -> np.ndarray:
        out = np.empty((len(rows), *self.shape[1:]), self.dtype)
        owners = np.searchsorted(self._starts, rows, side="right") - 1
        for owner in np.unique(owners):
            own = owners == owner
            out[own] = self._columns[owner][rows[own] - self._starts[owner]]
        return out

    def locate(self, row: int) -> tuple[int, int]:
        """Which column holds a row, and where."""
        owner = int(np.searchsorted(self._starts, row, side="right")) - 1
        return owner, row - int(self._starts[owner])


def blocks(column: Column, block_bytes: int = 8 << 20) -> Iterator[tuple[int, np.ndarray]]:
    """A whole column in pieces, each with the number of its first row."""
    row_bytes = max(1, math.prod(column.shape[1:]) * column.dtype.itemsize)
    step = max(1, min(block_bytes // row_bytes, 1 << 16))
    for start in range(0, column.shape[0], step):
        yield start, column[np.arange(start, min(start + step, column.shape[0]))]


def whole(column: Column) -> np.ndarray:
    """A column that is known to be small, in memory."""
    return column[np.arange(column.shape[0])]


def _span(rows: np.ndarray, length: int) -> np.ndarray | None:
    """All rows from the lowest to the highest, if many lie so close that one read is quicker."""
    if len(rows) < 256 or rows.min() < 0 or rows.max() >= min(length, rows.min() + 2 * len(rows)):
        return None
    return np.arange(rows.min(), rows.max() + 1)


def _runs(rows: np.ndarray, length: int) -> Iterator[tuple[int, int]]:
    """Consecutive rows as (first, count), so that reading in order takes one call."""
    if not len(rows):
        return iter(())
    if rows.min() < 0 or rows.max() >= length:
        raise IndexError(f"rows {rows.min()} to {rows.max()} of {length}")
    starts = np.flatnonzero(np.concatenate([[True], np.diff(rows) != 1]))
    return zip(rows[starts].tolist(), np.diff(starts, append=len(rows)).tolist(), strict=True)
