"""Runs the engine for a few steps, here or in workers, and gives the weights after each."""

import contextlib
import io
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from trainer.assembly.experiment import Experiment
from trainer.assembly.runtime import open_runtime
from trainer.base.errors import RunError, UsageError
from trainer.cluster import local
from trainer.config import flagfile
from trainer.config.schema import Config
from trainer.engine.loss.task_checks import overrides
from trainer.input.loading import Data
from trainer.run_folder.checkpoints import Checkpoints

Weights = dict[str, np.ndarray]


class ModelFacts(NamedTuple):
    """What a run shows of the model."""

    random: bool  # whether a layer draws random numbers
    unseeded: tuple[str, ...]  # the ops that draw from TensorFlow's own generator
    why_micro_batches_matter: list[str]
    set_by_evaluation: list[str]  # the weights that the task's `summarize` assigns to


def quietly() -> contextlib.AbstractContextManager[Any]:
    """What a model says as it is built is worth reading once."""
    return contextlib.redirect_stdout(io.StringIO())


@contextlib.contextmanager
def opened(config: Config, data: Data, quiet: bool = True) -> Iterator[Experiment]:
    with open_runtime(config) as runtime:
        with quietly() if quiet else contextlib.nullcontext():
            experiment = Experiment(runtime, data)
        with contextlib.closing(experiment):
            yield experiment


def first(config: Config, data: Data, evaluate: bool) -> tuple[list[Weights], ModelFacts]:
    """`evaluate` asks which weights an evaluation after the last step would change."""
    with opened(config, data, quiet=False) as experiment:
        found, changed = list(_until(experiment, experiment.schedule.steps)), []
        if evaluate and overrides(experiment.task, "summarize"):
            experiment.evaluate()
            after = numeric(experiment.weights())
            changed = [path for path, value in after.items() if distance(value, found[-1][path])]
        random = any(facts.random for facts in experiment.facts)
        reasons = experiment.why_micro_batches_matter()
        return found, ModelFacts(random, experiment.unseeded, reasons, changed)


def here(config: Config, data: Data, resumed: bool = False) -> Iterator[Weights]:
    """A resume shows state that no checkpoint holds."""
    state: Mapping[str, np.ndarray] = {}
    total = config.steps or 1
    for stop in [total // 2, total] if resumed and total > 1 else [total]:
        with opened(config, data) as experiment:
            if state:
                experiment.restore(state)
            yield from _until(experiment, stop)
            state = experiment.state.values()


def in_processes(config: Config, data: Data) -> Iterator[Weights]:
    """These are whole runs, so the last step's weights are those after an evaluation."""
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile() as log:
        flags, run_dir = Path(folder, "flags.cfg"), Path(folder, "run")
        flags.write_text(flagfile.text(config))
        argv = [
            f"--config={flags}",
            f"--run_dir={run_dir}",
            "--checkpoint_every=1",
            f"--keep_checkpoints={config.steps}",
            *["--eval_every=0"] * bool(data.held_out()),
        ]
        if code := local.run_workers(config.local_workers or 1, argv, log):
            log.seek(0)
            told = log.read().decode(errors="replace").rpartition("error: ")[2].strip()
            raise (UsageError if code == 2 else RunError)(f"{config.strategy}: {told[-2000:]}")
        checkpoints = Checkpoints(run_dir)
        for step in checkpoints.steps():
            yield numeric(checkpoints.open(str(step)).weights)


def numeric(weights: Mapping[str, Any]) -> Weights:
    return {
        path: np.asarray(v) for path, v in weights.items() if np.asarray(v).dtype.kind not in "OSU"
    }


def distance(left: np.ndarray, right: np.ndarray) -> float:
    unequal = left != right  # equal infinities have no difference to take
    return float(np.abs(left[unequal].astype(np.float64) - right[unequal]).max(initial=0))


def stays_narrow(weights: Weights) -> str:
    """Why a run in float64 is not wholly one; empty if it is."""
    narrow = (path for path, value in weights.items() if value.dtype == np.float32)
    return next((f"{path} stays float32" for path in narrow), "")


def _until(experiment: Experiment, stop: int) -> Iterator[Weights]:
    while experiment.step < stop:
        experiment.advance(1)
        yield numeric(experiment.weights())
