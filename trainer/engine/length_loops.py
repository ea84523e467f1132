"""Runs each step in the loop that was traced for its length."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import tensorflow as tf

from trainer.engine.loop import Loop
from trainer.step_input import Window


class LengthLoops:
    """Stands in for a `Loop`. Its graphs are those of the longest bucket.

    The host knows every step's bucket, so it chooses, and no graph holds a branch.
    """

    def __init__(
        self, loops: Mapping[int, Loop], lengths_at: Callable[[int, int], list[int]]
    ) -> None:
        self.loops, self._lengths_at = loops, lengths_at
        self.longest = loops[max(loops)]
        self.step_function, self.beat = self.longest.step_function, self.longest.beat

    @property
    def function(self) -> Any:
        return self.longest.function

    @property
    def placed(self) -> list[Any]:
        return self.longest.placed

    def at(self, done: int) -> tuple[int | None, Loop]:
        (length,) = self._lengths_at(done, 1)
        return length, self.loops[length]

    def compile(self, window: Window) -> None:
        for loop in self.loops.values():
            loop.compile(window)

    def run(self, window: Window, done: int, count: int) -> None:
        """As `Loop.run`. It waits for the devices only after the last step."""
        first = None if window.position is None else done - int(window.position)
        noted: Sequence[Any] = ()
        for length, steps in itertools.groupby(self._lengths_at(done, count)):
            if first is not None:
                window = window._replace(position=tf.constant(done - first))
            in_a_row = len(list(steps))
            noted = self.loops[length].launch(window, done, in_a_row)
            done += in_a_row
        if noted:
            self.longest.check(noted)
