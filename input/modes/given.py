"""One batch at a time, which the caller puts in a window."""

import numpy as np
import tensorflow as tf

from trainer.batching import Rows
from trainer.data import Examples
from trainer.step_input import Cursor, Window, home_of

from .mode import InputMode, InputPlan


class Given(InputMode):
    """The caller sets each `current` window."""

    name = "feed"
    rows_axis = 0
    current: Window

    def __init__(self, plan: InputPlan) -> None:
        super().__init__(plan)
        self._first = tf.constant(0, tf.int64)

    def window(self, done: int) -> tuple[Window, int]:
        return self.current, 1

    def of_batch(self, batch: Examples | Rows) -> Window:
        def part(replica: int) -> Examples | Rows:
            rows, device = self.plan.split.rows_of(replica), self.plan.devices[replica]
            return batch.map(lambda array: uploaded(array[rows.start : rows.stop], device))

        return Window(self._first, tuple(map(part, self.plan.devices)))

    def rows(self, batches: Examples | Rows, cursor: Cursor, replica: int) -> Rows:
        """For examples with no ids, each step is an epoch, so that `batch.random` draws anew."""
        if isinstance(batches, Rows):
            return batches
        rows = self.plan.split.rows_of([*self.plan.devices][replica])
        ids = tf.range(rows.start, rows.stop, dtype=tf.int64)
        return Rows(batches, ids, tf.zeros_like(ids) + cursor.index)


def uploaded(array: np.ndarray, device: str) -> tf.Tensor:
    with tf.device(home_of(array, device)):
        return tf.constant(array)
