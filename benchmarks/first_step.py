"""Time to the end of the first step of two deep models: ours beside `fit`, and as ours scales up.

Each figure is from a new process. The clock starts after the imports, and covers building the
model, tracing, compiling, loading the data, and one step of Adam on a global batch of 64.
"""

import argparse
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from benchmarks.racing import ROOT, hardware, spread
from trainer.base.console import table
from trainer.devices.startup import load_tensorflow

_BATCH, _CLASSES = 64, 10
_SHAPES = {"resnet50": (32, 32, 3), "dense100": (64,)}
_WAYS: dict[str, dict[str, Any] | None] = {
    "fit": None,
    "trainer": {},
    "--grad_accum=64": {"grad_accum": 64},
    "--towers=8": {"towers": 8},
}


def _builder(model: str) -> Callable[..., Any]:
    import keras

    def resnet50(spec: Any = None) -> Any:
        return keras.applications.ResNet50(
            weights=None, input_shape=_SHAPES[model], classes=_CLASSES, classifier_activation=None
        )

    def dense100(spec: Any = None) -> Any:
        x = inputs = keras.Input(_SHAPES[model])
        for _ in range(100):
            x = keras.layers.BatchNormalization()(keras.layers.Dense(64, "tanh")(x))
        return keras.Model(inputs, keras.layers.Dense(_CLASSES)(x))

    return resnet50 if model == "resnet50" else dense100


def _seconds_here(model: str, xla: str, way: str) -> float:
    load_tensorflow()
    import keras

    from trainer import Config
    from trainer.assembly.experiment import open_experiment

    inputs = np.random.default_rng(0).random((_BATCH, *_SHAPES[model]), np.float32)
    labels, build, flags = np.arange(_BATCH) % _CLASSES, _builder(model), _WAYS[way]
    started = time.perf_counter()
    if flags is None:
        network, loss = build(), keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        network.compile("adam", loss, metrics=["accuracy"], jit_compile=xla == "on")
        network.fit(inputs, labels, batch_size=_BATCH, verbose=0)
        return time.perf_counter() - started
    flags = flags | {"batch_size": _BATCH, "steps": 1, "xla": xla}
    with open_experiment(Config(model=build, dataset=(inputs, labels), **flags)) as experiment:
        experiment.advance(1)
        return time.perf_counter() - started


def _seconds(model: str, xla: str, way: str) -> float:
    command = [sys.executable, "-m", __spec__.name, f"--one={model},{xla},{way}"]
    return float(subprocess.run(command, cwd=ROOT, check=True, stdout=subprocess.PIPE).stdout)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=list(_SHAPES), choices=list(_SHAPES))
    parser.add_argument("--xla", nargs="+", default=["off", "on"], choices=["off", "on"])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--one", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.one:
        print(_seconds_here(*options.one.split(",")))
        return
    print(f"{hardware()}. Medians and quartiles of {options.rounds} rounds; ratios within rounds.")
    for model in options.models:
        for xla in options.xla:
            rounds = [[_seconds(model, xla, way) for way in _WAYS] for _ in range(options.rounds)]
            times = dict(zip(_WAYS, np.array(rounds).T, strict=True))
            rows = [[f"{model}, XLA {xla}", "seconds", "ratio", "to"]]
            for way, seconds in times.items():
                base = "fit" if way in ("fit", "trainer") else "trainer"
                rows.append([way, spread(seconds), spread(seconds / times[base]), base])
            print("\n" + table(rows), flush=True)


if __name__ == "__main__":
    main()
