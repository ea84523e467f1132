"""Finds the inputs of bytes that a model wants from 0 to 255, as it rescales or looks them up.

The model is shown a black, a nearly black and a bright picture, and is stopped at the first layer
with weights that sees them. That finds a `Rescaling` or `Normalization` layer, a `preprocess_input`
and a plain division alike.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Collection
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from trainer.base import internals
from trainer.base.device_names import HOST
from trainer.data import DataSpec, Examples
from trainer.engine.loss import task_batch
from trainer.engine.loss.task_checks import overrides
from trainer.engine.model.network import Network
from trainer.randomness import LayerDraws
from trainer.task import Task

_FOR_IDS = (
    keras.layers.Embedding,
    keras.layers.CategoryEncoding,
    keras.layers.IntegerLookup,
    keras.layers.Hashing,
)
_BYTE_RANGES = ((0, 255), [0, 255])
_LARGE = 32  # no network wants values this far from zero, and no shift of 0 to 1 is this large


class _Seen(BaseException):
    """Ends a forward pass. Keras would rewrite an `Exception`."""


def is_rescaled(network: Network, spec: DataSpec, sample: Examples, name: str) -> bool:
    """Whether the model makes this input small itself. `name` is "" for the only one."""
    return not overrides(network.task, "prepare") and _rescales(network, spec, sample, name)


def reaches_layer_for_bytes(network: Network, spec: DataSpec, sample: Examples, name: str) -> bool:
    """Whether it comes unscaled to a layer that takes ids, or whose `value_range` is 0 to 255."""

    def is_for_bytes(layer: keras.Layer) -> bool:
        return isinstance(layer, _FOR_IDS) or getattr(layer, "value_range", 0) in _BYTE_RANGES

    watched = list(filter(is_for_bytes, network.layers.values()))
    if not watched or overrides(network.task, "prepare"):
        return False
    examples = _of_fixed_size(network, sample)
    for layer in watched:  # each ends the pass, as it might refuse these values
        black, grey = (
            _layer_inputs(network, spec, _lit(examples, name, level), 1, layer) for level in (0, 2)
        )
        if black and 1 < np.abs(grey[0] - black[0]).max() < _LARGE:
            return True
    return False


def leave_raw(task: Task, inputs: Collection[str]) -> None:
    """Has the task's default `prepare` give these inputs from 0 to 255."""
    task._raw_pixels = inputs


def _of_fixed_size(network: Network, sample: Examples) -> Examples:
    """One example, or as many as the model must have."""
    fixed = [each.shape[0] for each in getattr(network.task.model, "inputs", None) or ()]
    return sample.map(lambda array: array[np.zeros(next(filter(None, fixed), 1), int)])


def _rescales(network: Network, spec: DataSpec, sample: Examples, name: str) -> bool:
    declared = getattr(network.task.model, "inputs", None) or ()
    own = [each for each in declared if len(declared) == 1 or each.name == name]
    if own and "int" in own[0].dtype and not overrides(network.task, "forward"):
        return True  # Keras would round fractions down to 0
    examples = _of_fixed_size(network, sample)
    for layers in (1, math.inf):  # the first may serve another input
        seen = (
            _layer_inputs(network, spec, _lit(examples, name, level), layers)
            for level in (0, 1, 255)
        )
        for black, dark, bright in zip(*seen, strict=False):
            if span := np.abs(bright - black).max():
                # A model that standardises each picture gives the same for any scale.
                is_linear = np.abs(dark - black).max() < span / 8
                is_centred = span < 256 and black.max() < -_LARGE
                return bool(is_linear and (span < _LARGE or is_centred))
    return False


def _lit(examples: Examples, name: str, level: int) -> Examples:
    """With half of the pixels at this level and the rest black. `prepare` keeps floats."""
    shape = (examples.inputs[name] if name else examples.inputs).shape
    pixels = (np.random.default_rng(0).integers(2, size=shape) * level).astype(
        keras.config.floatx()
    )
    return examples._replace(inputs=examples.inputs | {name: pixels} if name else pixels)


def _layer_inputs(
    network: Network,
    spec: DataSpec,
    examples: Examples,
    most: float,
    only: keras.Layer | None = None,
) -> list[Any]:
    """What the first layers with weights are given, in the order of their calls, or `only` is."""
    task, seen = network.task, []

    def note(call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        given = next(filter(tf.is_tensor, tf.nest.flatten((args, kwargs))), None)
        is_number = isinstance(given, tf.Tensor) and (
            given.dtype.is_floating or (only and given.dtype.is_integer)
        )
        seen.append(
            np.asarray(given, np.float64)
            if is_number and not tf.is_symbolic_tensor(given)
            else np.zeros(())
        )
        if len(seen) >= most:
            raise _Seen
        return call(*args, **kwargs)

    rows = task_batch.numbered(examples)
    state = {name: tf.constant(value) for name, value in task.row_state(len(rows.ids)).items()}
    draws = LayerDraws(lambda: tf.constant(0, tf.int64))
    with tf.device(HOST), network.tracing({}, draws), contextlib.suppress(_Seen):
        if only:
            _wrap(only, note)
        else:
            _watch(network, note)
        task.forward(task_batch.to_batch(task, spec, rows, 0, False, (), state).batch)
    return seen


def _watch(network: Network, note: Callable[..., Any]) -> None:
    """`Network.tracing` has given each layer a `call` of its own, and takes that back after."""

    def note_result(call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return note(lambda result: result, call(*args, **kwargs))

    for layer in network.layers.values():
        within = list(internals.sublayers(layer))
        is_innermost = not any(inner.weights for inner in within)
        if not layer.weights or not is_innermost or isinstance(layer, keras.layers.Normalization):
            continue
        # A layer that has a `Rescaling` of its own uses its weights after that.
        rescaling = [inner for inner in within if isinstance(inner, keras.layers.Rescaling)]
        _wrap(*((rescaling[0], note_result) if rescaling else (layer, note)))


def _wrap(layer: keras.Layer, wrapper: Callable[..., Any]) -> None:
    vars(layer)["call"] = functools.wraps(layer.call)(functools.partial(wrapper, layer.call))
