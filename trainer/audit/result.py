"""Puts together what audit.json holds.

target, predicted    "GPU" or null, and whether it is a prediction
model, strategy, towers, stages, input, xla, xla_reason, phases, notes
                     what was audited; with `length_buckets`, a step of the longest
devices              name, ops, variable_bytes, variable_bytes_by_role
transfers            each tensor that crosses at every step: source, destination, tensor, layer,
                     kind, phase, expected, bytes, dtype, shape, and the number of its `copy`,
                     which the members of a bucket share
transfers_per_call   the same, for those that cross once in a call of many steps
collectives          NCCL and cluster reductions: device, op, tensor, and the bytes put in
meetings             where micro-batches need each other's rows: kind, op, layer, and the bytes
host_bytes_per_step  a batch that Python feeds, and all else but control from a CPU to a GPU
host_waits_per_step  the copies from a GPU to the host; a kernel's own wait is not counted
moved                ops elsewhere than asked: op, layer, asked, ran, why
findings             kind, layer, message, remedy, cost_bytes, predicted
memory
  fits               null if no card's size is known
  unsized_tensors    how many are left out, as only a run gives their shapes
  source             "compiler" or "estimate", with `why_estimated` if a card was named
  devices            name, peak_bytes in a step, card_bytes, bytes_by_role at the peak,
                     most_bytes_by_role at each role's own highest, and evaluation_peak_bytes,
                     which is null unless a card was named or sized
  advice             null if none was looked for; each has the flags to `add` and `drop`, gpus,
                     peak_bytes, tight, and why the result `changes`
compiled             null unless the step was compiled for a card
  card, compiles     its name, and whether every program does
  peak_bytes         of the fullest GPU
  launches, flops, bytes_moved
                     of a step's XLA programs on all GPUs; FLOPs are of products and convolutions
  devices            name, programs, ops_outside_xla, and the four figures above
  programs           device, name, runs in a step, problem, scratch_bytes, and the three counts
  kernels            the costliest: layer, phase, op, share of the least time, and the three counts
mesh                 only under `spmd`; see on_mesh.py
"""

import collections
from collections.abc import Sequence
from typing import Any

from trainer.assembly import meetings
from trainer.assembly.experiment import Experiment
from trainer.audit import findings, fit, kernels, memory, needs, on_mesh, retracing, traffic
from trainer.audit.compiler import report
from trainer.audit.ops import CALLBACKS, Op
from trainer.audit.step import PlacedStep
from trainer.base import device_names, scopes
from trainer.devices import cards
from trainer.run_folder.folder import FORMAT_VERSION

_WATCHED_STEPS = 2 * retracing.TOO_MANY
# These move their tensors themselves, so the graph has no edge between devices for them.
_COLLECTIVES = ("NcclAllReduce", "CollectiveReduce", "CollectiveGather")


def audit(
    experiment: Experiment,
    watch: retracing.Watch | None = None,
    notes: Sequence[str] = (),
    card: int | None = None,
) -> dict[str, Any]:
    """With no `watch` of a run's own steps, a few are run, if Python takes part in them.

    `card` is the bytes of each GPU, in place of what the real ones have.
    """
    about = {
        "format_version": FORMAT_VERSION,
        "model": experiment.config.model,
        "strategy": experiment.config.strategy,
        "input": experiment.inputs.name,
        "xla": experiment.xla.level,
        "xla_reason": experiment.xla.reason,
        **_length_buckets(experiment),
    }
    if experiment.strategy.store:
        return about | on_mesh.entries(experiment, card)
    watched, watch = watch is not None, watch or retracing.Watch(experiment)
    step = PlacedStep(experiment)
    if not watched:
        _exercise(step, watch)
    transfers, layout = traffic.transfers(step), experiment.layout
    found = findings.find(step, transfers, [*watch.retraced(), *retracing.in_graph(step.program)])
    return {
        "target": "GPU" if step.predicted else None,
        "predicted": step.predicted,
        **about,
        "towers": step.towers,
        "stages": [layout.stands_for.get(d, d) for d in layout.devices if layout.stages > 1],
        "phases": _phases(experiment, transfers),
        "devices": _devices(step, transfers),
        **_memory(step, card),
        "transfers": [_transfer(transfer) for transfer in transfers if transfer.each_step],
        "transfers_per_call": [_transfer(t) for t in transfers if not t.each_step],
        "collectives": [
            _collective(step, op) for op in step.program.ops if op.type.startswith(_COLLECTIVES)
        ],
        "meetings": meetings.listed(experiment),
        "host_bytes_per_step": traffic.host_bytes(step, transfers),
        "host_waits_per_step": traffic.host_waits(transfers),
        "moved": [_moved(step, op) for op in step.moved()],
        "findings": [finding._asdict() | {"predicted": step.predicted} for finding in found],
        "notes": list(notes),
    }


def _memory(step: PlacedStep, card: int | None) -> dict[str, Any]:
    """The entries `memory` and `compiled`. Only a question of fitting is worth the compiling."""
    spec = step.experiment.layout.card
    found = needs.of(step, spec) if card else needs.Needs(memory.expected(step))
    gpus = memory.on_gpus(found.memory.peaks)
    sizes = {gpu: card or (None if step.predicted else cards.capacity(gpu)) for gpu in gpus}
    return {
        "memory": fit.section(found, sizes),
        "compiled": report.section(step, spec, found.programs, gpus)
        if spec and found.programs
        else None,
    }


def _exercise(step: PlacedStep, watch: retracing.Watch) -> None:
    experiment = step.experiment
    count = min(_WATCHED_STEPS, experiment.schedule.steps - experiment.step)
    if any(op.type in CALLBACKS for op in step.program.ops):
        experiment.compile()
        with watch.steps():
            experiment.advance(count)
    elif experiment.data.examples is None:
        for done in range(experiment.step, experiment.step + count):
            experiment.inputs.window(done)


def _phases(experiment: Experiment, transfers: Sequence[traffic.Transfer]) -> list[dict[str, Any]]:
    """The other entries count each phase once, however often it runs."""
    return [
        {
            "name": phase.name,
            "every": phase.every,
            "repeats": phase.repeats,
            "variables": len(network.trainable),
            "bytes_per_run": sum(
                t.spec.bytes for t in transfers if t.each_step and t.phase == phase.name
            ),
        }
        for phase, network, _ in (each.update for each in experiment.updates)
        if phase
    ]


def _length_buckets(experiment: Experiment) -> dict[str, Any]:
    """The other entries are of a step of the longest."""
    if experiment.length_buckets is None:
        return {}
    each = [{"length": n, "examples": len(ids)} for n, ids in experiment.length_buckets.buckets]
    return {"length_buckets": each, "length": each[-1]["length"]}


def _devices(step: PlacedStep, transfers: Sequence[traffic.Transfer]) -> list[dict[str, Any]]:
    held: dict[str, collections.Counter[str]] = collections.defaultdict(collections.Counter)
    for handle, variable in step.variables.by_handle.items():
        held[step.placement.devices[handle]][variable.role] += variable.spec.bytes
    ends = {end for transfer in transfers for end in (transfer.source, transfer.destination)}
    used = {*step.towers, *step.placement.op_counts, *held, *ends}
    return [
        {
            "name": device,
            "ops": step.placement.op_counts.get(device, 0),
            "variable_bytes": held[device].total(),
            "variable_bytes_by_role": dict(sorted(held[device].items())),
        }
        for device in sorted(
            used, key=lambda device: (device_names.kind(device), device_names.index(device))
        )
    ]


def _transfer(transfer: traffic.Transfer) -> dict[str, Any]:
    return {
        "source": transfer.source,
        "destination": transfer.destination,
        "tensor": transfer.name,
        "layer": transfer.layer,
        "kind": transfer.kind,
        "phase": transfer.phase,
        "expected": transfer.expected,
        "copy": transfer.copy,
        "bytes": transfer.spec.bytes,
        "dtype": transfer.spec.dtype.name,
        "shape": None if transfer.spec.shape is None else list(transfer.spec.shape),
    }


def _collective(step: PlacedStep, op: Op) -> dict[str, Any]:
    return {
        "device": step.placement.devices[op],
        "op": op.type,
        "tensor": scopes.bucket_in(op.name) or op.origin.variable or op.label,
        "bytes": op.inputs[0].spec.bytes,
    }


def _moved(step: PlacedStep, op: Op) -> dict[str, Any]:
    if op.compiled_for:
        why = "XLA ignores a device inside a compiled function"
    elif op.type in CALLBACKS:
        why = "Python runs on the host"
    elif step.fell_back(op):
        why = kernels.lacking(op, "GPU")
    elif handle := op.handle():
        variable = step.variables.of(handle)
        why = f"it runs beside {variable.name if variable else 'its table'}"
    elif op.colocated:
        why = f"it is colocated with {op.colocated.label}"
    else:
        why = "TensorFlow's placer moved it"
    ran = step.placement.devices[op]
    return {"op": op.label, "layer": op.origin.layer, "asked": op.asked, "ran": ran, "why": why}
