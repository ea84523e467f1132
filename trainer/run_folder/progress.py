"""What a run knows of itself beyond its variables. It is saved with each checkpoint."""

import dataclasses
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from trainer.base.errors import UsageError, suggest
from trainer.config.schema import Config

_LOWER_IS_BETTER = re.compile(r"loss|err|(^|_)(r?mse|mae|mape|nll|perplexity)($|_)")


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
    def restored(cls, saved: Mapping[str, Any], config: Config) -> "Progress":
        progress = cls(**saved)
        if criterion(config) not in (None, progress.best_of):
            progress = dataclasses.replace(
                progress, best_value=None, best_step=None, evaluations_since_best=0
            )
        if progress.target and config.target_accuracy not in (None, progress.target["accuracy"]):
            progress.target = None
        return progress

    def note_evaluation(
        self, figures: Mapping[str, Mapping[str, float]], step: int, config: Config
    ) -> None:
        """Judges by validation data where there is some."""
        judged = figures.get("validation") or figures["test"]
        if best_of := criterion(config):
            mode, _, name = best_of.partition(" ")
            value, sign = _figure(judged, name, "best_metric"), 1 if mode == "max" else -1
            self.best_of = best_of
            self.evaluations_since_best += 1
            if not math.isnan(value) and (
                self.best_value is None or sign * value > sign * self.best_value
            ):
                self.best_value, self.best_step, self.evaluations_since_best = value, step, 0
        target = config.target_accuracy
        if target and _figure(judged, "accuracy", "target_accuracy") >= target and not self.target:
            self.target = {"accuracy": target, "step": step, "seconds": self.train_seconds}

    def out_of_patience(self, config: Config) -> bool:
        return config.patience is not None and self.evaluations_since_best >= config.patience


def check_metrics(figures: Mapping[str, float], config: Config) -> None:
    """Refuses flags that name a figure which evaluation does not give."""
    Progress().note_evaluation({"test": figures}, 0, config)


def criterion(config: Config) -> str | None:
    name = config.best_metric or ("loss" if config.patience else None)
    if name is None:
        return None
    guess = "min" if _LOWER_IS_BETTER.search(name) else "max"
    return f"{guess if config.best_mode == 'auto' else config.best_mode} {name}"


def _figure(figures: Mapping[str, float], name: str, flag: str) -> float:
    if name not in figures:
        raise UsageError(f"--{flag}: evaluation gives no {name!r}. {suggest(name, figures)}")
    return figures[name]
