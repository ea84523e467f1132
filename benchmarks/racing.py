"""Times contenders in turn, round after round, so that a machine's moods hit them all alike."""

import contextlib
import ctypes.util
import os
import platform
import re
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np

ROOT = Path(__file__).resolve().parent.parent
# For a command whose time includes compiling: it finds no program that an earlier one has kept.
UNCACHED = os.environ | {"TF_XLA_FLAGS": "--tf_xla_persistent_cache_directory="}
# jemalloc then uses huge pages, and never gives freed memory back to the system.
_JEMALLOC_OPTIONS = "thp:always,oversize_threshold:0,dirty_decay_ms:-1,muzzy_decay_ms:-1"


class Stable:
    """One process for each contender and model, which keeps it built between rounds."""

    def __init__(self, peers_python: str | None = None) -> None:
        self._peers_python = peers_python or sys.executable
        self._servers: dict[tuple[str, str], subprocess.Popen[str]] = {}

    def has(self, name: str) -> bool:
        probe = f"import importlib.util as u, sys; sys.exit(not u.find_spec({_framework(name)!r}))"
        return subprocess.run([self._python(name), "-c", probe]).returncode == 0

    def seconds(self, name: str, model: str, steps: int) -> float:
        if (name, model) not in self._servers:
            self._servers[name, model] = subprocess.Popen(
                [self._python(name), "-m", f"benchmarks.peers.on_{_framework(name)}", name, model],
                cwd=ROOT,
                env=_environment(name),
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                text=True,
            )
        server = self._servers[name, model]
        assert server.stdin and server.stdout
        print(steps, file=server.stdin, flush=True)
        if not (answer := server.stdout.readline()):
            raise SystemExit(f"{name} failed on {model}; its error is above.")
        return float(answer)

    def race(
        self, names: Sequence[str], model: str, rounds: int, seconds: float
    ) -> dict[str, np.ndarray]:
        """Each contender's ms a step in each round. A turn lasts about `seconds`."""
        steps = {name: self._steps_in(seconds, name, model) for name in names}
        times: dict[str, list[float]] = {name: [] for name in names}
        for number in range(rounds):
            for name in np.random.default_rng(number).permutation(names):
                time.sleep(0.05)  # for the last one's threads to stop spinning
                times[name].append(self.seconds(name, model, steps[name]) / steps[name] * 1e3)
        self.close()
        return {name: np.array(each) for name, each in times.items()}

    def _steps_in(self, seconds: float, name: str, model: str) -> int:
        """Each length runs once untimed, as a contender may compile anew for it."""
        count = 2
        while True:
            self.seconds(name, model, count)
            if (taken := self.seconds(name, model, count)) > 0.7 * seconds:
                return count
            count = round(count * min(1.1 * seconds / taken, 100))

    def close(self) -> None:
        while self._servers:
            self._servers.popitem()[1].communicate()

    def _python(self, name: str) -> str:
        return sys.executable if _framework(name) == "tensorflow" else self._peers_python


def _framework(name: str) -> str:
    return {"PyTorch": "torch", "JAX": "jax"}.get(name.partition(",")[0], "tensorflow")


def _environment(name: str) -> dict[str, str]:
    """PyTorch and JAX get the allocator that suits them best."""
    if _framework(name) == "tensorflow":
        return dict(os.environ)
    if not (library := ctypes.util.find_library("jemalloc")):
        raise SystemExit(f"{name} would be slowed by the system's allocator. Install libjemalloc2.")
    return os.environ | {"LD_PRELOAD": library, "MALLOC_CONF": _JEMALLOC_OPTIONS}


def spread(values: np.ndarray) -> str:
    """The median, and the quartiles."""
    low, middle, high = np.percentile(values, [25, 50, 75])
    return f"{middle:.3g} ({low:.3g}-{high:.3g})"


def hardware() -> str:
    name = platform.processor() or platform.machine()
    with contextlib.suppress(OSError):
        name = next(
            iter(re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())), name
        )
    return f"{name}, {os.cpu_count()} cores"
