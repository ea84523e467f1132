"""Keras's layers, trained on one tower and on three, against plain Keras.

Each case is a branch with a loss of its own, whose weights have the case's name in their paths.
"""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

from tests.conformance import harness, layer_cases
from tests.conformance.harness import BATCH, CUTS, STEPS, TEST_ROWS, assert_same, by_path
from tests.conformance.layer_cases import BY_MICRO_BATCH, MATCHING, examples


def branches(cases):
    """A layer comes first wherever the input allows, so that the case's gradient counts too."""
    inputs = {kind: layer_cases.symbolic(kind) for kind, _ in cases.values()}
    outputs = {}
    for name, (kind, apply) in cases.items():
        x = inputs[kind]
        if kind in ("vector", "sequence", "image", "volume"):
            x = layers.Dense(x.shape[-1], name=f"{name}_before")(x)
        x = layers.Flatten()(apply(x))
        outputs[name] = layers.Dense(2, "tanh", name=name)(x)
    return harness.compiled(keras.Model(inputs, outputs), loss=dict.fromkeys(cases, "mse"))


def tensors(data):
    return keras.tree.map_structure(tf.constant, data)


def ours(cases, **flags):
    test = examples(cases, TEST_ROWS, 99)
    return harness.run(lambda: branches(cases), test, **layer_cases.in_order(cases), **flags)


def train_by_micro_batch(model, batch, cuts):
    """Each part starts from the same state, and counts by its rows."""
    start, loss = model.get_weights(), 0.0
    end = [np.zeros_like(value) for value in start]
    for cut in cuts:  # plain SGD is linear, so the mean of the steps is the step of the mean
        model.set_weights(start)
        model.reset_metrics()
        share = (cut.stop - cut.start) / BATCH
        loss += share * model.train_on_batch(*harness.rows(batch, cut), return_dict=True)["loss"]
        end = [total + share * value for total, value in zip(end, model.get_weights(), strict=True)]
    model.set_weights(end)
    return loss


def plain_keras(cases, first, cuts, test_batch=TEST_ROWS):
    model = branches(cases)
    model.set_weights(first)
    batches = [tensors(examples(cases, BATCH, step + 1)) for step in range(STEPS)]
    loss = np.mean([train_by_micro_batch(model, batch, cuts) for batch in batches])
    model.reset_metrics()
    test = tensors(examples(cases, TEST_ROWS, 99))
    for start in range(0, TEST_ROWS, test_batch):
        evaluation = model.test_step(harness.rows(test, slice(start, start + test_batch)))
    return model, loss, evaluation


def assert_matches(run, model, loss, evaluation):
    first, last = by_path(model, run.first), by_path(model, model.get_weights())
    assert_same(by_path(model, run.last), last)
    assert_same(run.record, {"loss": loss})
    assert_same(run.evaluation, evaluation)
    for name in model.output:
        moved = [np.abs(last[p] - first[p]).max() for p in first if p.startswith(f"{name}/")]
        assert max(moved) > 1e-4, f"{name} learned too little to tell"


@pytest.mark.parametrize(("names", "xla"), harness.groups(MATCHING, 12, quick=3))
def test_they_match_keras_on_the_whole_batch(names, xla):
    cases = {name: MATCHING[name] for name in names}
    one, three = (ours(cases, towers=towers, xla=xla) for towers in CUTS)
    want = plain_keras(cases, one.first, CUTS[1])
    assert_matches(one, *want)
    assert_matches(three, *want)


@pytest.mark.slow
@pytest.mark.parametrize("towers", CUTS)
def test_batch_statistics_match_keras_on_each_micro_batch(towers):
    run = ours(BY_MICRO_BATCH, towers=towers)
    assert_matches(run, *plain_keras(BY_MICRO_BATCH, run.first, CUTS[towers], harness.EVAL_BATCH))


@pytest.mark.slow
@pytest.mark.parametrize("towers", CUTS)
def test_a_saved_model_as_a_layer_matches_keras(tmp_path, towers):
    saved = keras.Sequential([keras.Input((4,)), layers.Dense(3, "tanh")])
    saved.set_weights([np.linspace(-1, 1, w.size).reshape(w.shape) for w in saved.get_weights()])
    saved.export(tmp_path, verbose=False)
    cases = {"TFSMLayer": layer_cases.one("vector", layers.TFSMLayer, str(tmp_path))}
    run = ours(cases, towers=towers)
    assert_matches(run, *plain_keras(cases, run.first, CUTS[1]))
