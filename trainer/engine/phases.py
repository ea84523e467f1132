"""A whole step: each phase's update in turn, as often as it is due, and then the task's hook."""

import contextlib
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import tensorflow as tf

from trainer.base import scopes
from trainer.engine.step import Step
from trainer.input.modes.mode import Window


class Turn(NamedTuple):
    name: str  # empty for the one update of a task with no phases
    step: Step
    every: int = 1
    repeats: int = 1


@dataclass(frozen=True)
class Phases:
    turns: Sequence[Turn]
    done: tf.Variable  # the run's count of steps; a task with no phases shares it with its update
    after_update: Callable[[tf.Tensor], None] | None

    @property
    def period(self) -> int:
        """After so many steps, the same phases are due again."""
        return math.lcm(*(turn.every for turn in self.turns))

    def __call__(self, window: Window, beat: tf.Tensor | None = None) -> None:
        """`beat` equals the steps done, modulo the period. It is an int32, which a GPU keeps on the
        host, so that the host need not wait to learn which phases are due."""
        counts_itself = self.turns[0].step.counters.step is self.done
        done: Any = None if counts_itself and not self.after_update else self.done.read_value()
        for turn in self.turns:
            with (
                tf.name_scope(scopes.task_phase(turn.name))
                if turn.name
                else contextlib.nullcontext()
            ):
                self._take(turn, window, done, done if beat is None else beat)
        if self.after_update:
            self.after_update(done + 1)
        if not counts_itself:
            with tf.name_scope("update"):
                self.done.assign(done + 1, read_value=False)

    def _take(self, turn: Turn, window: Window, done: tf.Tensor, beat: tf.Tensor) -> None:
        if turn.every == turn.repeats == 1:
            return turn.step(window, done)

        def once(index: tf.Tensor) -> list[tf.Tensor]:
            turn.step(window, done)
            return [index + 1]

        count = turn.repeats
        if turn.every > 1:  # 1 in the last step of each so many, and else 0
            count *= tf.cast((beat % turn.every + 1) // turn.every, tf.int32)
        tf.while_loop(lambda index: index < count, once, [0], parallel_iterations=1, name="repeat")
