"""Makes whole arrays of rows of different lengths, and of batches, that a user's code gives."""

import functools
import pickle
import shutil
import tempfile
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from trainer.base.errors import UsageError
from trainer.data import Examples

from .. import sequences
from .cache import progress
from .columns import Mapped
from .parts import RawDataset, RawSplit
from .request import Layout

# Of batches that declare no end, and so may have none.
MOST_ROWS, _MOST_BYTES = 10_000_000, 8_000_000_000


class Shapes:
    """The shapes that one example has, in each array of some batches."""

    def __init__(self) -> None:
        self._kinds: dict[str, Any] = {}
        self._lengths: dict[str, set[int]] = {}

    def add(self, batch: Examples, name: str) -> None:
        arrays = sequences.named(batch)
        if len({array.shape[:1] for array in arrays.values()}) > 1 or not batch.arrays()[0].ndim:
            told = ", ".join(f"{key} {array.shape}" for key, array in arrays.items())
            raise UsageError(f"{name} gives {told}. Each array of a batch needs a row an example.")
        kinds = {
            key: (a.dtype.kind == "U" or a.dtype.str, a.ndim, a.shape[2:])
            for key, a in arrays.items()
        }
        self._kinds = self._kinds or kinds
        if kinds != self._kinds:
            told = ", ".join(f"{key} {a.dtype}{list(a.shape)}" for key, a in arrays.items())
            raise UsageError(
                f"{name} gives {told}, unlike its first batch. Keep shapes and types fixed; only "
                "the length of a sequence may differ."
            )
        for key, array in arrays.items():
            self._lengths.setdefault(key, set()).update(array.shape[1:2])

    def widths(self) -> dict[str, int]:
        """The longest length of all, for each array whose length differs."""
        varying = {key: max(found) for key, found in self._lengths.items() if len(found) > 1}
        return dict.fromkeys(varying, max(varying.values(), default=0))


def gathered(
    batches: Iterable[Examples], name: str, is_finite: bool = False
) -> tuple[Examples, dict[str, int]]:
    """All rows in temporary files, and the widths to which sequences were padded."""
    shapes, starts = Shapes(), [0]
    room = shutil.disk_usage(tempfile.gettempdir()).free // 2
    with tempfile.TemporaryFile() as file:
        for batch in progress(batches, "reading", unit=" batches"):
            shapes.add(batch, name)
            pickle.dump(tuple(batch), file)
            starts.append(starts[-1] + len(batch.arrays()[0]))
            if file.tell() > room:
                raise UsageError(f"{name} does not fit on the disk. Set TMPDIR, or shorten it.")
            if not is_finite and (starts[-1] > MOST_ROWS or file.tell() > _MOST_BYTES):
                raise UsageError(
                    f"{name} has not ended after {starts[-1]:,} examples. Give it an end; a "
                    "longer pipeline can declare its own with assert_cardinality."
                )
        if not starts[-1]:
            raise UsageError(f"{name} gives no examples. Make it yield at least one batch.")
        file.seek(0)
        widths, rows = shapes.widths(), None
        for start in starts[:-1]:
            batch = to_widths(Examples(*pickle.load(file)), widths)
            rows = rows or batch.map(functools.partial(scratch, rows=starts[-1]))
            for target, array in zip(rows.arrays(), batch.arrays(), strict=True):
                target[start : start + len(array)] = array
    assert rows
    return rows, widths


def scratch(like: np.ndarray, rows: int) -> Any:
    """An array for so many rows, which is in a temporary file unless it is text."""
    shape = (rows, *like.shape[1:])
    if like.dtype.kind in "OU":
        return np.empty(shape, object)
    with tempfile.TemporaryFile() as file:  # the map keeps it alive
        return np.memmap(file, like.dtype, "w+", shape=shape)


def padded(value: Any, name: str, length: int) -> Any:
    """Rows of different lengths as one array, with zeros up to `length`. All else is unchanged."""
    if isinstance(value, Mapping):
        return {key: padded(one, f"{name} ({key})", length) for key, one in value.items()}
    if hasattr(value, "row_splits"):  # a tf.RaggedTensor
        value = list(value.numpy())
    of_objects = getattr(value, "dtype", None) == np.dtype(object) and np.ndim(value) == 1
    if not (of_objects or isinstance(value, list | tuple)) or not all(map(_is_sequence, value)):
        return value
    if len(set(map(len, value))) < 2:
        return list(value) if of_objects else value
    rows = {n: _numbers(row, f"{name}[{n}]", length) for n, row in enumerate(value) if len(row)}
    first = next(iter(rows.values()))
    dtype = np.result_type(*{row.dtype for row in rows.values()})
    array = np.zeros((len(value), length, *first.shape[1:]), dtype)
    for number, row in rows.items():
        if row.shape[1:] != first.shape[1:]:
            raise UsageError(
                f"{name}[{number}] has shape {row.shape}, after a row of shape {first.shape}. "
                "Only the first axis of a sequence may differ."
            )
        array[number, : len(row)] = row
    return array


def alike(raw: RawDataset, length: int, names: Iterable[str] = ()) -> RawDataset:
    """The named arrays, and any that have this length in one split, get it in all."""
    found = (sequences.of_width(part.columns, length) for part in raw.parts.values())
    layout = {"padded": {"length": length, "arrays": sorted(names or set().union(*found))}}
    parts = {name: widened(part, layout) for name, part in raw.parts.items()}
    return replace(raw, parts=parts, layout=raw.layout | layout)


def lengths_in(layout: Layout) -> tuple[int, ...]:
    """As `Request.length_buckets`, to read more data as this was read."""
    return (layout["padded"]["length"],) if "padded" in layout else ()


def widths_in(layout: Layout) -> dict[str, int]:
    padding = layout.get("padded")
    return dict.fromkeys(padding["arrays"], padding["length"]) if padding else {}


def widened(part: RawSplit, layout: Layout) -> RawSplit:
    """For a split whose sequences are all shorter than the layout's."""
    return replace(part, **to_widths(part.columns, widths_in(layout))._asdict())


def to_widths(columns: Examples, widths: dict[str, int]) -> Examples:
    """Pads the named arrays or columns, which all have one width, with zeros or empty texts."""
    length = max(widths.values(), default=0)

    def pad(rows: np.ndarray) -> np.ndarray:
        shape = (len(rows), length, *rows.shape[2:])
        wide = np.full(shape, "" if rows.dtype.kind in "OU" else 0, rows.dtype)
        wide[:, : rows.shape[1]] = rows
        return wide

    def widen(column: Any) -> Any:
        if len(column.shape) < 2 or column.shape[1] >= length:
            return column
        return pad(column) if type(column) is np.ndarray else Mapped(column, pad)

    return sequences.changed(columns, widths, widen)


def _is_sequence(row: Any) -> bool:
    return isinstance(row, list | tuple | range) or len(getattr(row, "shape", ())) > 0


def _numbers(row: Any, name: str, length: int) -> np.ndarray:
    if len(row) > length:
        raise sequences.too_long(name, len(row), length)
    try:
        array = np.asarray(row)
    except ValueError:
        raise UsageError(f"{name} has items of different lengths. Pad those to one.") from None
    if array.dtype.kind not in "biuf":
        raise UsageError(
            f"{name} is not a sequence of numbers. Give token ids, or give one text an example "
            "and make the ids in the task's `encode`."
        )
    return array
