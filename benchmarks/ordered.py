"""`--reduce=ordered` on cifar_cnn: what it costs, and whether a long run has the same bits."""

import argparse
import contextlib
import hashlib
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.racing import ROOT, Stable, hardware, spread
from trainer.run_folder import records

_STRATEGIES = (
    "--strategy=towers --towers=2",
    "--strategy=replicated --towers=2 --input=stream",
    "--strategy=mirrored --towers=2 --input=feed",
    "--strategy=multi_worker --local_workers=2",
)


def speed(rounds: int) -> None:
    names = "trainer --towers=2", "trainer --towers=2 --reduce=ordered"
    with contextlib.closing(Stable()) as stable:
        default, ordered = stable.race(names, "cifar_cnn", rounds, seconds=1.5).values()
    print(f"ms a step: {spread(default)} by default, and {spread(ordered)} ordered")
    print(f"ratio within rounds: {spread(ordered / default)}")


def _outcome(*flags: str) -> str:
    """A hash of the last weights and of every recorded loss."""
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "trainer", "--model=cifar_cnn", f"--run_dir={folder}"]
        subprocess.run([*command, *flags], cwd=ROOT, check=True, stdout=subprocess.DEVNULL)
        recorded = records.read(Path(folder))
        digest = hashlib.sha256(repr([(r["loss"], r.get("eval")) for r in recorded]).encode())
        with np.load(Path(folder, "weights.npz")) as weights:
            for path in sorted(weights):
                digest.update(weights[path].tobytes())
    return f"{digest.hexdigest()[:16]}, test accuracy {recorded[-1]['eval']['accuracy']:.4f}"


def bits(data_dir: str, steps: int) -> bool:
    same = f"--data_dir={Path(data_dir).resolve()}", f"--steps={steps}", "--eval_every=0"
    outcomes = set()
    for strategy in _STRATEGIES:
        outcomes.add(
            outcome := _outcome("--dataset=cifar10", "--reduce=ordered", *same, *strategy.split())
        )
        print(f"{strategy:<50}{outcome}", flush=True)
    return len(outcomes) == 1


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["speed", "bits"])
    parser.add_argument("--rounds", type=int, default=21, help="for `speed`")
    parser.add_argument("--data_dir", default=".", help="CIFAR-10's folder, for `bits`")
    parser.add_argument("--steps", type=int, default=1000, help="for `bits`")
    options = parser.parse_args()
    print(hardware())
    if options.part == "speed":
        speed(options.rounds)
        return 0
    return int(not bits(options.data_dir, options.steps))


if __name__ == "__main__":
    sys.exit(main())
