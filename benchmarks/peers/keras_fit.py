"""Keras's `fit` and ours in its place, and a stock MirroredStrategy loop, on the stock layers."""

import time
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf
from keras import layers

from benchmarks.peers import serving, vision_keras
from benchmarks.peers.serving import BATCH, Run

_STEPS_PER_EXECUTION = {"mlp": 100, "cifar_cnn": 4, "resnet18": 2, "unet": 2}


def network(model: str) -> keras.Model:
    if model in vision_keras.NETWORKS:
        return vision_keras.NETWORKS[model]()
    if model == "mlp":
        return keras.Sequential([keras.Input((784,)), layers.Dense(128, "relu"), layers.Dense(10)])

    def norm() -> keras.Layer:
        return layers.Lambda(
            lambda x: tf.nn.lrn(x, serving.LRN_RADIUS, 1, serving.LRN_ALPHA, serving.LRN_BETA)
        )

    return keras.Sequential(
        [
            keras.Input((24, 24, 3)),
            layers.Conv2D(64, 5, padding="same", activation="relu"),
            layers.MaxPool2D(3, 2, "same"),
            norm(),
            layers.Conv2D(64, 5, padding="same", activation="relu"),
            norm(),
            layers.MaxPool2D(3, 2, "same"),
            layers.Flatten(),
            layers.Dense(384, "relu"),
            layers.Dense(192, "relu"),
            layers.Dense(10),
        ]
    )


class Clock(keras.callbacks.Callback):
    """Times the epoch, and so leaves out what `fit` does before it."""

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self.started = time.perf_counter()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self.seconds = time.perf_counter() - self.started


def _compiled(made: keras.Model, **options: Any) -> keras.Model:
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    made.compile(
        keras.optimizers.SGD(serving.RATE, serving.MOMENTUM), loss, metrics=["accuracy"], **options
    )
    return made


def _batches(model: str) -> tf.data.Dataset:
    """Batched once and cached, so that nothing is shuffled or copied in a step."""
    batches = (
        tf.data.Dataset.from_tensor_slices(serving.floats(model))
        .batch(BATCH[model], drop_remainder=True)
        .cache()
    )
    for _ in batches:
        pass
    return batches.repeat().prefetch(tf.data.AUTOTUNE)


def default(model: str, fit: Callable[..., Any] = keras.Model.fit) -> Run:
    made, (inputs, labels), clock = _compiled(network(model)), serving.floats(model), Clock()

    def run(steps: int) -> float:
        done = min(steps, len(labels) // BATCH[model])
        rows = done * BATCH[model]
        fit(made, inputs[:rows], labels[:rows], BATCH[model], verbose=0, callbacks=[clock])
        return clock.seconds * steps / done

    return run


def on_batch(model: str, wrap: Callable[[keras.Model], Any] = lambda made: made) -> Run:
    trained = wrap(_compiled(network(model)))
    batch = [array[: BATCH[model]] for array in serving.floats(model)]
    return lambda steps: [trained.train_on_batch(*batch) for _ in range(steps)]


def tuned(model: str, xla: bool, made: keras.Model | None = None) -> Run:
    # XLA's convolutions crawl inside a loop on a CPU, so there each execution is one step.
    each = 1 if xla and model != "mlp" else _STEPS_PER_EXECUTION[model]
    made = _compiled(made or network(model), jit_compile=xla, steps_per_execution=each)
    batches, clock = _batches(model), Clock()

    def run(steps: int) -> float:
        done = -(-steps // each) * each
        made.fit(batches, steps_per_epoch=done, shuffle=False, verbose=0, callbacks=[clock])
        return clock.seconds * steps / done

    return run


def mirrored(model: str) -> Run:
    strategy = tf.distribute.MirroredStrategy(
        ["CPU:0", "CPU:1"], tf.distribute.ReductionToOneDevice()
    )
    with strategy.scope():
        made, optimizer = network(model), keras.optimizers.SGD(serving.RATE, serving.MOMENTUM)
        optimizer.build(made.trainable_variables)
    batches = iter(strategy.experimental_distribute_dataset(_batches(model)))

    def on_replica(inputs: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
        with tf.GradientTape() as tape:
            losses = tf.nn.sparse_softmax_cross_entropy_with_logits(
                labels, made(inputs, training=True)
            )
            loss = tf.nn.compute_average_loss(losses)
        optimizer.apply(tape.gradient(loss, made.trainable_variables), made.trainable_variables)
        return loss

    @tf.function
    def loop(steps: tf.Tensor) -> tf.Tensor:
        loss = 0.0
        for _ in tf.range(steps):
            loss = strategy.reduce("sum", strategy.run(on_replica, next(batches)), None)
        return loss

    return lambda steps: loop(tf.constant(steps)).numpy().shape
