"""Models that the first release trained, and that a new run is refused for."""

import keras
import numpy as np
import tensorflow as tf
from keras import layers, ops

import trainer


def _split(inputs, labels):
    return (inputs, labels), (inputs[:6], labels[:6])


def vectors():
    return _split(np.random.default_rng(0).normal(size=(12, 4)).astype("f"), np.arange(12) % 3)


def untested():
    return vectors()[0]


def ids():
    """One id of the training data is past the table of `short_table`."""
    inputs = np.random.default_rng(0).integers(0, 5, (12, 4))
    inputs[11, 0] = 7
    return _split(inputs, np.arange(12) % 3)


def pictures():
    images = np.random.default_rng(0).random((12, 2, 2, 1), "f")
    return _split(images, images / 2)


class Applies(keras.Layer):
    """Calls `function(layer, inputs, training)`."""

    def __init__(self, function):
        super().__init__()
        self.function, self.scale = function, self.add_weight((), "ones")

    def call(self, x, training=False):
        return self.function(self, x * self.scale, training)

    def compute_output_shape(self, shape):
        return shape


def _stack(*middle):
    return keras.Sequential([keras.Input((4,)), *middle, layers.Dense(3)])


def _adding(term):
    def add(layer, x, training):
        layer.add_loss(term(x))
        return x

    return _stack(layers.Dense(3), Applies(add))


def stateful(spec):
    made = [layers.Reshape((2, 2)), layers.SimpleRNN(2, stateful=True), layers.Dense(3)]
    return keras.Sequential([keras.Input((4,), batch_size=6), *made])


def float8(spec):
    model = _stack(layers.Dense(3))
    model.layers[0].quantize("float8")
    return model


def neither_mean_nor_sum(spec):
    return _adding(lambda x: ops.sqrt(ops.sum(x**2)))


def joining_term(spec):
    return _adding(lambda x: ops.mean(ops.var(x, axis=0)))


def joining_loss(spec):
    model = _stack()
    model.compile(loss=keras.losses.Circle())
    return model


def unfit_compile(spec):
    model = _stack()
    model.compile(loss=["mse", "mae"])
    return model


def probabilities(spec):
    last = Applies(lambda layer, x, training: ops.softmax(x))
    return keras.Sequential([keras.Input((4,)), layers.Dense(3), last])


def short_table(spec):
    return _stack(layers.Embedding(5, 2), layers.Flatten())


def late_weight(spec):
    def in_training(layer, x, training):
        return layer.late(x) if training else x

    layer = Applies(in_training)
    layer.late = layers.Dense(4, kernel_initializer="identity")
    return _stack(layer)


def replica_context(spec):
    def centred(layer, x, training):
        return x - tf.distribute.get_replica_context().all_reduce("mean", ops.mean(x, 0))

    return _stack(Applies(centred))


def custom_gradient(spec):
    def scaled(layer, x, training):
        return tf.custom_gradient(lambda x: (x * layer.scale, lambda upstream: upstream))(x)

    return _stack(Applies(scaled))


class LostState(trainer.Task):
    def __init__(self, spec):
        super().__init__(_stack())
        self.seen = keras.Variable(0.0, trainable=False, name="seen")

    def forward(self, batch):
        self.seen.assign_add(1.0)
        return super().forward(batch) * self.seen


class PixelLabels(trainer.Task):
    def __init__(self, spec):
        super().__init__(keras.Sequential([keras.Input(spec.input_shape), layers.Dense(1)]))

    def loss(self, batch, outputs):
        return ops.mean((outputs - batch.labels) ** 2, (1, 2, 3))


def lost_state(spec):
    return LostState(spec)


def pixel_labels(spec):
    return PixelLabels(spec)


class OwnLoss(keras.Sequential):
    def compute_loss(self, x, y, y_pred, sample_weight=None, training=True):
        return ops.mean(y_pred**2)


def smoothed(spec):
    return OwnLoss([keras.Input((4,)), layers.Dense(3)])
