"""Keras's layers, trained on one tower and on three, against plain Keras.

Each case is a branch of one model, and the first and last layers of a branch have its name.
"""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

from tests.conformance import harness, layer_cases
from tests.conformance.harness import BATCH, CUTS, STEPS, assert_same, by_path
from tests.conformance.layer_cases import (
    BY_MICRO_BATCH,
    MATCHING,
    MIXING,
    by_branch,
    examples,
    kinds_of,
)

TEST_ROWS = 15  # one size of batch, which is one trace less


def branches(cases):
    """A layer comes first wherever the input allows, so that the case's gradient counts too."""
    inputs = {kind: layer_cases.symbolic(kind) for kind, _ in cases.values()}
    outputs = {}
    for name, (kind, apply) in cases.items():
        x = inputs[kind]
        if kind in ("vector", "sequence", "image", "volume"):
            x = layers.Dense(x.shape[-1], name=f"{name}_before")(x)
        outputs[name] = layers.Flatten()(apply(x))
    return layer_cases.side_by_side(inputs, outputs)


def tensors(data):
    return keras.tree.map_structure(tf.constant, data)


def ours(cases, **flags):
    test = examples(kinds_of(cases), TEST_ROWS, 99) if flags["towers"] > 1 else None
    return harness.run(lambda: branches(cases), test, **layer_cases.in_order(cases), **flags)


def train_by_micro_batch(model, batch, cuts):
    """Each part starts from the same state, and counts by its rows."""
    start, loss = model.get_weights(), 0.0
    end = [np.zeros_like(value) for value in start]
    for cut in cuts:  # plain SGD is linear, so the mean of the steps is the step of the mean
        model.set_weights(start)
        model.reset_metrics()
        share = (cut.stop - cut.start) / BATCH
        loss += share * model.train_step(harness.rows(batch, cut))["loss"]
        end = [total + share * value for total, value in zip(end, model.get_weights(), strict=True)]
    model.set_weights(end)
    return loss


def plain_keras(cases, first, cuts, test_batch=TEST_ROWS):
    model = branches(cases)
    model.set_weights(first)
    batches = [tensors(examples(kinds_of(cases), BATCH, step + 1)) for step in range(STEPS)]
    loss = np.mean([train_by_micro_batch(model, batch, cuts) for batch in batches])
    model.reset_metrics()
    test = tensors(examples(kinds_of(cases), TEST_ROWS, 99))
    for start in range(0, TEST_ROWS, test_batch):
        evaluation = model.test_step(harness.rows(test, slice(start, start + test_batch)))
    return model, loss, evaluation


def assert_matches(names, run, model, loss, evaluation):
    first, last = by_path(model, run.first), by_path(model, model.get_weights())
    assert_same(by_path(model, run.last), last)
    assert_same(run.record, {"loss": loss})
    if run.evaluation:
        assert_same(by_branch(names, run.evaluation), by_branch(names, evaluation))
    for name in names:
        moved = [np.abs(last[p] - first[p]).max() for p in first if p.startswith(f"{name}/")]
        assert max(moved) > 1e-4, f"{name} learned too little to tell"


@pytest.mark.parametrize(("names", "xla"), harness.groups(MATCHING, 12, quick=3))
def test_they_match_keras_on_the_whole_batch(names, xla):
    cases = {name: MATCHING[name] for name in names}
    runs = [ours(cases, towers=towers, xla=xla) for towers in harness.towers_for(xla)]
    want = plain_keras(cases, runs[0].first, CUTS[1])
    for run in runs:
        assert_matches(names, run, *want)
        assert run.meetings == ()


@pytest.mark.slow
def test_those_that_mix_rows_match_keras_on_the_whole_batch():
    run = ours(MIXING, towers=3)
    assert_matches(MIXING, run, *plain_keras(MIXING, run.first, CUTS[1], harness.EVAL_BATCH))
    assert {each.kind for each in run.meetings} == {"maximum", "sum"}


@pytest.mark.slow
@pytest.mark.parametrize("towers", CUTS)
def test_batch_statistics_match_keras_on_each_micro_batch(towers):
    run = ours(BY_MICRO_BATCH, towers=towers)
    assert_matches(
        BY_MICRO_BATCH,
        run,
        *plain_keras(BY_MICRO_BATCH, run.first, CUTS[towers], harness.EVAL_BATCH),
    )
    assert run.meetings == ()


@pytest.mark.slow
@pytest.mark.parametrize("towers", CUTS)
def test_a_saved_model_as_a_layer_matches_keras(tmp_path, towers):
    saved = keras.Sequential([keras.Input((4,)), layers.Dense(3, "tanh")])
    saved.set_weights([np.linspace(-1, 1, w.size).reshape(w.shape) for w in saved.get_weights()])
    saved.export(tmp_path, verbose=False)
    cases = {"TFSMLayer": layer_cases.one("vector", layers.TFSMLayer, str(tmp_path))}
    run = ours(cases, towers=towers)
    assert_matches(cases, run, *plain_keras(cases, run.first, CUTS[1]))
    assert run.meetings == ()
