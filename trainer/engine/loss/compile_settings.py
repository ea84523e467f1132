"""Reads what a Keras model says of its own training: `compile`, and the methods it overrides."""

import math
from collections.abc import Mapping
from typing import Any

import keras
import tensorflow as tf

from trainer.base import keras_internals
from trainer.data import DataSpec


def overrides(model: keras.Layer, method: str) -> bool:
    own = getattr(getattr(model, method, None), "__func__", getattr(model, method, None))
    return isinstance(model, keras.Model) and own is not getattr(keras.Model, method)


def has_loss(model: keras.Layer) -> bool:
    return keras_internals.compiled_loss(model) is not None or overrides(model, "compute_loss")


def has_metrics(model: keras.Layer) -> bool:
    return keras_internals.has_compiled_metrics(model) or overrides(model, "compute_metrics")


def has_loss_or_metrics(model: keras.Layer) -> bool:
    """A model that is compiled without a loss trains on its `add_loss` terms."""
    return has_loss(model) or has_metrics(model) or getattr(model, "compiled", False)


def loss_names(model: keras.Layer) -> list[str]:
    """Such as `sparse_categorical_crossentropy`, for each output that has a loss."""
    return [
        getattr(loss, "name", None) or getattr(loss, "__name__", "loss") for loss in _losses(model)
    ]


def output_kind(model: keras.Layer) -> str | None:
    """`logits` or `probabilities` if the model is compiled with a cross-entropy, and else None."""
    losses = _losses(model)
    if len(losses) != 1 or "crossentropy" not in _kind_of(losses[0]):
        return None
    config = losses[0].get_config() if isinstance(losses[0], keras.Loss) else {}
    takes_logits = config.get("from_logits") and not ends_in_probabilities(model)
    return "logits" if takes_logits else "probabilities"


def probability_losses(model: keras.Layer, outputs: Any) -> list[tuple[Any, bool]]:
    """Each output that is known to have a compiled loss, and whether that takes probabilities."""
    given = keras_internals.compiled_loss(model)
    if not isinstance(outputs, Mapping):
        names = getattr(model, "output_names", ()) if isinstance(given, Mapping) else ()
        flat = keras.tree.flatten(outputs)
        outputs = dict(zip(names or range(len(flat)), flat, strict=False))
    if isinstance(given, list | tuple):
        given = dict(enumerate(given))
    elif not isinstance(given, Mapping):
        given = dict.fromkeys(outputs, given)
    return [(outputs[key], _takes_probabilities(given[key])) for key in outputs if key in given]


def ends_linearly(model: keras.Layer) -> bool:
    """Whether the last layer of a sequential or functional model is dense, with no activation."""
    last = _last_layer(model)
    return type(last) is keras.layers.Dense and last.activation is keras.activations.linear


def ends_in_probabilities(model: keras.Layer) -> bool:
    """As far as the last layer of a sequential or functional model shows it."""
    last = _last_layer(model)
    squashing = (keras.activations.softmax, keras.activations.sigmoid)
    return isinstance(last, keras.layers.Softmax) or getattr(last, "activation", None) in squashing


def labels_as_given(model: keras.Layer, spec: DataSpec, labels: Any, outputs: Any) -> Any:
    """Undoes the readers' turning of labels into class numbers, as far as the loss needs it."""
    given = spec.labels_given_as
    if not given or isinstance(labels, Mapping):
        return labels
    values = [float(name) for name in spec.class_names] if "value" in given else []
    whole = all(value.is_integer() for value in values)
    if any("sparse" in _kind_of(loss) for loss in _losses(model)):
        width = math.inf if outputs is None else tf.nest.flatten(outputs)[0].shape[-1]
        if not values or not whole or min(values) < 0 or max(values) >= width:
            return labels
    if "one_hot" in given:
        return tf.one_hot(labels, spec.num_classes, dtype=keras.config.floatx())
    if values:
        table = tf.constant(values, keras.config.floatx())
        labels = tf.gather(tf.cast(table, tf.int64) if whole else table, labels)
    return labels[:, None] if "column" in given else labels


def _last_layer(model: keras.Layer) -> Any:
    return model.layers[-1] if isinstance(model, keras.Sequential | keras.Function) else None


def _takes_probabilities(given: Any) -> bool:
    """A loss of the user's own may take anything, whatever it is called."""
    loss = None if given is None or keras.tree.is_nested(given) else _loss(given)
    if not getattr(loss, "__module__", "").startswith("keras."):
        return False
    config = loss.get_config() if isinstance(loss, keras.Loss) else {}
    return "crossentropy" in _kind_of(loss) and not config.get("from_logits")


def _losses(model: keras.Layer) -> list[Any]:
    given = keras.tree.flatten(keras_internals.compiled_loss(model))
    return [_loss(loss) for loss in given if loss is not None]


def _loss(given: Any) -> Any:
    # Keras picks the kind of these by the shapes.
    is_open = given in ("crossentropy", "ce")
    return keras.losses.get("categorical_crossentropy" if is_open else given)


def _kind_of(loss: Any) -> str:
    """The name of its function or class, which a user cannot change as they can its `name`."""
    return getattr(loss, "__name__", type(loss).__name__).lower()
