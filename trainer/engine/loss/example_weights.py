"""Sample weights and class weights, which multiply each example's loss as they do in Keras."""

from collections.abc import Mapping
from typing import Any

import keras
import tensorflow as tf

from trainer import classification
from trainer.base import bounds
from trainer.base.errors import UsageError, suggest
from trainer.data import DataSpec
from trainer.task import Batch

_NO_CLASSES = (
    "--class_weight needs one array of labels that are classes, and these are not. "
    "Give the data sample weights, as (x, y, w), in its place."
)


def by_class_number(given: Mapping[str, float], spec: DataSpec) -> dict[int, float]:
    """Reads --class_weight. A class's name comes before its number."""
    if not given:
        return {}
    if spec.label_shape is None or isinstance(spec.label_shape, Mapping):
        raise UsageError(_NO_CLASSES)
    found = {}
    for name, weight in given.items():
        if name in spec.class_names:
            number = spec.class_names.index(name)
        elif (
            name.isdecimal()
            and int(name) < (spec.num_classes or 1 << 20)
            and not _numbered_by_value(spec)
        ):
            number = int(name)
        else:
            hint = suggest(name, spec.class_names) if spec.class_names else "Give its number."
            raise UsageError(f"--class_weight: the data has no class {name!r}. {hint}")
        if number in found:
            raise UsageError(f"--class_weight names class {number} twice. Name it once.")
        found[number] = weight
    return found


def of(batch: Batch, spec: DataSpec, class_weights: Mapping[int, float]) -> Any:
    """The batch's sample weights, in training times its labels' class weights. None if neither."""
    if not class_weights or not batch.training:
        return batch.sample_weights
    labels = batch.labels
    soft = labels.shape.rank > len(spec.label_shape or ()) + 1
    if labels.dtype.is_floating and not soft:  # Keras's users give classes as floats, too
        soft = labels.shape.rank > 1 and labels.shape[-1] > 1
        off = tf.reduce_sum(labels, -1) - 1 if soft else labels - tf.round(labels)
        bounds.check(tf.abs(off) > 1e-3, _NO_CLASSES)
        bounds.check(labels < 0, _NO_CLASSES)
    classes, last = classification.classes_in(labels, soft), max(class_weights) + 1
    table = tf.constant([class_weights.get(n, 1.0) for n in range(last + 1)], keras.config.floatx())
    weights = tf.gather(
        table, tf.where((classes < 0) | (classes > last), tf.cast(last, tf.int64), classes)
    )
    if weights.shape.rank > 2 and weights.shape[-1] == 1:
        weights = weights[..., 0]
    if batch.sample_weights is None:
        return weights
    return weights * for_values(batch.sample_weights, weights)


def fit(weights: tf.Tensor, values: tf.Tensor) -> bool:
    """Whether there is a weight for each value, or for each along the first axes."""
    shape = weights.shape
    if shape.rank == values.shape.rank + 1 and shape[-1] == 1:
        shape = shape[:-1]
    pairs = zip(shape, values.shape, strict=False)
    return 0 < shape.rank <= values.shape.rank and all(
        a in (b, 1, None) or b is None for a, b in pairs
    )


def for_values(weights: Any, values: tf.Tensor) -> tf.Tensor:
    if isinstance(weights, Mapping):
        raise UsageError(
            "The sample weights are a dict, and there is one loss. Give one array of weights, or "
            "compile the model with a loss for each output."
        )
    if not fit(weights, values):
        raise UsageError(
            f"The sample or class weights have shape {weights.shape}, and the loss {values.shape}. "
            "Give one weight an example, or have the task's `loss` return a value and a weight "
            "for each position."
        )
    return classification.spread(tf.cast(weights, values.dtype), values)


def check_for_keras(weights: tf.Tensor, values: tf.Tensor) -> None:
    """Keras lines a vector of weights up with the last axis, if their lengths happen to agree."""
    if weights.shape.rank == 1 < len(values.shape) and values.shape[-1] == weights.shape[0] != 1:
        raise UsageError(
            f"The sample weights are one an example, and the loss has shape {values.shape}, so "
            "Keras would apply them along its last axis. Give them the shape (N, 1), with a "
            "further 1 for each further axis of the loss."
        )


def _numbered_by_value(spec: DataSpec) -> bool:
    """Whether the classes' names are numbers, so that a position could be mistaken for one."""
    return "value" in spec.labels_given_as
