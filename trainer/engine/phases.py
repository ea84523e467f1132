"""A whole step: each phase's update in turn, as often as it is due, and then the task's hook."""

import contextlib
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import tensorflow as tf

from trainer.base import scopes
from trainer.engine.step import Step
from trainer.engine.train_step import TrainStep
from trainer.step_input import Window


class ScheduledPhase(NamedTuple):
    name: str  # empty for the one update of a task with no phases
    step: Step | TrainStep
    every: int = 1
    repeats: int = 1


@dataclass(frozen=True)
class Phases:
    phases: Sequence[ScheduledPhase]
    done: tf.Variable  # the run's count of steps; a task with no phases shares it with its update
    after_update: Callable[[tf.Tensor], None] | None

    @property
    def period(self) -> int:
        """After so many steps, the same phases are due again."""
        return math.lcm(*(phase.every for phase in self.phases))

    def __call__(self, window: Window, beat: tf.Tensor | None = None) -> None:
        """`beat` equals the steps done, modulo the period. It is an int32, which a GPU keeps on the
        host, so that the host need not wait to learn which phases are due."""
        counts_itself = self.phases[0].step.counters.step is self.done
        done: Any = None if counts_itself and not self.after_update else self.done.read_value()
        for phase in self.phases:
            with (
                tf.name_scope(scopes.task_phase(phase.name))
                if phase.name
                else contextlib.nullcontext()
            ):
                self._run(phase, window, done, done if beat is None else beat)
        if self.after_update:
            self.after_update(done + 1)
        if not counts_itself:
            with tf.name_scope("update"):
                self.done.assign(done + 1, read_value=False)

    def _run(self, phase: ScheduledPhase, window: Window, done: tf.Tensor, beat: tf.Tensor) -> None:
        if phase.every == phase.repeats == 1:
            return phase.step(window, done)

        def once(index: tf.Tensor) -> list[tf.Tensor]:
            phase.step(window, done)
            return [index + 1]

        count = phase.repeats
        if phase.every > 1:  # 1 in the last step of each so many, and else 0
            count *= tf.cast((beat % phase.every + 1) // phase.every, tf.int32)
        tf.while_loop(lambda index: index < count, once, [0], parallel_iterations=1, name="repeat")
