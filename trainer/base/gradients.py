"""Arithmetic on gradients, dense or sparse."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import tensorflow as tf

Gradient: TypeAlias = tf.Tensor | tf.IndexedSlices


def add(parts: Sequence[Gradient]) -> Gradient:
    """The sum. Sparse parts stay sparse, with their repeated rows."""
    if len(parts) == 1:
        return parts[0]
    if isinstance(parts[0], tf.IndexedSlices):
        values = tf.concat([part.values for part in parts], 0)
        return tf.IndexedSlices(values, tf.concat([part.indices for part in parts], 0))
    return tf.add_n(parts)


def merge_rows(gradient: Gradient) -> Gradient:
    """Adds up repeated rows, which a norm or an optimizer would otherwise count apart."""
    if not isinstance(gradient, tf.IndexedSlices):
        return gradient
    rows, segments = tf.unique(gradient.indices, out_idx=tf.int64)
    count = tf.size(rows, out_type=tf.int64)
    return tf.IndexedSlices(tf.math.unsorted_segment_sum(gradient.values, segments, count), rows)


def dense(gradient: Gradient, shape: Any) -> tf.Tensor:
    if isinstance(gradient, tf.IndexedSlices):
        gradient = tf.math.unsorted_segment_sum(gradient.values, gradient.indices, shape[0])
    gradient.set_shape(shape)
    return gradient


def scaled(gradients: Mapping[str, Gradient], factor: tf.Tensor) -> dict[str, Gradient]:
    factors = {dtype: tf.cast(factor, dtype) for dtype in {g.dtype for g in gradients.values()}}

    def scale(gradient: Gradient) -> Gradient:
        if isinstance(gradient, tf.IndexedSlices):
            return tf.IndexedSlices(scale(gradient.values), gradient.indices)
        return gradient * factors[gradient.dtype]

    return {path: scale(gradient) for path, gradient in gradients.items()}


def unscaled(
    gradients: Mapping[str, Gradient], loss_scale: tf.Tensor | None
) -> dict[str, Gradient]:
    return dict(gradients) if loss_scale is None else scaled(gradients, 1 / loss_scale)


def plus_decay(gradient: Gradient, weight: tf.Variable, decay: float) -> Gradient:
    """A sparse gradient decays its own rows only."""
    if isinstance(gradient, tf.IndexedSlices):
        rows = gradient.indices
        return tf.IndexedSlices(gradient.values + decay * tf.gather(weight, rows), rows)
    return gradient + decay * weight


def magnitude(gradient: Gradient, squared: bool) -> tf.Tensor:
    """The sum of the values, or of their squares. Either is finite only if all values are."""
    values = gradient.values if isinstance(gradient, tf.IndexedSlices) else gradient
    return 2 * tf.nn.l2_loss(values) if squared else tf.reduce_sum(values)
