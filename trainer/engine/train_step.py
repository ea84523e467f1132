"""The step of a model that has its own `train_step`. It stands where `step.py` otherwise does."""

from collections.abc import Mapping
from dataclasses import dataclass

import tensorflow as tf

from trainer.engine.graph.partition import Partitioned
from trainer.engine.micro_batch import OwnUpdate
from trainer.engine.optim import guard
from trainer.engine.runtime.executor import Executor, Feed, Summed
from trainer.engine.runtime.part_runner import Stages, run_once
from trainer.engine.runtime.weights import WeightReader
from trainer.engine.state import Counters, homes
from trainer.engine.train_step_trace import METRICS, RATE
from trainer.step_input import Window


@dataclass(frozen=True)
class TrainStep:
    weights: WeightReader
    micro_batches: Executor
    update: OwnUpdate
    rest: Partitioned | None  # what follows the last sums, if the batch is cut
    stages: Stages | None  # if the model runs block by block
    counters: Counters

    def __call__(self, window: Window, done: tf.Tensor | None = None) -> None:
        clock, counters = self.counters.read(done), self.counters
        feed = Feed(window.replicas, window.cursor(clock.done), self.weights.send(), clock)

        # 1. The micro-batches run `train_step` as far as it needs their rows.
        sums, on_the_way = self.micro_batches.with_global_sums(feed)

        # 2. Each copy of the weights runs the rest, which has the optimizers.
        with tf.name_scope("update"):
            if self.rest is None:
                new = [self._unpacked(sums, 0)]
            else:
                new = self._new_values(
                    self.rest, sums, {**on_the_way, self.update.step: clock.runs}
                )
            metrics, rate = new[0].pop(METRICS), new[0].pop(RATE)
            self.weights.assign(new)

            tallies, checks = tf.split(metrics, [counters.metrics.shape[0] - 1, -1])
            counters.metrics.assign_add(tf.concat([tallies, [1]], 0))
            guard.note(counters, clock.done, metrics[0], tf.zeros([0], tf.float64), checks)
            counters.rate.assign(rate)
            counters.step.assign(clock.runs + 1)

    def _new_values(
        self, rest: Partitioned, sums: Summed, known: Mapping[str, tf.Tensor]
    ) -> list[dict[str, tf.Tensor]]:
        """For each copy of the weights, or once for all if the model runs block by block."""
        devices = homes(max(self.weights.variables.values(), key=len))
        found = []
        for copy, device in enumerate(devices[:1] if self.stages else devices):
            totals = {self.update.totals[n]: t for n, t in self._unpacked(sums, copy).items()}
            with tf.device(device):
                found.append(run_once(rest, self.weights, self.stages, copy, {**known, **totals}))
        return found

    def _unpacked(self, sums: Summed, copy: int) -> dict[str, tf.Tensor]:
        found: dict[str, tf.Tensor] = {}
        for bucket, totals in zip(self.micro_batches.buckets, sums, strict=True):
            with tf.device(bucket.first.homes[copy % len(totals)]):
                found |= bucket.unpack(totals[copy % len(totals)])
        return {name: found[name] for name in self.update.sums}
