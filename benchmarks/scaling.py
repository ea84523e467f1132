"""Start-up against `import tensorflow`, and memory by steps and by data."""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.racing import ROOT, UNCACHED, hardware, spread
from trainer.run_folder import records


def _seconds_until(line_start: str, command: list[str]) -> float:
    started = time.perf_counter()
    with subprocess.Popen(
        [sys.executable, "-u", *command],
        cwd=ROOT,
        env=UNCACHED,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ) as process:
        assert process.stdout
        for line in process.stdout:
            if line.startswith(line_start):
                process.kill()
                return time.perf_counter() - started
    raise SystemExit(f"{command} failed: {line}")


def _to_first_step(*flags: str) -> float:
    with tempfile.TemporaryDirectory() as folder:
        return _seconds_until(
            "step ", ["-m", "trainer", "--log_every=1", f"--run_dir={folder}", *flags]
        )


def start_up(data_dir: str, rounds: int) -> None:
    cifar = ["--dataset=cifar10", f"--data_dir={Path(data_dir).resolve()}"]
    importing, starting = np.array(
        [
            [
                _seconds_until("done", ["-c", "import tensorflow; print('done')"]),
                _to_first_step("--towers=2", *cifar),
            ]
            for _ in range(rounds)
        ]
    ).T
    print(
        f"import tensorflow: {spread(importing)} s; cifar_cnn --towers=2 to the end of its first "
        f"step: {spread(starting)} s; more by {spread(starting - importing)} s"
    )


def _peaks(steps: int, *flags: str) -> dict[int, float]:
    """A tiny model's peak memory in MB, by step."""
    with tempfile.TemporaryDirectory() as folder:
        model = ["--model=mlp", "--model_args=hidden=8", f"--steps={steps}", f"--run_dir={folder}"]
        subprocess.run(
            [sys.executable, "-m", "trainer", *model, *flags],
            cwd=ROOT,
            check=True,
            stdout=subprocess.DEVNULL,
        )
        return {record["step"]: record["peak_memory_mb"] for record in records.read(Path(folder))}


def memory(steps: int) -> None:
    for flags in ([], ["--input=stream", "--towers=2", "--xla=off"]):
        peaks = _peaks(steps, "--dataset=fashion_sample", *flags)
        shown = ", ".join(
            f"{peaks[step]:.0f} MB at {step:,}" for step in (steps // 10, steps // 2, steps)
        )
        print(f"peak memory, {' '.join(flags) or 'resident'}: {shown}", flush=True)


def large_data() -> None:
    with tempfile.TemporaryDirectory() as folder:
        for rows, modes in ((75_000, ["stream"]), (750_000, ["stream", "resident"])):
            images = np.lib.format.open_memmap(
                f"{folder}/x_train.npy", "w+", np.uint8, (rows, 32, 32, 3)
            )
            images[:, 0, 0, 0] = np.arange(rows) % 10 * 25
            np.save(f"{folder}/y_train.npy", np.arange(rows) % 10)
            images.flush()
            for mode in modes:
                flags = [f"--dataset={folder}/x_train.npy", f"--input={mode}", "--batch_size=256"]
                peak = _peaks(1000, *flags)[1000]
                print(f"{images.nbytes / 1e6:,.0f} MB of images, {mode}: peak {peak:,.0f} MB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["start", "memory", "data"])
    parser.add_argument("--data_dir", default=".", help="CIFAR-10's folder, for `start`")
    options = parser.parse_args()
    print(hardware())
    if options.part == "start":
        start_up(options.data_dir, rounds=5)
    elif options.part == "memory":
        memory(200_000)
    else:
        large_data()


if __name__ == "__main__":
    main()
