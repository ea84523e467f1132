"""Sums a replica's micro-batches in a loop, so that the graph holds the model only once."""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import tensorflow as tf

from trainer.base.gradients import Gradient
from trainer.batching import MicroBatches
from trainer.input.modes.mode import Cursor
from trainer.strategies import summation_tree
from trainer.strategies.buckets import Bucket

# A bucket's partial sums with the newest first, or a sparse gradient's values and indices.
Stack = list[tf.Tensor]
MicroBatch = Callable[[MicroBatches, Cursor | None], list[Gradient]]


class Accumulator:
    """A plain sum is a stack of one entry. In a fixed order, it follows the summation tree."""

    def __init__(
        self, work: Sequence[MicroBatches], buckets: Sequence[Bucket], ordered: bool
    ) -> None:
        self.work, self._buckets, self._ordered = work, buckets, ordered
        self._numbers = range(work[0].numbers.start, work[-1].numbers.stop)
        self._merges = summation_tree.merges(self._numbers) if ordered else []
        heights = list(itertools.accumulate(1 - count for count in self._merges))
        self._depth = max(map(sum, zip(heights, self._merges, strict=True)), default=1)
        self._sums = heights[-1] if ordered else 1
        # What a loop carries passes through the loop's device, so a pinned stack is in variables.
        self._pinned: dict[str, list[tf.Variable]] = {}
        for bucket in buckets if len(self._numbers) > 1 else ():
            if bucket.first.pin:
                with tf.device(bucket.first.pin):
                    self._pinned[bucket.name] = [
                        tf.Variable(zeros, False, name="sum", shape=_loop_shape(bucket, zeros))
                        for zeros in self._empty(bucket)
                    ]

    def __call__(self, micro_batch: MicroBatch, in_xla: bool) -> list[list[Gradient]]:
        """For each bucket, its sum or, in a fixed order, the sum of each block of the tree.

        `micro_batch` gives the buckets of the one at a cursor among some of one size, or of the
        only one.
        """
        if len(self._numbers) == 1:
            return [[value] for value in micro_batch(self.work[0], None)]
        stacks = self._each(lambda bucket, _: self._empty(bucket), [[]] * len(self._buckets))
        for same_size in self.work:
            stacks = self._add_all(micro_batch, same_size, stacks, in_xla)
        sums = []
        for bucket, stack in zip(self._buckets, stacks, strict=True):
            with _beside(bucket):
                stack = self._read(bucket, stack)
            sparse = bucket.first.sparse
            sums.append([tf.IndexedSlices(*stack)] if sparse else stack[: self._sums][::-1])
        return sums

    def _add_all(
        self, micro_batch: MicroBatch, same_size: MicroBatches, stacks: list[Stack], in_xla: bool
    ) -> list[Stack]:
        def add_one(cursor: Cursor, stacks: list[Stack]) -> list[Stack]:
            values = micro_batch(same_size, cursor._replace(position=None) if in_xla else cursor)
            if not self._ordered:
                return self._each(_added, stacks, values)
            merges = tf.constant(self._merges[same_size.numbers.start - self._numbers.start :])
            pushed = self._each(_pushed, stacks, values)
            return self._repeat(
                merges[cursor.position], lambda _, s: self._each(_merged, s), pushed
            )

        return self._repeat(len(same_size.numbers), add_one, stacks)

    def _repeat(self, count: Any, body: Callable[..., Any], stacks: list[Stack]) -> list[Stack]:
        shapes = [
            [_loop_shape(bucket, tensor) for tensor in stack]
            for bucket, stack in zip(self._buckets, stacks, strict=True)
        ]
        return tf.while_loop(
            lambda position, *_: position < count,
            lambda position, index, stacks: [
                position + 1,
                index + 1,
                body(Cursor(index, position), stacks),
            ],
            [tf.constant(0), tf.constant(0, tf.int64), stacks],
            [tf.TensorShape(()), tf.TensorShape(()), shapes],
            parallel_iterations=1,  # which keeps one micro-batch's activations in memory at a time
            name="accumulate",
        )[-1]

    def _each(self, change: Callable[..., Stack], stacks: list[Stack], *more: Any) -> list[Stack]:
        """Changes every bucket's stack. The loop carries an empty list for one that is pinned."""
        changed = []
        for bucket, stack, *own in zip(self._buckets, stacks, *more, strict=True):
            with _beside(bucket):
                stack = change(bucket, self._read(bucket, stack), *own)
                for variable, tensor in zip(self._pinned.get(bucket.name, ()), stack, strict=False):
                    variable.assign(tensor, read_value=False)
            changed.append([] if bucket.name in self._pinned else stack)
        return changed

    def _read(self, bucket: Bucket, carried: Stack) -> Stack:
        return [variable.value() for variable in self._pinned.get(bucket.name, ())] or carried

    def _empty(self, bucket: Bucket) -> Stack:
        spec = bucket.spec
        if bucket.first.sparse:
            return [tf.zeros([0, *spec.shape[1:]], spec.dtype), tf.zeros([0], tf.int64)]
        return [tf.zeros(spec.shape, spec.dtype)] * self._depth


@contextlib.contextmanager
def _beside(bucket: Bucket) -> Iterator[None]:
    pinned = tf.device(bucket.first.pin) if bucket.first.pin else contextlib.nullcontext()
    with pinned, tf.name_scope("aggregate"), tf.name_scope(bucket.scope):
        yield


def _loop_shape(bucket: Bucket, tensor: tf.Tensor) -> tf.TensorShape:
    return tf.TensorShape([None, *tensor.shape[1:]]) if bucket.first.sparse else tensor.shape


def _added(bucket: Bucket, stack: Stack, value: Gradient) -> Stack:
    if bucket.first.sparse:
        return [tf.concat([stack[0], value.values], 0), tf.concat([stack[1], value.indices], 0)]
    return [tf.add_n([stack[0], value])]


def _pushed(bucket: Bucket, stack: Stack, value: Gradient) -> Stack:
    """Rows that are only put after each other are in a fixed order already."""
    return _added(bucket, stack, value) if bucket.first.sparse else [value, *stack[:-1]]


def _merged(bucket: Bucket, stack: Stack) -> Stack:
    if bucket.first.sparse:
        return stack
    total = tf.add_n([stack[1], stack[0]])
    return [total, *stack[2:], total]  # the last entry is a filler, which takes no more memory
