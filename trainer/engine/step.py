"""The training step. Every strategy, input mode and precision runs this one sequence."""

from dataclasses import dataclass

import tensorflow as tf

from trainer.base import gradients
from trainer.engine.optim import guard
from trainer.engine.optim.learning_rates import RateSchedule
from trainer.engine.optim.optimizers import StepParams
from trainer.engine.optim.update import DeviceState, Totals, Updater
from trainer.engine.optim.update_programs import UpdatePrograms
from trainer.engine.runtime.executor import Executor, Feed
from trainer.engine.runtime.weights import WeightReader
from trainer.engine.state import Clock, Counters
from trainer.step_input import Window


@dataclass(frozen=True)
class Step:
    """One update. A task with phases has one of these for each: see phases.py."""

    weights: WeightReader
    data_sums: Executor | None  # if the batch is cut, and the loss needs any
    micro_batches: Executor
    updater: Updater
    programs: UpdatePrograms
    counters: Counters
    schedule: RateSchedule
    clip_norm: float
    ema: float

    def __call__(self, window: Window, done: tf.Tensor | None = None) -> None:
        clock = self.counters.read(done)
        # 1. The rows depend on the seed and the step alone.
        feed = Feed(window.replicas, window.cursor(clock.done), self.weights.send(), clock)

        # 2. Sums that need no weights come first, such as the count of the batch's real tokens.
        if self.data_sums:
            feed = feed._replace(clock=clock._replace(data_sums=self.data_sums(feed)[0][0]))

        # 3. Each micro-batch is a pure function. 4. Their gradients are summed once, and the
        # repeated rows of sparse ones are merged.
        sums = self.micro_batches(feed)
        with tf.name_scope("aggregate"):
            sums = list(map(self.updater.merge_rows, self.micro_batches.buckets, sums))

        self.programs.run(self._update, self._sizes, sums, clock, clips=bool(self.clip_norm))

    def _update(
        self, local: DeviceState, totals: Totals, sizes: tf.Tensor | None, clock: Clock
    ) -> None:
        """5. On each device that holds variables: unscale, check, clip, apply; state; average."""
        updater, scaling = self.updater, clock.loss_scale is not None
        total = unclipped = gradients.unscaled(totals.gradients, clock.loss_scale)
        if sizes is None and (self.clip_norm or scaling or local.counters):
            sizes = updater.magnitudes(total, squared=bool(self.clip_norm))
        finite = guard.is_finite(totals.metrics[0], sizes) if scaling else None
        if self.clip_norm:
            norm = tf.sqrt(tf.reduce_sum(sizes))
            total = gradients.scaled(total, tf.minimum(self.clip_norm / norm, 1))

        params = StepParams(
            self.schedule.rate(clock.done, clock.updates, clock.peak), clock.updates + 1
        )
        updater.assign(local, totals, finite)  # first, as a forward pass may assign to a kernel
        with local.norms_taken(unclipped, clock.done):
            updater.apply(local, total, params, finite)
        updater.average(local, self.ema, clock.runs, finite)

        if counters := local.counters:
            tallies, checks = tf.split(totals.metrics, [counters.metrics.shape[0] - 1, -1])
            with guard.undone_unless(finite, [counters.metrics]):
                counters.metrics.assign_add(tf.concat([tallies, [1]], 0))
            guard.note(counters, clock.done, totals.metrics[0], sizes, checks)
            counters.rate.assign(params.rate)
            counters.step.assign(clock.runs + 1)

    def _sizes(self, totals: Totals, clock: Clock) -> tf.Tensor:
        """Only clipping needs the squares, which cost a small model a tenth of its step."""
        total = gradients.unscaled(totals.gradients, clock.loss_scale)
        return self.updater.magnitudes(total, squared=bool(self.clip_norm))
