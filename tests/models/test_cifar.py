import keras
import numpy as np
import pytest
import tensorflow as tf
from trainer.models import cifar_cnn, cifar_fast

from benchmarks.peers import keras_fit
from tests.support import largest_difference, toy, trained_weights
from trainer import Config, DataSpec, UsageError
from trainer.assembly.experiment import open_experiment

CIFAR = DataSpec((32, 32, 3), 10, "uint8")
RANDOM = np.random.default_rng(0)


def outputs_and_gradients(model, inputs):
    with tf.GradientTape() as tape:
        outputs = model(inputs, training=True)
        loss = tf.reduce_sum(tf.sin(outputs))
    return [outputs, *tape.gradient(loss, model.trainable_variables)]


def test_cifar_cnn_is_the_tutorial_network_in_value_and_gradient():
    ours, stock = cifar_cnn.build(CIFAR).model, keras_fit.network("cifar_cnn")
    assert ours.count_params() == 1_068_298
    # Large first filters, or the response norm would be near the identity.
    weights = [
        w * 200 if w.shape == (5, 5, 3, 64) else w + RANDOM.normal(0, 0.01, w.shape)
        for w in ours.get_weights()
    ]
    ours.set_weights(weights), stock.set_weights(weights)
    images = RANDOM.random((3, 24, 24, 3), "float32")
    standard = tf.image.per_image_standardization(images * 255)
    for left, right in zip(
        outputs_and_gradients(ours, images), outputs_and_gradients(stock, standard), strict=True
    ):
        np.testing.assert_allclose(left, right, atol=1e-3 * np.abs(right).max())


def test_the_original_recipe_has_its_l2_term():
    model = cifar_cnn.build(CIFAR, original=True).model
    squares = sum(
        np.square(model.get_layer(name).kernel).sum(dtype=float) for name in ("dense3", "dense4")
    )
    assert float(sum(model.losses)) == pytest.approx(0.004 * squares / 2, rel=1e-4)


def test_cifar_fast_has_airbench_s_size():
    model = cifar_fast.build(CIFAR, widths=(64, 256, 256)).model
    assert sum(np.prod(variable.shape) for variable in model.trainable_variables) == 1_971_328


def test_the_lean_form_takes_any_images_that_its_pools_leave_a_pixel_of():
    for channels in (1, 3):
        model = cifar_fast.build(DataSpec((16, 17, channels), 5, "uint8"), lean=True).model
        assert model(np.zeros((2, 16, 17, channels), "float32")).shape == (2, 5)
    with pytest.raises(UsageError, match="sides above 15"):
        cifar_fast.build(DataSpec((15, 32, 3), 5, "uint8"), lean=True)


@pytest.mark.parametrize(("side", "kept"), [(2, 12), (3, 16)])
def test_whitening_decorrelates_patches(side, kept):
    images = np.cumsum(RANDOM.normal(size=(300, 6, 6, 3)), axis=3).astype("float32") + 5
    kernel, bias = cifar_fast.whitening(images, side, kept)
    outputs = np.reshape(
        tf.nn.conv2d(images, kernel.astype("float32"), 1, "VALID") + bias, (-1, 2 * kept)
    )
    np.testing.assert_allclose(np.cov(outputs[:, :kept].T), np.eye(kept), atol=0.02)
    np.testing.assert_allclose(outputs[:, kept:], -outputs[:, :kept], atol=1e-4)


@pytest.mark.parametrize("side", [1, 2, 3])
def test_the_first_filters_start_as_the_identity(side):
    images = RANDOM.random((2, 5, 5, 4), "float32")
    outputs = tf.nn.conv2d(images, cifar_fast.identity_start((side, side, 4, 6)), 1, "SAME")
    np.testing.assert_allclose(outputs[..., :4], images, atol=1e-6)


def test_newton_schulz_is_its_polynomial_on_the_singular_values():
    matrix = RANDOM.normal(size=(30, 7))
    left, values, right = np.linalg.svd(matrix, full_matrices=False)
    values /= np.linalg.norm(matrix) + 1e-7
    for _ in range(3):
        values = 3.4445 * values - 4.7750 * values**3 + 2.0315 * values**5
    np.testing.assert_allclose(
        cifar_fast.orthogonalized(tf.constant(matrix)), left * values @ right, atol=1e-10
    )


def test_the_fused_batch_norm_is_keras_s():
    options, images = (
        {"momentum": 0.6, "epsilon": 2e-5, "scale": False},
        RANDOM.normal(2, 3, (2, 3, 3, 4)).astype("float32"),
    )
    layers = cifar_fast.FusedBatchNorm(**options), keras.layers.BatchNormalization(**options)
    results = [
        [*outputs_and_gradients(layer, images), *layer.get_weights(), layer(images)]
        for layer in layers
    ]
    for left, right in zip(*results, strict=True):
        np.testing.assert_allclose(left, right, atol=1e-5)


@pytest.mark.parametrize("lean", [False, True])
@pytest.mark.slow
def test_cifar_fast_keeps_the_promise_and_reports_both_accuracies(lean):
    flags = toy(data="image_data", dataset_args="side=12", steps=3, precision="float64") | {
        "model": "cifar_fast",
        "model_args": f"widths=(4,6),tta=true,lean={lean}",
    }
    with open_experiment(Config(**flags, towers=2, strategy="replicated")) as experiment:
        experiment.advance(3)
        assert experiment.evaluate()["test"].keys() == {
            "examples",
            "loss",
            "accuracy",
            "accuracy_tta",
        }
        weights = experiment.network.values()
    assert largest_difference(weights, trained_weights(**flags, grad_accum=2)) < 1e-9
