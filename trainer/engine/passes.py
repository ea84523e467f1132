"""A batch's way through a task, which training and evaluation share."""

from collections.abc import Mapping, Sequence
from typing import Any

import keras
import tensorflow as tf

from trainer import augmentation
from trainer.base.errors import UsageError
from trainer.batching import Rows
from trainer.data import DataSpec, Examples
from trainer.engine import task_checks
from trainer.randomness import ExampleDraws
from trainer.task import Batch, Task


def to_batch(
    task: Task,
    rows: Rows,
    seed: int,
    training: bool,
    augment: Sequence[str] = (),
    state: Mapping[str, tf.Tensor] | None = None,
) -> Batch:
    random = ExampleDraws(seed, rows.epochs, rows.ids)
    inputs = task.prepare(rows.examples.inputs)
    batch = Batch(
        inputs, rows.examples.labels, training, rows.ids, rows.epochs, random, dict(state or {})
    )
    if training:
        batch = batch.with_inputs(task.augment(batch))
    if training and augment:
        if not tf.is_tensor(batch.inputs) or batch.inputs.shape.rank not in (3, 4):
            raise UsageError(
                "--augment is for images, and these inputs are not. "
                "Drop it, or write `augment` in your task."
            )
        batch = batch.with_inputs(augmentation.by_flag(batch, augment))
    return batch


def measure(task: Task, spec: DataSpec, batch: Batch) -> dict[str, tf.Tensor]:
    """The loss and the metrics of each example."""
    outputs = tf.nest.map_structure(full_precision, task.forward(batch))
    if not task_checks.overrides(task, "loss"):
        task_checks.check_classifier(task, spec, batch.labels, outputs)
    count = batch.ids.shape[0]
    losses = task.loss(batch, outputs)
    if not tf.is_tensor(losses) or not losses.shape.is_compatible_with([count]):
        raise UsageError(
            f"The task's loss has shape {getattr(losses, 'shape', None)} for {count} examples. "
            "Return one loss an example, of shape (rows,): the step takes the mean."
        )
    values = {"loss": full_precision(losses)}
    for name, metric in task.metrics(batch, outputs).items():
        shape = tf.convert_to_tensor(metric).shape
        if name == "loss" or not (shape if batch.training else shape[:1]).is_compatible_with(
            [count]
        ):
            raise UsageError(
                f"The metric {name!r} has shape {shape} for {count} examples. "
                "Return one value an example, of shape (rows,), under a name other than `loss`."
            )
        values[name] = full_precision(metric)
    return values


def full_precision(value: Any) -> Any:
    is_half = tf.is_tensor(value) and value.dtype in (tf.float16, tf.bfloat16)
    return tf.cast(value, keras.config.floatx()) if is_half else value


def build(task: Task, sample: Examples) -> None:
    """Makes the variables of a model that waits for its first input."""
    if isinstance(task.model, keras.Function | keras.Sequential) and task.model.built:
        return
    count = len(sample.arrays()[0])
    ids = tf.range(count, dtype=tf.int64)
    rows = Rows(sample.map(tf.convert_to_tensor), ids, tf.zeros_like(ids))
    task.forward(to_batch(task, rows, seed=0, training=False))
