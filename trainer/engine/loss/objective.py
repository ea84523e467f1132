"""A batch's loss and metrics, from the task, the compiled model or the default cross-entropy."""

import contextlib
import enum
import functools
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import keras
import tensorflow as tf

from trainer import classification, structures
from trainer.base import keras_internals
from trainer.base.errors import UsageError
from trainer.data import DataSpec
from trainer.engine.loss import (
    compile_settings,
    example_weights,
    keras_labels,
    label_range,
    model_steps,
    stateful_metrics,
    task_checks,
)
from trainer.engine.loss.normalizer import LossNormalizer
from trainer.engine.loss.task_checks import overrides
from trainer.task import Batch, Task


class Source(enum.Enum):
    """Where the loss comes from."""

    TASK = enum.auto()
    KERAS = enum.auto()  # the model's `compute_loss`, which by default has the loss of `compile`
    STEP = enum.auto()  # the model's own `train_step` or `test_step`
    DEFAULT = enum.auto()


@dataclass
class Measured:
    """The loss of the rows is the mean of `values["loss"]`, plus each of `shared`."""

    source: Source
    values: dict[str, tf.Tensor]  # a row an example; a weighted metric is times its weights
    shared: list[tf.Tensor]  # the losses that belong to no one example
    weights: dict[str, tf.Tensor] = field(default_factory=dict)  # of the weighted metrics, summed
    masked: bool = False
    logs: model_steps.Logs | None = None  # of a `train_step`, which has no `values`


@dataclass(frozen=True)
class Objective:
    task: Task
    spec: DataSpec
    class_weights: Mapping[int, float] = field(default_factory=dict)

    @property
    def source(self) -> Source:
        """Unless the model is compiled with no loss and turns out to add losses of its own."""
        if overrides(self.task, "loss"):
            return Source.TASK
        by_keras = compile_settings.has_loss(self.task.model) and not self.task.label_smoothing
        return Source.KERAS if by_keras else Source.DEFAULT

    @property
    def _has_rows(self) -> bool:
        """False if a whole batch counts as one row."""
        return not structures.is_one_row(self.spec.input_shape)

    def source_if(self, adds_losses: bool) -> Source:
        """As in Keras, a model that is compiled with no loss is trained on those that it adds."""
        may_be_keras = getattr(self.task.model, "compiled", False) and not self.task.label_smoothing
        return (
            Source.KERAS
            if self.source is Source.DEFAULT and may_be_keras and adds_losses
            else self.source
        )

    def measure(
        self,
        batch: Batch,
        relabelled: bool,
        normalizer: LossNormalizer,
        watch: stateful_metrics.Watch,
    ) -> Measured:
        """`relabelled` says whether `augment` has replaced the labels."""
        task, model = self.task, self.task.model
        if model_steps.is_used(task, batch.training):
            with watch.watching(), label_range.checked():
                logs = model_steps.logs_of(task, self.spec, batch, self.class_weights, watch)
            if batch.training:
                return Measured(Source.STEP, {}, [], logs=logs)
            means = {n: v for n, v in logs.numbers.items() if n == "loss" or n not in logs.trackers}
            rows = [normalizer.rows]
            return Measured(Source.STEP, {n: tf.fill(rows, v) for n, v in means.items()}, [])
        if why := model_steps.why_not_evaluated(task):
            raise UsageError(f"There is nothing to evaluate, as {why}. Give it a `test_step`.")
        own_layers = functools.cache(lambda: set(map(id, keras_internals.layers_in(model))))

        def added(layer: keras.Layer, value: tf.Tensor) -> tf.Tensor:
            counts = id(layer) in own_layers()  # those of a teacher do not
            return normalizer.term(f"the `add_loss` of {layer.name}", value) if counts else value

        with watch.watching(), keras_internals.added_losses_mapped(added):
            with keras_internals.added_losses_kept(model):
                raw = task.forward(batch)
                outputs = tf.nest.map_structure(full_precision, raw)
                source = self.source_if(bool(normalizer.terms))
                if source is not Source.KERAS:  # a task's loss may call the model again
                    losses = self._losses(batch, relabelled, outputs, normalizer)
                    measured = Measured(source, {"loss": losses}, list(model.losses))
            if source is Source.KERAS:
                measured = self._keras_loss(batch, raw, normalizer)
            masks = map(keras_internals.mask_of, tf.nest.flatten(raw))
            measured.masked = source is not Source.TASK and any(m is not None for m in masks)
            self._add_metrics(measured, batch, raw, outputs, watch)
        if batch.training:  # a step's tallies are means over its global batch
            measured.weights = {k: v / normalizer.rows for k, v in measured.weights.items()}
        return measured

    def _for_keras(self, batch: Batch, outputs: Any, source: Source) -> tuple[Any, ...]:
        """The first four arguments of `compute_loss` and `compute_metrics`."""
        model, trains = self.task.model, source is Source.KERAS
        labels = keras_labels.for_keras(model, self.spec, batch.labels, outputs, trains)
        if self.class_weights and keras_labels.are_one_hot(model, batch.labels, outputs):
            batch = batch.with_labels(tf.cast(batch.labels, keras.config.floatx()))
        weights = example_weights.of(batch, self.spec, self.class_weights)
        return batch.inputs, labels, outputs, keras_labels.weights_for(model, weights, outputs)

    def _keras_loss(self, batch: Batch, outputs: Any, normalizer: LossNormalizer) -> Measured:
        model = self.task.model
        task_checks.check_keras_loss(model, batch.labels)
        if batch.training:
            task_checks.check_probabilities(model, outputs)
        inputs, labels, _, weights = self._for_keras(batch, outputs, Source.KERAS)

        def reduced(mean: tf.Tensor, values: Any, own: Any, mask: Any, how: str | None) -> Any:
            if own is not None and any(own is each for each in tf.nest.flatten(weights)):
                example_weights.check_for_keras(own, values)
            return normalizer.keras_loss(mean, values, own, mask, how)

        with keras_internals.loss_reduction_wrapped(reduced), label_range.checked():
            loss = keras_internals.compute_loss(
                model, inputs, labels, outputs, weights, batch.training
            )
        if not tf.is_tensor(loss):
            raise UsageError(f"The model's `compute_loss` returned {loss!r}. Return the loss.")
        if compile_settings.overrides(model, "compute_loss"):
            loss = normalizer.term("the model's `compute_loss`", loss, holds_others=True)
        elif loss.shape.rank:
            loss = normalizer.term("a loss with no reduction", loss, holds_others=True)
        none = tf.zeros([normalizer.rows], keras.config.floatx())
        return Measured(Source.KERAS, {"loss": none}, [loss])

    def _losses(
        self, batch: Batch, relabelled: bool, outputs: Any, normalizer: LossNormalizer
    ) -> tf.Tensor:
        """One an example, scaled so that their plain mean over the whole is the weighted one."""
        task, factors = self.task, example_weights.of(batch, self.spec, self.class_weights)
        if self.source is Source.TASK:
            with task_checks.integer_labels_hinted(task, self.spec), label_range.checked():
                given = task.loss(batch, outputs)
            values, weights = _with_weights("The task's loss", given, normalizer.rows, False)
            return _loss_by_example(values, weights, factors, normalizer)
        heads = classification.heads(task.model, batch.labels, outputs)
        task_checks.check_classifier(task, self.spec, heads, relabelled)
        if batch.training:
            task_checks.check_logits(task, heads)
        smoothing = task.label_smoothing if batch.training else 0.0
        losses = []
        for head in heads:
            own = factors.get(head.name) if isinstance(factors, Mapping) and head.name else factors
            losses.append(
                _loss_by_example(head.cross_entropy(smoothing), head.mask, own, normalizer)
            )
        return sum(losses[1:], losses[0])

    def _add_metrics(
        self,
        measured: Measured,
        batch: Batch,
        raw: Any,
        outputs: Any,
        watch: stateful_metrics.Watch,
    ) -> None:
        task, rows, source = self.task, batch.ids.shape[0], measured.source
        if overrides(task, "metrics"):
            given = dict(task.metrics(batch, outputs))
        else:
            given = self._accuracy(batch.labels, outputs, source) if self._has_rows else {}
            if self._has_keras_metrics(batch, source):
                listed, others = _keras_metrics(
                    task.model, self._for_keras(batch, raw, source), rows
                )
                # The task's `summarize` may count on each example's accuracy.
                if batch.training or not overrides(task, "summarize"):
                    given = {name: v for name, v in given.items() if name not in listed}
                given |= others
        for name, metric in given.items():
            if name == "loss":
                raise UsageError("A metric is called `loss`. Give it a name other than `loss`.")
            if isinstance(metric, keras.Metric):
                watch.report_as(name, metric)
                continue
            values, weights = _with_weights(
                f"The metric {name!r}", metric, rows, not batch.training
            )
            if weights is not None:
                measured.weights[name] = tf.reduce_sum(weights)
                values = _sum_by_example(tf.math.multiply_no_nan(values, weights))
            measured.values[name] = values

    def _has_keras_metrics(self, batch: Batch, source: Source) -> bool:
        """They are for the model's own outputs, which a task with its own loss may not give."""
        model = self.task.model
        if source is Source.TASK and overrides(self.task, "forward"):
            return False
        has_labels = batch.labels is not None
        return compile_settings.overrides(model, "compute_metrics") or (
            compile_settings.has_metrics(model) and has_labels
        )

    def _accuracy(self, labels: Any, outputs: Any, source: Source) -> dict[str, Any]:
        """As `Task.metrics`, but each position that is not padding counts the same."""
        model = self.task.model
        found: dict[str, Any] = {}
        if source is Source.KERAS and not compile_settings.has_loss(model):
            return found  # it never sees the labels
        if source is Source.KERAS and tf.is_tensor(outputs) and tf.is_tensor(labels):
            is_class = labels.dtype.is_integer and outputs.shape.rank > 1
            labels = (
                keras_labels.as_columns(self.spec, labels, outputs.shape[-1])
                if is_class
                else labels
            )
        for head in classification.scored_heads(model, labels, outputs, self.spec.num_classes):
            is_threshold_known = (
                source is not Source.KERAS or compile_settings.output_kind(model) == "logits"
            )
            if head.logits.shape[-1] > 1 or is_threshold_known:
                right, mask = head.correct(), head.mask
                found[head.metric_name] = (
                    head.mean_by_example(right) if mask is None else (right, mask)
                )
        return found


def full_precision(value: Any) -> Any:
    if not tf.is_tensor(value) or value.dtype not in (tf.float16, tf.bfloat16):
        return value
    wide = tf.cast(value, keras.config.floatx())
    keras_internals.set_mask(wide, keras_internals.mask_of(value))
    return wide


def _keras_metrics(
    model: keras.Model, arguments: tuple[Any, ...], rows: int
) -> tuple[set[str], dict[str, Any]]:
    """The names that `compute_metrics` gives, and the metrics among them that Keras does not list.

    Such a one is a stateful metric under a name of its own, or else is taken for a mean.
    """
    given: list[tuple[Any, keras.Metric]] = []

    def noted(metric: keras.Metric) -> Any:
        given.append((type(metric).result(metric), metric))
        return given[-1][0]

    with contextlib.ExitStack() as stack:
        for metric in model.metrics:
            vars(metric)["result"] = functools.partial(noted, metric)
            stack.callback(vars(metric).pop, "result", None)
        results = model.compute_metrics(*arguments) or {}
    listed, others = {*model.get_metrics_result(), "loss"}, {}
    for name in (name for name in results if name not in listed):
        metric = next((metric for value, metric in given if value is results[name]), None)
        others[name] = tf.fill([rows], tf.reduce_mean(results[name])) if metric is None else metric
    return set(results), others


def _with_weights(
    what: str, given: Any, rows: int, any_shape: bool
) -> tuple[tf.Tensor, tf.Tensor | None]:
    """From what a hook returned, which is values or a pair of values and their weights."""
    if isinstance(given, tuple) and len(given) == 2 and all(map(tf.is_tensor, given)):
        values, weights = (tf.cast(each, keras.config.floatx()) for each in given)
        if values.shape[:1].is_compatible_with([rows]) and example_weights.fit(weights, values):
            return values, tf.stop_gradient(classification.spread(weights, values))
        raise UsageError(
            f"{what} has shape {values.shape} and its weights {weights.shape}, for {rows} "
            "examples. Return a row an example, and a weight for each value or for each example."
        )
    values = None if given is None or isinstance(given, Mapping) else tf.convert_to_tensor(given)
    shape = None if values is None else values.shape
    if shape is None or not (shape[:1] if any_shape else shape).is_compatible_with([rows]):
        raise UsageError(
            f"{what} has shape {shape} for {rows} examples. Return one value an example, of shape "
            "(rows,), or a pair of values and weights: the step takes the mean."
        )
    return full_precision(values), None


def _loss_by_example(
    values: tf.Tensor, weights: tf.Tensor | None, factors: Any, normalizer: LossNormalizer
) -> tf.Tensor:
    """`weights` make the mean a weighted one. Sample weights, as in Keras, only multiply."""
    if factors is not None:
        values *= example_weights.for_values(factors, values)
    if weights is None:
        axes = list(range(1, values.shape.rank))
        return tf.reduce_mean(values, axes) if axes else values
    totals = _sum_by_example(tf.math.multiply_no_nan(values, weights))
    return tf.math.divide_no_nan(totals, normalizer.mean_weight(tf.reduce_sum(weights)))


def _sum_by_example(values: tf.Tensor) -> tf.Tensor:
    return tf.reduce_sum(values, list(range(1, values.shape.rank)))
