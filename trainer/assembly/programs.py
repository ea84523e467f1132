"""Tells the engine what it must know to choose the XLA programs of a step."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from trainer.assembly.placing import Placement
from trainer.assembly.runtime import Runtime
from trainer.assembly.tracing import MicroBatchTraces
from trainer.assembly.updates import TracedUpdate
from trainer.base.device_names import HOST
from trainer.engine.after_update import AfterUpdate
from trainer.engine.graph import xla
from trainer.engine.optim import update
from trainer.engine.state import TrainState, homes


def choose(
    runtime: Runtime,
    updates: Sequence[TracedUpdate],
    state: TrainState,
    hook: AfterUpdate | None,
    placed: Placement,
) -> tuple[xla.Plan, dict[tuple[str, int | None, int], Any]]:
    """One plan for all updates, and their micro-batches by name, length and rows."""

    def update_problem() -> str:
        problems = (
            update.cannot_compile(part.network, chosen.rules, own, chosen.schedule)
            for (part, chosen, _), own in zip(updates, state.updates, strict=True)
        )
        rests = (_rest_problem(each.traces) for each in updates)
        return next(filter(None, (*problems, *rests)), "") or (
            hook.cannot_compile() if hook else ""
        )

    strategy, facts = runtime.strategy, [each.traces.facts for each in updates]
    config, split = runtime.config, runtime.split
    used, one_device = devices_used(runtime, state), is_on_one_device(runtime, state)
    captures = any(each.captures for each in facts)
    # What the model made besides its weights is on the host.
    reads_afar = captures and (strategy.ordered or not one_device or strategy.home != HOST)
    pins, meets = updates[0].update.network.layer_pins, any(f.has_global_sums for f in facts)
    why_divided = ""
    if placed.cut and placed.cut.is_of_backward_pass:
        why_divided = "in parts, so that gradients are summed during the backward pass"
    elif placed.cut:
        why_divided = "block by block"
    elif pins or placed.in_place or reads_afar or meets:
        why_divided = "in parts, around pins, global sums and variables that are read in place"
    case = xla.Circumstances(
        "eager" if config.eager else runtime.xla,
        on_cpus=not any(map(runtime.is_gpu, used)) and not runtime.is_on_mesh_of_gpus,
        one_device=one_device,
        ordered=strategy.ordered,
        accumulates=split.grad_accum > 1,
        towers=len(strategy.devices) * (split.grad_accum if strategy.stages[1:] else 1),
        why_divided=why_divided,
        sparse_update=any(
            rule.takes_rows and path in each.traces.facts.sparse
            for each in updates
            for path, rule in each.optimization.rules.items()
        ),
        update_problem=update_problem,
        op_types=frozenset().union(*(each.op_types for each in facts)),
        op_count=sum(each.op_count for each in facts),
        captures=captures,
        repeats=any(
            p and (p.every, p.repeats) != (1, 1) for p in (e.update.phase for e in updates)
        ),
        divide=placed.divide,
    )
    every = {
        (u.update.name, n): traces for u in updates for n, traces in u.traces.by_length.items()
    }
    traced = {(*key, n): f for key, traces in every.items() for n, f in traces.by_rows.items()}
    with tf.device(strategy.devices[0]):
        chosen = xla.as_one_program if strategy.store else xla.choose
        plan, functions = chosen(case, traced, lambda key: every[key[:2]].for_xla(key[2]))
    if runtime.why_no_xla and config.xla == "auto" and not config.eager:
        plan = dataclasses.replace(plan, reason=runtime.why_no_xla)
    return plan, functions


def _rest_problem(traces: MicroBatchTraces) -> str:
    """Why XLA cannot compile what follows the last sums of a `train_step`; empty if it can."""
    compiler = xla.Compiler(strict=False)
    traces.after_sums(compiler)
    return "`train_step` has an op that XLA lacks" if compiler.failures else ""


def devices_used(runtime: Runtime, state: TrainState) -> set[str]:
    """An optimizer's int32 state keeps no device in use by being there."""
    slots = (slot for own in state.updates for each in own.slots.values() for slot in each.values())
    on_host = {id(slot[0]) for slot in slots if slot[0].dtype == tf.int32}
    placed = (copies for copies in state.variables().values() if id(copies[0]) not in on_host)
    return {*runtime.layout.devices, *(device for copies in placed for device in homes(copies))}


def is_on_one_device(runtime: Runtime, state: TrainState) -> bool:
    return len(devices_used(runtime, state)) == 1 and runtime.strategy.workers == 1
