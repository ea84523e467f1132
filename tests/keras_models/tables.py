"""Models of tabular data as a Keras user writes them, with made-up data."""

import keras
import numpy as np
from keras import layers, ops


def _cut(*arrays):
    return tuple(
        keras.tree.map_structure(lambda array, rows=rows: array[rows], arrays)
        for rows in (slice(13), slice(13, None))
    )


def _features():
    return np.random.default_rng(0).normal(3, 2, (24, 5)).astype("float32")


def houses_data():
    x = _features()
    return _cut(x, {"price": x[:, 0] + x[:, 1], "size": x[:, 2:4] / 2})


def houses(spec):
    normalize = layers.Normalization()
    normalize.adapt(houses_data()[0][0])
    inputs = keras.Input(spec.input_shape)
    x = layers.Dense(8, activation="relu", kernel_regularizer="l2")(normalize(inputs))
    model = keras.Model(inputs, [layers.Dense(2, name="size")(x), layers.Dense(1, name="price")(x)])
    model.compile(
        keras.optimizers.RMSprop(0.01),
        loss={"price": "mse", "size": keras.losses.Huber()},
        loss_weights={"price": 0.25, "size": 2.0},
        metrics={"price": [keras.metrics.RootMeanSquaredError()], "size": ["mae"]},
    )
    return model


def fraud_data():
    x = _features() - 3
    return _cut(x, (x[:, :1] > 1).astype("uint8"))


def fraud(spec, noise=0.3):
    model = keras.Sequential(
        [
            keras.Input(spec.input_shape),
            layers.Dense(8, activation="relu"),
            layers.Dropout(noise),
            layers.Dense(1, activation="sigmoid"),
        ]
    )
    m = keras.metrics
    metrics = [m.AUC(name="auc"), m.Precision(name="precision"), m.Recall(name="recall")]
    model.compile(
        keras.optimizers.Adam(0.01),
        "binary_crossentropy",
        metrics=[*metrics, m.FalseNegatives(name="missed")],
    )
    return model


def ratings_data():
    random = np.random.default_rng(0)
    users, films = random.integers(0, 5, 24), random.integers(0, 7, 24)
    return _cut({"user": users, "film": films}, ((users + films) % 5 + 1).astype("float32"))


class Recommender(keras.Model):
    def __init__(self):
        super().__init__()
        penalty = keras.regularizers.L2(1e-2)
        self.users = layers.Embedding(5, 4, "he_normal", embeddings_regularizer=penalty)
        self.films = layers.Embedding(7, 4, "he_normal", embeddings_regularizer=penalty)
        self.film_bias = layers.Embedding(7, 1)

    def call(self, inputs):
        match = ops.sum(self.users(inputs["user"]) * self.films(inputs["film"]), 1, keepdims=True)
        return 1 + 4 * ops.sigmoid(match + self.film_bias(inputs["film"]))


def ratings(spec):
    model = Recommender()
    model.compile(keras.optimizers.Adagrad(0.1), keras.losses.MeanSquaredError(), metrics=["mae"])
    return model
