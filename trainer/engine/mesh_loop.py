"""Runs the steps on a mesh: in one program with their loop, or else in one launch each."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from trainer.base import garbage
from trainer.engine.loop import Loop
from trainer.spmd.program import Program, Rows
from trainer.spmd.store import Store
from trainer.step_input import Window


class MeshLoop(Loop):
    def __init__(self, store: Store, rows: Rows, *of_loop: Any) -> None:
        super().__init__(*of_loop)
        self._store, self._rows, self._has_loop = store, rows, self._plan.level == "loop"

    @garbage.kept_cheap
    def compile(self, window: Window, specs: Window | None = None) -> None:
        given = (specs or self._rows.whole(window))._replace(position=None)
        traced = tf.function(self._steps, jit_compile=True, autograph=False)
        with tf.device(self._home):
            function = traced.get_concrete_function(given, tf.TensorSpec((), tf.int32))
        self._program = Program(self._store, function, self._rows)
        built = self._program.built_for((window._replace(position=None), tf.constant(0)))
        self.function, self.module, self.executable = function, built.module, built.executable
        garbage.give_back()

    def launch(self, window: Window, done: int, count: int) -> Sequence[tf.Variable]:
        arguments = window._replace(position=None), tf.constant(count)
        self._program.launch(arguments, 1 if self._has_loop else count)
        return [each.variable for each in self._faults]

    def _steps(self, window: Window, count: tf.Tensor) -> None:
        def body(index: tf.Tensor) -> list[tf.Tensor]:
            self._step(window, None)
            return [index + 1]

        if self._has_loop:
            tf.while_loop(
                lambda index: index < count, body, [0], parallel_iterations=1, name="loop"
            )
        else:
            self._step(window, None)
