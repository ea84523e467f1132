"""The loss of a preset on tiny Shakespeare, and its time over the published recipe's in PyTorch."""

import argparse
import contextlib
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.racing import ROOT, UNCACHED, Stable, hardware, spread
from trainer import Config
from trainer.base.console import table

_PYTORCH = ("PyTorch, eager", "PyTorch, compiled")


def _train(preset: str, text: Path, seed: int) -> tuple[float, float]:
    """The loss at the end, and the seconds of building, compiling and training."""
    with tempfile.TemporaryDirectory() as folder:
        flags = [f"--config={preset}", f"--dataset={text}", f"--seed={seed}", "--eval_every=0"]
        command = [sys.executable, "-m", "trainer", *flags, f"--run_dir={folder}"]
        subprocess.run(command, cwd=ROOT, env=UNCACHED, check=True, stdout=subprocess.DEVNULL)
        summary = json.loads(Path(folder, "summary.json").read_text())
    return summary["eval"]["loss"], summary["train_seconds"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dataset", type=Path, required=True)
    parser.add_argument("--presets", nargs="+", default=["shakespeare", "shakespeare_fast"])
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument(
        "--peers_python",
        default=os.environ.get("TRAINER_PEERS_PYTHON"),
        help="an interpreter with torch",
    )
    options = parser.parse_args()

    print(hardware())
    rows, steps = [], Config(config="shakespeare").steps or 0
    with contextlib.closing(Stable(options.peers_python)) as stable:
        if not stable.has(_PYTORCH[0]):
            parser.error("PyTorch is not installed. Name a Python that has it with --peers_python.")

        def recipe_seconds() -> float:
            """At PyTorch's best step, which leaves out its compilation."""
            return steps * min(stable.seconds(name, "gpt", 30) / 30 for name in _PYTORCH)

        recipe_seconds()  # builds and compiles
        for preset in options.presets:
            results = []
            for seed in range(options.seeds):
                before = recipe_seconds()
                loss, seconds = _train(preset, options.dataset.resolve(), seed)
                peer = (before + recipe_seconds()) / 2
                results.append([loss, seconds, peer, seconds / peer])
                print(f"{preset} seed {seed}: {np.round(results[-1], 4).tolist()}", flush=True)
            rows.append([preset, *map(spread, np.array(results).T)])
    print(table([["preset", "loss", "seconds", "the recipe in PyTorch", "ratio"], *rows]))


if __name__ == "__main__":
    main()
