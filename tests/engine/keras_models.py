"""Trains a model in the engine and in plain Keras, from the same weights."""

import keras
import numpy as np

from trainer import Config
from trainer.assembly.experiment import open_experiment

_RANDOM = np.random.default_rng(0)
X, Y = _RANDOM.normal(size=(13, 4)).astype("float32"), np.arange(13) % 3
IDS = _RANDOM.integers(0, 9, (13, 5))
FLAGS = {"batch_size": 13, "steps": 3, "optimizer": "sgd", "learning_rate": 0.1, "xla": "off"}


def seeded(model):
    random = np.random.default_rng(1)
    for weight in model.weights:
        if "moving" not in weight.name and "float" in weight.dtype:
            weight.assign(random.normal(0, 0.5, weight.shape))
    return model


def stack(*layers, shape=(4,), dtype=None):
    return seeded(keras.Sequential([keras.Input(shape, dtype=dtype), *layers], name="s"))


def opened(build, data=(X, Y), **flags):
    return open_experiment(Config(model=lambda spec: build(), dataset=data, **FLAGS | flags))


def ours(build, data=(X, Y), **flags):
    with opened(build, data, **flags) as experiment:
        experiment.advance(experiment.schedule.steps)
        return list(experiment.weights().values())


def stock(build, data=(X, Y), eagerly=True):
    model, loss = build(), keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.SGD(0.1), loss, run_eagerly=eagerly, jit_compile=False)
    for _ in range(3):
        model.train_on_batch(*data)
    return model.get_weights()


def assert_close(got, wanted):
    for left, right in zip(got, wanted, strict=True):
        np.testing.assert_allclose(left, right, atol=2e-5)
