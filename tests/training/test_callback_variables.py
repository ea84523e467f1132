"""A callback's variables and models, such as an average of the weights, outlast a resume."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import trainer
from tests.support import saved_weights
from trainer import Config, UsageError

X = np.random.default_rng(0).normal(size=(13, 4)).astype("float32")
Y = np.arange(13) % 3


def build(spec=None):
    dense = keras.layers.Dense(3, kernel_initializer=keras.initializers.GlorotUniform(1), name="d")
    model = keras.Sequential([keras.Input((4,)), dense], name="m")
    model.compile("sgd", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    return model


def cloned(model):
    clone = keras.models.clone_model(model)
    clone.set_weights(model.get_weights())
    return clone


KINDS = {
    "list": lambda model: [tf.Variable(each) for each in model.get_weights()],
    "dict": lambda model: dict(enumerate(map(keras.Variable, model.get_weights()))),
    "model": cloned,
}


class Average(keras.callbacks.Callback):
    def __init__(self, kind, late):
        super().__init__()
        self.kind, self.late, self.slow, self.live = kind, late, None, None

    def averages(self):
        self.live = self.live or self.model.weights
        self.slow = self.slow or KINDS[self.kind](self.model)
        return self.slow.weights if self.kind == "model" else keras.tree.flatten(self.slow)

    def on_train_begin(self, logs=None):
        if not self.late:
            self.averages()

    def on_epoch_end(self, epoch, logs=None):
        for slow, weight in zip(self.averages(), self.live, strict=True):
            slow.assign(0.8 * slow + 0.2 * weight.numpy())

    def on_train_end(self, logs=None):
        self.model.set_weights([each.numpy() for each in self.averages()])


def train(callback, **flags):
    flags |= {"dataset": (X, Y), "batch_size": 13, "epochs": 6, "xla": "off", "run_dir": "run"}
    trainer.train(Config(model=build, **flags), callbacks=[callback])


def assert_as_under_fit(callback, atol):
    model = build()
    model.fit(X, Y, batch_size=13, epochs=6, callbacks=[callback], verbose=0)
    for got, wanted in zip(saved_weights("run").values(), model.get_weights(), strict=True):
        np.testing.assert_allclose(got, wanted, atol=atol)


@pytest.mark.parametrize(("kind", "late"), [("list", False), ("dict", True), ("model", False)])
def test_a_resumed_average_is_that_of_fit(in_tmp, capsys, kind, late):
    train(Average(kind, late), stop_after=3)
    train(Average(kind, late))
    assert_as_under_fit(Average(kind, late), atol=1e-6)
    assert "warning" not in capsys.readouterr().err


def test_a_model_that_is_not_there_yet_is_asked_for(in_tmp):
    train(Average("model", late=True), stop_after=3)
    with pytest.raises(UsageError, match="state of Average.slow.*`on_train_begin`"):
        train(Average("model", late=True))


class Tally:
    def __init__(self):
        self.epochs = []


class Jitter(keras.callbacks.Callback):
    """Its state is in an object of the user's, and in a random generator."""

    def __init__(self):
        super().__init__()
        self.tally, self.random = Tally(), np.random.default_rng(0)

    def on_epoch_end(self, epoch, logs=None):
        self.tally.epochs.append(epoch)
        noise = self.random.normal(size=3) / len(self.tally.epochs)
        self.model.weights[1].assign_add(noise.astype("float32"))


def test_objects_and_generators_go_on_as_under_fit(in_tmp):
    train(Jitter(), stop_after=3)
    train(Jitter())
    assert_as_under_fit(Jitter(), atol=1e-6)


CALLS = 0


def with_captured_state():
    global CALLS
    history, shrink, CALLS = [], 1.0, 0

    def count():
        global CALLS
        CALLS += 1

    def shift(epoch, logs):
        nonlocal shrink
        shrink *= 0.5
        history.append(epoch)
        count()
        callback.model.weights[1].assign_add(np.float32([shrink, len(history), CALLS]))

    callback = keras.callbacks.LambdaCallback(on_epoch_end=shift)
    return callback


def test_closures_and_globals_go_on_as_under_fit(in_tmp, capsys):
    train(with_captured_state(), stop_after=3)
    train(with_captured_state())
    assert_as_under_fit(with_captured_state(), atol=1e-5)
    assert "warning" not in capsys.readouterr().err


class Opaque(keras.callbacks.Callback):
    def __init__(self, name, helper, use):
        super().__init__()
        vars(self)[name] = helper
        self.on_epoch_end = lambda epoch, logs: use(vars(self)[name])


@pytest.mark.parametrize(
    ("make", "use"),
    [(lambda: (n for n in range(9)), next), (bytearray, lambda held: held.append(1))],
)
def test_state_that_cannot_be_saved_does_not_start_anew_unasked(make, use, in_tmp):
    train(Opaque("helper", make(), use), stop_after=3)
    with pytest.raises(UsageError, match="Opaque.helper changed during the run"):
        train(Opaque("helper", make(), use))
    train(Opaque("other", make(), use))


def test_a_library_s_object_that_stays_as_it_is_needs_no_saving(in_tmp, capsys):
    for flags in ({"stop_after": 3}, {}):
        train(Opaque("helper", bytearray(3), len), **flags)
    assert "No checkpoint" not in capsys.readouterr().err
