"""Traces each update of a task's step, and chooses its optimizers."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from trainer.assembly import lengths, model_loading, optimizing, phases, train_steps
from trainer.assembly.runtime import Runtime
from trainer.assembly.tracing import MicroBatchTraces
from trainer.config import rules
from trainer.config.schema import Config
from trainer.data import DataSpec
from trainer.engine.debug.eager_micro_batch import EagerMicroBatchFunction
from trainer.engine.loss import example_weights, model_steps
from trainer.engine.loss.objective import Objective
from trainer.engine.micro_batch import MicroBatchFunction
from trainer.engine.model import layer_checks, sync_batch_norm
from trainer.engine.model.network import Network
from trainer.engine.optim.learning_rates import RateSchedule
from trainer.engine.train_step_trace import TrainStepFunction
from trainer.input.modes.mode import InputPlan
from trainer.kernels.choice import Kernels


class TracedUpdate(NamedTuple):
    """One update of the step, before its variables are placed."""

    update: phases.Update
    optimization: optimizing.Optimization
    traces: MicroBatchTraces


def trace(
    runtime: Runtime,
    network: Network,
    kernels: Kernels,
    spec: DataSpec,
    schedule: RateSchedule,
    plan: InputPlan,
    row_state: Mapping[str, np.ndarray],
    tables: frozenset[str],
    earlier: Sequence[TracedUpdate] = (),
) -> list[TracedUpdate]:
    """One for each phase. The micro-batches are to read `tables` where those live.

    It keeps the optimizers of an `earlier` trace.
    """
    config, split = runtime.config, plan.split
    class_weights = example_weights.by_class_number(config.class_weight, spec)
    synchronized = _synchronized(config, network)
    in_place = frozenset() if runtime.runs_in_blocks else tables  # blocks look rows up themselves
    updates, found = phases.updates_of(network), []
    flags_serve = any(not group.optimizer for part in updates for group in part.groups.values())
    is_own = model_steps.is_used(network.task, training=True)
    for number, part in enumerate(updates):
        if earlier:
            optimization = earlier[number].optimization
        elif is_own:
            optimization = train_steps.optimization(config, network.optimizers, schedule)
        else:
            optimization = optimizing.choose(
                config, part.network, part.groups, schedule, not flags_serve
            )
            _check_overwritten(part.network, config, optimization.clip_norm)
        function = (TrainStepFunction if is_own else MicroBatchFunction)(
            part.network,
            Objective(part.network.task, spec, class_weights),
            config.seed,
            split,
            config.augment,
            config.precision == "mixed_float16" and not is_own,
            in_place,
            lazy=tables | {path for path, rule in optimization.rules.items() if rule.lazy},
            kernels=kernels,
            synchronized=synchronized,
            phase=number if part.phase else None,
        )
        if config.eager:
            function = EagerMicroBatchFunction.of(function, plan.sample, row_state)
        with model_loading.label_smoothing_checked(part.network.task, config):
            trace = functools.partial(MicroBatchTraces.of, function, row_state=row_state)
            traces = lengths.traced(trace, plan.sample, plan.length_buckets)
        if not is_own:
            part.network.train_only(traces.by_rows[split.sizes[-1]].structured_outputs.gradients)
            reached = {path: optimization.rules[path] for path in part.network.trainable}
            optimization = dataclasses.replace(optimization, rules=reached)
        found.append(TracedUpdate(part, optimization, traces))
    lengths.check_padding((each.traces for each in found), plan)
    if updates[0].phase:
        network.train_only({path for part in updates for path in part.groups})
    return found


def _synchronized(config: Config, network: Network) -> list[Any]:
    layers = sync_batch_norm.layers_among(network.layers.values(), config.sync_batch_norm)
    if config.sync_batch_norm and not layers:
        rules.refuse_if_given(config, "sync_batch_norm", "the model trains no BatchNormalization")
    layer_checks.check_synchronized(layers, config.grad_accum)
    return layers


def _check_overwritten(network: Network, config: Config, clip_norm: float) -> None:
    flags = {"--clip_norm": clip_norm, "--weight_decay": config.weight_decay, "--ema": config.ema}
    flags["--precision=mixed_float16"] = config.precision == "mixed_float16"
    weights = map(network.variables.__getitem__, network.trainable)
    layer_checks.check_overwritten(weights, flags)
