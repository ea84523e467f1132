"""Makes the loss of an evaluation batch stand for that of the whole split.

The mean of the batches' losses, weighted by their rows, then does not depend on their size.
"""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import tensorflow as tf

from trainer.base import keras_internals


class Term(NamedTuple):
    """A loss that is one number for all the rows, and may be their mean or their sum."""

    source: str  # in words
    value: tf.Tensor
    holds_others: bool  # whether the terms before it are part of it


@dataclass
class LossNormalizer:
    """Some rows of a split. It notes what it was asked while the loss is made.

    With no `batch_size` the rows are a training batch, whose loss it leaves as it is.
    """

    rows: int
    batch_size: int | None = None  # of training, over which a term that is a sum runs
    # For each weighted mean in turn, the split's weight an example. None if these rows are all.
    mean_weights: tf.Tensor | None = None
    sums: Collection[int] = ()  # the numbers of the terms that are sums
    weights: list[tf.Tensor] = field(default_factory=list)  # of these rows, for each weighted mean
    unreduced: list[tf.Tensor] = field(default_factory=list)  # Keras's losses, for each row
    terms: list[Term] = field(default_factory=list)

    def mean_weight(self, weight: tf.Tensor) -> tf.Tensor:
        """What an example of the whole weighs on average, given what these rows weigh together."""
        self.weights.append(tf.stop_gradient(weight))
        if self.mean_weights is None:
            return self.weights[-1] / self.rows
        return tf.cast(self.mean_weights[len(self.weights) - 1], weight.dtype)

    def term(self, source: str, value: tf.Tensor, holds_others: bool = False) -> tf.Tensor:
        """As Keras does, the caller adds up a term that is not a scalar."""
        self.terms.append(Term(source, value, holds_others))
        return self._summed(value) if len(self.terms) - 1 in self.sums else value

    def keras_loss(
        self, reduced: tf.Tensor, values: Any, sample_weight: Any, mask: Any, reduction: str | None
    ) -> tf.Tensor:
        """`reduced` is what a Keras loss made of these rows' `values`."""
        if reduction in (None, "none") or not self.batch_size:
            return reduced
        if not len(values.shape):
            return self.term("a loss that gives one number for the batch", reduced)
        self.unreduced.append(values)
        if reduction == "sum":
            return self._summed(reduced)
        if reduction == "mean_with_sample_weight" and not (sample_weight is None and mask is None):
            weight = keras_internals.total_weight(sample_weight, mask, reduced.dtype)
        elif mask is not None:
            weight = tf.reduce_sum(tf.cast(mask, reduced.dtype))
        else:
            return reduced
        return reduced * tf.math.divide_no_nan(weight / self.rows, self.mean_weight(weight))

    def _summed(self, value: tf.Tensor) -> tf.Tensor:
        assert self.batch_size
        wide = value if value.dtype == tf.float64 else tf.cast(value, tf.float32)
        return wide * (self.batch_size / self.rows)
