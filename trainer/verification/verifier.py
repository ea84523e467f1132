"""Runs a few steps in every way that should give the same weights, and compares them."""

import contextlib
import itertools
from collections.abc import Collection, Mapping
from types import MappingProxyType
from typing import Any

import numpy as np

from trainer.assembly.runtime import open_runtime
from trainer.base import device_names
from trainer.base.errors import RunError, UsageError
from trainer.config.schema import Config
from trainer.data import Generated
from trainer.devices import setup
from trainer.devices.layout import Layout
from trainer.input.loading import Data
from trainer.verification import against_keras, runs
from trainer.verification.outcome import Outcome, in_one_line
from trainer.verification.runs import Weights
from trainer.verification.ways import KERAS, OTHER_PROGRAMS, REPEATED, RESUMED, ways

# The largest difference that counts as rounding, as a share of the largest weight (or of 1).
# Training amplifies rounding, so below float64 only the first step can be judged.
ROUNDING = {"float64": 1e-9, "float32": 1e-5, "mixed_float16": 5e-3, "mixed_bfloat16": 4e-2}


class Verifier:
    """The baseline is one device that accumulates all the micro-batches, with no XLA.

    Under --reduce=ordered it has the XLA that a run would have, and only equal weights pass.
    """

    def __init__(
        self,
        config: Config,
        data: Data,
        only: Collection[str] = (),
        mesh: Mapping[str, Any] = MappingProxyType({}),
    ) -> None:
        """`mesh` has the flags of the way `spmd`, which is left out if there are none."""
        # What a preset says of these is not under test.
        self.ordered = config.reduce == "ordered"
        self.xla = "auto" if self.ordered else "off"
        self._config = config.replace(
            strategy="towers",
            reduce="ordered" if self.ordered else "auto",
            input="auto",
            xla=self.xla,
            resident_split=False,
            pipeline=1,
            remat=(),
            tf32="off",  # whose rounding would hide faults
        )
        self._data = data
        is_generated = isinstance(data.dataset.train, Generated)
        self.ways = ways(config, is_generated, mesh)
        self.no_float64 = ""  # why float64 could not decide, if it could not
        self._done_first = self._run_before_taking_gpus(only or self.ways)
        widest = self._config.replace(**self.ways.get("towers", {}))
        setup.hide_unused_gpus(widest, setup.plan(widest))
        with open_runtime(widest):  # makes enough devices
            pass
        wanted = [way for way in only or self.ways if way in self.ways]
        evaluate = any(self._in_processes(way, config.precision) for way in wanted)
        try:
            steps, self.facts = runs.first(self.baseline_config(config.precision), data, evaluate)
        except UsageError:  # as a synchronised batch norm cannot accumulate. Any other comes again.
            self.ways = ways(config, is_generated, mesh, accumulates=False)
            steps, self.facts = runs.first(self.baseline_config(config.precision), data, evaluate)
        self._baselines = {config.precision: steps}

    def _run_before_taking_gpus(
        self, wanted: Collection[str]
    ) -> dict[tuple[str, str], list[Weights] | UsageError | RunError]:
        """Runs the ways that need the cards to themselves, as this process never gives them back.

        Those are workers, a mesh, and replicas that split a card. Float64 cannot wait
        until it is needed.
        """
        own = setup.plan(self._config.replace(**self.ways.get("towers", {})))
        if all(device_names.kind(device) == "CPU" for device in own.towers):
            return {}
        done: dict[tuple[str, str], list[Weights] | UsageError | RunError] = {}
        precisions = dict.fromkeys([self._config.precision, *["float64"] * (not self.ordered)])
        for way, precision in itertools.product(
            (self.ways.keys() - {KERAS}) & {*wanted}, precisions
        ):
            try:
                config = self._config_of(way, precision)
                if config.local_workers or self._layout_of(way).gpu_limits != own.gpu_limits:
                    done[way, precision] = list(runs.in_processes(config, self._data))
            except (UsageError, RunError) as error:
                done[way, precision] = error
        return done

    def _layout_of(self, way: str) -> Layout:
        return setup.plan(self._config.replace(**self.ways[way]))

    def check(self, way: str) -> Outcome:
        own = self._config.precision
        if way == KERAS:
            return against_keras.check(self.baseline_config(own), self._data, self.facts)
        try:
            differences = self._differences(way, own)
        except UsageError as error:
            return Outcome(way, skipped=str(error).splitlines()[0])
        outcome = Outcome(way, _largest(differences))
        if self._in_processes(way, own) and (paths := self.facts.set_by_evaluation):
            outcome.notes.append(
                f"the last step leaves out {', '.join(paths)}, which the workers' evaluation sets"
            )
        precision = own
        if self.ordered and way not in OTHER_PROGRAMS:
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
            weights = self._baseline(precision)[step - 1]
            for path, difference in by_variable.items():
                if not difference <= ROUNDING[precision] * np.abs(weights[path]).max(initial=1):
                    outcome.mismatch = step, path
                    return outcome
        return outcome

    def _in_float64(self, way: str) -> list[dict[str, float]] | None:
        if not self.no_float64:
            try:
                self.no_float64 = runs.stays_narrow(self._baseline("float64")[0])
            except Exception as error:  # a model may fail in any way in a type it never met
                self.no_float64 = in_one_line(error)
        with contextlib.suppress(UsageError):
            return None if self.no_float64 else self._differences(way, "float64")
        return None

    def _baseline(self, precision: str) -> list[Weights]:
        if precision not in self._baselines:
            config = self.baseline_config(precision)
            self._baselines[precision] = list(runs.here(config, self._data))
        return self._baselines[precision]

    def baseline_config(self, precision: str) -> Config:
        config = self._config_of(KERAS, precision)
        return config if self.ordered else config.replace(place=())

    def _in_processes(self, way: str, precision: str) -> bool:
        return "local_workers" in self.ways[way] or (way, precision) in self._done_first

    def _differences(self, way: str, precision: str) -> list[dict[str, float]]:
        config, steps = self._config_of(way, precision), self._done_first.get((way, precision))
        if isinstance(steps, Exception):
            raise steps
        if steps is None and config.local_workers:
            steps = list(runs.in_processes(config, self._data))
        elif steps is None:
            steps = list(runs.here(config, self._data, way == RESUMED))
        found = [
            {path: runs.distance(weights[path], value) for path, value in baseline.items()}
            for baseline, weights in zip(self._baseline(precision), steps, strict=True)
        ]
        if self._in_processes(way, precision):
            found[-1] |= dict.fromkeys(self.facts.set_by_evaluation, 0.0)
        return found

    def _config_of(self, way: str, precision: str) -> Config:
        changes = {} if precision == self._config.precision else {"loss_scale": None}
        return self._config.replace(**self.ways[way], precision=precision, **changes)


def _largest(differences: list[dict[str, float]]) -> float:
    return float(np.max([list(by_variable.values()) for by_variable in differences]))
