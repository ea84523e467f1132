"""These tests use real cards if there are some, which must be idle, and else simulated ones."""

import concurrent.futures
import itertools
import json
import multiprocessing
import os
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import pytest
import tensorflow as tf

from tests import shortcuts
from tests.simulated_gpu import launch
from tests.support import as_argv, saved_weights, start

REAL_CARDS = len(tf.config.list_physical_devices("GPU"))


class Run(NamedTuple):
    folder: Path
    output: str

    def json(self, name):
        return json.loads((self.folder / name).read_text())

    def weights(self):
        return saved_weights(self.folder)


def machine_with(cards):
    """The environment of a process that sees this many cards."""
    if not REAL_CARDS:
        return launch.environment(cards)
    if cards > REAL_CARDS:
        pytest.skip(f"needs {cards} GPUs")
    named = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(cards))))
    return {"CUDA_VISIBLE_DEVICES": ",".join(named.split(",")[:cards])}


@pytest.fixture
def command(monkeypatch):
    """Runs `python -m trainer` in a new process, as this one hides the cards from TensorFlow."""
    monkeypatch.delenv("TF_FORCE_GPU_ALLOW_GROWTH", raising=False)
    monkeypatch.delenv("TF_GPU_ALLOCATOR", raising=False)

    def run(*argv, cards=1, exit_code=0):
        with start(*argv, env=machine_with(cards)) as job:
            try:
                output, _ = job.communicate(timeout=900)  # a collective that hangs
            finally:
                job.kill()
        assert job.returncode == exit_code, output
        return output

    return run


@pytest.fixture
def train(command, tmp_path):
    numbers = itertools.count()

    def run(flags, **options):
        folder = tmp_path / f"run_{next(numbers)}"
        return Run(
            folder, command(*as_argv({"tf32": "off"} | flags | {"run_dir": folder}), **options)
        )

    return run


@pytest.fixture(scope="session")
def on_gpus():
    """Calls functions of tests/gpu/watched.py in one process that has the cards, or eight."""
    environment = machine_with(REAL_CARDS or 8)
    spawning = multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(1, spawning) as process:
        with mock.patch.dict(os.environ, environment):
            process.submit(shortcuts.take).result()

        def call(function, *arguments, cards=1):
            machine_with(cards)
            return process.submit(shortcuts.call, function, *arguments).result(timeout=900)

        yield call


@pytest.fixture
def simulated():
    if REAL_CARDS:
        pytest.skip("only simulated GPUs count what they do")
