"""The forms that class labels take: a column, one-hot rows, words, or a map of class numbers."""

from dataclasses import replace
from typing import Any

import numpy as np

from trainer.base.errors import UsageError

from .columns import Column, Mapped, blocks, whole
from .parts import RawSplit

IGNORED = (
    "If it marks places to ignore, put 0 there and give them a sample weight of 0; or declare no "
    "classes, and compile the model with a loss that has `ignore_class`."
)


class OneHot(Mapped):
    def __init__(self, column: Column) -> None:
        super().__init__(column, lambda rows: rows.argmax(axis=1))
        self.width = column.shape[1]


def one_a_row(part: RawSplit) -> RawSplit:
    """The part with (N, 1) labels flattened, one-hot rows as numbers and text as `words`."""
    labels = part.labels
    if labels.shape[1:] == (1,):
        labels = whole(labels)[:, 0]
    elif _is_one_hot(part):
        labels = OneHot(labels)
    if labels.dtype.kind != "O" or len(labels.shape) > 1:
        return replace(part, labels=labels)
    codes: dict[str, int] = {}
    coded = np.fromiter(
        (codes.setdefault(word.strip(), len(codes)) for _, rows in blocks(labels) for word in rows),
        np.int64,
    )
    if "" in codes:
        row = int((coded == codes[""]).argmax())
        raise UsageError(
            f"{part.where(row)}: the label is empty. Fill it in or remove the example."
        )
    return replace(part, labels=coded, words=list(codes))


def _is_one_hot(part: RawSplit) -> bool:
    """Rows with a weight for each of their numbers are tags, however few of them are 1."""
    labels = part.labels
    is_tags = getattr(part.weights, "shape", None) == labels.shape
    if len(labels.shape) != 2 or labels.dtype.kind == "O" or is_tags:
        return False
    return all(
        ((rows == 0) | (rows == 1)).all() and (rows.sum(axis=1) == 1).all()
        for _, rows in blocks(labels)
    )


def class_numbers(part: RawSplit, count: int) -> Column:
    """Several class numbers an example, in a byte each if that holds them."""
    if part.labels.dtype.kind == "O" or len(part.labels.shape) < 2:
        raise UsageError(
            f"{part.where(0)}: these labels, of shape {part.labels.shape}, must be several class "
            "numbers an example. Number the classes from 0, and shape all sets alike."
        )
    for start, rows in blocks(part.labels):
        wrong = (rows < 0) | (rows >= np.int64(count))
        if rows.dtype.kind == "f":
            wrong |= rows != np.round(rows)
        if wrong.any():
            place = tuple(np.argwhere(wrong)[0])
            raise UsageError(
                f"{part.where(start + int(place[0]))}: the label {class_name(rows[place])} is not "
                f"a class number from 0 to {count - 1:,}. Correct it, or the number of classes. "
                f"{IGNORED}"
            )
    return Mapped(part.labels, lambda rows: rows.astype(np.uint8 if count <= 256 else np.int64))


def class_name(value: Any) -> str:
    return str(int(value)) if value == int(value) else str(value)
