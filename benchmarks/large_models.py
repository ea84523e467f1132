"""What --pipeline and --remat cost in time on CPUs, and what they and `sharded` save on cards."""

import argparse
import contextlib
import json
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from benchmarks.racing import ROOT, hardware, spread
from trainer import Config
from trainer.devices.startup import load_tensorflow

_EXAMPLE = ROOT / "examples" / "transformer.py"
_TRANSFORMER = {"model": f"{_EXAMPLE}:build", "dataset": f"{_EXAMPLE}:tokens"}
_FIRST_HALF = "embedding", "positions", *(f"block{n}" for n in range(6))


def _race(contenders: dict[str, dict[str, Any]], rounds: int) -> dict[str, np.ndarray]:
    """The ms of a step in each round, in which the contenders take turns."""
    load_tensorflow()
    from trainer.assembly.experiment import open_experiment

    times: dict[str, list[float]] = {name: [] for name in contenders}
    with contextlib.ExitStack() as stack:
        made = {
            name: stack.enter_context(open_experiment(Config(**_TRANSFORMER | flags)))
            for name, flags in contenders.items()
        }
        for experiment in made.values():
            experiment.advance(2)
        for number in range(rounds):
            for name in np.random.default_rng(number).permutation(list(made)):
                started = time.perf_counter()
                made[name].advance(1)
                times[name].append((time.perf_counter() - started) * 1e3)
    for name, own in times.items():
        print(f"{name}: {spread(np.array(own))} ms a step")
    return {name: np.array(own) for name, own in times.items()}


def _command(folder: Path, flags: dict[str, Any], cards: int = 0) -> list[str]:
    simulated = ["-m", "tests.simulated_gpu", str(cards)] if cards else []
    argv = [f"--{name}={value}" for name, value in (_TRANSFORMER | flags).items()]
    return [sys.executable, *simulated, "-m", "trainer", *argv, f"--run_dir={folder}"]


def _trained(folder: Path, flags: dict[str, Any], cards: int = 0) -> None:
    subprocess.run(_command(folder, flags, cards), cwd=ROOT, check=True, stdout=subprocess.DEVNULL)


def pipeline(xla: str, rounds: int) -> None:
    flags = {"batch_size": 32, "grad_accum": 8, "intra_op_threads": 1, "xla": xla}
    pins = [f"{layer}=CPU:0" for layer in _FIRST_HALF] + ["block*=CPU:1", "norm=CPU:1"]
    in_turn, overlapped = _race(
        {"in turn, by --place": flags | {"place": pins}, "--pipeline=2": flags | {"pipeline": 2}},
        rounds,
    ).values()
    print(f"times as fast, within rounds: {spread(in_turn / overlapped)}")
    with tempfile.TemporaryDirectory() as folder:
        _trained(Path(folder), flags | {"pipeline": 2, "steps": 8, "trace_steps": "4-8"})
        traces = sorted(Path(folder, "timeline").glob("step_*.json"))
        found = [json.loads(path.read_text())["summary"]["pipeline"] for path in traces]
    print(f"share with both devices busy: {spread(np.array([f['together'] for f in found]))}")


def remat(xla: str, rounds: int) -> None:
    flags = {"batch_size": 16, "xla": xla}
    kept, recomputed = _race(
        {"plain": flags, "--remat": flags | {"remat": "block*"}}, rounds
    ).values()
    print(f"times the step, within rounds: {spread(recomputed / kept)}")


def _peaks(flags: dict[str, Any], cards: int) -> list[float]:
    with tempfile.TemporaryDirectory() as folder:
        _trained(Path(folder), {"steps": 2} | flags, cards)
        peaks = json.loads(Path(folder, "summary.json").read_text())["gpu_peak_memory_mb"]
    return list(peaks.values())


def activations(xla: str, rounds: int) -> None:
    """A batch twice as large adds the activations of one batch, and nothing else."""
    added = []
    for more in ({}, {"remat": "block*"}):
        flags = {"xla": xla, "eval_batch_size": 1, **more}
        small, large = (_peaks(flags | {"batch_size": rows}, 1)[0] for rows in (16, 32))
        print(f"{flags}: a peak of {small:.0f} MB, and {large:.0f} MB at twice the batch")
        added.append(large - small)
    print(f"share of the activations that --remat keeps: {added[1] / added[0]:.2f}")


def workers(xla: str, rounds: int) -> None:
    """Each worker's resident memory during steps, for 1.2 GB of weights and Adam's state."""
    flags = {"model_args": "blocks=2,width=2048", "dataset_args": "length=8", "batch_size": "2"}
    flags |= {"local_workers": "2", "steps": "1000", "log_every": "1", "xla": xla}
    for strategy in ("multi_worker", "sharded"):
        with tempfile.TemporaryDirectory() as folder:
            command = _command(Path(folder), flags | {"strategy": strategy})
            with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, text=True) as job:
                assert job.stdout
                next(line for line in job.stdout if re.match(r"step +2/", line))
                children, sizes = psutil.Process(job.pid).children(), []
                for _ in range(50):
                    sizes.append([child.memory_info().rss / 1e6 for child in children])
                    time.sleep(0.1)
                job.kill()
        print(f"{strategy}: at most {np.max(sizes, axis=0).round()} MB")


def main() -> None:
    parts = {each.__name__: each for each in (pipeline, remat, activations, workers)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--xla", choices=["on", "off"], default="on")
    parser.add_argument("--rounds", type=int, default=9)
    options = parser.parse_args()
    print(hardware())
    parts[options.part](options.xla, options.rounds)


if __name__ == "__main__":
    main()
