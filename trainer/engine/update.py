"""Divides the update between the devices that hold the variables, as one program each."""

import collections
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from trainer.base import gradients
from trainer.base.gradients import Gradient
from trainer.engine import guard, xla
from trainer.engine.groups import Rule
from trainer.engine.network import Network
from trainer.engine.optimizers import Apply, KerasOptimizer, Pace, Slots
from trainer.engine.state import Clock, Counters, TrainState
from trainer.strategies.buckets import GRADIENTS, METRICS, ROWS, STATE, Bucket


class Held(NamedTuple):
    """The variables that one part of the update writes."""

    weights: dict[str, tf.Variable]
    slots: dict[str, Slots]
    average: dict[str, tf.Variable]
    rows: dict[str, tf.Variable]
    counters: Counters | None


class Totals(NamedTuple):
    """The sums over all micro-batches that one part takes."""

    gradients: dict[str, Gradient]
    state: dict[str, tf.Tensor]
    rows: dict[str, tf.Tensor]
    metrics: Any = None  # with the loss first; only for a part that judges the step


@dataclass(frozen=True)
class Part:
    """One copy of some variables, all on one device."""

    device: str
    copy: int
    compiled: bool
    buckets: tuple[Bucket, ...]
    held: Held

    @property
    def trainable(self) -> list[str]:
        return [m.name for b in self.buckets if b.kind == GRADIENTS for m in b.members]

    def unpack(self, sums: Mapping[str, Gradient]) -> Totals:
        values: dict[str, dict[str, Gradient]] = collections.defaultdict(dict)
        with tf.name_scope("aggregate"):
            for bucket in (bucket for bucket in self.buckets if bucket.name in sums):
                values[bucket.kind] |= bucket.unpack(sums[bucket.name])
        return Totals(values[GRADIENTS], values[STATE], values[ROWS])


Measure = Callable[[Totals, Clock], tf.Tensor]
Update = Callable[[Held, Totals, tf.Tensor | None, Clock], None]


class Updater:
    def __init__(
        self,
        network: Network,
        rules: Mapping[str, Rule],
        state: TrainState,
        buckets: Sequence[Bucket],
        compiled: bool,
    ) -> None:
        self._network, self._rules, self._buckets = network, rules, buckets
        by_place = collections.defaultdict(list)
        for bucket in buckets:
            for copy, device in enumerate(bucket.first.homes):
                by_place[device, copy, self._stays_sparse(bucket)].append(bucket)
        self._parts = [
            # Merged rows have a shape that is not known in advance, which XLA cannot take.
            Part(device, copy, compiled and not sparse, tuple(own), _held(state, own, copy))
            for (device, copy, sparse), own in by_place.items()
        ]

    def merge_rows(self, bucket: Bucket, sums: list[Gradient]) -> list[Gradient]:
        """Adds up a sparse gradient's repeated rows. It becomes dense if its rule needs that."""
        if not bucket.first.sparse:
            return sums
        densify = functools.partial(gradients.dense, shape=bucket.spec.shape)
        merge = gradients.merge_rows if self._stays_sparse(bucket) else densify
        merged = []
        for device, total in zip(bucket.first.homes, sums, strict=True):
            with tf.device(device), tf.name_scope(bucket.scope):
                merged.append(merge(total))
        return merged

    def run(
        self,
        update: Update,
        measure: Measure,
        sums: Sequence[Sequence[Gradient]],
        clock: Clock,
        clips: bool,
    ) -> None:
        """Calls `update` for each part. `sums` has each bucket's total for each of its copies.

        A part that lacks some gradients is given the sizes of all, which `measure` takes first.
        """
        by_name = {bucket.name: total for bucket, total in zip(self._buckets, sums, strict=True)}
        metrics = next(by_name[b.name][0] for b in self._buckets if b.kind == METRICS)

        def judges(part: Part) -> bool:  # whether the step is finite
            return clock.loss_scale is not None or part.held.counters is not None

        def own(part: Part) -> dict[str, Gradient]:
            return {b.name: by_name[b.name][part.copy] for b in part.buckets if b.kind != METRICS}

        def needs_sizes(part: Part) -> bool:
            return len(part.trainable) < len(self._rules) and (clips or judges(part))

        firsts = [part for part in self._parts if not part.copy and part.trainable]
        measured = []
        for part in firsts if any(map(needs_sizes, self._parts)) else ():
            work = functools.partial(_measure, measure, part)
            with tf.device(part.device):
                measured.append((xla.program(work) if part.compiled else work)(own(part), clock))

        order = [path for part in firsts for path in self._in_order(part.trainable)]
        traces: dict[Any, Any] = {}
        for part in self._parts:
            work = functools.partial(self._update, update, part, order)
            sizes = measured if needs_sizes(part) else []
            arguments = own(part), metrics if judges(part) else None, sizes, clock
            with tf.device(part.device):
                if not self._can_share_a_trace(part):
                    work = functools.partial(work, part.held)
                    (xla.program(work) if part.compiled else work)(*arguments)
                    continue
                if (key := tuple(bucket.name for bucket in part.buckets)) not in traces:
                    function = tf.function(work, jit_compile=part.compiled, autograph=False)
                    traces[key] = function.get_concrete_function(part.held, *arguments)
                traces[key](part.held, *arguments)

    def magnitudes(self, totals: Mapping[str, Gradient], squared: bool) -> tf.Tensor:
        """The size of each gradient, in the order of the model's weights."""
        sizes = []
        for path in self._in_order(list(totals)):
            with tf.name_scope(self._network.scope_of(path)):
                sizes.append(gradients.magnitude(totals[path], squared))
        if len({size.dtype for size in sizes}) > 1:
            sizes = [tf.cast(size, tf.float64) for size in sizes]
        return tf.cast(tf.stack(sizes), tf.float64)

    def apply(
        self, held: Held, totals: Mapping[str, Gradient], pace: Pace, finite: tf.Tensor | None
    ) -> None:
        @functools.cache
        def prepared(rule: Rule, dtype: tf.DType) -> tuple[Apply, tf.Tensor]:
            rate = pace.rate * rule.rate_scale
            own = Pace(tf.cast(rate, dtype), tf.cast(pace.count, dtype))
            return rule.optimizer.at(own), tf.cast(rate * rule.decay, dtype)

        for path, gradient in totals.items():
            rule, weight, slots = self._rules[path], held.weights[path], held.slots[path]
            apply, shrinkage = prepared(rule, weight.dtype)
            rows = gradient.indices if isinstance(gradient, tf.IndexedSlices) else None
            with (
                tf.name_scope(self._network.scope_of(path)),
                guard.undone_unless(finite, [weight, *slots.values()], rows),
            ):
                if rule.decay and rule.decoupled:
                    weight.assign_sub(shrinkage * weight, read_value=False)
                elif rule.decay:
                    gradient = gradients.plus_decay(gradient, weight, rule.decay)
                if isinstance(rule.optimizer, KerasOptimizer):  # it honours the variable itself
                    apply(weight, slots, gradient)
                else:
                    _as_keras_would(apply, self._network.variables[path], weight, slots, gradient)

    def assign(self, held: Held, totals: Totals, finite: tf.Tensor | None) -> None:
        for variables, values in ((held.weights, totals.state), (held.rows, totals.rows)):
            for name, value in values.items():
                with (
                    tf.name_scope(self._network.scope_of(name)),
                    guard.undone_unless(finite, [variables[name]]),
                ):
                    variables[name].assign(value, read_value=False)

    def average(self, held: Held, decay: float, done: tf.Tensor, finite: tf.Tensor | None) -> None:
        """The decay starts low, or a short run would evaluate little but its first weights."""
        if not held.average:
            return
        count = tf.cast(done + 1, tf.float64)
        pull = 1 - tf.minimum((1 + count) / (10 + count), tf.constant(decay, tf.float64))
        for path, average in held.average.items():
            with (
                tf.name_scope(self._network.scope_of(path)),
                guard.undone_unless(finite, [average]),
            ):
                change = tf.cast(pull, average.dtype) * (held.weights[path] - average)
                average.assign_add(change, read_value=False)

    def _update(
        self,
        update: Update,
        part: Part,
        order: Sequence[str],
        held: Held,
        sums: Mapping[str, Gradient],
        metrics: tf.Tensor | None,
        measured: Sequence[tf.Tensor],
        clock: Clock,
    ) -> None:
        totals, sizes = part.unpack(sums)._replace(metrics=metrics), None
        with tf.name_scope("update"):
            if measured:
                place = {path: index for index, path in enumerate(order)}
                indices = tf.constant([place[path] for path in self._rules], tf.int64)
                sizes = tf.gather(tf.concat(measured, 0), indices)
            update(held, totals, sizes, clock)

    def _can_share_a_trace(self, part: Part) -> bool:
        """The later copies differ in their variables alone, unless an optimizer holds its own."""
        optimizers = (self._rules[path].optimizer for path in part.trainable)
        is_functional = not any(isinstance(each, KerasOptimizer) for each in optimizers)
        is_whole = all(len(set(b.first.homes)) == len(b.first.homes) for b in part.buckets)
        return part.copy > 0 and is_functional and is_whole

    def _stays_sparse(self, bucket: Bucket) -> bool:
        return bucket.first.sparse and self._rules[bucket.first.name].takes_rows

    def _in_order(self, paths: Sequence[str]) -> list[str]:
        wanted = set(paths)
        return [path for path in self._rules if path in wanted]


def cannot_compile(network: Network, rules: Mapping[str, Rule], state: TrainState) -> str:
    """Why XLA cannot compile the user's part of the update; empty if it can."""

    def update(path: str, rate: tf.Tensor) -> tf.Tensor:
        weight, slots = state.weights[path][0], {n: c[0] for n, c in state.slots[path].items()}
        apply = rules[path].optimizer.at(Pace(rate, rate))
        _as_keras_would(apply, network.variables[path], weight, slots, weight * rate)
        return rate

    kinds = {(rule, type(network.variables[path].constraint)): path for path, rule in rules.items()}
    for (rule, _), path in kinds.items():
        if network.variables[path].constraint or isinstance(rule.optimizer, KerasOptimizer):
            weight, probe = state.weights[path][0], xla.program(functools.partial(update, path))
            with tf.device(weight.device):
                if problem := xla.why_not(probe, tf.ones((), weight.dtype)):
                    return problem
    return ""


def _as_keras_would(
    apply: Apply, variable: keras.Variable, weight: tf.Variable, slots: Slots, gradient: Gradient
) -> None:
    if variable.overwrite_with_gradient:
        weight.assign(gradient, read_value=False)
        return
    apply(weight, slots, gradient)
    if variable.constraint is not None:
        weight.assign(variable.constraint(weight), read_value=False)


def _measure(measure: Measure, part: Part, sums: Mapping[str, Gradient], clock: Clock) -> tf.Tensor:
    totals = part.unpack(sums)
    with tf.name_scope("update"):
        return measure(totals, clock)


def _held(state: TrainState, buckets: Sequence[Bucket], copy: int) -> Held:
    def names(*kinds: str) -> list[str]:
        return [member.name for b in buckets if b.kind in kinds for member in b.members]

    return Held(
        {path: state.weights[path][copy] for path in names(GRADIENTS, STATE)},
        {p: {name: c[copy] for name, c in state.slots[p].items()} for p in names(GRADIENTS)},
        {p: state.average[p] for p in names(GRADIENTS) if p in state.average and not copy},
        {name: state.rows[name] for name in names(ROWS)},
        state.counters if names(METRICS) else None,
    )
