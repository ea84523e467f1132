"""Gives Keras's losses and metrics the labels and the weights in the form that they take."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import keras
import tensorflow as tf

from trainer import classification
from trainer.base import keras_internals
from trainer.data import DataSpec
from trainer.engine.loss import compile_settings

_BY_SHAPE = ("crossentropy", "ce")  # for these, Keras picks one of its three


def for_keras(model: keras.Layer, spec: DataSpec, labels: Any, outputs: Any, trains: bool) -> Any:
    """`trains` says whether Keras has the loss, and not only the metrics."""
    if not tf.is_tensor(labels) or not labels.dtype.is_integer:
        return labels
    width = outputs.shape[-1] if tf.is_tensor(outputs) and outputs.shape.rank else 0
    takes = takes_of(model, width)
    if takes == "one_hot" and labels.shape == outputs.shape[:-1]:
        classes = as_columns(spec, labels, width) if trains else labels
        if trains:
            classification.check_labels(tf.cast(classes, tf.int64), width)
        return tf.one_hot(classes, width, dtype=keras.config.floatx())
    if labels.shape.rank != 1:
        return labels
    # Any other loss has trained the model on class numbers, whatever the values were.
    if not trains or (takes == "chances" and spec.num_classes == 2):
        kept = tuple(look for look in spec.labels_given_as if look != "value")
        spec = dataclasses.replace(spec, labels_given_as=kept)
    labels = compile_settings.labels_as_given(model, spec, labels, outputs)
    return tf.cast(labels, keras.config.floatx()) if "float" in spec.labels_given_as else labels


def are_one_hot(model: keras.Layer, labels: Any, outputs: Any) -> bool:
    """Their type does not tell: integers may as well be a class for each position."""
    alike = tf.is_tensor(labels) and tf.is_tensor(outputs) and labels.shape == outputs.shape
    return alike and takes_of(model, outputs.shape[-1]) == "one_hot"


def takes_of(model: keras.Layer, width: int | None) -> str | None:
    """`one_hot` or `chances`, if the model's only loss is one of Keras's that takes such labels."""
    given = keras.tree.flatten(keras_internals.compiled_loss(model))
    if len(given) != 1 or given[0] is None or not width:
        return None
    if given[0] in _BY_SHAPE:
        return "one_hot" if width > 1 else "chances"
    loss = keras.losses.get(given[0])
    named = type(loss).__mro__ if isinstance(loss, keras.Loss) else [loss]
    stock = (each for each in named if getattr(each, "__module__", "").startswith("keras."))
    kind = getattr(next(stock, None), "__name__", "").lower()
    if kind.startswith("categorical") and "generalized" not in kind and width > 1:
        return "one_hot"
    return "chances" if kind.startswith("binary") else None


def columns_of_classes(spec: DataSpec, width: int | None) -> list[int] | None:
    """Each class's column among a model's outputs, where that is its value and not its number.

    Keras takes labels such as 1, 2 and 5 for columns, if the model has enough of them.
    """
    if "value" not in spec.labels_given_as or not width:
        return None
    values = [float(name) for name in spec.class_names]
    fit = all(value.is_integer() and 0 <= value < width for value in values)
    return list(map(int, values)) if fit and values != list(range(len(values))) else None


def as_columns(spec: DataSpec, classes: tf.Tensor, width: int | None) -> tf.Tensor:
    columns = columns_of_classes(spec, width)
    return tf.gather(tf.constant(columns, tf.int64), classes) if columns else classes


def weights_for(model: keras.Layer, weights: Any, outputs: Any) -> Any:
    """Weights by name, in the structure of the outputs. An output that is not named has none."""
    if not isinstance(weights, Mapping):
        return weights
    if isinstance(outputs, Mapping):
        return {name: weights.get(name) for name in outputs} | dict(weights)
    names = getattr(model, "output_names", None) or ()
    if not weights.keys() <= set(names):
        return weights
    return keras.tree.pack_sequence_as(outputs, [weights.get(name) for name in names])
