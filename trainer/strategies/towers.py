"""Hand-placed towers that share one copy of the variables."""

from collections.abc import Mapping

import numpy as np
import tensorflow as tf

from trainer.devices.layout import Layout
from trainer.strategies.strategy import Options, Strategy


class Towers(Strategy):
    """Each step, the weights go to every tower, and each gradient is summed beside its variable."""

    def __init__(self, options: Options, layout: Layout) -> None:
        super().__init__(options, layout)
        self.reduce = "ordered" if self.ordered else "add_n"
        self._balanced = options.variable_device == "balanced"
        if options.variable_device and not self._balanced:
            self.home = options.variable_device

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
