"""Pads sequences that a user's code gives as rows of different lengths."""

import functools
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from trainer.base.errors import UsageError
from trainer.data import Examples

from .. import sequences
from .columns import Mapped
from .parts import Part, RawDataset
from .request import Layout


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


def alike(raw: RawDataset, length: int) -> RawDataset:
    """An array that has this length in one split gets it in all, and the layout says so."""
    found = (sequences.of_width(_columns(part), length) for part in raw.parts.values())
    layout = {"padded": {"length": length, "arrays": sorted(set().union(*found))}}
    parts = {name: widened(part, layout) for name, part in raw.parts.items()}
    return replace(raw, parts=parts, layout=raw.layout | layout)


def lengths_in(layout: Layout) -> tuple[int, ...]:
    """As `Request.length_buckets`, to read more data as this was read."""
    return (layout["padded"]["length"],) if "padded" in layout else ()


def widened(part: Part, layout: Layout) -> Part:
    """For a split whose sequences happen to have one length, which is shorter than the layout's."""
    if "padded" not in layout:
        return part
    length, names = layout["padded"]["length"], layout["padded"]["arrays"]

    def widen(column: Any) -> Any:
        is_short = len(column.shape) > 1 and column.shape[1] < length and column.dtype != object
        return Mapped(column, functools.partial(_with_zeros, length)) if is_short else column

    return replace(part, **sequences.changed(_columns(part), names, widen)._asdict())


def _columns(part: Part) -> Examples:
    return Examples(part.inputs, part.labels, part.weights)


def _with_zeros(length: int, rows: np.ndarray) -> np.ndarray:
    return np.pad(rows, [(0, 0), (0, length - rows.shape[1]), *[(0, 0)] * (rows.ndim - 2)])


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
