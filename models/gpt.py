"""A decoder-only transformer that predicts each next token of a corpus (docs/language-models.md).

The network and the recipe are those of Karpathy's nanoGPT, at its size for a CPU.
"""

import math
from collections.abc import Mapping
from typing import Any

import keras
import numpy as np

from trainer import DataSpec, Group, Task, UsageError

from .text import options
from .text.transformer import Block, Norm, Positions, initializer

RECIPE = {
    "context": 64,
    "batch_size": 12,
    "steps": 2000,
    "optimizer": "adamw",
    "adam_beta_2": 0.99,
    "adam_epsilon": 1e-8,
    "learning_rate": 0.001,
    "lr_schedule": "cosine",
    "warmup_fraction": 0.05,
    "lr_final": 0.1,
    "weight_decay": 0.1,
    "clip_norm": 1.0,
}
_BUCKETS = 16_381
_MULTIPLIER, _MODULUS = 1_000_003, 2**31 - 1  # of the hash, whose products fit in an int64


def build(
    spec: DataSpec,
    layers: int = 4,
    heads: int = 4,
    width: int = 128,
    dropout: float = 0.0,
    ngrams: int = 1,
    buckets: int | None = None,
) -> Task:
    _check(spec, layers, heads, width)
    options.checked(ngrams=ngrams, buckets=buckets)
    if buckets and ngrams in (1, None):
        raise UsageError(
            "--model_args: `buckets` is for n-grams. Add ngrams=2 or more, or drop it."
        )
    dropout, (context,) = options.fraction("dropout", dropout), spec.input_shape
    embedding = keras.layers.ReversibleEmbedding(
        spec.num_classes, width, embeddings_initializer=initializer(), name="tokens"
    )
    tokens = keras.Input((context,), dtype="int64")
    x = Positions(name="positions")(embedding(tokens))
    if ngrams not in (1, None):
        x += _ngram_vectors(tokens, ngrams, buckets or _BUCKETS, width)
    if dropout:
        x = keras.layers.Dropout(dropout, name="dropout")(x)
    for number in range(layers):
        x = Block(heads, dropout, depth=layers, name=f"block{number}")(x)
    # As one matrix, or the product would have a gradient of the table's size for each example.
    x = keras.ops.reshape(Norm(name="norm")(x), (-1, width))
    logits = keras.ops.reshape(embedding(x, reverse=True), (-1, context, spec.num_classes))
    return LanguageModel(keras.Model(tokens, logits, name="gpt"))


def _ngram_vectors(tokens: Any, longest: int, buckets: int, width: int) -> Any:
    """At each position, the sum of a hashed vector for its last 2 tokens, its last 3, and so on."""
    context, hashes = tokens.shape[1], [tokens]
    for back in range(1, longest):
        earlier = keras.ops.pad(tokens + 1, [(0, 0), (back, 0)])[:, :context]  # 0 before the start
        hashes.append((hashes[-1] * _MULTIPLIER + earlier) % _MODULUS)
    table = keras.layers.Embedding(buckets, width, embeddings_initializer="zeros", name="ngrams")
    return keras.ops.sum(table(keras.ops.stack(hashes[1:], 1) % buckets), axis=1)


class LanguageModel(Task):
    """The default loss, a cross-entropy at each position, is the one that it needs."""

    def groups(self) -> list[Group]:
        return [Group("*gain", decay_scale=0)]

    def summarize(self, values: Mapping[str, np.ndarray], split: str) -> Mapping[str, float]:
        means = dict(super().summarize(values, split))
        return means | {"perplexity": math.exp(min(means["loss"], 700))}  # or it would overflow


def _check(spec: DataSpec, layers: Any, heads: Any, width: Any) -> None:
    has_tokens = spec.input_dtype == "int64" and len(spec.input_shape) == 1
    is_fixed = has_tokens and spec.input_shape[0] is not None
    if not is_fixed or spec.label_shape != spec.input_shape or not spec.num_classes:
        raise UsageError(
            "gpt learns from plain text, and has no data set of its own. These inputs are "
            f"{spec.input_dtype} of shape {spec.input_shape}. Name a text: --dataset=book.txt."
        )
    options.checked(layers=layers, heads=heads, width=width)
    if None in (layers, heads, width) or width % heads:
        raise UsageError(
            f"--model_args: layers={layers}, heads={heads} and width={width} must be whole "
            "numbers, and the width a multiple of the heads."
        )
