"""Tells a fault from rounding, in one step that the engine and Keras took from the same weights."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from trainer.verification.runs import Weights, distance

LOSS = "the loss"
# Keras keeps some of its optimizers' constants in float32, so float64 can be no stricter.
_OF_LOSS, _OF_CHANGE = 1e-5, 2e-4
_NOISE = 1e-6  # a gradient below this share of the largest is a rounded zero
# The most that rounding can change the loss, and its fall in a step, as shares of them.
_ROUGH = {"float32": (2e-3, 0.05), "mixed_float16": (0.01, 0.1), "mixed_bfloat16": (0.05, 0.25)}


class Difference(NamedTuple):
    largest: float  # in any weight
    strict: str  # what differs by more than the rounding of a well-behaved step; or empty
    rough: str  # what differs by more than this precision's rounding can; or empty


def between(
    before: Weights,
    ours: Weights,
    theirs: Weights,
    losses: Sequence[tuple[float, float]],
    gradients: Weights,
    precision: str,
) -> Difference:
    """`losses` has ours and theirs for each phase. `gradients` are summed over the step."""
    distances = {path: distance(ours[path], theirs[path]) for path in theirs}
    sizes = {path: _size(gradient) for path, gradient in gradients.items()}
    # Adam makes a whole step of a rounded zero, such as the gradient of a bias before batch norm.
    noise = {path for path, size in sizes.items() if 0 < size < _NOISE * max(sizes.values())}

    def moved_apart(path: str, share: float) -> bool:
        allowed = share * distance(theirs[path], before[path]) + _resolution(theirs[path])
        return not distances[path] <= allowed

    def loss_differs(pairs: Sequence[tuple[float, float]], share: float) -> bool:
        return not all(abs(a - b) <= share * max(abs(b), 0.1) for a, b in pairs)

    strict = [LOSS] * loss_differs(losses, _OF_LOSS)
    strict += [path for path in theirs if path not in noise and moved_apart(path, _OF_CHANGE)]
    of_loss, of_fall = _ROUGH.get(precision, _ROUGH["float32"])
    # A later phase's loss sees what the earlier ones made of their rounded zeros.
    rough = [LOSS] * loss_differs(losses[:1], of_loss)
    rough += _falls_apart(before, ours, theirs, gradients, of_fall)
    return Difference(max(distances.values()), next(iter(strict), ""), next(iter(rough), ""))


def _falls_apart(
    before: Weights, ours: Weights, theirs: Weights, gradients: Weights, share: float
) -> list[str]:
    """The weight that is most to blame, if the two updates lower the loss by different amounts.

    To first order that is the gradient times the change, in which rounded zeros count for nothing.
    """
    apart, allowed = {}, 0.0
    for path, narrow in gradients.items():
        gradient = narrow.astype(np.float64)
        apart[path] = abs(np.sum(gradient * (ours[path] - theirs[path])))
        allowed += share * np.abs(gradient * (theirs[path] - before[path])).sum()
        allowed += np.linalg.norm(gradient) * _resolution(theirs[path])
    return [] if sum(apart.values()) <= allowed else [max(apart, key=apart.__getitem__)]


def _resolution(weight: np.ndarray) -> float:
    """The difference that storing a weight can make, whatever its change."""
    if weight.dtype == np.float64:
        return 1e-9 * max(_size(weight), 1)
    return 4 * float(np.finfo(weight.dtype).eps) * _size(weight) if weight.dtype.kind == "f" else 0


def _size(array: np.ndarray) -> float:
    return float(np.abs(array[np.isfinite(array)]).max(initial=0))
