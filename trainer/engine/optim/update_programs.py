"""Divides the update between the devices that hold the variables, as one program each."""

import collections
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from trainer.base.gradients import Gradient
from trainer.engine.graph import xla
from trainer.engine.optim.groups import Rule
from trainer.engine.optim.keras_optimizer import KerasOptimizer
from trainer.engine.optim.norms import PhaseNorms
from trainer.engine.optim.update import DeviceState, Totals, Updater
from trainer.engine.state import Clock, TrainState
from trainer.strategies.buckets import GRADIENTS, METRICS, ROWS, STATE, Bucket
from trainer.strategies.strategy import Strategy

Sums = Mapping[str, Gradient] | Totals  # by the bucket's name, or unpacked already


@dataclass(frozen=True)
class UpdateProgram:
    """One copy of some variables, all on one device."""

    device: str
    copy: int
    compiled: bool
    buckets: tuple[Bucket, ...]
    local: DeviceState

    @property
    def trainable(self) -> list[str]:
        return [m.name for b in self.buckets if b.kind == GRADIENTS for m in b.members]

    def unpack(self, sums: Sums) -> Totals:
        if isinstance(sums, Totals):
            return sums
        values: dict[str, dict[str, Gradient]] = collections.defaultdict(dict)
        with tf.name_scope("aggregate"):
            for bucket in (bucket for bucket in self.buckets if bucket.name in sums):
                values[bucket.kind] |= bucket.unpack(sums[bucket.name])
        return Totals(values[GRADIENTS], values[STATE], values[ROWS])


Measure = Callable[[Totals, Clock], tf.Tensor]
Update = Callable[[DeviceState, Totals, tf.Tensor | None, Clock], None]


class UpdatePrograms:
    def __init__(
        self,
        updater: Updater,
        rules: Mapping[str, Rule],
        state: TrainState,
        buckets: Sequence[Bucket],
        plan: xla.Plan,
        norms: PhaseNorms,
        others: Strategy | None = None,
    ) -> None:
        """`others` is given if other workers own some of the variables that have `rules`."""
        self._rules, self._buckets, self._others = rules, buckets, others
        self._on_cpus, compiled = plan.on_cpus, plan.update_is_program
        by_place = collections.defaultdict(list)
        for bucket in buckets:
            for copy, device in enumerate(bucket.first.homes):
                by_place[device, copy, updater.stays_sparse(bucket)].append(bucket)
        self._programs = [
            # Merged rows have a shape that is not known in advance, which XLA cannot take.
            UpdateProgram(
                device, copy, compiled and not sparse, tuple(own), _held(state, own, copy, norms)
            )
            for (device, copy, sparse), own in by_place.items()
        ]

    def run(
        self,
        update: Update,
        measure: Measure,
        sums: Sequence[Sequence[Gradient]],
        clock: Clock,
        clips: bool,
    ) -> None:
        """Calls `update` for each part. `sums` has each bucket's total for each of its copies.

        A part that lacks some gradients is given the sizes of all, which `measure` takes first. So
        are all parts under clipping, or copies that rounded the norm differently would drift apart.
        """
        by_name = {bucket.name: total for bucket, total in zip(self._buckets, sums, strict=True)}
        metrics = next(by_name[b.name][0] for b in self._buckets if b.kind == METRICS)

        def judges(program: UpdateProgram) -> bool:  # whether the step is finite
            return clock.loss_scale is not None or program.local.counters is not None

        def given(program: UpdateProgram) -> Sums:
            packed = {
                b.name: by_name[b.name][program.copy] for b in program.buckets if b.kind != METRICS
            }
            # For a CPU, XLA would compile kernels of their own for each place in a bucket.
            with tf.device(program.device):
                return program.unpack(packed) if self._on_cpus else packed

        own = {id(program): given(program) for program in self._programs}

        def needs_sizes(program: UpdateProgram) -> bool:
            lacks_some = len(program.trainable) < len(self._rules)
            return (clips and len(self._programs) > 1) or (
                lacks_some and (clips or judges(program))
            )

        firsts = [program for program in self._programs if not program.copy and program.trainable]
        measured = []
        for program in firsts if self._others or any(map(needs_sizes, self._programs)) else ():
            work = functools.partial(_measure, measure, program)
            with tf.device(program.device):
                measured.append(
                    (xla.program(work) if program.compiled else work)(own[id(program)], clock)
                )

        order = [path for program in firsts for path in self._in_order(program.trainable)]
        if self._others:
            measured, order = (
                [self._of_all_workers(self._others, measured, order)],
                list(self._rules),
            )
        traces: dict[Any, Any] = {}
        for program in self._programs:
            work = functools.partial(self._update, update, program, order)
            sizes = measured if needs_sizes(program) else []
            arguments = own[id(program)], metrics if judges(program) else None, sizes, clock
            with tf.device(program.device):
                if not self._can_share_a_trace(program):
                    work = functools.partial(work, program.local)
                    (xla.program(work) if program.compiled else work)(*arguments)
                    continue
                if (key := tuple(bucket.name for bucket in program.buckets)) not in traces:
                    function = tf.function(work, jit_compile=program.compiled, autograph=False)
                    traces[key] = function.get_concrete_function(program.local, *arguments)
                traces[key](program.local, *arguments)

    def _update(
        self,
        update: Update,
        program: UpdateProgram,
        order: Sequence[str],
        local: DeviceState,
        sums: Sums,
        metrics: tf.Tensor | None,
        measured: Sequence[tf.Tensor],
        clock: Clock,
    ) -> None:
        totals, sizes = program.unpack(sums)._replace(metrics=metrics), None
        with tf.name_scope("update"):
            if measured:
                place = {path: index for index, path in enumerate(order)}
                indices = tf.constant([place[path] for path in self._rules], tf.int64)
                sizes = tf.gather(tf.concat(measured, 0), indices)
            update(local, totals, sizes, clock)

    def _of_all_workers(
        self, strategy: Strategy, measured: Sequence[tf.Tensor], order: Sequence[str]
    ) -> tf.Tensor:
        """The sizes of all gradients. The chief counts those of which every worker has a copy."""
        shared = {m.name for b in self._buckets for m in b.members if m.worker is None}
        place = {p: n for n, p in enumerate(order) if not (strategy.worker and p in shared)}
        with tf.device(strategy.collectives.device), tf.name_scope("update"):
            own = tf.concat([*measured, tf.zeros([1], tf.float64)], 0)
            indices = tf.constant([place.get(path, len(order)) for path in self._rules], tf.int64)
            return strategy.collectives.sum(tf.gather(own, indices))

    def _can_share_a_trace(self, program: UpdateProgram) -> bool:
        """The later copies differ in their variables alone, unless an optimizer holds its own."""
        optimizers = (self._rules[path].optimizer for path in program.trainable)
        is_functional = not any(isinstance(each, KerasOptimizer) for each in optimizers)
        is_whole = all(len(set(b.first.homes)) == len(b.first.homes) for b in program.buckets)
        return program.copy > 0 and is_functional and is_whole and not tf.executing_eagerly()

    def _in_order(self, paths: Sequence[str]) -> list[str]:
        wanted = set(paths)
        return [path for path in self._rules if path in wanted]


def _measure(measure: Measure, program: UpdateProgram, sums: Sums, clock: Clock) -> tf.Tensor:
    totals = program.unpack(sums)
    with tf.name_scope("update"):
        return measure(totals, clock)


def _held(
    state: TrainState, buckets: Sequence[Bucket], copy: int, norms: PhaseNorms
) -> DeviceState:
    def names(*kinds: str) -> list[str]:
        return [member.name for b in buckets if b.kind in kinds for member in b.members]

    trained, device = names(GRADIENTS), buckets[0].first.homes[copy]
    return DeviceState(
        {path: state.weights[path][copy] for path in names(GRADIENTS, STATE)},
        {p: {name: c[copy] for name, c in state.slots[p].items()} for p in names(GRADIENTS)},
        {p: state.average[p] for p in names(GRADIENTS) if p in state.average and not copy},
        {name: state.rows[name] for name in names(ROWS)},
        state.counters if names(METRICS) else None,
        norms.of_part(trained, device) if trained and not copy else None,
    )
