"""As `feed`, with a tf.data pipeline that reads and decodes several blocks at once."""

import os
import threading
from collections.abc import Generator
from typing import Any

import numpy as np
import tensorflow as tf

from trainer.base.device_names import HOST
from trainer.batching import Rows

from ..iterators import elements
from .feed import Feed
from .reading import Block

_MOST_READERS = 16


class Stream(Feed):
    name = "stream"

    def blocks(self, done: int) -> Generator[Block, None, None]:
        reader = self.reader
        like = Rows(self.plan.sample, np.zeros(1, np.int64), np.zeros(1, np.int64))
        like = like.map(lambda array: array[:0])
        empty = [array for array in tf.nest.flatten(like) if array is not None]
        failures: dict[int, BaseException] = {}
        ended = threading.Event()

        def guarded(start: np.ndarray) -> list[Any]:
            # tf.data would bury an exception in an error of its own, so it goes round.
            try:
                if not ended.is_set():
                    block = reader.block(int(start))
                    return [
                        np.int64(block.steps),
                        *(a for a in tf.nest.flatten(block.rows) if a is not None),
                    ]
            except BaseException as error:
                failures[int(start)] = error
            return [np.int64(0), *empty]

        types = [
            tf.int64,
            *(tf.string if a.dtype == object else tf.as_dtype(a.dtype) for a in empty),
        ]
        readers = min(max(os.cpu_count() or 1, 4), _MOST_READERS)
        reader.clock.at_once = readers
        with tf.device(HOST):
            starts = tf.data.Dataset.range(done, self.plan.steps, reader.steps)
            # With deterministic kernels, tf.data would give a function with state only one reader.
            call = tf.autograph.experimental.do_not_convert(
                lambda start: tuple(tf.numpy_function(guarded, [start], types, False))
            )
            pipeline = starts.map(call, num_parallel_calls=readers, deterministic=True)
            real = tf.autograph.experimental.do_not_convert(
                lambda steps, *_: tf.reshape(steps, []) > 0
            )
            iterator = elements(iter(pipeline.take_while(real).prefetch(1)))
        try:
            for steps, *tensors in iterator:
                fill = iter(tensors)
                flat = [None if array is None else next(fill) for array in tf.nest.flatten(like)]
                yield Block(int(steps), tf.nest.pack_sequence_as(like, flat))
            if failures:
                raise failures[min(failures)]
        finally:
            # The pipeline's threads call into Python, so they must be done before it exits.
            ended.set()
            for _ in iterator:
                pass
