"""The executor under --eager. With no graph to divide, the global batch is one pass."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from trainer.batching import Rows
from trainer.engine.debug.eager_micro_batch import EagerPass
from trainer.engine.micro_batch import Inputs, Sums
from trainer.engine.runtime import replica_rows
from trainer.engine.runtime.executor import Executor, Feed, Summed
from trainer.engine.runtime.part_runner import Call
from trainer.engine.state import Clock


class EagerExecutor(Executor):
    """The first replica's terms are those of the global batch, and the others' are zeros."""

    _whole: Sums

    def with_global_sums(self, feed: Feed) -> tuple[Summed, dict[str, tf.Tensor]]:
        device, clock = self._strategy.devices[0], feed.clock
        with tf.device(device):
            weights = self._reader.read({0: self._pass.weights}, {0: device})[0]
            state = replica_rows.read_state(self._row_state, range(self._split.batch_size))
            rows, first = self._all_rows(feed), tf.zeros((), tf.int64)
            inputs = Inputs(weights, rows, state, clock.runs, first, clock.loss_scale, None)
            self._whole = self._pass(inputs)
        try:
            return super().with_global_sums(feed)
        finally:
            del self._whole

    @property
    def _pass(self) -> EagerPass:
        function = next(iter(self.functions.values()))
        assert isinstance(function, EagerPass)
        return function

    def _begin(self, number: Any, rows: Rows, row_state: Any, clock: Clock) -> Call:
        start, stop = self._split.start(number), self._split.start(number + 1)
        own = {name: value[start:stop] for name, value in self._whole.rows.items()}
        sums = (self._pass.zeros() if number else self._whole)._replace(rows=own)
        return Call(self._pass, self._pass.values_of(sums), number)

    def _all_rows(self, feed: Feed) -> Rows:
        rows = _joined([self._rows_of(own, feed.cursor, n) for n, own in enumerate(feed.batches)])
        return _joined(self._of_each_worker(rows)) if self._strategy.workers > 1 else rows

    def _of_each_worker(self, rows: Rows) -> list[Rows]:
        def received(tensor: tf.Tensor) -> list[tf.Tensor]:
            messages = self._strategy.exchange(tf.io.serialize_tensor(tensor).numpy())
            return [tf.io.parse_tensor(message, tensor.dtype) for message in messages]

        found = {id(t): received(t) for t in tf.nest.flatten(rows) if t is not None}
        workers = range(self._strategy.workers)
        return [replica_rows.mapped(lambda t, n=n: found[id(t)][n], rows) for n in workers]


def _joined(parts: Sequence[Rows]) -> Rows:
    return tf.nest.map_structure(lambda *own: None if own[0] is None else tf.concat(own, 0), *parts)
