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
        self._named = None if self._balanced else options.variable_device
        self.home = self._named or self.home

    def only_home(self, stage: int) -> str | None:
        return None if self._balanced else self._named or self.stages[stage][0]

    def place(
        self, values: Mapping[str, np.ndarray], stage: int = 0
    ) -> dict[str, list[tf.Variable]]:
        devices = self.stages[stage]
        load = dict.fromkeys(devices if self._balanced else [self._named or devices[0]], 0)
        placed = {}
        for path in sorted(
            values, key=lambda path: -values[path].nbytes
        ):  # largest first packs best
            device = min(load, key=load.__getitem__)
            load[device] += values[path].nbytes
            with tf.device(device):
                placed[path] = [tf.Variable(values[path], name=path)]
        return placed
