"""Runs many steps in one call, with no Python between them and no wait for a device."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import tensorflow as tf

from trainer.base import garbage, internals
from trainer.engine.graph import xla
from trainer.engine.optim import guard
from trainer.engine.phases import Phases
from trainer.step_input import Window


class Loop:
    """The number of steps is an argument, so one trace serves the whole run."""

    def __init__(
        self,
        step: Phases,
        home: str,
        plan: xla.Plan,
        faults: Sequence[guard.Faults],
        as_written: bool,
    ) -> None:
        """`as_written` keeps TensorFlow's optimiser from rearranging arithmetic.

        That regroups sums, and turns `embedding_lookup_sparse`'s gather into a copy of the table.
        """
        self._step, self._plan, self._faults = step, plan, faults
        self._home, self._optimizer_options = home, {}
        if as_written:
            self._optimizer_options["arithmetic_optimization"] = False
        if plan.optimized_once:
            self._optimizer_options["disable_meta_optimizer"] = True
        self.step_function = tf.function(
            lambda window, beat: step(window, beat),
            jit_compile=plan.step_compiles,
            autograph=False,
        )
        self.function: Any = None  # the concrete function of (window, count, beat)
        self.placed: list[Any] = []  # its graphs as TensorFlow placed them

    @garbage.kept_cheap
    def compile(self, window: Window, specs: Window | None = None) -> None:
        """Traces and places the loop, by running it for no steps. `specs` may leave sizes open."""
        function = tf.function(self._loop, jit_compile=self._plan.level == "loop", autograph=False)
        with tf.device(self._home):
            count = tf.TensorSpec((), tf.int32)
            self.function = function.get_concrete_function(specs or window, count, self.beat(0))
        with internals.placed_graphs() as self.placed:
            self.run(window, 0, 0)
        garbage.give_back()

    def run(self, window: Window, done: int, count: int) -> None:
        """Returns when the steps have finished. Raises RunError if one of them was not finite."""
        self.check(self.launch(window, done, count))

    def launch(self, window: Window, done: int, count: int) -> Sequence[Any]:
        """Queues the steps. What it returns has the first fault of these and all earlier ones."""
        options = self._optimizer_options
        with (
            tf.device(self._home),
            _optimizer_with(options) if options else contextlib.nullcontext(),
        ):
            return self.function(window, tf.constant(count), self.beat(done))

    def check(self, noted: Sequence[tf.Tensor]) -> None:
        guard.raise_on_first([each.numpy() for each in noted], self._faults)

    def at(self, done: int) -> tuple[int | None, "Loop"]:
        """The length bucket of the step after `done`, if there are such, and the loop for it."""
        return None, self

    def beat(self, done: int) -> tf.Tensor | None:
        """What tells the step which phases are due, if the host has to know that."""
        is_needed = self._step.period > 1 and not self._plan.step_in_xla
        return tf.constant(done % self._step.period) if is_needed else None

    def _loop(self, window: Window, count: tf.Tensor, beat: tf.Tensor | None) -> list[tf.Tensor]:
        # A loop's values stay on the device that they come from, and arguments come from the CPU.
        # Left there, they would make the host wait for a GPU twice in every step.
        with tf.device(self._home):
            count, window = tf.identity(count), window._replace(first=tf.identity(window.first))
            start, beat = (None if n is None else tf.identity(n) for n in (window.position, beat))

        def body(index: tf.Tensor) -> list[tf.Tensor]:
            with tf.device(self._home):
                if self._plan.step_in_xla:
                    self.step_function(window._replace(position=None), None)
                else:
                    position, now = (None if n is None else n + index for n in (start, beat))
                    self._step(window._replace(position=position), now)
            return [index + 1]

        tf.while_loop(lambda index: index < count, body, [0], parallel_iterations=1, name="loop")
        return [each.variable.read_value() for each in self._faults]


@contextlib.contextmanager
def _optimizer_with(options: Mapping[str, bool]) -> Iterator[None]:
    before = tf.config.optimizer.get_experimental_options()
    tf.config.optimizer.set_experimental_options(options)
    try:
        yield
    finally:
        tf.config.optimizer.set_experimental_options({name: before.get(name) for name in options})
