"""A model's own `train_step` and `test_step` give what `fit` gives on one device."""

import functools

import keras
import numpy as np
import pytest
import tensorflow as tf

import trainer
from tests.engine import train_steps
from tests.engine.train_steps import X, Y
from tests.support import as_argv, largest_difference, records, saved_weights
from trainer import Config, Task, UsageError
from trainer.assembly import model_loading
from trainer.assembly.experiment import open_experiment
from trainer.cli.main import main

STEPS = 4
FLAGS = {"batch_size": 13, "steps": STEPS, "xla": "off", "precision": "float64"}


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def flags_of(name, **more):
    named = {"model": f"{train_steps.__file__}:build", "dataset": f"{train_steps.__file__}:data"}
    return named | {"model_args": f"name={name}", "dataset_args": f"name={name}"} | FLAGS | more


@functools.cache
def by_keras(name):
    """The weights, the last step's logs and the evaluation."""
    rows = (X, Y) if "y_train" in train_steps.data(name) else X
    with model_loading.precision("float64"):
        model = train_steps.build(None, name)
        pipeline = tf.data.Dataset.from_tensors(rows)
        model.make_train_function()
        for _ in range(STEPS):  # `fit` would end by overwriting the weights with their average
            model.reset_metrics()
            logs = {name: float(v) for name, v in model.train_function(iter(pipeline)).items()}
        return model.get_weights(), logs, model.evaluate(pipeline, return_dict=True, verbose=0)


@pytest.mark.parametrize(
    ("name", "way"),
    [
        ("clipped", {"xla": "on"}),
        ("clipped", {"towers": 3, "strategy": "mirrored", "xla": "on"}),
        ("averaged", {"towers": 2, "grad_accum": 2}),
        ("one_tape", {"pipeline": 2, "grad_accum": 3}),
        ("game", {"towers": 3, "strategy": "replicated"}),
        ("scaled", {"eager": True, "towers": 2, "remat": "d0"}),
        slow("clipped", {"grad_accum": 3, "xla": "on", "place": "d1=CPU:3"}),
        slow("scaled", {}),
        slow("scaled", {"grad_accum": 2, "remat": "net", "reduce": "ordered"}),
        slow("averaged", {"strategy": "sharded", "towers": 2, "pipeline": 2, "grad_accum": 2}),
        slow("averaged", {"grad_accum": 3, "xla": "on"}),
        slow("game", {"eager": True, "strategy": "sharded", "towers": 2}),
        slow("game", {"grad_accum": 2}),
    ],
    ids=str,
)
def test_it_trains_reports_and_evaluates_as_in_keras(name, way):
    weights, logs, evaluation = by_keras(name)
    with open_experiment(Config(**flags_of(name, **way))) as experiment:
        experiment.advance(STEPS - 1)
        experiment.take_metrics()
        experiment.advance(1)
        reported, figures = experiment.take_metrics(), experiment.evaluate()["test"]
        for got, wanted in zip(experiment.weights().values(), weights, strict=True):
            np.testing.assert_allclose(got, wanted, atol=1e-7)
    assert {key: reported[key] for key in logs} == pytest.approx(logs, abs=1e-6)
    assert {key: figures[key] for key in evaluation} == pytest.approx(evaluation, abs=1e-6)


@pytest.mark.slow
def test_one_update_a_batch_makes_no_micro_batch_wait():
    with open_experiment(Config(**flags_of("one_tape", grad_accum=2))) as experiment:
        assert not experiment.facts[0].has_global_sums and not experiment.facts[0].meetings
    with open_experiment(Config(**flags_of("game", grad_accum=2))) as experiment:
        assert experiment.updates[0].traces.rounds == 2


@pytest.mark.slow
def test_its_optimizers_resume_on_other_towers_and_a_callback_sets_their_rate(in_tmp):
    def train(folder, **flags):
        halving = keras.callbacks.LearningRateScheduler(lambda epoch, rate: rate / 2)
        trainer.train(Config(**flags_of("clipped", run_dir=folder, **flags)), callbacks=[halving])
        return saved_weights(folder)

    train("cut", stop_after=2, towers=2, strategy="replicated")
    resumed = train("cut")
    with model_loading.precision("float64"):
        model = train_steps.build(None, "clipped")
        halving = keras.callbacks.LearningRateScheduler(lambda epoch, rate: rate / 2)
        model.fit(X, Y, 13, STEPS, verbose=0, callbacks=[halving])
    assert largest_difference(resumed, {w.path: w.numpy() for w in model.weights}) < 1e-7
    assert records("cut")[-1]["learning_rate"] == pytest.approx(0.02 / 16)
    assert main(["eval", "cut"]) == 0


@pytest.mark.slow
def test_verify_checks_it_against_fit_and_on_workers(capfd):
    flags = flags_of("game", towers=2, steps=2, only="keras,multi_worker,sharded")
    del flags["xla"]
    assert main(["verify", *as_argv(flags)]) == 0
    assert "3 of 3 ways" in capfd.readouterr().out


class Steered(train_steps.Game):
    def train_step(self, x):
        logs = super().train_step(x)
        self.critic.weights[0].assign(self.critic.weights[0] * logs["critic_loss"])
        return logs


class WithMetrics(Task):
    def metrics(self, batch, outputs):
        return {}


class Fitting(keras.Sequential):
    def fit(self, x, **options):
        return super().fit(x / 10, **options)


@pytest.mark.parametrize(
    ("build", "flags", "message"),
    [
        (train_steps.Game, {"learning_rate": 0.1}, "--learning_rate=0.1 .* its own optimizers"),
        (train_steps.Game, {"ema": 0.9}, "--ema=0.9 .* no effect"),
        (Steered, {}, "computes a weight from a metric's result"),
        (lambda: WithMetrics(train_steps.Game()), {}, "`metrics` would have no effect"),
        (lambda: Fitting([keras.layers.Dense(3)]), {}, "overrides `fit`"),
    ],
)
def test_what_it_would_not_follow_is_refused(build, flags, message):
    data = (X, np.arange(13) % 3) if "fit" in message else {"x_train": X}
    config = Config(model=lambda spec: build(), dataset=data, **FLAGS | flags)
    with pytest.raises(UsageError, match=message), open_experiment(config):
        pass
