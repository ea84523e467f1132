import math

import numpy as np
import pytest
from scipy import stats

from trainer.sweeps import intervals


def test_the_critical_value_has_its_closed_forms():
    assert intervals.critical_t(1) == pytest.approx(math.tan(0.475 * math.pi), rel=1e-8)
    assert intervals.critical_t(2) == pytest.approx(0.95 * math.sqrt(2 / (1 - 0.95**2)), rel=1e-8)


@pytest.mark.parametrize("freedom", [1, 1.01, 1.5, 2, 2.7, 4, 9, 30, 999, 50_000])
def test_the_critical_value_encloses_95_percent_of_the_density(freedom):
    end, (nodes, weights) = intervals.critical_t(freedom), np.polynomial.legendre.leggauss(200)
    scale = math.exp(math.lgamma((freedom + 1) / 2) - math.lgamma(freedom / 2))
    density = (1 + (end * nodes) ** 2 / freedom) ** (-(freedom + 1) / 2)
    inside = scale / math.sqrt(freedom * math.pi) * end * (weights @ density)
    assert inside == pytest.approx(0.95, abs=1e-9)


@pytest.mark.parametrize("seed", range(20))
def test_intervals_are_scipys(seed):
    random = np.random.default_rng(seed)
    left, right = (
        random.normal(random.normal(), 10 ** random.uniform(-3, 1), random.integers(2, 9)).tolist()
        for _ in range(2)
    )
    for ours, theirs in (
        (intervals.estimate(left), stats.ttest_1samp(left, 0)),
        (intervals.difference(left, right), stats.ttest_ind(left, right, equal_var=False)),
    ):
        ends = (ours.mean - ours.margin, ours.mean + ours.margin)
        assert ends == pytest.approx(tuple(theirs.confidence_interval()), rel=1e-6)


def test_one_value_has_no_interval_and_equal_values_an_empty_one():
    assert intervals.estimate([0.3]) == (0.3, None, 1)
    assert intervals.difference([1.0], [0.5, 0.5]) == (0.5, None, 1)
    assert intervals.difference([1.0, 1.0], [0.5, 0.5]) == (0.5, 0, 2)
