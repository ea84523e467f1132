"""Sums what the blocks give, bucket by bucket, as soon as the part that makes it has run."""

import collections
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import tensorflow as tf

from trainer.base import gradients
from trainer.base.gradients import Gradient
from trainer.batching import BatchSplit
from trainer.engine.block_runner import BlockRunner, Call
from trainer.strategies import summation_tree
from trainer.strategies.buckets import Bucket
from trainer.strategies.strategy import Strategy

Term = Callable[[Bucket, Call], Gradient]  # one micro-batch's, packed


class BlockSums:
    """Serves one step.

    A replica sums its own micro-batches first, and then the strategy sums the replicas. Under
    `sharded` it has no room for that, so each round of micro-batches goes straight to the owner.
    """

    def __init__(self, strategy: Strategy, split: BatchSplit, runner: BlockRunner) -> None:
        self._strategy, self._split, self._runner = strategy, split, runner
        self._stacks: dict[tuple[str, int], list[Gradient]] = collections.defaultdict(list)
        self._sent: list[tf.Tensor] = []
        self.totals: dict[str, list[Gradient]] = {}  # by the bucket's name, for each of its homes

    def add(
        self,
        bucket: Bucket,
        term: Term,
        stage: int,
        calls: Mapping[int, Call],
        index: int,
        is_last: bool,
    ) -> None:
        """`calls` are micro-batch `index` of each replica."""
        strategy, runner = self._strategy, self._runner
        goes_now = strategy.is_sharded and not strategy.ordered and not bucket.first.sparse
        terms: list[Gradient] = []
        for replica, call in calls.items():
            stack = self._stacks[bucket.name, replica]
            with runner.on(stage, replica, call), tf.name_scope("aggregate"):
                stack.append(term(bucket, call))
                with tf.name_scope(bucket.scope):
                    for _ in range(self._merges(bucket, stack, replica, index)):
                        stack[-2:] = [gradients.add(stack[-2:])]
                        runner.also_wait_for(_tensors(stack[-1:]), stage, replica)
                    if goes_now or is_last:
                        terms += map(self._in_turn, self._stacks.pop((bucket.name, replica)))
        if not terms:
            return
        with tf.name_scope("aggregate"):
            totals = strategy.sum(bucket, terms, self._split)
            if bucket.name in self.totals and bucket.first.worker in (None, strategy.worker):
                with tf.device(bucket.first.homes[0]), tf.name_scope(bucket.scope):
                    totals = [gradients.add([*self.totals[bucket.name], *totals])]
            self.totals[bucket.name] = totals
            self._sent = _tensors(totals)
            if strategy.is_sharded:
                runner.also_wait_for(self._sent, stage)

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
