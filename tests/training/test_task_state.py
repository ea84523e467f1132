"""What a task's hooks set reaches every copy, and outlasts a resume."""

import json

import keras
import numpy as np
import pytest
import tensorflow as tf

from tests.support import as_argv, saved_weights, start
from trainer import Config, Task, train
from trainer.cli.main import main

X = np.random.default_rng(0).normal(size=(12, 4)).astype("float32")
Y = X.sum(1, keepdims=True)
FLAGS = {"model": f"{__file__}:Annealed", "dataset": f"{__file__}:data", "xla": "off"}
FLAGS |= {"batch_size": 12, "steps": 6, "log_every": 2, "optimizer": "sgd", "learning_rate": 0.1}


def data():
    return (X, Y), (X, Y)


class Annealed(Task):
    """At each record it shrinks its weights, and sets its loss's factor by a count of its own."""

    def __init__(self, spec):
        dense = keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros", name="dense")
        super().__init__(keras.Sequential([keras.Input((4,)), dense], name="line"))
        self.factor, self.records = tf.Variable(1.0, trainable=False), 0

    def loss(self, batch, outputs):
        return self.factor * (outputs - batch.labels)[:, 0] ** 2

    def on_record(self, record):
        if record["step"] % 2 == 0:
            self.records += 1
            self.factor.assign(1 / (1 + self.records))
            self.model.weights[0].assign(0.9 * self.model.weights[0])


def by_numpy():
    weights, factor = np.zeros((4, 1)), 1.0
    for step in range(1, 7):
        weights -= 0.1 * factor * 2 * X.T @ (X @ weights - Y) / len(X)
        if step % 2 == 0:
            weights, factor = 0.9 * weights, 1 / (1 + step // 2)
    return weights, factor


def assert_right(run):
    (got,) = saved_weights(run).values()
    np.testing.assert_allclose(got, by_numpy()[0], rtol=1e-5)


@pytest.mark.parametrize("strategy", ["towers", "replicated", "mirrored", "sharded"])
def test_under_each_strategy_and_across_a_resume(strategy, tmp_path):
    flags = FLAGS | {"strategy": strategy, "towers": 2, "run_dir": tmp_path}
    train(Config(**flags, stop_after=4))
    train(Config(**flags))
    assert_right(tmp_path)


def test_eval_has_the_variable_s_last_value(tmp_path, capsys):
    train(Config(**FLAGS, run_dir=tmp_path))
    capsys.readouterr()
    assert main(["eval", str(tmp_path), "--json"]) == 0
    weights, factor = by_numpy()
    wanted = factor * np.mean((X @ weights - Y) ** 2)
    assert json.loads(capsys.readouterr().out)["eval"]["loss"] == pytest.approx(wanted, rel=1e-5)


@pytest.mark.slow
def test_on_workers(tmp_path):
    train(Config(**FLAGS, towers=2, run_dir=tmp_path, stop_after=2))
    cluster = {"strategy": "multi_worker", "local_workers": 2, "run_dir": tmp_path}
    process = start(*as_argv(FLAGS | cluster))
    output = process.communicate(timeout=240)[0]
    assert process.returncode == 0, output
    assert_right(tmp_path)
