"""Which checkpoint is the best, and which checkpoints and settings outlast a resume."""

import json
from pathlib import Path

import keras
import numpy as np
import pytest

import trainer
from tests.support import records, toy
from trainer import Config, Task, UsageError
from trainer.assembly.experiment import open_experiment
from trainer.cli.main import main
from trainer.run_folder.checkpoints import Checkpoints
from trainer.run_folder.directions import mode_of

X = np.random.default_rng(0).normal(size=(13, 4)).astype("float32")
ROWS = X, np.float32(X[:, :1] > 0)
FLAGS = {"dataset": {"train": ROWS, "validation": ROWS}, "batch_size": 13, "xla": "off"}
FLAGS |= {"steps": 6, "eval_every": 1}
PLAIN = toy("plain", "plain_data", xla="off", steps=12, run_dir="run")


def judged(spec):
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1, "sigmoid")])
    metrics = [keras.metrics.BinaryCrossentropy(name="terrain_accuracy"), "binary_crossentropy"]
    model.compile(keras.optimizers.SGD(0.1), "binary_crossentropy", metrics=metrics)
    return model


def scored(spec):
    class Scored(Task):
        def metrics(self, batch, outputs):
            return {"terrain": -self.loss(batch, outputs)}

    return Scored(keras.Sequential([keras.Input((6,)), keras.layers.Dense(3)]))


@pytest.mark.parametrize(
    ("mode", "names"),
    [
        ("min", "loss mae age_mae age_loss perplexity"),
        ("max", "accuracy accuracy_tta age_accuracy f1 pseudo_likelihood"),
        (None, "terrain score age error_reduction adversary_accuracy neg_loss margin_loss"),
    ],
)
def test_only_the_names_that_the_trainer_reports_are_known(mode, names):
    assert {mode_of(name, {}, ["age"]) for name in names.split()} == {mode}


def test_no_name_contradicts_what_a_keras_metric_says():
    classes = [each for each in vars(keras.metrics).values() if isinstance(each, type)]
    said = {}
    for kind in classes:
        try:
            metric = kind()
        except (TypeError, ValueError):
            continue
        if hasattr(metric, "_direction"):
            said[metric.name] = {"up": "max", "down": "min"}[metric._direction]
    assert len(said) > 20
    assert [name for name, mode in said.items() if mode_of(name, {}) not in (mode, None)] == []


def test_each_output_s_metrics_are_asked_under_keras_s_names():
    def build(spec):
        x = keras.Input((4,))
        model = keras.Model(x, {n: keras.layers.Dense(1, name=n)(x) for n in "ab"})
        own = {"a": [keras.metrics.Hinge(name="m")], "b": [keras.metrics.R2Score(name="m")]}
        model.compile("sgd", {"a": "mse", "b": "mse"}, metrics=own)
        return model

    data = X, {"a": X[:, :1], "b": X[:, 1:2]}
    with open_experiment(Config(model=build, dataset=data, batch_size=13, xla="off")) as experiment:
        assert experiment.metric_modes == {"b_m": "max"} | dict.fromkeys(
            ("a_m", "a_loss", "b_loss", "loss"), "min"
        )


@pytest.mark.parametrize("name", ["binary_crossentropy", "terrain_accuracy"])
def test_the_lowest_cross_entropy_is_the_best_whatever_its_name(in_tmp, name):
    stopper = keras.callbacks.EarlyStopping(f"val_{name}")
    config = Config(model=judged, **FLAGS, best_metric=name, patience=2, run_dir="run")
    summary = trainer.train(config, callbacks=[stopper])
    values = [record["validation"][name] for record in records("run") if "validation" in record]
    assert values == sorted(values, reverse=True) and len(values) == 6
    assert summary["best"] == {"metric": name, "mode": "min", "value": values[-1], "step": 6}
    assert main(["compare", "run", "--metric=terrain_accuracy", "--output=c.json"]) == 0
    assert json.loads(Path("c.json").read_text())["mode"] == "min"


def test_where_nothing_says_it_the_user_is_asked(in_tmp, capsys):
    flags = PLAIN | {"model": scored, "steps": 2}
    with pytest.raises(UsageError, match="Give --best_mode=max or"):
        trainer.train(Config(**flags, best_metric="terrain"))
    trainer.train(Config(**flags))
    assert main(["compare", "run", "--metric=terrain"]) == 2
    assert "Give --mode=max or" in capsys.readouterr().err
    assert main(["compare", "run", "--metric=terrain", "--mode=max"]) == 0


def kept():
    return Checkpoints(Path("run")).steps()


def test_a_resume_keeps_the_run_s_own_settings_unless_they_are_typed(in_tmp, capsys):
    trainer.train(Config(**PLAIN, keep_checkpoints=50, checkpoint_every=1, stop_after=6))
    trainer.train(Config(**PLAIN, stop_after=8))
    assert "the run's own --checkpoint_every=1 --keep_checkpoints=50" in capsys.readouterr().out
    trainer.train(Config(**PLAIN, stop_after=9))
    assert kept() == list(range(1, 10))
    Path("own.cfg").write_text("--keep_checkpoints=4\n")
    trainer.train(Config(**PLAIN, config="own.cfg", stop_after=10))
    assert kept() == [7, 8, 9, 10]
    trainer.train(Config(**PLAIN, keep_checkpoints=1))
    assert kept() == [12]


def test_the_best_checkpoint_outlasts_a_resume_with_no_criterion_or_another(in_tmp):
    worst = {"best_metric": "loss", "best_mode": "max", "eval_every": 1, "keep_checkpoints": 1}
    assert trainer.train(Config(**PLAIN, **worst, stop_after=3))["best"]["step"] == 1
    assert trainer.train(Config(**PLAIN, stop_after=5))["best"]["step"] == 1
    trainer.train(Config(**PLAIN, best_metric="loss", stop_after=6))
    other = trainer.train(Config(**PLAIN, best_metric="accuracy", stop_after=9))["best"]
    assert (other["mode"], other["step"] > 6) == ("max", True)
    last = trainer.train(Config(**PLAIN))["best"]
    assert last["metric"] == "accuracy" and set(kept()) == {1, last["step"], 12}
