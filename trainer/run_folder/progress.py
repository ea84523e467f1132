"""What a run knows of itself beyond its variables. It is saved with each checkpoint."""

import dataclasses
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from trainer.base.errors import UsageError, suggest

_LOWER_IS_BETTER = re.compile(r"loss|err|(^|_)(r?mse|mae|mape|nll|perplexity)($|_)")


class Goals(NamedTuple):
    """What evaluations are judged by: the flags of these names."""

    best_metric: str | None = None
    best_mode: str = "auto"
    patience: int | None = None
    target_accuracy: float | None = None

    @property
    def criterion(self) -> str | None:
        """Such as "max accuracy"."""
        name = self.best_metric or ("loss" if self.patience else None)
        if name is None:
            return None
        return f"{best_mode_of(name) if self.best_mode == 'auto' else self.best_mode} {name}"


@dataclass
class Progress:
    shards: int = 0  # the micro-batches of a step, by their name in a checkpoint
    replicas: int = 0
    recorded_step: int = 0  # that of the last record
    train_seconds: float = 0.0
    step_ms: float | None = None
    best_of: str | None = None  # such as "max accuracy"
    best_value: float | None = None
    best_step: int | None = None
    evaluations_since_best: int = 0
    target: dict[str, Any] | None = None  # accuracy, step and seconds, once it is reached

    @classmethod
    def restored(cls, saved: Mapping[str, Any], goals: Goals) -> "Progress":
        progress = cls(**saved)
        if goals.criterion not in (None, progress.best_of):
            progress = dataclasses.replace(
                progress, best_value=None, best_step=None, evaluations_since_best=0
            )
        if progress.target and goals.target_accuracy not in (None, progress.target["accuracy"]):
            progress.target = None
        return progress

    def note_evaluation(
        self, figures: Mapping[str, Mapping[str, float]], step: int, goals: Goals
    ) -> None:
        """Judges by validation data where there is some."""
        judged = figures.get("validation") or figures["test"]
        if best_of := goals.criterion:
            mode, _, name = best_of.partition(" ")
            value, sign = _figure(judged, name, "best_metric"), 1 if mode == "max" else -1
            self.best_of = best_of
            self.evaluations_since_best += 1
            if not math.isnan(value) and (
                self.best_value is None or sign * value > sign * self.best_value
            ):
                self.best_value, self.best_step, self.evaluations_since_best = value, step, 0
        target = goals.target_accuracy
        if target and _figure(judged, "accuracy", "target_accuracy") >= target and not self.target:
            self.target = {"accuracy": target, "step": step, "seconds": self.train_seconds}

    def out_of_patience(self, goals: Goals) -> bool:
        return goals.patience is not None and self.evaluations_since_best >= goals.patience


def check_metrics(figures: Mapping[str, float], goals: Goals) -> None:
    """Refuses flags that name a figure which evaluation does not give."""
    Progress().note_evaluation({"test": figures}, 0, goals)


def best_mode_of(metric: str) -> str:
    return "min" if _LOWER_IS_BETTER.search(metric) else "max"


def _figure(figures: Mapping[str, float], name: str, flag: str) -> float:
    if name not in figures:
        raise UsageError(f"--{flag}: evaluation gives no {name!r}. {suggest(name, figures)}")
    return figures[name]
