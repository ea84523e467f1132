"""The timelines in a run folder. No TensorFlow."""

import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from trainer.base import console
from trainer.run_folder.folder import TIMELINE

_MOST_READ = 40  # traces of one worker, however many it wrote


def folder_of(run: Path, worker: int) -> Path:
    return run / TIMELINE / f"worker_{worker}" if worker else run / TIMELINE


def path_of(run: Path, worker: int, step: int) -> Path:
    return folder_of(run, worker) / f"step_{step:06d}.json"


def traced_steps(run: Path) -> dict[int, list[int]]:
    """By worker, for those that have any."""

    def numbers(folder: Path, pattern: str) -> list[int]:
        matches = (re.fullmatch(pattern, path.name) for path in folder.glob("*"))
        return sorted(int(match[1]) for match in matches if match)

    workers = [0, *numbers(run / TIMELINE, r"worker_(\d+)")]
    found = {worker: numbers(folder_of(run, worker), r"step_(\d+)\.json") for worker in workers}
    return {worker: steps for worker, steps in found.items() if steps}


def read(path: Path) -> dict[str, Any]:
    return json.loads(path.read_bytes())


def summaries(
    run: Path, worker: int, steps: Sequence[int], most: int = _MOST_READ
) -> list[dict[str, Any]]:
    """Of all these steps, or of `most` that are evenly spread, from the first to the last."""
    count = min(len(steps), most)
    found = []
    for index in range(count):
        path = path_of(run, worker, steps[index * (len(steps) - 1) // max(count - 1, 1)])
        try:
            found.append(read(path)["summary"])
        except (OSError, ValueError, KeyError, TypeError):
            console.warn(f"{path} is damaged, and is left out.")
    return found


def by_time(found: Sequence[Mapping[str, Any]]) -> list[Mapping[str, Any]]:
    """The quickest first. A first step, which sets kernels up, is left out if there are others."""
    return sorted([s for s in found if not s["first"]] or found, key=lambda s: s["step_ms"])


def typical(found: Sequence[Mapping[str, Any]]) -> Mapping[str, Any]:
    ranked = by_time(found)
    return ranked[(len(ranked) - 1) // 2]
