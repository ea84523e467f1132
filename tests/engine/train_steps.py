"""Models with a `train_step` of their own, of the kinds that Keras's users write."""

import keras
import numpy as np
import tensorflow as tf
from keras import layers, ops, optimizers

from tests.engine.keras_models import seeded

_RANDOM = np.random.default_rng(0)
X, Y = _RANDOM.normal(size=(13, 4)), _RANDOM.normal(size=(13, 1))


def dense(name, *widths, inputs=4):
    made = [layers.Dense(width, "tanh", name=f"d{n}") for n, width in enumerate(widths)]
    return keras.Sequential([keras.Input((inputs,)), *made], name=name)


class Regressor(keras.Model):
    def __init__(self, optimizer, metrics=None):
        super().__init__(name="regressor")
        self.net = dense("net", 5, 4, 1)
        self.compile(optimizer, "mse", metrics=metrics, jit_compile=False)

    def call(self, x):
        return self.net(x)

    def gradients(self, x, y):
        with tf.GradientTape() as tape:
            loss = ops.sqrt(ops.sum((self(x) - y) ** 2))  # which mixes rows
            scaled = self.optimizer.scale_loss(loss)
        return loss, tape.gradient(scaled, self.net.trainable_weights)


class Clipped(Regressor):
    def train_step(self, data):
        loss, gradients = self.gradients(*data)
        gradients, norm = tf.clip_by_global_norm(gradients, 1.0)
        self.optimizer.apply_gradients(zip(gradients, self.net.trainable_weights, strict=True))
        return {"loss": loss, "norm": norm}


class Sharpness(Regressor):
    """Takes its gradient at a point uphill, as SAM does."""

    def train_step(self, data):
        weights, (loss, first) = self.net.trainable_weights, self.gradients(*data)
        moves = [0.05 * each / tf.linalg.global_norm(first) for each in first]
        for weight, move in zip(weights, moves, strict=True):
            weight.assign_add(move)
        _, second = self.gradients(*data)
        for weight, move in zip(weights, moves, strict=True):
            weight.assign_sub(move)
        self.optimizer.apply(second, weights)
        return {"loss": loss}


class Averaged(Regressor):
    """Has a slow teacher, a counter, Keras's own loss and metrics, and an output off the tape."""

    def __init__(self, optimizer):
        super().__init__(optimizer, ["mae"])
        self.teacher = dense("teacher", 5, 4, 1)
        self.teacher.trainable = False
        self.seen = self.add_weight((), "zeros", trainable=False, name="seen")

    @tf.function
    def train_step(self, data):
        x, y = data
        early = self(x)
        with tf.GradientTape() as tape:
            outputs = self(x)
            loss = self.compute_loss(x, y, outputs) + ops.mean(outputs * (self.teacher(x) - early))
        self.optimizer.apply(tape.gradient(loss, self.net.weights), self.net.weights)
        for slow, fast in zip(self.teacher.weights, self.net.weights, strict=True):
            slow.assign(0.7 * slow + 0.3 * fast)
        self.seen.assign_add(ops.sum(ops.abs(x)))
        self.metrics[0].update_state(loss)
        return self.compute_metrics(x, y, outputs)


class Game(keras.Model):
    """A critic with a gradient penalty takes two updates, and then the generator takes one."""

    def __init__(self):
        super().__init__(name="game")
        self.generator, self.critic = dense("generator", 5, 4), dense("critic", 5, 1)
        self.trackers = [keras.metrics.Mean(name=name) for name in ("critic_loss", "fooled_loss")]
        self.compile(jit_compile=False)
        self.of_critic, self.of_generator = optimizers.Adam(0.01), optimizers.SGD(0.1, 0.5)

    @property
    def metrics(self):
        return self.trackers

    def judged(self, x):
        with tf.GradientTape() as inner:
            inner.watch(x)
            real = self.critic(x)
        penalty = ops.mean((tf.norm(inner.gradient(real, x), axis=1) - 1) ** 2)
        return ops.mean(self.critic(self.generator(x)) - real) + penalty

    def train_step(self, x):
        for _ in range(2):
            with tf.GradientTape() as tape:
                judged = self.judged(x)
            self.of_critic.apply(tape.gradient(judged, self.critic.weights), self.critic.weights)
        with tf.GradientTape() as tape:
            fooled = -ops.mean(self.critic(self.generator(x)))
        weights = self.generator.weights
        self.of_generator.apply(tape.gradient(fooled, weights), weights)
        for tracker, value in zip(self.trackers, (judged, fooled), strict=True):
            tracker.update_state(value)
        return {tracker.name: tracker.result() for tracker in self.trackers}

    def test_step(self, x):
        self.trackers[0].update_state(self.judged(x))
        return {"critic_loss": self.trackers[0].result()}


class OneTape(Game):
    """Takes the generator's gradient from the critic as it was before its update."""

    def train_step(self, x):
        with tf.GradientTape(persistent=True) as tape:
            fake = self.critic(self.generator(x))
            losses = {"critic_loss": ops.mean(fake - self.critic(x)), "loss": -ops.mean(fake)}
        critic, generator = self.critic.weights, self.generator.weights
        self.of_critic.apply(tape.gradient(losses["critic_loss"], critic), critic)
        self.of_generator.apply(tape.gradient(losses["loss"], generator), generator)
        return losses


def _scaled():
    inner = optimizers.AdamW(0.02, use_ema=True, ema_overwrite_frequency=2, clipvalue=0.3)
    return optimizers.LossScaleOptimizer(inner, dynamic_growth_steps=2)


def _scheduled():
    rate = optimizers.schedules.ExponentialDecay(0.1, 1, 0.5)
    return optimizers.RMSprop(rate, gradient_accumulation_steps=2)


BUILDERS = {
    "clipped": lambda: Clipped(optimizers.Adam(0.02)),
    "scaled": lambda: Sharpness(_scaled()),
    "averaged": lambda: Averaged(_scheduled()),
    "game": Game,
    "one_tape": OneTape,
}


def build(spec, name):
    return seeded(BUILDERS[name]())


def data(name):
    labels = {} if name in ("game", "one_tape") else {"y_train": Y, "y_test": Y}
    return {"x_train": X, "x_test": X} | labels
