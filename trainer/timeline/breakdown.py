"""Where a step's time went. Every instant is counted once, so the parts add up to the step.

A trace's `summary` has these keys:

    step_ms      the wait for the batch, and the time from the first op's start to the last op's end
    parts_ms     input, forward, backward, aggregate, update, other and idle
    input        the `mode`, the `wait_ms` for a batch, and the `read_ms` that it takes to make one
    copies_ms    the time in which only a copy to or from a GPU ran; it is also in the parts
    busy         for each device, the share of the step in which it ran an op
    pipeline     stages_busy, idle, together and slowest_stage; see stages.py
    layers       the ten costliest layers, with their time in the forward and backward passes
    slowest_ops  the ten slowest ops, by their own duration
    bottleneck   its `kind`, its `layer` if it has one, and the `sentence`
"""

import collections
from collections.abc import Sequence
from typing import Any

import numpy as np

from trainer.base import scopes
from trainer.input.waits import InputSpeed
from trainer.timeline import bottleneck, stages
from trainer.timeline.spans import Role, Span

_LISTED = 10


def summarize(
    spans: Sequence[Span],
    speed: InputSpeed,
    devices: Sequence[str],
    first: bool,
    pipeline: Sequence[stages.Stage] = (),
    on_mesh: bool = False,
) -> dict[str, Any]:
    """`devices` are the replicas', and `first` says that some of the code had not run before."""
    compute_ms = (max(span.end for span in spans) - min(span.start for span in spans)) / 1e3
    wait_ms = speed.wait_ms(compute_ms)
    step_ms = compute_ms + wait_ms
    counted = list(zip(spans, shares(spans) / 1e3, strict=True))
    parts = dict.fromkeys((*scopes.PHASES, "other"), 0.0)
    for span, ms in counted:
        parts[span.origin.phase or "other"] += ms
    parts["idle"] = max(compute_ms - sum(parts.values()), 0.0)
    parts["input"] += wait_ms

    work = [span for span in spans if span.role is Role.WORK]
    busy = {
        device: shares([span for span in work if span.device == device]).sum() / 1e3 / step_ms
        for device in sorted(
            {*devices, *(d for s in pipeline for d in s.devices), *(span.device for span in work)}
        )
    }
    summary = {
        "step_ms": step_ms,
        "parts_ms": parts,
        "input": {"mode": speed.mode, "wait_ms": wait_ms, "read_ms": speed.read_ms},
        "copies_ms": sum(ms for span, ms in counted if span.role is Role.COPY),
        "busy": busy,
        "layers": _layers(counted),
        "slowest_ops": _slowest(work),
        "first": first,
    }
    if pipeline:
        summary["pipeline"] = stages.summarize(spans, pipeline, step_ms)
    return _rounded(summary | {"bottleneck": bottleneck.name(summary, on_mesh)})


def shares(spans: Sequence[Span]) -> np.ndarray:
    """Each span's part of the clock's time, in microseconds.

    Spans that run at once share that time equally. Waits and copies get only the time in which no
    device works. Sends and launches get none: they are the host's view of what is counted already.
    """
    times = np.array([(span.start, span.end) for span in spans])
    edges, places = np.unique(times, return_inverse=True)
    first, last = places.reshape(-1, 2).T
    free, found = np.diff(edges), np.zeros(len(spans))
    for roles in ((Role.WORK,), (Role.WAIT, Role.COPY)):
        chosen = np.array([span.role in roles for span in spans], bool)
        begun, done = (np.bincount(at[chosen], minlength=len(edges)) for at in (first, last))
        running = np.cumsum(begun - done)[:-1]
        earned = np.concatenate([[0], np.cumsum(free / np.maximum(running, 1))])
        found[chosen] = earned[last[chosen]] - earned[first[chosen]]
        free = np.where(running > 0, 0, free)
    return found


def _layers(counted: Sequence[tuple[Span, float]]) -> list[dict[str, Any]]:
    """The costliest layers. A layer of None stands for the loss and the metrics."""
    tallies: dict[str | None, Any] = collections.defaultdict(
        lambda: [collections.defaultdict(float) for _ in range(3)]
    )
    for span, ms in counted:
        if ms and span.origin.phase in ("forward", "backward"):
            keys = span.origin.phase, span.device, span.type
            for tally, key in zip(tallies[span.origin.layer], keys, strict=True):
                tally[key] += ms
    layers = [
        {
            "layer": layer,
            "ms": sum(phases.values()),
            "forward_ms": phases["forward"],
            "backward_ms": phases["backward"],
            "device": max(devices, key=devices.get),
            "type": max(types, key=types.get),
        }
        for layer, (phases, devices, types) in tallies.items()
    ]
    return sorted(layers, key=lambda layer: -layer["ms"])[:_LISTED]


def _slowest(work: Sequence[Span]) -> list[dict[str, Any]]:
    """By their own duration, summed over the times that an op ran in the step."""
    ops: dict[tuple[str, str, str], dict[str, Any]] = {}
    for span in work:
        about = {"name": span.label, "op": span.op, "layer": span.origin.layer}
        entry = ops.setdefault(
            (span.label, span.op, span.device), about | {"device": span.device, "runs": 0, "ms": 0}
        )
        entry["runs"] += 1
        entry["ms"] += (span.end - span.start) / 1e3
    return sorted(ops.values(), key=lambda entry: -entry["ms"])[:_LISTED]


def _rounded(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _rounded(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_rounded(item) for item in value]
    return round(float(value), 6) if isinstance(value, float) else value
