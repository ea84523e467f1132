"""The length of a run, and the learning rate at each of its steps."""

import math
from dataclasses import dataclass

import tensorflow as tf


@dataclass(frozen=True)
class Schedule:
    steps: int
    kind: str
    peak: float
    warmup: int
    final: float
    decay_steps: int
    decay_factor: float

    def rate(self, done: tf.Tensor) -> tf.Tensor:
        """The rate of the step that follows `done` steps, in float64."""
        done = tf.cast(done, tf.float64)
        progress = (done - self.warmup) / max(self.steps - self.warmup, 1)
        if self.kind == "cosine":
            share = self.final + (1 - self.final) * 0.5 * (1 + tf.cos(math.pi * progress))
        elif self.kind == "linear":
            share = self.final + (1 - self.final) * (1 - progress)
        elif self.kind == "step":
            # The half keeps a quotient that XLA rounds down from falling short of a whole number.
            share = tf.constant(self.decay_factor, tf.float64) ** tf.floor(
                (done + 0.5) / self.decay_steps
            )
        else:
            share = tf.constant(1, tf.float64)
        if self.warmup:
            share = tf.where(done < self.warmup, (done + 1) / self.warmup, share)
        return self.peak * share
