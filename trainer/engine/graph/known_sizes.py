"""The sizes in a shape that the graph computes, where others in it are open until it runs."""

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

_FOLDED: dict[str, Callable[..., Any]] = {
    "Cast": lambda sizes: sizes,
    "ConcatV2": lambda *given: np.concatenate(given[:-1]),
    "GatherV2": lambda sizes, places, axis: sizes[places.astype(int)],
    "Identity": lambda sizes: sizes,
    "Mul": np.multiply,
    "Pack": lambda *sizes: np.array(sizes),
    "Prod": lambda sizes, axes: np.prod(sizes),
    "StridedSlice": lambda sizes, begin, *_: sizes[int(begin[0])],  # if that gives one size
    "Sub": np.subtract,
}


def of(shape: tf.Tensor) -> list[int | None]:
    """TensorFlow's own inference loses them in `tensordot`, and so in `Dense` on sequences."""
    return [int(size) if size >= 0 else None for size in _folded(shape)]


def _folded(tensor: tf.Tensor) -> np.ndarray:
    """NaN stands for a size that is open."""
    op, unknown = tensor.op, np.full(tensor.shape, np.nan)
    if (value := tf.get_static_value(tensor)) is not None:
        return np.asarray(value, float)
    if op.type == "Shape" and op.inputs[0].shape.rank is not None:
        return np.array(op.inputs[0].shape.as_list(), float)
    are_sizes = all(t.shape.is_fully_defined() and t.shape.rank <= 1 for t in op.inputs)
    if op.type not in _FOLDED or not are_sizes:
        return unknown
    inputs = list(map(_folded, op.inputs))
    if op.type in ("GatherV2", "StridedSlice") and np.isnan(inputs[1]).any():
        return unknown
    found = np.asarray(_FOLDED[op.type](*inputs))
    return found if found.shape == unknown.shape else unknown
