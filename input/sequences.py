"""Which arrays of some examples are padded sequences, and how long each example's are."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np

from trainer.base.errors import UsageError
from trainer.data import Examples


def named(examples: Examples) -> dict[str, Any]:
    """Each array under a name such as `labels` or `inputs (words)`."""
    found = {}
    for field, arrays in examples._asdict().items():
        for key, array in arrays.items() if isinstance(arrays, dict) else [(None, arrays)]:
            if array is not None:
                found[name_of(field, key)] = array
    return found


def mapped(examples: Examples, change: Callable[[str, Any], Any]) -> Examples:
    """With `change` applied to each array and its name."""

    def of(field: str, key: str | None, arrays: Any) -> Any:
        if isinstance(arrays, dict):
            return {key: of(field, key, array) for key, array in arrays.items()}
        return None if arrays is None else change(name_of(field, key), arrays)

    return Examples(*(of(field, None, arrays) for field, arrays in examples._asdict().items()))


def changed(examples: Examples, names: Collection[str], change: Callable[[Any], Any]) -> Examples:
    """With `change` applied to the arrays of these names."""
    return mapped(examples, lambda name, array: change(array) if name in names else array)


def left_open(shapes: Examples, axes: Mapping[str, Collection[int]]) -> Examples:
    """The shapes of one example, with None along these axes of the named arrays."""

    def opened(name: str, shape: Any) -> tuple[int | None, ...]:
        return tuple(None if n in axes.get(name, ()) else size for n, size in enumerate(shape))

    return mapped(shapes, opened)


def width_of(examples: Examples, last_bucket: int) -> int | None:
    """The padded length: the last bucket's if an input has it, and else the widest input's."""
    widths = {array.shape[1] for array in Examples(examples.inputs).arrays() if array.ndim > 1}
    return last_bucket if last_bucket in widths else max(widths, default=None)


def of_width(examples: Examples, width: int | None) -> list[str]:
    """The names of the sequences, which are the arrays with so many positions an example."""
    return [name for name, array in named(examples).items() if array.shape[1:2] == (width,)]


def lengths(name: str, array: np.ndarray) -> np.ndarray:
    """Each row's length without its padding: zeros at its end, or negative integer labels."""
    is_tags = name.startswith("labels") and array.dtype.kind == "i"
    real: Any = (array > 0 if is_tags else array.astype(bool)).reshape(*array.shape[:2], -1).any(2)
    return np.where(real.any(1), array.shape[1] - real[:, ::-1].argmax(1), 0)


def too_long(name: str, length: int, last_bucket: int) -> UsageError:
    return UsageError(
        f"{name} has length {length:,}, and the last of --length_buckets is {last_bucket:,}. Add a "
        "longer bucket, or shorten the sequences yourself. Only zeros at the end count as padding."
    )


def name_of(field: str, key: str | None) -> str:
    return field if key is None else f"{field} ({key})"
