"""Keras's losses, given to `compile`, on one tower and on three, against plain Keras.

Each case is an output with a layer of its own, whose weights have the case's name in their paths.
"""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

from tests.conformance import harness
from tests.conformance.harness import BATCH, CUTS, STEPS, TEST_ROWS, assert_same, by_path
from tests.conformance.loss_cases import BY_SEQUENCE, CLASSES, JOINING, LENGTH, MATCHING, labels


def branches(cases, masked):
    inputs = keras.Input((LENGTH, 2))
    x = layers.Masking()(inputs) if masked else inputs
    outputs = {
        name: layers.Dense(CLASSES, case.activation, name=name)(x) for name, case in cases.items()
    }
    if "Circle" in cases:  # it takes one vector an example
        outputs["Circle"] = outputs["Circle"][:, 0]
    losses = {name: case.make() for name, case in cases.items()}
    return harness.compiled(keras.Model(inputs, outputs), loss=losses)


def examples(cases, count, seed, weights):
    """`weights` is the shape of an example's weights, or None."""
    random = np.random.default_rng(seed)
    real = np.arange(LENGTH) < random.integers(1, LENGTH + 1, (count, 1))
    inputs = (random.normal(size=(count, LENGTH, 2)) * real[..., None]).astype("float32")
    targets = {name: labels(case.labels, count, random) for name, case in cases.items()}
    if weights is None:
        return inputs, targets
    return inputs, targets, random.uniform(0, 2, (count, *weights)).astype("float32")


def assert_match(cases, masked=False, weights=None, xla="off"):
    train, test = examples(cases, BATCH, 0, weights), examples(cases, TEST_ROWS, 1, weights)
    flags = {"xla": xla} | ({"eval_batch_size": TEST_ROWS} if cases.keys() & JOINING else {})
    runs = [
        harness.run(lambda: branches(cases, masked), test, dataset=train, towers=count, **flags)
        for count in harness.towers_for(xla)
    ]
    model = branches(cases, masked)
    model.set_weights(runs[0].first)
    for _ in range(STEPS):
        record = model.train_step(keras.tree.map_structure(tf.constant, train))
    model.reset_metrics()
    evaluation = model.test_step(keras.tree.map_structure(tf.constant, test))
    # A sum is reported for a batch of training's size, so that it compares with training's.
    for name in (name for name in cases if name.endswith("_sum")):
        evaluation["loss"] -= evaluation[f"{name}_loss"] * (1 - BATCH / TEST_ROWS)
        evaluation[f"{name}_loss"] *= BATCH / TEST_ROWS
    for run in runs:
        assert_same(by_path(model, run.last), by_path(model, model.get_weights()))
        assert_same(run.record, record)
        assert_same(run.evaluation, evaluation)
        assert cases.keys() & JOINING or not harness.unexplained(run, masked or weights is not None)
    kernels = zip(runs[0].first[::2], model.get_weights()[::2], strict=True)
    assert all(np.abs(last - first).max() > 1e-4 for first, last in kernels)


@pytest.mark.parametrize(("names", "xla"), harness.groups(MATCHING, 5, quick=1))
def test_they_match_keras_with_masks_and_a_weight_for_each_position(names, xla):
    assert_match({name: MATCHING[name] for name in names}, True, (LENGTH,), xla)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("masked", "weights"),
    [(False, None), (True, None), (False, (1,))],
    ids=["plain", "masks", "weights"],
)
def test_each_reduction_matches_keras_with_one_of_those_or_neither(masked, weights):
    names = [name for name in MATCHING if name.startswith("MeanSquaredError")]
    assert_match({name: MATCHING[name] for name in names}, masked, weights)


@pytest.mark.slow
@pytest.mark.parametrize("towers", CUTS)
def test_a_loss_with_no_reduction_trains_on_its_sum_as_in_keras(towers):
    def build(reduction):
        model = keras.Sequential([keras.Input((2,)), layers.Dense(1)])
        return harness.compiled(model, loss=keras.losses.Huber(reduction=reduction))

    inputs = np.random.default_rng(0).normal(size=(BATCH, 2)).astype("float32")
    data, model = (inputs, inputs[:, :1] + 0.5), build(None)
    run = harness.run(lambda: build(None), data, dataset=data, towers=towers)
    model.set_weights(run.first)
    for _ in range(STEPS):
        model.train_on_batch(*data)
    assert_same(by_path(model, run.last), by_path(model, model.get_weights()))
    assert_same(run.evaluation, {"loss": np.sum(model.loss(data[1], model(inputs)))})


@pytest.mark.slow
@pytest.mark.parametrize("weights", [None, ()], ids=["plain", "weights"])
def test_those_with_one_value_a_sequence_match_keras(weights):
    assert_match(BY_SEQUENCE, weights=weights)


@pytest.mark.slow
@pytest.mark.parametrize("name", JOINING)
def test_a_loss_that_joins_the_examples_matches_keras(name):
    assert_match({name: JOINING[name]})
