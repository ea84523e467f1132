"""Variables that have a shape and take no memory, for a step that is traced and never run."""

import contextlib
import contextvars
import functools
import math
import mmap
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from trainer.base import internals

_SMALLEST = 1 << 12  # elements. A smaller variable may be a counter or a seed, and keeps its value.
_wanted = contextvars.ContextVar("blanks", default=False)


def are_wanted() -> bool:
    return _wanted.get()


@contextlib.contextmanager
def in_place_of_values() -> Iterator[None]:
    """Inside, `zeros` and `new_variables` take no memory, and a Hub model reads no weights."""
    token = _wanted.set(True)
    try:
        yield
    finally:
        _wanted.reset(token)


def new_variables() -> contextlib.AbstractContextManager[None]:
    """Inside this and `in_place_of_values`, every large variable of floats starts as `zeros`."""
    return tf.variable_creator_scope(_blank) if are_wanted() else contextlib.nullcontext()


def zeros(shape: Sequence[int], dtype: Any) -> tf.Tensor:
    """Inside `in_place_of_values`, they take no memory."""
    if not are_wanted() or math.prod(shape) < _SMALLEST:
        return tf.zeros(shape, dtype)
    kind = tf.as_dtype(dtype)
    pages = _untouched(math.prod(shape) * kind.size)
    return internals.borrowed(np.frombuffer(pages, kind.as_numpy_dtype).reshape(shape))


def _blank(create: Callable[..., tf.Variable], **options: Any) -> tf.Variable:
    value = options["initial_value"]
    value = value() if callable(value) else value
    is_array = isinstance(value, tf.Tensor | np.ndarray)
    if is_array and tf.as_dtype(value.dtype).is_floating and math.prod(value.shape) >= _SMALLEST:
        value = zeros(tuple(value.shape), value.dtype)
    return create(**options | {"initial_value": value})


@functools.cache
def _untouched(size: int) -> mmap.mmap:
    """The system gives a page memory only when it is written, and TensorFlow copies it first."""
    return mmap.mmap(-1, size, mmap.MAP_PRIVATE)
