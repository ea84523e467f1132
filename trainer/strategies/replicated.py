"""Hand-placed towers with a copy of the variables each, kept equal by our own all-reduce."""

from collections.abc import Mapping, Sequence

import numpy as np
import tensorflow as tf

from trainer.devices.layout import Layout
from trainer.strategies import reductions
from trainer.strategies.buckets import GRADIENTS, Bucket
from trainer.strategies.strategy import Options, Strategy


class Replicated(Strategy):
    def __init__(self, options: Options, layout: Layout) -> None:
        super().__init__(options, layout)
        self._reduce_dtype = options.reduce_dtype

    def place(
        self, values: Mapping[str, np.ndarray], stage: int = 0
    ) -> dict[str, list[tf.Variable]]:
        placed: dict[str, list[tf.Variable]] = {path: [] for path in values}
        for device in self.stages[stage]:
            with tf.device(device):
                for path, value in values.items():
                    placed[path].append(tf.Variable(value, name=path))
        return placed

    def all_reduce(self, bucket: Bucket, terms: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        if bucket.kind != GRADIENTS:  # state is small, may be integer, and must keep its precision
            return reductions.add_n(terms, bucket.first.homes, bucket.number)
        reduce = reductions.BY_NAME[self.reduce]
        if self._reduce_dtype:
            reduce = reductions.narrowed(reduce, tf.as_dtype(self._reduce_dtype))
        return reduce(terms, bucket.first.homes, bucket.number)
