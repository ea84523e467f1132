"""A convolution of a few pixels with many channels, as one product of matrices.

Where the filter is larger than the pictures, as in a ResNet's last stage, oneDNN's convolution
runs at about half of the machine's rate.
"""

import contextlib
from typing import Any

import tensorflow as tf

from trainer.base import patches
from trainer.kernels import choice

_MOST_PIXELS, _LEAST_CHANNELS = 16, 256


def installed() -> contextlib.AbstractContextManager[None]:
    """Inside, a `Conv2D` of that kind has this form wherever `Kernels.for_onednn`."""

    def replaced(stock: Any, layer: Any, inputs: Any, kernel: Any) -> Any:
        kernels = choice.current()
        if kernels.for_onednn and not kernels.is_partitioned and _fits(layer, inputs, kernel):
            return _product(inputs, tf.convert_to_tensor(kernel))
        return stock(layer, inputs, kernel)

    return patches.CONVOLUTION.wrapped(replaced)


def _product(images: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
    rows, height, width, channels = images.shape
    padded = tf.pad(images, [(0, 0), (1, 1), (1, 1), (0, 0)])
    shifted = [
        tf.slice(padded, [0, down, across, 0], [rows, height, width, channels])
        for down in range(3)
        for across in range(3)
    ]
    windows = tf.reshape(tf.concat(shifted, 3), [-1, 9 * channels])
    product = tf.matmul(windows, tf.reshape(kernel, [9 * channels, -1]))
    return tf.reshape(product, [rows, height, width, kernel.shape[3]])


def _fits(layer: Any, inputs: Any, kernel: Any) -> bool:
    if not isinstance(inputs, tf.Tensor) or not inputs.shape.is_fully_defined():
        return False
    settings = layer.strides, layer.dilation_rate, layer.padding, layer.data_format
    return (
        settings == ((1, 1), (1, 1), "same", "channels_last")
        and inputs.dtype == tf.float32
        and tuple(kernel.shape[:3]) == (3, 3, inputs.shape[3])
        and inputs.shape[1] * inputs.shape[2] <= _MOST_PIXELS
        and min(kernel.shape[2:]) >= _LEAST_CHANNELS
    )
