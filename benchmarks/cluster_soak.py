"""Checks that two workers last: flat use of resources over a long run, and staggered starts."""

import argparse
import contextlib
import random
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import psutil

from benchmarks.racing import ROOT
from trainer.cluster import local

_FLAGS = ("--model=mlp", "--dataset=fashion_sample", "--strategy=multi_worker")
_WARM_UP = 0.1  # the share of the run in which pools and caches may still fill
_START_SECONDS = 300


class Use(NamedTuple):
    threads: int
    open_files: int
    memory_mb: int


# Thread pools and connections come and go by a few. One thread or 2 kB a step would be far more.
_ALLOWED_GROWTH = Use(threads=8, open_files=4, memory_mb=30)


def long_run(folder: Path, steps: int) -> list[str]:
    """Compares each worker's peak in the first and the last third of the run after its warm-up."""
    flags = [f"--steps={steps}", f"--log_every={max(steps // 100, 1)}", f"--run_dir={folder}"]
    samples: list[list[Use]] = []
    with _workers(flags, delays=(0, 0)) as workers:
        assert workers[0].stdout
        for line in workers[0].stdout:
            step = re.match(r"step +([\d,]+)/", line)
            if step and _WARM_UP * steps <= int(step[1].replace(",", "")) < steps:
                with contextlib.suppress(psutil.NoSuchProcess):  # its exit code tells
                    samples.append([_use(worker.pid) for worker in workers])
            elif not step:
                print(line, end="", flush=True)
        if problems := _failures(workers):
            return problems
    if not (third := len(samples) // 3):
        return ["the run is too short to measure; raise --steps"]
    for worker, uses in enumerate(zip(*samples, strict=True)):
        for name, allowed in _ALLOWED_GROWTH._asdict().items():
            series = [getattr(use, name) for use in uses]
            early, late = max(series[:third]), max(series[-third:])
            print(f"worker {worker} {name}: {early} early, {late} late", flush=True)
            if late - early > allowed:
                problems.append(f"worker {worker}'s {name} grew from {early} to {late}")
    return problems


def staggered_starts(folder: Path, starts: int, seed: int) -> list[str]:
    """One worker starts 3 to 5 s late: the chief in every fourth start, and else the other."""
    draws, problems, passed = random.Random(seed), [], 0
    for number in range(starts):
        late = draws.uniform(3, 5)
        flags = ["--steps=5", "--xla=off", f"--run_dir={folder / str(number)}"]
        with _workers(flags, delays=(late, 0) if number % 4 == 3 else (0, late)) as workers:
            failures = _failures(workers)
        problems += [f"start {number}: {failure}" for failure in failures]
        passed += not failures
    print(f"{passed} of {starts} staggered starts succeeded.")
    return problems


@contextlib.contextmanager
def _workers(
    flags: Sequence[str], delays: Sequence[float]
) -> Iterator[list[subprocess.Popen[str]]]:
    addresses = ",".join(local.free_addresses(len(delays)))
    command = [sys.executable, "-m", "trainer", *_FLAGS, *flags, f"--workers={addresses}"]
    started: dict[int, subprocess.Popen[str]] = {}
    try:
        for delay, index in sorted((delay, index) for index, delay in enumerate(delays)):
            time.sleep(delay)
            started[index] = subprocess.Popen(
                [*command, f"--worker_index={index}"],
                cwd=ROOT,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
            )
        yield [started[index] for index in sorted(started)]
    finally:
        for worker in started.values():
            worker.kill()
            worker.wait()


def _failures(workers: Sequence[subprocess.Popen[str]]) -> list[str]:
    outputs = [worker.communicate(timeout=_START_SECONDS)[0] for worker in workers]
    return [
        f"worker {index} exited with {worker.returncode}\n{output}"
        for index, (worker, output) in enumerate(zip(workers, outputs, strict=True))
        if worker.returncode
    ]


def _use(pid: int) -> Use:
    process = psutil.Process(pid)
    return Use(process.num_threads(), process.num_fds(), process.memory_info().rss // 10**6)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=20_000, help="0 skips the long run")
    parser.add_argument("--starts", type=int, default=20, help="0 skips the staggered starts")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    problems = []
    with tempfile.TemporaryDirectory() as folder:
        if options.steps:
            problems += long_run(Path(folder, "long"), options.steps)
        if options.starts:
            problems += staggered_starts(Path(folder), options.starts, options.seed)
    print("\n".join(problems) or "All checks passed.")
    return int(bool(problems))


if __name__ == "__main__":
    sys.exit(main())
