"""A hand-written TensorFlow loop on our own layers: the least that the same training can cost.

It has no records, metrics, schedule, finiteness check or resumable order.
"""

import importlib

import keras
import tensorflow as tf

from benchmarks.peers import serving
from benchmarks.peers.serving import BATCH, Run
from trainer import DataSpec, augmentation


def our_network(model: str) -> keras.Model:
    shape = (28, 28, 1) if model == "mlp" else (32, 32, 3)
    made = importlib.import_module(f"trainer.models.{model}").build(DataSpec(shape, 10, "uint8"))
    return getattr(made, "model", made)


def loop(model: str) -> Run:
    images, labels = map(tf.Variable, serving.pixels(model))
    made, batch = our_network(model), BATCH[model]
    weights = [variable.value for variable in made.trainable_variables]
    velocities = [tf.Variable(tf.zeros_like(weight)) for weight in weights]
    order = tf.Variable(
        tf.reshape(
            tf.random.shuffle(tf.range(len(labels.numpy()) // batch * batch, dtype=tf.int64)),
            [-1, batch],
        )
    )

    def step(number: tf.Tensor) -> None:
        rows = tf.gather(order, number % order.shape[0])
        inputs = tf.cast(tf.gather(images, rows), tf.float32) / 255
        if model == "cifar_cnn":
            draws = tf.random.uniform([batch, 3], 0, 9, tf.int64)
            inputs = augmentation.window(inputs, draws[:, :2], (24, 24), draws[:, 2] % 2 == 0)
        with tf.GradientTape() as tape:
            losses = tf.nn.sparse_softmax_cross_entropy_with_logits(
                tf.gather(labels, rows), made(inputs, training=True)
            )
            loss = tf.reduce_mean(losses)
        for weight, velocity, gradient in zip(
            weights, velocities, tape.gradient(loss, weights), strict=True
        ):
            tf.raw_ops.ResourceApplyMomentum(
                var=weight.handle,
                accum=velocity.handle,
                lr=serving.RATE,
                grad=gradient,
                momentum=serving.MOMENTUM,
            )

    @tf.function(jit_compile=model == "mlp")
    def run(steps: tf.Tensor) -> tf.Tensor:
        for number in tf.range(steps):
            step(number)
        return weights[-1].read_value()

    return lambda steps: run(tf.constant(steps)).numpy().shape
