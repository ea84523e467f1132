"""Small models and data sets for the tests."""

import os

import keras
import numpy as np
import tensorflow as tf
from keras import layers

from trainer import Phase, Task


def mixed_data(rows=101, test_rows=37, seed=0):
    random = np.random.default_rng(seed)

    def split(count):
        inputs = {
            "x": random.normal(size=(count, 6)).astype("float32"),
            "ids": random.integers(0, 11, size=(count, 3)),
        }
        return inputs, (inputs["x"][:, 0] > 0).astype(int) + (inputs["ids"][:, 0] > 5)

    return split(rows), split(test_rows)


def mixed(spec, rows=11):
    """Has all that makes results depend on devices in stock Keras."""
    x, ids = keras.Input((6,), name="x"), keras.Input((3,), dtype="int64", name="ids")
    looked_up = layers.Flatten(name="flatten")(layers.Embedding(rows, 4, name="table")(ids))
    hidden = layers.Concatenate(name="join")(
        [layers.GaussianNoise(0.1, name="noise")(x), looked_up]
    )
    hidden = layers.Dense(8, use_bias=False, kernel_regularizer="l2", name="hidden")(hidden)
    hidden = layers.BatchNormalization(momentum=0.8, epsilon=0.1, name="norm")(hidden)
    hidden = layers.Dropout(0.25, name="dropout")(layers.Activation("tanh", name="tanh")(hidden))
    logits = layers.Dense(spec.num_classes, name="logits")(hidden)
    return keras.Model({"x": x, "ids": ids}, logits, name="mixed")


def plain_data(rows=101, test_rows=37, seed=0):
    (train, train_labels), (test, test_labels) = mixed_data(rows, test_rows, seed)
    return (train["x"], train_labels), (test["x"], test_labels)


def plain(spec, width=5):
    """No batch statistics and no randomness: NumPy can follow it."""
    inputs = keras.Input(spec.input_shape)
    hidden = layers.Dense(width, "tanh", name="hidden")(layers.Flatten(name="flatten")(inputs))
    return keras.Model(inputs, layers.Dense(spec.num_classes, name="logits")(hidden), name="plain")


def image_data(rows=40, side=8):
    random = np.random.default_rng(0)
    images, labels = random.integers(0, 256, (rows, side, side, 3), "uint8"), np.arange(rows) % 3
    return (images, labels), (images[:9], labels[:9])


class Weighted(keras.Layer):
    """Gives inputs . w, so that an example's gradient is its inputs."""

    def build(self, shape):
        self.w = self.add_weight((shape[-1],), "zeros", name="w")

    def call(self, inputs):
        return keras.ops.sum(inputs * self.w, axis=-1)


class OutputIsLoss(Task):
    def loss(self, batch, outputs):
        return tf.reduce_sum(tf.reshape(outputs, [outputs.shape[0], -1]), axis=1)


def unseeded(spec):
    return _noisy(spec, lambda x: x + tf.random.normal(tf.shape(x)))


def fresh_numpy_noise(spec):
    return _noisy(spec, lambda x: x + np.random.default_rng().normal(0, 1e-4, x.shape[1:]))


def _noisy(spec, noise):
    inputs = keras.Input(spec.input_shape)
    noisy = layers.Lambda(noise, output_shape=spec.input_shape, name="noise")(inputs)
    return keras.Model(inputs, layers.Dense(spec.num_classes, name="logits")(noisy))


def counted_batches(batch_size, seed, steps, fail_at=None, die_at=None):
    for step in steps:
        if step == fail_at:
            raise LookupError("the simulator broke")
        if step == die_at:
            os._exit(3)
        inputs = np.random.default_rng([seed, step]).normal(size=(batch_size, 6)).astype("float32")
        yield inputs, (inputs[:, 0] > 0).astype(int)


def two_classes(spec):
    return keras.Sequential([keras.Input((6,)), layers.Dense(2, name="logits")], name="two")


def adapted(spec):
    class Adapts(Task):
        def initialize(self, train):
            self.model.layers[0].adapt(train.take(np.arange(50)).inputs * 5 + 3)

    made = [keras.Input(spec.input_shape), layers.Normalization(), layers.Dense(spec.num_classes)]
    return Adapts(keras.Sequential(made))


def attending(spec, rows=11):
    """Two blocks whose inner layers have the same names, on an embedding."""

    def block(name):
        x = keras.Input((3, 4))
        seen = layers.MultiHeadAttention(1, 2, dropout=0.2, name="attention")(x, x)
        return keras.Model(x, layers.LayerNormalization(name="norm")(x + seen), name=name)

    x, ids = keras.Input((6,), name="x"), keras.Input((3,), dtype="int64", name="ids")
    hidden = block("block2")(block("block1")(layers.Embedding(rows, 4, name="table")(ids)))
    hidden = layers.Concatenate(name="join")([x, layers.Flatten(name="flatten")(hidden)])
    return keras.Model({"x": x, "ids": ids}, layers.Dense(3, name="logits")(hidden), name="net")


def convolving(spec):
    made = [layers.Conv2D(16, 3, activation="relu"), layers.GlobalMaxPool2D(), layers.Dense(3)]
    return keras.Sequential([keras.Input(spec.input_shape), *made])


def token_data(rows=40):
    random = np.random.default_rng(0)
    ids = random.integers(1, 9, (rows, 6)) * (np.arange(6) < random.integers(1, 7, (rows, 1)))
    return (ids, ids % 3), (ids[:11], ids[:11] % 3)


def compiled_tagger(spec):
    """A compiled model with a mask, a summed penalty and a stateful metric."""

    class Penalty(keras.Layer):
        supports_masking = True

        def call(self, x):
            self.add_loss(0.01 * keras.ops.sum(x**2))
            return x

    made = [layers.Embedding(9, 4, mask_zero=True), Penalty(), layers.Dense(3)]
    model = keras.Sequential([keras.Input((6,), dtype="int64"), *made], name="tagger")
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(loss=loss, metrics=["accuracy"])
    return model


def phased(spec):
    """Phases with frequencies, a gather, synchronised batch norm and a hook."""

    class Phased(Task):
        def phases(self):
            return [
                Phase("body", self.contrast, ["hidden", "norm"], repeats=2),
                Phase("head", self.classify, "logits", every=2),
            ]

        def contrast(self, batch):
            own = self.model(batch.inputs, training=batch.training)
            return tf.reduce_logsumexp(own @ tf.transpose(batch.gather(own)), 1)

        def classify(self, batch):
            return self.loss(batch, self.model(batch.inputs, training=False))

        def after_update(self, step):
            bias = self.model.get_layer("logits").bias
            bias.assign(0.9 * bias)

    norm = layers.BatchNormalization(synchronized=True, name="norm")
    made = [layers.Dense(5, "tanh", name="hidden"), norm, layers.Dense(3, name="logits")]
    return Phased(keras.Sequential([keras.Input(spec.input_shape), *made], name="phased"))
