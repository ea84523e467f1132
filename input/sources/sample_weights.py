"""Checks sample weights, and makes floats of them."""

import numpy as np

from trainer.base.errors import UsageError
from trainer.data import Arrays

from .columns import Column, Mapped, blocks
from .request import listed


def check(weights: Arrays, labels: Arrays, rows: int, name: str) -> None:
    """Refuses weights that do not suit `rows` examples with these labels."""
    if not isinstance(weights, dict):
        if weights is not None:
            _check_column(weights, rows, name)
        return
    if not weights:
        raise UsageError(f"{name} is an empty dict. Give it an array, or leave the weights out.")
    for key, column in weights.items():
        if isinstance(labels, dict) and key not in labels:
            raise UsageError(
                f"{name} has {key!r}, and the labels have {listed(labels)}. Name each array of "
                "weights as its labels are named."
            )
        _check_column(column, rows, f"{name} ({key})")


def as_floats(column: Column) -> Column:
    if column.dtype.kind == "f":
        return column
    return Mapped(column, lambda rows: rows.astype(np.float32))


def _check_column(column: Column, rows: int, name: str) -> None:
    if column.dtype.kind not in "biuf":
        raise UsageError(f"{name} is not numbers. Give sample weights as floats.")
    if column.shape[:1] != (rows,) or 0 in column.shape[1:]:
        raise UsageError(
            f"{name} has shape {column.shape} for {rows:,} examples. Sample weights need one row "
            "an example."
        )
    for start, values in blocks(column):
        if (wrong := ~np.isfinite(values) | (values < 0)).any():
            row, *rest = np.argwhere(wrong)[0].tolist()
            raise UsageError(
                f"{name}{[start + row, *rest]} is {values[(row, *rest)]}. Sample weights must be "
                "finite and not negative; use 0 to leave something out."
            )
