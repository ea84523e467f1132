"""A convolution by one pixel, or of few, is a product on a CPU, and trains as Keras's."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import trainer
from trainer import Config
from trainer.assembly import meetings
from trainer.assembly.experiment import open_experiment
from trainer.kernels import conv_products
from trainer.kernels.choice import Kernels


@pytest.fixture(autouse=True)
def _few_channels(monkeypatch):
    monkeypatch.setattr(conv_products, "_LEAST_CHANNELS", 2)


def traced(layer, x):
    def call(x):
        with Kernels(for_onednn=True).installed(), conv_products.installed():
            return layer(x)

    layer.build(x.shape)
    function = tf.function(call, autograph=False).get_concrete_function(tf.constant(x))
    return function, "MatMul" in {op.type for op in function.graph.get_operations()}


@pytest.mark.parametrize("sides", [(1, 1), (2, 5), (4, 4)])
def test_it_agrees_with_numpy(sides):
    x = np.random.default_rng(0).normal(size=(3, *sides, 4)).astype("float32")
    layer = keras.layers.Conv2D(5, 3, padding="same")
    function, is_product = traced(layer, x)
    padded = np.pad(x.astype(float), [(0, 0), (1, 1), (1, 1), (0, 0)])
    windows = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), (1, 2))
    wanted = np.einsum("nhwcij,ijck->nhwk", windows, layer.kernel.numpy())
    assert is_product
    np.testing.assert_allclose(function(tf.constant(x)), wanted, atol=1e-5)


@pytest.mark.parametrize("padding", ["same", "valid"])
@pytest.mark.parametrize("strides", [(1, 1), (2, 2), (3, 1)])
def test_a_filter_of_one_pixel_agrees_with_keras(strides, padding):
    x = np.random.default_rng(0).normal(size=(3, 7, 6, 4)).astype("float32")
    layer = keras.layers.Conv2D(5, 1, strides, padding)
    function, is_product = traced(layer, x)
    assert is_product
    results = []
    for call in (function, layer):
        with tf.GradientTape() as tape:
            tape.watch(images := tf.constant(x))
            squares = call(images) ** 2
        results.append([squares, *tape.gradient(squares, [images, layer.kernel.value])])
    for found, wanted in zip(*results, strict=True):
        np.testing.assert_allclose(found, wanted, 1e-5, 1e-4)


@pytest.mark.parametrize(
    "options",
    [
        *({"strides": 2}, {"dilation_rate": 2}, {"padding": "valid"}, {"kernel_size": 2}),
        *({"groups": 2}, {"kernel_size": 1, "groups": 2}, {"kernel_size": (1, 3)}),
        {"kernel_size": 1, "data_format": "channels_first"},
    ],
)
def test_any_other_keeps_keras_s_op(options):
    layer = keras.layers.Conv2D(4, **{"kernel_size": 3, "padding": "same"} | options)
    assert not traced(layer, np.ones((2, 4, 4, 4), "float32"))[1]


@pytest.mark.parametrize("flags", [{}, {"towers": 2, "grad_accum": 2}])
def test_fit_gives_keras_s_weights_and_no_rows_are_gathered(flags, monkeypatch):
    def model(spec=None):
        keras.utils.set_random_seed(0)
        layers = [keras.layers.Conv2D(3, 3, padding="same", activation="tanh") for _ in range(2)]
        layers.append(keras.layers.Conv2D(3, 1, strides=2))
        made = keras.Sequential([keras.Input((2, 3, 2)), *layers, keras.layers.GlobalAvgPool2D()])
        made.compile("sgd", "mse")
        return made

    products, product = [], conv_products._product
    monkeypatch.setattr(conv_products, "_product", lambda *a: products.append(a) or product(*a))
    x = np.random.default_rng(0).normal(size=(16, 2, 3, 2)).astype("float32")
    ours, theirs = model(), model()
    trainer.fit(ours, x, x[:, 0, :, 0], 8, shuffle=False, verbose=0, **flags)
    theirs.fit(x, x[:, 0, :, 0], 8, shuffle=False, verbose=0)
    with open_experiment(Config(model=model, dataset=(x, x[:, 0, :, 0]), **flags)) as run:
        assert products and not meetings.listed(run)
    for found, wanted in zip(ours.get_weights(), theirs.get_weights(), strict=True):
        np.testing.assert_allclose(found, wanted, atol=1e-6)
