"""Runs a step's micro-batches as the schedule has it, and sums what they give."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from trainer.base.gradients import Gradient
from trainer.batching import BatchSplit, Rows
from trainer.engine.graph import xla
from trainer.engine.graph.partition import Partitioned
from trainer.engine.micro_batch import Inputs
from trainer.engine.runtime import replica_rows, schedule
from trainer.engine.runtime.accumulation import Accumulator
from trainer.engine.runtime.bucket_sums import ALL, BucketSums, PartialSums, goes_to_owner
from trainer.engine.runtime.bucketing import BucketLayout
from trainer.engine.runtime.part_runner import Call, PartRunner
from trainer.engine.runtime.schedule import Sweep, Waves
from trainer.engine.runtime.weights import Sent, WeightReader
from trainer.engine.state import Clock
from trainer.step_input import Cursor
from trainer.strategies import summation_tree
from trainer.strategies.buckets import Bucket
from trainer.strategies.strategy import Strategy

Summed = list[list[Gradient]]  # each bucket's total, for each of its copies
GlobalSums = dict[int, list[tf.Tensor]]  # those that are known, by the number of their part
Group = tuple[int, ...]  # replicas of this process that run side by side


class Feed(NamedTuple):
    """What the replicas of this process are given for one update."""

    batches: Sequence[Any]  # each one's entry in the window
    cursor: Cursor
    weights: Sequence[Sent]
    clock: Clock


class _ReplicaInput(NamedTuple):
    weights: dict[str, tf.Tensor]  # those that were sent ahead
    rows: dict[Waves, Any]  # with their state. Those of a loop have an axis for its iterations.


class _Loop(NamedTuple):
    accumulator: Accumulator
    keys: list[tuple[str, int]]  # of the `PartialSums` that it carries


class Executor:
    def __init__(
        self,
        strategy: Strategy,
        split: BatchSplit,
        functions: Mapping[int, Partitioned],
        layout: BucketLayout,
        reader: WeightReader,
        rows_of: Callable[[Any, Cursor, int], Rows],
        row_state: Mapping[str, tf.Variable],
        plan: xla.Plan,
    ) -> None:
        """`functions` has the micro-batch of each size. `rows_of` is the input mode's."""
        self._strategy, self._split, self._plan = strategy, split, plan
        self.functions, self.layout, self._reader = functions, layout, reader
        self._rows_of, self._row_state = rows_of, row_state
        self._parts = next(iter(functions.values())).parts
        stages = 1 if plan.eager else len(strategy.stages)
        self._sweeps = schedule.sweeps(
            self._parts, stages, split.grad_accum, strategy.is_sharded, strategy.ordered
        )
        self._paced = (stages > 1 or strategy.is_sharded) and not plan.eager
        # The buckets whose sums it gives, which leaves out those of other workers' shards.
        self.buckets = list(filter(self._is_ours, self._given_by(self._sweeps[-1])))
        # A loop may need variables, which cannot be made while the step is traced.
        self._loops = {
            (len(sweep.parts), group): self._new_loop(sweep, group)
            for sweep in self._sweeps
            for group in self._groups(sweep)
            if sweep.wave < split.grad_accum
        }

    def __call__(self, feed: Feed) -> Summed:
        return self.with_global_sums(feed)[0]

    def with_global_sums(self, feed: Feed) -> tuple[Summed, dict[str, tf.Tensor]]:
        """With the sums that were taken on the way, by their names in the smallest trace."""
        known: GlobalSums = {}
        for sweep in self._sweeps:
            partial, last = self._run_sweep(sweep, feed, known), len(sweep.parts) - 1
            totals = {b.name: self._total(b, partial) for b in self._given_by(sweep)}
            if self._parts[last].marks:
                known[last] = self.layout.global_sums(last, totals)
        parts = self.functions[min(self.functions)].parts
        pairs = (pair for n, own in known.items() for pair in zip(parts[n].marks, own, strict=True))
        return (
            [self.layout.for_update(bucket, totals[bucket.name]) for bucket in self.buckets],
            {mark.outputs[0].name: total for mark, total in pairs},
        )

    def _run_sweep(self, sweep: Sweep, feed: Feed, known: GlobalSums) -> PartialSums:
        cursor = feed.cursor._replace(position=None) if self._plan.replica_in_xla else feed.cursor

        def given(replica: int) -> tuple[Any, ...]:
            rows = self._split.rows_of(self._strategy.first_replica + replica)
            state = replica_rows.read_state(self._row_state, rows)
            return feed.batches[replica], cursor, feed.weights[replica], state

        if not sweep.apart:
            inputs = self._strategy.run(lambda n: self._input(sweep, n, *given(n)))
            return self._run_group(sweep, dict(enumerate(inputs)), feed.clock, known)

        def alone(replica: int) -> PartialSums:
            def work(arguments: tuple[Any, ...], clock: Clock) -> PartialSums:
                inputs = {replica: self._input(sweep, replica, *arguments)}
                return self._run_group(sweep, inputs, clock, known)

            run = xla.program(work) if self._plan.replica_is_program else work
            return run(given(replica), feed.clock)

        return {key: sums for own in self._strategy.run(alone) for key, sums in own.items()}

    def _run_group(
        self, sweep: Sweep, inputs: Mapping[int, _ReplicaInput], clock: Clock, known: GlobalSums
    ) -> PartialSums:
        run = functools.partial(self._run_wave, sweep, inputs, clock, known)
        if (loop := self._loops.get((len(sweep.parts), tuple(inputs)))) is None:
            return run(self._waves(sweep, tuple(inputs))[0], None)

        def terms(waves: Waves, cursor: Cursor) -> list[Gradient]:
            partial = run(waves, cursor)
            return [partial[key][0] for key in loop.keys]

        return dict(zip(loop.keys, loop.accumulator(terms, self._plan.replica_in_xla), strict=True))

    def _run_wave(
        self,
        sweep: Sweep,
        inputs: Mapping[int, _ReplicaInput],
        clock: Clock,
        known: GlobalSums,
        waves: Waves,
        cursor: Cursor | None,
    ) -> PartialSums:
        """Takes a few micro-batches of each replica through the sweep's parts."""
        strategy, layout, runner = self._strategy, self.layout, self._runner(sweep)
        sums = BucketSums(strategy, self._split, runner)
        calls: list[dict[int, Call]] = [{} for _ in range(waves.size)]
        for replica, (weights, rows) in inputs.items():
            runner.receive(replica, weights)
            first = self._split.numbers_of(strategy.first_replica + replica).start + waves.first
            with runner.on(0, replica), tf.name_scope("input"):
                own = replica_rows.of_wave(rows[waves], self._split, first, waves.size, cursor)
                for of_index, (number, (its_rows, state)) in zip(calls, own, strict=True):
                    of_index[replica] = self._begin(number, strategy.spread(its_rows), state, clock)

        for index, number in sweep.order(waves.size):
            part = self._parts[number]
            completes = index == waves.size - 1 and cursor is None and not sweep.apart
            runner.run(number, calls[index])
            totals = {}
            for bucket in () if number in known else layout.after[number]:
                term = functools.partial(layout.term, bucket, number)
                sums.add(bucket, term, part.stage, calls[index], index)
                if completes or goes_to_owner(strategy, bucket):
                    totals[bucket.name] = sums.reduce(bucket, part.stage, calls[index])
            if part.marks and completes:
                known[number] = layout.global_sums(number, totals)
            for call in (c for each in calls for c in each.values()) if number in known else ():
                names = (mark.outputs[0].name for mark in call.function.parts[number].marks)
                call.values.update(zip(names, known[number], strict=True))
        return sums.partial

    def _begin(self, number: Any, rows: Rows, row_state: Any, clock: Clock) -> Call:
        """The micro-batch with this number, which is an int or in a loop a tensor."""
        function, counter = self.functions[rows.ids.shape[0]], tf.convert_to_tensor(number, "int64")
        weights = dict.fromkeys(function.weights)  # each part is given its own
        scale, data_sums = clock.loss_scale, clock.data_sums
        inputs = Inputs(weights, rows, row_state, clock.runs, counter, scale, data_sums)
        return Call(function, function.given(inputs), number)

    def _input(
        self, sweep: Sweep, replica: int, batches: Any, cursor: Cursor, sent: Sent, row_state: Any
    ) -> _ReplicaInput:
        with tf.name_scope("forward"):
            weights = self._reader.unpack(sent)
        with tf.name_scope("input"):
            rows = self._rows_of(batches, cursor, replica), row_state
            waves = self._waves(sweep, next(g for g in self._groups(sweep) if replica in g))
            if sweep.wave == self._split.grad_accum:
                return _ReplicaInput(weights, dict.fromkeys(waves, rows))
            number = self._strategy.first_replica + replica
            stacked = {
                each: replica_rows.stacked(rows, self._split, number, each) for each in waves
            }
            return _ReplicaInput(weights, stacked)

    def _total(self, bucket: Bucket, partial: PartialSums) -> list[Gradient]:
        """The sum over all replicas, which is taken now unless it was on the way."""
        if (bucket.name, 0) not in partial:
            return partial.get((bucket.name, ALL), [])
        replicas = range(len(self._strategy.devices))
        terms = [term for replica in replicas for term in partial[bucket.name, replica]]
        with tf.name_scope("aggregate"):
            return self._strategy.sum(bucket, terms, self._split)

    def _new_loop(self, sweep: Sweep, group: Group) -> _Loop:
        """One that spans devices keeps each sum beside its terms, as if that were pinned."""
        strategy, carried = self._strategy, dict[tuple[str, int], Bucket]()
        for bucket in self._given_by(sweep):
            devices = strategy.stages[self._parts[self.layout.part_of(bucket)].stage]
            pins = {n: bucket.first.pin or (None if sweep.apart else devices[n]) for n in group}
            if goes_to_owner(strategy, bucket):
                pins = {ALL: bucket.first.homes[0]} if self._is_ours(bucket) else {}
            for holder, pin in pins.items():
                members = tuple(member._replace(pin=pin) for member in bucket.members)
                carried[bucket.name, holder] = dataclasses.replace(bucket, members=members)
        numbers = self._split.numbers_of(strategy.first_replica + group[0])
        merges = summation_tree.merges(numbers) if strategy.ordered else ()
        accumulator = Accumulator(self._waves(sweep, group), list(carried.values()), merges)
        return _Loop(accumulator, list(carried))

    def _runner(self, sweep: Sweep) -> PartRunner:
        strategy = self._strategy
        return PartRunner(
            self._reader,
            self.functions.values(),
            None if sweep.apart else strategy.stages,
            strategy.first_replica,
            paced=self._paced,
            keeps_weights=not strategy.is_sharded,
        )

    def _given_by(self, sweep: Sweep) -> Sequence[Bucket]:
        """The global sums at which a sweep ends, or all else if it runs to the end."""
        last = len(sweep.parts) - 1
        return self.layout.after[last] if self._parts[last].marks else self.layout.of_results

    def _groups(self, sweep: Sweep) -> list[Group]:
        replicas = range(len(self._strategy.devices))
        return [(n,) for n in replicas] if sweep.apart else [tuple(replicas)]

    def _waves(self, sweep: Sweep, group: Group) -> list[Waves]:
        """Workers that fetch from each other must loop alike, so all their replicas count."""
        strategy = self._strategy
        own = [strategy.first_replica + n for n in group]
        return sweep.waves(self._split, own if sweep.apart else range(strategy.replicas))

    def _is_ours(self, bucket: Bucket) -> bool:
        return bucket.first.worker in (None, self._strategy.worker)
