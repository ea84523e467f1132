"""A replica's part of a step: it takes its rows and the weights, and sums its micro-batches."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from trainer.base import scopes
from trainer.base.gradients import Gradient
from trainer.batching import BatchSplit, MicroBatches, Rows
from trainer.engine import xla
from trainer.engine.accumulation import Accumulator
from trainer.engine.micro_batch import Inputs, Sums
from trainer.engine.state import Clock
from trainer.engine.weights import Sent, WeightReader
from trainer.input.modes.mode import Cursor
from trainer.strategies.buckets import GRADIENTS, METRICS, ROWS, STATE, Bucket


@dataclass(frozen=True)
class Replicas:
    micro_batch: Mapping[int, Callable[[Inputs], Sums]]  # by its number of rows
    rows_of: Callable[[Any, Cursor, int], Rows]  # the input mode's
    weights: WeightReader
    row_state: Mapping[str, tf.Variable]
    buckets: Sequence[Bucket]
    split: BatchSplit
    first: int  # the number of this worker's first replica
    accumulators: Sequence[Accumulator]  # one a replica
    plan: xla.Plan

    def run(
        self, replica: int, batches: Any, cursor: Cursor, sent: Sent, clock: Clock
    ) -> list[list[Gradient]]:
        """Its terms of each bucket's sum. `replica` counts within this process."""
        if self.plan.replica_in_xla:
            cursor = cursor._replace(position=None)
        work = functools.partial(self._sums, replica)
        work = xla.program(work) if self.plan.replica_is_program else work
        return work(batches, cursor, sent, self._read_row_state(replica), clock)

    def _sums(
        self, replica: int, batches: Any, cursor: Cursor, sent: Sent, row_state: Any, clock: Clock
    ) -> list[list[Gradient]]:
        with tf.name_scope("forward"):
            received = self.weights.unpack(sent)
        work = self.accumulators[replica].work
        with tf.name_scope("input"):
            own = self.rows_of(batches, cursor, replica), row_state
            several = len(work) > 1 or len(work[0].numbers) > 1
            by_size = {each: _mapped(_cut(each, work), own) for each in work if several}

        def micro_batch(same_size: MicroBatches, cursor: Cursor | None) -> list[Gradient]:
            with tf.name_scope("input"):
                rows, state = _mapped(cursor.take, by_size[same_size]) if cursor else own
                index = cursor.index if cursor else tf.constant(0, tf.int64)
                number = same_size.numbers.start + index
            # Read in the loop: carried by it, a pinned weight would pass through this device.
            with tf.name_scope("forward"):
                weights = self.weights.read(replica) | received
            inputs = Inputs(
                weights, rows, state, clock.done, number, clock.loss_scale, clock.mean_weights
            )
            sums = self.micro_batch[same_size.rows](inputs)
            with tf.name_scope("aggregate"):
                start = same_size.start + index * same_size.rows if sums.rows else None
                values = {
                    GRADIENTS: sums.gradients,
                    STATE: sums.state,
                    ROWS: {name: self._in_global_rows(v, start) for name, v in sums.rows.items()},
                    METRICS: {METRICS: sums.metrics},
                }
                return [bucket.pack(values[bucket.kind]) for bucket in self.buckets]

        return self.accumulators[replica](micro_batch, self.plan.replica_in_xla)

    def _read_row_state(self, replica: int) -> dict[str, tf.Tensor]:
        rows, state = self.split.rows_of(self.first + replica), {}
        for name, variable in self.row_state.items():
            with tf.device(variable.device), tf.name_scope(f"input/{scopes.variable(name)}"):
                state[name] = variable.value()[rows.start : rows.stop]
        return state

    def _in_global_rows(self, value: tf.Tensor, start: tf.Tensor) -> tf.Tensor:
        """Puts zeros around the state of some rows, so that a sum puts all rows together."""
        count, total = value.shape[0], self.split.batch_size
        if count == total:
            return value
        own = tf.range(total, dtype=tf.int64) - start
        padded = tf.concat([value, tf.zeros_like(value[:1])], 0)
        return tf.gather(padded, tf.where((own >= 0) & (own < count), own, count))


def _cut(same_size: MicroBatches, work: Sequence[MicroBatches]) -> Callable[[tf.Tensor], tf.Tensor]:
    """From a replica's rows to those of these micro-batches, with a leading axis for them."""
    start, count, rows = same_size.start - work[0].start, len(same_size.numbers), same_size.rows

    def cut(array: tf.Tensor) -> tf.Tensor:
        own = array[start : start + count * rows] if work[1:] else array
        return tf.reshape(own, [count, rows, *array.shape[1:]])

    return cut


def _mapped(function: Callable[[tf.Tensor], tf.Tensor], structure: Any) -> Any:
    return tf.nest.map_structure(lambda x: None if x is None else function(x), structure)
