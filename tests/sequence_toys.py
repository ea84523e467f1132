"""Small models and data sets with sequences of different lengths."""

import keras
import numpy as np
from keras import layers

from tests.engine.keras_models import seeded

LENGTHS = (3, 6, 10)


def tagged(count=40, seed=0):
    """Lists of words, with a tag and a weight for each word."""
    random = np.random.default_rng(seed)
    words = [random.integers(1, 9, n).tolist() for n in random.integers(1, 11, count)]
    tags = [[word % 3 for word in row] for row in words]
    return words, tags, [random.uniform(0.5, 2, len(row)) for row in words]


def tagged_data():
    return tagged(), tagged(9, 1)


def sentence_data():
    return tuple((words, [row[0] for row in tags]) for words, tags, _ in tagged_data())


def tagger(spec):
    made = [layers.Embedding(9, 4, mask_zero=True), layers.Dense(3)]
    model = seeded(keras.Sequential([keras.Input(spec.input_shape, dtype="int64"), *made]))
    model.compile(loss=keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    return model


def classifier(spec, mask=True, recurrent=False):
    pool = layers.GRU(3) if recurrent else layers.GlobalAveragePooling1D()
    made = [layers.Embedding(9, 4, mask_zero=mask), pool, layers.Dense(3)]
    return seeded(keras.Sequential([keras.Input(spec.input_shape, dtype="int64"), *made]))


def flags(model="tagger", data="tagged_data", **more):
    given = {"model": f"{__file__}:{model}", "dataset": f"{__file__}:{data}", "batch_size": 5}
    given |= {"steps": 11, "optimizer": "momentum", "learning_rate": 0.1, "xla": "off"}
    return given | {"length_buckets": ",".join(map(str, LENGTHS))} | more
