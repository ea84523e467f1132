"""A fast CIFAR network and recipe after Keller Jordan's airbench (2024), on the public interface.

RECIPE is that of the preset `cifar86`, in float32. `cifar90` and `cifar94` are wider and longer.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras import layers

from trainer import Batch, DataSpec, Group, Split, Task, UsageError, augmentation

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
_WHITENING_IMAGES = 5000
_GAIN, _OFFSET = 4.0, -2.0  # centres pixels roughly, before any rounding to half precision


def build(
    spec: DataSpec,
    widths: Sequence[int] = (32, 64, 128),
    activation: str = "relu",
    shift: int = 1,
    bias_rate: float = 90.0,
    tta: bool = False,
) -> Task:
    """`bias_rate` is the biases' rate as a multiple of --learning_rate, which is Muon's. `tta` also
    reports `accuracy_tta`, over six mirrored and shifted views.
    """
    shape = spec.input_shape
    if (
        isinstance(shape, dict)
        or len(shape) != 3
        or min(shape[:2]) <= 2 ** len(widths)
        or not spec.num_classes
    ):
        raise UsageError(
            "cifar_fast classifies images of (height, width, channels), with sides above "
            f"{2 ** len(widths)}, and this data has inputs of shape {shape} and "
            f"{spec.num_classes or 'no'} classes. Try --model=mlp."
        )

    inputs = keras.Input(shape)
    x = layers.Rescaling(_GAIN, _OFFSET, dtype=keras.config.floatx(), name="centre")(inputs)
    x = layers.Conv2D(8 * shape[2], 2, activation=activation, trainable=False, name="whiten")(x)
    for group, width in enumerate(widths, 1):
        for part in "ab":
            x = layers.Conv2D(width, 3, padding="same", use_bias=False, name=f"conv{group}{part}")(
                x
            )
            if part == "a":
                x = layers.MaxPool2D(2, name=f"pool{group}")(x)
            x = FusedBatchNorm(momentum=0.6, epsilon=2e-5, scale=False, name=f"norm{group}{part}")(
                x
            )
            x = layers.Activation(activation, name=f"activation{group}{part}")(x)
    x = layers.Flatten(name="flatten")(layers.MaxPool2D(x.shape[1:3], name="pool")(x))
    unit = keras.initializers.RandomUniform(-math.sqrt(3), math.sqrt(3))
    x = layers.Dense(spec.num_classes, use_bias=False, kernel_initializer=unit, name="head")(x)
    logits = layers.Rescaling(1 / widths[-1], name="logits")(x)
    return Airbench(keras.Model(inputs, logits, name="cifar_fast"), shift, bias_rate, tta)


class Airbench(Task):
    def __init__(self, model: keras.Model, shift: int, bias_rate: float, tta: bool) -> None:
        super().__init__(model)
        self.shift, self.bias_rate, self.tta = shift, bias_rate, tta

    def initialize(self, train: Split) -> None:
        rows = np.unique(np.linspace(0, len(train) - 1, _WHITENING_IMAGES).astype(int))
        images = np.asarray(self.prepare(tf.constant(train.take(rows).inputs)), np.float32)
        self.model.get_layer("whiten").set_weights(whitening(images * _GAIN + _OFFSET))
        for layer in self.model.layers:
            if layer.name.startswith("conv"):
                layer.kernel.assign(identity_start(tuple(layer.kernel.shape)))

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


def whitening(images: np.ndarray) -> list[np.ndarray]:
    """The kernel and bias that decorrelate 2x2 patches: each eigenvector, and its negative."""
    channels = images.shape[-1]
    pixels = images.reshape(-1, channels)[::7].astype(np.float64)
    mean, deviation = pixels.mean(0), np.maximum(pixels.std(0), 1e-6)
    normal = (images - mean.astype(np.float32)) / deviation.astype(np.float32)
    corners = [normal[:, :-1, :-1], normal[:, :-1, 1:], normal[:, 1:, :-1], normal[:, 1:, 1:]]
    covariance = np.zeros((4 * channels, 4 * channels))
    for start in range(0, len(images), 100):
        patches = np.concatenate([corner[start : start + 100] for corner in corners], -1)
        patches = patches.reshape(-1, 4 * channels).astype(np.float64)
        covariance += patches.T @ patches / corners[0][..., 0].size
    values, vectors = np.linalg.eigh(covariance)
    # An eigenvector's sign is the library's whim, and would differ between machines.
    vectors *= np.sign(np.arange(1, len(values) + 1) ** 2 @ vectors)
    filters = (vectors / np.sqrt(values + 0.0005))[:, ::-1]
    kernel = np.concatenate([filters, -filters], 1).reshape(2, 2, channels, -1) / deviation[:, None]
    return [kernel, -np.einsum("hwco,c->o", kernel, mean)]


def identity_start(shape: tuple[int, ...]) -> np.ndarray:
    """A 3x3 kernel whose first filters pass their input through. The rest are small and random."""
    bound, passed = 1 / math.sqrt(math.prod(shape[:3])), np.arange(min(shape[2:]))
    kernel = np.array(keras.initializers.RandomUniform(-bound, bound)(shape))
    kernel[..., passed] = 0
    kernel[1, 1, passed, passed] = 1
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
        ones, offset = tf.ones(self.beta.shape), tf.convert_to_tensor(self.beta)
        kept = [tf.convert_to_tensor(v) for v in (self.moving_mean, self.moving_variance)]
        outputs, mean, variance = tf.compat.v1.nn.fused_batch_norm(
            inputs,
            ones,
            offset,
            *([] if training else kept),
            epsilon=self.epsilon,
            is_training=bool(training),
        )
        if training:
            count = inputs.shape[:3].num_elements()
            variance *= max(count - 1, 1) / count  # the kernel's is unbiased, and Keras's is not
            self.moving_mean.assign(kept[0] * self.momentum + mean * (1 - self.momentum))
            self.moving_variance.assign(kept[1] * self.momentum + variance * (1 - self.momentum))
        return outputs

    def as_keras(self, inputs: Any) -> Any:
        """The stock layer, for a `.keras` file that loads without this module."""
        plain = layers.BatchNormalization.from_config(self.get_config())
        outputs = plain(inputs)
        plain.set_weights(self.get_weights())
        return outputs
