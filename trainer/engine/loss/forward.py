"""The traced way from stored rows to losses and tallies, which training and evaluation share."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import keras
import tensorflow as tf

from trainer.base import bounds
from trainer.batching import Rows
from trainer.engine.loss import stateful_metrics, task_batch
from trainer.engine.loss.normalizer import LossNormalizer
from trainer.engine.loss.objective import Measured, Objective, Source
from trainer.engine.loss.tallies import Tallies
from trainer.global_batch import GlobalBatch
from trainer.task import Batch


@dataclass(frozen=True)
class LossFacts:
    """What tracing shows of a task's loss and metrics."""

    source: Source
    tallies: Tallies
    checks: tuple[str, ...]  # the message of each count that follows the tallies
    weighted_means: int  # in the loss, each with a weight that only the whole split knows
    terms: int  # the losses that are one number for all rows, regularisers aside
    masked: bool  # whether it uses a Keras mask on the outputs
    left_out: tuple[str, ...]  # the stateful metrics that cannot be summed
    returned: tuple[str, ...] = ()  # the names in what a `train_step` returns


class Forward(NamedTuple):
    batch: Batch
    measured: Measured
    counts: list[tf.Tensor]  # float64 vectors: the tallies after their means, and then the checks
    facts: LossFacts
    watch: stateful_metrics.Watch


def run(
    objective: Objective,
    scope: keras.StatelessScope,
    rows: Rows,
    normalizer: LossNormalizer,
    seed: int,
    training: bool,
    augment: Sequence[str] = (),
    row_state: Mapping[str, tf.Tensor] | None = None,
    whole: GlobalBatch | None = None,
) -> Forward:
    task, watch = objective.task, stateful_metrics.Watch(objective.task, scope)
    with bounds.watching() as violations:
        with tf.name_scope("input"):
            batch, relabelled = task_batch.to_batch(
                task, objective.spec, rows, seed, training, augment, row_state, whole
            )
        with tf.name_scope("forward"):
            measured = objective.measure(batch, relabelled, normalizer, watch)
    with tf.name_scope("aggregate"):
        stateful, added, left_out = watch.updated()
        weights, broken = (
            [tf.reshape(tf.cast(value, tf.float64), [1]) for value in named.values()]
            for named in (measured.weights, violations)
        )
    if logs := measured.logs:  # A tracker that cannot be summed has only one batch's result.
        summed = {id(each.metric) for each in stateful}
        lost = {name for name, metric in logs.trackers.items() if id(metric) not in summed}
        for name in lost.intersection(logs.numbers) - {"loss"}:
            del logs.numbers[name]
    facts = LossFacts(
        measured.source,
        Tallies(
            (*measured.values, *(logs.numbers if logs else ())),
            tuple(measured.weights),
            tuple(stateful),
        ),
        tuple(violations),
        len(normalizer.weights),
        len(normalizer.terms),
        measured.masked,
        tuple(left_out),
        logs.names if logs else (),
    )
    return Forward(batch, measured, [*weights, *added, *broken], facts, watch)
