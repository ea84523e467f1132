"""Sorts examples into buckets by length, and says which bucket and examples each step has.

Each bucket is read as a whole data set is in order.py, one permutation after another. An epoch has
the batches that each bucket can fill by its end, in a random order.
"""

import bisect
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from trainer.base import hashing
from trainer.data import Examples, Split

from . import order, sequences, stored


class LengthBucket(NamedTuple):
    length: int
    ids: np.ndarray  # of its examples, in rising order


class LengthBuckets:
    def __init__(
        self,
        buckets: Sequence[LengthBucket],
        arrays: Sequence[str],
        width: int,
        batch_size: int,
        seed: int,
    ) -> None:
        """No bucket is empty. `arrays` names the sequences, which are stored at `width`."""
        self.buckets, self.arrays, self.width = buckets, arrays, width
        self.lengths = [bucket.length for bucket in buckets]
        self._sizes = np.array([len(bucket.ids) for bucket in buckets], np.int64)
        self._batch_size, self._seed = batch_size, seed
        self._epoch = functools.lru_cache(4)(self._steps_of_epoch)

    def cut(self, examples: Examples, length: int) -> Examples:
        """Arrays or tensors, with their sequences cut to this length."""
        names = self.arrays if length < self.width else ()
        return sequences.changed(examples, names, lambda array: array[:, :length])

    def lengths_at(self, done: int, count: int) -> list[int]:
        """The length of each of the `count` steps after `done`."""
        return [self.lengths[number] for number in self._steps(done, count)[0]]

    def examples_at(self, done: int, count: int, rows: range) -> tuple[Any, Any]:
        """The example and the epoch in these rows of those steps, with a row a step."""
        numbers, batches = self._steps(done, count)
        positions = batches[:, None] * self._batch_size + np.asarray(rows, np.int64)
        ids, epochs = np.empty_like(positions), np.empty_like(positions)
        for number in np.unique(numbers):
            (length, own), steps = self.buckets[number], numbers == number
            seed = hashing.combine(hashing.ORDER, self._seed, length)
            places, epochs[steps] = order.examples_at(positions[steps], len(own), seed)
            ids[steps] = own[places]
        return ids, epochs

    def _steps(self, done: int, count: int) -> np.ndarray:
        """Two rows: each step's bucket, and how many batches that has given before."""
        parts = [np.empty((2, 0), np.int64)]
        while count:
            epochs = range((done + len(self.buckets) + 1) * self._batch_size)
            epoch = bisect.bisect_right(epochs, done, key=lambda e: self._before(e).sum()) - 1
            start = done - int(self._before(epoch).sum())
            parts.append(self._epoch(epoch)[:, start : start + count])
            done, count = done + parts[-1].shape[1], count - parts[-1].shape[1]
        return np.concatenate(parts, 1)

    def _before(self, epoch: int) -> np.ndarray:
        """The batches that each bucket gives before this epoch."""
        return np.array([epoch * int(size) // self._batch_size for size in self._sizes], np.int64)

    def _steps_of_epoch(self, epoch: int) -> np.ndarray:
        first, stop = self._before(epoch), self._before(epoch + 1)
        numbers = np.repeat(np.arange(len(first)), stop - first)
        keys = hashing.combine(hashing.ORDER, self._seed, epoch, np.arange(len(numbers)))
        numbers = numbers[np.argsort(keys, kind="stable")]
        batches = np.empty_like(numbers)
        for number in range(len(first)):
            batches[numbers == number] = np.arange(first[number], stop[number])
        return np.stack([numbers, batches])


def measured(split: Split, sample: Examples, arrays: Sequence[str], last_bucket: int) -> np.ndarray:
    """Each example's length, which is that of the longest of its sequences."""
    found: list[np.ndarray] = []
    start = 0
    for chunk in split.chunks(stored.chunk_rows(sample)):
        own = {name: sequences.lengths(name, sequences.named(chunk)[name]) for name in arrays}
        for name, lengths in own.items():
            if lengths.max() > last_bucket:
                place = f"Training example {start + lengths.argmax():,}, in its {name},"
                raise sequences.too_long(place, lengths.max(), last_bucket)
        found.append(np.max(list(own.values()), 0))
        start += len(found[-1])
    return np.concatenate(found)


def sorted_into(limits: Sequence[int], lengths: np.ndarray, batch_size: int) -> list[LengthBucket]:
    """The buckets that have examples. Each has a whole batch at least, if the data has.

    One with less takes the longest examples of the buckets below it. If those are too few, they
    all join the next longer bucket.
    """
    ids = np.argsort(lengths, kind="stable")
    fitting = [0, *np.searchsorted(lengths[ids], limits, "right").tolist()]
    ends: list[tuple[int, int]] = []  # each bucket's length, and its end in `ids`
    end = len(ids)
    for limit, start in zip(limits[::-1], fitting[-2::-1], strict=True):
        if start < end and (end >= batch_size or not ends):
            ends.insert(0, (limit, end))
            end = min(start, end - batch_size)
    parts = np.split(ids, [end for _, end in ends[:-1]])
    return [LengthBucket(limit, np.sort(own)) for (limit, _), own in zip(ends, parts, strict=True)]
