"""Line charts. They are drawn here, as SVG; a script adds only the values under the pointer."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from trainer.report import markup
from trainer.report.markup import Html, tag

_MOST_POINTS = 600  # of one line: about a point a pixel
_DOTTED_UP_TO = 25
_NAMED_COLOURS = 8  # in page.css

Point = tuple[float, float]


@dataclass(frozen=True)
class Series:
    """One line. Points that are missing or not finite are left out."""

    label: str
    xs: Sequence[float]
    ys: Sequence[float | None]
    group: str  # lines of one group share a colour and an entry in the legend


@dataclass(frozen=True)
class Chart:
    title: str
    x_label: str
    series: list[Series]
    logarithmic: bool = False  # then values of 0 or less are left out


def page(title: str, intro_html: str, charts: list[Chart]) -> str:
    """A self-contained page. `intro_html` is trusted markup; all else is text."""
    body = [tag("header", tag("h1", title)), tag("section", Html(intro_html)), grid(charts)]
    return markup.document(title, body, ["curves.js"])


def grid(charts: Sequence[Chart]) -> Html:
    """The charts side by side. A group has the same colour in all of them."""
    groups = dict.fromkeys(series.group for chart in charts for series in chart.series)
    colours = {group: _colour(index) for index, group in enumerate(groups)}
    return tag("div.charts", *(_figure(chart, colours) for chart in charts))


def thinned(points: Sequence[Point], most: int = _MOST_POINTS) -> list[Point]:
    """Keeps the ends, and the lowest and highest point of each stretch, so no spike is lost."""
    if len(points) <= most:
        return list(points)
    width, kept = math.ceil(len(points) / (most // 2 - 1)), {0, len(points) - 1}
    for start in range(0, len(points), width):
        stretch = range(start, min(start + width, len(points)))
        kept |= {pick(stretch, key=lambda index: points[index][1]) for pick in (min, max)}
    return [points[index] for index in sorted(kept)]


class Axis(NamedTuple):
    low: float
    high: float
    ticks: dict[float, str]

    @classmethod
    def over(cls, values: Sequence[float], margin: float = 0.0) -> "Axis":
        low, high = min(values), max(values)
        flat = high - low <= max(abs(high) * 1e-6, 1e-300)
        pad = (abs(high) / 10 or 1) if flat else (high - low) * margin
        low, high = low - pad, high + pad
        power = 10.0 ** math.floor(math.log10((high - low) / 5))
        gap = next(n * power for n in (1, 2, 5, 10) if (high - low) / (n * power) <= 5.5)
        if not margin and all(value == int(value) for value in values):
            gap = max(gap, 1)  # there is no step 2.5
        ticks = [n * gap for n in range(math.ceil(low / gap), math.floor(high / gap) + 1)]
        return cls(low, high, {tick: f"{tick:,.9g}" for tick in ticks})

    @classmethod
    def over_powers(cls, exponents: Sequence[float], margin: float) -> "Axis":
        """Of the exponents of 10, with the values themselves at its ticks."""
        low, high, _ = cls.over(exponents, margin)
        if high - low < 1:
            ticks = list(cls.over([10**low, 10**high], 1e-9).ticks)
        else:
            steps, gap = (1, 2, 5) if high - low < 2.5 else (1,), math.ceil((high - low) / 6)
            powers = range(math.floor(low), math.ceil(high) + 1, gap)
            ticks = [n * 10.0**power for power in powers for n in steps]
        places = {math.log10(tick): f"{tick:.6g}" for tick in ticks if tick > 0}
        return cls(low, high, {at: text for at, text in places.items() if low <= at <= high})

    def percent(self, value: float) -> float:
        return round(100 * (value - self.low) / (self.high - self.low), 2)


def _colour(index: int) -> str:
    # Past the named colours, turns by the golden angle keep neighbours apart.
    return f"var(--c{index})" if index < _NAMED_COLOURS else f"hsl({index * 137.5:.0f} 55% 52%)"


def _points(series: Series, positive: bool) -> list[Point]:
    pairs = zip(series.xs, series.ys, strict=True)
    kept = [(float(x), float(y)) for x, y in pairs if x is not None and y is not None]
    kept = [point for point in kept if point[1] > 0] if positive else kept
    return thinned([point for point in kept if all(abs(value) < 1e300 for value in point)])


def _figure(chart: Chart, colours: Mapping[str, str]) -> Html:
    lines = [(s, points) for s in chart.series if (points := _points(s, chart.logarithmic))]
    caption = tag("figcaption", chart.title)
    if not lines:
        return tag("figure.chart.card", caption, tag("p.note", "No finite values."))
    across = Axis.over([x for _, points in lines for x, _ in points])
    height, axis = (math.log10, Axis.over_powers) if chart.logarithmic else (float, Axis.over)
    up = axis([height(y) for _, points in lines for _, y in points], margin=0.06)
    rules = "".join(f"M0 {100 - up.percent(tick):g}H100" for tick in up.ticks)
    drawn = [tag("path.rule", d=rules)]
    for series, points in lines:
        places = [f"{across.percent(x):g} {100 - up.percent(height(y)):.4g}" for x, y in points]
        style = f"stroke:{colours[series.group]}"
        drawn.append(tag("path.line", d="M" + "L".join(places), style=style))
        if len(points) <= _DOTTED_UP_TO:
            drawn.append(tag("path.dots", d="".join(f"M{p}h0" for p in places), style=style))
    # The picture stretches with the page. Its labels are HTML, so they do not.
    plot = tag(
        "div.plot",
        tag("svg", *drawn, viewBox="0 0 100 100", preserveAspectRatio="none", role="img",
            aria_label=f"{chart.title} by {chart.x_label}"),
        *(tag("span.y", text, style=f"bottom:{up.percent(t)}%") for t, text in up.ticks.items()),
        *(tag("span.x", s, style=f"left:{across.percent(t)}%") for t, s in across.ticks.items()),
        style=f"margin-left:{max(map(len, up.ticks.values()), default=0) * 0.42 + 0.6:.1f}rem",
    )  # fmt: skip
    values = {
        "x": [chart.x_label, across.low, across.high],
        "lines": [
            [series.label, colours[series.group], [[x, float(f"{y:.6g}")] for x, y in points]]
            for series, points in lines
        ],
    }
    groups = {series.group: colours[series.group] for series, _ in lines if series.group}
    foot = tag("div.foot", legend(groups), tag("span.note", chart.x_label))
    return tag("figure.chart.card", caption, plot, foot, markup.data("values", values))


def legend(colours: Mapping[str, str]) -> Html:
    keys = (tag("span", tag("i", style=f"background:{c}"), name) for name, c in colours.items())
    return tag("div.legend", *keys)
