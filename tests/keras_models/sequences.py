"""Sequence models as a Keras user writes them, with made-up data."""

import keras
import numpy as np
from keras import layers, ops

WORDS, LENGTH = 12, 6


def _padded(rows, seed):
    random = np.random.default_rng(seed)
    lengths = random.integers(1, LENGTH + 1, (rows, 1))
    return random.integers(1, WORDS, (rows, LENGTH)) * (np.arange(LENGTH) < lengths)


def tagger_data():
    return tuple((ids, ids % 4) for ids in (_padded(13, 0), _padded(11, 1)))


def tagger(spec):
    inputs = keras.Input((None,), dtype="int32")
    x = layers.Embedding(WORDS, 5, mask_zero=True)(inputs)
    x = layers.Bidirectional(layers.LSTM(4, return_sequences=True))(x)
    model = keras.Model(inputs, layers.Dense(4, activation="softmax")(x))
    model.compile(
        keras.optimizers.RMSprop(0.01), "sparse_categorical_crossentropy", metrics=["accuracy"]
    )
    return model


def reviews_data():
    random = np.random.default_rng(0)
    labels = np.arange(24) % 2
    filler = ["the", "film", "plot", "was", "rather", "Quite,"]
    texts = [
        " ".join([*random.choice(filler, random.integers(1, 5)), ("dull.", "Splendid!")[label]])
        for label in labels
    ]
    texts = np.array(texts, object)
    return (texts[:13], labels[:13]), (texts[13:], labels[13:])


def reviews(spec, noise=0.3):
    vectorize = layers.TextVectorization(max_tokens=20, output_sequence_length=LENGTH)
    vectorize.adapt(list(reviews_data()[0][0]))
    inputs = keras.Input((), dtype="string")
    x = layers.Dropout(noise)(layers.Embedding(20, 5)(vectorize(inputs)))
    x = layers.GlobalMaxPooling1D()(layers.Conv1D(6, 3, activation="relu")(x))
    model = keras.Model(inputs, layers.Dense(1, activation="sigmoid")(x))
    model.compile(loss="binary_crossentropy", optimizer="adam", metrics=["accuracy"])
    return model


def translator_data():
    def split(source):
        target = np.where(source, source % 7 + 2, 0)
        shifted = np.where(target, np.pad(target, [(0, 0), (1, 0)], constant_values=1)[:, :-1], 0)
        return {"source": source, "so_far": shifted}, target

    return split(_padded(13, 2)), split(_padded(11, 3))


class Positions(layers.Layer):
    def __init__(self, width):
        super().__init__()
        self.tokens = layers.Embedding(WORDS, width)
        self.places = layers.Embedding(LENGTH, width)

    def call(self, ids):
        return self.tokens(ids) + self.places(ops.arange(ops.shape(ids)[-1]))

    def compute_mask(self, ids, mask=None):
        return ops.not_equal(ids, 0)


class Attends(layers.Layer):
    def __init__(self, width, noise, causal=False):
        super().__init__()
        self.supports_masking, self.causal = True, causal
        self.attention = layers.MultiHeadAttention(2, width // 2, dropout=noise)
        self.dense, self.norm = layers.Dense(width, "gelu"), layers.LayerNormalization()

    def call(self, x, context):
        x = self.norm(x + self.attention(x, context, use_causal_mask=self.causal))
        return x + self.dense(x)

    def compute_mask(self, x, mask=None):
        return mask


def translator(spec, noise=0.1):
    source = keras.Input((LENGTH,), dtype="int64", name="source")
    so_far = keras.Input((LENGTH,), dtype="int64", name="so_far")
    encoded, x = Positions(8)(source), Positions(8)(so_far)
    encoded = Attends(8, noise)(encoded, encoded)
    x = Attends(8, noise)(Attends(8, noise, causal=True)(x, x), encoded)
    model = keras.Model([source, so_far], layers.Dense(WORDS)(x))
    model.compile(
        keras.optimizers.AdamW(0.01, epsilon=1e-4, global_clipnorm=1.0),
        keras.losses.SparseCategoricalCrossentropy(from_logits=True, ignore_class=0),
        weighted_metrics=["accuracy"],
    )
    return model
