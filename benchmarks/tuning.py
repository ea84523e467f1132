"""How close `tune` comes to an exhaustive search of the same space, on three small models.

    python -m benchmarks.tuning [--models mlp conv gpt] [--only towers,threads,xla] [--budget 180]

Every setting is timed between two turns of the original, and the fastest dozen again for longer.
The best two of those then race, in fresh rounds, with the original and with the flags that `tune`
wrote. The target is a gap of 5% at most.
"""

import argparse
import contextlib
import math
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.racing import ROOT, hardware
from trainer.config.schema import Config
from trainer.tuning.processes import Processes
from trainer.tuning.search import Failed
from trainer.tuning.space import Setting, Space

MODELS = {
    "mlp": {"model": "mlp", "dataset": "fashion_sample", "towers": "2"},
    "conv": {"model": "cifar_cnn", "dataset": "fashion_sample", "batch_size": "16", "towers": "2"},
    "gpt": {
        "model": "gpt",
        "dataset": str(ROOT / "README.md"),
        "model_args": "layers=1,heads=2,width=64",
        "context": "32",
        "grad_accum": "2",
    },
    "rbm": {"model": "rbm", "dataset": "fashion_sample"},
}
_TURN_SECONDS, _PATIENCE_SECONDS = 0.1, 60
_SHORTLIST, _SHORTLIST_ROUNDS, _FINALISTS = 12, 9, 2


def tuned(flags: dict[str, str], budget: float, only: str) -> Setting:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "tuned.cfg")
        argv = [f"--{name}={value}" for name, value in flags.items()]
        argv += [f"--budget={budget}", f"--only={only}", f"--output={path}"]
        command = [sys.executable, "-m", "trainer", "tune", *argv]
        subprocess.run(command, check=True, stdout=sys.stderr)
        return Setting.of(Config(config=path))


def ratios(timer: Processes, settings: list[Setting], rounds: int) -> dict[Setting, float]:
    """Each one's median time over the original's, in rounds that have them all."""
    taken: dict[Setting, list[float]] = {setting: [] for setting in settings}
    for number in range(rounds):
        order = list(dict.fromkeys([*settings, timer.original]))[:: -1 if number % 2 else 1]
        seconds = {s: timer.step_seconds(s, timer.now() + _PATIENCE_SECONDS) for s in order}
        for setting in settings:
            taken[setting].append(seconds[setting] / seconds[timer.original])
    return {setting: statistics.median(each) for setting, each in taken.items()}


def compare(name: str, budget: float, only: str, rounds: int) -> str:
    flags = MODELS[name]
    choice = tuned(flags, budget, only)
    with contextlib.closing(Processes(flags, _TURN_SECONDS)) as timer:
        facts = timer.open(timer.now() + 10 * _PATIENCE_SECONDS).facts
        space = Space(Config(**flags), facts, only.split(",") if only else ())
        found: dict[Setting, float] = {}
        for setting in sorted(space.everything(), key=lambda each: str(each.threads)):
            try:
                found |= ratios(timer, [setting], 2)
            except Failed:
                found[setting] = math.inf
            print(f"{found[setting]:6.2f}  {setting.in_words(space.original)}", file=sys.stderr)
        working = [setting for setting in found if found[setting] < math.inf]
        shortlist = sorted(working, key=found.__getitem__)[:_SHORTLIST]
        again = {s: ratios(timer, [s], _SHORTLIST_ROUNDS)[s] for s in shortlist}
        fastest = sorted(again, key=again.__getitem__)[:_FINALISTS]
        final = ratios(timer, list(dict.fromkeys([choice, *fastest, space.original])), rounds)
    best = min(final, key=final.__getitem__)
    cells = [f"`{s.in_words(space.original)}`, {1 / final[s]:.2f}" for s in (choice, best)]
    return (
        f"| {name} | {len(found)} | {' | '.join(cells)} | {final[choice] / final[best] - 1:.1%} |"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=["mlp", "conv", "gpt"])
    parser.add_argument(
        "--only", default="", help="as for tune; the whole space takes half an hour a model"
    )
    parser.add_argument("--budget", type=float, default=180)
    parser.add_argument("--rounds", type=int, default=21)
    options = parser.parse_args()
    print(hardware())
    print(
        "| Model | Settings | tune's, and its speed | The best of all | Gap |\n" + "|---" * 5 + "|"
    )
    for name in options.models:
        print(compare(name, options.budget, options.only, options.rounds), flush=True)


if __name__ == "__main__":
    main()
