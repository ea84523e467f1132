"""Changes some rows of a variable on a GPU whose kernels are deterministic.

TensorFlow's scatter would then copy the whole variable to the host and back. A pass over the
variable on the card takes a small part of that time, and gives the same bits.
"""

import contextlib
from collections.abc import Collection

import tensorflow as tf

from trainer.base import device_names, gradients, internals


def kept_on(gpus: Collection[str]) -> contextlib.AbstractContextManager[None]:
    """Inside, a scatter to a variable on one of these devices stays there. Rows must not repeat."""

    def scatter(kind: str, variable: tf.Variable, rows: tf.IndexedSlices) -> bool:
        if device_names.short(variable.device) not in gpus or not variable.dtype.is_floating:
            return False
        spread = gradients.dense(rows, variable.shape)
        if kind == "update":
            ones = tf.IndexedSlices(tf.ones_like(rows.indices, tf.float32), rows.indices)
            given = gradients.dense(ones, variable.shape[:1]) > 0
            given = tf.reshape(given, [-1, *[1] * (variable.shape.rank - 1)])
            variable.assign(tf.where(given, spread, variable), read_value=False)
        else:
            variable.assign_add(spread if kind == "add" else -spread, read_value=False)
        return True

    return internals.scatters_replaced(scatter) if gpus else contextlib.nullcontext()
