"""Turns a table's columns into one vector of floats a row, by what the training split shows."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from trainer.data import Arrays, Examples, Split

from . import dates
from .sources.gap_words import GAPS
from .sources.request import Layout, listed, notify

KEY = "column_features"  # In a layout.
MOST_DEVIATIONS = 10.0  # An outlier is cut off here, or one row could wreck the weights.
_ROWS_CHECKED = 10_000


@dataclass(frozen=True)
class Features:
    """How each column is treated. It is plain data, which run.json holds.

    The vector has the quantities, a flag for each of them that had gaps, and then the categories,
    one-hot. The quantities are `numbers`, then the features of `number_dates` and `text_dates`.
    """

    numbers: list[str]
    number_dates: list[int]  # Positions in `numbers`.
    text_dates: dict[str, bool]  # Whether the day comes before the month.
    categories: dict[str, list[str]]  # "" stands for a gap.
    unused: list[str]
    means: list[float]
    factors: list[float]
    flagged: list[int]  # Positions among the quantities.

    @cached_property
    def positions(self) -> dict[str, dict[str, int]]:
        """For each column of categories, the position of every spelling that it knows."""
        return {
            name: {
                spelling: position
                for position, value in enumerate(values)
                for spelling in ([value] if value else ["", *sorted(GAPS)])
            }
            for name, values in self.categories.items()
        }

    def quantities(self, ops: Any, numbers: Any, text_dates: list[Any]) -> Any:
        """Unscaled, with NaN for a gap. `ops` is NumPy or `keras.ops`."""
        found = [numbers] if self.numbers else []
        found += [dates.of_number(ops, numbers[:, i]) for i in self.number_dates] + text_dates
        return ops.concatenate(found, 1) if len(found) > 1 else found[0]

    def scaled(self, ops: Any, quantities: Any) -> list[Any]:
        """The quantities with the mean in each gap, and the flags as bools."""
        gaps = ops.isnan(quantities)
        scaled = (quantities - np.array(self.means)) * np.array(self.factors)
        filled = ops.where(gaps, 0.0, ops.clip(scaled, -MOST_DEVIATIONS, MOST_DEVIATIONS))
        return [filled, ops.take(gaps, self.flagged, axis=1)] if self.flagged else [filled]

    def quantities_of(self, inputs: Mapping[str, np.ndarray]) -> np.ndarray:
        found = [dates_of(inputs[f"text:{name}"], first) for name, first in self.text_dates.items()]
        return self.quantities(np, inputs.get("numbers"), found)

    def positions_of(self, name: str, texts: np.ndarray) -> np.ndarray:
        """-1 for a category that training did not have."""
        known = self.positions[name]
        return _by_value(texts, lambda values: [known.get(v.strip(), -1) for v in values])

    def __call__(self, inputs: Mapping[str, np.ndarray]) -> np.ndarray:
        """The vectors of some rows, given as the table's reader gives them."""
        parts = self.scaled(np, self.quantities_of(inputs)) if self.means else []
        for name, values in self.categories.items():
            positions = self.positions_of(name, inputs[f"text:{name}"])
            parts.append(positions[:, None] == np.arange(len(values)))
        return np.concatenate(parts, 1, dtype=np.float32)


class FeatureSplit(Split):
    """A table's split, with features in place of its columns."""

    def __init__(self, split: Split, features: Features) -> None:
        self._split, self._features = split, features

    def __len__(self) -> int:
        return len(self._split)

    def take(self, rows: np.ndarray) -> Examples:
        examples = self._split.take(rows)
        return examples._replace(inputs=self._features(examples.inputs))

    def all_labels(self) -> Arrays:
        return self._split.all_labels()

    def names(self) -> list[str]:
        return [str(row + 1) for row in range(len(self))]


def features_in(layout: Layout) -> Features | None:
    return Features(**layout[KEY]) if KEY in layout else None


def as_in_training(split: Split, layout: Layout) -> Split:
    """New rows as the model takes them. It says which values the training split did not have."""
    if (features := features_in(layout)) is None:
        return split
    inputs = split.take(np.arange(min(len(split), _ROWS_CHECKED))).inputs
    for name in (*features.categories, *features.text_dates):
        texts = inputs[f"text:{name}"]
        if name in features.categories:
            strange, fate = features.positions_of(name, texts) < 0, "none of its categories"
        else:
            strange, fate = np.isnan(dates_of(texts, features.text_dates[name])[:, 0]), "no date"
        if values := sorted({text.strip() for text in texts[strange]} - GAPS - {""}):
            notify(f"column {name}: taken as {fate}: {listed([*map(repr, values)], 4)}.")
    return FeatureSplit(split, features)


def dates_of(texts: np.ndarray, day_first: bool) -> np.ndarray:
    return _by_value(texts, lambda values: dates.of_texts(values, day_first))


def _by_value(texts: np.ndarray, function: Callable[[list[str]], Any]) -> np.ndarray:
    """Applies a function of a list to the distinct texts only."""
    cells = texts.tolist()
    order = {value: position for position, value in enumerate(dict.fromkeys(cells))}
    rows = np.fromiter(map(order.__getitem__, cells), np.int64, len(cells))
    return np.asarray(function(list(order)))[rows]
