"""When to record, evaluate and save, and how many steps a call runs."""

import collections
import math
from dataclasses import dataclass

import numpy as np

_CALL_SECONDS = 0.25  # a signal is answered this soon, and a call's overhead is lost in it
_MOST_EVALUATIONS = 20


@dataclass(frozen=True)
class Intervals:
    """In steps; 0 is never. They follow from the flags alone, so a resumed run has the same."""

    log: int
    evaluate: int
    checkpoint: int
    checkpoint_by_time: bool  # besides, so that a kill costs little

    @classmethod
    def of(
        cls,
        steps: int,
        steps_per_epoch: float | None,
        log_every: int | None,
        eval_every: int | None,
        checkpoint_every: int | None,
    ) -> "Intervals":
        per_epoch = steps_per_epoch or max(steps / 10, 100)
        epochs = math.ceil(steps / _MOST_EVALUATIONS / per_epoch)
        evaluate = math.ceil(epochs * per_epoch) if eval_every is None else eval_every
        checkpoint = evaluate if checkpoint_every is None else checkpoint_every
        log = log_every or min(
            n * 10**p for p in range(1, 20) for n in (1, 2, 5) if 100 * n * 10**p >= steps
        )
        return cls(log, evaluate, checkpoint, checkpoint_every is None)

    def until_next(self, step: int) -> int:
        return min(
            every - step % every for every in (self.log, self.evaluate, self.checkpoint) if every
        )


def due(every: int, step: int) -> bool:
    return every > 0 and step % every == 0


class CallTimer:
    """Times the calls. How the steps are grouped into calls never changes a result."""

    def __init__(self, steps_per_loop: int | None) -> None:
        self._fixed = steps_per_loop
        self._calls: collections.deque[tuple[float, int]] = collections.deque(maxlen=2000)
        self._unsteady_ms: float | None = None
        self._since_record = [0.0, 0]
        self.steps = steps_per_loop or 1  # for the next call

    def note(self, steps: int, seconds: float, slowed: bool) -> None:
        each = max(seconds / steps, 1e-9)
        if self._unsteady_ms is None or slowed:  # the first call still sets up kernels
            self._unsteady_ms = each * 1e3
        else:
            self._calls.append((each * 1e3, steps))
            self._since_record = [self._since_record[0] + seconds, self._since_record[1] + steps]
        self.steps = self._fixed or max(min(int(_CALL_SECONDS / each), 16 * self.steps), 1)

    def steady_ms(self) -> float | None:
        """The median step, or the latest if every call was the first or was traced."""
        if not self._calls:
            return self._unsteady_ms
        times, counts = np.array(sorted(self._calls)).T
        return float(times[np.searchsorted(np.cumsum(counts), counts.sum() / 2)])

    def take_recent_ms(self) -> float | None:
        (seconds, steps), self._since_record = self._since_record, [0.0, 0]
        return seconds / steps * 1e3 if steps else self.steady_ms()
