"""How long a step waits for its batch when nothing is traced.

Tracing is slow, so the input's queue refills meanwhile and the traced step itself seldom waits.
"""

import collections
import contextlib
import statistics
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

_RECENT = 50
_SETTLE_SECONDS, _QUIET_SECONDS = 1.0, 0.003


@dataclass
class Reading:
    began: float
    steps: int = 0
    ended: float = 0.0


class ReadClock:
    """Times the reading of each window of batches, where it is done."""

    def __init__(self) -> None:
        self.at_once = 1  # the windows that are read at the same time
        self._lock, self._active = threading.Lock(), 0
        self._in_workers: collections.deque[float] = collections.deque(maxlen=_RECENT)
        self._readings: collections.deque[Reading] = collections.deque(maxlen=_RECENT)

    @contextlib.contextmanager
    def timing(self) -> Iterator[Reading]:
        """The reader sets `steps` on what this gives."""
        reading = Reading(time.perf_counter())
        with self._lock:
            self._active += 1
        try:
            yield reading
        finally:
            reading.ended = time.perf_counter()
            with self._lock:
                self._active -= 1
                self._readings.append(reading)

    def note_worker(self, seconds: float) -> None:
        """A batch's time in a worker process, over the number of workers. Pipes hide it here."""
        with self._lock:
            self._in_workers.append(seconds)

    def in_workers(self) -> float:
        with self._lock:
            return statistics.median(self._in_workers or [0.0])

    def readings(self) -> list[Reading]:
        with self._lock:
            return [reading for reading in self._readings if reading.steps]

    def settle(self) -> None:
        """Waits, a second at most, until the queue is full and reading has stopped."""
        deadline = time.perf_counter() + _SETTLE_SECONDS
        while (now := time.perf_counter()) < deadline:
            with self._lock:
                last = self._readings[-1].ended if self._readings else 0.0
                if not self._active and now - last > _QUIET_SECONDS:
                    return
            time.sleep(_QUIET_SECONDS / 3)


class InputSpeed(NamedTuple):
    """What is known of the input's speed, in milliseconds a step."""

    mode: str
    waited_ms: float = 0.0  # the mean wait of recent steps
    read_ms: float | None = None  # the time to read a batch; None for resident input

    def wait_ms(self, compute_ms: float) -> float:
        """Reading overlaps the step, so only the excess holds it up. Both figures err low."""
        return max(self.waited_ms, (self.read_ms or 0.0) - compute_ms)


class InputWatch:
    def __init__(self, mode: str, clock: ReadClock | None) -> None:
        self._mode, self._clock = mode, clock
        self._calls: collections.deque[tuple[int, float]] = collections.deque(maxlen=_RECENT)
        self._disturbed: collections.deque[tuple[float, float]] = collections.deque(maxlen=_RECENT)

    def note_call(self, steps_done: int, waited: float) -> None:
        """Before each call of the loop, with the seconds that all steps have waited so far."""
        if not self._calls:  # until now, Python was busy with tracing the loop
            self._disturbed.append((0.0, time.perf_counter()))
        self._calls.append((steps_done, waited))

    @contextlib.contextmanager
    def aside(self) -> Iterator[None]:
        """Surrounds our own work in Python, which would make a reader in Python look slow."""
        if self._clock:
            self._clock.settle()
        began = time.perf_counter()
        yield
        self._disturbed.append((began, time.perf_counter()))

    def speed(self) -> InputSpeed:
        (first, before), (last, now) = self._calls[0], self._calls[-1]
        return InputSpeed(self._mode, (now - before) / max(last - first, 1) * 1e3, self._read_ms())

    def _read_ms(self) -> float | None:
        readings = self._clock.readings() if self._clock else []
        if not self._clock or not readings:
            return None
        each = [(r.ended - r.began) / r.steps / self._clock.at_once * 1e3 for r in readings]
        calm = [
            ms
            for ms, reading in zip(each, readings, strict=True)
            if all(
                reading.ended < began or ended < reading.began for began, ended in self._disturbed
            )
        ]
        return max(statistics.fmean(calm) if calm else min(each), self._clock.in_workers() * 1e3)
