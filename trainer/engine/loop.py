"""Runs many steps in one call, with no Python between them and no wait for a device."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import tensorflow as tf

from trainer.base import internals
from trainer.engine import guard, xla
from trainer.engine.step import Step
from trainer.input.modes.mode import Window


class Loop:
    """The number of steps is an argument, so one trace serves the whole run."""

    def __init__(
        self,
        step: Step,
        plan: xla.Plan,
        trainable: Sequence[str],
        checks: Sequence[str],
        as_written: bool,
    ) -> None:
        """`as_written` keeps TensorFlow's optimiser from rearranging arithmetic.

        That regroups sums, and turns `embedding_lookup_sparse`'s gather into a copy of the table.
        """
        self._step, self._plan, self._trainable = step, plan, trainable
        self._checks = checks
        self._home, self._optimizer_options = step.strategy.home, {}
        if as_written:
            self._optimizer_options["arithmetic_optimization"] = False
        if plan.optimized_once:
            self._optimizer_options["disable_meta_optimizer"] = True
        self.step_function = tf.function(
            lambda window: step(window), jit_compile=plan.step_compiles, autograph=False
        )
        self.function: Any = None  # the concrete function of (window, count)
        self.placed: list[Any] = []  # its graphs as TensorFlow placed them

    def compile(self, window: Window) -> None:
        """Traces and places the loop, by running it for no steps."""
        function = tf.function(self._loop, jit_compile=self._plan.level == "loop", autograph=False)
        with tf.device(self._home):
            self.function = function.get_concrete_function(window, tf.TensorSpec((), tf.int32))
        with internals.placed_graphs() as self.placed:
            self.run(window, 0)

    def run(self, window: Window, count: int) -> None:
        """Returns when the steps have finished. Raises RunError if one of them was not finite."""
        options = self._optimizer_options
        with (
            tf.device(self._home),
            _optimizer_with(options) if options else contextlib.nullcontext(),
        ):
            fault = self.function(window, tf.constant(count))
        guard.raise_on(fault.numpy(), self._trainable, self._checks)

    def _loop(self, window: Window, count: tf.Tensor) -> tf.Tensor:
        # A loop's values stay on the device that they come from, and arguments come from the CPU.
        # Left there, they would make the host wait for a GPU twice in every step.
        with tf.device(self._home):
            count, window = tf.identity(count), window._replace(first=tf.identity(window.first))
            start = None if window.position is None else tf.identity(window.position)

        def body(index: tf.Tensor) -> list[tf.Tensor]:
            with tf.device(self._home):
                if self._plan.step_in_xla:
                    self.step_function(window._replace(position=None))
                else:
                    self._step(window._replace(position=None if start is None else start + index))
            return [index + 1]

        tf.while_loop(lambda index: index < count, body, [0], parallel_iterations=1, name="loop")
        return self._step.counters.fault.read_value()


@contextlib.contextmanager
def _optimizer_with(options: Mapping[str, bool]) -> Iterator[None]:
    before = tf.config.optimizer.get_experimental_options()
    tf.config.optimizer.set_experimental_options(options)
    try:
        yield
    finally:
        tf.config.optimizer.set_experimental_options({name: before.get(name) for name in options})
