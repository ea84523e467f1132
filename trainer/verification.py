"""Runs a few steps in every way that should give the same weights, and compares them."""

import contextlib
import itertools
import tempfile
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from trainer.assembly.experiment import Experiment
from trainer.assembly.runtime import open_runtime
from trainer.base import device_names
from trainer.base.errors import RunError, UsageError
from trainer.cluster import local
from trainer.config import flagfile
from trainer.config.schema import Config
from trainer.devices import setup
from trainer.devices.layout import Layout
from trainer.input.loading import Data
from trainer.run_folder.checkpoints import Checkpoints

Weights = dict[str, np.ndarray]
RESUMED, REPEATED = "resume", "repeat"

# The largest difference that counts as rounding, as a share of the largest weight (or of 1).
# Training amplifies rounding, so below float64 only the first step can be judged.
_ROUNDING = {"float64": 1e-9, "float32": 1e-5, "mixed_float16": 5e-3, "mixed_bfloat16": 4e-2}


@dataclass
class Outcome:
    way: str
    largest: float | None = None  # difference from the reference, over all steps
    largest_float64: float | None = None
    mismatch: tuple[int, str] | None = None  # the first step and variable
    skipped: str = ""


def ways(config: Config, generated: bool) -> dict[str, dict[str, Any]]:
    """The flags of each way, over those of a config with at least two micro-batches."""
    replicas = config.towers or len(config.devices) or 1
    micro_batches = replicas * config.grad_accum
    alone = {"towers": 1, "grad_accum": micro_batches}
    spread = {} if replicas > 1 else {"towers": micro_batches, "grad_accum": 1}
    workers = min(n for n in range(2, micro_batches + 1) if micro_batches % n == 0)
    found: dict[str, dict[str, Any]] = {
        REPEATED: alone,
        RESUMED: alone,
        "towers": spread,
        "add_n": spread | {"strategy": "replicated", "reduce": "add_n"},
        "ring": spread | {"strategy": "replicated", "reduce": "ring"},
        "mirrored": spread | {"strategy": "mirrored"},
        "multi_worker": {
            "strategy": "multi_worker",
            "local_workers": workers,
            "towers": micro_batches // workers,
            "grad_accum": 1,
        },
        "xla": alone | {"xla": "on"},
        "stream": alone | {"input": "stream"},
        "feed": alone | {"input": "feed"},
    }
    if config.reduce == "ordered":  # which is the one reduction of every strategy
        del found["ring"], found["add_n"]["reduce"]
    if generated:  # the reference is fed
        del found["feed"]
    return found


class Verifier:
    """The reference is one device that accumulates all the micro-batches, with no XLA.

    Under --reduce=ordered it has the XLA that a run would have, and only equal weights pass.
    """

    def __init__(self, config: Config, data: Data, only: Collection[str] = ()) -> None:
        # What a preset says of these is not under test.
        self.ordered = config.reduce == "ordered"
        self.xla = "auto" if self.ordered else "off"
        self._config = config.replace(
            strategy="towers",
            reduce="ordered" if self.ordered else "auto",
            input="auto",
            xla=self.xla,
            resident_split=False,
        )
        self._data = data
        self.ways = ways(config, data.examples is None)
        self.unseeded: tuple[str, ...] = ()
        self.no_float64 = ""  # why float64 could not decide, if it could not
        self._references: dict[str, list[Weights]] = {}
        self._done_first = self._run_before_taking_gpus(only or self.ways)
        widest = self._config.replace(**self.ways["towers"])
        setup.hide_unused_gpus(widest)
        with open_runtime(widest):  # makes enough devices
            pass

    def _run_before_taking_gpus(
        self, wanted: Collection[str]
    ) -> dict[tuple[str, str], list[Weights] | UsageError | RunError]:
        """Runs the ways that need the cards to themselves, as this process never gives them back.

        Those are workers, and replicas that split a card. Float64 cannot wait until it is needed.
        """
        own = self._layout_of("towers")
        if all(device_names.kind(device) == "CPU" for device in own.towers):
            return {}
        done: dict[tuple[str, str], list[Weights] | UsageError | RunError] = {}
        precisions = dict.fromkeys([self._config.precision, *["float64"] * (not self.ordered)])
        for way, precision in itertools.product(self.ways.keys() & wanted, precisions):
            try:
                config = self._config_of(way, precision)
                if config.local_workers or self._layout_of(way).gpu_limits != own.gpu_limits:
                    done[way, precision] = list(_steps_in_processes(config))
            except (UsageError, RunError) as error:
                done[way, precision] = error
        return done

    def _layout_of(self, way: str) -> Layout:
        return setup.plan(self._config.replace(**self.ways[way]))

    def check(self, way: str) -> Outcome:
        own = self._config.precision
        self._reference(own)
        try:
            differences = self._differences(way, own)
        except UsageError as error:
            return Outcome(way, skipped=str(error).splitlines()[0])
        outcome = Outcome(way, _largest(differences))
        precision = own
        if self.ordered and way != "xla":  # compiled and uncompiled ops round differently
            unequal = (
                (n, p) for n, step in enumerate(differences, 1) for p, d in step.items() if d
            )
            outcome.mismatch = next(unequal, None)
            return outcome
        if outcome.largest and own != "float64" and (wide := self._in_float64(way)):
            differences, precision = wide, "float64"
            outcome.largest_float64 = _largest(wide)
        judged = (
            differences if precision == "float64" or way in (REPEATED, RESUMED) else differences[:1]
        )
        for step, by_variable in enumerate(judged, 1):
            weights = self._reference(precision)[step - 1]
            for path, difference in by_variable.items():
                if not difference <= _ROUNDING[precision] * np.abs(weights[path]).max(initial=1):
                    outcome.mismatch = step, path
                    return outcome
        return outcome

    def _in_float64(self, way: str) -> list[dict[str, float]] | None:
        if not self.no_float64:
            try:
                narrow = [
                    path
                    for path, value in self._reference("float64")[0].items()
                    if value.dtype == np.float32
                ]
                self.no_float64 = f"{narrow[0]} stays float32" if narrow else ""
            except Exception as error:  # a model may fail in any way in a type it never met
                self.no_float64 = (
                    f"{type(error).__name__}: {str(error).strip().splitlines()[0][:120]}"
                )
        with contextlib.suppress(UsageError):
            return None if self.no_float64 else self._differences(way, "float64")
        return None

    def _reference(self, precision: str) -> list[Weights]:
        if precision not in self._references:
            config = self._config_of(REPEATED, precision)
            config = config if self.ordered else config.replace(place=())
            self._references[precision] = list(self._steps(config))
        return self._references[precision]

    def _differences(self, way: str, precision: str) -> list[dict[str, float]]:
        config, steps = self._config_of(way, precision), self._done_first.get((way, precision))
        if isinstance(steps, Exception):
            raise steps
        if steps is None and config.local_workers:
            steps = list(_steps_in_processes(config))
        elif steps is None:
            steps = list(self._steps(config, way == RESUMED))
        return [
            {path: _distance(weights[path], value) for path, value in reference.items()}
            for reference, weights in zip(self._reference(precision), steps, strict=True)
        ]

    def _config_of(self, way: str, precision: str) -> Config:
        changes = {} if precision == self._config.precision else {"loss_scale": None}
        return self._config.replace(**self.ways[way], precision=precision, **changes)

    def _steps(self, config: Config, resumed: bool = False) -> Iterator[Weights]:
        """The weights after each step. A resume shows state that no checkpoint holds."""
        state: Mapping[str, np.ndarray] = {}
        total = config.steps or 1
        for stop in [total // 2, total] if resumed and total > 1 else [total]:
            with (
                open_runtime(config) as runtime,
                contextlib.closing(Experiment(config, self._data, runtime)) as experiment,
            ):
                self.unseeded = experiment.unseeded
                if state:
                    experiment.restore(state)
                while experiment.step < stop:
                    experiment.advance(1)
                    yield _numeric(experiment.network.values())
                state = experiment.state.values()


def _steps_in_processes(config: Config) -> Iterator[Weights]:
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile() as log:
        flags, run_dir = Path(folder, "flags.cfg"), Path(folder, "run")
        flags.write_text(flagfile.text(config))
        argv = [
            f"--config={flags}",
            f"--run_dir={run_dir}",
            "--checkpoint_every=1",
            f"--keep_checkpoints={config.steps}",
        ]
        if code := local.run_workers(config.local_workers or 1, argv, log):
            log.seek(0)
            told = log.read().decode(errors="replace").rpartition("error: ")[2].strip()
            raise (UsageError if code == 2 else RunError)(f"{config.strategy}: {told[-2000:]}")
        checkpoints = Checkpoints(run_dir)
        for step in checkpoints.steps():
            yield _numeric(checkpoints.open(str(step)).weights)


def _numeric(weights: Mapping[str, Any]) -> Weights:
    return {
        path: np.asarray(v) for path, v in weights.items() if np.asarray(v).dtype.kind not in "OSU"
    }


def _distance(left: np.ndarray, right: np.ndarray) -> float:
    unequal = left != right  # equal infinities have no difference to take
    return float(np.abs(left[unequal].astype(np.float64) - right[unequal]).max(initial=0))


def _largest(differences: list[dict[str, float]]) -> float:
    return float(np.max([list(by_variable.values()) for by_variable in differences]))
