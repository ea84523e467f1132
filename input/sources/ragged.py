"""Makes whole arrays of rows of different lengths, and of batches, that a user's code gives."""

import pickle
import shutil
import tempfile
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from trainer.base.errors import UsageError
from trainer.data import Examples

from .. import sequences
from .cache import progress
from .columns import Mapped
from .parts import Cut, RawDataset, RawSplit
from .request import Layout

# Of batches that declare no end, and so may have none.
MOST_ROWS, _MOST_BYTES = 10_000_000, 8_000_000_000


class Shapes:
    """The shapes that one example has, in each array of some batches."""

    def __init__(self) -> None:
        self._kinds: dict[str, Any] = {}
        self._sizes: dict[str, list[set[int]]] = {}  # along each axis of an example

    def add(self, batch: Examples, name: str) -> None:
        arrays = sequences.named(batch)
        if len({array.shape[:1] for array in arrays.values()}) > 1 or not batch.arrays()[0].ndim:
            told = ", ".join(f"{key} {array.shape}" for key, array in arrays.items())
            raise UsageError(f"{name} gives {told}. Each array of a batch needs a row an example.")
        kinds = {key: (a.dtype.kind == "U" or a.dtype.str, a.ndim) for key, a in arrays.items()}
        self._kinds = self._kinds or kinds
        if kinds != self._kinds:
            told = ", ".join(f"{key} {a.dtype}{list(a.shape)}" for key, a in arrays.items())
            raise UsageError(
                f"{name} gives {told}, unlike its first batch. Keep each array's type and number "
                "of axes fixed."
            )
        for key, array in arrays.items():
            axes = self._sizes.setdefault(key, [set() for _ in array.shape[1:]])
            for sizes, size in zip(axes, array.shape[1:], strict=True):
                sizes.add(size)

    def open_axes(self, *others: "Shapes") -> dict[str, list[int]]:
        """For each array whose size differs, here or from those `others`, along which axes."""
        found = {}
        for key, own in self._sizes.items():
            axes = zip(own, *(each._sizes.get(key, own) for each in others), strict=False)
            found[key] = [axis for axis, sizes in enumerate(axes) if len(set().union(*sizes)) > 1]
        return {key: axes for key, axes in found.items() if axes}

    def every_axis(self) -> dict[str, list[int]]:
        return {key: list(range(len(axes))) for key, axes in self._sizes.items()}

    def largest(self) -> dict[str, tuple[int, ...]]:
        return {key: tuple(map(max, axes)) for key, axes in self._sizes.items()}

    def widths(self, name: str) -> dict[str, int]:
        """The longest length of all, for each array whose length differs."""
        if others := [key for key, axes in self.open_axes().items() if axes != [0]]:
            raise UsageError(
                f"The {others[0]} of {name} differ along another axis than an example's first, and "
                "only that one is padded. Give them one size, or have a pipeline make the batches."
            )
        varying = {key: self.largest()[key][0] for key in self.open_axes()}
        return dict.fromkeys(varying, max(varying.values(), default=0))


class Gathered(NamedTuple):
    rows: Examples  # in temporary files, padded with zeros
    shapes: Shapes
    cuts: list[Cut]  # of each batch


def gathered(
    batches: Iterable[Examples], name: str, is_finite: bool = False, one_width: bool = False
) -> Gathered:
    """With `one_width`, all arrays of sequences get the length of the longest of any."""
    shapes, cuts, count = Shapes(), list[Cut](), 0
    room = shutil.disk_usage(tempfile.gettempdir()).free // 2
    with tempfile.TemporaryFile() as file:
        for batch in progress(batches, "reading", unit=" batches"):
            shapes.add(batch, name)
            pickle.dump(tuple(batch), file)
            own = {key: array.shape[1:] for key, array in sequences.named(batch).items()}
            cuts.append(Cut(range(count, count := count + len(batch.arrays()[0])), own))
            if file.tell() > room:
                raise UsageError(f"{name} does not fit on the disk. Set TMPDIR, or shorten it.")
            if not is_finite and (count > MOST_ROWS or file.tell() > _MOST_BYTES):
                raise UsageError(
                    f"{name} has not ended after {count:,} examples. Give it an end; a "
                    "longer pipeline can declare its own with assert_cardinality."
                )
        if not count:
            raise UsageError(f"{name} gives no examples. Make it yield at least one batch.")
        file.seek(0)
        sizes, rows = shapes.largest(), None
        for key, width in shapes.widths(name).items() if one_width else ():
            sizes[key] = (width, *sizes[key][1:])
        for cut in cuts:
            batch = Examples(*pickle.load(file))
            rows = rows or sequences.mapped(batch, lambda key, a: scratch(a, count, sizes[key]))
            for target, array in zip(rows.arrays(), batch.arrays(), strict=True):
                target[slice(cut.rows.start, cut.rows.stop), *map(slice, array.shape[1:])] = array
    assert rows
    return Gathered(rows, shapes, cuts)


def scratch(like: np.ndarray, rows: int, sizes: tuple[int, ...] | None = None) -> Any:
    """An array for so many rows, which is in a temporary file unless it is text."""
    shape = (rows, *(sizes or like.shape[1:]))
    if like.dtype.kind in "OU":
        return np.full(shape, "", object)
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
