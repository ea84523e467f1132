"""The layers of `gpt`. They have no biases, and keep their activations as matrices, for speed."""

import math
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from trainer import attention
from trainer.kernels import choice, matmul

_EPSILON = 1e-5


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
        _, length, width = x.shape
        rate = self.dropout.rate if self.dropout and training else 0
        # cuDNN's attention takes an example's tokens together. Dropout rules it out, and the plain
        # form then transposes least if the rows of one position are together.
        axes = [length, -1] if rate else [-1, length]

        def turned(values: tf.Tensor) -> tf.Tensor:
            return tf.transpose(values, [1, 0, *range(2, values.shape.rank)]) if rate else values

        is_flat = not choice.current().is_partitioned  # which would split each of the two axes

        def as_rows(values: tf.Tensor) -> tf.Tensor:
            if is_flat:
                return tf.reshape(turned(values), [-1, width])
            return tf.reshape(values, [-1, length, width])

        def by_example(rows: tf.Tensor, *last: int) -> tf.Tensor:
            if is_flat:
                return turned(tf.reshape(rows, [*axes, *last]))
            return tf.reshape(rows, [-1, length, *last])

        def drop(rows: tf.Tensor) -> tf.Tensor:
            if not rate or self.dropout is None:
                return rows
            # By token, so that a mask follows its example.
            by_token = tf.reshape(rows, [*axes, width]) if is_flat else turned(rows)
            dropped = self.dropout(by_token, training=True)
            return tf.reshape(dropped, [-1, width]) if is_flat else turned(dropped)

        x = as_rows(x)
        # A gain scales the rows of the next matrix, which is smaller than the activations.
        kernels = tf.split(self.attention_gain[:, None] * self.qkv, 3, 1)
        qkv = matmul.each_with(_standardized(x), kernels)
        qkv = [by_example(rows, self.heads, width // self.heads) for rows in qkv]
        x += drop(tf.matmul(as_rows(attention(*qkv, causal=True, dropout=rate)), self.projection))
        hidden = _gelu(tf.matmul(_standardized(x), self.mlp_gain[:, None] * self.up))
        return by_example(x + drop(tf.matmul(hidden, self.down)), width)

    def as_keras(self, x: Any) -> Any:
        width = x.shape[-1]
        by_head = (self.heads, width // self.heads)
        kernels = [part.reshape(width, *by_head) for part in np.split(self.qkv.numpy(), 3, axis=1)]
        kernels.append(self.projection.numpy().reshape(*by_head, width))
        stock = keras.layers.MultiHeadAttention(*by_head, use_bias=False)
        normed = _stock_norm(self.attention_gain, x)
        x += _stock(stock, kernels, normed, normed, use_causal_mask=True)
        up = keras.layers.Dense(4 * width, "gelu", use_bias=False)
        hidden = _stock(up, [self.up], _stock_norm(self.mlp_gain, x))
        return x + _stock(keras.layers.Dense(width, use_bias=False), [self.down], hidden)


def _standardized(x: tf.Tensor) -> tf.Tensor:
    wide = _wide(x)
    centred = wide - tf.reduce_mean(wide, -1, keepdims=True)
    variance = tf.reduce_mean(tf.square(centred), -1, keepdims=True)
    return tf.cast(centred * tf.math.rsqrt(variance + _EPSILON), x.dtype)


def _gelu(x: tf.Tensor) -> tf.Tensor:
    return x * (0.5 + 0.5 * tf.math.erf(x * math.sqrt(0.5)))


def _wide(x: tf.Tensor) -> tf.Tensor:
    """Half precision is too coarse for a variance."""
    return tf.cast(x, tf.float32) if x.dtype.size < 4 else x


def _stock_norm(gain: keras.Variable, x: Any) -> Any:
    return _stock(keras.layers.LayerNormalization(epsilon=_EPSILON, center=False), [gain], x)


def _stock(layer: keras.Layer, weights: list[Any], *inputs: Any, **kwargs: Any) -> Any:
    """Calls one of Keras's layers, and gives it these weights."""
    outputs = layer(*inputs, **kwargs)
    layer.set_weights([np.asarray(weight) for weight in weights])
    return outputs
