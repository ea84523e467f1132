"""Means over seeds, with 95% intervals from Student's t."""

import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

_CONFIDENCE = 0.95


class Estimate(NamedTuple):
    mean: float
    margin: float | None  # half the interval's width; one value has none
    n: int


def estimate(values: Sequence[float]) -> Estimate:
    count = len(values)
    margin = critical_t(count - 1) * math.sqrt(_squared_error(values)) if count > 1 else None
    return Estimate(statistics.mean(values), margin, count)


def difference(left: Sequence[float], right: Sequence[float]) -> Estimate:
    """Welch's interval, which lets the two spreads differ."""
    gap, count = statistics.mean(left) - statistics.mean(right), min(len(left), len(right))
    if count < 2:
        return Estimate(gap, None, count)
    total = _squared_error(left) + _squared_error(right)
    if not total:
        return Estimate(gap, 0.0, count)
    freedom = 1 / sum((_squared_error(v) / total) ** 2 / (len(v) - 1) for v in (left, right))
    return Estimate(gap, critical_t(freedom) * math.sqrt(total), count)


def critical_t(freedom: float) -> float:
    """The t with 95% of the distribution between -t and t."""
    from scipy.special import stdtrit

    return float(stdtrit(freedom, (1 + _CONFIDENCE) / 2))


def _squared_error(values: Sequence[float]) -> float:
    return statistics.variance(values) / len(values)
