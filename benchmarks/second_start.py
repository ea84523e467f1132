"""Time to the end of the first step with an empty cache, and then with what that start left.

Each start is a new process. The clock starts after the imports.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.racing import ROOT, hardware, spread
from trainer.base.console import table
from trainer.cli import program_cache
from trainer.devices.startup import load_tensorflow


def _seconds_here(flags: dict[str, Any]) -> list[float]:
    """To build and trace the step, and in all."""
    with program_cache.in_use():
        load_tensorflow()
        from trainer import Config
        from trainer.assembly.experiment import open_experiment

        started = time.perf_counter()
        with open_experiment(Config(**flags)) as experiment:
            built = time.perf_counter()
            experiment.advance(1)
            return [built - started, time.perf_counter() - started]


def _two_starts(flags: dict[str, Any]) -> list[list[float]]:
    command = [sys.executable, "-m", __spec__.name, f"--one={json.dumps(flags)}"]
    with tempfile.TemporaryDirectory() as cache:
        environment = os.environ | {"TRAINER_CACHE": cache}
        return [
            json.loads(subprocess.check_output(command, cwd=ROOT, env=environment).splitlines()[-1])
            for _ in range(2)
        ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--one", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.one:
        print(json.dumps(_seconds_here(json.loads(options.one))))
        return
    rows = [["", "first, s", "second, s", "ratio", "share of the second that builds and traces"]]
    with tempfile.TemporaryDirectory() as folder:
        corpus = Path(folder, "corpus.txt")
        corpus.write_bytes(np.random.default_rng(0).integers(48, 113, 10**6, np.uint8).tobytes())
        for model in ("mlp", "gpt", "cifar_cnn"):
            flags = {"model": model, "dataset": str(corpus) if model == "gpt" else "fashion_sample"}
            times = np.array([_two_starts(flags) for _ in range(options.rounds)])
            (_, first), (built, second) = times.transpose(1, 2, 0)
            rows.append([model, *map(spread, (first, second, second / first, built / second))])
    print(f"{hardware()}. Medians and quartiles of {options.rounds} rounds.\n{table(rows)}")


if __name__ == "__main__":
    main()
