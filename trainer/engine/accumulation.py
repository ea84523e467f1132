"""Sums a replica's micro-batches in a loop, so that the graph holds the model only once."""

import contextlib
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from trainer.base.gradients import Gradient
from trainer.batching import MicroBatches
from trainer.input.modes.mode import Cursor
from trainer.strategies import summation_tree
from trainer.strategies.buckets import Bucket

# For each bucket: partial sums with the newest first, or a sparse gradient's values and indices.
Stacks = list[list[tf.Tensor]]


def accumulate(
    micro_batch: Callable[[MicroBatches, Cursor | None], list[Gradient]],
    work: Sequence[MicroBatches],
    buckets: Sequence[Bucket],
    ordered: bool,
    in_xla: bool,
) -> list[list[Gradient]]:
    """For each bucket, its sum or, if `ordered`, the sum of each block of the summation tree.

    `micro_batch` gives the buckets of the one at a cursor among some of one size, or of a lone one.
    """
    numbers = range(work[0].numbers.start, work[-1].numbers.stop)
    if len(numbers) == 1:
        return [[value] for value in micro_batch(work[0], None)]

    # A plain sum is a stack of one entry, to which each micro-batch is added.
    merges = summation_tree.merges(numbers) if ordered else []
    heights = list(itertools.accumulate(1 - count for count in merges)) or [1]
    depth = max((height + n for height, n in zip(heights, merges, strict=False)), default=1)
    stacks = _each(buckets, lambda bucket: _empty(bucket, depth))
    shapes = [
        [tf.TensorShape([None, *t.shape[1:]]) if bucket.first.sparse else t.shape for t in stack]
        for bucket, stack in zip(buckets, stacks, strict=True)
    ]

    def repeat(count: Any, body: Callable[[Cursor, Stacks], Stacks], stacks: Stacks) -> Stacks:
        def turn(position: tf.Tensor, index: tf.Tensor, stacks: Stacks) -> list[Any]:
            cursor = Cursor(index, None if in_xla else position)
            return [position + 1, index + 1, body(cursor, stacks)]

        # One turn at a time keeps one micro-batch's activations in memory.
        return tf.while_loop(
            lambda position, *_: position < count,
            turn,
            [tf.constant(0), tf.constant(0, tf.int64), stacks],
            [tf.TensorShape(()), tf.TensorShape(()), shapes],
            parallel_iterations=1,
            name="accumulate",
        )[-1]

    for same_size in work:

        def add_one(cursor: Cursor, stacks: Stacks, same_size: MicroBatches = same_size) -> Stacks:
            values = micro_batch(same_size, cursor)
            with tf.name_scope("aggregate"):
                stacks = _each(buckets, _pushed if ordered else _added, stacks, values)
                if ordered:
                    count = tf.constant(merges[same_size.numbers.start - numbers.start :])
                    merge = lambda _, stacks: _each(buckets, _merged, stacks)  # noqa: E731
                    stacks = repeat(count[cursor.position], merge, stacks)
            return stacks

        stacks = repeat(len(same_size.numbers), add_one, stacks)
    return [
        [tf.IndexedSlices(*stack)] if bucket.first.sparse else stack[: heights[-1]][::-1]
        for bucket, stack in zip(buckets, stacks, strict=True)
    ]


def _each(buckets: Sequence[Bucket], function: Callable[..., Any], *columns: Any) -> Stacks:
    results = []
    for bucket, *own in zip(buckets, *columns, strict=True):
        pinned = tf.device(bucket.first.pin) if bucket.first.pin else contextlib.nullcontext()
        with pinned, tf.name_scope(bucket.scope):
            results.append(function(bucket, *own))
    return results


def _empty(bucket: Bucket, depth: int) -> list[tf.Tensor]:
    spec = bucket.spec
    if bucket.first.sparse:
        return [tf.zeros([0, *spec.shape[1:]], spec.dtype), tf.zeros([0], tf.int64)]
    return [tf.zeros(spec.shape, spec.dtype)] * depth


def _added(bucket: Bucket, stack: list[tf.Tensor], value: Gradient) -> list[tf.Tensor]:
    if bucket.first.sparse:
        return [tf.concat([stack[0], value.values], 0), tf.concat([stack[1], value.indices], 0)]
    return [tf.add_n([stack[0], value])]


def _pushed(bucket: Bucket, stack: list[tf.Tensor], value: Gradient) -> list[tf.Tensor]:
    """Rows that are only put after each other are in a fixed order already."""
    return _added(bucket, stack, value) if bucket.first.sparse else [value, *stack[:-1]]


def _merged(bucket: Bucket, stack: list[tf.Tensor]) -> list[tf.Tensor]:
    if bucket.first.sparse:
        return stack
    total = tf.add_n([stack[1], stack[0]])
    return [total, *stack[2:], total]  # the last entry is a filler, which takes no more memory
