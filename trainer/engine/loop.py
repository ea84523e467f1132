"""Runs many steps in one call, with no Python and no host transfer between them."""

import contextlib
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from trainer import internals
from trainer.engine.step import Step
from trainer.input.modes.mode import Window


class Loop:
    """The number of steps is an argument, so one trace serves the whole run."""

    def __init__(self, step: Step, xla_level: str) -> None:
        self._step, self._level = step, xla_level
        self._compiled = xla_level in ("step", "loop")
        self.traces = 0
        self.step_function = tf.function(
            self._one_step, jit_compile=self._compiled, autograph=False
        )
        self.function: Any = None  # the concrete function of (window, count)
        self.placed: list[Any] = []  # its graphs as TensorFlow placed them

    def compile(self, window: Window) -> None:
        """Traces and places the loop, by running it for no steps."""
        function = tf.function(self._loop, jit_compile=self._level == "loop", autograph=False)
        with tf.device(self._step.strategy.home):
            self.function = function.get_concrete_function(window, tf.TensorSpec((), tf.int32))
        with internals.placed_graphs() as self.placed:
            self.run(window, 0)

    def run(self, window: Window, count: int) -> None:
        """Returns when the steps have finished. Raises RunError if one of them was not finite."""
        foreign = self._step.replicas.shard_function.foreign
        kept = _gathers_kept() if foreign else contextlib.nullcontext()
        with tf.device(self._step.strategy.home), kept:
            fault = self.function(window, tf.constant(count))
        self._step.guard.raise_on(fault.numpy())

    def _one_step(self, window: Window) -> None:
        self.traces += 1
        self._step(window)

    def _loop(self, window: Window, count: tf.Tensor) -> tf.Tensor:
        # A loop's values stay on the device that they come from, and arguments come from the CPU.
        # Left there, they would make the host wait for a GPU twice in every step.
        count, start = (x if x is None else tf.identity(x) for x in (count, window.position))

        def body(index: tf.Tensor) -> list[tf.Tensor]:
            with tf.device(self._step.strategy.home):
                if self._compiled:
                    self.step_function(window._replace(position=None))
                else:
                    self._one_step(
                        window._replace(position=None if start is None else start + index)
                    )
            return [index + 1]

        tf.while_loop(lambda index: index < count, body, [0], parallel_iterations=1, name="loop")
        return self._step.guard.fault.read_value()


@contextlib.contextmanager
def _gathers_kept() -> Iterator[None]:
    """Grappler turns `embedding_lookup_sparse`'s gather into a read, which copies the table."""
    before = tf.config.optimizer.get_experimental_options().get("arithmetic_optimization")
    tf.config.optimizer.set_experimental_options({"arithmetic_optimization": False})
    try:
        yield
    finally:
        tf.config.optimizer.set_experimental_options({"arithmetic_optimization": before})
