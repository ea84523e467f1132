"""A pretrained GPT-2 or Llama, and the task of fine-tuning it (docs/fine-tuning.md)."""

import dataclasses
import functools
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from trainer import Batch, DataSpec, Group, UsageError
from trainer.base import blanks

from ...input import hub
from ...input.documents import POSITIONS, TOKENS
from ..gpt import LanguageModel
from ..text import options
from . import architectures, layers
from .architectures import Architecture
from .layers import Cache, Norm, Places, Table
from .tensors import Tensors

RECIPE = {
    "context": 512,
    "validation_split": 0.05,
    "batch_size": 8,
    "epochs": 1,
    "optimizer": "adamw",
    "adam_epsilon": 1e-8,
    "learning_rate": 0.00005,
    "lr_schedule": "linear",
    "clip_norm": 1.0,
}
HEAD = "lm_head.weight"
# What older files hold beside the weights, and `transformers` computes anew.
_BUFFERS = re.compile(r".*\.(attn\.(masked_)?bias|rotary_emb\.inv_freq)")


def build(spec: DataSpec, pretrained: str, dropout: float | None = None) -> "FineTuning":
    """`dropout` takes the place of all the rates in the model's config.json."""
    shape = architectures.of(hub.settings(pretrained, "config.json"), pretrained)
    if dropout is not None:
        rate = options.fraction("dropout", dropout)
        shape = dataclasses.replace(shape, dropouts=(rate,) * 3 if shape.is_gpt2 else (0, rate, 0))
    _check(spec, shape, pretrained)
    tensors = Tensors([]) if blanks.are_wanted() else Tensors.of(pretrained)
    return FineTuning(CausalModel(shape, tensors, pretrained))


class Stored(NamedTuple):
    """How the Hub has a weight."""

    name: str  # as `transformers` saves it
    is_transposed: bool


class CausalModel(keras.Model):
    """It takes token ids, or a dict of `tokens` and their `positions` in documents that are packed
    into one row and do not see each other."""

    def __init__(self, shape: Architecture, tensors: Tensors, pretrained: str) -> None:
        super().__init__(name="gpt2" if shape.is_gpt2 else "llama")
        self.shape, self.pretrained = shape, pretrained
        self._prefix = "transformer." if shape.is_gpt2 else "model."
        read: list[Stored] = []  # in the order in which the weights are made

        def source(name: str, is_transposed: bool) -> Any:
            stored = Stored(name if name == HEAD else self._prefix + name, is_transposed)
            return _Reading(functools.partial(self._first_value, tensors, stored, read))

        def table(rows: int, stored: str, name: str) -> Table:
            return Table(rows, shape.width, source(stored, False), name)

        first = "wte.weight" if shape.is_gpt2 else "embed_tokens.weight"
        self.tokens = table(shape.vocabulary, first, "tokens")
        self.positions = (
            table(shape.positions, "wpe.weight", "positions") if shape.is_gpt2 else None
        )
        kind = layers.Gpt2Block if shape.is_gpt2 else layers.LlamaBlock
        self.blocks = [kind(shape, source, number) for number in range(shape.layers)]
        self.norm = Norm(shape, source, "ln_f" if shape.is_gpt2 else "norm")
        self.head = None if shape.is_tied else table(shape.vocabulary, HEAD, "head")
        self.built = True
        self._stored = tuple(zip([weight.path for weight in self.weights], read, strict=True))
        used = {*(self._name_in(tensors, each) for each in read), HEAD}
        if unused := [n for n in tensors.shapes if n not in used and not _BUFFERS.fullmatch(n)]:
            raise UsageError(
                f"{pretrained} has the tensor {unused[0]}, for which its config.json leaves no "
                "place. Give a causal language model of that architecture."
            )

    @property
    def stored(self) -> dict[str, Stored]:
        """By the weight's path. Adapters are not among them."""
        return dict(self._stored)

    def call(self, inputs: Any, labels: tf.Tensor | None = None, training: bool = False) -> Any:
        """The logits or, with `labels`, the loss at each position."""
        is_packed = isinstance(inputs, Mapping)
        tokens = inputs[TOKENS] if is_packed else inputs
        columns = tf.range(keras.ops.shape(tokens)[1], dtype=tf.int64)[None]
        positions = tf.cast(inputs[POSITIONS], tf.int64) if is_packed else columns
        window, mask = self.shape.window, None
        if is_packed or (window and (tokens.shape[1] or window + 1) > window):
            reach = tf.minimum(positions, window - 1) if window else positions
            mask = columns[:, None] >= (columns - reach)[..., None]
        states, _ = self._states(tokens, positions, mask, [None] * len(self.blocks), training)
        return (self.head or self.tokens)(states, labels=labels)

    def decoded(self, tokens: tf.Tensor, caches: Sequence[Cache]) -> tuple[tf.Tensor, list[Cache]]:
        """The logits after a row of tokens that follow those in the caches, and the new caches."""
        seen = tf.shape(caches[0][0], tf.int64)[1]
        keys = tf.range(seen + tf.shape(tokens, tf.int64)[1])
        distance = keys[None, seen:, None] - keys
        mask = (distance >= 0) & (distance < (self.shape.window or self.shape.positions))
        states, after = self._states(tokens, keys[None, seen:], mask, caches, False)
        return (self.head or self.tokens)(states[:, -1:])[0, 0], after

    def empty_caches(self) -> list[Cache]:
        empty = tf.zeros([1, 0, self.shape.key_heads, self.shape.head_size], self.compute_dtype)
        return [(empty, empty)] * len(self.blocks)

    def readers_of(self, tensors: Tensors) -> dict[str, Callable[[], np.ndarray]]:
        """For each weight that a file with the Hub's names has, by its path here."""
        names = {path: self._name_in(tensors, each) for path, each in self._stored}
        return {
            path: functools.partial(self._as_here, tensors, each)
            for path, each in self._stored
            if names[path] in tensors.shapes
        }

    def _states(
        self,
        tokens: tf.Tensor,
        positions: tf.Tensor,
        mask: Any,
        caches: Sequence[Any],
        training: bool,
    ) -> tuple[tf.Tensor, list[Any]]:
        x, turns, after = self.tokens(tokens), None, []
        if self.positions:
            x = layers.dropped(x + self.positions(positions), self.shape.dropouts[0] * training)
        else:
            turns = layers.turns_at(positions, self.shape, self.compute_dtype)
        for block, cache in zip(self.blocks, caches, strict=True):
            x, cache = block(x, places=Places(mask, turns), cache=cache, training=training)
            after.append(cache)
        return self.norm(x), after

    def _name_in(self, tensors: Tensors, stored: Stored) -> str:
        """A file of the model without its head has no prefix."""
        return (
            stored.name if stored.name in tensors.shapes else stored.name.removeprefix(self._prefix)
        )

    def _as_here(self, tensors: Tensors, stored: Stored) -> np.ndarray:
        value = tensors.read(self._name_in(tensors, stored))
        return value.T if stored.is_transposed else value

    def _first_value(
        self, tensors: Tensors, stored: Stored, read: list[Stored], shape: Any, dtype: str
    ) -> tf.Tensor:
        read.append(stored)
        if blanks.are_wanted():
            return blanks.zeros(tuple(shape), dtype)
        found = tensors.shapes.get(self._name_in(tensors, stored))
        if found != (wanted := tuple(shape)[:: -1 if stored.is_transposed else 1]):
            raise UsageError(
                f"The config.json of {self.pretrained} asks for {stored.name} of shape {wanted}, "
                f"and its weights have {found or 'none'}. Download it again."
            )
        return tf.constant(self._as_here(tensors, stored).astype(dtype, "C", copy=False))


class _Reading(keras.Initializer):
    def __init__(self, read: Any) -> None:
        self._read = read

    def __call__(self, shape: Any, dtype: Any = None) -> tf.Tensor:
        return self._read(shape, dtype)


class FineTuning(LanguageModel):
    """A negative label is left out of the loss."""

    integer_labels = _has_all_weights = True

    def forward(self, batch: Batch) -> tf.Tensor:
        return self.model(batch.inputs, labels=batch.labels, training=batch.training)

    def loss(self, batch: Batch, outputs: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        return outputs, batch.labels >= 0

    def metrics(self, batch: Batch, outputs: tf.Tensor) -> dict[str, Any]:
        return {}

    def predict(self, inputs: Any) -> dict[str, tf.Tensor]:
        return {"logits": self.model(inputs)}

    def groups(self) -> list[Group]:
        is_idle = not any(len(weight.shape) == 1 for weight in self.model.trainable_weights)
        return [] if is_idle else [Group(lambda weight: len(weight.shape) == 1, decay_scale=0)]


def _check(spec: DataSpec, shape: Architecture, name: str) -> None:
    given, dtype = spec.input_shape, spec.input_dtype
    if isinstance(given, dict) and given.keys() == {TOKENS, POSITIONS}:
        given, dtype = given[TOKENS], dtype[TOKENS]
    if "int" not in str(dtype) or len(given) != 1 or spec.label_shape != given:
        raise UsageError(
            f"{name} learns from text, and these inputs are {spec.input_dtype} of shape "
            f"{spec.input_shape}. Name a text, a folder of texts or conversations with --dataset."
        )
    if (given[0] or 0) > shape.positions:
        raise UsageError(f"{name} has {shape.positions:,} positions. Give a --context up to that.")
