"""The report's view of the traced steps. Its size is bounded, however many there are."""

import heapq
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from markupsafe import Markup

from trainer.report.markup import render
from trainer.timeline import trace_files

_MOST_SHOWN = 6  # timelines on the page, though every worker gets one
_MOST_READ = 40  # traces, for the history
_MOST_SLICES = 15_000  # in all the timelines together
_LISTED = 6

Summary = Mapping[str, Any]


class _Step(NamedTuple):
    summary: Summary
    why: str  # it was chosen
    path: str
    legend: dict[str, str]
    slices: dict[str, Any]  # for timeline.js
    left_out: int


class _History(NamedTuple):
    worker: int
    summaries: Sequence[Summary]
    traced: int
    top_ms: float
    legend: dict[str, str]


def section(run: Path) -> Markup:
    traced = trace_files.traced_steps(run)
    sampled = {
        worker: found
        for worker, steps in traced.items()
        if (found := trace_files.summaries(run, worker, steps, max(_MOST_READ // len(traced), 3)))
    }
    room = max(_MOST_SHOWN // max(len(sampled), 1), 1)
    shown = [(summary, why) for found in sampled.values() for summary, why in _chosen(found, room)]
    return render(
        "timeline.html",
        steps=[_step(run, summary, why, _MOST_SLICES // len(shown)) for summary, why in shown],
        histories=[
            _history(worker, found, len(traced[worker]))
            for worker, found in sampled.items()
            if len(found) > 1
        ],
        several_workers=len(sampled) > 1,
        listed=_LISTED,
    )


def _chosen(found: Sequence[Summary], room: int) -> list[tuple[Summary, str]]:
    """The typical step, the slowest, and then others in order."""
    if len(found) == 1:
        return [(found[0], "")]
    wanted = [
        (trace_files.typical(found), " (typical)"),
        (trace_files.by_time(found)[-1], " (slowest)"),
    ]
    chosen: dict[int, tuple[Summary, str]] = {}
    for summary, why in wanted + [(summary, "") for summary in found]:
        chosen.setdefault(summary["step"], (summary, why))
    return list(chosen.values())[:room]


def _step(run: Path, summary: Summary, why: str, most_slices: int) -> _Step:
    path = trace_files.path_of(run, summary["worker"], summary["step"])
    slices, left_out = _drawn(trace_files.read(path)["traceEvents"], most_slices)
    slices["busy"] = summary["busy"]
    legend = {
        f"{part} {ms / summary['step_ms']:.0%}": f"var(--{part})"
        for part, ms in summary["parts_ms"].items()
        if ms
    }
    return _Step(summary, why, path.relative_to(run).as_posix(), legend, slices, left_out)


def _history(worker: int, found: Sequence[Summary], traced: int) -> _History:
    # A first step can be a thousand times the others, so it is cut off at the top.
    top_ms = trace_files.by_time(found)[-1]["step_ms"]
    legend = {part: f"var(--{part})" for part in found[0]["parts_ms"]}
    return _History(worker, found, traced, top_ms, legend)


def _drawn(events: Sequence[Mapping[str, Any]], most: int) -> tuple[dict[str, Any], int]:
    """The longest slices as [row, start, duration, name's number], and how many are left out."""
    titles = {e["pid"]: e["args"]["name"] for e in events if e["name"] == "process_name"}
    slices = [event for event in events if event["ph"] == "X"]
    kept = heapq.nlargest(most, slices, key=lambda event: event["dur"])
    rows = sorted({(event["pid"], event["tid"]) for event in kept})
    numbers = {row: number for number, row in enumerate(rows)}
    names: dict[tuple[str, str], int] = {}
    packed = [
        [
            numbers[event["pid"], event["tid"]],
            round(event["ts"], 2),
            round(event["dur"], 2),
            names.setdefault((event["name"], event["cat"]), len(names)),
        ]
        for event in reversed(kept)  # so that long ones are drawn over their tiny neighbours
    ]
    drawn = {
        "lanes": [[title, sum(row[0] == pid for row in rows)] for pid, title in titles.items()],
        "end": max(event["ts"] + event["dur"] for event in slices),
        "names": list(names),
        "slices": packed,
    }
    return drawn, len(slices) - len(kept)
