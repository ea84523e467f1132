"""Reads, on the host, the rows that this process needs for a run of steps."""

import itertools
from collections.abc import Generator
from typing import NamedTuple

import numpy as np
from trainer.input.waits import ReadClock

from trainer.base.errors import UsageError
from trainer.batching import Rows
from trainer.data import Examples, Generated, Split, join_arrays

from .. import generators, order
from .mode import InputPlan

# A window is large enough to make a call's overhead small, and small enough to come soon.
_WINDOW_BYTES, _WINDOW_SECONDS, _WINDOW_STEPS = 4 << 20, 0.05, 100
_LARGEST_WINDOW_BYTES = 256 << 20


class Block(NamedTuple):
    steps: int  # how many of the first rows of `rows` are real; the rest repeat the last
    rows: Rows  # arrays of shape (window steps, this process's rows, ...)
    is_other_shape: bool = False  # then `rows` is one global batch, with no axis of steps


class Reader:
    def __init__(self, plan: InputPlan) -> None:
        self._plan = plan
        self.clock = ReadClock()
        first, last = min(plan.devices), max(plan.devices)
        self.columns = range(plan.split.rows_of(first).start, plan.split.rows_of(last).stop)
        self.columns = plan.own_rows or self.columns
        # Workers that share a step need windows of one length, though their rows may differ.
        rows = plan.split.batch_size if plan.own_rows else len(self.columns)
        step_bytes = plan.sample.bytes_per_example() * rows
        step_seconds = max(plan.seconds_per_example * rows, 1e-9)
        most = min(_WINDOW_BYTES / step_bytes, _WINDOW_STEPS)
        steps = min(most, _WINDOW_SECONDS / step_seconds)
        if plan.steps_per_loop:
            steps = most = min(plan.steps_per_loop, _LARGEST_WINDOW_BYTES / step_bytes)
        # A window's steps, and the most that they could be if reading were faster.
        self.steps, self.most_steps = (min(max(int(n), 1), plan.steps) for n in (steps, most))

    def blocks(self, done: int) -> Generator[Block, None, None]:
        """Every block from step `done` + 1 to the end of the run."""
        if isinstance(self._plan.source, Generated):
            yield from self._generated(self._plan.source, done)
        else:
            yield from map(self.block, range(done, self._plan.steps, self.steps))

    def block(self, done: int) -> Block:
        """One block of a split. Threads may ask for blocks in any order."""
        split, count = self._plan.source, min(self.steps, self._plan.steps - done)
        assert isinstance(split, Split)
        if buckets := self._plan.length_buckets:
            ids, epochs = buckets.examples_at(self._plan.batches_read(done), count, self.columns)
        else:
            positions = self._positions(done, count)
            ids, epochs = order.examples_at(positions, len(split), self._plan.seed)
        with self.clock.timing() as reading:
            if crops := self._plan.crops:
                examples = self._plan.storer(crops.take(ids.ravel(), epochs.ravel()))
            else:
                examples = split.take(ids.ravel())
            examples = examples.map(lambda array: array.reshape(*ids.shape, *array.shape[1:]))
            reading.steps = count
        return self._padded(Rows(examples, ids, epochs))

    def filler(self) -> Block:
        """Rows of the usual shapes, for a window whose steps are not run."""
        ids = np.zeros((self.steps, len(self.columns)), np.int64)
        return Block(1, Rows(self._plan.sample.map(lambda array: array[ids]), ids, ids))

    def _generated(self, source: Generated, done: int) -> Generator[Block, None, None]:
        made = generators.rows(
            source,
            self._plan.split.batch_size,
            self._plan.seed,
            range(self._plan.batches_read(done) + 1, self._plan.batches_read(self._plan.steps) + 1),
            self._plan.feed_workers,
            self.clock.note_worker,
        )
        try:
            while done < self._plan.steps:
                batches: list[Rows] = []
                failure = other = None
                try:
                    with self.clock.timing() as reading:
                        for batch in itertools.islice(made, self.steps):
                            reading.steps += 1
                            if not (own := self._own_rows(batch, done + len(batches) + 1)):
                                other = batch._replace(examples=self._plan.storer(batch.examples))
                                break
                            batches.append(own)
                except Exception as error:
                    failure = error
                if batches:  # the steps before a failure still run
                    yield self._padded(_stacked(batches))
                if failure:
                    raise failure
                if other:
                    yield Block(1, other, is_other_shape=True)
                done += len(batches) + bool(other)
        finally:
            made.close()

    def _own_rows(self, batch: Rows, step: int) -> Rows | None:
        """None unless it has the usual shapes."""
        if len(batch.ids) != self._plan.split.batch_size:
            return None
        own, sample = batch.part(self.columns.start, len(self.columns)), self._plan.sample
        stored = self._plan.storer(own.examples)
        found, first = (e.map(lambda a: f"{a.dtype} of {a.ndim} axes") for e in (stored, sample))
        if found != first:
            raise UsageError(
                f"The batch for step {step} is {tuple(found)}, and the first was "
                f"{tuple(first)}. Keep each array's type and number of axes fixed."
            )
        found, first = (e.map(lambda a: a.shape[1:]) for e in (stored, sample))
        return own._replace(examples=stored) if found == first else None

    def _positions(self, done: int, count: int) -> np.ndarray:
        starts = np.arange(done, done + count, dtype=np.int64) * self._plan.split.batch_size
        return self._plan.offset + starts[:, None] + np.asarray(self.columns, np.int64)

    def _padded(self, rows: Rows) -> Block:
        count = len(rows.ids)
        if count < self.steps:
            rows = rows.map(lambda array: array[np.minimum(np.arange(self.steps), count - 1)])
        return Block(count, rows)


def _stacked(batches: list[Rows]) -> Rows:
    examples, *numbers = zip(*batches, strict=True)
    fields = (join_arrays(np.stack, field) for field in zip(*examples, strict=True))
    return Rows(Examples(*fields), *map(np.stack, numbers))
