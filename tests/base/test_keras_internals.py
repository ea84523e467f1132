"""Each private part of Keras's masks, losses and metrics that we use."""

import sys

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

from trainer.base import keras_internals, patches


class AddsLoss(keras.Layer):
    def call(self, inputs):
        self.add_loss(keras.ops.sum(inputs))
        return inputs


def small():
    return keras.Sequential([keras.Input((2,)), AddsLoss(name="adds")])


def test_a_mask_is_read_from_a_layer_s_output_and_reaches_the_next_layer():
    mask = keras_internals.mask_of(layers.Masking()(tf.constant([[[1.0], [0.0]]])))
    assert mask.numpy().tolist() == [[True, False]]
    values = tf.constant([[[3.0], [5.0]]])
    assert keras_internals.mask_of(values) is None
    keras_internals.set_mask(values, mask)
    assert layers.GlobalAveragePooling1D()(values).numpy().item() == 3


def test_what_compile_was_given_is_known_before_any_update():
    model, plain, weighted = small(), keras.metrics.AUC(), keras.metrics.Recall()
    for _ in range(2):
        assert keras_internals.compiled_loss(model) is None
        assert not keras_internals.has_compiled_metrics(model)
        assert keras_internals.compiled_metrics(model) == []
        model.compile()
    model.compile(loss="mse", metrics={"adds": ["mae", plain]}, weighted_metrics=[weighted])
    assert keras_internals.compiled_loss(model) == "mse"
    assert keras_internals.has_compiled_metrics(model)
    assert keras_internals.compiled_metrics(model) == [plain, weighted]


def test_compute_loss_is_told_of_training_only_if_it_asks():
    class Old(keras.Model):
        def compute_loss(self, x, y, y_pred, sample_weight):
            return x, y, y_pred, sample_weight

    class New(keras.Model):
        def compute_loss(self, x, y, y_pred, sample_weight, training=True):
            return training

    assert keras_internals.compute_loss(Old(), 1, 2, 3, 4, False) == (1, 2, 3, 4)
    assert keras_internals.compute_loss(New(), 1, 2, 3, 4, False) is False


def test_regularisation_losses_are_told_from_added_ones():
    dense = layers.Dense(1, kernel_initializer="ones", kernel_regularizer=keras.regularizers.L1(2))
    model = keras.Sequential([keras.Input((2,)), AddsLoss(), dense])
    model(tf.ones((3, 2)))
    assert sorted(map(float, model.losses)) == [4, 6]
    assert list(map(float, keras_internals.regularisation_losses(model))) == [4]


def test_the_total_weight_leaves_out_what_is_masked():
    weights, mask = tf.constant([1.0, 2.0, 4.0]), tf.constant([True, False, True])
    totals = [
        float(keras_internals.total_weight(*given, "float32"))
        for given in ((weights, mask), (weights, None), (None, mask))
    ]
    assert totals == [5, 7, 2]


def test_a_loss_s_reduction_can_be_wrapped():
    loss, seen = keras.losses.MeanAbsoluteError("sum"), []
    given = tf.zeros((2, 1)), tf.constant([[1.0], [3.0]]), tf.constant([2.0, 1.0])
    with keras_internals.loss_reduction_wrapped(lambda *args: seen.extend(args) or -args[0]):
        assert float(loss(*given)) == -5
    _, values, weights, mask, reduction = seen
    np.testing.assert_array_equal([values, weights], [[1, 3], [2, 1]])
    assert (mask, reduction, float(loss(*given))) == (None, "sum", 5)


def test_no_module_of_keras_keeps_the_reduction_unwrapped():
    def holders():
        modules = (m for name, m in sys.modules.copy().items() if name.startswith("keras."))
        return {vars(module).get("reduce_weighted_values") for module in modules} - {None}

    before = holders()
    with keras_internals.loss_reduction_wrapped(print):
        assert before and not before & holders()


def test_added_losses_can_be_mapped():
    model = small()
    with keras_internals.added_losses_mapped(lambda layer, term: term * len(layer.name)):
        model(tf.ones((1, 2)))
    assert list(map(float, model.losses)) == [8]
    model(tf.ones((1, 2)))
    assert list(map(float, model.losses)) == [2]


@pytest.mark.parametrize("calls", [1, 2])
def test_added_losses_outlive_a_second_call(calls):
    model = small()
    model(tf.zeros((1, 2)))
    with keras.StatelessScope(collect_losses=True):
        with keras_internals.added_losses_kept(model):
            for _ in range(calls):
                model(tf.ones((1, 2)))
        assert list(map(float, model.losses)) == [2] * calls


def test_a_batch_norm_s_moments_can_be_replaced():
    layer, inputs = layers.BatchNormalization(epsilon=0.0), tf.constant([[1.0], [5.0]])
    with keras_internals.batch_moments_replaced(layer, lambda x, mask: (x[0], tf.ones(1) * 16)):
        np.testing.assert_allclose(layer(inputs, training=True), [[0], [1]], atol=1e-6)
    np.testing.assert_allclose(layer(inputs, training=True), [[-1], [1]], atol=1e-6)


def test_a_metric_makes_real_variables_inside_a_trace_and_a_stateless_scope():
    metric, made = keras.metrics.F1Score(), []

    def update():
        with keras.StatelessScope(), keras_internals.metric_variables_made_eagerly(made.append):
            metric.update_state(tf.eye(2), tf.eye(2))

    tf.function(update, autograph=False)()
    assert made and list(map(id, made)) == list(map(id, metric.variables))
    assert not any(variable.numpy().any() for variable in made)


def test_a_model_can_forget_its_loss_and_metrics():
    class Own(keras.Sequential):
        def compute_loss(self, *args, **kwargs):
            return 7.0

    model, x = Own([keras.Input((2,)), AddsLoss()]), tf.ones((1, 2))
    model.compile(loss="mse", metrics=["mae"])
    keras_internals.forget_loss_and_metrics(model)
    assert not model.compiled and not keras_internals.has_compiled_metrics(model)
    assert keras_internals.compute_loss(model, x, 3 * x, model(x), None, True) == 2


def test_the_layers_inside_a_layer_are_listed_once_at_any_depth():
    shared = layers.Dense(2)
    inner = keras.Sequential([shared])
    outer = keras.Sequential([inner, shared])
    assert sorted(map(id, keras_internals.layers_in(outer))) == sorted(
        map(id, [outer, inner, shared])
    )


def test_a_jax_layer_s_seed_can_be_mapped():
    layer = layers.JaxLayer.__new__(layers.JaxLayer)  # its `__init__` imports JAX
    vars(layer)["seed_generator"] = keras.random.SeedGenerator(3)
    with patches.JAX_SEED.wrapped(lambda seed_of, layer: seed_of(layer) + 1):
        assert layer._get_call_rng(training=True).numpy().tolist() == [4, 1]
