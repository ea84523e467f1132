"""What an input mode hands to the step."""

from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from trainer.base.device_names import HOST


class Cursor(NamedTuple):
    """A place along the first axis of some tensors."""

    index: tf.Tensor  # int64, on the device
    position: tf.Tensor | None  # the same as an int32, which a GPU keeps on the host; not in XLA

    def take(self, tensor: tf.Tensor) -> tf.Tensor:
        # A GPU's own kernels can only slice these types, from a start that the host knows. XLA can
        # gather them, and would compile a slice anew for each value of its start.
        narrow = tensor.dtype.is_integer and tensor.dtype not in (tf.int32, tf.int64)
        if narrow and self.position is not None:
            return tensor[self.position]
        return tf.gather(tensor, self.index)


class Window(NamedTuple):
    """What a run of consecutive steps needs. One call of the loop stays within one window."""

    first: tf.Tensor  # the steps done before it
    replicas: tuple[Any, ...]  # for each local replica, tensors with a row a step, on its device
    position: tf.Tensor | None = None  # of the next step, for a Cursor

    def cursor(self, done: tf.Tensor) -> Cursor:
        return Cursor(done - self.first, self.position)


def home_of(array: np.ndarray | tf.Tensor, device: str) -> str:
    """Text cannot be on a GPU."""
    is_text = array.dtype == tf.string if tf.is_tensor(array) else array.dtype == object
    return HOST if is_text and device.startswith("GPU") else device
