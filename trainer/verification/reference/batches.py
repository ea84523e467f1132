"""Turns stored rows into the batch that a task's hooks or a Keras model take."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from trainer import augmentation, structures
from trainer.batching import Rows
from trainer.config.schema import Config
from trainer.data import DataSpec, map_arrays
from trainer.task import Batch, Task


def has_own(task: Task, hook: str) -> bool:
    return hook in vars(task) or getattr(type(task), hook) is not getattr(Task, hook)


@dataclass(frozen=True)
class Batches:
    task: Task
    spec: DataSpec
    config: Config
    raw_pixels: frozenset[str]
    in_phase: bool

    def make(self, rows: Rows, draws: Any, row_state: dict[str, Any]) -> tuple[Batch, bool]:
        """The augmented batch, and whether that replaced its labels."""
        examples, ids, epochs = rows.map(tf.convert_to_tensor)
        labels = structures.nested(map_arrays(self._typed, examples.labels))
        inputs, weights = self._prepared(examples.inputs), structures.nested(examples.weights)
        if self.task._preprocess_texts and "string" not in tf.nest.flatten(self.spec.input_dtype):
            made = self.task.model.preprocess_samples(inputs, labels, weights)
            inputs, labels, weights = keras.utils.unpack_x_y_sample_weight(made)
        batch = Batch(
            inputs=inputs,
            labels=labels,
            training=True,
            ids=ids,
            epochs=epochs,
            random=draws,
            state=dict(row_state),
            sample_weights=weights,
            num_classes=self.spec.num_classes,
        )
        augmented = self.task.augment(batch)
        batch = augmented if isinstance(augmented, Batch) else batch.with_inputs(augmented)
        if self.config.augment:
            batch = batch.with_inputs(augmentation.by_flag(batch, self.config.augment))
        return batch, batch.labels is not labels

    def _prepared(self, inputs: Any) -> Any:
        if has_own(self.task, "prepare"):
            return self.task.prepare(structures.nested(inputs))
        if isinstance(inputs, dict):
            scaled = {name: _pixels(x, name in self.raw_pixels) for name, x in inputs.items()}
            return structures.nested(scaled)
        return _pixels(inputs, "" in self.raw_pixels or self._begins_by_rescaling())

    def _begins_by_rescaling(self) -> bool:
        """Whether a `Rescaling` that is meant for 0 to 255 comes before the first weights."""
        if self.in_phase or has_own(self.task, "forward") or self.config.pixels == "scale":
            return False
        for layer in _in_order(self.task.model):
            if isinstance(layer, keras.layers.Rescaling):
                return bool(np.abs(layer.scale).max() <= 1 / 64)
            if layer.weights:
                break
        return False

    def _typed(self, labels: tf.Tensor) -> tf.Tensor:
        if not labels.dtype.is_integer and not labels.dtype.is_bool:
            return labels
        if self.in_phase or has_own(self.task, "loss"):
            if self.spec.float_targets and not (self.in_phase or self.task.integer_labels):
                return tf.cast(labels, keras.config.floatx())
            if not self.spec.float_targets and not self.spec.num_classes:
                return labels
        return tf.cast(labels, tf.int64)


def _pixels(inputs: tf.Tensor, raw: bool) -> tf.Tensor:
    if inputs.dtype != tf.uint8 or inputs.shape.rank < 3:
        return inputs
    return tf.cast(inputs, keras.config.floatx()) / (1 if raw else 255)


def _in_order(layer: keras.Layer) -> Iterator[keras.Layer]:
    if isinstance(layer, keras.Sequential | keras.Function):
        for inner in layer.layers:
            yield from _in_order(inner)
    else:
        yield layer
