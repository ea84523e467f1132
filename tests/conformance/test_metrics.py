"""Keras's metrics, in training's record and in evaluation, against one update with all the rows.

The model's predictions are its inputs, so that training does not change them.
"""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops

from tests.conformance import harness
from tests.conformance.harness import BATCH, CUTS, STEPS, TEST_ROWS, assert_same
from tests.conformance.metric_cases import LENGTH, MATCHING, OF_VALUES, pairs


class Passes(keras.Layer):
    """Gives its first input, with its second as the mask."""

    def __init__(self, masked, **kwargs):
        super().__init__(**kwargs)
        self.masked = masked
        self.idle = self.add_weight((), "ones")

    def call(self, inputs):
        self.add_loss(ops.square(self.idle))
        return ops.copy(inputs[0])

    def compute_mask(self, inputs, previous_mask):
        return inputs[1] > 0 if self.masked else None


class Feeds(keras.Layer):
    def __init__(self):
        super().__init__()
        self.fed = [make(name=name) for name, make in OF_VALUES.items()]

    def call(self, inputs):
        for metric in self.fed:
            metric.update_state(inputs[:, 0], ops.abs(inputs[:, 1]))
        return inputs


def passing(cases, masked, weighted):
    like, kinds = pairs(1, 0), sorted({kind for kind, _ in cases.values()})
    real = keras.Input((LENGTH,), name="real")
    inputs = {kind: keras.Input(like[kind][1].shape[1:], name=f"{kind}_in") for kind in kinds}
    outputs = {
        kind: Passes(masked and "row" not in kind, name=kind)([x, real])
        for kind, x in inputs.items()
    }
    metrics = {
        kind: [make(name=n) for n, (own, make) in cases.items() if own == kind] for kind in kinds
    }
    model = keras.Model({f"{kind}_in": x for kind, x in inputs.items()} | {"real": real}, outputs)
    return harness.compiled(model, **{"weighted_metrics" if weighted else "metrics": metrics})


def examples(cases, count, seed, weighted):
    random, made = np.random.default_rng(seed), pairs(count, seed)
    made = {kind: made[kind] for kind, _ in cases.values()}
    real = np.arange(LENGTH) < random.integers(1, LENGTH + 1, (count, 1))
    inputs = {f"{kind}_in": pair[1] for kind, pair in made.items()} | {
        "real": real.astype("float32")
    }
    labels = {kind: pair[0] for kind, pair in made.items()}
    weights = random.uniform(0, 2, (count, LENGTH)).astype("float32")
    weights = {kind: weights[:, 0] if "row" in kind else weights for kind in made}
    return (inputs, labels, weights) if weighted else (inputs, labels)


def plain_keras(model, data):
    model.reset_metrics()
    results = {}
    for name, value in model.test_step(keras.tree.map_structure(tf.constant, data)).items():
        values = np.ravel(value)
        results |= {f"{name}_{n}": v for n, v in enumerate(values)} if value.ndim else {name: value}
    del results["loss"]
    return results


def assert_match(cases, masked, weighted, xla="off"):
    train = examples(cases, BATCH * STEPS, 0, weighted)
    test, model = examples(cases, TEST_ROWS, 1, weighted), passing(cases, masked, weighted)
    record, evaluation = plain_keras(model, train), plain_keras(model, test)
    assert len(record) >= len(cases) and all(record.values())
    for count in harness.towers_for(xla):
        run = harness.run(
            lambda: passing(cases, masked, weighted), test, dataset=train, towers=count, xla=xla
        )
        assert_same(run.record, record)
        assert_same(run.evaluation, evaluation)
        assert not harness.unexplained(run, masked)


@pytest.mark.parametrize(("names", "xla"), harness.groups(MATCHING, 12, quick=1))
def test_they_match_keras_with_masks_and_weights(names, xla):
    assert_match({name: MATCHING[name] for name in names}, True, True, xla)


@pytest.mark.slow
@pytest.mark.parametrize("masked", [False, True])
def test_all_match_keras_without_weights(masked):
    names = sorted(MATCHING)[masked::2]  # each has had masks beside weights
    assert_match({name: MATCHING[name] for name in names}, masked, False)


@pytest.mark.slow
@pytest.mark.parametrize("towers", CUTS)
def test_those_that_a_layer_updates_match_numpy(towers):
    def build():
        model = keras.Sequential([keras.Input((2,)), Feeds(), layers.Dense(1)])
        return harness.compiled(model, loss="mse")

    random = np.random.default_rng(0)
    train, test = (random.normal(size=(n, 2)).astype("float32") for n in (BATCH * STEPS, TEST_ROWS))
    run = harness.run(build, (test, test[:, :1]), dataset=(train, train[:, :1]), towers=towers)
    for got, (values, weights) in ((run.record, train.T), (run.evaluation, test.T)):
        total = values @ np.abs(weights)
        assert_same(got, {"Sum": total, "Mean": total / np.abs(weights).sum()})
