"""Tries whether a model's loss depends on how far its sequences are padded."""

from typing import Any

import numpy as np
import tensorflow as tf

from trainer.base import random_bits
from trainer.base.device_names import HOST
from trainer.data import Examples
from trainer.engine.loss import forward, task_batch
from trainer.engine.loss.normalizer import LossNormalizer
from trainer.engine.micro_batch import MicroBatchFunction
from trainer.engine.model.network import Network
from trainer.randomness import LayerDraws

ROWS = 12  # that are tried
_MOST_SHAKEN = 1 << 22  # elements of one variable


class _SameDraws(LayerDraws):
    """Every number is the same, so that a position's draws do not depend on the length."""

    def keys(self, shape: Any, seed: Any) -> random_bits.Keys:
        return random_bits.constant_keys(shape, 10)


def is_ignored(function: MicroBatchFunction, short: Examples, long: Examples) -> bool:
    """Whether two paddings of some examples have one loss in evaluation."""
    network, weights = function.network, _shaken(function.network)

    def loss(examples: Examples) -> float:
        rows, draws = task_batch.numbered(examples), _SameDraws(lambda: tf.constant(0, tf.int64))
        with tf.device(HOST), network.tracing(weights, draws) as scope:
            found = forward.run(
                function.objective, scope, rows, LossNormalizer(len(rows.ids)), 0, False
            )
        terms = (tf.reduce_mean(found.measured.values["loss"]), *found.measured.shared)
        return sum(float(np.sum(np.asarray(term), dtype=np.float64)) for term in terms)

    types = {layer.compute_dtype for layer in network.layers.values()}
    tolerance = 3e-2 if types & {"float16", "bfloat16"} else 2e-4
    return bool(np.isclose(loss(short), loss(long), tolerance, tolerance / 10, equal_nan=True))


def _shaken(network: Network) -> dict[str, tf.Tensor]:
    """A head that starts at zero would hide any difference."""
    random, shaken = np.random.default_rng(0), {}
    for path in network.trainable:
        if network.variables[path].shape.num_elements() <= _MOST_SHAKEN:
            value = network.variables[path].numpy()
            noise = random.standard_normal(value.shape, np.float32) * float(value.std() or 0.1)
            shaken[path] = tf.constant((value + 0.3 * noise).astype(value.dtype))
    return shaken
