"""Runs a task's `after_update` as a pure function of the weights, on each copy of them."""

from collections.abc import Collection, Mapping
from typing import Any

import tensorflow as tf

from trainer.base import hashing
from trainer.base.errors import UsageError
from trainer.engine import xla
from trainer.engine.network import Network
from trainer.engine.segments import Segments
from trainer.engine.state import Copies, homes
from trainer.randomness import LayerDraws


class AfterUpdate:
    def __init__(
        self, network: Network, weights: Mapping[str, Copies], in_place: Collection[str], seed: int
    ) -> None:
        self._network, self._weights = network, weights

        def hook(values: Mapping[str, tf.Tensor], step: tf.Tensor) -> dict[str, tf.Tensor]:
            draws = LayerDraws(lambda: hashing.combine(hashing.PHASE, seed, step))
            with network.tracing(values, draws) as scope:
                before = {p: scope.get_current_value(v) for p, v in network.variables.items()}
                network.task.after_update(step)
                after = {p: scope.get_current_value(v) for p, v in network.variables.items()}
            self._read = [
                path
                for path, value in values.items()
                if value.consumers() or any(value is v for p, v in after.items() if p != path)
            ]
            return {path: value for path, value in after.items() if value is not before[path]}

        self._specs = network.specs(but=in_place)
        function = tf.function(hook, autograph=False)
        self._traced = function.get_concrete_function(self._specs, tf.TensorSpec((), tf.int64))
        self._function: Any = None
        if not self._traced.structured_outputs:
            raise UsageError(
                "The task's `after_update` assigns to no weight of its model or of a layer that it "
                "keeps. It is traced once, so Python code in it would not run again: use "
                "`weight.assign(...)` there, and `on_record` or a callback for anything else."
            )

    def cannot_compile(self) -> str:
        compiler = xla.Compiler(strict=False)
        Segments(self._traced, compiler)
        return "`after_update` has an op that XLA lacks" if compiler.failures else ""

    def follow(self, plan: xla.Plan) -> None:
        """Call it before the step is traced."""
        compiler = xla.Compiler(strict=False) if plan.update_is_program else None
        self._function = Segments(self._traced, compiler)

    def __call__(self, step: tf.Tensor) -> None:
        assigned = {path: self._weights[path] for path in self._traced.structured_outputs}
        with tf.name_scope("update"), tf.name_scope("after_update"):
            # All copies are computed first, as each may read a weight that has only one.
            new = [
                self._values(n, home, step)
                for n, home in enumerate(homes(max(assigned.values(), key=len)))
            ]
            for path, copies in assigned.items():
                for copy, values in zip(copies, new, strict=False):
                    with tf.device(copy.device), tf.name_scope(self._network.scope_of(path)):
                        copy.assign(values[path], read_value=False)

    def _values(self, copy: int, device: str, step: tf.Tensor) -> dict[str, tf.Tensor]:
        weights: dict[str, tf.Tensor | None] = dict.fromkeys(self._specs)
        for path in self._read:
            variable = self._weights[path][copy % len(self._weights[path])]
            with tf.device(variable.device), tf.name_scope(self._network.scope_of(path)):
                weights[path] = variable.value()
        with tf.device(device):
            return self._function(weights, step)
