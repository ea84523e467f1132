"""Image models as a Keras user writes them, with made-up data. `noise=0` stops their draws."""

import keras
import numpy as np
from keras import layers, ops


def _pictures(side, rows=13, test_rows=11):
    """Each of three classes is bright in a channel of its own."""
    random = np.random.default_rng(0)
    labels = np.arange(rows + test_rows) % 3
    images = (
        random.integers(0, 150, (len(labels), side, side, 3)) + 100 * np.eye(3)[labels, None, None]
    )
    images = images.astype("uint8")
    return (images[:rows], labels[:rows]), (images[rows:], labels[rows:])


def efficientnet_data():
    return _pictures(32)


def efficientnet(spec, noise=0.2):
    base = keras.applications.EfficientNetB0(
        include_top=False, weights=None, input_shape=spec.input_shape
    )
    _pretend_pretrained(base, noise)
    for layer in base.layers:
        layer.trainable = layer in base.layers[-12:] and not isinstance(
            layer, layers.BatchNormalization
        )
    inputs = keras.Input(spec.input_shape)
    x = layers.RandomFlip("horizontal")(inputs) if noise else inputs
    x = layers.GlobalAveragePooling2D()(base(x, training=False))
    outputs = layers.Dense(3, activation="softmax")(layers.Dropout(noise)(x))
    model = keras.Model(inputs, outputs)
    model.compile(
        keras.optimizers.SGD(1e-2, momentum=0.9),
        "sparse_categorical_crossentropy",
        metrics=["accuracy"],
    )
    return model


def _pretend_pretrained(base, noise):
    """With its first statistics, the network's output would not depend on the picture."""
    for layer in base.layers:
        if isinstance(layer, layers.BatchNormalization):
            layer.momentum = 0.0
        if isinstance(layer, layers.Dropout) and not noise:
            layer.rate = 0.0
    base(_pictures(32, rows=48)[0][0].astype("float32"), training=True)


def convnet_data():
    return tuple((x, keras.utils.to_categorical(y, 3)) for x, y in _pictures(12))


def convnet(spec, noise=0.2):
    augmentation = [layers.RandomFlip(), layers.RandomRotation(0.1), layers.RandomZoom(0.1)]
    model = keras.Sequential(
        [
            keras.Input(spec.input_shape),
            *(augmentation if noise else []),
            layers.Rescaling(1 / 255),
            layers.Conv2D(4, 3, activation="relu"),
            layers.MaxPooling2D(),
            layers.Conv2D(8, 3, activation="relu"),
            layers.Flatten(),
            layers.Dropout(noise),
            layers.Dense(3, activation="softmax"),
        ]
    )
    model.compile(
        loss="categorical_crossentropy",
        optimizer=keras.optimizers.Adam(0.01),
        metrics=["accuracy", keras.metrics.TopKCategoricalAccuracy(2, name="top_2")],
    )
    return model


def unet_data():
    return tuple((x, x.argmax(-1)[..., None].astype("uint8")) for x, _ in _pictures(8))


def unet(spec):
    def block(x, filters):
        return layers.Conv2D(filters, 3, padding="same", activation="relu")(x)

    inputs = keras.Input(spec.input_shape)
    skip = block(layers.Rescaling(1 / 127.5, offset=-1)(inputs), 4)
    bottom = block(layers.MaxPooling2D()(skip), 8)
    up = layers.Conv2DTranspose(4, 2, strides=2)(bottom)
    outputs = layers.Conv2D(3, 1, activation="softmax")(block(layers.concatenate([up, skip]), 4))
    model = keras.Model(inputs, outputs)
    overlap = keras.metrics.MeanIoU(3, sparse_y_pred=False, name="iou")
    model.compile(
        keras.optimizers.Adam(0.01),
        "sparse_categorical_crossentropy",
        metrics=["accuracy", overlap],
    )
    return model


def vae_data():
    """The labels are of no use to the model, as when it is given a data set of digits."""
    tinted = ((x / 1500 + 0.8 * np.eye(3)[y, None, None], y) for x, y in _pictures(4))
    return tuple((x.reshape(len(x), -1).astype("float32"), y) for x, y in tinted)


class Sampling(layers.Layer):
    def __init__(self, noise):
        super().__init__()
        self.noise, self.seeds = noise, keras.random.SeedGenerator(7)

    def call(self, mean, log_variance):
        divergence = 0.5 * (ops.square(mean) + ops.exp(log_variance) - log_variance - 1)
        self.add_loss(ops.mean(ops.sum(divergence, axis=1)))
        draws = keras.random.normal(ops.shape(mean), seed=self.seeds)
        return mean + self.noise * ops.exp(log_variance / 2) * draws


class Autoencoder(keras.Model):
    def __init__(self, width, noise):
        super().__init__()
        self.hidden = layers.Dense(8, activation="tanh")
        self.mean, self.log_variance = layers.Dense(2), layers.Dense(2)
        self.sampling = Sampling(noise)
        self.decoder = keras.Sequential(
            [layers.Dense(8, activation="tanh"), layers.Dense(width, activation="sigmoid")]
        )

    def call(self, inputs):
        hidden = self.hidden(inputs)
        rebuilt = self.decoder(self.sampling(self.mean(hidden), self.log_variance(hidden)))
        self.add_loss(ops.mean(ops.sum(ops.square(rebuilt - inputs), axis=1)))
        return rebuilt


def vae(spec, noise=1.0):
    model = Autoencoder(spec.input_shape[0], noise)
    model.compile(optimizer=keras.optimizers.Adam(0.02))
    return model
