"""Calls the model's function, and refuses a task that would train wrongly in silence."""

import contextlib
import inspect
from collections.abc import Iterable, Iterator
from typing import Any
from unittest import mock

import keras
import tensorflow as tf

from trainer import user_code
from trainer.config import layers, rules
from trainer.config.schema import Config
from trainer.data import DataSpec
from trainer.devices.names import HOST
from trainer.errors import UsageError
from trainer.task import Task


@contextlib.contextmanager
def precision(name: str) -> Iterator[None]:
    """Keras's global types. They must hold while a model is built and while it is traced."""
    floatx, policy = keras.config.floatx(), keras.config.dtype_policy()
    keras.backend.clear_session(free_memory=False)  # layer names start again from `dense`
    keras.config.set_floatx("float64" if name == "float64" else "float32")
    keras.config.set_dtype_policy(name)
    try:
        yield
    finally:
        keras.config.set_floatx(floatx)
        keras.config.set_dtype_policy(policy)


def load_task(config: Config, spec: DataSpec) -> Task:
    function: Any = rules.passed_object(config, "model")
    function = function or user_code.load(layers.model_reference(config.model), "model")
    keywords = dict(config.model_args)
    if config.embeddings:
        if "embeddings" not in inspect.signature(function).parameters:
            raise UsageError(
                f"--embeddings would have no effect: {config.model} takes no `embeddings`. "
                "Drop it, or use --model=text_classifier."
            )
        keywords["embeddings"] = config.embeddings

    keras.utils.set_random_seed(config.seed)
    with tf.device(HOST):  # the same first weights, whatever the devices
        made = user_code.call(function, "model_args", spec, keywords=keywords)
    task = Task(made) if isinstance(made, keras.Layer) else made
    if not isinstance(task, Task) or not isinstance(getattr(task, "model", None), keras.Layer):
        raise UsageError(
            f"--model={config.model} returned a {type(made).__name__}. "
            "It must return a Keras model, or a trainer.Task whose `model` is one."
        )

    if not overrides(task, "loss") and spec.label_shape is None:
        raise UsageError(
            f"{config.model} is trained on cross-entropy, and {config.dataset} has no labels. "
            "Name them with --label_column, or return a trainer.Task with its own `loss`."
        )
    if config.label_smoothing:
        task.label_smoothing = config.label_smoothing
    return task


def overrides(task: Task, method: str) -> bool:
    return getattr(getattr(task, method), "__func__", None) is not getattr(Task, method)


@contextlib.contextmanager
def label_smoothing_checked(task: Task, config: Config) -> Iterator[None]:
    """Refuses --label_smoothing unless the task reads it while it is traced inside."""
    if not config.label_smoothing or not overrides(task, "loss"):
        yield
        return
    watched = mock.PropertyMock(return_value=config.label_smoothing)
    with mock.patch.object(type(task), "label_smoothing", watched):
        yield
    if not watched.called:
        rules.refuse_if_given(config, "label_smoothing", "this task has a loss of its own")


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
