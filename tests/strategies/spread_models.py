"""A task that does all that needs a sharded run's weights whole, for workers to load."""

import keras
import numpy as np
from keras import layers

from trainer import Task


def data():
    ids = np.random.default_rng(0).integers(0, 70_000, (60, 3))
    return (ids, ids[:, 0] % 3), (ids[:11], ids[:11, 0] % 3)


class Halving(keras.callbacks.Callback):
    def on_epoch_end(self, epoch, logs):
        self.model.set_weights([weight / 2 for weight in self.model.get_weights()])


class Spread(Task):
    def callbacks(self):
        return [Halving()]

    def after_update(self, step):
        bias = self.model.get_layer("logits").bias
        bias.assign(0.9 * bias)

    def summarize(self, values, split):
        size = np.abs(self.model.get_layer("table").embeddings.numpy()).mean()
        return super().summarize(values, split) | {"size": size}


def build(spec):
    """Its table is large enough to be looked up in place, and to be split."""
    made = [layers.Embedding(70_000, 16, name="table"), layers.Flatten(name="flatten")]
    made += [layers.Dense(8, name="hidden"), layers.BatchNormalization(name="norm")]
    made += [layers.Dropout(0.2, name="dropout"), layers.Dense(3, name="logits")]
    return Spread(keras.Sequential([keras.Input((3,), dtype="int64"), *made], name="spread"))
