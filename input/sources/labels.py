"""Decides from the training labels whether they are classes, and holds other splits to that."""

import re
import unicodedata
from dataclasses import replace
from typing import Any

import numpy as np

from trainer.base.errors import UsageError
from trainer.data import Arrays, Examples

from .. import sequences
from . import naming
from .columns import Column, Mapped, blocks, whole
from .label_forms import IGNORED, OneHot, class_name, class_numbers, one_a_row
from .parts import RawSplit, as_floats, is_integer
from .request import Layout, Request, listed, notify

ARGS = ("labels", "num_classes")
MAX_CLASSES = 1_000_000
_KINDS = ("classes", "regression")
_FEW_CLASSES = 20
_CLASS_COLUMNS = ("label", "labels", "class", "category")


def decide(part: RawSplit, request: Request, declared: tuple[str, ...], by_value: bool) -> Layout:
    """The `labels` and `class_names` of a layout.

    `labels` is `index` (a number is its class's position), `value` (each distinct value is a
    class), `indices` (several class numbers an example), `integers` (several that may be anything),
    `named` (a dict), `regression` or `none`. `by_value` chooses between the first two where both
    would do.
    """
    asked = request.choice("labels", _KINDS)
    count = request.integer("num_classes", 2, MAX_CLASSES)
    if part.labels is None:
        if asked or count:
            raise UsageError(
                "--dataset_args describes labels, and the data has none. Leave it out."
            )
        return {"labels": "none"}
    if isinstance(part.labels, dict):
        if declared:
            raise named_with_classes(part.where(0))
        if part.words is None:
            return named(part.labels)
        each = {
            name: decide(_column(part, name), _of_column(request, name, words), (), by_value)
            | {"label_words": bool(words)}
            for name, words in part.words.items()
        }
        return named(part.labels) | {"label_columns": each}
    if asked == "regression":
        if count:
            raise UsageError("--dataset_args: num_classes contradicts labels=regression.")
        return {"labels": "regression"}
    if declared:
        if count not in (None, len(declared)):
            raise UsageError(f"--dataset_args: num_classes={count}, but {len(declared)} are named.")
        several = len(one_a_row(part).labels.shape) > 1
        return {"labels": "indices" if several else "index", "class_names": list(declared)}
    part = one_a_row(part)
    if part.words is not None:
        if count not in (None, len(part.words)):
            raise UsageError(
                f"--dataset_args: num_classes={count}, but there are {len(part.words)}."
            )
        if not asked:
            _check_words(part)
        return {"labels": "value", "class_names": sorted(part.words, key=natural)}
    if len(part.labels.shape) > 1:
        if asked or count:
            return numbered(count or _count_classes(part)) | {"labels": "indices"}
        return {"labels": "integers" if is_integer(part.labels) else "regression"}
    if count:
        return numbered(count)
    if isinstance(part.labels, OneHot):
        return numbered(part.labels.width)
    return _decide_numbers(part, bool(asked), by_value)


def of_table(part: RawSplit, request: Request, declared: tuple[str, ...], label: Any) -> Layout:
    """As `decide`, where `label` is the name of a table's label column, or a list of them.

    Whole numbers of many values are classes only if something says so.
    """
    columns: dict[str, RawSplit] = {}
    if label and part.labels is not None:
        is_one = isinstance(label, str)
        columns = {label: part} if is_one else {name: _column(part, name) for name in label}
    for name in request.names("classes"):
        naming.find(name, columns, "--dataset_args=classes", "the list of label columns")
    if isinstance(label, str):
        request = _of_column(request, label, part.words)
    layout = decide(part, request, declared, by_value=True)
    is_open = not (request.choice("labels", _KINDS) or request.names("classes"))
    for name, column in columns.items() if is_open else ():
        found = of_column(layout, name)
        names = found.get("class_names", ())
        if found["labels"] != "value" or len(names) <= _FEW_CLASSES or column.words is not None:
            continue
        counts = np.unique(whole(column.labels), return_counts=True)[1]
        if naming.key(name) not in _CLASS_COLUMNS or counts.min() < 2:
            some = ", or name the columns of classes, as in classes=A+B" if len(columns) > 1 else ""
            raise UsageError(
                f"{request.dataset}, column {name}: its {len(names):,} whole numbers, from "
                f"{names[0]} to {names[-1]}, may be classes or quantities. Say which with "
                f"--dataset_args=labels=classes or labels=regression{some}. A data function can "
                "return them apart from its DataFrame, as integers for classes or as floats for "
                "quantities."
            )
    return layout


def _of_column(request: Request, name: str, words: Any) -> Request:
    """What `classes` means for one label column: numbers that it leaves out are quantities."""
    if words is not None or not (classes := request.names("classes")):
        return request
    kind = "classes" if naming.key(name) in map(naming.key, classes) else "regression"
    return replace(request, recorded_args={**request.recorded_args, "labels": kind})


def without_withheld(parts: dict[str, RawSplit]) -> dict[str, RawSplit]:
    """The Hugging Face Hub writes -1 for the labels of a split that it keeps secret."""
    train, kept = parts.get("train"), {}
    for split, part in parts.items():
        has_numbers = part.words is None and part.labels is not None
        is_blank = split != "train" and has_numbers and (whole(part.labels) == -1).all()
        if is_blank and train and whole(train.labels).min() >= 0:
            notify(f"every label of the {split} split is -1, so it is not used.")
        else:
            kept[split] = part
    return kept


def _column(part: RawSplit, name: str) -> RawSplit:
    """A part with one of its several label columns."""
    return replace(part, labels=part.labels[name], words=part.words[name])


def of_column(layout: Layout | None, name: str) -> Layout:
    """What a layout says of one label column."""
    layout = layout or {}
    return layout.get("label_columns", {}).get(name, layout)


def numbered(count: int) -> Layout:
    return {"labels": "index", "class_names": [str(number) for number in range(count)]}


def named(labels: dict[str, Any]) -> Layout:
    shapes = {name: [int(size) for size in one.shape[1:]] for name, one in labels.items()}
    return {"labels": "named", "label_shapes": shapes}


def named_with_classes(place: str) -> UsageError:
    return UsageError(
        f"{place}: class_names describes one array of labels, and these are a dict. Leave it out."
    )


def given_as(part: RawSplit, layout: Layout) -> list[str]:
    """What `convert` changes in the look of class labels, as `DataSpec.labels_given_as` has it."""
    if layout["labels"] not in ("index", "value"):
        return []
    plain = one_a_row(part)
    found = {
        "one_hot": isinstance(plain.labels, OneHot),
        "column": part.labels.shape[1:] == (1,),
        "value": layout["labels"] == "value" and plain.words is None,
        # A table's numbers have no type of their own.
        "float": plain.labels.dtype.kind == "f" and layout.get("format") != "table",
    }
    return [name for name, holds in found.items() if holds]


def convert(part: RawSplit, layout: Layout) -> Arrays:
    """The labels as the engine takes them: int64 classes, other integers, floats, or a dict."""
    if part.labels is None or layout["labels"] == "none":
        return None
    if isinstance(part.words, dict) and "label_columns" in layout:
        pairs = zip(part.words, layout["label_columns"].items(), strict=True)
        return {name: convert(_column(part, own), one) for own, (name, one) in pairs}
    if isinstance(part.labels, dict) or layout["labels"] == "named":
        return _named_alike(part, layout)
    if layout["labels"] == "indices":
        return class_numbers(part, len(layout["class_names"]))
    if layout["labels"] in ("regression", "integers"):
        if part.words is not None or part.labels.dtype.kind == "O":
            raise UsageError(
                f"{part.where(0)}: the labels are words, and regression needs numbers."
            )
        as_given = layout["labels"] == "integers" or part.labels.dtype.kind == "f"
        return part.labels if as_given else Mapped(part.labels, as_floats)
    part, names = one_a_row(part), layout["class_names"]
    if len(part.labels.shape) > 1:
        raise UsageError(
            f"{part.where(0)}: labels of shape {part.labels.shape} are not classes as in the "
            "training set, which has one number or word an example, or one-hot rows."
        )
    values = whole(part.labels)
    if part.words is None and layout["labels"] == "index":
        wrong = (values < 0) | (values >= len(names)) | (values != np.round(values * 1.0))
        if wrong.any():
            row = int(wrong.argmax())
            raise UsageError(
                f"{part.where(row)}: the label {class_name(values[row])} is out of range: the "
                f"classes are 0 to {len(names) - 1}. Correct it or, if there are more classes, add "
                "--dataset_args=num_classes=N."
            )
        return values.astype(np.int64)
    words = part.words
    if words is None:
        distinct = np.unique(values)
        values = np.searchsorted(distinct, values)
        words = [class_name(value) for value in distinct]
    # macOS stores the accents in a folder's name apart from their letters.
    positions = {_composed(name): position for position, name in enumerate(names)}
    positions = {f"{name}.": position for name, position in positions.items()} | positions
    classes = np.array([positions.get(_composed(word), -1) for word in words], np.int64)[values]
    if (classes < 0).any():
        row = int(classes.argmin())
        raise UsageError(
            f"{part.where(row)}: the label {words[values[row]]!r} is not among the training "
            f"set's classes ({listed(names)}). Correct it, or train on examples of it."
        )
    return classes


def natural(text: str) -> tuple[list[Any], str]:
    """A sort key that puts class2 before class10."""
    pieces = re.split(r"([0-9]{1,18})", text.casefold())
    return [int(piece) if index % 2 else piece for index, piece in enumerate(pieces)], text


def _named_alike(part: RawSplit, layout: Layout) -> dict[str, Column]:
    def told(shapes: dict[str, list[int]] | None) -> str:
        each = [f"{name} of shape {tuple(shape)}" for name, shape in sorted((shapes or {}).items())]
        return f"a dict with {', '.join(each)}" if shapes else "one array"

    own = named(part.labels)["label_shapes"] if isinstance(part.labels, dict) else None
    shapes = (Examples(None, each) for each in (own, layout.get("label_shapes")))
    found, wanted = (sequences.left_open(each, layout.get("open_axes", {})) for each in shapes)
    if found != wanted:
        raise UsageError(
            f"{part.where(0)}: the labels are {told(own)}, and the training set's are "
            f"{told(layout.get('label_shapes'))}. Prepare both in the same way."
        )
    return part.labels


def _count_classes(part: RawSplit) -> int:
    """How many classes there are, by the highest of several class numbers an example."""
    class_numbers(part, MAX_CLASSES)
    highest = max(int(rows.max()) for _, rows in blocks(part.labels))
    if highest == 255 and not any((rows == 254).any() for _, rows in blocks(part.labels)):
        row = next(s + np.argwhere(r == 255)[0, 0] for s, r in blocks(part.labels) if 255 in r)
        raise UsageError(
            f"{part.where(int(row))}: the label 255 stands apart from the other class numbers. "
            f"{IGNORED} If it is a class, add --dataset_args=num_classes=256."
        )
    return max(highest + 1, 2)


def _decide_numbers(part: RawSplit, asked: bool, by_value: bool) -> Layout:
    values = whole(part.labels)
    distinct, counts = np.unique(values, return_counts=True)
    if len(distinct) > MAX_CLASSES and asked:
        raise UsageError(
            f"{part.where(0)}: the labels have over {MAX_CLASSES:,} classes, the limit."
        )
    if not asked and (fractional := values != np.round(values * 1.0)).any():
        if len(distinct) <= len(values) / 5 and fractional.sum() <= max(1, len(values) / 1000):
            row = int(fractional.argmax())
            raise UsageError(
                f"{part.where(row)}: the label {values[row]} is a fraction, among labels that "
                "look like classes. Correct it, or add --dataset_args=labels=regression."
            )
        return {"labels": "regression"}
    low, high = int(distinct[0]), int(distinct[-1])
    dense = low <= 1 and 2 * len(distinct) > high and (high < 100 or len(values) >= 2 * high)
    plausible = low >= 0 and (high < 10 or dense) and high < MAX_CLASSES
    if plausible and not (asked or by_value):
        return numbered(high + 1)
    if plausible or asked or distinct.tolist() in ([-1, 1], [-1, 0, 1]):
        return {"labels": "value", "class_names": [class_name(value) for value in distinct]}
    # Classes recur, whereas many a price occurs only once.
    if by_value and len(distinct) >= 20 and (counts == 1).sum() >= max(3, len(distinct) / 20):
        notify(f"the labels, from {low:,} to {high:,}, are taken as quantities, for a regression.")
        return {"labels": "regression"}
    row = int(values.argmin() if low < 0 else values.argmax())
    raise UsageError(
        f"{part.where(row)}: the label {class_name(values[row])} is out of range for class numbers "
        f"({len(distinct):,} distinct labels, from {low} to {high}). Correct it, or say what the "
        "labels are with --dataset_args: labels=regression for quantities, labels=classes for a "
        "class a value, or num_classes=N for class numbers from 0."
    )


def _check_words(part: RawSplit) -> None:
    codes = whole(part.labels)
    seen: dict[str, str] = {}
    for code, word in enumerate(part.words):
        other = seen.setdefault(unicodedata.normalize("NFKC", word).casefold().rstrip("."), word)
        if other != word:
            raise UsageError(
                f"{part.where(int((codes == code).argmax()))}: the labels {word!r} and {other!r} "
                "are two spellings of one word. Spell them alike, or keep them apart with "
                "--dataset_args=labels=classes."
            )
    if part.names is None and len(part.words) > max(20, 0.9 * len(codes)):
        raise UsageError(
            f"{part.where(0)}: nearly every example has a label of its own "
            f"({listed(part.words, 3)}). Name the right one with --label_column, or confirm with "
            "--dataset_args=labels=classes."
        )
    counts = np.bincount(codes)
    if part.names is not None or (counts == 1).sum() > 2 or np.median(counts[codes]) < 10:
        return
    for code in np.flatnonzero(counts == 1).tolist():
        row = int((codes == code).argmax())
        message = f"{part.where(row)}: only this example has the label {part.words[code]!r}"
        if row in (0, len(codes) - 1):
            raise UsageError(
                f"{message}, so it may be a heading or a total. Remove it, or keep it with "
                "--dataset_args=labels=classes."
            )
        notify(f"{message}.")


def _composed(word: str) -> str:
    return unicodedata.normalize("NFC", word)
