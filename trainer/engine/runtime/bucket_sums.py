"""Adds up the terms that micro-batches give for each bucket, on each replica and then over all."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import tensorflow as tf

from trainer.base import gradients
from trainer.base.gradients import Gradient
from trainer.batching import BatchSplit
from trainer.engine.runtime.accumulation import beside
from trainer.engine.runtime.part_runner import Call, PartRunner
from trainer.strategies import summation_tree
from trainer.strategies.buckets import Bucket
from trainer.strategies.strategy import Strategy

# By a bucket's name and a replica: its sum or, in a fixed order, that of each of its subtrees.
# Under `ALL` in place of a replica: the sum over all of them, for each of the bucket's homes.
PartialSums = dict[tuple[str, int], list[Gradient]]
ALL = -1


def goes_to_owner(strategy: Strategy, bucket: Bucket) -> bool:
    """Whether every micro-batch's term is sent at once, as a sharded replica has no room for it."""
    return strategy.is_sharded and not strategy.ordered and not bucket.first.sparse


class BucketSums:
    """Serves one wave of micro-batches."""

    def __init__(self, strategy: Strategy, split: BatchSplit, runner: PartRunner) -> None:
        self._strategy, self._split, self._runner = strategy, split, runner
        self._sent: list[tf.Tensor] = []
        self.partial: PartialSums = {}

    def add(
        self,
        bucket: Bucket,
        term: Callable[[Call], Gradient],
        stage: int,
        calls: Mapping[int, Call],
        index: int,
    ) -> None:
        """Adds a term on each replica. `calls` has their micro-batches with this index."""
        for replica, call in calls.items():
            stack = self.partial.setdefault((bucket.name, replica), [])
            with self._runner.on(stage, replica, call.number):
                with tf.name_scope("aggregate"):
                    stack.append(term(call))
                for _ in range(self._merges(bucket, stack, replica, index)):
                    with beside(bucket):
                        stack[-2:] = [gradients.add(stack[-2:])]
                        self._runner.also_wait_for(_tensors(stack[-1:]), stage, replica)

    def reduce(self, bucket: Bucket, stage: int, calls: Mapping[int, Call]) -> list[Gradient]:
        """Sums what the replicas hold, and adds it to the bucket's total so far."""
        strategy, terms = self._strategy, list[Gradient]()
        for replica, call in calls.items():
            with self._runner.on(stage, replica, call.number), beside(bucket):
                terms += map(self._in_turn, self.partial.pop((bucket.name, replica)))
        with tf.name_scope("aggregate"):
            totals = strategy.sum(bucket, terms, self._split)
            earlier = self.partial.get((bucket.name, ALL))
            if earlier and bucket.first.worker in (None, strategy.worker):
                with tf.device(bucket.first.homes[0]), tf.name_scope(bucket.scope):
                    totals = [gradients.add([*earlier, *totals])]
            self.partial[bucket.name, ALL], self._sent = totals, _tensors(totals)
            if strategy.is_sharded:
                self._runner.also_wait_for(self._sent, stage)
        return totals

    def _merges(self, bucket: Bucket, stack: Sequence[Gradient], replica: int, index: int) -> int:
        if not self._strategy.ordered or bucket.first.sparse:
            return len(stack) - 1
        numbers = self._split.numbers_of(self._strategy.first_replica + replica)
        return summation_tree.merges(numbers)[index]

    def _in_turn(self, term: Gradient) -> Gradient:
        """All sums between workers pass through one device, which has room for few at a time."""
        if self._strategy.workers == 1 or isinstance(term, tf.IndexedSlices):
            return term
        with tf.control_dependencies(self._sent):
            return tf.identity(term)


def _tensors(values: Sequence[Any]) -> list[tf.Tensor]:
    return [each.values if isinstance(each, tf.IndexedSlices) else each for each in values]
