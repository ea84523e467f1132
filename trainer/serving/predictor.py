"""Runs a trained task on raw examples, as evaluation runs it."""

from typing import Any

import numpy as np
import tensorflow as tf

from trainer.assembly.trained import Trained
from trainer.base import hashing
from trainer.base.errors import UsageError
from trainer.data import Examples
from trainer.input.loading import spec_of
from trainer.randomness import LayerDraws
from trainer.serving import outputs


class Predictor:
    def __init__(self, trained: Trained, seed: int) -> None:
        self._trained, self._seed, self._calls = trained, seed, 0
        self._source = outputs.loss_source(trained)
        self._function = tf.function(self._outputs, autograph=False)
        self._order: list[str] = []  # a traced function sorts its outputs' names

    def __call__(self, raw: Any) -> dict[str, np.ndarray]:
        """The outputs for one batch. Text is an object array of `str`."""
        examples = self._conformed(raw)
        stored = self._trained.storer(examples).map(tf.constant).inputs
        self._calls += 1
        with tf.device(self._trained.runtime.strategy.devices[0]):
            found = self._function(stored, tf.constant(self._calls, tf.int64))
        rows = len(examples.arrays()[0])
        for name, value in found.items():
            if value.shape[:1] != [rows]:
                raise UsageError(
                    f"The task's `predict` gave {name!r} of shape {value.shape} for {rows} "
                    "examples. Return a row an example."
                )
        return {name: as_array(found[name]) for name in self._order}

    def _outputs(self, stored: Any, call: tf.Tensor) -> dict[str, tf.Tensor]:
        network, spec = self._trained.network, self._trained.spec
        draws = LayerDraws(lambda: hashing.combine(hashing.EXAMPLE, self._seed, call))
        with network.tracing({}, draws):
            found = outputs.of_stored(network.task, spec, self._source, stored)
            found = outputs.with_class_name(found, spec)
        self._order = list(found)
        return found

    def _conformed(self, raw: Any) -> Examples:
        """The readers check this too, except after a generator, which leaves them no layout."""
        wanted, own = self._trained.spec, spec_of(Examples(raw), ())

        def kinds(dtypes: Any) -> Any:
            return tf.nest.map_structure(lambda d: "float" if "float" in d else d, dtypes)

        fit = _fits(own.input_shape, wanted.input_shape)
        if not fit or kinds(own.input_dtype) != kinds(wanted.input_dtype):
            raise UsageError(
                f"These inputs are {own.input_dtype} of shape {own.input_shape}, and the model "
                f"was trained on {wanted.input_dtype} of shape {wanted.input_shape}. "
                "Prepare both in the same way."
            )

        def cast(array: np.ndarray, dtype: str) -> np.ndarray:
            return array if dtype == "string" else array.astype(dtype, copy=False)

        return Examples(tf.nest.map_structure(cast, raw, wanted.input_dtype))


def _fits(own: Any, wanted: Any) -> bool:
    """Of shapes, or dicts of them. A wanted length may be None."""
    if isinstance(own, dict) and isinstance(wanted, dict):
        return own.keys() == wanted.keys() and all(_fits(own[k], wanted[k]) for k in own)
    return type(own) is type(wanted) and tf.TensorShape(wanted).is_compatible_with(own)


def as_array(tensor: tf.Tensor) -> np.ndarray:
    if tensor.dtype != tf.string:
        return tensor.numpy()
    return np.frompyfunc(lambda text: text.decode(errors="replace"), 1, 1)(tensor.numpy())
