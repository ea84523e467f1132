"""Finds a table's categories, dates, fill values and scales in its training split."""

import dataclasses
import itertools
import warnings
from collections import Counter
from collections.abc import Collection, Iterator
from typing import Any

import numpy as np

from trainer.base.errors import UsageError
from trainer.data import Dataset, Split

from . import dates
from .sources import naming
from .sources.assemble import LaidOut
from .sources.gap_words import GAPS
from .sources.request import Layout, Request, listed, notify
from .table_features import KEY, Features, FeatureSplit, dates_of, features_in

MOST_CATEGORIES = 256
_FEW_VALUES = 20  # A column with no more than these is categories, however seldom each occurs.
_MOST_COUNTED = 20_000  # The distinct values of a column that are held in memory.
_LEAST_PIXELS = 64
_MOST_NAMES = 30
_CELLS_A_CHUNK = 1 << 19


def with_features(dataset: Dataset, request: Request, earlier: Layout) -> Dataset:
    """A table that asks for it, with features as inputs. Call it after the hold-outs are cut.

    `earlier` is the layout of the run whose weights are taken up. Its features are kept, if they
    are of the same columns, as those weights mean nothing with any others.
    """
    if not isinstance(dataset, LaidOut) or not dataset.layout.get("as_features"):
        return dataset
    assert isinstance(dataset.train, Split)
    layout = dataset.layout
    request = dataclasses.replace(request, dataset_args=layout["feature_args"])
    layout = layout | {"read_as": [layout["columns"], layout["texts"], layout["feature_args"]]}
    features = features_in(earlier) if earlier.get("read_as") == layout["read_as"] else None
    if features:
        notify("the columns keep the categories and scales that the saved weights were made for.")
    else:
        features = _fit(dataset.train, layout, request)
    # New files need not have the columns that are not used.
    unused, named = set(features.unused), layout["inputs"]["named"]
    layout |= {key: [n for n in layout[key] if n not in unused] for key in ("columns", "texts")}
    layout["inputs"] = {"named": {k: named[k] for k in named if k.partition(":")[2] not in unused}}
    splits: dict[str, Any] = {
        name: FeatureSplit(split, features)
        for name in ("train", "validation", "test")
        if (split := getattr(dataset, name)) is not None
    }
    layout[KEY] = dataclasses.asdict(features)
    return dataclasses.replace(dataset, layout=layout, **splits)


def _fit(train: Split, layout: Layout, request: Request) -> Features:
    def chunks() -> Iterator[dict[str, np.ndarray]]:
        rows = int(np.clip(_CELLS_A_CHUNK // len(layout["columns"]), 32, 16384))
        return (chunk.inputs for chunk in train.chunks(rows))

    counts: dict[str, Counter[str]] = {name: Counter() for name in layout["texts"]}
    numbers = [name for name in layout["columns"] if name not in counts]
    maybe_dates, is_filled = np.ones(len(numbers), bool), np.zeros(len(numbers), bool)
    for inputs in chunks():
        for name, counted in counts.items():
            counted.update(inputs[f"text:{name}"].tolist())
            if len(counted) > 2 * _MOST_COUNTED:
                counts[name] = Counter(dict(counted.most_common(_MOST_COUNTED)))
        for i in np.flatnonzero(maybe_dates):
            values = inputs["numbers"][:, i]
            if len(values := values[~np.isnan(values)]):
                maybe_dates[i], is_filled[i] = _are_dates(values), True
        if not counts and not maybe_dates.any():
            break

    told: dict[str, str] = {}
    number_dates = np.flatnonzero(maybe_dates & is_filled).tolist()
    features = Features(numbers, number_dates, {}, {}, [], [], [], [])
    for name, counted in counts.items():
        told[name] = _fit_text(features, name, counted, layout, request)
    if numbers or features.text_dates:
        moments = _Moments()
        for inputs in chunks():
            moments.add(features.quantities_of(inputs))
        _fit_quantities(features, moments, len(train), told)
    elif not features.categories:
        raise UsageError(
            f"{request.dataset} has only free text or identifiers ({listed(features.unused)}), "
            "which make no features. --model=text_classifier reads one text: choose it with "
            "--input_columns, or join several in one column."
        )
    if "dates" in request.dataset_args and not features.text_dates:
        raise UsageError("--dataset_args=dates would have no effect: no column has such dates.")
    _tell({name: told[name] for name in layout["columns"]})
    return features


def _are_dates(values: np.ndarray) -> bool:
    is_whole = (values % 1 == 0).all() and (np.abs(values - 2e7) < 1e6).all()
    return bool(is_whole and not np.isnan(dates.of_number(np, values)).any())


def _fit_text(
    features: Features, name: str, counted: Counter[str], layout: Layout, request: Request
) -> str:
    """Adds a column of text to the features, and says how."""
    values: Counter[str] = Counter()
    for text, count in counted.items():
        values["" if text.strip() in GAPS else text.strip()] += count
    gaps = values.pop("", 0)
    declared = _is_among(name, request.names("categories"), layout)
    dated = _dates_among(values)
    if not declared and sum(values[text] for text in dated) > 0.9 * values.total():
        features.text_dates[name], order = _day_first(name, dated, request)
        wrong = np.isnan(dates_of(texts := np.array([*values], object), features.text_dates[name]))
        if others := [repr(text[:40]) for text in texts[wrong[:, 0]]]:
            notify(f"column {name}: taken as empty, being no date: {listed(others, 4)}.")
        return f"a date{order}"
    is_few = declared or len(values) <= _FEW_VALUES
    if not is_few and len(values) > values.total() / 2:
        if _is_among(name, request.input_columns, layout):
            raise UsageError(
                f"--input_columns: {name} is free text or identifiers, which make no features. "
                f"Leave it out, add --dataset_args=categories={name}, or use "
                "--model=text_classifier."
            )
        features.unused.append(name)
        return "not used, as most values differ: it is free text or identifiers"
    common = sorted(values, key=lambda text: (-values[text], text))[:MOST_CATEGORIES]
    kept = [text for text in common if is_few or values[text] > 1]
    features.categories[name] = sorted(kept) + [""] * bool(gaps)
    shown = listed([repr(text[:20]) for text in kept], 4)
    rare = len(values) - len(kept)
    told = f"{len(kept)} categor{'y' if len(kept) == 1 else 'ies'}, one-hot ({shown})"
    if rare:
        at_least = "over " if len(counted) >= _MOST_COUNTED else ""
        told += f"; {at_least}{rare:,} rarer values count as none of them"
    return f"{told}; one more stands for empty cells" if gaps else told


def _dates_among(texts: Collection[str]) -> list[str]:
    """Those that are days of the calendar, with either the day or the month first."""
    days = [dates.of_texts(texts, first)[:, 0] for first in (True, False)]
    return list(itertools.compress(texts, ~np.isnan(np.fmax(*days))))


def _is_among(name: str, given: Any, layout: Layout) -> bool:
    keys = {naming.key(one) for one in given}
    return bool(keys) and not keys.isdisjoint(
        {naming.key(name), str(layout["names"].index(name) + 1)}
    )


def _day_first(name: str, texts: list[str], request: Request) -> tuple[bool, str]:
    """Whether the day comes before the month, and that in words if it matters."""
    day_first, month_first = (dates_of(np.array(texts, object), first) for first in (True, False))
    order = request.choice("dates", ("dmy", "mdy"))
    if np.array_equal(day_first, month_first, equal_nan=True):
        return order != "mdy", ""
    lead = np.isnan(month_first).sum() - np.isnan(day_first).sum()
    if not order and not lead and "." not in texts[0][:3]:  # No country writes 12.31.2024.
        raise UsageError(
            f"{request.dataset}, column {name}: no date shows whether {texts[0]!r} starts with the "
            "day or the month. Say so with --dataset_args=dates=dmy or dates=mdy."
        )
    first = lead > 0 if lead else order != "mdy"
    if order and first != (order == "dmy"):
        raise UsageError(f"--dataset_args: dates={order} does not fit the column {name}.")
    return bool(first), " with the day first" if first else " with the month first"


class _Moments:
    """Each column's statistics without its gaps. Those of an empty column are NaN."""

    def __init__(self) -> None:
        from sklearn import preprocessing

        self.standard = preprocessing.StandardScaler()
        self.low: Any = np.inf
        self.high: Any = -np.inf
        self.is_whole = True

    def add(self, rows: np.ndarray) -> None:
        with warnings.catch_warnings(action="ignore"):  # They are of empty columns.
            self.standard.partial_fit(rows)
        self.low = np.fmin(self.low, np.fmin.reduce(rows))
        self.high = np.fmax(self.high, np.fmax.reduce(rows))
        self.is_whole = self.is_whole and bool((rows == np.floor(rows)).all())

    @property
    def are_pixels(self) -> bool:
        """Scaled one by one, a pixel that is seldom lit would outweigh all the others."""
        top = self.high.max()
        is_bytes = self.is_whole and self.low.min() >= 0 and 0 < top <= 255
        return is_bytes and len(self.high) >= _LEAST_PIXELS and np.median(self.high) >= 0.9 * top


def _fit_quantities(features: Features, moments: _Moments, rows: int, told: dict[str, str]) -> None:
    count = len(features.numbers)
    if moments.are_pixels:
        top = moments.high.max()
        features.means.extend([0.0] * count)
        features.factors.extend([1 / top] * count)
        told |= dict.fromkeys(features.numbers, f"pixels or the like, divided by {top:g}")
        return
    standard = moments.standard
    deviations, filled = (
        np.sqrt(standard.var_),
        np.broadcast_to(standard.n_samples_seen_, standard.var_.shape),
    )
    varies = moments.high > moments.low
    varies[features.number_dates] = False  # Their features stand for them.
    features.means.extend(np.nan_to_num(standard.mean_).tolist())
    features.factors.extend(np.divide(1, deviations, np.zeros(len(varies)), where=varies).tolist())
    places = {name: i for i, name in enumerate(features.numbers)}
    for name, i in places.items():
        told[name] = "numbers, standardised" if varies[i] else "no effect, as nothing varies"
    dated = {features.numbers[i]: "a date" for i in features.number_dates}
    dated |= {name: told[name] for name in features.text_dates}
    for order, (name, kind) in enumerate(dated.items()):
        places[name] = count + order * dates.FEATURES
        told[name] = f"{kind}, as a time and its place in the year, the week and the day"
    for name, i in places.items():
        if 0 < filled[i] < rows:
            features.flagged.append(i)
            told[name] += "; empty cells get the mean and a flag"


def _tell(told: dict[str, str]) -> None:
    """Columns that are treated alike share a line."""
    groups: dict[str, list[str]] = {}
    for name, treatment in told.items():
        groups.setdefault(treatment, []).append(name)
    for treatment, names in groups.items():
        shown = ", ".join(names) if len(names) <= _MOST_NAMES else listed(names)
        notify(f"column{'s' * (len(names) > 1)} {shown}: {treatment}.")
