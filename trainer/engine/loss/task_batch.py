"""A batch's way through a task, which training and evaluation share."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from trainer import augmentation, structures
from trainer.base.errors import UsageError
from trainer.batching import Rows
from trainer.data import DataSpec, Examples
from trainer.engine.loss import preprocessing, task_checks
from trainer.global_batch import GlobalBatch
from trainer.randomness import ExampleDraws
from trainer.task import Batch, Task


class Prepared(NamedTuple):
    batch: Batch
    relabelled: bool  # whether the task's `augment` has replaced the labels


def to_batch(
    task: Task,
    spec: DataSpec,
    rows: Rows,
    seed: int,
    training: bool,
    augment: Sequence[str] = (),
    state: Mapping[str, tf.Tensor] | None = None,
    whole: GlobalBatch | None = None,
) -> Prepared:
    def widened(labels: Any) -> Any:
        if labels is None or not (labels.dtype.is_integer or labels.dtype.is_bool):
            return labels
        if task_checks.labels_become_floats(task, spec):
            return tf.cast(labels, keras.config.floatx())
        # A task with its own loss gets a `Split`'s or a generator's labels as they were given.
        as_given = (
            task_checks.overrides(task, "loss") and not spec.float_targets and not spec.num_classes
        )
        return labels if as_given else tf.cast(labels, tf.int64)

    labels = structures.nested(tf.nest.map_structure(widened, rows.examples.labels))
    inputs, labels, weights = preprocessing.applied(
        task,
        spec,
        task.prepare(structures.nested(rows.examples.inputs)),
        labels,
        structures.nested(rows.examples.weights),
    )
    batch = Batch(
        inputs,
        labels,
        training,
        rows.ids,
        rows.epochs,
        ExampleDraws(seed, rows.epochs, rows.ids),
        dict(state or {}),
        weights,
        spec.num_classes,
        whole,
    )
    if training:
        changed = task.augment(batch)
        batch = changed if isinstance(changed, Batch) else batch.with_inputs(changed)
    if training and augment:
        batch = _augmented(batch, augment)
    return Prepared(batch, batch.labels is not labels)


def build(task: Task, spec: DataSpec, sample: Examples) -> None:
    """Makes the variables of a model that waits for its first input."""
    is_plain = isinstance(task.model, keras.Function | keras.Sequential)
    if task._has_all_weights or (is_plain and task.model.built):
        return
    task.forward(to_batch(task, spec, numbered(sample), seed=0, training=False).batch)


def numbered(sample: Examples) -> Rows:
    """As tensors, and as if they were the first rows of their split."""
    ids = tf.range(len(sample.arrays()[0]), dtype=tf.int64)
    return Rows(sample.map(tf.convert_to_tensor), ids, tf.zeros_like(ids))


def specs_of(like: Examples, rows: int) -> Rows:
    """The types of so many stored rows."""
    ids = np.zeros(1, np.int64)
    return Rows(like, ids, ids).map(lambda array: spec_of(array, rows))


def spec_of(array: np.ndarray, rows: int) -> tf.TensorSpec:
    return tf.TensorSpec(
        (rows, *array.shape[1:]), tf.string if array.dtype == object else array.dtype
    )


def _augmented(batch: Batch, kinds: Sequence[str]) -> Batch:
    if not tf.is_tensor(batch.inputs) or batch.inputs.shape.rank not in (3, 4):
        raise UsageError(
            "--augment is for images, and these inputs are not. "
            "Drop it, or write `augment` in your task."
        )
    for labels in tf.nest.flatten(batch.labels):
        if labels is not None and labels.shape[:3] == batch.inputs.shape[:3]:
            raise UsageError(
                "--augment moves an image's pixels and not its labels, and these labels are one "
                "for each pixel. Drop it, and move both in your task's `augment`."
            )
    return batch.with_inputs(augmentation.by_flag(batch, kinds))
