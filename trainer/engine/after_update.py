"""Runs a task's `after_update` as a pure function of the weights, on each copy of them."""

import functools
from collections.abc import Callable, Collection, Mapping
from typing import Any

import tensorflow as tf

from trainer.base import hashing
from trainer.base.errors import UsageError
from trainer.engine.graph import partition, xla
from trainer.engine.graph.partition import Partitioned
from trainer.engine.model import eager_mode
from trainer.engine.model.network import Network
from trainer.engine.runtime.part_runner import Stages, run_once
from trainer.engine.runtime.weights import WeightReader
from trainer.engine.state import homes
from trainer.randomness import LayerDraws


class AfterUpdate:
    def __init__(
        self,
        network: Network,
        reader: WeightReader,
        in_place: Collection[str],
        seed: int,
        is_eager: bool = False,
        stages: Stages | None = None,
    ) -> None:
        """`stages` is given if the model runs block by block."""
        self._network, self._reader, self._stages = network, reader, stages
        self._is_eager = is_eager

        def hook(values: Mapping[str, tf.Tensor], step: tf.Tensor) -> dict[str, tf.Tensor]:
            key = functools.partial(hashing.combine, hashing.PHASE, seed, step)
            draws = eager_mode.Draws(key, network.warn) if is_eager else LayerDraws(key)
            with network.tracing(values, draws) as scope:
                before = {p: scope.get_current_value(v) for p, v in network.variables.items()}
                network.task.after_update(step)
                after = {p: scope.get_current_value(v) for p, v in network.variables.items()}
            return {path: value for path, value in after.items() if value is not before[path]}

        self._specs = network.specs(but=in_place)
        self._function: Any = None
        if is_eager:
            self._function = eager_mode.untraced()(hook)
            return
        function = tf.function(hook, autograph=False)
        self._traced = function.get_concrete_function(self._specs, tf.TensorSpec((), tf.int64))
        if not self._traced.structured_outputs:
            raise UsageError(
                "The task's `after_update` assigns to no weight of its model or of a layer that it "
                "keeps. It is traced once, so Python code in it would not run again: use "
                "`weight.assign(...)` there, and `on_record` or a callback for anything else."
            )

    def cannot_compile(self) -> str:
        compiler = xla.Compiler(strict=False)
        partition.divided(self._traced, compiler)
        return "`after_update` has an op that XLA lacks" if compiler.failures else ""

    def follow(self, plan: xla.Plan, divide: Callable[..., Partitioned]) -> None:
        """Call it before the step is traced."""
        compiler = xla.Compiler(strict=False) if plan.update_is_program else None
        self._function = self._function or divide(self._traced, compiler)

    def __call__(self, step: tf.Tensor) -> None:
        with tf.name_scope("update"), tf.name_scope("after_update"):
            # All copies are computed first, as each may read a weight that has only one.
            self._reader.assign(self._new_values(step))

    def _new_values(self, step: tf.Tensor) -> list[dict[str, tf.Tensor]]:
        """Those of the weights that the hook assigns to: for each copy, or once for all."""
        reader = self._reader
        if self._is_eager:  # once, so that it prints once
            return [self._function(reader.read({0: self._specs}, {0: ""})[0], step)]
        if self._stages:
            return [run_once(self._function, reader, self._stages, 0, step)]
        found = []
        most_copied = max((reader.variables[path] for path in self._function.results), key=len)
        for copy, home in enumerate(homes(most_copied)):
            with tf.device(home):
                found.append(run_once(self._function, reader, None, copy, step))
        return found
