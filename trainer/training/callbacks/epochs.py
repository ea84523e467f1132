"""Where epochs end, and the training metrics of the one that is under way."""

import math
from collections.abc import Callable, Sequence
from fractions import Fraction

import numpy as np
import tensorflow as tf


class Epochs:
    """An epoch ends with the step that draws its last example, so their lengths may differ by 1."""

    def __init__(self, steps: Fraction) -> None:
        self.steps = max(steps, Fraction(1))

    def ended_by(self, done: int) -> int:
        """How many have ended after `done` steps. That is also the number of the next step's."""
        return math.floor(done / self.steps)

    def start(self, epoch: int) -> int:
        """The steps that come before it."""
        return math.ceil(epoch * self.steps)

    def steps_into(self, done: int) -> int:
        return done - self.start(self.ended_by(done))

    def steps_left(self, done: int) -> int:
        return self.start(self.ended_by(done) + 1) - done


class EpochMetrics:
    """Each record empties the step's sums. This carries them on to the end of the epoch."""

    def __init__(
        self,
        sums: Sequence[tf.Variable],
        results: Callable[[Sequence[np.ndarray]], dict[str, float]],
    ) -> None:
        self._sums, self._results = sums, results
        self.reset()

    def reset(self) -> None:
        self.carried = [np.zeros(tuple(each.shape)) for each in self._sums]

    def carry(self) -> None:
        self.carried = self._totals()

    def restore(self, carried: list[np.ndarray]) -> None:
        if [each.shape for each in carried] == [each.shape for each in self.carried]:
            self.carried = carried  # or else the task's metrics were edited

    def so_far(self) -> dict[str, float]:
        return self._results(self._totals())

    def _totals(self) -> list[np.ndarray]:
        return [old + new.numpy() for old, new in zip(self.carried, self._sums, strict=True)]
