"""Builds report.html from the files of a run folder alone."""

import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jinja2
from markupsafe import Markup

from trainer.base import console, files
from trainer.base.errors import UsageError
from trainer.config import flagfile
from trainer.report import curves, figures, markup, memory, metrics, placement, sample, steps
from trainer.report.markup import number, render
from trainer.run_folder import folder, records
from trainer.timeline.words import milliseconds

_HEADLINE_METRICS = 3
_OF_A_DAMAGED_FILE = (
    UsageError,
    OSError,
    LookupError,
    TypeError,
    ValueError,
    AttributeError,
    jinja2.UndefinedError,
)

Json = Mapping[str, Any]


def write(run: Path) -> Path:
    description, (charts, recorded) = folder.read_description(run), _gist_of_records(run)
    summary, audit = _optional(run / folder.SUMMARY), _optional(run / folder.AUDIT)
    if recorded and recorded[-1]["step"] != summary.get("step"):
        summary = {}  # that of an earlier start, which this run has since gone beyond
    model = description.get("experiment", {}).get("model", "a model")
    data = description.get("data", {}).get("name", "its data")
    model = re.sub(r"(@[0-9a-f]{7})[0-9a-f]{33}$", r"\1", model)  # a commit of the Hub
    title = f"{model} on {Path(data).name}"
    devices = summary.get("devices") or description.get("devices", [])
    sections: dict[str, Callable[[], Markup]] = {
        folder.SUMMARY: lambda: _header(title, run, summary, recorded, devices),
        folder.METRICS: lambda: render("curves.html", grid=curves.grid(charts) if charts else None),
        sample.SAMPLE: lambda: render("sample.html", sample=sample.load(run)),
        folder.TIMELINE: lambda: steps.section(run),
        folder.AUDIT: lambda: (
            placement.section(audit, devices)
            + memory.section(audit, summary)
            + placement.findings(audit)
        ),
        figures.FIGURES: lambda: render("figures.html", figures=list(figures.load(run))),
        folder.FLAGS: lambda: _flags(
            run, summary.get("versions") or description.get("versions", {})
        ),
    }
    body = [_or_apology(run / source, make) for source, make in sections.items()]
    files.write_text(
        run / folder.REPORT, markup.document(title, body, ["curves.js", "timeline.js"])
    )
    return run / folder.REPORT


def _gist_of_records(run: Path) -> tuple[list[curves.Chart], list[Json]]:
    """The charts, with only two records: the last with an evaluation, and the last of all."""
    last: dict[str, Json] = {"evaluated": {}, "any": {}}

    def noted(record: Json) -> Json:
        if record.get("eval") or record.get("validation"):
            last["evaluated"] = record
        last["any"] = record
        return record

    charts = metrics.charts(map(noted, records.each(run)))
    return charts, [record for record in last.values() if record]


def _optional(path: Path) -> dict[str, Any]:
    try:
        return folder.read_json(path) if path.exists() else {}
    except UsageError:
        console.warn(f"{path} is damaged, and is left out.")
        return {}


def _or_apology(source: Path, make: Callable[[], Markup]) -> Markup:
    """One file that is not as we wrote it does not cost the whole page."""
    try:
        return make()
    except _OF_A_DAMAGED_FILE as error:
        console.warn(f"{source} cannot be shown, and is left out: {error!r}")
        return render("apology.html", source=source.name, error=repr(error))


def _header(
    title: str, run: Path, summary: Json, recorded: Sequence[Json], devices: Sequence[str]
) -> Markup:
    latest = summary or (recorded[-1] if recorded else {})
    status = summary.get("status", "unfinished").replace("_", " ")
    facts = [run.resolve().name]
    if summary:
        where = ", ".join(devices) if len(devices) <= 4 else console.plural(len(devices), "replica")
        if stages := summary.get("stages"):
            where = f"{console.plural(len(devices), 'pipeline')} of {stages} stages"
        facts += [f"{summary['strategy']} on {where}", f"{summary['input']} input"]
        part = summary["xla"].replace("_", "-")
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
        "tokens_per_second": ("tokens/s", number),
        "flops_per_second": ("a second", console.flops),
        "mfu": ("of the cards' peak", lambda share: f"{share:.1%}"),
        "train_seconds": ("of training", _duration),
        "peak_memory_mb": ("peak memory", lambda mb: console.size(mb * 1e6)),
    }
    tiles |= {
        label: spell(latest[key]) for key, (label, spell) in spellings.items() if latest.get(key)
    }
    return render("header.html", title=title, status=status, facts=facts, tiles=tiles)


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


def _flags(run: Path, versions: Json) -> Markup:
    flags = (run / folder.FLAGS).read_text("utf-8", errors="replace")
    return render("flags.html", flags=flagfile.without_credentials(flags), versions=versions)
