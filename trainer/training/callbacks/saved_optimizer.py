"""Puts the run's optimizer state into the files that a callback saves, as `ModelCheckpoint` does.

The step has an optimizer for each weight, and Keras saves one for the whole model.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import keras
import tensorflow as tf

from trainer.assembly.experiment import Experiment
from trainer.base import optimizer_internals
from trainer.base.device_names import HOST
from trainer.engine.optim import compiled_optimizer
from trainer.engine.optim.keras_optimizer import KerasOptimizer
from trainer.engine.optim.optimizers import Adam


@contextlib.contextmanager
def with_state(experiment: Experiment) -> Iterator[None]:
    """Inside, the model's optimizer has the run's state, unless that is spread or mixed."""
    attributes = vars(experiment.task.model)
    if (joined := _joined(experiment)) is None:
        yield
        return
    compiled, attributes["optimizer"] = attributes["optimizer"], joined
    try:
        yield
    finally:
        attributes["optimizer"] = compiled


def _joined(experiment: Experiment) -> keras.Optimizer | None:
    network, state = experiment.network, experiment.state
    compiled: Any = compiled_optimizer.of(network)
    is_followed = experiment.optimization.compiled and not experiment.facts[0].update
    is_spread = state.whole or state.phases or experiment.strategy.store
    wrappers = keras.optimizers.LossScaleOptimizer, keras.optimizers.MultiOptimizer
    has_others = any(group.optimizer for group in experiment.task.groups())
    if not is_followed or is_spread or has_others or isinstance(compiled, wrappers):
        return None
    weights = experiment.task.model.trainable_variables
    with tf.device(HOST):
        joined = optimizer_internals.unbuilt_copy(compiled, compiled_optimizer.rate_of(compiled))
        joined.build(weights)
        optimizer_internals.count_of(joined).assign(compiled.iterations)
        paths = enumerate(map(network.path_of, weights))
        # A weight that no gradient reaches keeps the state that it was built with.
        parts = {index: _part(experiment, path) for index, path in paths if path in state.slots}
        return joined if optimizer_internals.assign_state(joined, parts) else None


def _part(experiment: Experiment, path: str) -> dict[str, Any]:
    """The state for one weight, as the attributes of a Keras optimizer."""
    rule, state = experiment.optimization.rules[path].optimizer, experiment.state
    if isinstance(rule, KerasOptimizer):
        return vars(rule.made_for(state.weights[path][0]))
    if isinstance(rule, Adam):
        slots = state.slots[path]
        return optimizer_internals.adam_state(slots["mean"][0], slots["square"][0])
    return {}
