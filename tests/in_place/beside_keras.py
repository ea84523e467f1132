"""Trains in place and with plain Keras in a process of its own, and asserts the same weights.

It takes `fit` or `distribute`, and then the flags as JSON.
"""

import json
import sys

import keras
import numpy as np

import trainer

X = np.random.default_rng(0).normal(size=(13, 4)).astype("float32")
Y = np.arange(13) % 3


def build(seed=0):
    keras.utils.set_random_seed(seed)
    layers = keras.layers.Dense(5, "tanh"), keras.layers.Dense(3, "softmax")
    model = keras.Sequential([keras.Input((4,)), *layers])
    model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
    return model


def loop(trained):
    return [trained.train_on_batch(X[:rows], Y[:rows]) for rows in (13, 1, 13)]


def main(kind, flags):
    if kind == "fit":
        given = {"batch_size": 6, "epochs": 2, "shuffle": False, "validation_data": (X, Y)}
        model, plain = build(), build()
        got = trainer.fit(model, X, Y, verbose=0, **given, **flags).history["val_loss"]
        wanted = plain.fit(X, Y, verbose=0, **given).history["val_loss"]
    else:
        with trainer.distribute(lambda: build(flags.get("worker_index", 0)), **flags) as trained:
            model, plain = trained.model, build()
            got, wanted = loop(trained), loop(plain)
    for own, theirs in zip([got, *model.weights], [wanted, *plain.weights], strict=True):
        np.testing.assert_allclose(np.array(own), np.array(theirs), atol=1e-5)
    print("The same, on", model.weights[0].value.device)


if __name__ == "__main__":
    main(sys.argv[1], json.loads(sys.argv[2]))
