"""Every public class of Keras's layers, losses and metrics is tested, or documented as not."""

import re
import subprocess
import sys

import keras
import numpy as np
import pytest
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
        "TorchModuleWrapper": "it is refused, as Keras runs it only on its PyTorch backend",
    },
    keras.losses: {"Loss": _BASE},
    keras.metrics: {"Metric": _BASE},
}
TESTED = {
    keras.layers: [
        *layer_cases.MATCHING,
        *layer_cases.BY_MICRO_BATCH,
        *layer_cases.MIXING,
        *layer_cases.RANDOM,
        "TFSMLayer",
        "JaxLayer",
        "FlaxLayer",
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
    differing = classes_of(
        [*layer_cases.BY_MICRO_BATCH, *layer_cases.MIXING, *loss_cases.JOINING, *STATEFUL]
    )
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


def test_a_pytorch_module_is_refused_before_it_is_called():
    class Wrapper(layers.TorchModuleWrapper):
        def __init__(self):  # Keras's own imports PyTorch
            keras.Layer.__init__(self, name="wrapped")

    data = np.ones((13, 2), "float32"), np.arange(13) % 2
    with pytest.raises(UsageError, match=r"wrapped wraps a PyTorch module.*keras\.ops"):
        harness.run(lambda: keras.Sequential([layers.Dense(2), Wrapper()]), None, dataset=data)


@pytest.mark.slow
def test_jax_layers_match_keras():
    """In a process of its own, which has a stand-in for Flax."""
    command = [sys.executable, "-m", "tests.conformance.jax_layers"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr[-3000:]
