"""The text classifier's own Keras layers."""

from typing import Any

import keras
import tensorflow as tf

PADDING = 0  # the id after a text's last word
_MIXER = 1_000_003  # a prime that spreads n-grams; its product with an id fits int64


class BagOfWords(keras.Layer):
    """Padded word ids to one vector a text: the sum of their rows over their count ** `power`.

    Runs of up to `ngrams` words are hashed here from the words' ids, so they are never stored. The
    sum is taken in this layer so that, when it is pinned, one vector a text leaves its device.
    """

    def __init__(
        self, rows: int, dim: int, ngrams: int = 1, power: float = 1.0, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.rows, self.dim, self.ngrams, self.power = rows, dim, ngrams, power
        # Small, because a row that training never saw adds its first value as noise.
        start = keras.initializers.RandomUniform(-0.01, 0.01)
        self.table = keras.layers.Embedding(rows, dim, start, name="table", dtype=self.dtype_policy)

    def build(self, shape: Any) -> None:
        self.table.build(shape)

    def call(self, words: tf.Tensor) -> tf.Tensor:
        runs = [words]
        for length in range(1, self.ngrams):
            last = words[:, length:]
            mixed = (runs[-1][:, :-1] * _MIXER + last) % (self.rows - 1) + 1
            runs.append(tf.where(last == PADDING, last, mixed))
        ids = tf.concat(runs, 1)
        present = tf.cast(ids != PADDING, self.compute_dtype)[..., None]
        count = tf.maximum(tf.reduce_sum(present, 1), 1)
        return tf.reduce_sum(self.table(ids) * present, 1) / count**self.power

    def compute_output_shape(self, shape: Any) -> Any:
        return (shape[0], self.dim)


class FeatureScale(keras.Layer):
    """Subtracts `mean` and multiplies by `scale`. Keras's Normalization would miss a restore."""

    def build(self, shape: Any) -> None:
        self.mean = self.add_weight(shape[1:], "zeros", trainable=False, name="mean")
        self.scale = self.add_weight(shape[1:], "ones", trainable=False, name="scale")

    def call(self, features: tf.Tensor) -> tf.Tensor:
        return (features - self.mean) * self.scale

    def compute_output_shape(self, shape: Any) -> Any:
        return shape


class SavedScalar(keras.Layer):
    """Passes its input on, and keeps one number that is saved with the model's weights."""

    def __init__(self, label: str, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.label = label

    def build(self, shape: Any) -> None:
        self.number = self.add_weight((), "zeros", trainable=False, name=self.label)

    def call(self, inputs: tf.Tensor) -> tf.Tensor:
        return inputs

    def compute_output_shape(self, shape: Any) -> Any:
        return shape
