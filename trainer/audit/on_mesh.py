"""The audit of a step that XLA partitions. All its figures are the compiler's, for one device.

audit.json then has `mesh`, and its lists of ops and transfers are empty:

    axes         the size of each
    layouts      each weight's, as --layout spells it
    collectives  by `op`: how many a step `runs`, and the `bytes` of their larger side
    flops        with a loop inside the step counted once; null for cards that are imagined
"""

import collections
from collections.abc import Iterator, Mapping
from typing import Any

from trainer.assembly import on_mesh
from trainer.assembly.experiment import Experiment
from trainer.audit import fit
from trainer.audit.compiler import launches
from trainer.audit.memory import ROLES
from trainer.base import xla_internals
from trainer.base.console import plural, size, table
from trainer.engine.length_loops import LengthLoops

_COLLECTIVES = ("all-reduce", "all-gather", "reduce-scatter", "all-to-all", "collective-permute")
_REMEDY = (
    "\nFor fewer weights and less optimizer state on a card, raise fsdp in --mesh. For fewer "
    "activations,\ngive --remat or --grad_accum, or raise model or sequence."
)
_GRADIENTS_NOTE = "the compiler does not tell gradients from activations, so `activations` has both"


def entries(experiment: Experiment, card: int | None = None) -> dict[str, Any]:
    """`card` has the bytes of each card, which also asks about the evaluation."""
    store, loop = experiment.strategy.store, experiment.loop
    assert store
    experiment.compile()
    longest: Any = loop.longest if isinstance(loop, LengthLoops) else loop
    mesh, program = store.mesh, longest.executable
    held = on_mesh.held_bytes(store, experiment.network, experiment.state)
    arguments, peak = program.memory_analysis().argument_size_in_bytes, peak_of(program)
    roles = dict.fromkeys(ROLES, 0) | held
    roles |= {"data": max(arguments - sum(held.values()), 0), "activations": peak - arguments}
    evaluation = _evaluation_peak(experiment, arguments - held["weights"]) if card else None
    card = card or (mesh.room(0) if mesh.is_on_gpus else None)
    device = {"name": f"each {'GPU' if mesh.is_on_gpus else 'CPU'}", "peak_bytes": peak}
    device |= {"bytes_by_role": roles, "most_bytes_by_role": roles, "card_bytes": card}
    return {
        "target": "GPU" if mesh.is_imagined else None,
        "predicted": mesh.is_imagined,
        "towers": mesh.names(),
        "mesh": {
            "axes": mesh.sizes,
            "layouts": on_mesh.of_each_weight(store, experiment.network, experiment.state),
            "collectives": collectives_of(program),
            "flops": (program.cost_analysis() or {}).get("flops"),
        },
        "memory": {
            "devices": [device | {"evaluation_peak_bytes": evaluation}],
            "fits": max(peak, evaluation or 0) <= card if card else None,
            "source": "compiler",
            "why_estimated": None,
            "unsized_tensors": 0,
            "advice": None,
        },
        "compiled": None,
        "notes": [_GRADIENTS_NOTE],
        **{name: [] for name in ("devices", "transfers", "collectives", "moved", "findings")},
    }


def peak_of(program: Any) -> int:
    """The bytes that a device needs to run one of JAX's compiled programs."""
    found = program.memory_analysis()
    results = found.output_size_in_bytes - found.alias_size_in_bytes
    return found.argument_size_in_bytes + results + found.temp_size_in_bytes


def collectives_of(program: Any) -> list[dict[str, Any]]:
    """A loop counts by its turns if XLA knows them, and else once."""
    (compiled,) = program.runtime_executable().hlo_modules()
    module = xla_internals.parse_module(compiled.as_serialized_hlo_module_proto())
    bodies = {computation.id: computation.instructions for computation in module.computations}

    def within(computation: int, times: int) -> Iterator[tuple[str, int, int]]:
        shapes = {each.id: each.shape for each in bodies[computation]}
        for each in bodies[computation]:
            if (kind := each.opcode.removesuffix("-start")) in _COLLECTIVES:
                given = sum(xla_internals.bytes_of(shapes[number]) for number in each.operand_ids)
                made = xla_internals.bytes_of(each.shape) - (0 if kind == each.opcode else given)
                yield kind, times, times * (made if kind == "all-gather" else given)
            elif each.opcode in launches.RUN_OTHERS:
                for called in each.called_computation_ids:
                    yield from within(called, times * launches.turns(each, module))

    runs, sizes = collections.Counter[str](), collections.Counter[str]()
    for kind, times, moved in within(module.entry_computation_id, 1):
        runs[kind] += times
        sizes[kind] += moved
    return [{"op": kind, "runs": runs[kind], "bytes": moved} for kind, moved in sizes.most_common()]


def describe(audit: Mapping[str, Any]) -> str:
    mesh = audit["mesh"]
    axes = ",".join(f"{name}={count}" for name, count in mesh["axes"].items() if count > 1)
    how = "COMPILED for" if audit["predicted"] else "as XLA partitioned it for"
    rows = [(each["op"], f"{each['runs']:,}", size(each["bytes"])) for each in mesh["collectives"]]
    traffic = table([("op", "runs", "bytes"), *rows]).splitlines()
    opening = [
        f"{audit['model']}, {how} {plural(len(audit['towers']), 'device')}"
        + (f" as {axes}" if axes else ""),
        f"strategy spmd; input {audit['input']}",
        *(f"note: {note}" for note in audit["notes"]),
    ]
    parts = [
        "\n".join(opening),
        "\n  ".join(["Layouts:", *on_mesh.table_of(mesh["layouts"])]),
        fit.describe(audit["memory"]) + (_REMEDY if audit["memory"]["fits"] is False else ""),
        "\n  ".join(["Each device's collectives, a step:", *traffic])
        if rows
        else "No tensor crosses devices.",
    ]
    return "\n\n".join(parts)


def _evaluation_peak(experiment: Experiment, beside: int) -> int | None:
    """`beside` is what stays on a device meanwhile."""
    split = max(experiment.held_out.values(), key=len, default=None)
    programs = [] if split is None else experiment.evaluator.functions_for(split)
    return max((beside + peak_of(each.built_for().executable) for each in programs), default=None)
