"""A fast CIFAR network and recipe after Keller Jordan's airbench (2024), on the public interface.

The preset `cifar94` has airbench's size. `cifar86` and `cifar90` use a leaner form, made for CPUs.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras import layers

from trainer import Batch, DataSpec, Group, Split, Task, UsageError, augmentation
from trainer.kernels import batch_norm

RECIPE = {
    "dataset": "cifar10",
    "batch_size": 256,
    "epochs": 2.5,
    "optimizer": "momentum",
    "momentum": 0.85,
    "nesterov": True,
    "learning_rate": 0.15,
    "lr_schedule": "linear",
    "weight_decay": 0.0000377,
    "label_smoothing": 0.2,
}
_WHITENING_IMAGES = {2: 5000, 3: 1000}  # by the side of a patch, as larger ones take longer
_BRANCH = "conv_branch"
_GAIN, _OFFSET = 4.0, -2.0  # centres pixels roughly, before any rounding to half precision


def build(
    spec: DataSpec,
    widths: Sequence[int] = (32, 64, 128),
    activation: str = "relu",
    shift: int = 1,
    bias_rate: float = 90.0,
    tta: bool = False,
    lean: bool = False,
) -> Task:
    """`bias_rate` is the biases' rate as a multiple of --learning_rate, which is Muon's. `tta` also
    reports `accuracy_tta`, over six mirrored and shifted views. `lean` takes less than half the
    arithmetic at the same widths.
    """
    _check_arguments(widths, activation, shift, bias_rate, tta, lean)
    shape = spec.input_shape
    too_small = 2 ** (len(widths) + 1) - 1 if lean else 2 ** len(widths)
    if (
        isinstance(shape, dict)
        or len(shape) != 3
        or min(shape[:2]) <= too_small
        or not spec.num_classes
    ):
        raise UsageError(
            "cifar_fast classifies images of (height, width, channels), with sides above "
            f"{too_small}, and this data has inputs of shape {shape} and "
            f"{spec.num_classes or 'no'} classes. Try --model=mlp."
        )

    inputs = keras.Input(shape)
    x = layers.Rescaling(_GAIN, _OFFSET, dtype=keras.config.floatx(), name="centre")(inputs)
    x = (_lean_body if lean else _airbench_body)(x, widths, activation)
    x = layers.Flatten(name="flatten")(layers.MaxPool2D(x.shape[1:3], name="pool")(x))
    unit = keras.initializers.RandomUniform(-math.sqrt(3), math.sqrt(3))
    x = layers.Dense(spec.num_classes, use_bias=False, kernel_initializer=unit, name="head")(x)
    logits = layers.Rescaling(1 / widths[-1], name="logits")(x)
    return Airbench(keras.Model(inputs, logits, name="cifar_fast"), shift, bias_rate, tta)


def _airbench_body(x: Any, widths: Sequence[int], activation: str) -> Any:
    x = layers.Conv2D(8 * x.shape[3], 2, activation=activation, trainable=False, name="whiten")(x)
    for group, width in enumerate(widths, 1):
        x = layers.Conv2D(width, 3, padding="same", use_bias=False, name=f"conv{group}a")(x)
        x = _activated(layers.MaxPool2D(2, name=f"pool{group}")(x), f"{group}a", activation, 0.6)
        x = layers.Conv2D(width, 3, padding="same", use_bias=False, name=f"conv{group}b")(x)
        x = _activated(x, f"{group}b", activation, 0.6)
    return x


def _lean_body(x: Any, widths: Sequence[int], activation: str) -> Any:
    """A pool drops three quarters of what a convolution computes, so those before one are small."""
    filters = 2 * min(9 * x.shape[3], 16)
    x = layers.Conv2D(filters, 3, activation="relu", trainable=False, name="whiten")(x)
    for group, width in enumerate(widths, 1):
        x = layers.Conv2D(width, min(group, 2), use_bias=False, name=f"conv{group}a")(x)
        x = _activated(layers.MaxPool2D(2, name=f"pool{group}")(x), f"{group}a", activation, 0.8)
        if group > 1:
            x = layers.Conv2D(width, 3, padding="same", use_bias=False, name=f"conv{group}b")(x)
            x = _activated(x, f"{group}b", activation, 0.8)
    branch = layers.Conv2D(widths[-1], 3, padding="same", use_bias=False, name=_BRANCH)(x)
    return layers.Add(name="residual")([_activated(branch, "_branch", activation, 0.8), x])


def _activated(x: Any, suffix: str, activation: str, momentum: float) -> Any:
    x = FusedBatchNorm(momentum=momentum, epsilon=2e-5, scale=False, name=f"norm{suffix}")(x)
    return layers.Activation(activation, name=f"activation{suffix}")(x)


def _check_arguments(
    widths: Any, activation: Any, shift: Any, bias_rate: Any, tta: Any, lean: Any
) -> None:
    are_widths = isinstance(widths, list | tuple) and len(widths) > 0
    are_widths = are_widths and all(type(each) is int and 0 < each <= 1 << 14 for each in widths)
    try:
        is_known = activation is None or callable(keras.activations.get(str(activation)))
    except ValueError:
        is_known = False
    is_rate = type(bias_rate) in (int, float) and 0 <= bias_rate <= 1e9
    for name, value, valid, rule in (
        ("widths", widths, are_widths, "a list of whole numbers up to 16,384, as in (32,64,128)"),
        ("activation", activation, is_known, "a Keras activation's name, such as relu or gelu"),
        ("shift", shift, type(shift) is int and 0 <= shift <= 1024, "a whole number up to 1,024"),
        ("bias_rate", bias_rate, is_rate, "a number from 0 to 1e9"),
        ("tta", tta, tta in (True, False), "true or false"),
        ("lean", lean, lean in (True, False), "true or false"),
    ):
        if not valid:
            raise UsageError(f"--model_args: {name}={value} must be {rule}.")


class Airbench(Task):
    def __init__(self, model: keras.Model, shift: int, bias_rate: float, tta: bool) -> None:
        super().__init__(model)
        self.shift, self.bias_rate, self.tta = shift, bias_rate, tta

    def initialize(self, train: Split) -> None:
        whiten = self.model.get_layer("whiten")
        side, kept = whiten.kernel_size[0], whiten.filters // 2
        rows = np.unique(np.linspace(0, len(train) - 1, _WHITENING_IMAGES[side]).astype(int))
        images = np.asarray(self.prepare(tf.constant(train.take(rows).inputs)), np.float32)
        whiten.set_weights(whitening(images * _GAIN + _OFFSET, side, kept))
        for layer in self.model.layers:
            if layer.name.startswith("conv"):
                start = random_start if layer.name == _BRANCH else identity_start
                layer.kernel.assign(start(tuple(layer.kernel.shape)))

    def groups(self) -> list[Group]:
        head = 0.67 / 0.053  # airbench's rate for the head over that for the biases
        return [
            Group("conv*", Muon, decay_scale=0),
            Group("head", rate_scale=self.bias_rate * head, decay_scale=1 / head),
            Group("norm*", rate_scale=self.bias_rate),
        ]

    def augment(self, batch: Batch) -> tf.Tensor:
        # Each image alternates with its mirror, so two epochs show both, which chance would not.
        mirrored = (batch.ids + batch.epochs) % 2 == 1
        corners = batch.random.integers(2 * self.shift + 1, (2,)) - self.shift
        return augmentation.window(batch.inputs, corners, batch.inputs.shape[1:3], mirrored)

    def metrics(self, batch: Batch, outputs: tf.Tensor) -> Mapping[str, tf.Tensor]:
        found = dict(super().metrics(batch, outputs))
        if self.tta and not batch.training:
            found["accuracy_tta"] = super().metrics(batch, self._over_views(batch, outputs))[
                "accuracy"
            ]
        return found

    def _over_views(self, batch: Batch, plain: tf.Tensor) -> tf.Tensor:
        """The image and its mirror count 1/4 each; two diagonal shifts and their mirrors, 1/8."""
        images, total = batch.inputs, plain / 4
        for shift, mirrored in [(0, True), (-1, False), (-1, True), (1, False), (1, True)]:
            corners = tf.fill([images.shape[0], 2], np.int64(shift))
            view = augmentation.window(
                images, corners, images.shape[1:3], tf.fill(images.shape[:1], mirrored)
            )
            total += tf.cast(self.model(view, training=False), plain.dtype) / (8 if shift else 4)
        return total


def whitening(images: np.ndarray, side: int = 2, kept: int | None = None) -> list[np.ndarray]:
    """The kernel and bias that decorrelate patches: each leading eigenvector, and its negative."""
    channels = images.shape[-1]
    pixels = images.reshape(-1, channels)[::7].astype(np.float64)
    mean, deviation = pixels.mean(0), np.maximum(pixels.std(0), 1e-6)
    normal = (images - mean.astype(np.float32)) / deviation.astype(np.float32)
    height, width = images.shape[1] - side + 1, images.shape[2] - side + 1
    corners = [normal[:, y : y + height, x : x + width] for y in range(side) for x in range(side)]
    covariance = np.zeros((side * side * channels,) * 2)
    for start in range(0, len(images), 100):
        patches = np.concatenate([corner[start : start + 100] for corner in corners], -1)
        patches = patches.reshape(-1, len(covariance)).astype(np.float64)
        covariance += patches.T @ patches / corners[0][..., 0].size
    values, vectors = np.linalg.eigh(covariance)
    # An eigenvector's sign is the library's whim, and would differ between machines.
    vectors *= np.sign(np.arange(1, len(values) + 1) ** 2 @ vectors)
    filters = (vectors / np.sqrt(values + 0.0005))[:, ::-1][:, :kept]
    kernel = np.concatenate([filters, -filters], 1).reshape(side, side, channels, -1)
    kernel = kernel / deviation[:, None]
    return [kernel, -np.einsum("hwco,c->o", kernel, mean)]


def random_start(shape: tuple[int, ...]) -> np.ndarray:
    bound = 1 / math.sqrt(math.prod(shape[:3]))
    return np.array(keras.initializers.RandomUniform(-bound, bound)(shape))


def identity_start(shape: tuple[int, ...]) -> np.ndarray:
    """A kernel whose first filters pass their input through. The rest are small and random."""
    kernel, passed, centre = random_start(shape), np.arange(min(shape[2:])), (shape[0] - 1) // 2
    kernel[..., passed] = 0
    kernel[centre, centre, passed, passed] = 1
    return kernel


class Muon(keras.optimizers.Optimizer):
    """Nesterov momentum, orthogonalised, on filters that are held at unit norm on average."""

    momentum = 0.6

    def build(self, variables: list[keras.Variable]) -> None:
        super().build(variables)
        self.velocities = self.add_optimizer_variables(variables, "velocity")

    def update_step(self, gradient: tf.Tensor, variable: tf.Variable, learning_rate: Any) -> None:
        stored = self.velocities[self._get_variable_index(variable)]
        velocity = self.momentum * stored.value + gradient
        self.assign(stored, velocity)
        filters = variable.shape[-1]
        update = orthogonalized(tf.reshape(gradient + self.momentum * velocity, [-1, filters]))
        rescaled = variable * (math.sqrt(filters) * tf.math.rsqrt(2 * tf.nn.l2_loss(variable)))
        self.assign(variable, rescaled - learning_rate * tf.reshape(update, variable.shape))


def orthogonalized(matrix: tf.Tensor) -> tf.Tensor:
    """Three Newton-Schulz steps, which push the singular values towards 1."""
    x = matrix / (tf.sqrt(2 * tf.nn.l2_loss(matrix)) + 1e-7)
    x = tf.cast(x, tf.bfloat16) if keras.config.dtype_policy().name == "mixed_bfloat16" else x
    for _ in range(3):
        gram = tf.matmul(x, x, transpose_a=True)
        x = 3.4445 * x + x @ (-4.7750 * gram + 2.0315 * (gram @ gram))
    return tf.cast(x, matrix.dtype)


@keras.saving.register_keras_serializable("trainer")
class FusedBatchNorm(layers.BatchNormalization):
    """Keras's layer, with no scale, through TensorFlow's single kernel in place of a dozen ops."""

    def call(self, inputs: tf.Tensor, training: bool | None = None, mask: Any = None) -> tf.Tensor:
        if inputs.dtype == tf.float64 or self.synchronized:  # the kernel can do neither
            return super().call(inputs, training, mask)
        if training:
            return batch_norm.in_training(self, inputs)
        kept = map(tf.convert_to_tensor, (self.beta, self.moving_mean, self.moving_variance))
        return tf.compat.v1.nn.fused_batch_norm(
            inputs, tf.ones(self.beta.shape), *kept, epsilon=self.epsilon, is_training=False
        )[0]

    def as_keras(self, inputs: Any) -> Any:
        """The stock layer, for a `.keras` file that loads without this module."""
        plain = layers.BatchNormalization.from_config(self.get_config())
        outputs = plain(inputs)
        plain.set_weights(self.get_weights())
        return outputs
