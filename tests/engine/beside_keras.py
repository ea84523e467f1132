"""A small compiled model, trained by us and by plain Keras on one batch of 13."""

import keras
import numpy as np
from keras import layers

from tests.support import largest_difference
from trainer import Config
from trainer.assembly.experiment import open_experiment

STEPS = 4
_RANDOM = np.random.default_rng(0)
INPUTS, LABELS = _RANDOM.normal(size=(13, 4)).astype("float32"), np.arange(13) % 3


def compiled(make, first=lambda: [keras.Input((4,))]):
    """A model's function. `make` is given the model, and returns its optimizer."""

    def build(spec):
        body = [layers.Dense(5, "tanh", name="hidden"), layers.Dense(3, name="logits")]
        model, random = keras.Sequential([*first(), *body], name="net"), np.random.default_rng(1)
        for weight in model.weights:
            weight.assign(random.normal(0, 0.5, weight.shape))
        loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        optimizer = {"optimizer": make(model)} if make else {}
        model.compile(loss=loss, jit_compile=False, **optimizer)
        return model

    return build


def flags_for(build, inputs=INPUTS, **flags):
    usual = {"batch_size": 13, "steps": STEPS, "xla": "off"}
    return {"model": build, "dataset": (inputs, LABELS)} | usual | flags


def ours(build, inputs=INPUTS, **flags):
    """The weights at the end, and the rate that is recorded for each step."""
    with open_experiment(Config(**flags_for(build, inputs, **flags))) as experiment:
        rates = []
        for _ in range(experiment.schedule.steps):
            experiment.advance(1)
            rates.append(float(experiment.state.counters.rate))
        return experiment.network.values(), rates


def stock(build, inputs=INPUTS):
    model = build(None)
    # Built inside Keras's first trace, ScheduleFreeAdamW trains unlike its own eager form.
    model.optimizer.build(model.trainable_weights)
    for _ in range(STEPS):
        model.train_on_batch(inputs, LABELS)
    return {weight.path: weight.numpy() for weight in model.weights}


def assert_close(got, want, build):
    """Within a thousandth of how far the weights moved, which Adadelta makes a short way."""
    moved = largest_difference(want, {w.path: w.numpy() for w in build(None).weights})
    assert moved > 1e-4 and largest_difference(got, want) < 1e-3 * moved
