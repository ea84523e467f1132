"""Runs the steps of a call op by op, from Python."""

import tensorflow as tf

from trainer.engine import guard
from trainer.engine.loop import Loop
from trainer.input.modes.mode import Window


class EagerLoop(Loop):
    def compile(self, window: Window) -> None:
        self.function = self._step

    def run(self, window: Window, done: int, count: int) -> None:
        """It stops at the first step that is not finite."""
        for _ in range(count):
            with tf.device(self._home):
                self._step(window._replace(position=None))
            guard.raise_on_first([each.variable.numpy() for each in self._faults], self._faults)
