"""Builds the experiment that GPUs would get, with a logical CPU standing for each of them."""

import contextlib
import dataclasses
import itertools
from collections.abc import Iterator
from typing import Any

from trainer.assembly.experiment import Experiment
from trainer.assembly.runtime import open_runtime
from trainer.audit import kernels
from trainer.base import blanks, device_names
from trainer.base.errors import UsageError
from trainer.config import layers, rules
from trainer.config.schema import Config
from trainer.data import Split
from trainer.devices import card_specs, setup
from trainer.devices import layout as layouts
from trainer.devices.card_specs import CardSpec
from trainer.input.loading import Data
from trainer.input.modes import choice


@contextlib.contextmanager
def open_for_gpus(
    config: Config, data: Data, card: int | None = None, spec: CardSpec | None = None
) -> Iterator[tuple[Experiment, list[str]]]:
    """The experiment, and a note for each way in which real GPUs of `card` bytes could differ.

    `spec` says what kind of card they are.
    """
    if not kernels.knows_gpus():
        raise UsageError(
            "--target=GPU reads TensorFlow's GPU kernels, and this build has none. Install the "
            "`tensorflow` package for Linux on x86-64, not `tensorflow-cpu`; it needs no GPU."
        )
    for name in ("gpu_memory_growth", "gpu_memory_mb", "gpu_memory_fraction"):
        rules.refuse_if_given(config, name, "a prediction takes no GPU memory")
    on_mesh = config.strategy == "spmd"
    with (_on_mesh if on_mesh else imagined)(
        with_input_for(config, data, card), data, spec
    ) as experiment:
        notes = []
        if config.input == "auto" and isinstance(data.dataset.train, Split) and not card:
            notes.append(
                f"--input=auto chose {experiment.inputs.name} by this machine's memory, and "
                "not by a card's."
            )
        yield experiment, notes


def with_input_for(config: Config, data: Data, card: int | None) -> Config:
    """Streams the data where --input=auto would, on a card of this many bytes."""
    if (
        config.input != "auto"
        or config.resident_split
        or not (card and isinstance(data.dataset.train, Split))
    ):
        return config
    size = data.sample.bytes_per_example() * len(data.dataset.train)
    return config if choice.would_be_resident(size, card) else config.replace(input="stream")


@contextlib.contextmanager
def imagined(config: Config, data: Data, spec: CardSpec | None = None) -> Iterator[Experiment]:
    """It takes the host's memory for the variables and the data, and none for a step.

    A pretrained language model's weights are not read, and its variables take none either.
    """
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
        card=spec,
    )
    with _opened(config, data, layout) as experiment:
        yield experiment


def _on_mesh(
    config: Config, data: Data, spec: CardSpec | None
) -> contextlib.AbstractContextManager[Experiment]:
    layout = dataclasses.replace(setup.configure(config), card=spec or card_specs.usual())
    return _opened(config, data, layout)


@contextlib.contextmanager
def _opened(config: Config, data: Data, layout: layouts.Layout) -> Iterator[Experiment]:
    is_blank = layers.is_pretrained(config.model)
    with (
        blanks.in_place_of_values() if is_blank else contextlib.nullcontext(),
        open_runtime(config.replace(init_from=None) if is_blank else config, layout) as runtime,
        contextlib.closing(Experiment(runtime, data)) as experiment,
    ):
        yield experiment


def _towers(config: Config) -> list[str]:
    """Towers that are all CPUs stand for GPUs. A CPU among GPUs is there on purpose."""
    if any(device_names.kind(device) == "GPU" for device in config.devices):
        return list(config.devices)
    numbers = (
        map(device_names.index, config.devices)
        if config.devices
        else range(rules.towers(config) * config.pipeline)
    )
    return [f"GPU:{number}" for number in numbers]
