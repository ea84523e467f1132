"""Runs the steps of a call op by op, from Python."""

import tensorflow as tf

from trainer.engine.loop import Loop
from trainer.step_input import Window


class EagerLoop(Loop):
    def compile(self, window: Window, specs: Window | None = None) -> None:
        self.function = self._step

    def launch(self, window: Window, done: int, count: int) -> list[tf.Tensor]:
        """It raises at once after a step that is not finite."""
        noted = [each.variable for each in self._faults]
        for _ in range(count):
            with tf.device(self._home):
                self._step(window._replace(position=None))
            self.check(noted)
        return noted
