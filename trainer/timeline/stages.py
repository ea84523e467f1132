"""How well a pipeline's stages overlapped in one step."""

import collections
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from trainer.timeline.spans import Role, Span


class Stage(NamedTuple):
    devices: Sequence[str]  # one for each tower
    layers: str  # in words


class Pass(NamedTuple):
    """One micro-batch's forward or backward pass on one device. Times are microseconds."""

    device: str
    micro_batch: int
    phase: str
    start: float
    end: float


def passes(spans: Sequence[Span]) -> list[Pass]:
    """In order of their start. There are none unless the step ran block by block."""
    found = collections.defaultdict(list)
    for span in spans:
        _, phase, _, _, task_phase, number = span.origin
        if span.role is Role.WORK and number is not None and phase in ("forward", "backward"):
            found[span.device, number, phase, task_phase].append(span)
    return [
        Pass(*key[:3], own[0].start, max(span.end for span in own)) for key, own in found.items()
    ]


def summarize(spans: Sequence[Span], stages: Sequence[Stage], step_ms: float) -> dict[str, Any]:
    """A stage is idle while it waits for another, and not in the gaps between a pass's kernels."""
    work: list[Span | Pass] = [*passes(spans), *(s for s in spans if s.role is Role.WORK)]
    shares = [
        float(np.mean([_together(work, {device}) for device in stage.devices])) / 1e3 / step_ms
        for stage in stages
    ]
    slowest, idle = int(np.argmax(shares)), 1 - float(np.mean(shares))
    together = _together(work, {device for stage in stages for device in stage.devices})
    uneven = max(shares) - np.mean(shares) > (1 - max(shares))
    remedy = "Move layers out of it with --pipeline_cuts" if uneven else "Raise --grad_accum"
    return {
        "stages_busy": shares,
        "idle": idle,
        "together": together / 1e3 / step_ms,
        "slowest_stage": slowest,
        "sentence": (
            f"The stages are idle for {idle:.0%} of the step, and all are busy together for "
            f"{together / 1e3 / step_ms:.0%}. The slowest is stage {slowest} "
            f"({stages[slowest].layers}), which is busy for {shares[slowest]:.0%}. {remedy} to "
            "idle less."
        ),
    }


def _together(work: Sequence[Span | Pass], devices: set[str]) -> float:
    """The microseconds in which every one of these devices works."""
    changes = sorted(
        (time, change, span.device)
        for span in work
        if span.device in devices
        for time, change in ((span.start, 1), (span.end, -1))
    )
    running, total, before = collections.Counter[str](), 0.0, 0.0
    for time, change, device in changes:
        total += (time - before) * all(running[each] > 0 for each in devices)
        running[device] += change
        before = time
    return total
