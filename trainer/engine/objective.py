"""A batch's loss and metrics, from the task, the compiled model or the default cross-entropy."""

import contextlib
import enum
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import keras
import tensorflow as tf

from trainer import classification
from trainer.base import keras_internals
from trainer.base.errors import UsageError
from trainer.data import DataSpec
from trainer.engine import compiled, example_weights, stateful_metrics, task_checks
from trainer.engine.portion import Portion
from trainer.engine.task_checks import overrides
from trainer.task import Batch, Task


class Source(enum.Enum):
    """Where the loss comes from."""

    TASK = enum.auto()
    KERAS = enum.auto()  # the model's `compute_loss`, which by default has the loss of `compile`
    DEFAULT = enum.auto()


@dataclass
class Measured:
    """The loss of the rows is the mean of `values["loss"]`, plus each of `shared`."""

    source: Source
    values: dict[str, tf.Tensor]  # a row an example; a weighted metric is times its weights
    shared: list[tf.Tensor]  # the losses that belong to no one example
    weights: dict[str, tf.Tensor] = field(default_factory=dict)  # of the weighted metrics, summed
    masked: bool = False
    called_again: bool = False  # whether Keras would have forgotten some `add_loss` terms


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
        by_keras = compiled.has_loss(self.task.model) and not self.task.label_smoothing
        return Source.KERAS if by_keras else Source.DEFAULT

    def measure(
        self, batch: Batch, relabelled: bool, portion: Portion, watch: stateful_metrics.Watch
    ) -> Measured:
        """`relabelled` says whether `augment` has replaced the labels."""
        task, model, spared = self.task, self.task.model, []

        def added(layer: keras.Layer, value: tf.Tensor) -> tf.Tensor:
            return portion.term(f"the `add_loss` of {layer.name}", value)

        with watch.watching(), keras_internals.added_losses_mapped(added):
            with keras_internals.added_losses_kept(model, lambda: spared.append(True)):
                raw = task.forward(batch)
            outputs, source = tf.nest.map_structure(full_precision, raw), self.source
            if source is Source.DEFAULT and getattr(model, "compiled", False) and portion.terms:
                source = Source.DEFAULT if task.label_smoothing else Source.KERAS
            labels = batch.labels  # for Keras's own code
            if not relabelled and (source is Source.KERAS or compiled.has_metrics(model)):
                labels = compiled.labels_as_given(model, self.spec, labels, raw)

            with _labels_checked() if source is not Source.DEFAULT else contextlib.nullcontext():
                if source is Source.KERAS:
                    measured = self._keras_loss(batch, labels, raw, portion)
                else:
                    losses = self._losses(batch, relabelled, outputs, portion)
                    measured = Measured(source, {"loss": losses}, list(model.losses))
            measured.called_again = bool(spared)
            masks = map(keras_internals.mask_of, tf.nest.flatten(raw))
            measured.masked = source is not Source.TASK and any(m is not None for m in masks)
            self._add_metrics(measured, batch, labels, raw, outputs, watch)
        return measured

    def _keras_loss(self, batch: Batch, labels: Any, outputs: Any, portion: Portion) -> Measured:
        model = self.task.model
        task_checks.check_keras_loss(model, labels, outputs)
        weights = example_weights.of(batch, self.spec, self.class_weights)
        with keras_internals.loss_reduction_wrapped(portion.keras_loss):
            loss = keras_internals.compute_loss(
                model, batch.inputs, labels, outputs, weights, batch.training
            )
        if not tf.is_tensor(loss):
            raise UsageError(f"The model's `compute_loss` returned {loss!r}. Return the loss.")
        if compiled.overrides(model, "compute_loss"):
            loss = portion.term("the model's `compute_loss`", loss, holds_others=True)
        elif loss.shape.rank:
            loss = portion.term("a loss with no reduction", loss, holds_others=True)
        none = tf.zeros([portion.rows], keras.config.floatx())
        return Measured(Source.KERAS, {"loss": none}, [loss])

    def _losses(self, batch: Batch, relabelled: bool, outputs: Any, portion: Portion) -> tf.Tensor:
        """One an example, scaled so that their plain mean over the whole is the weighted one."""
        task, factors = self.task, example_weights.of(batch, self.spec, self.class_weights)
        if self.source is Source.TASK:
            with task_checks.integer_labels_hinted(task, self.spec):
                given = task.loss(batch, outputs)
            values, weights = _with_weights("The task's loss", given, portion.rows, False)
            return _loss_by_example(values, weights, factors, portion)
        heads = classification.heads(task.model, batch.labels, outputs)
        task_checks.check_classifier(task, self.spec, heads, relabelled)
        smoothing = task.label_smoothing if batch.training else 0.0
        losses = []
        for head in heads:
            own = factors.get(head.name) if isinstance(factors, Mapping) and head.name else factors
            losses.append(_loss_by_example(head.cross_entropy(smoothing), head.mask, own, portion))
        return sum(losses[1:], losses[0])

    def _add_metrics(
        self,
        measured: Measured,
        batch: Batch,
        labels: Any,
        raw: Any,
        outputs: Any,
        watch: stateful_metrics.Watch,
    ) -> None:
        task, model, rows = self.task, self.task.model, batch.ids.shape[0]
        if overrides(task, "metrics"):
            given = dict(task.metrics(batch, outputs))
        else:
            by_value = "value" in self.spec.labels_given_as and measured.source is Source.KERAS
            given = self._accuracy(labels if by_value else batch.labels, outputs, measured.source)
            if compiled.has_metrics(model):
                weights = example_weights.of(batch, self.spec, self.class_weights)
                results = model.compute_metrics(batch.inputs, labels, raw, weights) or {}
                stateful = model.get_metrics_result()
                given = {name: v for name, v in given.items() if name not in results}
                for name in (name for name in results if name not in stateful and name != "loss"):
                    given[name] = tf.fill([rows], tf.reduce_mean(results[name]))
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

    def _accuracy(self, labels: Any, outputs: Any, source: Source) -> dict[str, Any]:
        """As `Task.metrics`, but each position that is not padding counts the same."""
        model, found = self.task.model, {}
        for head in classification.scored_heads(model, labels, outputs, self.spec.num_classes):
            is_threshold_known = (
                source is not Source.KERAS or compiled.output_kind(model) == "logits"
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
    values: tf.Tensor, weights: tf.Tensor | None, factors: Any, portion: Portion
) -> tf.Tensor:
    """`weights` make the mean a weighted one. Sample weights, as in Keras, only multiply."""
    if factors is not None:
        values *= example_weights.for_values(factors, values)
    if weights is None:
        axes = list(range(1, values.shape.rank))
        return tf.reduce_mean(values, axes) if axes else values
    totals = _sum_by_example(tf.math.multiply_no_nan(values, weights))
    return tf.math.divide_no_nan(totals, portion.mean_weight(tf.reduce_sum(weights)))


def _sum_by_example(values: tf.Tensor) -> tf.Tensor:
    return tf.reduce_sum(values, list(range(1, values.shape.rank)))


@contextlib.contextmanager
def _labels_checked() -> Iterator[None]:
    """Checks the labels of each sparse cross-entropy that is traced inside, whoever wrote it."""
    graph = tf.compat.v1.get_default_graph()
    before = graph.version
    yield
    for op in graph.get_operations()[before - graph.version :] if graph.version > before else ():
        if op.type == "SparseSoftmaxCrossEntropyWithLogits":
            logits, labels = op.inputs
            if logits.shape[-1]:
                classification.check_labels(tf.cast(labels, tf.int64), logits.shape[-1])
