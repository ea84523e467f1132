"""Builds a task's step from the flags: traces it, places its state, and chooses its programs."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from trainer.assembly import lengths, placing, programs, updates
from trainer.assembly.initial_state import initial_state
from trainer.assembly.norms import NormReader
from trainer.assembly.placing import Placement
from trainer.assembly.runtime import Runtime
from trainer.assembly.stepping import Stepping
from trainer.assembly.updates import TracedUpdate
from trainer.base.errors import UsageError
from trainer.config import rules
from trainer.config.schema import Config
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


def build_step(
    runtime: Runtime,
    network: Network,
    kernels: Kernels,
    spec: DataSpec,
    schedule: RateSchedule,
    input_plan: InputPlan,
    on_stage: Callable[[str], None],
) -> BuiltStep:
    config, strategy = runtime.config, runtime.strategy
    row_state = _row_state(network, config.batch_size)

    on_stage("tracing the model's forward and backward passes")
    # --xla=on asks for the most that XLA can have, which includes the tables that are not pinned.
    tables = placement.tables_in_place(network, large_ones=config.xla != "on")
    if is_own := model_steps.is_used(network.task, training=True):
        tables = frozenset()  # its optimizers take whole gradients
    if not runtime.runs_in_blocks:
        placement.place_tables(network, tables, strategy.home)
    traced = updates.trace(runtime, network, kernels, spec, schedule, input_plan, row_state, tables)

    on_stage("placing the weights and the optimizer's state")
    placed = placing.place(runtime, network, traced, tables)
    pipelining, sharded = placed.pipelining, placed.in_shards(traced)
    of_shards = pipelining.network_of_shards(network) if pipelining else network
    state = initial_state(
        of_shards,
        dict(placed.reader.variables),
        {each.update.name: (each.optimization.rules, each.traces.facts.loss) for each in sharded},
        row_state,
        strategy.home,
        averaged=bool(config.ema),
        loss_scale=config.loss_scale
        if config.precision == "mixed_float16" and not is_own
        else None,
        settable_rates={u.name: o.schedule.peak for u, o, _ in sharded if o.schedule.is_settable},
        whole=pipelining.whole if pipelining else None,
    )
    hook = None
    if overrides(network.task, "after_update"):
        stages = pipelining.stages if pipelining else None
        hook = AfterUpdate(
            network, placed.reader, placed.in_place, config.seed, config.eager, stages
        )

    on_stage("finding what XLA can compile")
    plan, functions = programs.choose(runtime, sharded, state, hook, placed)
    if plan.gave_up and kernels.xla_gpus:
        traced = [each._replace(traces=each.traces.without_xla()) for each in traced]
        sharded = placed.in_shards(traced)
        plan, functions = programs.choose(runtime, sharded, state, hook, placed)
    if hook:
        hook.follow(plan, placed.divide_forward)

    on_stage("loading the data")
    inputs, input_reason = _input_mode(config, input_plan)
    inputs.compiled = plan.step_in_xla
    parts = [each.update for each in sharded]
    norms = NormReader.of(of_shards, parts, plan, config.norms_by_layer, strategy)
    gpus = frozenset(filter(runtime.is_gpu, programs.devices_used(runtime, state)))

    def loop_of(length: int | None) -> tuple[Loop, list[Bucket]]:
        stepping = Stepping(
            strategy,
            runtime.split,
            lengths.cutting(inputs.rows, input_plan.length_buckets, length),
            plan,
            placed,
            programs.is_on_one_device(runtime, state),
            config.ema,
            norms.by_phase,
            gpus if strategy.ordered else frozenset(),
        )
        return stepping.loop(sharded, state, hook, functions, length)

    loops = {length: loop_of(length) for length in traced[0].traces.by_length}
    loop: Loop | LengthLoops
    loop, buckets = next(iter(loops.values()))
    if sorted_by_length := input_plan.length_buckets:
        by_length = {length: loops[length][0] for length in sorted_by_length.lengths}
        loop = LengthLoops(by_length, sorted_by_length.lengths_at)
    return BuiltStep(traced, placed, state, plan, buckets, inputs, input_reason, loop, norms)


def _input_mode(config: Config, plan: InputPlan) -> tuple[InputMode, str]:
    if config.feed_workers and isinstance(plan.source, Split):
        rules.refuse_if_given(
            config, "feed_workers", "it is for a generator. --input=stream reads files in parallel"
        )
    limit = choice.CardLimit(config.gpu_memory_mb, config.gpu_memory_fraction)
    return choice.open_mode(config.input, plan, limit)


def _row_state(network: Network, batch_size: int) -> dict[str, np.ndarray]:
    state = {name: np.asarray(v) for name, v in network.task.row_state(batch_size).items()}
    if wrong := [name for name, value in state.items() if value.shape[:1] != (batch_size,)]:
        raise UsageError(
            f"The task's row state {wrong[0]!r} needs {batch_size} rows, one for each of the "
            "global batch."
        )
    return state
