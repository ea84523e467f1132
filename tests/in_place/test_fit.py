"""`trainer.fit` gives the weights, the history and the callbacks' calls of Keras's `fit`."""

import json

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import callbacks, layers

import trainer
from tests.engine.keras_models import X, Y, assert_close, seeded, stack
from tests.in_place.test_distribute import LOGITS, compiled
from trainer.cli.main import main

IN_ORDER = {"epochs": 3, "shuffle": False, "verbose": 0}


def as_keras(given, build=compiled, flags=None, calls=1):
    """`given` makes the arguments anew for each side."""
    model, plain = build(), build()
    for _ in range(calls):
        got = trainer.fit(model, **IN_ORDER | given(), **{"xla": "off"} | (flags or {})).history
        wanted = plain.fit(**IN_ORDER | given()).history
        assert got.keys() == wanted.keys()
        assert_close([got[name] for name in wanted], wanted.values())
        assert_close(model.get_weights(), plain.get_weights())
    return model


class Pairs(keras.utils.PyDataset):
    def __len__(self):
        return 2

    def __getitem__(self, index):
        return X[index::2], Y[index::2]


ARGUMENTS = {
    "arrays": lambda: {
        "x": X,
        "y": Y,
        "batch_size": 4,
        "validation_split": 0.2,
        "class_weight": {0: 2, 1: 1},
    },
    "weights": lambda: {
        "x": np.float64(X),
        "y": Y,
        "sample_weight": np.arange(13.0),
        "validation_data": (X, Y),
        "validation_freq": 2,
        "validation_batch_size": 5,
        "initial_epoch": 1,
    },
    "pipeline": lambda: {
        "x": tf.data.Dataset.from_tensor_slices((X, Y)).repeat().batch(5),
        "steps_per_epoch": 2,
    },
    "PyDataset": lambda: {"x": Pairs(), "validation_data": Pairs(), "validation_steps": 1},
    "generator": lambda: {"x": ((X[n:], Y[n:]) for n in [0, 1] * 9), "steps_per_epoch": 3},
}


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("arrays", {"xla": "on"}),
        ("weights", {"towers": 3, "strategy": "replicated"}),
        ("pipeline", {"grad_accum": 2}),
        pytest.param("arrays", {"towers": 3, "pipeline": 2}, marks=pytest.mark.slow),
        pytest.param("PyDataset", {"towers": 2}, marks=pytest.mark.slow),
        pytest.param("generator", {}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_the_arguments_mean_what_they_do_in_keras_and_a_second_call_goes_on(name, flags):
    as_keras(ARGUMENTS[name], flags=flags, calls=2)


def test_lists_of_inputs_and_labels_with_bytes_that_stay_and_a_metric_of_several_numbers():
    def build():
        inputs = [keras.Input((2, 2), dtype="uint8"), keras.Input((4,))]
        joined = layers.concatenate(
            [layers.Flatten()(layers.Rescaling(0.01)(inputs[0])), inputs[1]]
        )
        outputs = [layers.Dense(3, "softmax", name="a")(joined), layers.Dense(1, name="b")(joined)]
        model = seeded(keras.Model(inputs, outputs))
        metrics = [[keras.metrics.F1Score()], ["mae"]]
        model.compile(
            "sgd", ["categorical_crossentropy", "mse"], metrics=metrics, jit_compile=False
        )
        return model

    pixels = np.uint8(np.abs(X) * 100).reshape(13, 2, 2)
    given = {"x": [pixels, X], "y": [np.eye(3)[Y], X[:, :1]], "batch_size": 6}
    as_keras(lambda: given, build, {"towers": 2})


def test_callbacks_get_keras_s_calls_and_what_they_change_counts(tmp_path):
    seen = []

    class Steering(callbacks.Callback):
        def on_train_batch_end(self, batch, logs=None):
            seen.append(
                [batch, logs["loss"], logs["accuracy"], int(self.model.optimizer.iterations)]
            )

        def on_test_end(self, logs=None):
            seen.append([-1, logs["loss"], logs["accuracy"], 0])

        def on_epoch_end(self, epoch, logs=None):
            logs["added"] = float(epoch)
            self.model.layers[0].trainable = False
            self.model.make_train_function(force=True)

    def given():
        own = [Steering(), callbacks.LearningRateScheduler(lambda epoch, rate: rate / 2)]
        own.append(callbacks.ModelCheckpoint(tmp_path / f"{len(seen)}.keras"))
        return {
            "x": X[:12],
            "y": Y[:12],
            "batch_size": 6,
            "validation_data": (X, Y),
            "callbacks": own,
        }

    model = as_keras(given, flags={"towers": 2, "strategy": "mirrored"})
    assert_close(seen[:9], seen[9:])
    saved = keras.saving.load_model(tmp_path / "0.keras")
    assert_close(saved.get_weights(), model.get_weights())


def test_each_epoch_has_every_row_once_in_a_new_order():
    seen = []

    class Noting(keras.Sequential):
        def train_step(self, data):
            seen.extend(data[1].numpy())
            return super().train_step(data)

    model = Noting([keras.Input((4,)), layers.Dense(13)])
    model.compile("sgd", LOGITS, run_eagerly=True)
    trainer.fit(model, X, np.arange(13), batch_size=5, epochs=2, verbose=0)
    first, second = np.split(np.array(seen[-26:]), 2)
    assert sorted(second) == list(range(13)) != list(second) != list(first)


def test_a_run_that_was_cut_resumes_with_its_callbacks_and_can_be_reported(tmp_path, capsys):
    def fit(folder, epochs, **flags):
        model = compiled(stack(layers.Dense(5, "tanh"), layers.Dropout(0.3), layers.Dense(3)))
        plateau = callbacks.ReduceLROnPlateau("loss", patience=2, min_delta=9)
        flags |= {"run_dir": tmp_path / folder, "xla": "off", "callbacks": [plateau]}
        history = trainer.fit(model, X[:12], Y[:12], 6, epochs, **flags).history
        return [*model.get_weights(), history["loss"], history["learning_rate"]]

    fit("cut", 2, seed=1, towers=2)
    assert_close(fit("cut", 4), fit("whole", 4, seed=1))
    assert main(["report", str(tmp_path / "cut")]) == 0
    assert main(["compare", str(tmp_path / "cut"), str(tmp_path / "whole")]) == 0
    lines = (tmp_path / "cut" / "flags.cfg").read_text().replace('"', "").splitlines()
    assert {"--model=<from Python>", "--dataset=<from Python>"} <= set(lines)
    assert main(["eval", str(tmp_path / "cut")]) == 2
    assert "stay with your program" in capsys.readouterr().err


def test_the_summary_tells_of_the_full_batches_and_not_of_a_short_last_one(tmp_path):
    model = compiled(stack(layers.Dense(3)))
    trainer.fit(model, X, Y, 6, verbose=0, run_dir=tmp_path, xla="off")
    assert json.loads((tmp_path / "summary.json").read_text())["input"] == "resident"


@pytest.mark.parametrize("seed", [3, None])
def test_a_pipeline_resumes_exactly_if_it_repeats_itself_and_else_says_so(seed, tmp_path, capsys):
    def fit(folder, epochs):
        tf.random.set_seed(None)
        model = compiled(stack(layers.Dense(3)))
        rows = tf.data.Dataset.from_tensor_slices((X[:12], Y[:12])).shuffle(12, seed).batch(6)
        trainer.fit(model, rows, epochs=epochs, verbose=0, run_dir=tmp_path / folder, xla="off")
        return model.get_weights()

    fit("cut", 2)
    resumed = fit("cut", 3)
    assert ("does not begin as it did" in capsys.readouterr().err) == (seed is None)
    if seed:
        assert_close(resumed, fit("whole", 3))
