"""Time to accuracy on CIFAR-10, in seconds and in steps of the tutorial network under `fit`."""

import argparse
import contextlib
import json
import math
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.racing import ROOT, UNCACHED, Stable, hardware, spread
from trainer import Config
from trainer.base.console import table
from trainer.run_folder import records


def _train(preset: str, seed: int, flags: list[str]) -> tuple[dict[str, Any], list[dict[str, Any]]]:
    """Evaluates five times for the curve, and with test-time augmentation once, at the end."""
    config = Config(config=preset)
    every = math.ceil((config.epochs or 1) * 50_000 / config.batch_size / 5)
    with tempfile.TemporaryDirectory() as folder:

        def trainer(*argv: str) -> bytes:
            command = [sys.executable, "-m", "trainer", *argv, f"--run_dir={folder}"]
            return subprocess.check_output(command, cwd=ROOT, env=UNCACHED)

        trainer(
            f"--config={preset}",
            f"--seed={seed}",
            f"--eval_every={every}",
            "--model_args=tta=false",
            *flags,
        )
        scores = json.loads(trainer("eval", "--model_args=tta=true", "--towers=2", "--json"))
        summary = json.loads(Path(folder, "summary.json").read_text())
        return summary | scores, records.read(Path(folder))


def _plot(curves: dict[str, list[list[dict[str, Any]]]], path: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 3.6), dpi=110, layout="constrained")
    axes = figure.subplots()
    for number, (preset, runs) in enumerate(curves.items()):
        for seed, run in enumerate(runs):
            points = [(r["train_seconds"], 100 * r["eval"]["accuracy"]) for r in run if "eval" in r]
            axes.plot(
                *zip(*points, strict=True), ".-", color=f"C{number}", label=None if seed else preset
            )
    axes.set(
        xlabel="training seconds, compilation included",
        ylabel="test accuracy, %",
        xlim=0,
        title=f"CIFAR-10 on {hardware()}; a line a seed",
    )
    axes.grid(alpha=0.3)
    axes.legend(loc="lower right")
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, epilog="Other flags go to the runs.", allow_abbrev=False
    )
    parser.add_argument("--data_dir", required=True)
    parser.add_argument("--presets", nargs="+", default=["cifar86", "cifar90"])
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--plot", help="a PNG to draw accuracy against time in")
    options, flags = parser.parse_known_args()

    print(hardware())
    rows = []
    curves: dict[str, list[list[dict[str, Any]]]] = {}
    with contextlib.closing(Stable()) as stable:

        def fit_step() -> float:
            return stable.seconds("fit, default", "cifar_cnn", 60) / 60

        fit_step()  # builds and traces
        for preset in options.presets:
            results, curves[preset] = [], []
            for seed in range(options.seeds):
                before = fit_step()
                summary, run = _train(
                    preset, seed, [f"--data_dir={Path(options.data_dir).resolve()}", *flags]
                )
                unit, scores = (before + fit_step()) / 2, summary["eval"]
                seconds = summary["time_to_target"] or np.inf  # a miss counts as never
                results.append(
                    [scores["accuracy"], scores["accuracy_tta"], seconds, seconds / unit]
                )
                curves[preset].append(run)
                print(
                    f"{preset} seed {seed}: {np.round(results[-1], 4).tolist()}, fit step "
                    f"{unit * 1e3:.0f} ms",
                    flush=True,
                )
            plain, augmented, seconds, steps = np.array(results).T
            rows.append(
                [
                    preset,
                    spread(100 * plain),
                    spread(100 * augmented),
                    f"{np.median(seconds):.0f}",
                    f"{np.median(steps):.0f}",
                ]
            )
    print(table([["preset", "test %", "with TTA", "seconds to target", "in fit steps"], *rows]))
    if options.plot:
        _plot(curves, options.plot)


if __name__ == "__main__":
    main()
