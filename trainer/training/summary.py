"""The records of metrics.jsonl, and summary.json."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from trainer.devices.usage import usage
from trainer.engine.state import Counters
from trainer.run_folder import provenance
from trainer.run_folder.folder import FORMAT_VERSION
from trainer.run_folder.progress import Progress

Figures = Mapping[str, Mapping[str, float]]  # by split


@dataclass(frozen=True)
class Summarizer:
    choices: Mapping[str, Any]  # the summary's entries that are known before the first step
    batch_size: float  # on average
    examples: int | None
    devices: Sequence[str]  # of this process
    counters: Sequence[Counters]  # of each phase
    progress: Progress
    has_target: bool
    take_norms: Callable[[], dict[str, Any]] = dict
    tokens_per_example: int | None = None  # of a corpus
    step_flops: float | None = None
    peak_flops: float | None = None  # a second, of all the run's cards
    offset: int = 0  # see `InputPlan`

    def record(
        self, step: int, metrics: Mapping[str, float], step_ms: float | None, figures: Figures
    ) -> dict[str, Any]:
        found: dict[str, Any] = {"step": step}
        if self.examples:
            found["epoch"] = round((step * self.batch_size + self.offset) / self.examples, 4)
        found |= {name: value for name, value in metrics.items() if name not in found}
        found |= {name: value for name, value in self.take_norms().items() if name not in found}
        found["learning_rate"] = float(self._most_often().rate.numpy())
        found |= self._loss_scaling() | self._speed(step_ms) | usage(self.devices)
        by_split = {"eval" if split == "test" else split: dict(f) for split, f in figures.items()}
        return found | by_split

    def summary(self, step: int, figures: Figures, status: str) -> dict[str, Any]:
        progress = self.progress
        split = next((name for name in ("test", "validation") if name in figures), None)
        found = {
            "format_version": FORMAT_VERSION,
            "status": status,
            "step": step,
            **self.choices,
            **self._speed(progress.step_ms),
            **self._loss_scaling(),
            **usage(self.devices),
            "eval": dict(figures[split]) if split else {},
            "eval_split": split,
            "validation": figures.get("validation"),
            **{name: dict(own) for name, own in figures.items() if name.startswith("eval_")},
            "target": progress.target,
            "versions": provenance.versions(),
        }
        if self.has_target:
            found["time_to_target"] = progress.target["seconds"] if progress.target else None
        if progress.best_of and progress.best_step is not None:
            mode, _, metric = progress.best_of.partition(" ")
            found["best"] = {
                "metric": metric,
                "mode": mode,
                "value": progress.best_value,
                "step": progress.best_step,
            }
        return {
            key: value
            for key, value in found.items()
            if value is not None or key not in ("validation", "stands_in_for", "target")
        }

    def _speed(self, step_ms: float | None) -> dict[str, Any]:
        tokens = self.batch_size * (self.tokens_per_example or 0)
        return {
            "step_ms": step_ms and float(f"{step_ms:.5g}"),
            "examples_per_second": step_ms and round(self.batch_size / step_ms * 1e3, 1),
            **({"tokens_per_second": step_ms and round(tokens / step_ms * 1e3)} if tokens else {}),
            **self._arithmetic(step_ms),
            "train_seconds": round(self.progress.train_seconds, 3),
        }

    def _arithmetic(self, step_ms: float | None) -> dict[str, float | None]:
        if not self.step_flops:
            return {}
        rate = step_ms and self.step_flops / step_ms * 1e3
        found = {"flops_per_second": rate and float(f"{rate:.4g}")}
        return found | (
            {"mfu": rate and float(f"{rate / self.peak_flops:.3g}")} if self.peak_flops else {}
        )

    def _loss_scaling(self) -> dict[str, Any]:
        """The lowest of the phases' scales, and the updates that they skipped."""
        counters = [each.existing() for each in self.counters]
        if "loss_scale" not in counters[0]:
            return {}
        return {
            "loss_scale": min(each["loss_scale"].numpy().item() for each in counters),
            "skipped_steps": sum(each["skipped_steps"].numpy().item() for each in counters),
        }

    def _most_often(self) -> Counters:
        return max(self.counters, key=lambda each: each.step.numpy())


def numbers_in(logs: Mapping[str, Any]) -> dict[str, float]:
    """The entries of Keras's `logs` that a record can hold."""
    arrays = {name: np.asarray(value) for name, value in logs.items()}
    return {n: float(a) for n, a in arrays.items() if not a.ndim and a.dtype.kind in "biuf"}
