"""The norms of an update's gradients and changes. They stay on each device until a record is made.

No step depends on them, and no checkpoint holds them.
"""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from trainer.base.gradients import Gradient
from trainer.engine.state import new_variable

_UNTAKEN = -1.0


class Wanted(NamedTuple):
    changes: bool = False  # of the weights, beside the gradients
    every: int = 1  # the steps from one update to the next
    # Squares cost a tiny model that is compiled for a CPU a tenth of its step, so it takes them in
    # the last update of a call only. On a GPU they are cheap, and a branch would stall the host.
    by_branch: bool = False


@dataclass(frozen=True)
class Norms:
    """Of the weights that one part of the update writes."""

    paths: Sequence[str]
    wanted: Wanted
    gradients: tf.Variable  # half the sum of squares of each
    changes: tf.Variable | None
    last_step: tf.Variable | None  # of the call that is running

    @classmethod
    def new(cls, paths: Sequence[str], device: str, wanted: Wanted) -> "Norms":
        untaken = np.full(len(paths), _UNTAKEN)
        return cls(
            paths,
            wanted,
            new_variable(untaken, device, "gradient_norms"),
            new_variable(untaken, device, "update_norms") if wanted.changes else None,
            new_variable(np.int64(0), device, "last_step") if wanted.by_branch else None,
        )

    @contextlib.contextmanager
    def taken(
        self, gradients: Mapping[str, Gradient], weights: Mapping[str, tf.Variable], done: tf.Tensor
    ) -> Iterator[None]:
        """Of these gradients, and of the change that is made inside to their weights."""

        def of_gradients() -> tf.Tensor:
            own = (gradients[path] for path in self.paths)
            return _half_squares([g.values if isinstance(g, tf.IndexedSlices) else g for g in own])

        def read(path: str) -> tf.Tensor:
            if isinstance(gradient := gradients[path], tf.IndexedSlices):
                return tf.gather(weights[path], gradient.indices)
            return weights[path].read_value()

        with tf.name_scope("norms"):
            if self.last_step is None:
                squares = of_gradients()
            else:
                is_last = done + self.wanted.every >= self.last_step
                squares = tf.cond(is_last, of_gradients, lambda: _untaken(self.gradients))
            self.gradients.assign(squares, read_value=False)
            before = {path: read(path) for path in self.paths if self.changes is not None}
        yield
        if self.changes is not None:
            with tf.name_scope("norms"):
                changes = [read(path) - old for path, old in before.items()]
                self.changes.assign(_half_squares(changes), read_value=False)

    def expect_end(self, step: int) -> None:
        if self.last_step is not None:
            self.last_step.assign(step, read_value=False)

    def take(self) -> list[dict[str, float]]:
        """Each gradient's sum of squares, then each change's. Empty with no update since."""
        variables = [each for each in (self.gradients, self.changes) if each is not None]
        found = [variable.numpy() for variable in variables]
        self.gradients.assign(np.full(len(self.paths), _UNTAKEN), read_value=False)
        if found[0][0] == _UNTAKEN:
            return []
        return [dict(zip(self.paths, (2 * each).tolist(), strict=True)) for each in found]


class PhaseNorms:
    """Those of each part of one update. The steps of all length buckets share them."""

    def __init__(self, wanted: Wanted) -> None:
        self._wanted = wanted
        self.parts: dict[frozenset[str], Norms] = {}

    def of_part(self, paths: Sequence[str], device: str) -> Norms:
        if (key := frozenset(paths)) not in self.parts:
            self.parts[key] = Norms.new(paths, device, self._wanted)
        return self.parts[key]


def _untaken(like: tf.Variable) -> tf.Tensor:
    return tf.constant(_UNTAKEN, like.dtype, like.shape)


def _half_squares(tensors: Sequence[tf.Tensor]) -> tf.Tensor:
    halves = [tf.nn.l2_loss(t if t.dtype.size > 2 else tf.cast(t, tf.float32)) for t in tensors]
    if len({half.dtype for half in halves}) > 1:
        halves = [tf.cast(half, tf.float64) for half in halves]
    return tf.cast(tf.stack(halves), tf.float64)
