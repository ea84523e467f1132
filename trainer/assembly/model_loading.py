"""Calls the model's function, with the seed and the types that the flags give."""

import contextlib
import dataclasses
import inspect
from collections.abc import Iterator, Mapping
from typing import Any

import keras
import tensorflow as tf

from trainer import structures
from trainer.base import user_code
from trainer.base.device_names import HOST
from trainer.base.errors import UsageError
from trainer.config import layers, rules
from trainer.config.schema import Config
from trainer.data import DataSpec
from trainer.engine.loss import compile_settings
from trainer.engine.loss.task_checks import overrides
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


def on(device: str | None) -> contextlib.AbstractContextManager[Any]:
    """None leaves the choice to the caller's own scope, or to TensorFlow."""
    return tf.device(device) if device else contextlib.nullcontext()


def load_task(
    config: Config, spec: DataSpec, reading: Mapping[str, Any], device: str | None = HOST
) -> Task:
    """`reading` has what a stored run records about how to read its files again."""
    function: Any = rules.passed_object(config, "model")
    function = function or user_code.load(layers.model_reference(config.model), "model")
    keywords = dict(config.model_args)
    if layers.is_pretrained(config.model):
        keywords["pretrained"] = config.model
    if config.embeddings:
        if "embeddings" not in inspect.signature(function).parameters:
            raise UsageError(
                f"--embeddings would have no effect: {config.model} takes no `embeddings`. "
                "Drop it, or use --model=text_classifier."
            )
        keywords["embeddings"] = config.embeddings
    if "model_args" in reading:
        keywords["recorded_args"] = reading["model_args"]

    keras.utils.set_random_seed(config.seed)
    with on(device):  # the host gives the same first weights, whatever the devices
        made = user_code.call(function, "model_args", _as_given(spec), keywords=keywords)
    task = Task(made) if isinstance(made, keras.Layer) else made
    if not isinstance(task, Task) or not isinstance(getattr(task, "model", None), keras.Layer):
        raise UsageError(
            f"--model={config.model} returned a {type(made).__name__}. "
            "It must return a Keras model, or a trainer.Task whose `model` is one."
        )

    has_loss = (
        overrides(task, "loss")
        or overrides(task, "phases")
        or compile_settings.has_loss(task.model)
    )
    if not has_loss and not getattr(task.model, "compiled", False) and spec.label_shape is None:
        raise UsageError(
            f"{config.model} is trained on cross-entropy, and {config.dataset} has no labels. "
            "Name them with --label_column, compile a model that adds its own losses, or return a "
            "trainer.Task with its own `loss`."
        )
    if config.label_smoothing and not _has_compute_loss(task):
        task.label_smoothing = config.label_smoothing
    return task


def _as_given(spec: DataSpec) -> DataSpec:
    """With lists, and ragged and sparse tensors, as the model will get them."""
    return dataclasses.replace(
        spec,
        input_shape=structures.nested_shapes(spec.input_shape),
        label_shape=structures.nested_shapes(spec.label_shape),
        input_dtype=structures.nested_types(spec.input_dtype),
        label_dtype=structures.nested_types(spec.label_dtype),
    )


def _has_compute_loss(task: Task) -> bool:
    return compile_settings.overrides(task.model, "compute_loss") and not overrides(task, "loss")


@contextlib.contextmanager
def label_smoothing_checked(task: Task, config: Config) -> Iterator[None]:
    """Refuses --label_smoothing unless the task reads it while it is traced inside."""
    if config.label_smoothing and _has_compute_loss(task):
        rules.refuse_if_given(config, "label_smoothing", "this model has its own `compute_loss`")
    if not config.label_smoothing or not overrides(task, "loss"):
        yield
        return
    reads: list[Task] = []

    def read(task: Task) -> float:
        reads.append(task)
        return config.label_smoothing

    own = type(task)
    task.__class__ = type(own.__name__, (own,), {"label_smoothing": property(read)})
    try:
        yield
    finally:
        task.__class__ = own
    if not reads:
        rules.refuse_if_given(config, "label_smoothing", "this task has a loss of its own")
