"""Every public class of Keras's layers, losses and metrics is tested, or documented as not."""

import re

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

from tests.conformance import harness, layer_cases, loss_cases, metric_cases
from tests.conformance.harness import classes_of
from tests.support import ROOT
from trainer import UsageError

_BASE = "a base class, with nothing of its own to run"
UNTESTED = {
    keras.layers: {
        "Layer": _BASE,
        "Wrapper": _BASE,
        "InputSpec": "it describes a layer's input, and is no layer",
        "JaxLayer": "it needs JAX",
        "FlaxLayer": "it needs JAX and Flax",
        "TorchModuleWrapper": "Keras runs it only on its PyTorch backend",
    },
    keras.losses: {"Loss": _BASE},
    keras.metrics: {"Metric": _BASE},
}
TESTED = {
    keras.layers: [
        *layer_cases.MATCHING,
        *layer_cases.BY_MICRO_BATCH,
        *layer_cases.RANDOM,
        "TFSMLayer",
    ],
    keras.losses: [*loss_cases.MATCHING, *loss_cases.BY_SEQUENCE, *loss_cases.JOINING],
    keras.metrics: [*metric_cases.MATCHING, *metric_cases.OF_VALUES],
}
STATEFUL = {
    "RNN": lambda: layers.RNN(layers.GRUCell(2), stateful=True),
    "SimpleRNN": lambda: layers.SimpleRNN(2, stateful=True),
    "GRU": lambda: layers.GRU(2, stateful=True),
    "LSTM": lambda: layers.LSTM(2, stateful=True),
    "Bidirectional": lambda: layers.Bidirectional(layers.LSTM(2, stateful=True)),
}


@pytest.mark.parametrize("module", TESTED, ids=lambda module: module.__name__)
def test_every_public_class_is_placed_and_no_entry_is_stale(module):
    tested, untested = classes_of(TESTED[module]), UNTESTED[module].keys()
    assert harness.public_classes(module) == tested | untested
    assert not tested & untested


def test_the_docs_name_every_exception():
    page = (ROOT / "docs" / "keras-conformance.md").read_text()
    untested = [name for names in UNTESTED.values() for name in names]
    differing = classes_of([*layer_cases.BY_MICRO_BATCH, *loss_cases.JOINING, *STATEFUL, "R2Score"])
    named = set(re.findall(r"`(\w+)", page))
    for name in (*untested, *differing, *classes_of(layer_cases.RANDOM)):
        assert name in named or (name.startswith("Random") and "`Random*`" in page), name


@pytest.mark.slow
@pytest.mark.parametrize("name", STATEFUL)
def test_a_stateful_recurrent_layer_is_refused(name):
    def build():
        return keras.Sequential([keras.Input((3, 2), batch_size=13), STATEFUL[name]()])

    data = np.ones((13, 3, 2), "float32"), np.arange(13) % 2
    with pytest.raises(UsageError, match=r"stateful=True.*Task\.row_state"):
        harness.run(build, data, dataset=data)


@pytest.mark.slow
def test_the_adjusted_r2_score_cannot_be_traced_here_or_in_keras():
    def build():
        model = keras.Sequential([keras.Input((2,)), layers.Dense(1)])
        model.compile("sgd", "mse", metrics=[keras.metrics.R2Score(num_regressors=2)])
        return model

    data = np.ones((13, 2), "float32"), np.ones((13, 1), "float32") / 2
    with pytest.raises(tf.errors.OperatorNotAllowedInGraphError):
        build().fit(*data, verbose=0)
    with pytest.raises(tf.errors.OperatorNotAllowedInGraphError):
        harness.run(build, None, dataset=data)
