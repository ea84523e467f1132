"""The ops by which a micro-batch takes its rows of a value, or meets the other micro-batches."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from trainer.engine.graph.row_rules import RowAxis
from trainer.global_batch import GlobalBatch


class Meeting(NamedTuple):
    """A place where the micro-batches need each other's rows."""

    kind: str  # "sum", "maximum", "minimum" or "gather"
    op: str  # the type of the op that needs it, or what the user called
    name: str  # that op's, with its layer
    size: int  # the bytes that each micro-batch adds


@dataclass(frozen=True)
class MicroBatch:
    batch: GlobalBatch
    number: tf.Tensor
    count: int  # of all micro-batches

    def own_rows(self, whole: tf.Tensor, rows: RowAxis) -> tf.Tensor:
        batch, length = self.batch, whole.shape[rows.axis] // rows.copies
        each = length // batch.size
        places = np.add.outer(np.arange(rows.copies) * length, np.arange(batch.rows * each)).ravel()
        return tf.gather(
            whole, tf.constant(places, tf.int64) + batch.start() * each, axis=rows.axis
        )

    def share_of(self, whole: tf.Tensor, exactly: bool) -> tf.Tensor:
        """A term whose sum over the micro-batches is this value, which all of them have."""
        if whole.dtype.is_floating and not exactly:
            return whole * (self.batch.rows / self.batch.size)
        return tf.where(self.number == 0, whole, tf.zeros((), whole.dtype))

    def gathered(self, own: tf.Tensor, rows: RowAxis) -> tf.Tensor:
        shape, batch = own.shape.as_list(), self.batch
        before = math.prod(shape[: rows.axis]) * rows.copies
        shape[rows.axis] = shape[rows.axis] // batch.rows * batch.size
        by_row = tf.transpose(tf.reshape(own, [before, batch.rows, -1]), [1, 0, 2])
        return tf.reshape(tf.transpose(batch.gather(by_row), [1, 0, 2]), shape)

    def extreme(self, op: tf.Operation, own: tf.Tensor) -> tf.Tensor:
        """What this Max, Min, Any or All gives for the global batch, from this one's input."""
        reduce, axes = getattr(tf, f"reduce_{op.type.lower()}"), tf.get_static_value(op.inputs[1])
        one_each = GlobalBatch(1, self.count, lambda: self.number, self.batch.add)
        best = reduce(own, axes, keepdims=True)
        if not own.dtype.is_floating:
            return tf.reshape(reduce(one_each.gather(best[None]), 0), op.outputs[0].shape)
        # As on one device, all the values that tie for it share its gradient.
        wide = tf.float64 if own.dtype == tf.float64 else tf.float32
        ties = tf.reduce_sum(tf.cast(tf.equal(own, best), wide), axes, keepdims=True)
        every, ties = tf.unstack(
            one_each.gather(tf.stack([tf.cast(best, wide), ties])[None]), axis=1
        )
        result = tf.stop_gradient(reduce(every, 0))
        wins = tf.equal(every, result) & tf.math.is_finite(every)
        ties, every = tf.stop_gradient(tf.where(wins, ties, 0)), tf.where(wins, every, 0)
        slope = tf.math.divide_no_nan(ties, tf.reduce_sum(ties, 0))
        result += tf.reduce_sum(slope * (every - tf.stop_gradient(every)), 0)
        return tf.reshape(tf.cast(result, own.dtype), op.outputs[0].shape)


def can_travel(tensor: tf.Tensor) -> bool:
    """Micro-batches exchange real numbers, in shapes that are known in advance."""
    dtype = tensor.dtype
    is_number = dtype.is_floating or dtype.is_integer or dtype.is_bool
    return is_number and tensor.shape.is_fully_defined()
