"""A task whose callbacks set the rate, assign to variables, write a file and stop the run."""

import collections

import keras
import numpy as np
import tensorflow as tf

from tests import toys
from trainer import Task


class Anneal(keras.callbacks.Callback):
    def __init__(self, factor):
        super().__init__()
        self.factor, self.seen = factor, collections.defaultdict(list)

    def on_train_begin(self, logs=None):
        self.model.optimizer.learning_rate = 0.2
        self.model.set_weights([weight * 0.5 for weight in self.model.get_weights()])

    def on_epoch_end(self, epoch, logs=None):
        self.seen[epoch % 2].append(logs["loss"])
        self.factor.assign(1 + sum(self.seen[0]) / 10)
        bias = self.model.get_layer("hidden").bias
        bias.assign(bias * 0.9)
        logs["val_made_up"] = abs(epoch - 1)


class Controlled(Task):
    def __init__(self, model):
        super().__init__(model)
        factor = keras.Variable(np.ones(()), dtype="float64", trainable=False)
        self._factor = lambda: factor  # no attribute of the task: only the trace shows it

    def loss(self, batch, outputs):
        return super().loss(batch, outputs) * tf.convert_to_tensor(self._factor())

    def callbacks(self):
        return [
            Anneal(self._factor()),
            keras.callbacks.ReduceLROnPlateau("val_made_up", 0.5, patience=1, mode="min"),
            keras.callbacks.EarlyStopping(
                "val_made_up", patience=3, mode="min", restore_best_weights=True
            ),
            keras.callbacks.CSVLogger("log.csv"),
        ]


def build(spec):
    return Controlled(toys.plain(spec))
