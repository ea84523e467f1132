"""The vector of numbers that batches add up for their metrics, and how it is read."""

import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from trainer.engine.loss.stateful_metrics import StatefulMetric


@dataclass(frozen=True)
class Tallies:
    """It holds each mean, the weight of each weighted one, and the stateful metrics' variables."""

    means: tuple[str, ...]  # the loss first
    weighted: tuple[str, ...]
    stateful: tuple[StatefulMetric, ...]

    @property
    def size(self) -> int:
        return len(self.means) + len(self.weighted) + sum(each.size for each in self.stateful)

    @property
    def tracks_loss(self) -> bool:
        """Whether a model's own step reports the loss by a tracker."""
        return any(each.name == "loss" for each in self.stateful)

    @property
    def names(self) -> tuple[str, ...]:
        with warnings.catch_warnings(action="ignore"):  # of metrics that have seen no example
            return tuple(self.results(np.zeros(self.size), 1))

    @property
    def signs(self) -> dict[str, float]:
        """By name, 1 for a stateful metric of which more is better, -1 for less, and else 0."""
        with warnings.catch_warnings(action="ignore"):
            return {name: sign for each in self.stateful for name, sign in each.signs().items()}

    def results(self, sums: np.ndarray, batches: float) -> dict[str, float]:
        """`sums` is the sum of the vectors of so many global batches."""
        counts = dict.fromkeys(self.means, batches) | self.weights_in(sums[len(self.means) :])
        means = {
            name: float(total / counts[name]) if counts[name] else 0.0
            for name, total in zip(self.means, sums, strict=False)
        }
        stateful = self.stateful_results(sums[len(self.means) :])
        return means | stateful | ({} if self.tracks_loss else {"loss": means["loss"]})

    def weights_in(self, rest: np.ndarray) -> dict[str, float]:
        """`rest` is the vector without its means."""
        return dict(zip(self.weighted, rest.tolist(), strict=False))

    def stateful_results(self, rest: np.ndarray) -> dict[str, float]:
        found: dict[str, float] = {}
        for metric, added in self.added_to_each(rest):
            found |= metric.results(added)
        return found

    def added_to_each(self, rest: Any) -> Iterator[tuple[StatefulMetric, Any]]:
        start = len(self.weighted)
        for metric in self.stateful:
            yield metric, rest[start : start + metric.size]
            start += metric.size
