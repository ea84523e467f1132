"""Refuses a task that would train wrongly in silence."""

from collections.abc import Iterable
from typing import Any

import keras
import tensorflow as tf

from trainer.base.errors import UsageError
from trainer.data import DataSpec
from trainer.task import Task


def overrides(task: Task, method: str) -> bool:
    return getattr(getattr(task, method), "__func__", None) is not getattr(Task, method)


def check_layers(layers: Iterable[keras.Layer], micro_batches: int) -> None:
    for layer in layers:
        if micro_batches > 1 and getattr(layer, "synchronized", False):
            raise UsageError(
                f"The layer {layer.name} has synchronized=True, and a micro-batch never sees "
                "another's rows, so its statistics would be local. Drop that, use "
                "GroupNormalization, or train on one tower with --grad_accum=1."
            )


def check_classifier(task: Task, spec: DataSpec, labels: tf.Tensor, outputs: Any) -> None:
    """Checks that the default loss suits these labels and outputs."""
    own_loss = "or return a trainer.Task with its own `loss`"
    if not labels.dtype.is_integer:
        raise UsageError(
            "A plain model is trained on cross-entropy, and these labels are real numbers, not "
            "classes. For regression, return a trainer.Task with its own `loss`."
        )
    if not tf.is_tensor(outputs) or outputs.shape[:-1] != labels.shape:
        got = outputs.shape if tf.is_tensor(outputs) else type(outputs).__name__
        raise UsageError(
            f"The model gives {got} for labels of shape {labels.shape}. "
            f"Give one logit a class on the last axis, {own_loss}."
        )
    if max(outputs.shape[-1], 2) < (spec.num_classes or 0):
        raise UsageError(
            f"The model gives {outputs.shape[-1]} logits, and the data has {spec.num_classes} "
            "classes. End it with Dense(spec.num_classes)."
        )
    ordered = isinstance(task.model, keras.Sequential | keras.Function)
    last = task.model.layers[-1] if ordered and not overrides(task, "forward") else None
    squashing = (keras.activations.softmax, keras.activations.sigmoid)
    if isinstance(last, keras.layers.Softmax) or getattr(last, "activation", None) in squashing:
        raise UsageError(
            "The model's last layer gives probabilities, and the loss takes logits. "
            f"Drop its softmax or sigmoid, {own_loss}."
        )
