"""What happens to a step that is not finite: the loss scale falls, or the run ends.

Nothing here branches on the verdict, as the host would have to wait for the device to learn it.
"""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from trainer.base import bounds
from trainer.base.errors import RunError
from trainer.engine.state import Counters

GROWTH_INTERVAL = 2000  # finite steps in a row, after which the loss scale doubles
_LARGEST_SCALE = 2.0**24


class Faults(NamedTuple):
    """Where an update notes its first fault, and how to read that."""

    variable: tf.Variable
    trainable: Sequence[str]
    checks: Sequence[str]
    phase: str


class NotFinite(RunError):
    """Its message has general advice, for when a replay cannot find the cause."""

    def __init__(self, symptom: str, step: int, phase: str) -> None:
        super().__init__(symptom, step, phase)
        self.symptom, self.step, self.phase = symptom, step, phase

    def __str__(self) -> str:
        return (
            f"{self.symptom} Lower --learning_rate, set --clip_norm, or check the data and the "
            "loss."
        )


def is_finite(loss: tf.Tensor, sizes: tf.Tensor) -> tf.Tensor:
    """`sizes` has the magnitude of each summed gradient."""
    return tf.math.is_finite(loss + tf.reduce_sum(sizes))


@contextlib.contextmanager
def undone_unless(
    finite: tf.Tensor | None, variables: Iterable[tf.Variable], rows: tf.Tensor | None = None
) -> Iterator[None]:
    """Takes back what is assigned inside to these variables, or to these rows of them.

    `finite` is None without loss scaling, where a fault ends the run before anything is saved.
    """

    def read(variable: tf.Variable) -> tf.Tensor:
        return variable.read_value() if rows is None else tf.gather(variable, rows)

    before = [] if finite is None else [(variable, read(variable)) for variable in variables]
    yield
    for variable, old in before:
        kept = tf.where(finite, read(variable), old)
        if rows is None:
            variable.assign(kept, read_value=False)
        else:
            variable.scatter_update(tf.IndexedSlices(kept, rows))


def note(
    counters: Counters, done: tf.Tensor, loss: tf.Tensor, sizes: tf.Tensor, checks: tf.Tensor
) -> None:
    """Adapts the loss scale, and keeps the first fault on the device, to be read after the call.

    `checks` has the number of values that each check found out of range.
    """
    finite = is_finite(loss, sizes)
    failed, scale = ~finite, counters.loss_scale
    if scale is not None:
        assert counters.finite_streak is not None and counters.skipped_steps is not None
        failed &= scale <= 1  # no lower scale is left to try
        streak = tf.where(finite, counters.finite_streak + 1, tf.zeros((), tf.int64))
        factor = tf.where(finite, tf.where(streak >= GROWTH_INTERVAL, 2.0, 1.0), 0.5)
        scale.assign(tf.clip_by_value(scale * factor, 1.0, _LARGEST_SCALE))
        counters.finite_streak.assign(streak % GROWTH_INTERVAL)
        counters.skipped_steps.assign_add(tf.cast(~finite, tf.int64))
    step = tf.cast(done + 1, tf.float64)
    noted = failed | (tf.reduce_sum(checks) > 0) if checks.shape[0] else failed
    record = tf.concat([[step, loss], sizes, checks], 0)
    if spare := counters.fault.shape[0] - record.shape[0]:  # for weights that have been frozen
        record = tf.pad(record, [[0, spare]])
    counters.fault.assign(tf.where(noted & (counters.fault[0] == 0), record, counters.fault))


def raise_on_first(noted: Sequence[np.ndarray], updates: Sequence[Faults]) -> None:
    """`noted` has the value of each update's variable."""
    if not (failed := [number for number, fault in enumerate(noted) if fault[0]]):
        return
    first = min(failed, key=lambda number: noted[number][0])
    _, trainable, checks, phase = updates[first]
    (step, loss), sizes, counts, _ = np.split(
        noted[first], np.cumsum([2, len(trainable), len(checks)])
    )
    where = f"Step {int(step)}" + f", phase {phase}" * bool(phase)
    bounds.raise_on(dict(zip(checks, counts, strict=True)), where)
    bad = [path for path, size in zip(trainable, sizes, strict=True) if not np.isfinite(size)]
    causes = [] if np.isfinite(loss) else [f"the loss is {loss}"]
    if bad:
        others = f" (and of {len(bad) - 1} more)" if len(bad) > 1 else ""
        causes.append(f"the gradient of {bad[0]}{others} is not finite")
    raise NotFinite(f"{where}: {' and '.join(causes)}.", int(step), phase)
