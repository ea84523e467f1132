"""Our whole loop, with its records and its watchdog, and without evaluation."""

import contextlib
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from trainer.models import gpt

from benchmarks.peers import serving, vision_keras
from benchmarks.peers.serving import Run
from trainer import Config
from trainer.assembly.experiment import open_experiment
from trainer.base import console
from trainer.base.signals import StopRequest
from trainer.run_folder.progress import Progress
from trainer.training.record_hook import RecordHook
from trainer.training.watchdog import Watchdog
from trainer.training.wiring import open_controller

OPEN = contextlib.ExitStack()
_RECORD_EVERY = {"mlp": 1000, "rbm": 1000}  # what a run of 100,000 steps gets by default


def _texts(rows: int = 20_000) -> tuple[np.ndarray, np.ndarray]:
    random = np.random.default_rng(0)
    words = random.zipf(1.3, (rows, 13)) % 50_000
    return np.array(
        [" ".join(f"w{word}" for word in row) for row in words], object
    ), random.integers(0, 2, rows)


def _corpus(characters: int = 1_000_000) -> Path:
    path = Path(OPEN.enter_context(tempfile.TemporaryDirectory()), "corpus.txt")
    path.write_bytes(np.random.default_rng(0).integers(48, 48 + 65, characters, np.uint8).tobytes())
    return path


def trainer(model: str, build: Any = None, **flags: Any) -> Run:
    """`build` makes another network for the recipe of `gpt`."""
    console.muted = True
    made_up = {"text_classifier": _texts, "gpt": _corpus}.get(model)
    data = made_up() if made_up else serving.pixels(model)
    quiet = {"eval_every": 0, "checkpoint_every": 0, "log_every": _RECORD_EVERY.get(model, 100)}
    # A schedule this long keeps a warm-up's rate low, and the weights finite on noise.
    recipe = gpt.RECIPE if build else {}
    if model in vision_keras.NETWORKS:
        build, data = vision_keras.NETWORKS[model], serving.floats(model)
        recipe = {"optimizer": "momentum", "learning_rate": serving.RATE}
        recipe |= {"batch_size": serving.BATCH[model], "lr_schedule": "constant"}
    config = Config(model=build or model, dataset=data, **recipe | quiet | flags | {"steps": 10**7})
    experiment = OPEN.enter_context(open_experiment(config))
    folder, progress = Path(OPEN.enter_context(tempfile.TemporaryDirectory())), Progress()
    hook = RecordHook(experiment, {})
    opened = open_controller(
        experiment, progress, folder, {}, Watchdog(1e9), StopRequest(), hook, observed=False
    )
    controller = OPEN.enter_context(opened)
    return lambda steps: controller.train_until(experiment.step + steps)
