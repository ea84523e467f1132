"""Sums waves of micro-batches in a loop, so that the graph holds only one wave."""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import tensorflow as tf

from trainer.base.gradients import Gradient
from trainer.engine.runtime.schedule import Waves
from trainer.step_input import Cursor
from trainer.strategies.buckets import Bucket

# A bucket's partial sums with the newest first, or a sparse gradient's values and indices.
Stack = list[tf.Tensor]
# Gives each bucket's term from the wave at a cursor among these.
RunWave = Callable[[Waves, Cursor], list[Gradient]]


class Accumulator:
    """A plain sum is a stack of one entry. In a fixed order, it follows the summation tree."""

    def __init__(
        self, loops: Sequence[Waves], buckets: Sequence[Bucket], merges: Sequence[int] = ()
    ) -> None:
        """`merges` is given for a fixed order, as `summation_tree.merges` has it."""
        self._loops, self._buckets, self._merges = loops, buckets, merges
        heights = list(itertools.accumulate(1 - count for count in self._merges))
        self._depth = max(map(sum, zip(heights, self._merges, strict=True)), default=1)
        self._sums = heights[-1] if merges else 1
        # What a loop carries passes through the loop's device, so a pinned stack is in variables.
        self._pinned: dict[int, list[tf.Variable]] = {}  # by the bucket's `id`
        # Grappler would take a variable that is given a constant with no rows to be always empty.
        self._no_rows: dict[int, list[tf.Variable]] = {}
        for bucket in (each for each in buckets if each.first.pin):
            self._pinned[id(bucket)] = self._variables(bucket)
            if bucket.first.sparse:
                self._no_rows[id(bucket)] = self._variables(bucket)

    def __call__(self, run: RunWave, in_xla: bool) -> list[list[Gradient]]:
        """For each bucket, its sum or, in a fixed order, the sum of each subtree."""
        stacks = self._each(lambda bucket, _: self._empty(bucket), [[]] * len(self._buckets))
        for waves in self._loops:
            stacks = self._add_all(run, waves, stacks, in_xla)
        sums = []
        for bucket, stack in zip(self._buckets, stacks, strict=True):
            with beside(bucket):
                stack = self._read(bucket, stack)
            sparse = bucket.first.sparse
            sums.append([tf.IndexedSlices(*stack)] if sparse else stack[: self._sums][::-1])
        return sums

    def _add_all(
        self, run: RunWave, waves: Waves, stacks: list[Stack], in_xla: bool
    ) -> list[Stack]:
        def add_one(cursor: Cursor, stacks: list[Stack]) -> list[Stack]:
            values = run(waves, cursor._replace(position=None) if in_xla else cursor)
            if not self._merges:
                return self._each(_added, stacks, values)
            merges = tf.constant(self._merges[waves.first :])
            pushed = self._each(_pushed, stacks, values)
            return self._repeat(
                merges[cursor.position], lambda _, s: self._each(_merged, s), pushed
            )

        return self._repeat(waves.iterations, add_one, stacks)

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
            parallel_iterations=1,  # which keeps one wave's activations in memory at a time
            name="accumulate",
        )[-1]

    def _each(self, change: Callable[..., Stack], stacks: list[Stack], *more: Any) -> list[Stack]:
        """Changes every bucket's stack. The loop carries an empty list for one that is pinned."""
        changed = []
        for bucket, stack, *own in zip(self._buckets, stacks, *more, strict=True):
            with beside(bucket):
                stack = change(bucket, self._read(bucket, stack), *own)
                for variable, tensor in zip(self._pinned.get(id(bucket), ()), stack, strict=False):
                    variable.assign(tensor, read_value=False)
            changed.append([] if id(bucket) in self._pinned else stack)
        return changed

    def _read(self, bucket: Bucket, carried: Stack) -> Stack:
        return [variable.value() for variable in self._pinned.get(id(bucket), ())] or carried

    def _variables(self, bucket: Bucket) -> list[tf.Variable]:
        with tf.device(bucket.first.pin):
            return [
                tf.Variable(zeros, False, name="sum", shape=_loop_shape(bucket, zeros))
                for zeros in self._empty(bucket)
            ]

    def _empty(self, bucket: Bucket) -> Stack:
        spec = bucket.spec
        if id(bucket) in self._no_rows:
            return [variable.value() for variable in self._no_rows[id(bucket)]]
        if bucket.first.sparse:
            return [tf.zeros([0, *spec.shape[1:]], spec.dtype), tf.zeros([0], tf.int64)]
        return [tf.zeros(spec.shape, spec.dtype)] * self._depth


@contextlib.contextmanager
def beside(bucket: Bucket) -> Iterator[None]:
    """Gives ops a bucket's name scope, and its device if it is pinned."""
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
