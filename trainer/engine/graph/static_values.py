"""What a trace shows of a tensor's shape and value, with no run."""

from typing import Any

import numpy as np
import tensorflow as tf


class Unknown(Exception):
    """Only a run would show a rank, a size or an axis that is needed."""


def dims_of(tensor: tf.Tensor) -> list[int | None]:
    if tensor.shape.rank is None:
        raise Unknown
    return tensor.shape.as_list()


def values_of(tensor: tf.Tensor) -> list[Any]:
    """An entry that only a run would show is None."""
    found = tf.get_static_value(tensor, partial=True)
    if found is None:
        raise Unknown
    return [None if each is None else int(each) for each in np.ravel(found)]
