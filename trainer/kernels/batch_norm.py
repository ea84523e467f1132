"""Keras's batch norm of pictures as one op each way, in place of a dozen passes over memory."""

import contextlib
from typing import Any

import keras
import tensorflow as tf

from trainer.base import patches
from trainer.kernels import choice


def installed() -> contextlib.AbstractContextManager[None]:
    """Inside, a stock layer that trains has this form wherever `Kernels.for_onednn`."""

    def replaced(
        stock: Any, layer: Any, inputs: Any, training: Any = None, mask: Any = None
    ) -> Any:
        is_wanted = choice.current().for_onednn and training is True and mask is None
        if not (is_wanted and _fits(layer, inputs)):
            return stock(layer, inputs, training, mask)
        return tf.cast(in_training(layer, tf.cast(inputs, tf.float32)), layer.compute_dtype)

    return patches.BATCH_NORM.wrapped(replaced)


def in_training(layer: keras.layers.BatchNormalization, images: tf.Tensor) -> tf.Tensor:
    """Normalises by the batch's statistics, and moves the layer's own towards those."""
    channels, count = images.shape[3:], images.shape[:3].num_elements()
    scale = tf.convert_to_tensor(layer.gamma) if layer.scale else tf.ones(channels)
    offset = tf.convert_to_tensor(layer.beta) if layer.center else tf.zeros(channels)
    outputs, mean, variance = tf.compat.v1.nn.fused_batch_norm(
        images, scale, offset, epsilon=layer.epsilon
    )
    variance *= max(count - 1, 1) / count  # the op's is unbiased, and Keras's is not
    for moving, value in ((layer.moving_mean, mean), (layer.moving_variance, variance)):
        moving.assign(tf.convert_to_tensor(moving) * layer.momentum + value * (1 - layer.momentum))
    return outputs


def _fits(layer: Any, inputs: Any) -> bool:
    if type(layer) is not keras.layers.BatchNormalization or not isinstance(inputs, tf.Tensor):
        return False
    is_plain = layer.trainable and not (layer.synchronized or layer.renorm)
    is_pictures = (
        inputs.shape.rank == 4 and inputs.shape.is_fully_defined() and layer.axis in (-1, 3)
    )
    is_narrow = layer.variable_dtype == "float32" and inputs.dtype != tf.float64
    return is_plain and is_pictures and is_narrow and inputs.shape[:3].num_elements() > 1
