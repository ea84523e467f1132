"""Reads a tf.data iterator in one thread while another runs steps."""

from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from trainer.base.device_names import HOST


def elements(iterator: tf.data.Iterator) -> Iterator[Any]:
    """`next` ends with an op that fails, and now and then another thread's op gets that error."""
    while True:
        with tf.device(HOST):
            optional = iterator.get_next_as_optional()
            if not optional.has_value():
                return
            element = optional.get_value()
        yield element
