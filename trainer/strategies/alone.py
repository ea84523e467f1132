"""A strategy's first replica by itself, for a batch that cannot be shared among all of them."""

from collections.abc import Mapping, Sequence

import numpy as np
import tensorflow as tf

from trainer.strategies import reductions
from trainer.strategies.buckets import Bucket
from trainer.strategies.strategy import Strategy


class Alone(Strategy):
    """It uses the variables that the whole strategy has placed. In a cluster, each worker takes the
    same step."""

    def __init__(self, whole: Strategy) -> None:
        vars(self).update(vars(whole))
        self._whole, self.worker, self.workers = whole, 0, 1
        self.devices, self.stages = whole.devices[:1], [own[:1] for own in whole.stages]

    def only_home(self, stage: int) -> str | None:
        return self._whole.only_home(stage)

    def place(
        self, values: Mapping[str, np.ndarray], stage: int = 0
    ) -> dict[str, list[tf.Variable]]:
        return self._whole.place(values, stage)

    def all_reduce(self, bucket: Bucket, terms: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        homes = bucket.first.homes
        return reductions.on_each(homes, self.add, [terms] * len(homes))
