"""Checks whole arrays of inputs, labels and sample weights, and makes a part of them."""

import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from trainer.base.errors import UsageError
from trainer.data import Arrays, Examples, map_arrays

from .cache import cached
from .columns import Column, Mapped, blocks
from .parts import RawSplit
from .request import listed

# Past this many values, the search for NaNs is remembered and not repeated at each start.
_QUICK_SCAN = 1 << 24


def make_part(columns: Examples, names: Sequence[str], files: Sequence[Path] = ()) -> RawSplit:
    """`names` are those of the inputs, the labels and the weights, for messages."""
    checked = _by_name(columns.inputs, names[0]) | _by_name(columns.labels, names[1])
    lengths = {name: column.shape[0] for name, column in checked.items()}
    if len(set(lengths.values())) > 1:
        told = " and ".join(f"{name} has {length:,} rows" for name, length in lengths.items())
        raise UsageError(f"{told}. Each needs one row an example.")
    for name, column in checked.items():
        _check_values(column, name, files)
    check_weights(columns.weights, columns.labels, min(lengths.values()), names[2])
    return RawSplit(
        map_arrays(as_text, columns.inputs),
        map_arrays(as_text, columns.labels),
        lambda row: f"{names[0] if columns.labels is None else names[1]}[{row}]",
        weights=map_arrays(_as_floats, columns.weights),
    )


def check_weights(weights: Arrays, labels: Arrays, rows: int, name: str) -> None:
    """Refuses sample weights that do not suit `rows` examples with these labels."""
    if isinstance(weights, dict) and not weights:
        raise UsageError(f"{name} is an empty dict. Give it an array, or leave the weights out.")
    for key in weights if isinstance(weights, dict) and isinstance(labels, dict) else ():
        if key not in labels:
            raise UsageError(
                f"{name} has {key!r}, and the labels have {listed(labels)}. Name each array of "
                "weights as its labels are named."
            )
    for own, column in _by_name(weights, name).items():
        if column.dtype.kind not in "biuf":
            raise UsageError(f"{own} is not numbers. Give sample weights as floats.")
        if column.shape[:1] != (rows,) or 0 in column.shape[1:]:
            raise UsageError(
                f"{own} has shape {column.shape} for {rows:,} examples. Sample weights need one "
                "row an example."
            )
        rule = "Sample weights must be finite and not negative; use 0 to leave something out."
        _require(lambda values: np.isfinite(values) & (values >= 0), column, own, rule)


def check_named_labels(labels: Arrays, name: str) -> None:
    for key, array in labels.items() if isinstance(labels, dict) else ():
        if array.dtype.kind not in "biuf":
            raise UsageError(
                f"{name} ({key}) is not numbers, and the labels in a dict stay as they are. "
                "Number the classes from 0."
            )


def as_text(column: Column) -> Column:
    """NumPy's strings of a fixed width become Python's."""
    return Mapped(column, _decoded) if column.dtype.kind in "US" else column


def _decoded(rows: np.ndarray) -> np.ndarray:
    try:
        return (np.char.decode(rows, "utf-8") if rows.dtype.kind == "S" else rows).astype(object)
    except UnicodeDecodeError as error:
        raise UsageError(
            f"The bytes {error.object[:40]!r} are not UTF-8 text. Save the array with dtype=str."
        ) from None


def _as_floats(column: Column) -> Column:
    return column if column.dtype.kind == "f" else Mapped(column, lambda rows: rows.astype("f4"))


def _by_name(columns: Arrays, name: str) -> dict[str, Column]:
    if isinstance(columns, dict):
        return {f"{name} ({key})": column for key, column in columns.items()}
    return {} if columns is None else {name: columns}


def _check_values(column: Column, name: str, files: Sequence[Path]) -> None:
    def scan(_: Path | None = None) -> dict[str, Any]:
        _require(np.isfinite, column, name, "Fill in or remove the values that are not finite.")
        return {}

    if not (size := math.prod(column.shape)):
        raise UsageError(f"{name} is empty: its shape is {column.shape}. Fill or remove it.")
    if column.dtype.kind == "f" and files and size > _QUICK_SCAN:
        cached("finite", files, name, scan)
    elif column.dtype.kind == "f":
        scan()


def _require(is_right: Callable[[np.ndarray], Any], column: Column, name: str, rule: str) -> None:
    for start, values in blocks(column):
        if not is_right(values).all():
            row, *rest = np.argwhere(~is_right(values))[0].tolist()
            raise UsageError(f"{name}{[start + row, *rest]} is {values[(row, *rest)]}. {rule}")
