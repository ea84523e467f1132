"""The network of TensorFlow's CIFAR-10 tutorial, after Krizhevsky's cuda-convnet.

RECIPE is a short modern schedule. The tutorial's own is the preset `cifar_cnn_original`.
"""

import math
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras import layers

from trainer import Batch, DataSpec, Task, UsageError, augmentation

RECIPE = {
    "dataset": "cifar10",
    "batch_size": 128,
    "epochs": 15,
    "optimizer": "momentum",
    "nesterov": True,
    "learning_rate": 0.03,
    "lr_schedule": "cosine",
    "warmup_fraction": 0.1,
    "weight_decay": 0.001,
}
CROP = 24


def build(spec: DataSpec, original: bool = False) -> Task:
    """`original` brings the tutorial's initial weights, L2 term and colour distortions."""
    if original not in (True, False):
        raise UsageError(f"--model_args: original={original} must be true or false.")
    shape = spec.input_shape
    if isinstance(shape, dict) or len(shape) not in (2, 3) or not spec.num_classes:
        raise UsageError(
            f"cifar_cnn classifies images, and this data has inputs of shape {shape} and "
            f"{spec.num_classes or 'no'} classes. Try --model=mlp."
        )
    # The tutorial's 24 of 32 pixels; small images keep 24, or all they have.
    size = tuple(max(min(side, CROP), side * CROP // 32) for side in shape[:2])

    def start(deviation: float, bias: float = 0.0, l2: float = 0.0) -> dict[str, Any]:
        if not original:
            return {}
        return {
            "kernel_initializer": keras.initializers.TruncatedNormal(stddev=deviation),
            "bias_initializer": keras.initializers.Constant(bias),
            "kernel_regularizer": keras.regularizers.L2(l2 / 2) if l2 else None,
        }

    inputs = keras.Input((*size, *(shape[2:] or [1])))
    x = Standardize(name="standardize")(inputs)
    x = ConvThenPool(64, 5, padding="same", name="conv1", **start(0.05))(x)
    x = ResponseNorm(name="norm1")(x)
    x = ConvThenRelu(64, 5, padding="same", name="conv2", **start(0.05, 0.1))(x)
    x = ResponseNorm(name="norm2")(x)
    x = layers.MaxPool2D(3, 2, "same", name="pool2")(x)
    x = layers.Flatten(name="flatten")(x)
    x = layers.Dense(384, "relu", name="dense3", **start(0.04, 0.1, l2=0.004))(x)
    x = layers.Dense(192, "relu", name="dense4", **start(0.04, 0.1, l2=0.004))(x)
    logits = layers.Dense(spec.num_classes, name="logits", **start(1 / 192))(x)
    return Cropping(keras.Model(inputs, logits, name="cifar_cnn"), size, distort=original)


class Cropping(Task):
    """Trains on random crops and mirrors, and evaluates on the centre."""

    def __init__(self, model: keras.Model, size: tuple[int, ...], distort: bool) -> None:
        super().__init__(model)
        self.size, self.distort = size, distort

    def prepare(self, inputs: tf.Tensor) -> tf.Tensor:
        images = keras.ops.cast(super().prepare(inputs), keras.config.floatx())
        return images if len(images.shape) == 4 else images[..., None]

    def augment(self, batch: Batch) -> tf.Tensor:
        spare = np.subtract(batch.inputs.shape[1:3], self.size)
        corners = tf.stack([batch.random.integers(int(room) + 1) for room in spare], 1)
        images = augmentation.window(
            batch.inputs, corners, self.size, batch.random.integers(2) == 1
        )
        if self.distort:
            images += batch.random.uniform((1, 1, 1), -63 / 255, 63 / 255)
            means = tf.reduce_mean(images, [1, 2], keepdims=True)
            images = means + (images - means) * batch.random.uniform((1, 1, 1), 0.2, 1.8)
        return images

    def forward(self, batch: Batch) -> tf.Tensor:
        return self.model(self._centre(batch.inputs), training=batch.training)

    def predict(self, inputs: tf.Tensor) -> dict[str, tf.Tensor]:
        return {"logits": self.model(self._centre(inputs), training=False)}

    def _centre(self, images: tf.Tensor) -> tf.Tensor:
        top, left = (np.subtract(images.shape[1:3], self.size) // 2).tolist()
        return images[:, top : top + self.size[0], left : left + self.size[1]]


@keras.saving.register_keras_serializable("trainer")
class Standardize(layers.Layer):
    """Gives each image zero mean and unit variance. A flat image is not blown up."""

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs | {"autocast": False})

    def call(self, images: tf.Tensor) -> tf.Tensor:
        mean, variance = tf.nn.moments(images, [1, 2, 3], keepdims=True)
        least = 1 / (255**2 * images.shape[1:].num_elements())
        return tf.cast(
            (images - mean) * tf.math.rsqrt(tf.maximum(variance, least)), self.compute_dtype
        )

    def as_keras(self, images: keras.KerasTensor) -> keras.KerasTensor:
        centred = images - keras.ops.mean(images, [1, 2, 3], keepdims=True)
        variance = keras.ops.mean(keras.ops.square(centred), [1, 2, 3], keepdims=True)
        least = 1 / (255**2 * math.prod(images.shape[1:]))
        return centred * keras.ops.rsqrt(keras.ops.maximum(variance, least))


@keras.saving.register_keras_serializable("trainer")
class ConvThenRelu(layers.Conv2D):
    """Convolution of stride 1 with SAME padding, bias and ReLU.

    The gradient is written out to keep the bias's part from oneDNN, whose kernel for the filter
    and the bias together costs a CPU 5% of the step.
    """

    def call(self, inputs: tf.Tensor) -> tf.Tensor:
        @tf.custom_gradient
        def convolve(x: tf.Tensor, kernel: tf.Tensor, bias: tf.Tensor) -> tuple[tf.Tensor, Any]:
            y = tf.nn.relu(tf.nn.bias_add(tf.nn.conv2d(x, kernel, 1, "SAME"), bias))

            def backward(dy: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
                d = tf.raw_ops.ReluGrad(gradients=dy, features=y)
                same = {"out_backprop": d, "strides": [1] * 4, "padding": "SAME"}
                return (
                    tf.raw_ops.Conv2DBackpropInput(input_sizes=tf.shape(x), filter=kernel, **same),
                    tf.raw_ops.Conv2DBackpropFilter(input=x, filter_sizes=kernel.shape, **same),
                    tf.reduce_sum(tf.reshape(d, [-1, self.filters]), 0),
                )

            return y, backward

        return convolve(inputs, tf.convert_to_tensor(self.kernel), tf.convert_to_tensor(self.bias))

    def as_keras(self, inputs: keras.KerasTensor) -> keras.KerasTensor:
        plain = layers.Conv2D.from_config(self.get_config() | {"activation": "relu"})
        outputs = plain(inputs)
        plain.set_weights(self.get_weights())
        return outputs


@keras.saving.register_keras_serializable("trainer")
class ConvThenPool(ConvThenRelu):
    """Convolution, bias, ReLU and a 3x3 max pool of stride 2.

    Bias and ReLU commute with the maximum, so they come after it, on a quarter of the values.
    """

    def call(self, inputs: tf.Tensor) -> tf.Tensor:
        pooled = tf.nn.max_pool2d(self.convolution_op(inputs, self.kernel), 3, 2, "SAME")
        return tf.nn.relu(tf.nn.bias_add(pooled, self.bias))

    def as_keras(self, inputs: keras.KerasTensor) -> keras.KerasTensor:
        return layers.MaxPool2D(3, 2, "same", name=f"{self.name}_pool")(super().as_keras(inputs))

    def compute_output_shape(self, shape: Any) -> Any:
        return (shape[0], -(-shape[1] // 2), -(-shape[2] // 2), self.filters)


@keras.saving.register_keras_serializable("trainer")
class ResponseNorm(layers.Layer):
    """`tf.nn.lrn` with radius 4, bias 1, alpha 0.001 / 9 and beta 0.75.

    The sum over neighbouring channels is a product with a banded matrix, which is several times
    faster than the op, and has kernels for every type and device.
    """

    def call(self, inputs: tf.Tensor) -> tf.Tensor:
        band = tf.constant(_band(inputs.shape[-1]), inputs.dtype)

        @tf.custom_gradient
        def normalize(x: tf.Tensor) -> tuple[tf.Tensor, Callable[[tf.Tensor], tf.Tensor]]:
            root = tf.math.rsqrt(1 + (x * x) @ band)
            scale = root * tf.sqrt(root)  # the power -0.75
            y = x * scale
            return y, lambda dy: dy * scale + x * ((dy * y * tf.square(root)) @ (-1.5 * band))

        return tf.reshape(normalize(tf.reshape(inputs, [-1, band.shape[0]])), tf.shape(inputs))

    def as_keras(self, inputs: keras.KerasTensor) -> keras.KerasTensor:
        channels = inputs.shape[-1]
        window = layers.Dense(channels, trainable=False, name=self.name)
        outputs = inputs * keras.ops.power(window(keras.ops.square(inputs)), -0.75)
        window.set_weights([_band(channels), np.ones(channels)])
        return outputs

    def compute_output_shape(self, shape: Any) -> Any:
        return shape


def _band(channels: int) -> np.ndarray:
    channel = np.arange(channels)
    return (abs(channel[:, None] - channel) <= 4) * (0.001 / 9)
