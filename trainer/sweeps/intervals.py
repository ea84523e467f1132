"""Means over seeds, with 95% intervals from Student's t."""

import functools
import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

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


@functools.cache
def critical_t(freedom: float) -> float:
    """The t with 95% of the distribution between -t and t, for one degree of freedom or more.

    With t = sqrt(freedom) tan(a), the density is a constant times cos(a) ** (freedom - 1). That
    is smooth, so a Gauss-Legendre sum integrates it to the last few digits.
    """
    nodes, weights = _quadrature()
    scale = math.exp(math.lgamma((freedom + 1) / 2) - math.lgamma(freedom / 2)) / math.sqrt(math.pi)
    low, high = 1.9, 13.0  # it falls from 12.71 at one degree towards 1.96
    for _ in range(50):
        middle = (low + high) / 2
        angle = math.atan(middle / math.sqrt(freedom))
        inside = scale * angle * (weights @ np.cos(angle * nodes) ** (freedom - 1))
        low, high = (middle, high) if inside < _CONFIDENCE else (low, middle)
    return low


@functools.cache
def _quadrature() -> tuple[np.ndarray, np.ndarray]:
    return np.polynomial.legendre.leggauss(128)


def _squared_error(values: Sequence[float]) -> float:
    return statistics.variance(values) / len(values)
