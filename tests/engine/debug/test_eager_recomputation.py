"""--remat under --eager frees a layer's activations, and leaves the weights as they were."""

import weakref

import keras
import pytest
import tensorflow as tf
from keras import layers

from tests.engine.keras_models import IDS, Y, assert_close, ours, stack
from trainer import Task


@tf.custom_gradient
def doubling_gradient(x):
    return tf.identity(x), lambda upstream: 2 * upstream


class Awkward(keras.Layer):
    """Has a draw, state, a custom gradient, a copy, an added loss and a loop."""

    def __init__(self):
        super().__init__(name="awkward")
        self.inner = [layers.Dense(4), layers.BatchNormalization(), layers.Dropout(0.3)]
        self.recurrent = layers.GRU(4)

    def call(self, x, training=None):
        for layer in self.inner:
            x = tf.identity(doubling_gradient(tf.sin(layer(x, training=training))))
        self.add_loss(tf.reduce_mean(tf.cos(x)))
        return self.recurrent(x) + tf.stop_gradient(x[:, 0] ** 2)


def awkward():
    return stack(layers.Embedding(9, 4), Awkward(), layers.Dense(3), shape=(5,), dtype="int64")


def penalised():
    class Penalised(Task):
        def loss(self, batch, outputs):
            with tf.GradientTape() as tape:
                tape.watch(batch.inputs)
                again = self.model(batch.inputs)
            slope = tape.gradient(again, batch.inputs)
            return super().loss(batch, outputs) + tf.reduce_sum(slope**2, 1)

    return Penalised(stack(layers.Dense(4, "tanh"), layers.Dense(3, "softplus")))


@pytest.mark.parametrize("flags", [{}, {"place": "embedding=CPU:2"}], ids=str)
def test_the_gradients_are_those_without_it(flags):
    wanted = ours(awkward, (IDS, Y), eager=True)
    assert_close(ours(awkward, (IDS, Y), eager=True, remat="*", **flags), wanted)


def test_a_tape_of_the_user_s_differentiates_through_it_twice():
    assert_close(ours(penalised, eager=True, remat="*"), ours(penalised))


@pytest.mark.parametrize(("remat", "is_kept"), [(None, True), ("inner", False)])
def test_an_activation_is_gone_when_the_loss_is_computed(remat, is_kept):
    made, kept = [], []

    class Inner(layers.Dense):
        def call(self, x):
            hidden = super().call(x)
            made.append(weakref.ref(hidden))
            return tf.sin(hidden)

    class Looking(Task):
        def loss(self, batch, outputs):
            kept.append(made[-1]() is not None)
            return super().loss(batch, outputs)

    ours(lambda: Looking(stack(Inner(4, name="inner"), layers.Dense(3))), eager=True, remat=remat)
    assert kept[-3:] == [is_kept] * 3
