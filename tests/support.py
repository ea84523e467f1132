"""Ways to run the product from a test."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np

from trainer import Config
from trainer.assembly.experiment import open_experiment
from trainer.engine.state import homes

ROOT = Path(__file__).resolve().parent.parent
SHARED_DATA = ROOT.parent / "shared" / "data"
TOYS = ROOT / "tests" / "toys.py"


def toy(model="mixed", data="mixed_data", **flags):
    """The flags of a short run on a model and a data set of tests/toys.py."""
    defaults = {"batch_size": 13, "steps": 10, "optimizer": "momentum", "learning_rate": 0.05}
    if "epochs" in flags:
        del defaults["steps"]
    return {"model": f"{TOYS}:{model}", "dataset": f"{TOYS}:{data}", **defaults, **flags}


def as_argv(flags):
    return [f"--{name}={value}" for name, value in flags.items()]


def trained_weights(**flags):
    """The weights at the end of a run that has no folder."""
    with open_experiment(Config(**flags)) as experiment:
        experiment.advance(experiment.schedule.steps)
        return experiment.weights()


def homes_by_key(experiment):
    """The devices of each variable's copies, by its key in a checkpoint."""
    return {key: list(homes(copies)) for key, copies in experiment.state.variables().items()}


def largest_difference(left, right):
    assert sorted(left) == sorted(right)
    return max(float(np.max(np.abs(left[key] - right[key]))) for key in left)


def saved_weights(run_dir):
    with np.load(Path(run_dir) / "weights.npz") as weights:
        return dict(weights)


def records(run_dir):
    return [json.loads(line) for line in (Path(run_dir) / "metrics.jsonl").read_text().splitlines()]


def start(*argv, cwd=None, **options):
    """`python -m trainer` in a process of its own, with its output in one pipe."""
    environment = os.environ | {"PYTHONPATH": str(ROOT)} | options.pop("env", {})
    return subprocess.Popen(
        [sys.executable, "-m", "trainer", *map(str, argv)],
        cwd=cwd,
        env=environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        **options,
    )
