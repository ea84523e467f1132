"""Builds a task's step from the flags: traces it, places its state, and chooses its programs."""

from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple

import numpy as np

from trainer.assembly import lengths, on_mesh, placing, programs, updates
from trainer.assembly.initial_state import initial_state
from trainer.assembly.norms import NormReader
from trainer.assembly.placing import Placement
from trainer.assembly.runtime import Runtime
from trainer.assembly.stepping import Stepping
from trainer.assembly.updates import TracedUpdate
from trainer.base import blanks, garbage
from trainer.base.errors import UsageError
from trainer.config import rules
from trainer.data import DataSpec, Split
from trainer.engine.after_update import AfterUpdate
from trainer.engine.graph import xla
from trainer.engine.length_loops import LengthLoops
from trainer.engine.loop import Loop
from trainer.engine.loss import model_steps
from trainer.engine.loss.task_checks import overrides
from trainer.engine.model.network import Network
from trainer.engine.optim.learning_rates import RateSchedule
from trainer.engine.runtime import placement
from trainer.engine.state import TrainState
from trainer.input.modes import choice
from trainer.input.modes.mode import InputMode, InputPlan
from trainer.kernels.choice import Kernels
from trainer.strategies.buckets import Bucket


class BuiltStep(NamedTuple):
    updates: list[TracedUpdate]
    placed: Placement
    state: TrainState
    xla: xla.Plan
    buckets: list[Bucket]
    inputs: InputMode
    input_reason: str
    loop: Loop | LengthLoops
    norms: NormReader


class StepBuilder:
    """The first step that it builds places the weights and makes the state. Later ones, which may
    be for batches of other shapes, share those."""

    def __init__(
        self,
        runtime: Runtime,
        network: Network,
        kernels: Kernels,
        spec: DataSpec,
        schedule: RateSchedule,
        on_stage: Callable[[str], None] = lambda stage: None,
    ) -> None:
        self._runtime, self._network, self._kernels = runtime, network, kernels
        self._spec, self._schedule, self._on_stage = spec, schedule, on_stage
        self._is_own = model_steps.is_used(network.task, training=True)
        self._shared: tuple[Placement, TrainState] | None = None
        self._first: list[TracedUpdate] = []
        self._norms: NormReader | None = None

    @property
    def has_row_state(self) -> bool:
        return bool(self._shared and self._shared[1].rows)

    @garbage.kept_cheap
    def build(
        self, runtime: Runtime, input_plan: InputPlan, inputs: InputMode | None = None
    ) -> BuiltStep:
        """`runtime` has this step's batch. Without `inputs`, the flags choose the input mode."""
        runtime = runtime.for_engine()
        config, network, kernels = runtime.config, self._network, self._kernels
        row_state = _row_state(network, config.batch_size)

        self._on_stage("tracing the model's forward and backward passes")
        # --xla=on asks for the most that XLA can have, which includes tables that are not pinned.
        tables = placement.tables_in_place(network, large_ones=self._runtime.config.xla != "on")
        if self._is_own or runtime.strategy.store:  # whose updates take whole gradients
            tables = frozenset()
        if not runtime.runs_in_blocks:
            with blanks.new_variables():
                placement.place_tables(network, tables, runtime.strategy.home)
        traced = updates.trace(
            runtime,
            network,
            kernels,
            self._spec,
            self._schedule,
            input_plan,
            row_state,
            tables,
            self._first,
        )
        self._first = self._first or traced

        self._on_stage("placing the weights and the optimizer's state")
        if not self._shared:
            with runtime.new_variables(), blanks.new_variables():
                self._shared = self._place(traced, tables, row_state)
            on_mesh.lay_out(runtime, network, self._shared[1])
        placed, state = self._shared
        hook, sharded = None, placed.in_shards(traced)
        if overrides(network.task, "after_update"):
            stages = placed.pipelining.stages if placed.pipelining else None
            hook = AfterUpdate(
                network, placed.reader, placed.in_place, config.seed, config.eager, stages
            )

        self._on_stage("finding what XLA can compile")
        plan, functions = programs.choose(runtime, sharded, state, hook, placed)
        if plan.gave_up and kernels.xla_gpus:
            traced = [each._replace(traces=each.traces.without_xla()) for each in traced]
            sharded = placed.in_shards(traced)
            plan, functions = programs.choose(runtime, sharded, state, hook, placed)
        if hook:
            hook.follow(plan, placed.divide_forward)

        self._on_stage("loading the data")
        inputs, input_reason = (inputs, "") if inputs else _input_mode(runtime, input_plan)
        inputs.compiled = plan.step_in_xla
        phases, strategy = [each.update for each in sharded], runtime.strategy
        norms = self._norms = self._norms or NormReader.of(
            self._of_shards(placed), phases, plan, config.norms_by_layer, strategy
        )
        gpus = frozenset(filter(runtime.is_gpu, programs.devices_used(runtime, state)))
        loops = {
            length: Stepping(
                strategy,
                runtime.split,
                lengths.cutting(inputs.rows, input_plan.length_buckets, length),
                plan,
                placed,
                programs.is_on_one_device(runtime, state),
                config.ema,
                norms.by_phase,
                gpus if strategy.ordered else frozenset(),
                inputs.rows_axis,
                inputs.own_rows,
            ).loop(sharded, state, hook, functions, length)
            for length in traced[0].traces.by_length
        }
        loop: Loop | LengthLoops
        loop, buckets = next(iter(loops.values()))
        if sorted_by_length := input_plan.length_buckets:
            by_length = {length: loops[length][0] for length in sorted_by_length.lengths}
            loop = LengthLoops(
                by_length,
                lambda done, count: sorted_by_length.lengths_at(
                    input_plan.batches_read(done), count
                ),
            )
        return BuiltStep(traced, placed, state, plan, buckets, inputs, input_reason, loop, norms)

    def again(self, runtime: Runtime, inputs: InputMode, trainable: Collection[str]) -> BuiltStep:
        """Of the weights that the first step trained, it trains only these."""
        first = {path for each in self._first for path in each.optimization.rules}
        wanted = (path for path in self._network.variables if path in trainable)
        self._network.trainable = [path for path in wanted if path in first or self._is_own]
        return self.build(runtime, inputs.plan, inputs)

    def _place(
        self,
        traced: list[TracedUpdate],
        tables: frozenset[str],
        row_state: Mapping[str, np.ndarray],
    ) -> tuple[Placement, TrainState]:
        runtime, config = self._runtime, self._runtime.config
        placed = placing.place(runtime, self._network, traced, tables)
        sharded = placed.in_shards(traced)
        scales_loss = config.precision == "mixed_float16" and not self._is_own
        rates = {u.name: o.schedule.peak for u, o, _ in sharded if o.schedule.is_settable}
        return placed, initial_state(
            self._of_shards(placed),
            dict(placed.reader.variables),
            {u.name: (chosen.rules, traces.facts.loss) for u, chosen, traces in sharded},
            row_state,
            runtime.strategy.home,
            averaged=bool(config.ema),
            loss_scale=config.loss_scale if scales_loss else None,
            settable_rates=rates,
            whole=placed.pipelining.whole if placed.pipelining else None,
        )

    def _of_shards(self, placed: Placement) -> Network:
        pipelining = placed.pipelining
        return pipelining.network_of_shards(self._network) if pipelining else self._network


def _input_mode(runtime: Runtime, plan: InputPlan) -> tuple[InputMode, str]:
    config, store = runtime.config, runtime.strategy.store
    if config.feed_workers and isinstance(plan.source, Split):
        rules.refuse_if_given(
            config, "feed_workers", "it is for a generator. --input=stream reads files in parallel"
        )
    limit = choice.CardLimit(config.gpu_memory_mb, config.gpu_memory_fraction)
    limit = limit._replace(of_mesh=store.mesh.room if store else None)
    return choice.open_mode(config.input, plan, limit)


def _row_state(network: Network, batch_size: int) -> dict[str, np.ndarray]:
    state = {name: np.asarray(v) for name, v in network.task.row_state(batch_size).items()}
    if wrong := [name for name, value in state.items() if value.shape[:1] != (batch_size,)]:
        raise UsageError(
            f"The task's row state {wrong[0]!r} needs {batch_size} rows, one for each of the "
            "global batch."
        )
    return state
