"""The length of a run, and the learning rate at each of its steps."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

import tensorflow as tf

Rate: TypeAlias = Callable[[tf.Tensor], tf.Tensor]  # in float64, from the count of updates so far


@dataclass(frozen=True)
class RateSchedule:
    steps: int
    kind: str
    peak: float
    warmup: int
    final: float
    decay_steps: int
    decay_factor: float
    shape: Rate | None = None  # a user's shares of the peak, by step, in place of `kind`
    own: Rate | None = None  # a Keras schedule, in place of `kind` and `peak`
    has_callbacks: bool = False

    @property
    def is_settable(self) -> bool:
        """Whether the peak is a variable, which a callback may set."""
        return self.has_callbacks and self._is_constant

    @property
    def is_steady(self) -> bool:
        return self._is_constant and not (self.warmup or self.has_callbacks)

    @property
    def _is_constant(self) -> bool:
        return self.kind == "constant" and not (self.shape or self.own)

    def rate(
        self, done: tf.Tensor, updates: tf.Tensor | None = None, peak: tf.Tensor | None = None
    ) -> tf.Tensor:
        """The rate of the step that follows `done` steps, in float64.

        `updates` leaves out the steps that loss scaling skipped, as a Keras schedule's count does.
        `peak` is the present value of a settable one.
        """
        if self.own:
            count = done if updates is None else updates
            return self._warmed(self.own(tf.cast(count, tf.int64)), done)
        if self.shape:
            return self._warmed(self.peak * self.shape(tf.cast(done, tf.int64)), done)
        done = tf.cast(done, tf.float64)
        progress = (done - self.warmup) / max(self.steps - self.warmup, 1)
        if self.kind == "cosine":
            share = self.final + (1 - self.final) * 0.5 * (1 + tf.cos(math.pi * progress))
        elif self.kind == "linear":
            share = self.final + (1 - self.final) * (1 - progress)
        elif self.kind == "wsd":  # warm-up, stable, and then a linear decay
            left = tf.minimum((self.steps - done) / self.decay_steps, 1)
            share = self.final + (1 - self.final) * left
        elif self.kind == "step":
            # The half keeps a quotient that XLA rounds down from falling short of a whole number.
            share = tf.constant(self.decay_factor, tf.float64) ** tf.floor(
                (done + 0.5) / self.decay_steps
            )
        else:
            share = tf.constant(1, tf.float64)
        if self.warmup:
            share = tf.where(done < self.warmup, (done + 1) / self.warmup, share)
        return (self.peak if peak is None else peak) * share

    def _warmed(self, rate: tf.Tensor, done: tf.Tensor) -> tf.Tensor:
        return rate * tf.minimum(tf.cast(done + 1, tf.float64) / max(self.warmup, 1), 1)
