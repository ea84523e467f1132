"""A transformer in plain Keras that predicts the next token. It names no device, at any size.

    python -m trainer --model=examples/transformer.py:build --model_args=blocks=2,width=64 \\
        --dataset=examples/transformer.py:tokens
"""

from typing import Any

import keras
import numpy as np
from keras import layers, ops

from trainer import Dataset, DataSpec, Examples, Split

RECIPE = {"batch_size": 32, "steps": 200, "learning_rate": 0.002}


def tokens(windows: int = 2048, length: int = 64, vocabulary: int = 256) -> Dataset:
    """Each token is followed by one of two others, so the best loss is log 2, or 0.69."""
    random = np.random.default_rng(0)
    successors = np.stack([random.permutation(vocabulary) for _ in range(2)], axis=1)
    text = random.integers(vocabulary, size=(windows, length + 1))
    for position in range(length):
        text[:, position + 1] = successors[text[:, position], random.integers(2, size=windows)]
    train, test = map(Windows, np.split(text, [windows * 15 // 16]))
    return Dataset(train, test, class_names=tuple(map(str, range(vocabulary))))


class Windows(Split):
    """The label of each token is the next one."""

    def __init__(self, text: np.ndarray) -> None:
        self.text = text

    def __len__(self) -> int:
        return len(self.text)

    def take(self, rows: np.ndarray) -> Examples:
        return Examples(self.text[rows, :-1], self.text[rows, 1:])


def build(
    spec: DataSpec, blocks: int = 12, width: int = 128, heads: int = 4, dropout: float = 0.1
) -> keras.Model:
    inputs = keras.Input(spec.input_shape, dtype=spec.input_dtype)
    embedding = TiedEmbedding(len(spec.class_names), width, name="embedding")
    x = Positions(name="positions")(embedding(inputs))
    for number in range(blocks):
        x = Block(width, heads, dropout, name=f"block{number}")(x)
    x = layers.LayerNormalization(name="norm")(x)
    return keras.Model(inputs, embedding(x, reverse=True))


class TiedEmbedding(layers.Layer):
    """Looks tokens up in a table and, in reverse, scores vectors against the same table."""

    def __init__(self, vocabulary: int, width: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.table = self.add_weight((vocabulary, width), "random_normal", name="table")

    def call(self, x: Any, reverse: bool = False) -> Any:
        if reverse:
            return ops.einsum("btw,vw->btv", x, self.table)
        return ops.take(self.table, x, axis=0)


class Positions(layers.Layer):
    def build(self, shape: tuple[int, ...]) -> None:
        self.table = self.add_weight(shape[1:], "random_normal", name="table")

    def call(self, x: Any) -> Any:
        return x + self.table


class Block(layers.Layer):
    """Causal attention and then a perceptron, each after a norm and beside a skip connection."""

    def __init__(self, width: int, heads: int, dropout: float, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.attention_norm = layers.LayerNormalization(name="attention_norm")
        self.attention = layers.MultiHeadAttention(heads, width // heads, name="attention")
        self.attention_dropout = layers.Dropout(dropout, name="attention_dropout")
        self.mlp_norm = layers.LayerNormalization(name="mlp_norm")
        self.expand = layers.Dense(4 * width, "gelu", name="expand")
        self.project = layers.Dense(width, name="project")
        self.mlp_dropout = layers.Dropout(dropout, name="mlp_dropout")

    def build(self, shape: tuple[int, ...]) -> None:
        for layer in (self.attention_norm, self.mlp_norm, self.expand):
            layer.build(shape)
        self.attention.build(shape, shape)
        self.project.build((*shape[:-1], self.expand.units))

    def call(self, x: Any, training: bool = False) -> Any:
        normed = self.attention_norm(x)
        attended = self.attention(normed, normed, use_causal_mask=True, training=training)
        x = x + self.attention_dropout(attended, training=training)
        mixed = self.project(self.expand(self.mlp_norm(x)))
        return x + self.mlp_dropout(mixed, training=training)
