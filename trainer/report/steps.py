"""The report's view of the traced steps. Its size is bounded, however many there are."""

import heapq
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from trainer.base import console
from trainer.report import curves, markup
from trainer.report.markup import Html, join, table, tag
from trainer.timeline import trace_files
from trainer.timeline.words import milliseconds

_MOST_SHOWN = 6  # timelines on the page, though every worker gets one
_MOST_READ = 40  # traces, for the history
_MOST_SLICES = 15_000  # in all the timelines together
_LISTED = 6

Summary = Mapping[str, Any]


def section(run: Path) -> Html:
    traced = trace_files.traced_steps(run)
    sampled = {
        worker: found
        for worker, steps in traced.items()
        if (found := trace_files.summaries(run, worker, steps, max(_MOST_READ // len(traced), 3)))
    }
    if not sampled:
        hint = ["No step was traced. Add ", tag("code", "--trace_steps=10"), " to see one."]
        return join([tag("h2", "Timeline"), tag("div.card", tag("p.note", *hint))])
    room = max(_MOST_SHOWN // len(sampled), 1)
    shown = [(summary, why) for found in sampled.values() for summary, why in _chosen(found, room)]
    options = (
        tag("option", f"worker {s['worker']}, " * (len(sampled) > 1), f"step {s['step']:,}", why)
        for s, why in shown
    )
    picker = tag("select.picker", *options, aria_label="Traced step", autocomplete="off")
    steps = [
        _step(run, summary, _MOST_SLICES // len(shown), hidden=index > 0)
        for index, (summary, _) in enumerate(shown)
    ]
    histories = [
        _history(found, len(traced[worker]), f"Worker {worker}: " * (len(sampled) > 1))
        for worker, found in sampled.items()
        if len(found) > 1
    ]
    return join([tag("h2", "Timeline", picker), tag("div.stack", *steps, *histories)])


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


def _step(run: Path, summary: Summary, most_slices: int, hidden: bool) -> Html:
    path, step_ms = trace_files.path_of(run, summary["worker"], summary["step"]), summary["step_ms"]
    drawn, left_out = _drawn(trace_files.read(path)["traceEvents"], most_slices)
    parts = {part: ms for part, ms in summary["parts_ms"].items() if ms}
    keys = {f"{part} {ms / step_ms:.0%}": f"var(--{part})" for part, ms in parts.items()}
    whole = f" The {left_out:,} shortest ops are only there." if left_out else ""
    main = tag(
        "div.card",
        tag("p.verdict", summary["bottleneck"]["sentence"]),
        *(tag("p.note", note) for note in summary["notes"]),
        tag("div.parts", *_stacked(parts)),
        tag("div.foot", curves.legend(keys), tag("span.note", f"{milliseconds(step_ms)} in all")),
        tag(
            "div.controls",
            tag("button", "+", data_zoom=0.5, aria_label="Zoom in"),
            tag("button", "\N{MINUS SIGN}", data_zoom=2, aria_label="Zoom out"),
            tag("button", "Fit", data_zoom="Infinity"),
            tag(
                "span.note",
                "Ctrl and scroll to zoom, drag to pan. ",
                tag("code", path.relative_to(run).as_posix()),
                f" opens in Perfetto.{whole}",
            ),
        ),
        tag("canvas", tabindex=0, role="img", aria_label="The step's ops, by device and time"),
        markup.data("slices", drawn | {"busy": summary["busy"]}),
    )
    return tag("div.step.stack", main, _tables(summary), hidden="" if hidden else None)


def _tables(summary: Summary) -> Html:
    layers = [
        (
            layer["layer"] or "(loss and metrics)",
            milliseconds(layer["forward_ms"]),
            milliseconds(layer["backward_ms"]),
            f"{layer['ms'] / summary['step_ms']:.0%}",
        )
        for layer in summary["layers"][:_LISTED]
    ]
    ops = [
        (
            tag("span.long", *_breakable(op["name"]), title=op["op"]),
            op["device"],
            milliseconds(op["ms"]),
        )
        for op in summary["slowest_ops"][:_LISTED]
    ]
    tables = {
        "Costliest layers": table(["Layer", "Forward", "Backward", "Share"], layers, numeric=3),
        "Slowest ops": table(["Op", "Device", "Time"], ops, numeric=2),
    }
    cards = (tag("div.card", tag("h3", title), listed) for title, listed in tables.items())
    return tag("div.pair", *cards)


def _breakable(name: str) -> list[str]:
    """Lets a line break after each slash."""
    return [piece for part in re.split("(?<=/)", name) for piece in (part, Html("<wbr>"))]


def _stacked(parts: Mapping[str, float]) -> list[Html]:
    total = sum(parts.values())
    return [
        tag("span", style=f"flex:{ms / total:.4f};background:var(--{part})")
        for part, ms in parts.items()
        if ms
    ]


def _history(found: Sequence[Summary], traced: int, whose: str) -> Html:
    # A first step can be a thousand times the others, so it is cut off at the top.
    longest = trace_files.by_time(found)[-1]["step_ms"]
    columns = (
        tag(
            "div",
            *_stacked(summary["parts_ms"]),
            style=f"height:{min(summary['step_ms'] / longest, 1):.1%}",
            title=f"step {summary['step']:,}: {milliseconds(summary['step_ms'])}",
        )
        for summary in found
    )
    some = f"{len(found)} of " if len(found) < traced else ""
    keys = curves.legend({part: f"var(--{part})" for part in found[0]["parts_ms"]})
    span = (
        f"steps {found[0]['step']:,} to {found[-1]['step']:,}; the top is {milliseconds(longest)}"
    )
    return tag(
        "div.card",
        tag("h3", f"{whose}{some}{console.plural(traced, 'traced step')}"),
        tag("div.history", *columns),
        tag("div.foot", keys, tag("span.note", span)),
    )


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
