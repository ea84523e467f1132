"""A step in Chrome's trace format: a process for each device, and a thread for each row in it."""

import collections
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from trainer.timeline import stages
from trainer.timeline.spans import Role, Span

_INPUT, _TRANSFERS, _LAUNCHES = "Input", "Transfers", "Host launches"
_EXTRA_LANES = {Role.COPY: _TRANSFERS, Role.SEND: _TRANSFERS, Role.LAUNCH: _LAUNCHES}


def trace(spans: Sequence[Span], summary: Mapping[str, Any]) -> dict[str, Any]:
    """`spans` are in order of their start. Time 0 is the start of the wait for the batch."""
    wait = round(summary["input"]["wait_ms"] * 1e3, 3)
    lanes: dict[str, list[dict[str, Any]]] = collections.defaultdict(list)
    if wait:
        about = {"note": "estimated from recent steps and from the time to read a batch"}
        lanes[_INPUT] = [_slice("waiting for the batch", "input", 0, wait, about)]
    for device, number, phase, *times in stages.passes(spans) if "pipeline" in summary else ():
        start, end = (time - spans[0].start + wait for time in times)
        which = {"device": device, "micro_batch": number}
        lanes[f"{device} passes"].append(_slice(f"{number} {phase}", phase, start, end, which))
    lanes.update({device: [] for device in summary["busy"]})
    for span in spans:
        name, category = span.label, span.origin.phase or "other"
        if span.source:
            name, category = f"{span.source} → {span.device} {name}", "transfer"
        start, end = (time - spans[0].start + wait for time in (span.start, span.end))
        lane = _EXTRA_LANES.get(span.role, span.device)
        lanes[lane].append(_slice(name, category, start, end, _arguments(span)))
    events = [event for pid, lane in enumerate(lanes.items(), 1) for event in _process(pid, *lane)]
    # Viewers stream the file, and some stop at a key they do not know, so the events come first.
    return {"traceEvents": events, "displayTimeUnit": "ms", "summary": summary}


def _slice(name: str, category: str, start: float, end: float, args: Any) -> dict[str, Any]:
    times = {"ts": round(start, 3), "dur": round(round(end, 3) - round(start, 3), 3)}
    return {"ph": "X", "name": name, "cat": category, **times, "args": args}


def _arguments(span: Span) -> dict[str, Any]:
    found = {"op": span.op, "type": span.type, "kernel": span.kernel, **span.origin._asdict()}
    found |= {"device": span.device, "source": span.source, "bytes": span.bytes}
    return {name: value for name, value in found.items() if value not in (None, "")}


def _process(pid: int, name: str, slices: list[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    """Slices of one thread may not overlap, so each goes in the first row that is free."""

    def about(kind: str, tid: int, **args: Any) -> dict[str, Any]:
        return {"ph": "M", "name": kind, "pid": pid, "tid": tid, "args": args}

    yield about("process_name", 0, name=name)
    yield about("process_sort_index", 0, sort_index=pid)
    ends: list[float] = []
    for event in slices:
        row = next((row for row, end in enumerate(ends) if end <= event["ts"]), len(ends))
        tid = pid * 1000 + row + 1  # Perfetto takes a thread's number to be unique in the trace
        if row == len(ends):
            ends.append(0)
            yield about("thread_name", tid, name=f"row {row + 1}")
        ends[row] = event["ts"] + event["dur"]
        yield event | {"pid": pid, "tid": tid}
