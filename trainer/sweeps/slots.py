"""Shares this machine's cards and cores between the runs that go side by side."""

import ctypes
import os
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

from trainer.base import device_names
from trainer.base.console import plural
from trainer.base.errors import UsageError
from trainer.config.schema import Config
from trainer.devices import layout, nvml

T = TypeVar("T")
_COUNT_GPUS = "import tensorflow as tf; print(len(tf.config.list_physical_devices('GPU')))"


@dataclass(frozen=True)
class Slot:
    """Where one run at a time goes. With no cores or cards named, it has the whole machine."""

    cores: tuple[int, ...] = ()
    cards: tuple[str, ...] = ()

    def environment(self) -> dict[str, str]:
        return {"CUDA_VISIBLE_DEVICES": ",".join(self.cards)} if self.cards else {}

    def __str__(self) -> str:
        parts = {"card": self.cards, "core": self.cores}
        return " and ".join(
            f"{noun}{'s' * (len(items) > 1)} {','.join(map(str, items))}"
            for noun, items in parts.items()
            if items
        )


class Machine:
    def __init__(self, parallel: int) -> None:
        self._gpus, cores = count_gpus(), usable_cores()
        if 0 < self._gpus < parallel:
            raise UsageError(
                f"--parallel={parallel} needs a GPU for each run, and this machine has "
                f"{self._gpus}. Lower it, or set CUDA_VISIBLE_DEVICES= to run on the CPU."
            )
        if 0 < len(cores) < parallel:
            raise UsageError(
                f"--parallel={parallel} needs a core for each run, and this process may use "
                f"{len(cores)}. Lower it."
            )
        self.slots = [Slot()]
        if parallel > 1:
            visible = os.environ.get("CUDA_VISIBLE_DEVICES")
            cards = [n.strip() for n in visible.split(",")] if visible else range(self._gpus)
            shares = _shares([str(card) for card in cards][: self._gpus], parallel)
            self.slots = list(map(Slot, _shares(cores, parallel), shares))
        self._memory = [
            card.total_mb if (card := nvml.card(index)) else None
            for index in range(self._gpus // parallel)
        ]

    def check(self, config: Config) -> None:
        """Refuses a run that does not fit a slot's devices."""
        if not self._gpus and "GPU" in map(device_names.kind, layout.named_devices(config)):
            raise UsageError(
                "This needs a GPU, and none was found. `python -m trainer devices` says why."
            )
        try:
            layout.plan(config, self._memory)
        except UsageError as error:
            if not self.slots[0].cards:
                raise
            share = plural(len(self._memory), "GPU")
            raise UsageError(f"{error} Under --parallel, a run sees {share}.") from None


def count_gpus() -> int:
    """As TensorFlow counts them. That takes seconds, so it is asked only if there is a driver."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return 0
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return 0
    answer = subprocess.run([sys.executable, "-c", _COUNT_GPUS], capture_output=True, text=True)
    if answer.returncode:
        cause = answer.stderr.strip().rpartition("\n")[2]
        raise UsageError(f"TensorFlow does not load: {cause}. Reinstall it.")
    return int(answer.stdout.split()[-1])


def usable_cores() -> list[int]:
    """Empty where a process cannot be held to some cores, as on macOS."""
    return sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []


def _shares(items: Sequence[T], count: int) -> list[tuple[T, ...]]:
    """Equal ones, so that a run's speed does not depend on its slot. The rest stay idle."""
    each = len(items) // count
    return [tuple(items[index * each : (index + 1) * each]) for index in range(count)]
