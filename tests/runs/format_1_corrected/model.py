"""A model that the first release trained otherwise than Keras does, in four ways."""

import keras
import numpy as np
from keras import layers


def data():
    random = np.random.default_rng(0)
    images, labels = random.integers(0, 256, (12, 2, 2, 1), "uint8"), np.arange(12) % 2
    return (images, labels), (images[:5], labels[:5])


class Penalty(keras.Layer):
    def call(self, x):
        self.add_loss(0.1 * keras.ops.sum(x**2))
        return x


def build(spec):
    made = [layers.Rescaling(1 / 127.5, -1), layers.Flatten(), layers.Dense(2), Penalty()]
    model = keras.Sequential([keras.Input(spec.input_shape), *made])
    model.compile("rmsprop", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    return model
