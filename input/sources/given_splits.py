"""A user's own `Split`s: checked, or seen as columns."""

from typing import Any

import numpy as np

from trainer.base.errors import UsageError
from trainer.data import Arrays, Dataset, Examples, Generated, Split

from . import labels
from .array_parts import check_named_labels, check_weights
from .assemble import describe
from .parts import RawSplit, several_integers


def part_of(split: Split, reference: str) -> RawSplit:
    """A user's split as columns, for reading it like another source."""
    names = np.array(split.names(), object) if hasattr(split, "names") else None
    return RawSplit(
        _columns(split, "inputs"),
        split.all_labels(),
        lambda row: f"{reference}, row {row}",
        names=names,
        weights=_columns(split, "weights"),
    )


def _columns(split: Split, field: str) -> Arrays:
    first = getattr(split.take(np.arange(1)), field)
    if isinstance(first, dict):
        return {name: _SplitColumn(split, field, name) for name in first}
    return None if first is None else _SplitColumn(split, field, None)


class _SplitColumn:
    def __init__(self, split: Split, field: str, name: str | None) -> None:
        self._split, self._field, self._name = split, field, name
        first = self[np.arange(1)]
        self.shape, self.dtype = (len(split), *first.shape[1:]), first.dtype

    def __getitem__(self, rows: np.ndarray) -> np.ndarray:
        if not len(rows):  # A user's `take` need not expect this.
            return np.empty((0, *self.shape[1:]), self.dtype)
        found = getattr(self._split.take(rows), self._field)
        return found if self._name is None else found[self._name]


def check_split(split: Any, name: str, dataset: Dataset, reference: str) -> None:
    if isinstance(split, Generated) if name == "train" else split is None:
        return
    if not isinstance(split, Split) or not len(split):
        raise UsageError(
            f"{reference}: `{name}` must be a trainer.Split with at least one example."
        )
    first = split.take(np.arange(1))
    if not isinstance(first, Examples) or not all(
        isinstance(a, np.ndarray) for a in first.arrays()
    ):
        raise UsageError(
            f"{reference}: {name}.take must return trainer.Examples of NumPy arrays. Give several "
            "inputs, labels or weights as a dict of arrays."
        )
    check_named_labels(first.labels, f"{reference}: {name}'s labels")
    check_weights(first.weights, first.labels, 1, f"{reference}: {name}'s weights")
    if isinstance(dataset.train, Split):
        train = dataset.train.take(np.arange(1))
        own, trained = describe(first.inputs), describe(train.inputs)
        if own != trained:
            raise UsageError(f"{reference}: {name} has inputs {own}, and train has {trained}.")
        if isinstance(train.labels, dict) or isinstance(first.labels, dict):
            part = RawSplit(first.inputs, first.labels, lambda _: f"{reference}: {name}")
            is_named = isinstance(train.labels, dict)
            labels.convert(part, labels.named(train.labels) if is_named else {"labels": "index"})
    if isinstance(first.labels, dict):
        if dataset.class_names:
            raise labels.named_with_classes(reference)
        return
    one_each = first.labels is not None and not several_integers(first.labels)
    if one_each and first.labels.dtype.kind in "iu" and not dataset.class_names:
        raise UsageError(
            f"{reference}: the labels are integers, so give the Dataset its class_names. For a "
            "regression, make them floats."
        )
