"""A stock batch norm of pictures is one op on a CPU, and trains as Keras's does."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import trainer
from trainer import Config
from trainer.assembly.experiment import open_experiment
from trainer.kernels import batch_norm
from trainer.kernels.choice import Kernels


def traced(layer, inputs, **options):
    def both_ways(x):
        with (
            tf.GradientTape() as tape,
            Kernels(for_onednn=True).installed(),
            batch_norm.installed(),
        ):
            tape.watch(x)
            y = layer(x, **options)
            loss = tf.reduce_sum(tf.sin(tf.cast(y, x.dtype)))
        return y, tape.gradient(loss, x)

    layer.build(inputs.shape)
    function = tf.function(both_ways, autograph=False).get_concrete_function(tf.constant(inputs))
    return function, "FusedBatchNormV3" in {op.type for op in function.graph.get_operations()}


@pytest.mark.parametrize("options", [{}, {"scale": False}, {"center": False, "epsilon": 1e-9}])
@pytest.mark.parametrize("mean", [0, 100])
def test_it_agrees_with_the_closed_form_in_float64(options, mean):
    x = np.random.default_rng(0).normal(mean, 1, (3, 2, 5, 4)).astype("float32")
    layer = keras.layers.BatchNormalization(momentum=0.75, **options)
    function, is_fused = traced(layer, x, training=True)
    y, gradient = function(tf.constant(x))
    x, axes = x.astype(float), (0, 1, 2)
    deviation = np.sqrt(x.var(axes) + layer.epsilon)
    wanted = (x - x.mean(axes)) / deviation
    upstream = np.cos(wanted)
    of_x = (upstream - upstream.mean(axes) - wanted * (upstream * wanted).mean(axes)) / deviation
    assert is_fused
    np.testing.assert_allclose([y, gradient], [wanted, of_x], atol=5e-5)
    np.testing.assert_allclose(layer.moving_mean, x.mean(axes) / 4, atol=1e-5)
    np.testing.assert_allclose(layer.moving_variance, 0.75 + x.var(axes) / 4, atol=1e-5)


@pytest.mark.parametrize(
    ("options", "call"),
    [
        ({"axis": 1}, {}),
        ({"renorm": True}, {}),
        ({"trainable": False}, {}),
        ({"dtype": "float64"}, {}),
        ({}, {"training": False}),
        ({}, {"mask": tf.ones((2, 2, 2), bool)}),
    ],
)
def test_any_other_keeps_keras_s_ops(options, call):
    layer = keras.layers.BatchNormalization(**options)
    assert not traced(layer, np.ones((2, 2, 2, 2), "float32"), **{"training": True} | call)[1]


def pictures(spec=None):
    keras.utils.set_random_seed(0)
    layers = [keras.layers.Conv2D(3, 2, activation="tanh"), keras.layers.BatchNormalization()]
    model = keras.Sequential(
        [keras.Input((4, 4, 2)), *layers, keras.layers.Flatten(), keras.layers.Dense(1)]
    )
    model.compile("sgd", "mse")
    return model


def test_only_a_fixed_order_keeps_the_stock_ops_and_fit_gives_keras_s_weights():
    x = np.random.default_rng(0).normal(size=(8, 4, 4, 2)).astype("float32")
    y = x.sum((1, 2, 3))[:, None]
    for reduce in ("auto", "ordered"):
        with open_experiment(
            Config(model=pictures, dataset=(x, y), batch_size=4, reduce=reduce)
        ) as run:
            (function,) = run.updates[0].traces.by_rows.values()
            types = [op.type for op in function.graph.get_operations()]
        biases = types.count("BiasAddGrad")
        assert ("FusedBatchNormV3" in types) == (reduce == "auto")
        assert biases == (1 if reduce == "auto" else 2)  # the dense layer's stays
    ours, theirs = pictures(), pictures()
    trainer.fit(ours, x, y, 4, shuffle=False, verbose=0)
    theirs.fit(x, y, 4, shuffle=False, verbose=0)
    for found, wanted in zip(ours.get_weights(), theirs.get_weights(), strict=True):
        np.testing.assert_allclose(found, wanted, atol=1e-5)


class Penalised(keras.Sequential):
    def train_step(self, x):
        with tf.GradientTape() as outer:
            with tf.GradientTape() as inner:
                inner.watch(x)
                total = tf.reduce_sum(tf.sin(self(x, training=True)))
            loss = total + tf.reduce_mean(tf.square(inner.gradient(total, x)))
        self.optimizer.apply(outer.gradient(loss, self.trainable_weights), self.trainable_weights)
        return {"loss": loss}


@pytest.mark.slow
@pytest.mark.parametrize("flags", [{}, {"towers": 2}, {"grad_accum": 2, "remat": "*"}], ids=str)
def test_a_gradient_penalty_goes_through_it_as_through_keras_s_ops(flags, monkeypatch):
    def weights():
        model = Penalised([keras.Input((4, 4, 2)), *pictures().layers])
        model.compile("sgd")
        x = np.random.default_rng(0).normal(size=(8, 4, 4, 2)).astype("float32")
        trainer.fit(model, x, batch_size=4, shuffle=False, verbose=0, **flags)
        return model.get_weights()

    fused = weights()
    monkeypatch.setattr(batch_norm, "_fits", lambda *_: False)
    for found, wanted in zip(fused, weights(), strict=True):
        np.testing.assert_allclose(found, wanted, atol=1e-5)
