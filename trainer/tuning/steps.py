"""Builds, times and checks the steps of settings, in a process that has their thread counts."""

import contextlib
import functools
import gc
import io
import math
import os
import time
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import tensorflow as tf

from trainer.assembly import out_of_memory, threads
from trainer.assembly.experiment import Experiment
from trainer.assembly.precision import choose as choose_precision
from trainer.assembly.runtime import open_runtime
from trainer.audit import memory, on_mesh
from trainer.audit.step import PlacedStep
from trainer.base import console, device_names
from trainer.base.errors import UsageError
from trainer.config.schema import Config
from trainer.devices import cards, setup
from trainer.devices.threads import cores
from trainer.input.loading import Data, open_data
from trainer.input.modes import choice
from trainer.tuning import output
from trainer.tuning.processes import Comparison, Opened
from trainer.tuning.space import RunFacts, Setting
from trainer.verification import runs
from trainer.verification.runs import Weights
from trainer.verification.verifier import ROUNDING

_ENDLESS = 10**8  # steps, so that no turn meets the end of the schedule
_CHECKED_STEPS = 3
_MOST_GROWTH = 10


class Steps:
    """Its public methods are what `Processes` asks for."""

    def __init__(self, flags: Mapping[str, str], first: Setting, scratch: str) -> None:
        """`first` has the thread counts and the devices of this process."""
        self._first = first
        self._flagfile = Path(scratch, f"{os.getpid()}.cfg")
        self._given = Config(**flags)
        self._original = Setting.of(self._given)
        self._built: dict[Setting, Experiment] = {}
        self._turn_steps: dict[Setting, int] = {}
        # Opening a runtime empties TensorFlow's cache of kernels, which the next step fills again.
        self._warm: set[Setting] = set()
        self._lasting: contextlib.ExitStack | None = None

    def open(self) -> Opened:
        with contextlib.redirect_stderr(io.StringIO()) as warnings:
            config, data = self._opened
        started = time.perf_counter()
        experiment, share = self._build(self._original)
        if experiment.unseeded:
            raise UsageError(
                f"{experiment.unseeded[0]} draws from TensorFlow's own generator, so no two runs "
                "have the same weights, and `tune` could not check its choice. Use keras.random "
                "or batch.random."
            )
        on_gpus = "GPU" in map(device_names.kind, experiment.layout.devices)
        facts = RunFacts(
            cores=cores(),
            gpus=len(cards.visible()) if on_gpus else 0,
            input=experiment.inputs.name,
            is_generated=data.examples is None,
            is_compiled=experiment.xla.level != "off",
            reads_in_place=bool(experiment.in_place),
            is_pipeline="pipeline" in data.layout,
            memory_share=share,
            mesh_devices=len(experiment.all_devices) if experiment.strategy.store else 0,
        )
        fixed = {}
        if data.stands_in_for:
            fixed = {name: getattr(config, name) for name in ("dataset", "data_dir", "steps")}
        return Opened(facts, time.perf_counter() - started, warnings.getvalue(), fixed)

    def step_seconds(self, setting: Setting, turn_seconds: float) -> float:
        experiment = self._built.get(setting) or self._build(setting)[0]
        try:
            with out_of_memory.explained(experiment.split, experiment.strategy.home):
                if setting not in self._warm:
                    experiment.advance(1)
                    self._warm.add(setting)
                if setting not in self._turn_steps:
                    self._turn_steps[setting] = _steps_in(turn_seconds, experiment)
                count = self._turn_steps[setting]
                if experiment.inputs.name != "resident":  # it has read ahead while it waited
                    experiment.advance(count)
                return _seconds(experiment, count) / count
        except Exception:
            self.release(setting)
            raise

    def release(self, setting: Setting) -> None:
        if setting in self._built:
            self._built.pop(setting).close()
            gc.collect()

    def close(self) -> None:
        for setting in list(self._built):
            self.release(setting)
        if self._lasting:
            self._lasting.close()

    def weights(self, precision: str | None) -> list[Weights]:
        """The original's, after each of its first steps. None stands for the run's precision."""
        found = self._first_steps(self._original, precision)
        if precision and (why := runs.stays_narrow(found[0])):
            raise UsageError(why)
        return found

    def compare(
        self, setting: Setting, precision: str | None, reference: list[Weights]
    ) -> Comparison:
        name = precision or self._precision
        allowed = 0 if self._given.reduce == "ordered" else ROUNDING[name]
        beyond, differs = [], False
        for theirs, ours in zip(reference, self._first_steps(setting, precision), strict=True):
            distances = {path: runs.distance(ours[path], value) for path, value in theirs.items()}
            limits = {p: allowed * np.abs(value).max(initial=1) for p, value in theirs.items()}
            beyond.append(next((p for p in theirs if not distances[p] <= limits[p]), ""))
            differs = differs or any(distances.values())
        anywhere = next(filter(None, beyond), "")
        is_coarse = bool(anywhere) if name == "float32" else differs and name != "float64"
        return Comparison(beyond[0], anywhere, is_coarse and bool(allowed))

    @functools.cached_property
    def _opened(self) -> tuple[Config, Data]:
        first = self._read_back(self._given, self._first)
        layout = setup.plan(first)
        threads.set_default(first, layout)
        setup.pool_host_memory(first, layout)

        def configure() -> None:  # before a user's data function starts the runtime
            setup.configure(first, layout)

        return open_data(self._given, configure)

    @functools.cached_property
    def _precision(self) -> str:
        """The run's own, which every setting keeps."""
        return choose_precision(self._given, setup.plan(self._given)).name

    def _config_of(self, setting: Setting) -> Config:
        return self._read_back(self._opened[0], setting)

    def _read_back(self, config: Config, setting: Setting) -> Config:
        """From the flagfile that would be written for the setting."""
        if setting == self._original:  # whose typed flags are refused if they are idle
            return config
        self._flagfile.write_text(output.flags(config, setting), encoding="utf-8")
        return Config(config=str(self._flagfile))

    def _build(self, setting: Setting) -> tuple[Experiment, float]:
        """With the share of its fullest device that the audit expects it to take."""
        config = self._config_of(setting).replace(steps=_ENDLESS)
        self._warm.clear()
        if not self._lasting:  # built steps outlive their runtimes, and need their global modes
            stack = contextlib.ExitStack()
            stack.enter_context(open_runtime(config))
            self._lasting = stack
        with (
            open_runtime(config) as runtime,
            out_of_memory.explained(runtime.split, runtime.strategy.home),
            contextlib.ExitStack() as unless_sound,
        ):
            room = choice.free_bytes("the host", choice.CardLimit())
            if runtime.precision.name != self._precision:
                raise UsageError(f"--precision=auto would be {runtime.precision.name} there")
            experiment = Experiment(runtime, self._opened[1])
            unless_sound.callback(experiment.close)
            share, where = _fullest(experiment, room)
            if share > 1 and setting != self._original:
                raise UsageError(f"skipped, as it would not fit: the audit expects {where}")
            experiment.advance(1)  # it compiles, tunes kernels and grows the allocator
            unless_sound.pop_all()
        self._built[setting] = experiment
        self._warm.add(setting)
        return experiment, share

    def _first_steps(self, setting: Setting, precision: str | None) -> list[Weights]:
        # With no warm-up, the steps are large enough to show a fault, which TF32 would hide.
        config = self._config_of(setting).replace(steps=_CHECKED_STEPS, warmup_steps=0, tf32="off")
        if precision:
            config = config.replace(precision=precision, loss_scale=None)
        self._warm.clear()
        return list(runs.here(config, self._opened[1]))


def _fullest(experiment: Experiment, host_bytes: int | None) -> tuple[float, str]:
    """The largest share of any device's memory that the step needs, and that in words."""
    if store := experiment.strategy.store:
        need = on_mesh.entries(experiment)["memory"]["devices"][0]["peak_bytes"]
        room = store.mesh.room(host_bytes or 0) or 1
        return need / room, f"{console.size(need)} of {console.size(room)} on each device"
    peaks = memory.expected(PlacedStep(experiment)).peaks
    gpus = memory.on_gpus(peaks)
    needs = {gpu: (peak.bytes, cards.capacity(gpu)) for gpu, peak in gpus.items()}
    needs["the host"] = sum(peak.bytes for d, peak in peaks.items() if d not in gpus), host_bytes
    return max(
        (need / room, f"{console.size(need)} of {console.size(room)} on {place}")
        for place, (need, room) in needs.items()
        if room
    )


def _steps_in(seconds: float, experiment: Experiment) -> int:
    count = 1
    while (taken := _seconds(experiment, count)) < seconds / 3:
        count = math.ceil(count * min(seconds / 2 / max(taken, 1e-9), _MOST_GROWTH))
    return max(round(count * seconds / taken), 1)


def _seconds(experiment: Experiment, steps: int) -> float:
    tf.test.experimental.sync_devices()
    started = time.perf_counter()
    experiment.advance(steps)
    tf.test.experimental.sync_devices()
    return time.perf_counter() - started
