"""Convolutions that a CPU computes faster as one product of matrices.

For a filter of one pixel, oneDNN's convolution takes up to twice as long as the product, most of
all in the filter's gradient. It is also slow on pictures of a few pixels with many channels, as in
a ResNet's last stage. In bfloat16 the product gains nothing.
"""

import contextlib
from typing import Any

import tensorflow as tf

from trainer.base import patches
from trainer.kernels import choice

_MOST_PIXELS, _LEAST_CHANNELS = 16, 256


def installed() -> contextlib.AbstractContextManager[None]:
    """Inside, a `Conv2D` of either kind has this form wherever `Kernels.for_onednn`."""

    def replaced(stock: Any, layer: Any, inputs: Any, kernel: Any) -> Any:
        kernels = choice.current()
        if kernels.for_onednn and not kernels.is_partitioned and _is_plain(layer, inputs, kernel):
            if kernel.shape[:2] == (1, 1):
                return _product(_strided(inputs, layer.strides), kernel)
            if _has_few_pixels(layer, inputs, kernel):
                return _product(_windows(inputs), kernel)
        return stock(layer, inputs, kernel)

    return patches.CONVOLUTION.wrapped(replaced)


def _product(windows: tf.Tensor, kernel: Any) -> tf.Tensor:
    """The last axis of `windows` has all the values that the filter covers at a pixel."""
    *pixels, values = windows.shape
    weights = tf.reshape(tf.convert_to_tensor(kernel), [values, -1])
    product = tf.matmul(tf.reshape(windows, [-1, values]), weights)
    return tf.reshape(product, [*pixels, kernel.shape[3]])


def _strided(images: tf.Tensor, strides: tuple[int, int]) -> tf.Tensor:
    """The pixels that the strides select, by a pool, as a strided slice is slow on a CPU."""
    return images if strides == (1, 1) else tf.nn.avg_pool2d(images, 1, strides, "VALID")


def _windows(images: tf.Tensor) -> tf.Tensor:
    padded = tf.pad(images, [(0, 0), (1, 1), (1, 1), (0, 0)])
    shifted = [
        tf.slice(padded, [0, down, across, 0], images.shape)
        for down in range(3)
        for across in range(3)
    ]
    return tf.concat(shifted, 3)


def _is_plain(layer: Any, inputs: Any, kernel: Any) -> bool:
    """Whether it is in float32, with no groups, and of a known shape with the channels last."""
    if not isinstance(inputs, tf.Tensor) or not inputs.shape.is_fully_defined():
        return False
    return (
        layer.data_format == "channels_last"
        and inputs.dtype == tf.float32
        and inputs.shape[3:] == kernel.shape[2:3]
    )


def _has_few_pixels(layer: Any, inputs: tf.Tensor, kernel: Any) -> bool:
    return (
        (layer.strides, layer.dilation_rate, layer.padding) == ((1, 1), (1, 1), "same")
        and kernel.shape[:2] == (3, 3)
        and inputs.shape[1] * inputs.shape[2] <= _MOST_PIXELS
        and min(kernel.shape[2:]) >= _LEAST_CHANNELS
    )
