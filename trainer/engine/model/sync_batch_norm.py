"""Synchronised batch norm: the statistics of the global batch, from one sum a layer each way."""

import contextlib
import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import keras
import tensorflow as tf

from trainer.base import keras_internals, scopes, spans
from trainer.base.errors import UsageError
from trainer.base.spans import Kind
from trainer.global_batch import Add

LABEL = "synchronised batch norm"


def layers_among(layers: Iterable[keras.Layer], every_one: bool) -> list[keras.Layer]:
    """Those that are synchronised. `every_one` is --sync_batch_norm, which makes them all so."""
    norms = [layer for layer in layers if isinstance(layer, keras.layers.BatchNormalization)]
    for layer in norms if every_one else ():
        layer.synchronized = True
    return [layer for layer in norms if layer.synchronized and layer.trainable]


@contextlib.contextmanager
def installed(
    layers: Sequence[keras.Layer], add: Add, scope: keras.StatelessScope
) -> Iterator[None]:
    served: set[int] = set()

    def moments(layer: keras.Layer, inputs: tf.Tensor, mask: Any) -> tuple[tf.Tensor, tf.Tensor]:
        served.add(id(layer))
        with tf.name_scope(scopes.GLOBAL_MOMENTS), spans.declared(Kind.GLOBAL, LABEL) as span:
            span.outputs = _moments(inputs, layer.axis % inputs.shape.rank, mask, add)
        return span.outputs

    before = [scope.get_current_value(layer.moving_mean) for layer in layers]
    with contextlib.ExitStack() as stack:
        for layer in layers:
            own = functools.partial(moments, layer)
            stack.enter_context(keras_internals.batch_moments_replaced(layer, own))
        yield
    for layer, mean in zip(layers, before, strict=True):
        if id(layer) not in served and scope.get_current_value(layer.moving_mean) is not mean:
            raise UsageError(
                f"The layer {layer.name} is to be synchronised, and takes its statistics in a way "
                "of its own. Have it call BatchNormalization's `call` if `self.synchronized`."
            )


def _moments(inputs: tf.Tensor, axis: int, mask: Any, add: Add) -> tuple[tf.Tensor, tf.Tensor]:
    """Squares are taken around the local mean and joined in float64, so that little cancels."""
    axes = [n for n in range(inputs.shape.rank) if n != axis]
    shift = tf.stop_gradient(tf.reduce_mean(inputs, axes, keepdims=True))
    if mask is None:
        shifted, count = inputs - shift, tf.size(inputs, tf.int64) // inputs.shape[axis]
    else:
        counted = tf.broadcast_to(tf.cast(mask, tf.bool)[..., None], tf.shape(inputs))
        shift = tf.stop_gradient(tf.reduce_mean(tf.where(counted, inputs, 0), axes, keepdims=True))
        shifted, count = (
            tf.where(counted, inputs - shift, 0),
            tf.reduce_sum(tf.cast(counted, tf.int64), axes),
        )
    first, second, shift, count = (
        tf.cast(each, tf.float64)
        for each in (
            tf.reduce_sum(shifted, axes),
            tf.reduce_sum(shifted**2, axes),
            tf.reshape(shift, [-1]),
            count,
        )
    )
    own = (
        first + count * shift,
        second + (2 * first + count * shift) * shift,
        count * tf.ones_like(shift),
    )
    total, squares, count = tf.unstack(add(tf.ensure_shape(tf.stack(own), [3, inputs.shape[axis]])))
    divisor = count if mask is None else count + keras.config.epsilon()  # as in Keras
    mean = total / divisor
    variance = tf.maximum(squares - (2 * total - count * mean) * mean, 0) / divisor
    return tf.cast(mean, inputs.dtype), tf.cast(variance, inputs.dtype)
