"""Hand-placed towers that share one copy of the variables."""

from collections.abc import Mapping

import numpy as np
import tensorflow as tf

from trainer.config.schema import Config
from trainer.devices.layout import Layout
from trainer.strategies.strategy import Strategy


class Towers(Strategy):
    """Each step, the weights go to every tower, and each gradient is summed beside its variable."""

    def __init__(self, config: Config, layout: Layout) -> None:
        super().__init__(config, layout)
        self.reduce = "ordered" if self.ordered else "add_n"
        self._balanced = config.variable_device == "balanced"
        if config.variable_device and not self._balanced:
            self.home = config.variable_device

    def place(self, values: Mapping[str, np.ndarray]) -> dict[str, list[tf.Variable]]:
        load = dict.fromkeys(self.devices if self._balanced else [self.home], 0)
        placed = {}
        for path in sorted(
            values, key=lambda path: -values[path].nbytes
        ):  # largest first packs best
            device = min(load, key=load.__getitem__)
            load[device] += values[path].nbytes
            with tf.device(device):
                placed[path] = [tf.Variable(values[path], name=path)]
        return placed
