"""Builds the experiment that GPUs would get, with a logical CPU standing for each of them."""

import contextlib
import dataclasses
import itertools
from collections.abc import Iterator
from typing import Any

from trainer.assembly.experiment import Experiment
from trainer.assembly.runtime import open_runtime
from trainer.audit import kernels
from trainer.base import device_names
from trainer.base.errors import UsageError
from trainer.config import rules
from trainer.config.schema import Config
from trainer.devices import layout as layouts
from trainer.devices import setup
from trainer.input.loading import Data


@contextlib.contextmanager
def open_for_gpus(config: Config, data: Data) -> Iterator[tuple[Experiment, list[str]]]:
    """The experiment, and a note for each way in which real GPUs could differ."""
    if not kernels.knows_gpus():
        raise UsageError(
            "--target=GPU reads TensorFlow's GPU kernels, and this build has none. Install the "
            "`tensorflow` package for Linux on x86-64, not `tensorflow-cpu`; it needs no GPU."
        )
    for name in ("gpu_memory_growth", "gpu_memory_mb", "gpu_memory_fraction"):
        rules.refuse_if_given(config, name, "a prediction takes no GPU memory")
    # Setting one memory flag takes back a preset's others.
    config = config.replace(devices=_towers(config), gpu_memory_growth=False)
    named = layouts.named_devices(config)
    gpus = sorted((d for d in named if device_names.kind(d) == "GPU"), key=device_names.index)
    layouts.plan(config, [None] * (device_names.index(gpus[-1]) + 1))  # refuses what GPUs would

    free = (f"CPU:{i}" for i in itertools.count(1) if f"CPU:{i}" not in named)
    stand_in = dict(zip(gpus, free, strict=False))
    changes: dict[str, Any] = {
        "devices": [stand_in.get(device, device) for device in config.devices],
        "place": [f"{p}={stand_in.get(d, d)}" for p, d in map(device_names.rule, config.place)],
    }
    if config.variable_device in stand_in:
        changes["variable_device"] = stand_in[config.variable_device]
    config = config.replace(**changes)
    # The step is traced and never run, so it may hold a reduction that CPUs would be refused.
    layout = dataclasses.replace(
        setup.configure(config.replace(reduce="auto")),
        stands_for={cpu: gpu for gpu, cpu in stand_in.items()},
    )
    with (
        open_runtime(config, layout) as runtime,
        contextlib.closing(Experiment(config, data, runtime)) as experiment,
    ):
        notes = []
        if config.input == "auto" and data.examples:
            notes.append(
                f"--input=auto chose {experiment.inputs.name} by this machine's memory, and "
                "not by a card's."
            )
        yield experiment, notes


def _towers(config: Config) -> list[str]:
    """Towers that are all CPUs stand for GPUs. A CPU among GPUs is there on purpose."""
    if any(device_names.kind(device) == "GPU" for device in config.devices):
        return list(config.devices)
    numbers = (
        map(device_names.index, config.devices) if config.devices else range(config.towers or 1)
    )
    return [f"GPU:{number}" for number in numbers]
