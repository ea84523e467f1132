"""Models for the tests of `spmd`, which workers load from this file."""

import json
import os
import time
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
from keras import layers

from tests.language import random_text, written
from tests.models import tiny_hub
from tests.support import toy
from tests.toys import plain_data
from trainer import Task
from trainer.data import ArraySplit, Dataset, Examples


def resnet(spec):
    def normed(x):
        x = layers.Conv2D(8, 3, padding="same", use_bias=False)(x)
        return layers.BatchNormalization(synchronized=True, momentum=0.5)(x)

    images = keras.Input(spec.input_shape)
    x = layers.ReLU()(normed(images))
    x = layers.ReLU()(x + normed(layers.ReLU()(normed(x))))
    return keras.Model(images, layers.Dense(spec.num_classes)(layers.GlobalAvgPool2D()(x)))


class TwoPasses(keras.Sequential):
    """Sharpness-aware training, with a gradient that it edits."""

    def train_step(self, data):
        def gradients():
            with tf.GradientTape() as tape:
                loss = self.compute_loss(y=data[1], y_pred=self(data[0], training=True))
            return loss, tape.gradient(loss, self.trainable_weights)

        loss, first = gradients()
        moves = [0.05 * each / tf.linalg.global_norm(first) for each in first]
        for weight, move in zip(self.trainable_weights, moves, strict=True):
            weight.assign_add(move)
        second = gradients()[1]
        for weight, move in zip(self.trainable_weights, moves, strict=True):
            weight.assign_sub(move)
        self.optimizer.apply(second, self.trainable_weights)
        return {"loss": loss}


def two_passes(spec=None):
    made = [layers.Dense(8, "tanh", name="hidden"), layers.Dense(4, name="logits")]
    model, random = TwoPasses([keras.Input((6,)), *made], name="sam"), np.random.default_rng(0)
    model.set_weights([random.normal(0, 0.5, weight.shape) for weight in model.weights])
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.SGD(0.1, 0.9), loss, jit_compile=False)
    return model


def wide(spec):
    """Its middle kernel is large enough to be kept off the host."""
    made = [layers.Dense(512, "tanh", name="a"), layers.Dense(512, "tanh", name="b")]
    made += [layers.Dropout(0.2), layers.Dense(spec.num_classes, name="logits")]
    return keras.Sequential([keras.Input(spec.input_shape), *made], name="wide")


def watched(spec):
    """The chief alone reads and sets split weights."""

    class Halving(keras.callbacks.Callback):
        def on_epoch_end(self, epoch, logs=None):
            kernel = self.model.get_layer("b").kernel
            logs["largest"] = float(np.abs(kernel).max())
            kernel.assign(0.9 * kernel)

    class Watched(Task):
        def callbacks(self):
            return [Halving()]

    return Watched(wide(spec))


def is_worker_1():
    return '"index": 1' in os.environ.get("TF_CONFIG", "")


def slow_on_worker_1():
    """By its own time alone, that worker would take one step's rows at once, and the chief all."""

    class Slow(ArraySplit):
        def take(self, rows):
            time.sleep(0.01 * len(rows) * is_worker_1())
            return super().take(rows)

    return Dataset(Slow(Examples(*plain_data()[0])), class_names=tuple("abcd"))


def other_on_worker_1(spec):
    last = layers.Dense(spec.num_classes, "tanh" if is_worker_1() else None)
    return keras.Sequential([keras.Input(spec.input_shape), last, layers.Dense(spec.num_classes)])


SHORT = {"batch_size": 8, "steps": 4, "optimizer": "momentum", "learning_rate": 0.05}


def gpt():
    sizes = {"model_args": "layers=1,heads=4,width=16,dropout=0.2", "context": 8}
    return SHORT | sizes | {"model": "gpt", "dataset": written(Path("a.txt"), random_text())}


def llama():
    tiny_hub.save(Path("tiny"), "llama")
    rows = ({"prompt": "ab" * (1 + n % 3), "completion": "xyz"[: 1 + n % 3]} for n in range(40))
    Path("chats.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return SHORT | {"model": "tiny", "dataset": "chats.jsonl", "context": 24}


def residual():
    return toy(data="image_data", **SHORT) | {"model": f"{__file__}:resnet"}


def train_step():
    own = {"model": f"{__file__}:two_passes", "dataset": toy(data="plain_data")["dataset"]}
    return own | {"batch_size": 8, "steps": 4}


KINDS = gpt, llama, residual, train_step  # each writes its files here, and gives its flags
