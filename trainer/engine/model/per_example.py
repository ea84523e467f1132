"""The layers that a micro-batch runs on its own rows, whatever their ops would show.

They are those that say so, a few of Keras's, and batch norm that is not synchronised.
"""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import keras
import tensorflow as tf
from keras import layers

from trainer.base import internals, spans
from trainer.base.spans import Kind
from trainer.batching import BatchSplit

# They go by way of ragged or sparse tensors, or number all rows' bins or pixels in one sequence.
_OF_KERAS = (
    layers.CategoryEncoding,
    layers.ContrastLimitedAdaptiveHistogramEqualization,
    layers.Discretization,
    layers.HashedCrossing,
    layers.Hashing,
    layers.IntegerLookup,
    layers.StringLookup,
    layers.TextVectorization,
)


def is_local_norm(layer: keras.Layer) -> bool:
    return isinstance(layer, keras.layers.BatchNormalization) and not layer.synchronized


def call_of(layer: keras.Layer, scope: keras.StatelessScope) -> Callable[..., Any]:
    """The layer's `call`, in a span if it is one of these."""
    call, kinds = layer.call, (kind for kind in _OF_KERAS if isinstance(layer, kind))
    is_stock = any(type(layer).call is kind.call for kind in kinds)
    if not (is_stock or is_local_norm(layer) or getattr(layer, "per_example", False) is True):
        return _keeping_rows(call) if isinstance(layer, layers.JaxLayer) else call

    def declared(*args: Any, **kwargs: Any) -> Any:
        with spans.declared(Kind.PER_EXAMPLE) as span:
            if not (is_stock or is_local_norm(layer)):
                args, kwargs = tf.nest.map_structure(_copied, (args, kwargs))
            span.outputs = call(*args, **kwargs)
            if is_local_norm(layer):
                span.averaged = list(map(scope.get_current_value, layer.non_trainable_weights))
        return span.outputs

    return _keeping_rows(declared)


def ctc_loss(stock: Callable[..., tf.Tensor], *args: Any, **kwargs: Any) -> tf.Tensor:
    """Stands in for `tf.nn.ctc_loss`, whose loops cannot be read."""
    with spans.declared(Kind.PER_EXAMPLE, "CTC") as span:
        span.outputs = stock(*args, **kwargs)
    return span.outputs


@contextlib.contextmanager
def norms_by_micro_batch(
    every: Iterable[keras.Layer], split: BatchSplit, scope: keras.StatelessScope
) -> Iterator[None]:
    """For a pass over the whole batch: each such batch norm takes one micro-batch at a time."""
    norms = {layer: layer.call for layer in every if is_local_norm(layer) and layer.trainable}
    for layer, call in norms.items():
        in_parts = functools.partial(_in_parts, layer, call, split, scope)
        vars(layer)["call"] = functools.wraps(call)(in_parts)
    try:
        yield
    finally:
        for layer, call in norms.items():
            vars(layer)["call"] = call


def _in_parts(
    layer: keras.Layer,
    call: Callable[..., Any],
    split: BatchSplit,
    scope: keras.StatelessScope,
    inputs: tf.Tensor,
    **options: Any,
) -> tf.Tensor:
    each, rest = divmod(inputs.shape[0], split.batch_size)
    if rest or not options.get("training"):
        return call(inputs, **options)
    statistics = layer.non_trainable_weights
    before = list(map(scope.get_current_value, statistics))
    outputs, means = [], [0] * len(statistics)
    for number in range(split.micro_batches):
        start, stop = split.start(number), split.start(number + 1)
        rows, share = slice(start * each, stop * each), (stop - start) / split.batch_size
        mask = {"mask": options["mask"][rows]} if options.get("mask") is not None else {}
        outputs.append(call(inputs[rows], **options | mask))
        for index, variable in enumerate(statistics):
            means[index] += share * tf.convert_to_tensor(scope.get_current_value(variable))
            scope.add_update((variable, tf.convert_to_tensor(before[index])))
    for update in zip(statistics, means, strict=True):
        scope.add_update(update)
    return tf.concat(outputs, 0)


def _copied(value: Any) -> Any:
    """A custom gradient that reads the copy follows an input that is replaced in the graph."""
    is_number = tf.is_symbolic_tensor(value) and value.dtype.is_floating
    return internals.with_mask_of(value, tf.identity(value)) if is_number else value


def _keeping_rows(call: Callable[..., Any]) -> Callable[..., Any]:
    """Splitting texts, and JAX, forget how many rows there were, which the step must know."""

    def keeping(*args: Any, **kwargs: Any) -> Any:
        outputs, first = call(*args, **kwargs), tf.nest.flatten([args, kwargs])[0]
        for each in tf.nest.flatten(outputs) if tf.is_tensor(first) and first.shape.rank else ():
            if isinstance(each, tf.Tensor) and each.shape.rank and each.shape[0] is None:
                each.set_shape([first.shape[0], *each.shape[1:]])
        return outputs

    return keeping
