"""The layers of GPT-2 and of Llama, under the names that their tensors have on the Hub."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from trainer import attention
from trainer.base import bounds
from trainer.kernels import choice
from trainer.kernels.plain_attention import wide

from .architectures import Architecture
from .token_loss import token_losses

Cache = tuple[tf.Tensor, tf.Tensor]  # a block's keys and values so far
# Gives the initializer for a tensor's name, and for whether the Hub has it transposed.
Source = Callable[[str, bool], Any]


class Places(NamedTuple):
    """What every block needs to know of where the tokens stand."""

    mask: tf.Tensor | None  # of the keys that a query may see, beyond the causal rule
    turns: tuple[tf.Tensor, tf.Tensor] | None  # cosines and sines of rotary positions


class Table(keras.Layer):
    """A vector for each token or position. A table of tokens also turns states into logits."""

    def __init__(self, rows: int, width: int, initializer: Any, name: str) -> None:
        super().__init__(name=name)
        self.embeddings = self.add_weight((rows, width), initializer, name="embeddings")
        self.built = True

    def call(self, x: tf.Tensor, labels: tf.Tensor | None = None) -> tf.Tensor:
        """Vectors for ids. For states it gives logits or, with `labels`, each one's loss."""
        rows = self.embeddings.shape[0]
        if x.dtype.is_integer:
            bounds.check((x < 0) | (x >= rows), f"An id is beyond the {rows} rows of {self.name}.")
            return tf.gather(self._table, x)
        if labels is None:
            return tf.einsum("btw,vw->btv", x, self._table)
        bounds.check(labels >= rows, f"A label is beyond the model's {rows} tokens.")
        return token_losses(x, self._table, tf.maximum(labels, 0), self.embeddings.trainable)

    @property
    def _table(self) -> tf.Tensor:
        return tf.convert_to_tensor(self.embeddings)


class Norm(keras.Layer):
    """GPT-2's layer norm, or Llama's root mean square norm."""

    def __init__(self, shape: Architecture, source: Source, stored: str) -> None:
        super().__init__(name=stored.rpartition(".")[2], autocast=False)
        self._epsilon, size = shape.epsilon, (shape.width,)
        self.bias = None
        self.gain = self.add_weight(size, source(f"{stored}.weight", False), name="gain")
        if shape.is_gpt2:
            self.bias = self.add_weight(size, source(f"{stored}.bias", False), name="bias")
        self.built = True

    def call(self, x: tf.Tensor) -> tf.Tensor:
        own = wide(x)
        if self.bias is not None:
            own -= tf.reduce_mean(own, -1, keepdims=True)
        own *= tf.math.rsqrt(tf.reduce_mean(tf.square(own), -1, keepdims=True) + self._epsilon)
        own *= tf.cast(self.gain, own.dtype)
        return tf.cast(own if self.bias is None else own + tf.cast(self.bias, own.dtype), x.dtype)


class Block(keras.Layer):
    """Causal self-attention and then a perceptron, each after a norm and with a residual sum."""

    def __init__(self, shape: Architecture, source: Source, number: int) -> None:
        super().__init__(name=f"block{number}")
        self._shape, self._number = shape, number
        with keras.name_scope(self.name):
            self._make_layers(source)
        self.built = True

    def _make_layers(self, source: Source) -> None:
        raise NotImplementedError

    def call(
        self, x: tf.Tensor, places: Places, cache: Cache | None = None, training: bool = False
    ) -> tuple[tf.Tensor, Cache | None]:
        shape = self._shape
        _, attended, residual = shape.dropouts if training else (0, 0, 0)
        counts = shape.heads, shape.key_heads, shape.key_heads
        outer = keras.ops.shape(x)[:2]
        # As one matrix, the tokens need no reshaping around each product, which would double the
        # graph. A mesh can split the rows and the positions only while they are apart.
        joined = outer if choice.current().is_partitioned else (-1,)

        def drop(rows: tf.Tensor) -> tf.Tensor:
            """By example, as a mask follows its row of the batch."""
            if not residual:
                return rows
            by_example = dropped(tf.reshape(rows, [*outer, shape.width]), residual)
            return tf.reshape(by_example, [*joined, shape.width])

        x = tf.reshape(x, [*joined, shape.width])
        query, key, value = (
            tf.reshape(each, [*outer, count, shape.head_size])
            for each, count in zip(self._projected(self.first_norm(x)), counts, strict=True)
        )
        if places.turns:
            query, key = (_turned(each, *places.turns) for each in (query, key))
        if cache:
            key, value = cache = tf.concat([cache[0], key], 1), tf.concat([cache[1], value], 1)
        mixed = attention(query, key, value, causal=not cache, mask=places.mask, dropout=attended)
        x += drop(self.out(tf.reshape(mixed, [*joined, shape.heads * shape.head_size])))
        x += drop(self._perceptron(self.second_norm(x)))
        return tf.reshape(x, [*outer, shape.width]), cache

    def _projected(self, x: tf.Tensor) -> list[tf.Tensor]:
        raise NotImplementedError

    def _perceptron(self, x: tf.Tensor) -> tf.Tensor:
        raise NotImplementedError

    def _dense(self, source: Source, stored: str, inputs: int, units: int) -> keras.layers.Dense:
        """GPT-2 has two layers called `c_proj`, so its names have the module's too."""
        is_gpt2, (module, name) = self._shape.is_gpt2, stored.split(".")[-2:]
        has_bias = is_gpt2 or name in self._shape.biased
        layer = keras.layers.Dense(
            units,
            use_bias=has_bias,
            kernel_initializer=source(f"{stored}.weight", not is_gpt2),
            bias_initializer=source(f"{stored}.bias", False) if has_bias else "zeros",
            name=f"{module}_{name}" if is_gpt2 else name,
        )
        layer.build((None, inputs))
        return layer


class Gpt2Block(Block):
    def _make_layers(self, source: Source) -> None:
        shape, own = self._shape, f"h.{self._number}"
        dense, width = functools.partial(self._dense, source), shape.width
        self.first_norm = Norm(shape, source, f"{own}.ln_1")
        self.qkv = dense(f"{own}.attn.c_attn", width, 3 * width)
        self.out = dense(f"{own}.attn.c_proj", width, width)
        self.second_norm = Norm(shape, source, f"{own}.ln_2")
        self.up = dense(f"{own}.mlp.c_fc", width, shape.hidden)
        self.down = dense(f"{own}.mlp.c_proj", shape.hidden, width)

    def _projected(self, x: tf.Tensor) -> list[tf.Tensor]:
        return tf.split(self.qkv(x), 3, -1)

    def _perceptron(self, x: tf.Tensor) -> tf.Tensor:
        return self.down(keras.activations.gelu(self.up(x), approximate=True))


class LlamaBlock(Block):
    def _make_layers(self, source: Source) -> None:
        shape, own = self._shape, f"layers.{self._number}"
        dense, width = functools.partial(self._dense, source), shape.width
        queries, keys = shape.heads * shape.head_size, shape.key_heads * shape.head_size
        self.first_norm = Norm(shape, source, f"{own}.input_layernorm")
        self.query = dense(f"{own}.self_attn.q_proj", width, queries)
        self.key = dense(f"{own}.self_attn.k_proj", width, keys)
        self.value = dense(f"{own}.self_attn.v_proj", width, keys)
        self.out = dense(f"{own}.self_attn.o_proj", queries, width)
        self.second_norm = Norm(shape, source, f"{own}.post_attention_layernorm")
        self.gate = dense(f"{own}.mlp.gate_proj", width, shape.hidden)
        self.up = dense(f"{own}.mlp.up_proj", width, shape.hidden)
        self.down = dense(f"{own}.mlp.down_proj", shape.hidden, width)

    def _projected(self, x: tf.Tensor) -> list[tf.Tensor]:
        return [self.query(x), self.key(x), self.value(x)]

    def _perceptron(self, x: tf.Tensor) -> tf.Tensor:
        gate = self.gate(x)
        return self.down(gate * tf.sigmoid(gate) * self.up(x))


def dropped(x: tf.Tensor, rate: float) -> tf.Tensor:
    return keras.random.dropout(x, rate) if rate else x


def turns_at(positions: tf.Tensor, shape: Architecture, dtype: str) -> tuple[tf.Tensor, tf.Tensor]:
    """With an axis for the heads. The angles are float32, as they were in the model's training."""
    angles = tf.cast(positions, tf.float32)[..., None, None] * np.array(shape.frequencies, "f4")
    cosines, sines = tf.cast(tf.cos(angles), dtype), tf.cast(tf.sin(angles), dtype)
    return tf.concat([cosines, cosines], -1), tf.concat([-sines, sines], -1)


def _turned(x: tf.Tensor, cosines: tf.Tensor, sines: tf.Tensor) -> tf.Tensor:
    first, second = tf.split(x, 2, -1)
    return x * cosines + tf.concat([second, first], -1) * sines
