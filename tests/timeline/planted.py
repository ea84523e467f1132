"""Models and data with one slow part each."""

import time

import keras
import numpy as np
import tensorflow as tf
from keras import layers


class Slow(keras.layers.Layer):
    def compute_output_shape(self, shape):
        return shape


class Churn(Slow):
    """Multiplies matrices, which XLA cannot drop, for far longer than a busy machine stalls."""

    def call(self, inputs):
        wide = tf.tile(inputs, [1024 // inputs.shape[0], 1024 // inputs.shape[1]])
        for _ in range(3):
            wide = tf.tanh(wide @ tf.transpose(wide) / 1024)
        return inputs + tf.reduce_mean(wide)


class Nap(Slow):
    def call(self, inputs):
        def nap(array):
            time.sleep(0.1)
            return np.zeros_like(array)

        return inputs + tf.ensure_shape(
            tf.numpy_function(nap, [tf.stop_gradient(inputs)], inputs.dtype), inputs.shape
        )


def slow_layer(spec, kind="churn"):
    inputs = keras.Input(spec.input_shape)
    hidden = layers.Dense(8, "tanh", name="hidden")(inputs)
    hidden = {"churn": Churn, "nap": Nap}[kind](name="culprit")(hidden)
    return keras.Model(inputs, layers.Dense(spec.num_classes, name="logits")(hidden))


def convolving(spec):
    stack = [layers.Conv2D(16, 3, name="conv"), layers.Flatten(), layers.Dense(spec.num_classes)]
    return keras.Sequential([keras.Input(spec.input_shape), *stack])
