"""Makes NumPy arrays of the inputs, labels and weights that a user's code gives."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from trainer import structures
from trainer.base.errors import UsageError
from trainer.data import Arrays, Examples


def arrays_of(value: Any, name: str, rows: int | None, convert: Any = None) -> Arrays:
    """An array, a dict of them or None. `rows` is the number of examples, if that is known."""
    convert = convert or _array
    if _are_several(value, rows):
        value = structures.by_position(value)
    value = structures.with_parts_apart(value)
    if not isinstance(value, Mapping):
        return None if value is None else convert(value, name)
    if not value:
        raise UsageError(f"{name} is an empty dict. Give it at least one array.")
    if inner := [key for key, one in value.items() if _are_several(one, rows)]:
        raise UsageError(f"{name} ({inner[0]}) is several arrays. Give one flat list or dict.")
    return {str(key): convert(one, f"{name} ({key})") for key, one in value.items()}


def examples_of(batch: Any, name: str, rows: int | None) -> Examples:
    """A copy of what a generator or a pipeline gave as one batch, of `rows` examples if known."""
    is_set = isinstance(batch, tuple) and len(batch) in (1, 2, 3)
    if isinstance(batch, list) and len(batch) in (2, 3):  # unless it is that many rows
        is_set = len(batch) != rows or len({getattr(item, "shape", 0) for item in batch}) > 1
    if isinstance(batch, tuple) and not is_set:
        raise UsageError(f"{name} is a tuple of {len(batch)}. Give x, (x, y) or (x, y, weights).")
    given = Examples(*batch) if is_set else Examples(batch)
    if given.inputs is None:
        raise UsageError(f"{name} has None for its inputs. Yield (inputs, labels).")
    rows = rows_in(given.inputs, given.labels, name) if rows is None else rows
    fields = given._asdict().items()
    return Examples(*(arrays_of(v, f"{name}: `{key}`", rows, _copied) for key, v in fields))


def count_rows(value: Any) -> int | None:
    if isinstance(value, Mapping):
        value = next(iter(value.values()), None)
    has_rows = isinstance(value, list | tuple) or len(getattr(value, "shape", ())) > 0
    return len(value) if has_rows else None


def rows_in(inputs: Any, labels: Any, name: str) -> int | None:
    """The number of examples, as far as the labels show it. Either may be several arrays."""
    if not _are_several(labels, 0):
        return count_rows(labels)
    if not _are_several(inputs, 0):
        return count_rows(inputs)
    lengths = {len(array) for array in (*inputs, *labels)}
    if len(inputs) != len(labels) or any(
        len({a.shape for a in own}) > 1 for own in (inputs, labels)
    ):
        return lengths.pop()
    if len(lengths) == 1 and len(inputs) < min(lengths):
        raise UsageError(
            f"{name} and its labels are lists of {len(inputs)} arrays, which may be that many "
            "examples, or several inputs and outputs. Join examples with np.stack, or give dicts."
        )
    return len(labels)


def _are_several(value: Any, rows: int | None) -> bool:
    """Whether it is a list of whole arrays, as Keras takes for several inputs or outputs.

    A list with an array for each of `rows` examples is one array, if their shapes agree.
    """
    if not isinstance(value, list | tuple) or not value:
        return False
    if rows == 0 and isinstance(value, tuple):  # from a pipeline, whose arrays may have any shape
        return all(isinstance(one, structures.Parts) or hasattr(one, "shape") for one in value)
    if not all(getattr(one, "ndim", 0) for one in value):
        return False
    shapes = {tuple(array.shape) for array in value}
    is_rows = len(shapes) == 1 and rows in (None, len(value))
    return len({shape[0] for shape in shapes}) == 1 and not is_rows


def _copied(value: Any, name: str) -> np.ndarray:
    """A generator may reuse its buffer. It may also give bytes, for a task's `encode`."""
    try:
        array = np.array(value)
    except ValueError:
        array = np.array(None)
    is_text = array.dtype == object and all(isinstance(item, str | bytes) for item in array.flat)
    if array.dtype.kind in "OmM" and not is_text:
        raise UsageError(
            f"{name} is a {type(value).__name__} that makes no array of numbers or of text. Give "
            "rows of one shape, and several arrays as a flat list or dict."
        )
    return array


def _array(value: Any, name: str) -> np.ndarray:
    ragged = f"{name} has rows of different lengths. Pad them to one, or pass --length_buckets."
    is_text = isinstance(value, list | tuple) and value and isinstance(value[0], str)
    try:
        array = np.asarray(value, object if is_text else None)  # or each text would be padded
    except ValueError:
        raise UsageError(ragged) from None
    if array.ndim == 0 or array.dtype.kind not in "biufUSO":
        raise UsageError(f"{name} is a {type(value).__name__}, not an array with a row an example.")
    for index, item in enumerate(array.flat if array.dtype.kind == "O" else ()):
        if isinstance(item, str):
            continue
        lengths = {len(row) for row in array.flat if isinstance(row, list | np.ndarray)}
        if isinstance(item, list | np.ndarray) and len(lengths) > 1:
            raise UsageError(ragged)
        raise UsageError(
            f"{name}[{index}] is {item!r:.40}, in an array of objects that must all be text. "
            "Convert numbers with .astype('float32'), and fill in missing text."
        )
    return array
