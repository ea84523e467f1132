"""Metrics over the global batch and over a whole split, against plain Keras and NumPy."""

import json

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, metrics, ops

from tests.engine import whole_batch
from tests.engine.loss.test_losses import (
    CLASSES,
    IDS,
    ONE,
    TAGS,
    TARGETS,
    THREE,
    TOKEN_WEIGHTS,
    WEIGHTS,
    Squares,
    Wraps,
    X,
    compiled,
    dense,
    from_logits,
    halves,
    tagger,
)
from tests.engine.whole_batch import assert_as_keras, assert_same, by_keras, ours
from tests.support import as_argv, records, saved_weights, start
from trainer import Task, UsageError

slow = pytest.mark.slow
BINARY = (X[:, :1] + TARGETS[:, :1] > 0).astype("float32")


def scored(spec):
    stateful = [metrics.AUC(name="auc"), metrics.F1Score(threshold=0.5, average="micro")]
    weighted = [metrics.Precision(name="precision"), metrics.TruePositives(name="found")]
    model = dense(width=1, last="sigmoid")
    return compiled(model, "binary_crossentropy", metrics=stateful, weighted_metrics=weighted)


@pytest.mark.parametrize(
    "way",
    [
        THREE | {"eval_batch_size": 3},
        *(
            pytest.param(way, marks=slow)
            for way in ({"xla": "on"}, {"towers": 2, "grad_accum": 3, "strategy": "mirrored"})
        ),
    ],
    ids=str,
)
def test_compiled_stateful_metrics_are_those_of_all_examples(way):
    assert_as_keras(scored, halves(X, BINARY, WEIGHTS), way)


class Scores(Task):
    def __init__(self, model):
        super().__init__(model)
        self.area = metrics.AUC(from_logits=True)

    def metrics(self, batch, outputs):
        self.area.update_state(batch.labels, outputs[:, 0])
        return {"area": self.area}


def test_a_stateful_metric_on_a_task_is_that_of_all_examples():
    def build(spec):
        loss = keras.losses.BinaryCrossentropy(from_logits=True)
        return compiled(dense(width=1), loss, metrics=[metrics.AUC(from_logits=True, name="area")])

    data = halves(X, BINARY[:, 0].astype(int))
    got = ours(lambda spec: Scores(compiled(dense(width=1))), data, eval_batch_size=2, **THREE)
    assert_same(got, by_keras(build, data, got))


def test_a_stateful_metric_that_is_made_for_each_batch_is_refused():
    class Forgetful(Task):
        def metrics(self, batch, outputs):
            return {"mean": metrics.Mean()}

    with pytest.raises(UsageError, match="attribute of the task"):
        ours(lambda spec: Forgetful(dense()), halves(X, CLASSES))


class AddsMetrics(Wraps):
    def __init__(self, inner):
        super().__init__(inner)
        self.size = metrics.Mean(name="size")

    def compute_metrics(self, x, y, y_pred, sample_weight=None):
        self.size.update_state(ops.abs(y_pred))
        return super().compute_metrics(x, y, y_pred, sample_weight)


class OwnMetrics(Wraps):
    def __init__(self, inner):
        super().__init__(inner)
        self.area = metrics.AUC()

    def compute_metrics(self, x, y, y_pred, sample_weight=None):
        self.area.update_state(y, y_pred)
        return {"renamed": self.area.result()}


@slow
@pytest.mark.parametrize(("kind", "listed"), [(AddsMetrics, ["mae"]), (OwnMetrics, None)])
def test_an_overridden_compute_metrics_gives_the_metrics(kind, listed):
    def build(spec):
        return compiled(kind(dense(width=1, last="sigmoid")), "mse", metrics=listed)

    assert_as_keras(build, halves(X, BINARY), THREE | {"eval_batch_size": 3})


@slow
def test_a_plain_mean_from_compute_metrics_counts_no_padding_rows():
    class Means(Wraps):
        def compute_metrics(self, x, y, y_pred, sample_weight=None):
            return {"first": ops.mean(x[:, 0])}

    got = ours(lambda spec: Means(dense()), halves(X, CLASSES), eval_batch_size=5, **THREE)
    figures = got.last_step["first"], got.evaluation["first"]
    assert figures == pytest.approx(X[:, 0].reshape(2, 13).mean(1), abs=1e-6)


def test_compiled_metrics_leave_a_task_with_outputs_of_its_own_alone():
    class Pairs(Task):
        def forward(self, batch):
            return self.model(batch.inputs), batch.inputs

        def loss(self, batch, outputs):
            return tf.reduce_sum(tf.square(outputs[0] - outputs[1][:, :3]), 1)

    got = ours(
        lambda spec: Pairs(compiled(dense(), "mse", metrics=["accuracy"])), halves(X, CLASSES)
    )
    assert got.evaluation.keys() == {"examples", "loss"}


@slow
def test_summarize_still_finds_the_accuracy_of_each_example_of_a_compiled_model():
    class Errors(Task):
        def summarize(self, values, split):
            return {"errors": np.sum(values["accuracy"] == 0)}

    model = lambda spec: Errors(compiled(dense(), from_logits(), metrics=["accuracy"]))  # noqa: E731
    figures = ours(model, halves(X, CLASSES)).evaluation
    assert figures["errors"] == pytest.approx(13 * (1 - figures["accuracy"]), abs=1e-4)


@slow
def test_compiled_metrics_are_reported_beside_a_tasks_loss():
    def build(spec):
        return compiled(dense(), "mse", metrics=[metrics.R2Score(), "mae"])

    got = ours(lambda spec: Squares(build(spec)), data := halves(X, TARGETS), **THREE)
    assert_same(got, by_keras(build, data, got))


class AlwaysNoisy(layers.Layer):
    def call(self, inputs):
        self.add_loss(
            ops.mean(noisy := inputs + keras.random.normal(ops.shape(inputs), seed=self.seeds))
        )
        return noisy

    def build(self, shape):
        self.seeds = keras.random.SeedGenerator(3)


@slow
def test_an_evaluation_that_draws_is_the_same_on_any_towers():
    data = halves(X, CLASSES)[0], (np.tile(X, (3, 1)), np.tile(CLASSES, 3))
    flags = {"steps": 2}
    one, three = (
        ours(lambda spec: dense(AlwaysNoisy()), data, **flags, **way) for way in (ONE, THREE)
    )
    assert one.evaluation == pytest.approx(three.evaluation, rel=1e-6)
    assert one.last_step["loss"] == pytest.approx(three.last_step["loss"], rel=1e-6)


def masked(spec):
    overlap = metrics.MeanIoU(3, sparse_y_pred=False, name="iou")
    return compiled(tagger(), from_logits(), metrics=["accuracy"], weighted_metrics=[overlap])


def masked_data():
    return halves(IDS, TAGS, TOKEN_WEIGHTS)


@slow
def test_two_workers_train_and_score_a_masked_model_as_keras(tmp_path):
    flags = {"model": f"{__file__}:masked", "dataset": f"{__file__}:masked_data", "xla": "off"}
    flags |= {"batch_size": 13, "steps": whole_batch.STEPS, "log_every": 1, "eval_batch_size": 2}
    cluster = {"strategy": "multi_worker", "local_workers": 2, "towers": 2, "run_dir": tmp_path}
    process = start(*as_argv(flags | cluster))
    output = process.communicate(timeout=240)[0]
    assert process.returncode == 0, output
    want = by_keras(masked, masked_data(), ours(masked, masked_data()))
    evaluation = json.loads((tmp_path / "summary.json").read_text())["eval"]
    end, last_step = list(saved_weights(tmp_path).values()), records(tmp_path)[-1]
    assert_same(want._replace(end=end, last_step=last_step, evaluation=evaluation), want)
