"""The data set lives in variables on the replicas' devices, and is shuffled and gathered there."""

import functools
import math
from typing import Any

import numpy as np
import tensorflow as tf
from tqdm import tqdm

from trainer.base import device_names
from trainer.base.errors import UsageError
from trainer.batching import Rows
from trainer.data import Examples, Split
from trainer.step_input import Cursor, Window, home_of

from .. import order, stored
from .mode import InputMode, InputPlan

# The order is worked out for this many examples at once. Step by step, its arithmetic would take
# a third of a small model's step.
_WINDOW_EXAMPLES = 1 << 16
VARIABLE_NAME = "resident_data"
# One trace serves every replica and run: tracing it takes as long as tracing a small model.
_ANY_ORDER = tf.function(
    order.permuted,
    [tf.TensorSpec([None, None], tf.int64), *[tf.TensorSpec((), tf.int64)] * 3],
    autograph=False,
)
_COMPILED_ORDER = tf.function(order.examples_at, jit_compile=True, autograph=False)


class Resident(InputMode):
    name = "resident"

    def __init__(self, plan: InputPlan) -> None:
        super().__init__(plan)
        assert isinstance(plan.source, Split)
        self._size = len(plan.source)
        self._parts = plan.split.replicas if plan.resident_split else 1
        if self._size < self._parts:
            raise UsageError(
                f"--resident_split: {self._size} examples cannot be split between {self._parts} "
                "replicas. Drop the flag."
            )
        self._replicas = list(plan.devices.items())
        self._variables = self._load(plan.source)
        self._steps = plan.steps_per_loop or max(_WINDOW_EXAMPLES // plan.split.batch_size, 1)
        self._steps = min(
            self._steps, plan.steps, max(64 * _WINDOW_EXAMPLES // plan.split.batch_size, 1)
        )
        self._current: tuple[range, Window] | None = None

    def window(self, done: int) -> tuple[Window, int]:
        if self._current is None or done not in self._current[0]:
            orders = [self._order_on(device, replica, done) for replica, device in self._replicas]
            self._current = (
                range(done, done + self._steps),
                Window(tf.constant(done, tf.int64), tuple(orders)),
            )
        steps, window = self._current
        return window, steps.stop - done

    def rows(self, batches: Any, cursor: Cursor, replica: int) -> Rows:
        number, device = self._replicas[replica]
        part, (ids, epochs) = number % self._parts, map(cursor.take, batches)

        def gather(variable: tf.Variable) -> tf.Tensor:
            with tf.device(variable.device):
                return tf.gather(variable, ids)

        examples = self._variables[device, part].map(gather)
        if self.plan.one_hot:
            examples = self.plan.one_hot.unpacked(examples)
        return Rows(examples, ids * self._parts + part if self._parts > 1 else ids, epochs)

    def _order_on(self, device: str, replica: int, done: int) -> tuple[tf.Tensor, ...]:
        """A replica's examples and epochs in the window that begins after `done` steps."""
        rows, part = self.plan.split.rows_of(replica), replica % self._parts
        start, stride = (
            (0, len(rows)) if self._parts > 1 else (rows.start, self.plan.split.batch_size)
        )
        done, start = (
            self.plan.batches_read(done),
            start + self.plan.offset % self.plan.split.batch_size,
        )
        with tf.device(device):
            if buckets := self.plan.length_buckets:  # the host has their order, as it runs them
                return tuple(map(tf.identity, buckets.examples_at(done, self._steps, rows)))
            # NumPy works out a short run's only window before TensorFlow has set its function up.
            by_numpy = self.plan.steps <= self._steps and device_names.kind(device) == "CPU"
            count = functools.partial(np.arange if by_numpy else tf.range, dtype="int64")
            positions = (count(self._steps)[:, None] + done) * stride + count(len(rows)) + start
            size, seed = self._size_of(part), (self.plan.seed + part * 0x632BE5AB) % 2**32
            if by_numpy:
                return tuple(map(tf.constant, order.examples_at(positions, size, seed)))
            # Compiling it saves a small model 3% of its time, which only a long run earns back.
            if self.compiled and self.plan.steps > 100 * self._steps:
                return _COMPILED_ORDER(positions, size, seed)
            return _ANY_ORDER(positions, size, math.isqrt(size), seed)

    def _size_of(self, part: int) -> int:
        return len(range(part, self._size, self._parts))

    def _load(self, split: Split) -> dict[tuple[str, int], Examples]:
        """Chunk by chunk, so that the host never holds a second copy."""
        sample = self.plan.as_resident(self.plan.sample)
        variables = {}
        for replica, device in self._replicas:
            part = replica % self._parts
            if (device, part) not in variables:
                empty = functools.partial(_empty, rows=self._size_of(part), device=device)
                variables[device, part] = sample.map(empty)
        start = 0
        with tqdm(
            total=self._size, desc="loading", unit=" rows", leave=False, disable=None, delay=1
        ) as bar:
            for chunk in map(
                self.plan.as_resident, split.chunks(stored.chunk_rows(self.plan.sample))
            ):
                for (_, part), target in variables.items():
                    skip = (part - start) % self._parts
                    for variable, array in zip(target.arrays(), chunk.arrays(), strict=True):
                        own, at = array[skip :: self._parts], (start + skip) // self._parts
                        with tf.device(variable.device):
                            _write(variable, at, own)
                start += len(chunk.arrays()[0])
                bar.update(len(chunk.arrays()[0]))
        return variables


def _write(variable: tf.Variable, start: int, rows: np.ndarray) -> None:
    if not len(rows):
        return
    values = tf.constant(rows, variable.dtype)
    if device_names.kind(variable.device) == "GPU":
        # There, a scatter of integers would take the whole variable to the host and back.
        tf.raw_ops.ResourceStridedSliceAssign(
            ref=variable.handle, begin=[start], end=[start + len(rows)], strides=[1], value=values
        )
    else:  # a scatter copies whole rows, 70 times as fast as a slice, which goes byte by byte
        variable.scatter_update(tf.IndexedSlices(values, np.arange(start, start + len(rows))))


def _empty(like: np.ndarray, rows: int, device: str) -> tf.Variable:
    dtype = tf.string if like.dtype == object else like.dtype
    with tf.device(home_of(like, device)):
        return tf.Variable(
            tf.zeros((rows, *like.shape[1:]), dtype), trainable=False, name=VARIABLE_NAME
        )
