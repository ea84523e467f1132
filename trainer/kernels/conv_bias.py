"""The gradient of a convolution's bias, as a plain sum.

TensorFlow would join the stock op with the filter's gradient, and oneDNN's kernel for the two
together costs a small network a tenth of its step.
"""

import contextlib
from typing import Any

import tensorflow as tf

from trainer.base import patches
from trainer.kernels.choice import Kernels


def installed(kernels: Kernels) -> contextlib.AbstractContextManager[None]:
    """Inside, the gradients that are taken have this form if the kernels are `for_onednn`."""

    def replaced(stock: Any, out_backprop: tf.Tensor, data_format: Any = "NHWC") -> tf.Tensor:
        is_of_pictures = out_backprop.shape.rank == 4 and data_format in ("NHWC", b"NHWC")
        if not (is_of_pictures and kernels.for_onednn and out_backprop.dtype == tf.float32):
            return stock(out_backprop, data_format)
        return tf.reduce_sum(out_backprop, [0, 1, 2])

    return patches.BIAS_GRADIENT.wrapped(replaced)
