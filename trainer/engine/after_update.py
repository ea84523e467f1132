"""Runs a task's `after_update` as a pure function of the weights, on each copy of them."""

import functools
from collections.abc import Collection, Mapping
from typing import Any

import tensorflow as tf

from trainer.base import hashing
from trainer.base.errors import UsageError
from trainer.engine import eager, xla
from trainer.engine.block_runner import InBlocks
from trainer.engine.network import Network
from trainer.engine.segments import Segments
from trainer.engine.state import Copies, homes
from trainer.randomness import LayerDraws


class AfterUpdate:
    def __init__(
        self,
        network: Network,
        weights: Mapping[str, Copies],
        in_place: Collection[str],
        seed: int,
        is_eager: bool = False,
        in_blocks: InBlocks | None = None,
    ) -> None:
        self._in_blocks = in_blocks
        self._network, self._weights, self._is_eager = network, weights, is_eager

        def hook(values: Mapping[str, tf.Tensor], step: tf.Tensor) -> dict[str, tf.Tensor]:
            key = functools.partial(hashing.combine, hashing.PHASE, seed, step)
            draws = eager.Draws(key, network.warn) if is_eager else LayerDraws(key)
            with network.tracing(values, draws) as scope:
                before = {p: scope.get_current_value(v) for p, v in network.variables.items()}
                network.task.after_update(step)
                after = {p: scope.get_current_value(v) for p, v in network.variables.items()}
            self._read = [
                path
                for path, value in values.items()
                if is_eager
                or value.consumers()
                or any(value is v for p, v in after.items() if p != path)
            ]
            return {path: value for path, value in after.items() if value is not before[path]}

        self._specs = network.specs(but=in_place)
        self._function: Any = None
        if is_eager:
            self._function, self._read = eager.untraced()(hook), list(self._specs)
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
        Segments(self._traced, compiler)
        return "`after_update` has an op that XLA lacks" if compiler.failures else ""

    def follow(self, plan: xla.Plan) -> None:
        """Call it before the step is traced."""
        compiler = xla.Compiler(strict=False) if plan.update_is_program else None
        parts = self._in_blocks.blocks if self._in_blocks else Segments
        self._function = self._function or parts(self._traced, compiler)

    def __call__(self, step: tf.Tensor) -> None:
        with tf.name_scope("update"), tf.name_scope("after_update"):
            if self._in_blocks:
                once = self._in_shards(self._in_blocks, step)
                assigned = {name: self._weights[name] for name in once}
                new = [once] * max(map(len, assigned.values()), default=0)
            elif self._is_eager:  # once, so that it prints once
                once = self._values(0, "", step)
                assigned = {path: self._weights[path] for path in once}
                new = [once] * max(map(len, assigned.values()), default=0)
            else:
                assigned = {path: self._weights[path] for path in self._traced.structured_outputs}
                # All copies are computed first, as each may read a weight that has only one.
                devices = homes(max(assigned.values(), key=len))
                new = [self._values(n, home, step) for n, home in enumerate(devices)]
            for path, copies in assigned.items():
                for copy, values in zip(copies, new, strict=False):
                    with tf.device(copy.device), tf.name_scope(self._network.scope_of(path)):
                        copy.assign(values[path], read_value=False)

    def _in_shards(self, in_blocks: InBlocks, step: tf.Tensor) -> dict[str, tf.Tensor]:
        """The new value of each shard that this worker has."""
        values, found = in_blocks.run(self._function, 0, dict.fromkeys(self._specs), step), {}
        for path, value in values.items():
            for shard in (s for s in in_blocks.fetcher.shards[path] if s.name in self._weights):
                with tf.device(value.device):
                    found[shard.name] = shard.part_of(value)
        return found

    def _values(self, copy: int, device: str, step: tf.Tensor) -> dict[str, tf.Tensor]:
        weights: dict[str, tf.Tensor | None] = dict.fromkeys(self._specs)
        for path in self._read:
            variable = self._weights[path][copy % len(self._weights[path])]
            with tf.device(variable.device), tf.name_scope(self._network.scope_of(path)):
                weights[path] = variable.value()
        with tf.device(device):
            return self._function(weights, step)
