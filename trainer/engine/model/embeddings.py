"""Embedding look-ups that read only their rows, and that catch ids which the table lacks."""

import contextlib
import functools
from collections.abc import Callable, Collection, Iterator
from typing import Any

import keras
import tensorflow as tf

from trainer.base import bounds, patches
from trainer.base.errors import UsageError
from trainer.engine.model.weight_scope import WeightScope

Embedding = keras.layers.Embedding


def is_plain(layer: keras.Layer) -> bool:
    """Whether it only takes rows of one variable, with no LoRA, quantisation or code of its own."""
    return (
        type(layer).call is Embedding.call
        and layer.built
        and not layer.lora_enabled
        and layer.quantization_mode is None
    )


@contextlib.contextmanager
def checked(scope: WeightScope, tables: Collection[keras.Layer]) -> Iterator[None]:
    """Inside, every embedding checks its ids, a subclass's too. `tables` are the plain ones."""
    plain = set(map(id, tables))

    def call(stock: Any, layer: Any, inputs: Any) -> Any:
        rows_of = functools.partial(_gather, scope) if id(layer) in plain else stock
        return _look_up(scope, layer, functools.partial(rows_of, layer), inputs)

    def quantized_call(stock: Any, layer: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        def rows_of(ids: Any) -> Any:
            return stock(layer, ids, *args, **kwargs)

        is_reversed = any(args) or kwargs.get("reverse")
        return rows_of(inputs) if is_reversed else _look_up(scope, layer, rows_of, inputs)

    methods = patches.EMBEDDING
    with methods["call"].wrapped(call), methods["quantized_call"].wrapped(quantized_call):
        yield


def _look_up(scope: WeightScope, layer: Any, rows_of: Callable[[Any], Any], inputs: Any) -> Any:
    if isinstance(inputs, tf.RaggedTensor):
        return inputs.with_flat_values(_look_up(scope, layer, rows_of, inputs.flat_values))
    if isinstance(inputs, tf.SparseTensor):
        return rows_of(inputs)
    size, ids = layer.input_dim, tf.cast(inputs, tf.int64)
    ids = tf.where(ids < 0, ids + size, ids)
    wrong = (ids < 0) | (ids >= size)
    message = (
        f"The embedding {layer.name} has {size} rows, and was given an id outside 0 to {size - 1}. "
        "Raise its input_dim to the largest id plus one, or map unknown ids to a row of their own."
    )
    if tf.executing_eagerly():
        if tf.reduce_any(wrong):
            raise UsageError(message)
        return rows_of(ids)
    if not scope.in_loop_or_branch() and bounds.check(wrong, message):
        return rows_of(tf.where(wrong, tf.zeros((), tf.int64), ids))
    # A CPU's kernel refuses such an id. XLA and GPUs give some row, which must not pass for true.
    rows = rows_of(ids)
    return tf.where(wrong[..., None], tf.constant(float("nan"), rows.dtype), rows)


def _gather(scope: WeightScope, layer: Any, ids: tf.Tensor) -> tf.Tensor:
    """It gathers and then casts. Keras reads, and may cast, the whole table."""
    table = scope.get_current_value(layer.embeddings)
    with tf.device(table.device) if isinstance(table, tf.Variable) else contextlib.nullcontext():
        rows = tf.gather(table, ids)
    return tf.cast(rows, layer.compute_dtype)
