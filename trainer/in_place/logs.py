"""Reads a step's tallies as the `logs` that Keras would have."""

import functools
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from trainer.base.device_names import HOST
from trainer.engine.loss.forward import LossFacts


class LogReader:
    """A tracker gives its result over many steps, and any other entry is the last step's."""

    def __init__(self, facts: LossFacts) -> None:
        self._tallies, self._names = facts.tallies, facts.returned

    def of_step(self, tallies: np.ndarray) -> dict[str, Any]:
        numbers = dict(zip(self._tallies.means, tallies.tolist(), strict=False))
        if numbers.keys() >= set(self._names):
            return {name: numbers[name] for name in self._names}
        return self.of_steps(tallies, tallies)

    def of_steps(self, total: np.ndarray, latest: np.ndarray) -> dict[str, Any]:
        """`total` is the sum of the steps' tallies, and `latest` that of the last call."""
        means = self._tallies.means
        found: dict[str, Any] = dict(zip(means, (latest / latest[-1]).tolist(), strict=False))
        with tf.device(HOST):
            for name, value in self._results(tf.constant(total[len(means) :])).items():
                found[name] = value.numpy() if value.shape.rank else float(value)
        return {name: found[name] for name in self._names if name in found}

    @functools.cached_property
    def has_untracked(self) -> bool:
        """Whether some entry is that of one step alone."""
        return not self._results.structured_outputs.keys() >= set(self._names)

    def show_in_metrics(self, total: np.ndarray) -> None:
        """Gives the model's trackers the state that they would have after those steps."""
        for variable, value in self._state(tf.constant(total[len(self._tallies.means) :])):
            variable.assign(value)

    @functools.cached_property
    def _results(self) -> Any:
        added = tf.TensorSpec([self._tallies.size + 1 - len(self._tallies.means)], tf.float64)
        with tf.device(HOST):
            return tf.function(self._tracked, autograph=False).get_concrete_function(added)

    def _tracked(self, added: tf.Tensor) -> dict[str, tf.Tensor]:
        found: dict[str, tf.Tensor] = {}
        with keras.StatelessScope(self._state(added)):
            for each in self._tallies.stateful:
                result = each.metric.result()
                found |= result if isinstance(result, dict) else {each.name: result}
        return found

    def _state(self, added: tf.Tensor) -> list[tuple[keras.Variable, tf.Tensor]]:
        pairs = []
        for metric, own in self._tallies.added_to_each(added):
            sizes = [variable.shape.num_elements() for variable in metric.variables]
            for variable, value in zip(metric.variables, tf.split(own, sizes), strict=True):
                pairs.append((variable, tf.cast(tf.reshape(value, variable.shape), variable.dtype)))
        return pairs
