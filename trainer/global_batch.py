"""How a micro-batch sees the whole global batch: through sums over all micro-batches."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from trainer.base.errors import UsageError

Add = Callable[[tf.Tensor], tf.Tensor]  # gives the sum of a float tensor over all micro-batches


@dataclass
class GlobalBatch:
    rows: int  # of this micro-batch
    size: int
    start: Callable[[], Any] = lambda: 0  # gives its first row's position
    add: Add | None = None  # None if these rows are all
    is_used: bool = False

    @property
    def positions(self) -> tf.Tensor:
        self.is_used = True
        return tf.range(self.rows, dtype=tf.int64) + self.start()

    def sum(self, values: Any) -> tf.Tensor:
        values = self._by_row(values, "sum")
        values = tf.cast(values, tf.int64) if values.dtype.is_bool else values
        if self.add is None:
            return tf.reduce_sum(values, 0)
        return tf.cast(self.add(tf.reduce_sum(_summable(values), 0)), values.dtype)

    def gather(self, values: Any) -> tf.Tensor:
        values = self._by_row(values, "gather")
        if self.add is None:
            return values
        if values.dtype == tf.int64:  # in two halves, each of which a float holds exactly
            high, low = (self._gathered(half) for half in (values // 2**32, values % 2**32))
            return high * 2**32 + low
        return self._gathered(values)

    def _gathered(self, values: tf.Tensor) -> tf.Tensor:
        assert self.add
        padded = among_zeros(_summable(values), self.start(), self.size)
        return tf.cast(self.add(padded), values.dtype)

    def _by_row(self, values: Any, method: str) -> tf.Tensor:
        self.is_used, values = True, tf.convert_to_tensor(values)
        is_number = values.dtype.is_floating or values.dtype.is_integer or values.dtype.is_bool
        if not is_number or not values.shape.rank or values.shape[0] not in (None, self.rows):
            raise UsageError(
                f"batch.{method} was given {values.dtype.name} of shape {values.shape}, for "
                f"{self.rows} examples. Give it real numbers with a row an example."
            )
        if None in values.shape[1:]:
            raise UsageError(
                f"batch.{method} was given shape {values.shape}, and all micro-batches must give "
                "one shape that is known in advance. Fix it with tf.ensure_shape."
            )
        return (
            values if values.shape[0] else tf.ensure_shape(values, [self.rows, *values.shape[1:]])
        )


def among_zeros(value: tf.Tensor, start: Any, total: int) -> tf.Tensor:
    """Puts zeros around some rows, so that a sum puts all rows together."""
    count = value.shape[0]
    if count == total:
        return value
    own = tf.range(total, dtype=tf.int64) - start
    padded = tf.concat([value, tf.zeros_like(value[:1])], 0)
    return tf.gather(padded, tf.where((own >= 0) & (own < count), own, count))


def _summable(values: tf.Tensor) -> tf.Tensor:
    """In a type that every way of summing takes, on any device."""
    return tf.cast(
        values, tf.float32 if values.dtype.is_floating and values.dtype.size <= 4 else tf.float64
    )
