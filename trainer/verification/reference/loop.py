"""The reference's step: one batch, one tape, and Keras's optimizers."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from trainer.batching import Rows
from trainer.config.schema import Config
from trainer.data import DataSpec
from trainer.task import Task
from trainer.verification.reference.batches import Batches
from trainer.verification.reference.losses import Loss
from trainer.verification.reference.optimizers import Optimizers, Weight
from trainer.verification.reference.rates import Rates


class Update(NamedTuple):
    loss: float
    gradients: dict[str, np.ndarray]  # before clipping, of the weights that one reaches


def update(
    loss_of: Callable[[], tf.Tensor], optimizers: Optimizers, loss_scale: float = 1.0
) -> Update:
    """One update of the weights of `optimizers`. The scale is halved until nothing overflows."""
    variables = {path: weight.variable for path, weight in optimizers.weights.items()}
    with tf.GradientTape(persistent=loss_scale > 1) as tape:
        loss = loss_of()
    while True:
        found = tape.gradient(loss, variables, tf.constant(loss_scale, loss.dtype))
        reached = {path: each for path, each in found.items() if each is not None}
        # Keras would not add up the repeated rows of a sparse gradient.
        dense = {path: tf.convert_to_tensor(each) / loss_scale for path, each in reached.items()}
        if loss_scale <= 1 or all(np.isfinite(each).all() for each in dense.values()):
            break
        loss_scale /= 2
    rows = {p: each.indices for p, each in reached.items() if isinstance(each, tf.IndexedSlices)}
    optimizers.apply(dense, rows)
    return Update(float(loss), {path: each.numpy() for path, each in dense.items()})


class Reference:
    def __init__(
        self,
        config: Config,
        task: Task,
        spec: DataSpec,
        examples: int | None,
        weights: Mapping[str, Weight],
        raw_pixels: frozenset[str],
    ) -> None:
        """`weights` are the trainable ones. `raw_pixels` names inputs known to need no scaling."""
        self._batches = Batches(task, spec, config.augment, raw_pixels)
        self._loss = Loss(task, spec, config.class_weight)
        self._rates = Rates(config, examples)
        self._optimizers = Optimizers(config, task, weights, self._rates)

    def step(
        self, done: int, rows: Rows, draws: Any, row_state: dict[str, Any], loss_scale: float
    ) -> Update:
        """The step that follows `done` steps. It replaces the entries of `row_state`."""
        self._rates.done = done
        batch, relabelled = self._batches.make(rows, draws, row_state)
        loss_of = functools.partial(self._loss, batch, relabelled)
        result = update(loss_of, self._optimizers, loss_scale)
        self._rates.updates += 1
        row_state |= keras.tree.map_structure(tf.convert_to_tensor, batch.state)
        return result
