"""The one order in which `--reduce=ordered` adds micro-batches: a binary tree over their numbers.

It is ((0 + 1) + (2 + 3)) + ((4 + 5) + 6) for seven. A subtree is the range of numbers under a full
node. Whoever holds consecutive micro-batches sums the largest subtrees among them and passes those
sums on, so the same additions are made wherever the micro-batches ran.
"""

from collections.abc import Mapping

import tensorflow as tf


def subtrees(numbers: range) -> list[range]:
    """The fewest subtrees that make up these numbers, in order."""
    found, start = [], numbers.start
    while start < numbers.stop:
        size = 1
        while start % (2 * size) == 0 and start + 2 * size <= numbers.stop:
            size *= 2
        found.append(range(start, start + size))
        start += size
    return found


def total(sums: Mapping[range, tf.Tensor], numbers: range) -> tf.Tensor:
    """The sum over a subtree or over all micro-batches, from those of the subtrees within it."""
    if numbers in sums:
        return sums[numbers]
    half = 1 << (len(numbers) - 1).bit_length() - 1
    return tf.add_n([total(sums, numbers[:half]), total(sums, numbers[half:])])


def merges(numbers: range) -> list[int]:
    """How to sum subtrees on a stack: after each push, how often to add up the top two entries."""
    return [
        (position & -position).bit_length() - 1
        for subtree in subtrees(numbers)
        for position in range(1, len(subtree) + 1)
    ]
