"""Applies summed gradients and state to the variables that one device holds."""

import contextlib
import functools
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from trainer.base import gradients
from trainer.base.gradients import Gradient
from trainer.engine.graph import xla
from trainer.engine.model.network import Network
from trainer.engine.optim import guard, row_updates
from trainer.engine.optim.groups import Rule
from trainer.engine.optim.keras_optimizer import KerasOptimizer
from trainer.engine.optim.learning_rates import RateSchedule
from trainer.engine.optim.norms import Norms
from trainer.engine.optim.optimizers import Apply, Slots, StepParams
from trainer.engine.state import Counters, TrainState
from trainer.strategies.buckets import Bucket


class DeviceState(NamedTuple):
    """The variables that one part of the update writes."""

    weights: dict[str, tf.Variable]
    slots: dict[str, Slots]
    average: dict[str, tf.Variable]
    rows: dict[str, tf.Variable]
    counters: Counters | None
    norms: Norms | None = None  # which only a first copy takes

    def norms_taken(
        self, totals: Mapping[str, Gradient], done: tf.Tensor
    ) -> contextlib.AbstractContextManager[None]:
        if self.norms is None:
            return contextlib.nullcontext()
        return self.norms.taken(totals, self.weights, done)


class Totals(NamedTuple):
    """The sums over all micro-batches that one part takes."""

    gradients: dict[str, Gradient]
    state: dict[str, tf.Tensor]
    rows: dict[str, tf.Tensor]
    metrics: Any = None  # with the loss first; only for a part that judges the step


class Updater:
    def __init__(
        self, network: Network, rules: Mapping[str, Rule], deterministic_gpus: Collection[str] = ()
    ) -> None:
        self._network, self._rules, self._deterministic_gpus = network, rules, deterministic_gpus

    def merge_rows(self, bucket: Bucket, sums: list[Gradient]) -> list[Gradient]:
        """Adds up a sparse gradient's repeated rows. It becomes dense if its rule needs that."""
        if not bucket.first.sparse:
            return sums
        densify = functools.partial(gradients.dense, shape=bucket.spec.shape)
        merge = gradients.merge_rows if self.stays_sparse(bucket) else densify
        merged = []
        for device, total in zip(bucket.first.homes, sums, strict=True):
            with tf.device(device), tf.name_scope(bucket.scope):
                merged.append(merge(total))
        return merged

    def magnitudes(self, totals: Mapping[str, Gradient], squared: bool) -> tf.Tensor:
        """The size of each gradient, in the order of the model's weights."""
        sizes = []
        for path in (path for path in self._rules if path in totals):
            with tf.name_scope(self._network.scope_of(path)):
                sizes.append(gradients.magnitude(totals[path], squared))
        if len({size.dtype for size in sizes}) > 1:
            sizes = [tf.cast(size, tf.float64) for size in sizes]
        return tf.cast(tf.stack(sizes), tf.float64)

    def apply(
        self,
        local: DeviceState,
        totals: Mapping[str, Gradient],
        params: StepParams,
        finite: tf.Tensor | None,
    ) -> None:
        @functools.cache
        def prepared(rule: Rule, dtype: tf.DType) -> tuple[Apply, tf.Tensor]:
            rate = (
                rule.own_rate(params.count - 1) if rule.own_rate else params.rate
            ) * rule.rate_scale
            own = StepParams(tf.cast(rate, dtype), tf.cast(params.count, dtype))
            return rule.optimizer.at(own), tf.cast(rate * rule.decay, dtype)

        for path, gradient in totals.items():
            rule, weight, slots = self._rules[path], local.weights[path], local.slots[path]
            apply, shrinkage = prepared(rule, weight.dtype)
            rows = gradient.indices if isinstance(gradient, tf.IndexedSlices) else None
            is_constrained = self._network.variables[path].constraint is not None  # in every row
            with (
                tf.name_scope(self._network.scope_of(path)),
                row_updates.kept_on(() if rows is None else self._deterministic_gpus),
                guard.undone_unless(finite, [weight], None if is_constrained else rows),
                guard.undone_unless(finite, slots.values(), rows),
            ):
                if rule.decay and rule.decoupled:
                    weight.assign_sub(shrinkage * weight, read_value=False)
                elif rule.decay:
                    gradient = gradients.plus_decay(gradient, weight, rule.decay)
                _as_keras_would(rule, apply, self._network.variables[path], weight, slots, gradient)

    def assign(self, local: DeviceState, totals: Totals, finite: tf.Tensor | None) -> None:
        for variables, values in ((local.weights, totals.state), (local.rows, totals.rows)):
            for name, value in values.items():
                with (
                    tf.name_scope(self._network.scope_of(name)),
                    guard.undone_unless(finite, [variables[name]]),
                ):
                    variables[name].assign(value, read_value=False)

    def average(
        self, local: DeviceState, decay: float, done: tf.Tensor, finite: tf.Tensor | None
    ) -> None:
        """The decay starts low, or a short run would evaluate little but its first weights."""
        if not local.average:
            return
        count = tf.cast(done + 1, tf.float64)
        pull = 1 - tf.minimum((1 + count) / (10 + count), tf.constant(decay, tf.float64))
        for path, average in local.average.items():
            with (
                tf.name_scope(self._network.scope_of(path)),
                guard.undone_unless(finite, [average]),
            ):
                change = tf.cast(pull, average.dtype) * (local.weights[path] - average)
                average.assign_add(change, read_value=False)

    def stays_sparse(self, bucket: Bucket) -> bool:
        return bucket.first.sparse and self._rules[bucket.first.name].takes_rows


def cannot_compile(
    network: Network, rules: Mapping[str, Rule], state: TrainState, schedule: RateSchedule
) -> str:
    """Why XLA cannot compile the user's part of the update; empty if it can."""

    def update(path: str, rate: tf.Tensor) -> tf.Tensor:
        weight, slots = state.weights[path][0], {n: c[0] for n, c in state.slots[path].items()}
        apply = rules[path].optimizer.at(StepParams(rate, rate))
        _as_keras_would(rules[path], apply, network.variables[path], weight, slots, weight * rate)
        return rate

    for own in dict.fromkeys([schedule.own, *(rule.own_rate for rule in rules.values())]):
        with tf.device(state.counters.step.device):
            if own and (problem := xla.why_not(xla.program(own), tf.zeros((), tf.int64))):
                return problem

    own_rules = {path: rule for path, rule in rules.items() if path in state.slots}
    kinds = {(r, type(network.variables[path].constraint)): path for path, r in own_rules.items()}
    for (rule, _), path in kinds.items():
        if network.variables[path].constraint or isinstance(rule.optimizer, KerasOptimizer):
            weight, probe = state.weights[path][0], xla.program(functools.partial(update, path))
            with tf.device(weight.device):
                if problem := xla.why_not(probe, tf.ones((), weight.dtype)):
                    return problem
    return ""


def _as_keras_would(
    rule: Rule,
    apply: Apply,
    variable: keras.Variable,
    weight: tf.Variable,
    slots: Slots,
    gradient: Gradient,
) -> None:
    if isinstance(rule.optimizer, KerasOptimizer):  # it honours the variable itself
        apply(weight, slots, gradient)
        return
    if variable.overwrite_with_gradient:
        weight.assign(gradient, read_value=False)
        return
    apply(weight, slots, gradient)
    if variable.constraint is not None:
        weight.assign(variable.constraint(weight), read_value=False)
