"""What a reader returns, and the splits that are made of it."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from trainer.batching import Batched
from trainer.data import Arrays, Examples, Split, map_arrays

from .. import sequences
from .columns import Column, whole
from .request import Layout


class Cut(NamedTuple):
    """Where one batch lies among padded rows."""

    rows: range
    shapes: Mapping[str, tuple[int, ...]]  # of an example, by the names of `sequences.named`


@dataclass(frozen=True)
class RawSplit:
    """One split as its files have it, before the labels are understood.

    `where` names the file and position of a row, for messages. With `words`, the labels are
    positions in that list; a table's several label columns have a dict of lists or Nones. The
    labels and the weights are each a column, a dict of them or None.
    """

    inputs: Column | dict[str, Column]
    labels: Arrays
    where: Callable[[int], str]
    words: Any = None
    names: Column | None = None
    weights: Arrays = None
    cuts: Sequence[Cut] = ()  # if it came in batches that are to keep their shapes

    @property
    def columns(self) -> Examples:
        return Examples(self.inputs, self.labels, self.weights)


@dataclass(frozen=True)
class RawDataset:
    """A data set as its files have it: a part under each of `train`, `validation` and `test`.

    `class_names` is set where the format itself says what the class numbers mean.
    """

    parts: dict[str, RawSplit]
    layout: Layout = field(default_factory=dict)
    class_names: tuple[str, ...] = ()
    files: Sequence[Path] = ()  # that it was read from


class ColumnSplit(Split):
    """A split whose columns are read on demand."""

    def __init__(
        self, inputs: Arrays, labels: Arrays, names: Column | None = None, weights: Arrays = None
    ) -> None:
        self._columns, self._names = Examples(inputs, labels, weights), names

    def __len__(self) -> int:
        return self._columns.arrays()[0].shape[0]

    def take(self, rows: np.ndarray) -> Examples:
        rows = np.asarray(rows, np.int64)
        return self._columns.map(lambda column: column[rows])

    def all_labels(self) -> Arrays:
        return map_arrays(whole, self._columns.labels)

    @property
    def columns(self) -> Examples:
        return self._columns

    def names(self) -> list[str]:
        """Each example's file name or, failing that, its number counted from 1."""
        if self._names is None:
            return [str(row + 1) for row in range(len(self))]
        return whole(self._names).tolist()


class CutSplit(ColumnSplit, Batched):
    def __init__(self, cuts: Sequence[Cut], *columns: Any) -> None:
        super().__init__(*columns)
        self._cuts = cuts

    def batches(self) -> Iterator[Examples]:
        for rows, shapes in self._cuts:

            def cut(name: str, array: np.ndarray, shapes: Any = shapes) -> np.ndarray:
                return array[:, *map(slice, shapes[name][: array.ndim - 1])]

            yield sequences.mapped(self.take(np.asarray(rows)), cut)


class Subset(Split):
    """Some rows of another split."""

    def __init__(self, split: Split, rows: np.ndarray) -> None:
        self.split, self.rows = split, rows

    def __len__(self) -> int:
        return len(self.rows)

    def take(self, rows: np.ndarray) -> Examples:
        return self.split.take(self.rows[rows])

    def all_labels(self) -> Arrays:
        return map_arrays(lambda labels: labels[self.rows], self.split.all_labels())


class FloatTargets(Split):
    """Another split, with floats in place of its integer labels."""

    def __init__(self, split: Split, dtype: Any = None) -> None:
        self._split, self._dtype = split, dtype

    def __len__(self) -> int:
        return len(self._split)

    def take(self, rows: np.ndarray) -> Examples:
        examples = self._split.take(rows)
        return examples._replace(labels=np.asarray(as_floats(examples.labels), self._dtype))

    def all_labels(self) -> Arrays:
        return np.asarray(as_floats(self._split.all_labels()), self._dtype)


def as_floats(rows: np.ndarray) -> np.ndarray:
    """Integers as floats that are wide enough for their type. Floats stay as they are."""
    return rows.astype(np.promote_types(rows.dtype, np.float32)) if is_integer(rows) else rows


def is_integer(labels: Arrays) -> bool:
    """Whether labels are one array of integers or bools."""
    return labels is not None and not isinstance(labels, dict) and labels.dtype.kind in "biu"


def several_integers(labels: Arrays) -> bool:
    """Whether labels are one array with several integers an example, as tags and masks are."""
    return is_integer(labels) and labels.shape[1:] not in ((), (1,))
