"""A run from flags keeps the compiled optimizer current, and honours `run_eagerly`."""

import keras
import numpy as np
import pytest
from keras import layers, ops

import trainer
from tests.engine.keras_models import X, Y, assert_close, stack
from tests.support import records
from trainer import Config, UsageError

pytestmark = pytest.mark.usefixtures("in_tmp")
LOGITS = keras.losses.SparseCategoricalCrossentropy(from_logits=True)


def compiled(*made, optimizer=None, **options):
    model = stack(layers.Dense(3, name="dense"), *made)
    model.compile(optimizer or keras.optimizers.SGD(0.1), LOGITS, jit_compile=False, **options)
    return model


def assert_as_fit(program, **flags):
    """`program` gives a compiled model and its callbacks. Our run is stopped and resumed."""
    flags |= {"dataset": ((X, Y), (X, Y)), "batch_size": 13, "steps": 4, "run_dir": "run"}
    for stop in flags.pop("stops", (2, None)):
        model, callbacks = program()
        config = Config(model=lambda spec, own=model: own, xla="off", stop_after=stop, **flags)
        trainer.train(config, callbacks=callbacks)
    assert int(model.optimizer.iterations) == 0  # so that it can begin another run
    plain, callbacks = program()
    history = plain.fit(X, Y, 13, 4, 0, callbacks, validation_data=(X, Y)).history
    assert_close(model.get_weights(), plain.get_weights())
    return history


def test_the_step_and_the_evaluation_read_the_optimizer_s_count_and_rate():
    def program():
        optimizer = keras.optimizers.SGD(keras.optimizers.schedules.ExponentialDecay(0.1, 1, 0.5))

        def rate(labels, outputs):
            return optimizer.learning_rate

        warming = layers.Lambda(lambda x: x * (1 + ops.cast(optimizer.iterations, "float32")))
        return compiled(warming, optimizer=optimizer, metrics=[rate]), []

    history = assert_as_fit(program, towers=2)
    assert_close([record["rate"] for record in records("run")], [0.1, *history["rate"][:-1]])
    assert records("run")[-1]["eval"]["loss"] == pytest.approx(history["val_loss"][-1], abs=2e-5)


def test_a_callback_sets_the_rate_of_the_optimizer_that_it_holds():
    def program():
        model = compiled()
        held = model.optimizer

        def lower(epoch, logs):
            held.learning_rate = held.learning_rate / (1 + int(held.iterations))

        return model, [keras.callbacks.LambdaCallback(on_epoch_end=lower)]

    assert_as_fit(program)


def test_a_model_that_is_compiled_to_run_eagerly_sees_what_python_changes():
    def program():
        scaling = layers.Rescaling(1.0)
        cool = keras.callbacks.LambdaCallback(
            on_epoch_begin=lambda epoch, logs: setattr(scaling, "scale", np.float32(1 + epoch))
        )
        return compiled(scaling, run_eagerly=True), [cool]

    assert_as_fit(program, stops=[None])
    with pytest.raises(UsageError, match="--noeager"):
        assert_as_fit(program, trace_steps="2")
