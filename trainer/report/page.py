"""Builds report.html from the files of a run folder alone."""

import base64
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from trainer.base import console, files
from trainer.base.errors import UsageError
from trainer.report import curves, figures, markup, metrics, placement, steps
from trainer.report.markup import Html, join, number, tag
from trainer.run_folder import folder, records
from trainer.timeline.words import milliseconds

_HEADLINE_METRICS = 3

Json = Mapping[str, Any]


def write(run: Path) -> Path:
    description, recorded = folder.read_description(run), records.read(run)
    summary, audit = _optional(run / folder.SUMMARY), _optional(run / folder.AUDIT)
    if recorded and recorded[-1]["step"] != summary.get("step"):
        summary = {}  # that of an earlier start, which this run has since gone beyond
    model = description.get("experiment", {}).get("model", "a model")
    data = description.get("data", {}).get("name", "its data")
    title = f"{model} on {Path(data).name}"
    devices = summary.get("devices") or description.get("devices", [])
    sections: dict[str, Callable[[], Html]] = {
        folder.SUMMARY: lambda: _header(title, run, summary, recorded, devices),
        folder.METRICS: lambda: _curves(recorded),
        folder.TIMELINE: lambda: steps.section(run),
        folder.AUDIT: lambda: join([placement.section(audit, devices), placement.findings(audit)]),
        figures.FIGURES: lambda: _figures(run),
        folder.FLAGS: lambda: _flags(
            run, summary.get("versions") or description.get("versions", {})
        ),
    }
    body = [_or_apology(run / source, make) for source, make in sections.items()]
    files.write_text(
        run / folder.REPORT, markup.document(title, body, ["curves.js", "timeline.js"])
    )
    return run / folder.REPORT


def _optional(path: Path) -> dict[str, Any]:
    try:
        return folder.read_json(path) if path.exists() else {}
    except UsageError:
        console.warn(f"{path} is damaged, and is left out.")
        return {}


def _or_apology(source: Path, make: Callable[[], Html]) -> Html:
    """One file that is not as we wrote it does not cost the whole page."""
    try:
        return make()
    except (OSError, LookupError, TypeError, ValueError, AttributeError) as error:
        console.warn(f"{source} cannot be shown, and is left out: {error!r}")
        return tag("p.note", f"{source.name} cannot be shown: {error!r}")


def _header(
    title: str, run: Path, summary: Json, recorded: Sequence[Json], devices: Sequence[str]
) -> Html:
    latest = summary or (recorded[-1] if recorded else {})
    status = summary.get("status", "unfinished").replace("_", " ")
    facts = [run.resolve().name]
    if summary:
        where = ", ".join(devices) if len(devices) <= 4 else console.plural(len(devices), "replica")
        facts += [f"{summary['strategy']} on {where}", f"{summary['input']} input"]
        part = "micro-batch" if summary["xla"] == "shard" else summary["xla"]
        facts.append("no XLA" if part == "off" else f"XLA compiles the {part}")
    else:
        facts.append("still going, killed or failed: these are its last records")
    if summary.get("stands_in_for"):
        facts.append(f"this data stands in for {summary['stands_in_for']}")

    tiles = _scores(summary, recorded)
    whole = f" of {summary['steps']:,}" if summary.get("steps", 0) > summary.get("step", 0) else ""
    tiles["steps"] = f"{latest.get('step', 0):,}{whole}"
    spellings: dict[str, tuple[str, Callable[[float], str]]] = {
        "step_ms": ("a step", milliseconds),
        "examples_per_second": ("examples/s", number),
        "train_seconds": ("of training", _duration),
        "peak_memory_mb": ("peak memory", lambda mb: console.size(mb * 1e6)),
    }
    tiles |= {
        label: spell(latest[key]) for key, (label, spell) in spellings.items() if latest.get(key)
    }
    badge = tag("span.badge" + ".good" * (status == "finished"), status)
    shown = (
        tag("div.card", tag("b", text), tag("span.note", name)) for name, text in tiles.items()
    )
    return tag(
        "header",
        tag("h1", title),
        tag("p.note", badge, " · ".join(facts)),
        tag("div.tiles", *shown),
    )


def _scores(summary: Json, recorded: Sequence[Json]) -> dict[str, str]:
    """The last evaluation's figures, or failing that the last training loss."""
    found: list[tuple[Any, Any, str]] = [(summary.get("eval_split"), summary.get("eval"), "")]
    for record in reversed(recorded):
        when = f", step {record['step']:,}"
        found += [
            ("test", record.get("eval"), when),
            ("validation", record.get("validation"), when),
        ]
    found += [("train", {"loss": record.get("loss")}, "") for record in recorded[-1:]]
    split, scores, when = next((entry for entry in found if entry[1]), ("", {}, ""))
    names = [n for n, v in scores.items() if n != "examples" and isinstance(v, int | float)]
    names.sort(key=lambda name: (name != "accuracy", name == "loss"))
    return {f"{split} {name}{when}": number(scores[name]) for name in names[:_HEADLINE_METRICS]}


def _duration(seconds: float) -> str:
    unit, scale = ("s", 1) if seconds < 100 else ("min", 60) if seconds < 6000 else ("h", 3600)
    return f"{seconds / scale:,.1f} {unit}"


def _curves(recorded: Sequence[Json]) -> Html:
    charts = metrics.charts(recorded)
    nothing = tag("div.card", tag("p.note", "The run has made no record yet."))
    return join([tag("h2", "Curves"), curves.grid(charts) if charts else nothing])


def _figures(run: Path) -> Html:
    shown = [
        tag(
            "figure.card",
            tag("figcaption", figure.title, tag("span.note", f" · step {figure.step}")),
            tag(
                "img",
                src=f"data:image/png;base64,{base64.b64encode(figure.png).decode()}",
                alt=figure.title,
            ),
        )
        for figure in figures.load(run)
    ]
    return join([tag("h2", "Figures"), tag("div.pictures", *shown)] if shown else [])


def _flags(run: Path, versions: Json) -> Html:
    flags = (run / folder.FLAGS).read_text("utf-8", errors="replace")
    made_by = " · ".join(f"{name} {version}" for name, version in versions.items())
    return join([tag("h2", "Flags"), tag("div.card", tag("pre", flags)), tag("p.note", made_by)])
