"""Muon against NumPy in float64, which orthogonalises by way of the singular values."""

import math

import keras
import numpy as np
import pytest
from keras import layers

from tests.engine.optim.test_update import RATE, STEPS, gradients_of
from tests.support import largest_difference, saved_weights, toy
from trainer import Config, Task, train
from trainer.assembly.experiment import open_experiment
from trainer.engine.model.network import Network
from trainer.engine.optim import muon

DECAY = 0.1


def orthogonalized(matrix):
    left, values, right = np.linalg.svd(matrix / (np.linalg.norm(matrix) + 1e-7), False)
    for _ in range(5):
        values = 3.4445 * values - 4.7750 * values**3 + 2.0315 * values**5
    return left * values @ right


def in_numpy(w):
    first, second = dict.fromkeys(w, 0), dict.fromkeys(w, 0)
    for t in range(1, STEPS + 1):
        for path, g in gradients_of(w, t - 1, 0).items():
            if path == "hidden/kernel":
                first[path] = 0.95 * first[path] + g
                change = 0.2 * math.sqrt(max(g.shape)) * orthogonalized(g + 0.95 * first[path])
            else:
                first[path] = 0.9 * first[path] + 0.1 * g
                second[path] = 0.999 * second[path] + 0.001 * g * g
                correction = math.sqrt(1 - 0.999**t) / (1 - 0.9**t)
                change = correction * first[path] / (np.sqrt(second[path]) + 1e-7)
            w[path] = w[path] * (1 - RATE * DECAY) - RATE * change
    return w


@pytest.mark.parametrize(
    "flags",
    [
        {"towers": 3},
        *(
            pytest.param(flags, marks=pytest.mark.slow)
            for flags in (
                {"xla": "on", "model_args": "width=9"},
                {"strategy": "replicated", "towers": 3, "xla": "on"},
                {"strategy": "mirrored", "towers": 2},
            )
        ),
    ],
    ids=str,
)
def test_muon_is_the_published_rule(flags):
    usual = {"optimizer": "muon", "learning_rate": RATE, "weight_decay": DECAY, "steps": STEPS}
    flags = toy("plain", "plain_data", precision="float64", xla="off", **usual) | flags
    with open_experiment(Config(**flags)) as experiment:
        want = in_numpy(experiment.network.values())
        experiment.advance(STEPS)
        assert largest_difference(experiment.network.values(), want) < 1e-9


def test_it_is_for_hidden_matrices_and_filters():
    ids = keras.Input((4,), dtype="int64")
    x = layers.Conv1D(6, 3, name="conv")(layers.Embedding(9, 4, name="table")(ids))
    x = layers.DepthwiseConv1D(1, depth_multiplier=2, name="depthwise")(x)
    x = layers.MultiHeadAttention(2, 3, name="attention")(x, x)
    model = keras.Model(ids, layers.Dense(3, name="logits")(x))
    found = muon.hidden_matrices(Network(Task(model)))
    assert {path: rule.input_axes for path, rule in found.items()} == {
        "conv/kernel": 2,
        **{f"attention/{part}/kernel": 1 for part in ("query", "key", "value")},
        "attention/attention_output/kernel": 2,
    }


@pytest.mark.slow
def test_it_resumes_to_the_same_bits(tmp_path):
    flags = toy("convolving", "image_data", optimizer="muon", xla="off", steps=4)
    train(Config(**flags, run_dir=tmp_path / "whole"))
    for stop in (2, None):
        train(Config(**flags, run_dir=tmp_path / "cut", stop_after=stop))
    assert not largest_difference(
        saved_weights(tmp_path / "cut"), saved_weights(tmp_path / "whole")
    )
