"""Ordinary Keras layers train as in Keras, or are refused."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

from tests.engine.keras_models import IDS, X, Y, assert_close, opened, ours, seeded, stack, stock
from trainer import Task, UsageError
from trainer.base import bounds
from trainer.engine.model.network import Network
from trainer.randomness import LayerDraws

slow = pytest.mark.slow


def refused(message, build, data=(X, Y), **flags):
    with pytest.raises(UsageError, match=message), opened(build, data, **flags):
        pass


def no_draws():
    return LayerDraws(lambda: tf.constant(0, tf.int64))


@pytest.mark.parametrize(
    "flags", [{"towers": 3}, pytest.param({"grad_accum": 2, "xla": "on"}, marks=slow)]
)
def test_spectral_normalization_updates_the_kernel_that_it_assigned(flags):
    def model():
        return stack(layers.SpectralNormalization(layers.Dense(3, kernel_regularizer="l2")))

    assert_close(ours(model, **flags), stock(model))


@slow
def test_spectral_normalization_of_a_table_that_is_read_in_place():
    def model():
        table = layers.SpectralNormalization(layers.Embedding(9, 4, name="table"))
        return stack(table, layers.Flatten(), layers.Dense(3), shape=(5,))

    data = IDS.astype("float32"), Y
    assert_close(ours(model, data, towers=2, place="table=CPU:2"), stock(model, data))


class Centred(keras.Layer):
    def build(self, shape):
        self.mean = self.add_weight(shape[1:], "zeros", trainable=False)

    def call(self, x):
        self.mean.assign(0.5 * self.mean + 0.5 * tf.reduce_mean(x, 0))
        return x - self.mean


def test_no_gradient_flows_through_assigned_state():
    def model():
        return stack(layers.Dense(4), Centred(), layers.Dense(3))

    assert_close(ours(model), stock(model))


@pytest.mark.parametrize("flags", [{}, pytest.param({"towers": 3, "xla": "on"}, marks=slow)])
def test_lora_trains_its_factors_alone(flags):
    def model():
        made = [layers.Embedding(9, 4), layers.Conv1D(3, 2), layers.Dense(3)]
        made += [layers.EinsumDense("abc,cd->abd", (4, 2))]
        whole = stack(*made, layers.Flatten(), layers.Dense(3), shape=(5,), dtype="int64")
        for layer in made:
            layer.enable_lora(2)
        return seeded(whole)

    assert_close(ours(model, (IDS, Y), **flags), stock(model, (IDS, Y)))


class Distils(Task):
    def __init__(self, frozen=True, built=True):
        super().__init__(stack(layers.Dense(3)))
        made = [layers.Dense(4), layers.BatchNormalization(), layers.Dropout(0.5), layers.Dense(3)]
        self.teacher = stack(*made) if built else keras.Sequential(made)
        self.teacher.trainable = not frozen

    def loss(self, batch, outputs):
        return tf.reduce_sum((outputs - self.teacher(batch.inputs)) ** 2, 1)


@pytest.mark.parametrize(
    "flags", [{}, pytest.param({"towers": 3, "strategy": "mirrored", "xla": "on"}, marks=slow)]
)
def test_a_frozen_teacher_on_the_task_is_read_and_not_trained(flags):
    task = Distils()
    (kernel, bias), targets = task.model.get_weights(), task.teacher(X).numpy()
    for _ in range(3):
        slope = 2 * (X @ kernel + bias - targets) / len(X)
        kernel, bias = kernel - 0.1 * X.T @ slope, bias - 0.1 * slope.sum(0)
    assert_close(ours(Distils, **flags), [kernel, bias, *task.teacher.get_weights()])


def test_a_layer_on_the_task_that_would_not_be_trained_is_refused():
    refused(r"task.teacher/.* only the task's `model`", lambda: Distils(frozen=False))


def test_a_layer_that_is_built_too_late_is_refused():
    refused("made after the model was built", lambda: Distils(built=False))


def test_a_weight_with_no_gradient_is_left_alone_with_a_warning(capsys):
    class Spare(layers.Dense):
        def build(self, shape):
            super().build(shape)
            self.spare = self.add_weight((2,), name="spare")

    def model():
        return stack(Spare(3, name="idle"))

    first, last = model().get_weights(), ours(model, optimizer="adamw", weight_decay=0.5, ema=0.9)
    assert [np.array_equal(*pair) for pair in zip(first, last, strict=True)] == [False, False, True]
    assert capsys.readouterr().err.count("No gradient reaches s/idle/spare") == 1


def test_a_stateful_rnn_is_refused():
    def model():
        made = [layers.Reshape((2, 2)), layers.Bidirectional(layers.LSTM(3, stateful=True))]
        return keras.Sequential([keras.Input(batch_shape=(13, 4)), *made])

    refused(r"stateful=True.*row_state", model)


def test_a_variable_that_is_no_weight_cannot_be_assigned_to():
    class Counts(Task):
        def forward(self, batch):
            self.count.assign_add(1.0)
            return super().forward(batch)

    def model():
        task = Counts(stack(layers.Dense(3)))
        task.count = keras.Variable(0.0, trainable=False, name="count")
        return task

    refused("assigns to count, which is not among", model)


def test_state_cannot_be_assigned_to_inside_a_loop():
    class Looped(Centred):
        def call(self, x):
            return keras.ops.fori_loop(0, 2, lambda _, x: Centred.call(self, x), x)

        def compute_output_shape(self, shape):
            return shape

    refused("inside a loop", lambda: stack(Looped(), layers.Dense(3)))


def float8():
    model = stack(layers.Dense(3))
    model.quantize("float8")
    return model


def test_float8_scales_are_neither_summed_nor_clipped():
    refused("2 micro-batches would be added up", float8, grad_accum=2)
    refused("--clip_norm would change", float8, clip_norm=1)


@slow
def test_float8_on_one_micro_batch_is_as_in_keras():
    assert_close(ours(float8), stock(float8, eagerly=False))


class Shifted(layers.Embedding):
    def call(self, ids):
        return super().call(ids + 1)


def embedding(kind):
    layer = {"subclass": Shifted, "reversible": layers.ReversibleEmbedding}.get(
        kind, layers.Embedding
    )(5, 2, name="table")
    layer.build((None,))
    if kind == "lora":
        layer.enable_lora(1)
    if kind == "int8":
        layer.quantize("int8")
    return layer


@pytest.mark.parametrize("kind", ["plain", "subclass", "reversible", "lora", "int8"])
def test_ids_outside_a_table_are_counted(kind):
    layer = embedding(kind)
    network = Network(Task(layer))

    @tf.function(autograph=False)
    def look_up(ids):
        with bounds.watching() as found, network.tracing({}, no_draws()):
            return layer(ids), found

    ids = tf.constant([0, 4, -5, -1, 5, -6]) - int(kind == "subclass")
    rows, found = look_up(ids)
    ((message, count),) = found.items()
    assert "table has 5 rows" in message and count == 2
    assert_close([rows[:4]], [layer(ids[:4])])


def test_an_id_that_no_one_watches_does_not_pass_in_silence():
    layer = embedding("plain")
    network = Network(Task(layer))

    def look_up(ids):
        with network.tracing({}, no_draws()):
            return layer(ids)

    rows = tf.function(look_up, jit_compile=True, autograph=False)(tf.constant([4, 5]))
    assert np.isnan(rows).tolist() == [[False, False], [True, True]]
    with pytest.raises(UsageError, match="table has 5 rows"):
        look_up(tf.constant([4, 5]))


class DropoutCell(keras.Layer):
    state_size = 4

    def build(self, shape):
        self.kernel, self.dropout = self.add_weight((4, 4)), layers.Dropout(0.5)

    def call(self, x, states, training=False):
        new = tf.tanh(x + self.dropout(states[0], training=training) @ self.kernel)
        return new, [new]


@slow
def test_dropout_in_a_cell_trains_alike_with_and_without_xla_on_any_towers():
    def model():
        made = [layers.Embedding(9, 4), layers.RNN(DropoutCell()), layers.Dense(3)]
        return stack(*made, shape=(5,), dtype="int64")

    assert_close(ours(model, (IDS, Y), towers=3), ours(model, (IDS, Y), grad_accum=3, xla="on"))


def test_a_write_to_a_raw_variable_is_refused():
    class Counts(layers.Dense):
        def build(self, shape):
            super().build(shape)
            self.count = tf.Variable(0.0, trainable=False, name="count")

        def call(self, x):
            self.count.assign_add(1.0)
            return super().call(x)

    with pytest.raises(UsageError, match="in any order"), opened(lambda: stack(Counts(3))):
        pass
