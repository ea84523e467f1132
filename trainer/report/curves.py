"""Line charts. They are drawn here, as SVG; a script adds only the values under the pointer."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from markupsafe import Markup
from numpy.typing import ArrayLike

from trainer.report import markup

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
    introduction = markup.render("introduction.html", title=title, intro=Markup(intro_html))
    return markup.document(title, [introduction, grid(charts)], ["curves.js"])


def grid(charts: Sequence[Chart]) -> Markup:
    """The charts side by side. A group has the same colour in all of them."""
    groups = dict.fromkeys(series.group for chart in charts for series in chart.series)
    colours = {group: _colour(index) for index, group in enumerate(groups)}
    return markup.render("charts.html", charts=[(chart, _plot(chart, colours)) for chart in charts])


def thinned(points: ArrayLike, most: int = _MOST_POINTS) -> list[Point]:
    """Keeps the ends, and the lowest and highest point of each stretch, so no spike is lost."""
    pairs = np.asarray(points, float).reshape(-1, 2)
    if len(pairs) > most:
        width, kept = math.ceil(len(pairs) / (most // 2 - 1)), {0, len(pairs) - 1}
        for start in range(0, len(pairs), width):
            stretch = pairs[start : start + width, 1]
            kept |= {start + int(stretch.argmin()), start + int(stretch.argmax())}
        pairs = pairs[sorted(kept)]
    return [(x, y) for x, y in pairs.tolist()]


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


class _Line(NamedTuple):
    colour: str
    places: list[str]  # "x y", in percent from the top left
    dotted: bool


class _Plot(NamedTuple):
    across: Axis
    up: Axis
    margin_rem: float  # room for the labels of `up`
    lines: list[_Line]
    legend: dict[str, str]
    values: dict[str, Any]  # for curves.js


def _colour(index: int) -> str:
    # Past the named colours, turns by the golden angle keep neighbours apart.
    return f"var(--c{index})" if index < _NAMED_COLOURS else f"hsl({index * 137.5:.0f} 55% 52%)"


def _points(series: Series, positive: bool) -> list[Point]:
    pairs = np.array([series.xs, series.ys], float).T  # None becomes NaN
    pairs = pairs[(np.abs(pairs) < 1e300).all(1)]
    return thinned(pairs[pairs[:, 1] > 0] if positive else pairs)


def _plot(chart: Chart, colours: Mapping[str, str]) -> _Plot | None:
    """None if the chart has no point to draw."""
    lines = [(s, points) for s in chart.series if (points := _points(s, chart.logarithmic))]
    if not lines:
        return None
    across = Axis.over([x for _, points in lines for x, _ in points])
    height, axis = (math.log10, Axis.over_powers) if chart.logarithmic else (float, Axis.over)
    up = axis([height(y) for _, points in lines for _, y in points], margin=0.06)
    drawn = []
    for series, points in lines:
        places = [f"{across.percent(x):g} {100 - up.percent(height(y)):.4g}" for x, y in points]
        drawn.append(_Line(colours[series.group], places, len(points) <= _DOTTED_UP_TO))
    values = {
        "x": [chart.x_label, across.low, across.high],
        "lines": [
            [series.label, colours[series.group], [[x, float(f"{y:.6g}")] for x, y in points]]
            for series, points in lines
        ],
    }
    legend = {series.group: colours[series.group] for series, _ in lines if series.group}
    margin_rem = max(map(len, up.ticks.values()), default=0) * 0.42 + 0.6
    return _Plot(across, up, margin_rem, drawn, legend, values)
