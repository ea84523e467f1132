"""A program that checks `JaxLayer` and `FlaxLayer`."""

import importlib
import sys
import types

import keras
import numpy as np
import tensorflow as tf
from keras import layers

from tests.conformance import harness
from tests.conformance.harness import BATCH, STEPS, assert_same, by_path


class Module:
    """What Keras uses of a Flax module. It has weights, and counts its training calls."""

    def __init__(self, jax):
        self.jax = jax

    def __call__(self, inputs, training): ...

    def init(self, rngs, inputs, **_):
        kernel = self.jax.random.normal(rngs["params"], (4, 4))
        return {"params": {"kernel": kernel}, "counts": {"calls": self.jax.numpy.zeros(())}}

    def apply(self, variables, inputs, training, **_):
        counts = {"calls": variables["counts"]["calls"] + training}
        return self.jax.numpy.tanh(inputs @ variables["params"]["kernel"]), {"counts": counts}


class Keeps(keras.Layer):
    """Keeps the mean of each of its inputs."""

    def __init__(self):
        super().__init__()
        self.means = self.add_weight((2,), "zeros", trainable=False)

    def call(self, inputs):
        self.means.assign(keras.ops.stack([keras.ops.mean(each) for each in inputs]))
        self.add_loss(keras.ops.mean(inputs[0] ** 2))
        return inputs[0]


def check_training(jax, data):
    def build():
        own = layers.JaxLayer(
            lambda params, inputs: jax.numpy.sin(inputs @ params),
            lambda rng, inputs: jax.random.normal(rng, (4, 4)),
        )
        made = [keras.Input((4,)), layers.Dense(4), own, layers.FlaxLayer(Module(jax))]
        return harness.compiled(keras.Sequential(made), loss="mse")

    for towers, xla in ((1, "off"), (3, "on")):
        run, model = harness.run(build, data, dataset=data, towers=towers, xla=xla), build()
        model.set_weights(run.first)
        for _ in range(STEPS):
            model.train_on_batch(*data)
        assert_same(by_path(model, run.last), by_path(model, model.get_weights()))
        assert_same(run.evaluation, model.evaluate(*data, verbose=0, return_dict=True))


def check_draws(jax, data):
    def noise(rng, inputs, training):
        return inputs + jax.random.normal(rng, inputs.shape) if training else inputs

    def build():
        x = keras.Input((4,))
        kept = Keeps()([layers.JaxLayer(noise)(x), layers.JaxLayer(noise)(x)])
        return keras.Model(x, layers.Dense(2)(kept))

    data, means = (np.zeros_like(data[0]), np.arange(BATCH) % 2), []
    for flags in ({"towers": 3, "xla": "on"}, {"grad_accum": 3}):
        with harness.experiment_of(build, dataset=data, **flags) as experiment:
            for _ in range(STEPS):
                experiment.advance(1)
                means.append(experiment.task.model.get_weights()[0])
    np.testing.assert_allclose(means[:STEPS], means[STEPS:], atol=1e-6)
    assert len(np.unique(means[:STEPS])) == 2 * STEPS  # by layer and by step


def main():
    (cpu,) = tf.config.list_physical_devices("CPU")
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 3)
    sys.modules.update(
        flax=types.SimpleNamespace(), **{"flax.linen": types.SimpleNamespace(DenyList=tuple)}
    )
    data = tuple(np.random.default_rng(0).normal(size=(2, BATCH, 4)).astype("float32"))
    for check in (check_training, check_draws):
        check(importlib.import_module("jax"), data)


if __name__ == "__main__":
    main()
