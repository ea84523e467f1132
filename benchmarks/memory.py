"""The audit's expected peak beside the peak that each card's allocator counts.

python -m tests.simulated_gpu 4 -m benchmarks.memory
python -m benchmarks.memory                               # on real cards
"""

import argparse
import gc
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras import layers
from trainer.input.loading import open_data

from trainer import Config, DataSpec
from trainer.assembly.experiment import open_experiment
from trainer.audit import memory, stand_ins
from trainer.audit.step import PlacedStep
from trainer.base.console import size, table
from trainer.devices import setup

_TRANSFORMER = Path(__file__).resolve().parent.parent / "examples" / "transformer.py"
_TOKENS = {"model": f"{_TRANSFORMER}:build", "dataset": f"{_TRANSFORMER}:tokens"}
_IMAGES = {"dataset": f"{__file__}:images", "optimizer": "momentum", "batch_size": 32}
MODELS: dict[str, dict[str, Any]] = {
    "transformer": _TOKENS | {"model_args": "blocks=4,width=128", "batch_size": 32},
    "wide": _TOKENS | {"model_args": "blocks=4,width=384", "batch_size": 4},
    "resnet": _IMAGES | {"model": f"{__file__}:resnet"},
    "lstm": _TOKENS | {"model": f"{__file__}:lstm", "batch_size": 32},
    "cifar_cnn": _IMAGES | {"model": "cifar_cnn"},
}
WAYS: dict[str, dict[str, Any]] = {
    "plain": {},
    "grad_accum": {"grad_accum": 4},
    "towers": {"towers": 2},
    "replicated": {"towers": 2, "strategy": "replicated"},
    "place": {"place": "block[23]*=GPU:1"},
    "mixed": {"precision": "mixed_float16"},
    "remat": {"remat": "block*"},
    "pipeline": {"pipeline": 4, "grad_accum": 4},
    "sharded": {"strategy": "sharded", "towers": 4},
}


def images(rows: int = 256) -> tuple[np.ndarray, np.ndarray]:
    random = np.random.default_rng(0)
    return random.integers(256, size=(rows, 32, 32, 3), dtype="uint8"), np.arange(rows) % 10


def resnet(spec: DataSpec, blocks: int = 6, width: int = 16) -> keras.Model:
    """For small images, with three stages of basic blocks."""

    def normed(x: Any, filters: int, side: int, stride: int, name: str) -> Any:
        x = layers.Conv2D(filters, side, stride, "same", use_bias=False, name=f"{name}_conv")(x)
        return layers.BatchNormalization(name=f"{name}_norm")(x)

    inputs = keras.Input(spec.input_shape)
    x = layers.ReLU()(normed(inputs, width, 3, 1, "stem"))
    for number in range(blocks):
        filters, entering = width << (3 * number // blocks), keras.Input(x.shape[1:])
        stride, name = filters // x.shape[-1], f"block{number}"
        y = layers.ReLU()(normed(entering, filters, 3, stride, f"{name}_first"))
        y = normed(y, filters, 3, 1, f"{name}_second")
        skip = normed(entering, filters, 1, stride, f"{name}_skip") if stride > 1 else entering
        x = keras.Model(entering, layers.ReLU()(skip + y), name=name)(x)
    return keras.Model(inputs, layers.Dense(spec.num_classes)(layers.GlobalAvgPool2D()(x)))


def lstm(spec: DataSpec, width: int = 128) -> keras.Model:
    inputs = keras.Input(spec.input_shape, dtype=spec.input_dtype)
    x = layers.Embedding(spec.num_classes, width)(inputs)
    x = layers.LSTM(width, return_sequences=True, use_cudnn=False)(x)
    return keras.Model(inputs, layers.Dense(spec.num_classes)(x))


def expected(flags: Mapping[str, Any]) -> dict[str, int]:
    """Each GPU's peak, as `audit --target=GPU` gives it."""
    with stand_ins.imagined(*open_data(Config(**flags))) as experiment:
        peaks = memory.expected(PlacedStep(experiment)).peaks
    return {gpu: peak.bytes for gpu, peak in sorted(memory.on_gpus(peaks).items())}


def counted(flags: Mapping[str, Any]) -> dict[str, int]:
    """Each GPU's peak over two steps, beyond what the process held before."""
    setup.configure(Config(**flags))  # before the runtime starts, so that `expected` has its CPUs
    tf.random.set_seed(0)  # which drops the kernels of earlier runs, and their constants
    gc.collect()
    gpus = [f"GPU:{index}" for index in range(len(tf.config.list_logical_devices("GPU")))]
    before = {gpu: tf.config.experimental.get_memory_info(gpu)["current"] for gpu in gpus}
    with open_experiment(Config(**flags)) as experiment:
        for gpu in gpus:
            tf.config.experimental.reset_memory_stats(gpu)
        experiment.advance(2)
    return {gpu: tf.config.experimental.get_memory_info(gpu)["peak"] - before[gpu] for gpu in gpus}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=["transformer", "resnet"])
    parser.add_argument("--ways", nargs="+", choices=WAYS, default=list(WAYS))
    parser.add_argument("--xla", nargs="+", choices=("auto", "off"), default=["auto", "off"])
    options = parser.parse_args()
    rows = [("model", "way", "xla", "device", "expected", "counted", "ratio")]
    for model in options.models:
        for way in options.ways:
            for xla in options.xla:
                flags = MODELS[model] | WAYS[way] | {"xla": xla}
                guesses, counts = expected(flags), counted(flags)
                for gpu, guess in guesses.items():
                    figures = size(guess), size(counts[gpu]), f"{guess / counts[gpu]:.2f}"
                    rows.append((model, way, xla, gpu, *figures))
    print(table(rows))


if __name__ == "__main__":
    main()
