"""Puts the step's loop together: for each update, its buckets, executor and update programs."""

import dataclasses
import functools
import hashlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from trainer.assembly.optimizing import Optimization
from trainer.assembly.placing import Placement
from trainer.assembly.tracing import MicroBatchTraces
from trainer.assembly.updates import TracedUpdate
from trainer.base.errors import UsageError
from trainer.batching import BatchSplit, Rows
from trainer.engine.after_update import AfterUpdate
from trainer.engine.debug.eager_executor import EagerExecutor
from trainer.engine.debug.eager_loop import EagerLoop
from trainer.engine.graph import xla
from trainer.engine.graph.partition import Partitioned
from trainer.engine.loop import Loop
from trainer.engine.micro_batch import OwnUpdate
from trainer.engine.model.network import Network
from trainer.engine.optim import guard
from trainer.engine.optim.norms import PhaseNorms
from trainer.engine.optim.update import Updater
from trainer.engine.optim.update_programs import UpdatePrograms
from trainer.engine.phases import Phases, ScheduledPhase
from trainer.engine.runtime.bucketing import BucketLayout, Destinations
from trainer.engine.runtime.executor import Executor
from trainer.engine.runtime.weights import WeightReader
from trainer.engine.state import TrainState
from trainer.engine.step import Step
from trainer.engine.train_step import TrainStep
from trainer.step_input import Cursor
from trainer.strategies.buckets import WEIGHTS, Bucket, Packing
from trainer.strategies.sharded import Shard
from trainer.strategies.strategy import Strategy

# Where memory is short, a larger tensor travels alone, as packing it would hold it twice.
_PACKED_IN_BLOCKS_BELOW = 1 << 20


@dataclass(frozen=True)
class Stepping:
    """What all updates of a step have in common."""

    strategy: Strategy
    split: BatchSplit
    rows_of: Callable[[Any, Cursor, int], Rows]
    plan: xla.Plan
    placed: Placement
    one_device: bool
    ema: float
    norms: Mapping[str, PhaseNorms]  # by the phase's name
    deterministic_gpus: frozenset[str]
    rows_axis: int | None  # as the input mode has these two
    own_rows: range | None

    def loop(
        self,
        updates: Sequence[TracedUpdate],
        state: TrainState,
        hook: AfterUpdate | None,
        functions: Mapping[tuple[str, int | None, int], Partitioned],
        length: int | None,
    ) -> tuple[Loop, list[Bucket]]:
        """The loop for sequences of this length, and all buckets that travel in it."""
        phases, faults, buckets = [], [], []
        for (update, optimization, traces), own in zip(updates, state.updates, strict=True):
            name, network, phase = update.name, update.network, update.phase
            by_rows = {rows: functions[name, length, rows] for rows in self.split.sizes}
            step, travelling = self._step(
                name, network, own, optimization, traces.by_length[length], by_rows
            )
            frequency = (phase.every, phase.repeats) if phase else ()
            phases.append(ScheduledPhase(name, step, *frequency))
            checks = traces.facts.loss.checks
            judged = [path for path in network.trainable if path in optimization.rules]
            faults.append(guard.Faults(own.counters.fault, judged, checks, name))
            buckets += travelling
        as_written = self.strategy.ordered or any(each.traces.facts.foreign for each in updates)
        whole, kind = Phases(phases, state.counters.step, hook), self._kind_of_loop()
        return kind(whole, self.strategy.home, self.plan, faults, as_written), buckets

    def _kind_of_loop(self) -> Callable[..., Loop]:
        if not self.strategy.store:
            return EagerLoop if self.plan.eager else Loop
        from trainer.engine.mesh_loop import MeshLoop  # which needs JAX
        from trainer.spmd import program

        rows = program.Rows(self.rows_axis, self.split.batch_size, self.own_rows)
        return functools.partial(MeshLoop, self.strategy.store, rows)

    def _step(
        self,
        name: str,
        network: Network,
        state: TrainState,
        optimization: Optimization,
        traces: MicroBatchTraces,
        functions: Mapping[int, Partitioned],
    ) -> tuple[Step | TrainStep, list[Bucket]]:
        placed = self.placed
        strategy, rules, facts = self.strategy, optimization.rules, traces.facts
        prefix, takes_rows = f"{name}." if name else "", {n for n in rules if rules[n].takes_rows}
        pinned = {*network.variable_pins, *placed.in_place}
        destinations = Destinations(placed.reader, state, pinned, facts.sparse, takes_rows)
        ahead = set() if placed.pipelining else network.variables.keys() - placed.in_place
        reader = dataclasses.replace(
            placed.reader,
            buckets=destinations.weight_buckets(ahead, self._packing(WEIGHTS), prefix),
            towers=strategy.devices,
            compiled=self.plan.update_is_program and not self.plan.on_cpus,
        )

        if facts.update:
            destinations = _of_own_update(destinations, facts.update, strategy.home)

        def executor(by_rows: Mapping[int, Partitioned], metrics: int, prefix: str) -> Executor:
            kind = EagerExecutor if self.plan.eager else Executor
            split = dataclasses.replace(self.split, grad_accum=1) if self.plan.eager else self.split
            layout = BucketLayout(
                list(by_rows.values()), destinations, metrics, split, self._packing, prefix
            )
            return kind(
                strategy, split, by_rows, layout, reader, self.rows_of, state.rows, self.plan
            )

        micro_batches = executor(functions, 1 if facts.update else facts.metric_count, prefix)
        buckets = [*reader.buckets, *micro_batches.layout.buckets]
        _check_same_buckets(micro_batches.layout.buckets, strategy.exchange)
        if facts.update:
            compiler = xla.Compiler(strict=False) if self.plan.update_is_program else None
            spread = placed.pipelining
            rest = traces.after_sums(compiler, spread.cut if spread else None)
            stages = spread.stages if spread else None
            own = TrainStep(reader, micro_batches, facts.update, rest, stages, state.counters)
            return own, buckets
        before = {rows: placed.divide_forward(function) for rows, function in traces.before.items()}
        updater = Updater(network, rules, self.deterministic_gpus)
        programs = UpdatePrograms(
            updater,
            rules,
            state,
            micro_batches.buckets,
            self.plan,
            self.norms[name],
            strategy if strategy.is_sharded and strategy.workers > 1 else None,
        )
        step = Step(
            reader,
            executor(before, facts.data_sums, f"{prefix}data_sums.") if before else None,
            micro_batches,
            updater,
            programs,
            state.counters,
            optimization.schedule,
            optimization.clip_norm,
            self.ema,
        )
        return step, buckets

    def _packing(self, kind: str) -> Packing:
        if kind == WEIGHTS and self.plan.on_cpus:
            # CPUs share their memory. Packing would copy the weights, and XLA would compile a
            # kernel of its own for each one's place in its bucket.
            return Packing(below=0)
        if self.placed.pipelining:
            return self.strategy.packing(kind, _PACKED_IN_BLOCKS_BELOW)
        # With nothing to travel, packing pays only as it leaves a loop fewer tensors to carry.
        stays = self.one_device and (self.plan.step_in_xla or self.split.micro_batches == 1)
        return Packing(below=0) if stays else self.strategy.packing(kind)


def _of_own_update(usual: Destinations, update: OwnUpdate, home: str) -> Destinations:
    """A gradient goes to each copy of its weight, and any other sum to the home device."""
    reader = usual.reader
    firsts = {name: reader.shards[path][0] for name, path in update.weight_of.items()}
    shards = {
        name: [Shard(name, None, spec, firsts[name].device if name in firsts else home, None)]
        for name, spec in update.sums.items()
    }
    copies = {n: reader.variables[s.name] for n, s in firsts.items() if s.worker is None}
    pinned = {name for name, shard in firsts.items() if shard.path in usual.pinned}
    of_sums = WeightReader(shards, copies, reader.scope_of)
    return Destinations(of_sums, usual.state, pinned, sparse=(), takes_rows=())


def _check_same_buckets(buckets: list[Bucket], exchange: Callable[[bytes], list[bytes]]) -> None:
    """Workers that packed differently would add one weight's gradient to another's."""
    contents = [
        [(m.name, m.spec, m.sparse, m.worker) for m in bucket.members] for bucket in buckets
    ]
    if len(set(exchange(hashlib.sha256(repr(contents).encode()).digest()[:16]))) > 1:
        raise UsageError(
            "The workers' variables differ, or are spread differently over their devices. Give all "
            "of them the same model, --variable_device and --devices."
        )
