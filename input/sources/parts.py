"""What a reader returns, and the splits that are made of it."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from trainer.data import Examples, Split

from .columns import Column, whole
from .request import Layout


@dataclass(frozen=True)
class Part:
    """One split as its files have it, before the labels are understood.

    `where` names the file and position of a row, for messages. With `words`, the labels are
    positions in that list.
    """

    inputs: Column | dict[str, Column]
    labels: Column | None
    where: Callable[[int], str]
    words: list[str] | None = None
    names: Column | None = None


@dataclass(frozen=True)
class RawDataset:
    """A data set as its files have it: a part under each of `train`, `validation` and `test`.

    `class_names` is set where the format itself says what the class numbers mean.
    """

    parts: dict[str, Part]
    layout: Layout = field(default_factory=dict)
    class_names: tuple[str, ...] = ()


class ColumnSplit(Split):
    """A split whose columns are read on demand."""

    def __init__(
        self, inputs: Column | dict[str, Column], labels: Column | None, names: Column | None = None
    ) -> None:
        self._inputs, self._labels, self._names = inputs, labels, names

    def __len__(self) -> int:
        return Examples(self._inputs).arrays()[0].shape[0]

    def take(self, rows: np.ndarray) -> Examples:
        rows = np.asarray(rows, np.int64)
        inputs = Examples(self._inputs).map(lambda column: column[rows]).inputs
        return Examples(inputs, None if self._labels is None else self._labels[rows])

    def all_labels(self) -> np.ndarray | None:
        return None if self._labels is None else whole(self._labels)

    def names(self) -> list[str]:
        """Each example's file name or, failing that, its number counted from 1."""
        if self._names is None:
            return [str(row + 1) for row in range(len(self))]
        return whole(self._names).tolist()


class Subset(Split):
    """Some rows of another split."""

    def __init__(self, split: Split, rows: np.ndarray) -> None:
        self._split, self._rows = split, rows

    def __len__(self) -> int:
        return len(self._rows)

    def take(self, rows: np.ndarray) -> Examples:
        return self._split.take(self._rows[rows])

    def all_labels(self) -> np.ndarray | None:
        labels = self._split.all_labels()
        return None if labels is None else labels[self._rows]
