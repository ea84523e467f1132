"""A comparison as one page: the table, and every run's curves overlaid."""

from trainer.report import curves
from trainer.report.curves import Chart, Series
from trainer.report.markup import render
from trainer.sweeps import formats
from trainer.sweeps.comparison import SPLITS, Comparison


def as_html(comparison: Comparison) -> str:
    heading, *rows = formats.cells(comparison)
    (basis, *lead), warnings = formats.remarks(comparison)
    card = render(
        "comparison.html",
        lead=lead,
        heading=heading,
        rows=rows,
        numeric=len(comparison.figures) + 1,
        basis=basis,
        warnings=warnings,
    )
    varied = ", ".join(comparison.rows[0].group.differing)
    title = f"Runs compared by {varied}" if varied else "Runs compared"
    return curves.page(title, card, _charts(comparison))


def _charts(comparison: Comparison) -> list[Chart]:
    split, metric = comparison.split, comparison.metric
    wanted = [(split, metric, "step"), (split, metric, "train_seconds")]
    wanted += [(other, metric, "step") for other in SPLITS]
    wanted += [(split, "loss", "step"), ("training", "loss", "step")]
    charts = [_chart(comparison, *what) for what in dict.fromkeys(wanted)]
    return [chart for chart in charts if chart.series]


def _chart(comparison: Comparison, split: str, metric: str, over: str) -> Chart:
    series = []
    for row in comparison.rows:
        for run in row.group.runs:
            if points := run.curve(split, metric, over):
                state = "" if run.done else f" ({run.status})"
                label = f"{row.group.label}, seed {run.seed}{state}"
                xs, ys = zip(*points, strict=True)
                series.append(Series(label, xs, ys, row.group.label))
    if over == "step":
        return Chart(f"{split} {metric}", "step", series)
    return Chart(f"{split} {metric}, by time", "seconds", series)
