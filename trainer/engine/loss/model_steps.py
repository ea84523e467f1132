"""Calls a model's own `train_step` or `test_step`, and reads the metrics that it returns."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from trainer.base import graph_internals, keras_hub_internals
from trainer.base.errors import UsageError
from trainer.data import DataSpec
from trainer.engine.loss import compile_settings, example_weights, keras_labels, preprocessing
from trainer.engine.loss.stateful_metrics import Watch
from trainer.engine.loss.task_checks import overrides
from trainer.task import Batch, Task

_REPLACED_HOOKS = ("forward", "metrics", "groups", "row_state")


class AsGiven(Task):
    """A model whose `train_step`, its own or Keras's, gets the user's batches untouched.

    A batch's inputs are all of its tensors, by number, and `pack` gives them their structure back.
    """

    _runs_train_step = True
    pack: Callable[[Any], Any]

    def prepare(self, inputs: Any) -> Any:
        return inputs


class Logs(NamedTuple):
    """What a step returns."""

    numbers: dict[str, tf.Tensor]  # of this batch, with the loss first
    names: tuple[str, ...]  # as it gave them
    trackers: dict[str, keras.Metric]  # for each name that is a metric's result


def adopt(task: Task) -> None:
    """Decides whether the model's `train_step` is the step. A task's own loss takes its place."""
    model = task.model
    preprocessing.adopt(task)
    if _has_own_loss(task) or not compile_settings.overrides(model, "train_step"):
        return
    if not getattr(model, "compiled", False):
        raise UsageError("The model is not compiled. Call `model.compile`, as `fit` needs too.")
    if idle := [name for name in _REPLACED_HOOKS if overrides(task, name)]:
        raise UsageError(
            f"The task's `{idle[0]}` would have no effect, as the model's own `train_step` is the "
            "step. Remove it, or give the task a `loss`, which then takes the place of that."
        )
    task._runs_train_step = True


def check_fit(task: Task) -> None:
    if keras_hub_internals.fit_only_preprocesses(task.model):
        return
    if compile_settings.overrides(task.model, "fit") and not _has_own_loss(task):
        raise UsageError(
            "The model overrides `fit`, which a run never calls, so what that adds would be left "
            "out. Move it into the model, its data or a callback."
        )


def is_used(task: Task, training: bool) -> bool:
    """Whether the model's `train_step` serves in training, or its own `test_step` in evaluation."""
    if training:
        return task._runs_train_step
    return compile_settings.overrides(task.model, "test_step") and not _has_own_loss(task)


def why_not_evaluated(task: Task) -> str:
    """Empty if the task can be evaluated."""
    model = task.model
    if not is_used(task, training=True) or is_used(task, training=False):
        return ""
    if compile_settings.has_loss(model) and type(model).call is not keras.Model.call:
        return ""
    return "the model has its own `train_step`, and no `test_step` or compiled loss to match"


def data_of(task: Task, spec: DataSpec, batch: Batch, class_weights: Mapping[int, float]) -> Any:
    """A batch as `fit` gives it to a step."""
    if isinstance(task, AsGiven):
        return task.pack(batch.inputs)
    labels = keras_labels.for_keras(task.model, spec, batch.labels, None, trains=True)
    weights = example_weights.of(batch, spec, class_weights)
    return keras.utils.pack_x_y_sample_weight(batch.inputs, labels, weights)


def call(task: Task, data: Any, training: bool) -> Any:
    step = task.model.train_step if training else task.model.test_step
    if plain := getattr(step, "python_function", None):  # a tf.function would hide its assignments
        step = plain if tf.executing_eagerly() else graph_internals.with_autograph(plain)
    return step(data)


def logs_of(
    task: Task, spec: DataSpec, batch: Batch, class_weights: Mapping[int, float], watch: Watch
) -> Logs:
    """Calls the step. `watch` is told to report the trackers whose results it returns.

    With no entry called `loss`, that is the sum of those whose names end so, or else the first.
    """
    with _results_noted(watch.metrics()) as tracked:
        logs = call(task, data_of(task, spec, batch, class_weights), batch.training)
    if not isinstance(logs, Mapping) or not logs:
        name = "train_step" if batch.training else "test_step"
        raise UsageError(f"The model's `{name}` returned {logs!r}. Return a dict with its loss.")
    entries = dict(_flattened(logs))
    numbers = {
        name: tf.reduce_mean(tf.cast(value, keras.config.floatx()))
        for name, value in entries.items()
    }
    losses = [value for name, value in numbers.items() if name.endswith("loss")]
    found = {
        "loss": numbers["loss"]
        if "loss" in numbers
        else tf.add_n(losses or [*numbers.values()][:1])
    }
    trackers = {n: metric for n, v in entries.items() for result, metric in tracked if result is v}
    for name, metric in trackers.items():
        watch.report_as(name, metric)
    scalars = {n: v for n, v in numbers.items() if n not in trackers or not entries[n].shape.rank}
    return Logs(found | scalars, tuple(entries), trackers)


def _has_own_loss(task: Task) -> bool:
    return overrides(task, "loss") or overrides(task, "phases")


def _flattened(logs: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    for name, value in logs.items():
        yield from _flattened(value) if isinstance(value, Mapping) else [(name, value)]


@contextlib.contextmanager
def _results_noted(metrics: list[keras.Metric]) -> Iterator[list[tuple[Any, keras.Metric]]]:
    """The list gains each tensor that one of these metrics gives as a result, with the metric."""
    noted: list[tuple[Any, keras.Metric]] = []

    def result(metric: keras.Metric) -> Any:
        given = type(metric).result(metric)
        noted.extend((each, metric) for each in tf.nest.flatten(given))
        return given

    with contextlib.ExitStack() as stack:
        for metric in metrics:
            vars(metric)["result"] = functools.partial(result, metric)
            stack.callback(vars(metric).pop, "result", None)
        yield noted
