"""Compares a contender's weights with TensorFlow's, in units of how far those moved.

So a step that does nothing has an error of 1, however small the learning rate.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from .bundle import Bundle, thinned
from .contender import Contender

# The largest error allowed after each step. The second step uses the momentum and the schedule.
# Rounding changes which input of a max pool wins, and Muon magnifies that: bfloat16 alone gives
# about 0.2 and then 0.4, and a third step would leave no gap to a wrong batch's error, over 1.
EXACT, ROUNDED = (0.02, 0.02), (0.5, 0.8)
CHECK_STEPS = len(EXACT)


class Verdict(NamedTuple):
    step: int
    path: str  # of the weight with the largest error
    error: float
    limit: float

    @property
    def passed(self) -> bool:
        return self.error <= self.limit


def check(
    contender: Contender, bundle: Bundle, precision: str, limits: Sequence[float]
) -> Iterator[Verdict]:
    first, reached = thinned(bundle.first, bundle.stride), bundle.reached[precision]
    for step, (expected, limit) in enumerate(zip(reached, limits, strict=True), 1):
        contender.reset()
        contender.run(step)
        found = thinned(contender.weights(), bundle.stride)
        errors = {path: error(w, expected[path], first[path]) for path, w in found.items()}
        worst = max(errors, key=errors.__getitem__)
        yield Verdict(step, worst, errors[worst], limit)


def error(found: np.ndarray, expected: np.ndarray, first: np.ndarray) -> float:
    """Infinite for a weight that is not finite, and for a frozen one that moved."""
    missed, moved = (float(np.linalg.norm(other - expected)) for other in (found, first))
    if missed == 0:
        return 0.0
    return missed / moved if moved and math.isfinite(missed) else math.inf
