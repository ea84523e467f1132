"""Batches come from Python: a background thread reads them and copies them to the devices."""

import contextlib
import functools
import math
import queue
import threading
import time
from collections.abc import Generator
from typing import NamedTuple

import tensorflow as tf

from trainer.batching import Rows
from trainer.step_input import Cursor, Window, home_of

from .mode import InputMode, InputPlan
from .reading import Block, Reader

_QUEUED_WINDOWS = 2
_WINDOWS_HELD = _QUEUED_WINDOWS + 2  # with the one in use, and one that waits for room
_POLL_SECONDS = 0.1


class _Steps(NamedTuple):
    done: range  # the steps done before each
    window: Window
    other_shape: Rows | None


class Feed(InputMode):
    name = "feed"

    def __init__(self, plan: InputPlan) -> None:
        super().__init__(plan)
        self.reader = Reader(plan)
        self.clock, self.own_rows = self.reader.clock, plan.own_rows
        self._queue: queue.Queue[_Steps | BaseException] = queue.Queue(_QUEUED_WINDOWS)
        self._closed = threading.Event()
        self._thread: threading.Thread | None = None
        self._current: _Steps | None = None

    @property
    def most_steps_held(self) -> int:
        """The steps whose rows may be on the devices at once, however fast they are read."""
        longest = self.reader.most_steps
        return longest * min(_WINDOWS_HELD, math.ceil(self.plan.steps / longest))

    def blocks(self, done: int) -> Generator[Block, None, None]:
        return self.reader.blocks(done)

    def ready(self, done: int, timeout: float) -> bool:
        if self._current and done in self._current.done:
            return True
        if self._thread is None:
            self._thread = threading.Thread(
                target=self._produce, args=(done,), name="input", daemon=True
            )
            self._thread.start()
        started = time.perf_counter()
        try:
            item = self._queue.get(timeout=timeout)
        except queue.Empty:
            return False
        finally:
            self.waited += time.perf_counter() - started
        if isinstance(item, BaseException):
            raise item
        assert done in item.done, "steps are taken in order"
        self._current = item
        return True

    def window(self, done: int) -> tuple[Window, int]:
        while not self.ready(done, _POLL_SECONDS):
            pass
        assert self._current
        steps, window, _ = self._current
        return window._replace(position=tf.constant(done - steps.start)), steps.stop - done

    def other_shape(self, done: int) -> Rows | None:
        self.window(done)
        return self._current and self._current.other_shape

    def rows(self, batches: Rows, cursor: Cursor, replica: int) -> Rows:
        def of_step(tensor: tf.Tensor) -> tf.Tensor:
            with tf.device(home_of(tensor, list(self.plan.devices.values())[replica])):
                return cursor.take(tensor)

        return batches.map(of_step)

    def close(self) -> None:
        self._closed.set()
        if self._thread:
            self._thread.join(timeout=3)  # a generator that hangs must not hang the exit

    def _produce(self, done: int) -> None:
        try:
            with contextlib.closing(self.blocks(done)) as blocks:
                for block in blocks:
                    other = block.rows if block.is_other_shape else None
                    window = self._filler if other else self._on_devices(block, done)
                    if not self._offer(_Steps(range(done, done + block.steps), window, other)):
                        return
                    done += block.steps
            raise ValueError(f"There is no batch after step {done}, the schedule's last.")
        except BaseException as error:
            self._offer(error)

    def _offer(self, item: _Steps | BaseException) -> bool:
        while not self._closed.is_set():
            with contextlib.suppress(queue.Full):
                self._queue.put(item, timeout=_POLL_SECONDS)
                return True
        return False

    @functools.cached_property
    def _filler(self) -> Window:
        return self._on_devices(self.reader.filler(), 0)

    def _on_devices(self, block: Block, done: int) -> Window:
        def part(replica: int, device: str) -> Rows:
            rows = self.own_rows or self.plan.split.rows_of(replica)
            start = rows.start - self.reader.columns.start

            def copy(array: tf.Tensor) -> tf.Tensor:
                with tf.device(home_of(array, device)):
                    return tf.identity(array[:, start : start + len(rows)])

            return block.rows.map(copy)

        parts = tuple(part(*replica) for replica in self.plan.devices.items())
        return Window(tf.constant(done, tf.int64), parts)
