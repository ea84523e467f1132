"""Makes NumPy arrays of the inputs, labels and weights that a user's code gives."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from trainer.base.errors import UsageError
from trainer.data import Arrays


def arrays_of(value: Any, name: str, rows: int | None) -> Arrays:
    """An array, a dict of them or None. `rows` is the number of examples, if that is known."""
    if not isinstance(value, Mapping):
        refuse_several(value, name, rows)
        return None if value is None else _array(value, name)
    if not value:
        raise UsageError(f"{name} is an empty dict. Give it at least one array.")
    return {str(key): _array(one, f"{name} ({key})") for key, one in value.items()}


def count_rows(value: Any) -> int | None:
    if isinstance(value, Mapping):
        value = next(iter(value.values()), None)
    has_rows = isinstance(value, list | tuple) or len(getattr(value, "shape", ())) > 0
    return len(value) if has_rows else None


def refuse_several(value: Any, name: str, rows: int | None) -> None:
    """Refuses a list of whole arrays, as Keras takes for several inputs or outputs.

    A list with an array for each of `rows` examples is one array, if their shapes agree.
    """
    if not isinstance(value, list | tuple) or not all(getattr(v, "ndim", 0) for v in value):
        return
    shapes = {tuple(array.shape) for array in value}
    is_rows = len(shapes) == 1 and rows in (None, len(value))
    if len({shape[0] for shape in shapes}) == 1 and not is_rows:
        raise UsageError(
            f"{name} is a {type(value).__name__} of {len(value)} arrays of {len(value[0]):,} rows. "
            "Give several arrays as a dict, by the names of the model's inputs or outputs, and one "
            "array with a row an example."
        )


def check_named_labels(labels: Arrays, name: str) -> None:
    for key, array in labels.items() if isinstance(labels, dict) else ():
        if array.dtype.kind not in "biuf":
            raise UsageError(
                f"{name} ({key}) is not numbers, and the labels in a dict stay as they are. "
                "Number the classes from 0."
            )


def _array(value: Any, name: str) -> np.ndarray:
    if isinstance(value, list | tuple) and value and isinstance(value[0], str):
        array = np.array(value, object)  # NumPy would pad each text to the longest.
    else:
        try:
            array = np.asarray(value)
        except ValueError:
            raise _ragged(name) from None
    if array.ndim == 0 or array.dtype.kind not in "biufUSO":
        raise UsageError(f"{name} is a {type(value).__name__}, not an array with a row an example.")
    if array.dtype.kind == "O":
        for index, item in enumerate(array.flat):
            if isinstance(item, list | np.ndarray) and _differ(array):
                raise _ragged(name)
            if not isinstance(item, str):
                raise UsageError(
                    f"{name}[{index}] is {item!r:.40}, in an array of objects that must all be "
                    "text. Convert numbers with .astype('float32'), and fill in missing text."
                )
    return array


def _differ(rows: np.ndarray) -> bool:
    return len({len(row) for row in rows.flat if isinstance(row, list | np.ndarray)}) > 1


def _ragged(name: str) -> UsageError:
    return UsageError(
        f"{name} has rows of different lengths. Pad them to one, or pass --length_buckets."
    )
