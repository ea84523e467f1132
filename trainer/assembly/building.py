"""Builds a network's step from the flags: traces it, places its state, and chooses its programs."""

import dataclasses
import hashlib
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from trainer.assembly import model_loading, optimizing
from trainer.assembly.runtime import Runtime
from trainer.assembly.tracing import MicroBatchTraces
from trainer.base.device_names import HOST
from trainer.base.errors import UsageError
from trainer.config import rules
from trainer.config.schema import Config
from trainer.data import Split
from trainer.engine import bucketing, groups, layer_checks, placement, update, xla
from trainer.engine.accumulation import Accumulator
from trainer.engine.loop import Loop
from trainer.engine.micro_batch import Facts, MicroBatchFunction
from trainer.engine.network import Network
from trainer.engine.objective import Objective
from trainer.engine.replica import Replicas
from trainer.engine.schedule import Schedule
from trainer.engine.state import Copies, Counters, TrainState, homes, new_variable
from trainer.engine.step import Step
from trainer.engine.update_parts import UpdateParts
from trainer.engine.weights import WeightReader
from trainer.input.modes import choice
from trainer.input.modes.mode import InputMode, InputPlan
from trainer.strategies.buckets import WEIGHTS, Bucket, Packing


class BuiltStep(NamedTuple):
    traces: MicroBatchTraces
    in_place: frozenset[str]  # the weights that are read where they live
    state: TrainState
    xla: xla.Plan
    buckets: list[Bucket]
    inputs: InputMode
    input_reason: str
    loop: Loop
    optimization: optimizing.Optimization


def build_step(
    config: Config,
    runtime: Runtime,
    network: Network,
    objective: Objective,
    schedule: Schedule,
    input_plan: InputPlan,
    on_stage: Callable[[str], None],
) -> BuiltStep:
    strategy, split = runtime.strategy, input_plan.split
    optimization = optimizing.choose(config, network, schedule)
    update_rules, schedule = optimization.rules, optimization.schedule
    row_state = _row_state(network, config.batch_size)
    _check_overwritten(network, config, optimization.clip_norm)

    on_stage("tracing the model's forward and backward passes")
    # --xla=on asks for the most that XLA can have, which includes the tables that are not pinned.
    tables = placement.tables_in_place(network, large_ones=config.xla != "on")
    placement.place_tables(network, tables, strategy.home)
    function = MicroBatchFunction(
        network,
        objective,
        config.seed,
        config.batch_size,
        config.augment,
        config.precision == "mixed_float16",
        tables,
        lazy={path for path, rule in update_rules.items() if rule.lazy},
        cudnn=runtime.cudnn_layers(network, config.xla),
    )
    with model_loading.label_smoothing_checked(network.task, config):
        traces = MicroBatchTraces.of(function, input_plan.sample, row_state, split)
    facts = traces.facts
    in_place = tables | facts.foreign
    network.train_only(traces.by_rows[split.sizes[-1]].structured_outputs.gradients)
    update_rules = {path: update_rules[path] for path in network.trainable}

    on_stage("placing the weights and the optimizer's state")
    weights = placement.place_weights(network, strategy, tables, facts.foreign)
    state = _state(config, network, weights, update_rules, row_state, facts, strategy.home)

    on_stage("finding what XLA can compile")
    used = {*strategy.devices, *(d for each in state.variables().values() for d in homes(each))}
    one_device = len(used) == 1 and strategy.workers == 1
    # What the model made besides its weights is on the host.
    reads_afar = facts.captures and (strategy.ordered or not one_device or strategy.home != HOST)
    case = xla.Circumstances(
        config.xla,
        on_cpus=not any(map(runtime.is_gpu, used)),
        one_device=one_device,
        ordered=strategy.ordered,
        accumulates=split.grad_accum > 1,
        towers=len(strategy.devices),
        cut=bool(network.layer_pins or in_place or reads_afar),
        sparse_update=any(update_rules[path].takes_rows for path in facts.sparse),
        update_problem=lambda: update.cannot_compile(network, update_rules, state, schedule),
    )
    with tf.device(strategy.devices[0]):
        plan, micro_batch = xla.choose(case, facts, traces.by_rows, traces.for_xla)

    def packing(kind: str) -> Packing:
        # With nothing to travel, packing pays only as it leaves a loop fewer tensors to carry.
        stays = one_device and (plan.step_in_xla or split.micro_batches == 1)
        return Packing(below=0) if stays else strategy.packing(kind)

    on_stage("loading the data")
    inputs, input_reason = _input_mode(config, input_plan)
    inputs.compiled = plan.step_in_xla
    sent = bucketing.of_weights(network, state, in_place, packing(WEIGHTS))
    summed = bucketing.of_sums(network, state, facts, in_place, packing)
    _check_same_buckets(summed, strategy.exchange)
    replicas = Replicas(
        micro_batch,
        inputs.rows,
        WeightReader(weights, sent, strategy.devices, facts.foreign, plan.update_is_program),
        state.rows,
        summed,
        split,
        strategy.first_replica,
        [
            Accumulator(split.micro_batches_of(n), summed, strategy.ordered)
            for n in input_plan.devices
        ],
        plan,
    )
    weighing = _weighing(replicas, traces, state)
    updater = update.Updater(network, update_rules)
    parts = UpdateParts(updater, update_rules, state, summed, plan.update_is_program)
    step = Step(
        strategy,
        replicas,
        weighing,
        updater,
        parts,
        state.counters,
        schedule,
        optimization.clip_norm,
        config.ema,
    )
    loop = Loop(
        step,
        plan,
        network.trainable,
        facts.loss.checks,
        as_written=strategy.ordered or bool(facts.foreign),
    )
    return BuiltStep(
        traces, in_place, state, plan, [*sent, *summed], inputs, input_reason, loop, optimization
    )


def _weighing(replicas: Replicas, traces: MicroBatchTraces, state: TrainState) -> Replicas | None:
    if not (functions := traces.weighing()):
        return None
    buckets = [bucketing.of_weighing(state, traces.function.weighted_means)]
    accumulators = [Accumulator(a.work, buckets, a.ordered) for a in replicas.accumulators]
    return dataclasses.replace(
        replicas, micro_batch=functions, buckets=buckets, accumulators=accumulators
    )


def _input_mode(config: Config, plan: InputPlan) -> tuple[InputMode, str]:
    if config.feed_workers and isinstance(plan.source, Split):
        rules.refuse_if_given(
            config, "feed_workers", "it is for a generator. --input=stream reads files in parallel"
        )
    limit = choice.CardLimit(config.gpu_memory_mb, config.gpu_memory_fraction)
    return choice.open_mode(config.input, plan, limit)


def _check_same_buckets(buckets: list[Bucket], exchange: Callable[[bytes], list[bytes]]) -> None:
    """Workers that packed differently would add one weight's gradient to another's."""
    contents = [[(m.name, m.spec, m.sparse) for m in bucket.members] for bucket in buckets]
    if len(set(exchange(hashlib.sha256(repr(contents).encode()).digest()[:16]))) > 1:
        raise UsageError(
            "The workers' variables differ, or are spread differently over their devices. Give all "
            "of them the same model, --variable_device and --devices."
        )


def _check_overwritten(network: Network, config: Config, clip_norm: float) -> None:
    flags = {"--clip_norm": clip_norm, "--weight_decay": config.weight_decay, "--ema": config.ema}
    flags["--precision=mixed_float16"] = config.precision == "mixed_float16"
    layer_checks.check_overwritten(map(network.variables.__getitem__, network.trainable), flags)


def _row_state(network: Network, batch_size: int) -> dict[str, np.ndarray]:
    state = {name: np.asarray(v) for name, v in network.task.row_state(batch_size).items()}
    if wrong := [name for name, value in state.items() if value.shape[:1] != (batch_size,)]:
        raise UsageError(
            f"The task's row state {wrong[0]!r} needs {batch_size} rows, one for each of the "
            "global batch."
        )
    return state


def _state(
    config: Config,
    network: Network,
    weights: dict[str, Copies],
    update_rules: Mapping[str, groups.Rule],
    row_state: Mapping[str, np.ndarray],
    facts: Facts,
    home: str,
) -> TrainState:
    loss_scale = config.loss_scale if config.precision == "mixed_float16" else None
    faults = len(network.trainable) + len(facts.loss.checks)
    return TrainState(
        weights,
        slots={
            path: rule.optimizer.new_slots(path, network.variables[path], weights[path])
            for path, rule in update_rules.items()
        },
        average={
            path: new_variable(weights[path][0].numpy(), weights[path][0].device, "average")
            for path in (network.trainable if config.ema else ())
        },
        rows={name: new_variable(value, home, "rows") for name, value in row_state.items()},
        counters=Counters.new(home, facts.loss.tallies.size, faults, loss_scale),
    )
