"""The default loss and metric: cross-entropy and accuracy, at each position of each output."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from trainer.base import bounds, keras_internals


class Head(NamedTuple):
    """An output of the model, with its labels: class numbers, or a probability for each class."""

    name: str  # empty for the only one
    logits: Any
    labels: tf.Tensor

    @property
    def metric_name(self) -> str:
        return f"{self.name}_accuracy" if self.name else "accuracy"

    @property
    def is_soft(self) -> bool:
        is_float = self.labels.dtype.is_floating
        return is_float and self.labels.shape.is_compatible_with(self.logits.shape)

    @property
    def fits(self) -> bool:
        """Whether there is a label for each row of logits."""
        if not tf.is_tensor(self.logits):
            return False
        return self.is_soft or self.logits.shape[:-1].is_compatible_with(self.labels.shape)

    @property
    def mask(self) -> tf.Tensor | None:
        """1 at each position that counts and 0 at padding. None if the output has no Keras mask."""
        mask = keras_internals.mask_of(self.logits)
        if mask is None:
            return None
        return spread(tf.cast(mask, self.logits.dtype), self.logits[..., 0])

    def cross_entropy(self, smoothing: float) -> tf.Tensor:
        logits = _two_or_more(self.logits)
        if self.is_soft:
            wanted = tf.cast(self.labels, logits.dtype)
            wanted = tf.concat([1 - wanted, wanted], -1) if wanted.shape[-1] == 1 else wanted
            losses = -tf.reduce_sum(wanted * tf.nn.log_softmax(logits), -1)
        elif logits.dtype == tf.float64:  # the fused op has no GPU kernel for it
            chosen = tf.one_hot(self._checked_labels(logits), logits.shape[-1], dtype=logits.dtype)
            losses = tf.reduce_logsumexp(logits, -1) - tf.reduce_sum(chosen * logits, -1)
        else:
            labels = self._checked_labels(logits)
            losses = tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits)
        if smoothing:
            uniform = -tf.reduce_mean(tf.nn.log_softmax(logits), axis=-1)
            losses += smoothing * (uniform - losses)
        return losses

    def correct(self) -> tf.Tensor:
        guesses = tf.argmax(_two_or_more(self.logits), axis=-1)
        # `==` would lose the rank where a layer has lost the number of rows, as a JaxLayer does.
        return tf.cast(tf.equal(guesses, classes_in(self.labels, self.is_soft)), self.logits.dtype)

    def mean_by_example(self, values: tf.Tensor) -> tf.Tensor:
        """The mean over each example's positions that are not padding."""
        axes, mask = list(range(1, values.shape.rank)), self.mask
        if mask is None:
            return tf.reduce_mean(values, axes) if axes else values
        return tf.math.divide_no_nan(tf.reduce_sum(values * mask, axes), tf.reduce_sum(mask, axes))

    def _checked_labels(self, logits: tf.Tensor) -> tf.Tensor:
        labels, classes = tf.cast(self.labels, tf.int64), logits.shape[-1]
        if self.labels.dtype.is_floating:  # a fraction is no class
            labels = tf.where(tf.cast(labels, self.labels.dtype) == self.labels, labels, -1)
        return tf.clip_by_value(labels, 0, classes - 1) if check_labels(labels, classes) else labels


def heads(model: keras.Layer, labels: Any, outputs: Any) -> list[Head]:
    """Labels go to the outputs of the same names or positions. One that is missing is None."""
    if isinstance(labels, tuple):
        flat = tf.nest.flatten(outputs)
        names = getattr(model, "output_names", None) or map(str, range(len(flat)))
        return [Head(*each) for each in zip(names, flat, labels, strict=False)]
    if not isinstance(labels, Mapping):
        return [Head("", outputs, labels)]
    if not isinstance(outputs, Mapping):
        names = getattr(model, "output_names", ())
        outputs = dict(zip(names, tf.nest.flatten(outputs), strict=False))
    return [Head(name, outputs.get(name), labels[name]) for name in sorted(labels)]


def scored_heads(model: keras.Layer, labels: Any, outputs: Any, classes: int | None) -> list[Head]:
    """Those that have an accuracy: logits with class numbers, or with probabilities of classes."""
    fitting = [h for h in heads(model, labels, outputs) if h.labels is not None and h.fits]
    return [head for head in fitting if head.labels.dtype.is_integer or (head.is_soft and classes)]


def check_labels(labels: tf.Tensor, classes: int) -> bool:
    return bounds.check(
        (labels < 0) | (labels >= classes),
        f"A label is not among the model's classes, which are 0 to {classes - 1}. Correct the "
        "labels, or give the model more logits. To leave a label out, compile the model with "
        "SparseCategoricalCrossentropy(ignore_class=...).",
    )


def classes_in(labels: tf.Tensor, soft: bool) -> tf.Tensor:
    """The class number at each position, or the most probable one."""
    if not soft:
        return tf.cast(labels, tf.int64)
    return tf.argmax(labels, -1) if labels.shape[-1] > 1 else tf.cast(labels[..., 0] > 0.5, "int64")


def spread(weights: tf.Tensor, values: tf.Tensor) -> tf.Tensor:
    """Weights for the first axes of `values`, repeated along the rest."""
    if weights.shape.rank == values.shape.rank + 1 and weights.shape[-1] == 1:
        weights = weights[..., 0]
    for _ in range(values.shape.rank - weights.shape.rank):
        weights = weights[..., None]
    return weights if weights.shape == values.shape else weights * tf.ones_like(values)


def _two_or_more(logits: tf.Tensor) -> tf.Tensor:
    """A single logit is that of class 1 against class 0."""
    return tf.concat([tf.zeros_like(logits), logits], -1) if logits.shape[-1] == 1 else logits
