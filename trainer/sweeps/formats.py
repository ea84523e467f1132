"""A comparison as text, Markdown, CSV or JSON."""

import csv
import io
import re

from trainer.base import console, files, stores
from trainer.base.spreadsheets import inert
from trainer.run_folder.folder import FORMAT_VERSION
from trainer.sweeps import findings
from trainer.sweeps.comparison import SCORES, Comparison, Row, figures_of
from trainer.sweeps.grouping import UNSET
from trainer.sweeps.results import printable


def cells(comparison: Comparison) -> list[list[str]]:
    """The table for people. The first row is the heading."""
    figures, flags = comparison.figures, comparison.rows[0].group.differing
    table = [["rank", *flags, "seeds", *map(comparison.heading, figures)]]
    for row in comparison.rows:
        seeds = str(row.seeds) + (f" of {row.seeds_tried}" if row.seeds < row.seeds_tried else "")
        shown = [_cell(row, name) for name in figures]
        table.append([str(row.rank or UNSET), *row.group.differing.values(), seeds, *shown])
    return [[printable(cell) for cell in line] for line in table]


def remarks(comparison: Comparison) -> tuple[list[str], list[str]]:
    """The lines under the table: what it shows, and the warnings."""
    lead = findings.lead(comparison)
    shows = [findings.basis(comparison), *([lead["text"]] if lead else [])]
    return list(map(printable, shows)), list(map(printable, findings.warnings(comparison)))


def as_text(comparison: Comparison) -> str:
    shows, warnings = remarks(comparison)
    lines = [*shows, *(f"warning: {warning}" for warning in warnings)]
    return "\n".join([console.table(cells(comparison)), "", *lines])


def as_markdown(comparison: Comparison) -> str:
    heading, *rows = [list(map(_markdown_text, line)) for line in cells(comparison)]
    lines = [f"| {' | '.join(line)} |" for line in (heading, ["---"] * len(heading), *rows)]
    shows, warnings = remarks(comparison)
    lines += ["", *(f"- {_markdown_text(line)}" for line in shows)]
    return "\n".join([*lines, *(f"- **Warning:** {_markdown_text(w)}" for w in warnings), ""])


def as_csv(comparison: Comparison) -> str:
    """A row a group, at full precision. A figure's margin and its count of seeds follow it."""
    buffer, figures = io.StringIO(), comparison.figures
    writer = csv.writer(buffer, lineterminator="\n")
    heading = ["rank", *comparison.rows[0].group.differing, "seeds", "seeds_tried"]
    heading += ["split", "metric", *(f + end for f in figures for end in ("", "_ci95", "_n"))]
    writer.writerow(map(inert, heading))
    for row in comparison.rows:
        flags = ["" if v == UNSET else inert(v) for v in row.group.differing.values()]
        about = [row.seeds, row.seeds_tried, comparison.split, inert(comparison.metric)]
        numbers = [part for name in figures for part in row.estimate(name) or (None, None, 0)]
        writer.writerow([row.rank, *flags, *about, *numbers])
    return buffer.getvalue()


def as_json(comparison: Comparison) -> str:
    criterion = (comparison.split, comparison.metric, comparison.mode)
    groups = [
        {
            "rank": row.rank,
            "flags": {k: None if v == UNSET else v for k, v in row.group.differing.items()},
            "figures": {
                name: dict(zip(("mean", "ci95", "n"), found, strict=True))
                for name in comparison.figures
                if (found := row.estimate(name))
            },
            "runs": [
                {
                    "run_dir": stores.with_urls(str(run.path)),
                    "seed": int(run.seed),
                    "status": run.status,
                }
                | (figures_of(run, *criterion) if run.done else {"error": run.error or None})
                for run in row.group.runs
            ],
        }
        for row in comparison.rows
    ]
    content = {
        "format_version": FORMAT_VERSION,
        **dict(zip(("split", "metric", "mode"), criterion, strict=True)),
        "rank": comparison.rank,
        "lead": findings.lead(comparison),
        "warnings": findings.warnings(comparison),
        "groups": groups,
    }
    return files.to_json(content, indent=2) + "\n"


def _cell(row: Row, figure: str) -> str:
    found = row.estimate(figure)
    if found is None:
        aimed = any(figure in run.summary for run in row.group.runs if run.done)
        return "not reached" if figure == "time_to_target" and aimed else UNSET
    some = f" ({found.n} of {row.seeds})" if found.n < row.seeds else ""
    return findings.spell(found, 4 if figure in SCORES else 3) + some


def _markdown_text(text: str) -> str:
    # An underscore inside a word is no emphasis, and flags are full of them.
    text = re.sub(r"[\\`*\[\]|~$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", text)
    return text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
