"""Models for the tests of `predict` and `export`, and a way to train each once."""

import csv
import functools
import tempfile
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
from keras import layers

import trainer
from tests.support import TOYS, toy

HERE = Path(__file__).resolve()
MESSAGES = ["win cash now", "see you at lunch", "cash prize", "lunch at noon"] * 4


@functools.cache
def _folder():
    return tempfile.TemporaryDirectory()


@functools.cache
def run_of(name):
    """The folder of a run of a few steps, which the tests share and do not change."""
    folder = Path(_folder().name)
    with (folder / "messages.csv").open("w", newline="") as file:
        rows = [(text, "=spam" if "cash" in text else "ham") for text in MESSAGES]
        csv.writer(file).writerows([("text", "label"), *rows])
    images = {"dataset": f"{TOYS}:image_data"}
    small_cnn = {"dataset": f"{TOYS}:image_data", "dataset_args": "side=32,rows=13"}
    flags = {
        "plain": toy("plain", "plain_data", ema=0.5, checkpoint_every=1),
        "mixed": toy(),
        "images": toy("plain", "image_data"),
        "half": toy("plain", "image_data", precision="mixed_bfloat16"),
        "words": {"model": f"{HERE}:words", "dataset": folder / "messages.csv"},
        "rbm": {"model": "rbm", "model_args": "hidden=3", "precision": "float64", **images},
        "cifar_cnn": {"model": "cifar_cnn", "model_args": "original=true", **small_cnn},
        "cifar_fast": {"model": "cifar_fast", "model_args": "widths=(4,4)", **small_cnn},
    }[name]
    short = {"steps": 2, "batch_size": 8, "xla": "off", "run_dir": folder / name}
    trainer.train(trainer.Config(**flags | short))
    return folder / name


class Words(trainer.Task):
    """Text, through a lookup table that a helper object holds."""

    class Vocabulary:
        def __init__(self):
            keys = sorted(set(" ".join(MESSAGES).split()))
            values = np.arange(1, len(keys) + 1)
            self.table = tf.lookup.StaticHashTable(
                tf.lookup.KeyValueTensorInitializer(keys, values), 0
            )

    def __init__(self, model):
        super().__init__(model)
        self.helpers = [self.Vocabulary()]

    def encode(self, inputs):
        return self.helpers[0].table.lookup(tf.strings.split(inputs).to_tensor(shape=[None, 4]))


def words(spec):
    """It has one logit for its two classes."""
    print("a model that talks")
    parts = [layers.Embedding(12, 3, name="table"), layers.Flatten(), layers.Dense(1, name="out")]
    return Words(keras.Sequential([keras.Input((4,), dtype="int64"), *parts], name="words"))


class Doubled(layers.Layer):
    def call(self, inputs):
        return 2 * inputs


class Replaceable(Doubled):
    def as_keras(self, inputs):
        return inputs * 2


class Misreplaced(Doubled):
    def as_keras(self, inputs):
        return inputs * 2.1


def squash(x):
    return keras.ops.tanh(x)


def variant(spec, kind):
    """The weights of toys.plain in another task, for use with the run `plain`."""
    between = {
        "custom": Doubled,
        "replaceable": lambda: keras.Sequential([Replaceable(), layers.Identity()]),
        "misreplaced": Misreplaced,
        "lambda": lambda: layers.Lambda(lambda x: x),
        "function": lambda: layers.Activation(squash),
    }.get(kind, layers.Identity)()
    inputs = keras.Input(spec.input_shape)
    hidden = between(layers.Dense(5, "tanh", name="hidden")(inputs))
    task = trainer.Task(keras.Model(inputs, layers.Dense(3, name="logits")(hidden)))
    table = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer([1], [1.0]), 0.0)
    prepare = {
        "tf_ops": tf.abs,
        "keras_ops": keras.ops.abs,
        "static": lambda x: tf.reshape(x, [int(x.shape[0]), 6]),
        "python": lambda x: tf.ensure_shape(tf.numpy_function(np.abs, [x], x.dtype), x.shape),
        "batchwise": lambda x: x - tf.reduce_mean(x, 0),
        "hidden_table": lambda x: x + table.lookup(tf.cast(x, tf.int32)),
    }
    predict = {
        "own": lambda x: tf.nn.softmax(task.model(x)),
        "named": lambda x: {"logits": task.model(x), "size": tf.reduce_sum(x, 1)},
        "mean": lambda x: tf.reduce_mean(task.model(x)),
    }
    if kind in prepare:
        task.prepare = prepare[kind]
    if kind in predict:
        task.predict = predict[kind]
    if kind == "refusing":
        task.export_refusal = "This one stays here."
    return task


def variant_flags(folder, kind):
    """The flag that puts a variant in the place of a run's model."""
    path = folder / f"{kind}_model.py"
    path.write_text(
        "from tests.cli.commands.served import variant\n"
        f"def build(spec):\n    return variant(spec, {kind!r})\n"
    )
    return f"--model={path}:build"
