"""The layers of `gpt`. They have no biases, and keep their activations as matrices, for speed."""

import math
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

_EPSILON = 1e-5
_MASKED = -1e30  # finite, so that a search for the first op that is not finite passes it by


def initializer(scale: float = 1.0) -> keras.Initializer:
    return keras.initializers.RandomNormal(stddev=0.02 * scale)


class _SameShape(keras.Layer):
    def compute_output_shape(self, input_shape: Any) -> Any:
        return input_shape


class Positions(_SameShape):
    """Adds a learned vector for each position."""

    def build(self, input_shape: Any) -> None:
        self.table = self.add_weight(input_shape[1:], initializer(), name="embeddings")

    def call(self, x: tf.Tensor) -> tf.Tensor:
        return x + self.table

    def as_keras(self, x: Any) -> Any:
        positions = keras.ops.cumsum(keras.ops.ones_like(x[:, :, 0], "int32"), axis=1) - 1
        return x + _stock(keras.layers.Embedding(*self.table.shape), [self.table], positions)


class Norm(_SameShape):
    """Layer normalisation with a gain."""

    def build(self, input_shape: Any) -> None:
        self.gain = self.add_weight(input_shape[-1:], "ones", name="gain")

    def call(self, x: tf.Tensor) -> tf.Tensor:
        return _standardized(x) * self.gain

    def as_keras(self, x: Any) -> Any:
        return _stock_norm(self.gain, x)


class Block(_SameShape):
    """Causal self-attention and then a perceptron, each with a layer norm and a residual sum."""

    def __init__(self, heads: int, dropout: float, depth: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.heads, self.depth = heads, depth
        self.dropout = keras.layers.Dropout(dropout, name="dropout") if dropout else None

    def build(self, input_shape: Any) -> None:
        width, residual = input_shape[-1], (2 * self.depth) ** -0.5
        self.attention_gain = self.add_weight((width,), "ones", name="attention_gain")
        self.qkv = self.add_weight((width, 3 * width), initializer(), name="qkv")
        self.projection = self.add_weight((width, width), initializer(residual), name="projection")
        self.mlp_gain = self.add_weight((width,), "ones", name="mlp_gain")
        self.up = self.add_weight((width, 4 * width), initializer(), name="up")
        self.down = self.add_weight((4 * width, width), initializer(residual), name="down")

    def call(self, x: tf.Tensor, training: bool = False) -> tf.Tensor:
        def drop(values: tf.Tensor) -> tf.Tensor:
            return values if self.dropout is None else self.dropout(values, training=training)

        _, length, width = x.shape
        x = tf.reshape(x, [-1, width])
        # A gain scales the rows of the next matrix, which is smaller than the activations.
        normed, kernels = _standardized(x), tf.split(self.attention_gain[:, None] * self.qkv, 3, 1)
        qkv = [tf.matmul(normed, kernel) for kernel in kernels]
        x += drop(tf.matmul(_attention(qkv, length, self.heads, drop), self.projection))
        hidden = _gelu(tf.matmul(_standardized(x), self.mlp_gain[:, None] * self.up))
        x += drop(tf.matmul(hidden, self.down))
        return tf.reshape(x, [-1, length, width])

    def as_keras(self, x: Any) -> Any:
        width = x.shape[-1]
        by_head = (self.heads, width // self.heads)
        kernels = [part.reshape(width, *by_head) for part in np.split(self.qkv.numpy(), 3, axis=1)]
        kernels.append(self.projection.numpy().reshape(*by_head, width))
        attention = keras.layers.MultiHeadAttention(*by_head, use_bias=False)
        normed = _stock_norm(self.attention_gain, x)
        x += _stock(attention, kernels, normed, normed, use_causal_mask=True)
        up = keras.layers.Dense(4 * width, "gelu", use_bias=False)
        hidden = _stock(up, [self.up], _stock_norm(self.mlp_gain, x))
        return x + _stock(keras.layers.Dense(width, use_bias=False), [self.down], hidden)


def _attention(
    qkv: list[tf.Tensor], length: int, heads: int, drop: Callable[[tf.Tensor], tf.Tensor]
) -> tf.Tensor:
    """From a row of queries, keys and values for each token, to a row of what it attends to."""
    size = qkv[0].shape[1] // heads
    queries, keys, values = (
        tf.transpose(tf.reshape(rows, [-1, length, heads, size]), [0, 2, 1, 3]) for rows in qkv
    )
    scores = _wide(tf.matmul(queries * size**-0.5, keys, transpose_b=True))
    positions = tf.range(length, dtype=scores.dtype)
    scores += tf.cast(positions[:, None] < positions, scores.dtype) * _MASKED
    mixed = tf.matmul(drop(tf.cast(tf.nn.softmax(scores), values.dtype)), values)
    return tf.reshape(tf.transpose(mixed, [0, 2, 1, 3]), [-1, heads * size])


def _standardized(x: tf.Tensor) -> tf.Tensor:
    wide = _wide(x)
    centred = wide - tf.reduce_mean(wide, -1, keepdims=True)
    variance = tf.reduce_mean(tf.square(centred), -1, keepdims=True)
    return tf.cast(centred * tf.math.rsqrt(variance + _EPSILON), x.dtype)


def _gelu(x: tf.Tensor) -> tf.Tensor:
    return x * (0.5 + 0.5 * tf.math.erf(x * math.sqrt(0.5)))


def _wide(x: tf.Tensor) -> tf.Tensor:
    """Half precision is too coarse for a variance or a softmax."""
    return tf.cast(x, tf.float32) if x.dtype.size < 4 else x


def _stock_norm(gain: keras.Variable, x: Any) -> Any:
    return _stock(keras.layers.LayerNormalization(epsilon=_EPSILON, center=False), [gain], x)


def _stock(layer: keras.Layer, weights: list[Any], *inputs: Any, **kwargs: Any) -> Any:
    """Calls one of Keras's layers, and gives it these weights."""
    outputs = layer(*inputs, **kwargs)
    layer.set_weights([np.asarray(weight) for weight in weights])
    return outputs
