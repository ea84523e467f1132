"""A Wasserstein GAN with a gradient penalty: two phases, and a gradient of a gradient.

For all of Fashion-MNIST, add `--dataset=fashion_mnist --data_dir=DIR`. Debian's package
dataset-fashion-mnist has the files. benchmarks/research.py scores the run.

python -m trainer --model=examples/wgan_gp.py:build
"""

import math

import keras
import numpy as np
import tensorflow as tf
from keras import layers

from trainer import Batch, DataSpec, Phase, Task

RECIPE = {
    "dataset": "fashion_sample",
    "batch_size": 64,
    "steps": 15000,
    "learning_rate": 0.001,
    "lr_schedule": "linear",
    "adam_beta_1": 0.5,
    "adam_beta_2": 0.9,
}


def build(spec: DataSpec, code: int = 32, width: int = 128, penalty: float = 10.0) -> Task:
    generator = [
        keras.Input((code,)),
        layers.Dense(width, "relu", name="hidden1"),
        layers.Dense(2 * width, "relu", name="hidden2"),
        layers.Dense(math.prod(spec.input_shape), "sigmoid", name="pixels"),
        layers.Reshape(spec.input_shape),
    ]
    critic = [
        keras.Input(spec.input_shape),
        layers.Flatten(),
        layers.Dense(width, "leaky_relu", name="hidden1"),
        layers.Dense(width, "leaky_relu", name="hidden2"),
        layers.Dense(1, use_bias=False, name="score"),  # a bias would cancel in the loss
    ]
    return WassersteinGan(
        keras.Sequential(generator, name="generator"),
        keras.Sequential(critic, name="critic"),
        penalty,
    )


class WassersteinGan(Task):
    def __init__(self, generator: keras.Model, critic: keras.Model, penalty: float) -> None:
        super().__init__(keras.Sequential([generator, critic], name="gan"))
        self.generator, self.critic, self.penalty = generator, critic, penalty

    def phases(self) -> list[Phase]:
        """Five updates of the critic, each on new images, and then one of the generator."""
        return [
            Phase("critic", self.critic_loss, self.critic),
            Phase("generator", self.generator_loss, self.generator, every=5),
        ]

    def critic_loss(self, batch: Batch) -> dict[str, tf.Tensor]:
        real, fake = batch.inputs, self.fakes(batch)
        between = real + batch.random.uniform((1, 1, 1)) * (fake - real)
        with tf.GradientTape() as tape:
            tape.watch(between)
            scores = self.scores(between)
        slope = tf.sqrt(tf.reduce_sum(tape.gradient(scores, between) ** 2, [1, 2, 3]))
        distance = self.scores(real) - self.scores(fake)
        loss = self.penalty * (slope - 1) ** 2 - distance
        return {"loss": loss, "distance": distance, "slope": slope}

    def generator_loss(self, batch: Batch) -> tf.Tensor:
        return -self.scores(self.fakes(batch))

    def fakes(self, batch: Batch) -> tf.Tensor:
        codes = batch.random.normal(self.generator.input_shape[1:])
        return tf.cast(self.generator(codes, training=batch.training), batch.inputs.dtype)

    def scores(self, images: tf.Tensor) -> tf.Tensor:
        return keras.ops.cast(self.critic(images)[:, 0], images.dtype)

    def predict(self, inputs: tf.Tensor) -> dict[str, tf.Tensor]:
        return {"score": self.scores(inputs)}

    def figures(self) -> dict[str, np.ndarray]:
        codes = np.random.default_rng(0).normal(size=(4 * 16, self.generator.input_shape[1]))
        images = np.asarray(self.generator(codes), np.float32)
        return {"Samples": np.vstack([np.hstack([*row]) for row in np.split(images, 4)]).squeeze()}
