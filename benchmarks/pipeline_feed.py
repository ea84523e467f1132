"""Races `fit` and our two loops on a tf.data pipeline that decodes JPEGs and has random layers.

The model is tiny, so that the pipeline sets the pace. The first epoch of each turn is not timed.
"""

import argparse
import contextlib
import functools
import io
import itertools
import tempfile
import time
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

import trainer
from benchmarks.racing import hardware, spread
from trainer.base.console import table

_PICTURES, _SIDE, _BATCH = 2048, 96, 64


@functools.cache
def _files() -> tf.Tensor:
    small = np.random.default_rng(0).integers(0, 256, (_PICTURES, 12, 12, 3))
    pictures = tf.cast(tf.image.resize(small, (_SIDE, _SIDE)), tf.uint8)
    return tf.stack([tf.io.encode_jpeg(picture) for picture in pictures])


def pipeline() -> tf.data.Dataset:
    layers = [keras.layers.RandomFlip(), keras.layers.RandomRotation(0.1)]

    def augmented(pictures: tf.Tensor, labels: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        return functools.reduce(lambda x, layer: layer(x), layers, pictures), labels

    def decoded(file: tf.Tensor, label: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        return tf.image.resize(tf.io.decode_jpeg(file, 3), (64, 64)) / 255, label

    auto = tf.data.AUTOTUNE
    rows = tf.data.Dataset.from_tensor_slices((_files(), np.arange(_PICTURES) % 10))
    batches = rows.shuffle(_PICTURES).map(decoded, auto).batch(_BATCH, drop_remainder=True)
    return batches.map(augmented, auto).prefetch(auto)


def build(spec: Any = None) -> keras.Model:
    layers = [keras.layers.AveragePooling2D(8), keras.layers.Flatten(), keras.layers.Dense(10)]
    model = keras.Sequential([keras.Input((64, 64, 3)), *layers])
    model.compile("sgd", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    return model


def _by_flags(epochs: int, callbacks: list[Any]) -> None:
    with tempfile.TemporaryDirectory() as folder:
        config = trainer.Config(model=build, dataset=pipeline, epochs=epochs, run_dir=folder)
        trainer.train(config, callbacks=callbacks)


_CONTENDERS: dict[str, Callable[..., Any]] = {
    "fit": lambda **given: build().fit(pipeline(), verbose=0, shuffle=False, **given),
    "trainer.fit": lambda **given: trainer.fit(
        build(), pipeline(), verbose=0, shuffle=False, **given
    ),
    "trainer.train": _by_flags,
}


class _Clock(keras.callbacks.Callback):
    def on_train_begin(self, logs: Any = None) -> None:
        self.ends: list[float] = []

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self.ends.append(time.perf_counter())


def _ms_a_step(name: str, epochs: int) -> float:
    clock = _Clock()
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        _CONTENDERS[name](epochs=epochs + 1, callbacks=[clock])
    return (clock.ends[-1] - clock.ends[0]) / (epochs * _PICTURES / _BATCH) * 1e3


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--epochs", type=int, default=10, help="that are timed in a turn")
    options = parser.parse_args()
    times: dict[str, list[float]] = {name: [] for name in _CONTENDERS}
    orders = itertools.cycle(itertools.permutations(_CONTENDERS))
    for name in itertools.chain(*itertools.islice(orders, options.rounds)):
        times[name].append(_ms_a_step(name, options.epochs))
    rows = [[n, spread(np.array(t)), spread(np.divide(times["fit"], t))] for n, t in times.items()]
    print(f"{hardware()}. Medians and quartiles of {options.rounds} rounds.")
    print(table([["loop", "ms a step", "`fit`'s time over it"], *rows]))


if __name__ == "__main__":
    main()
