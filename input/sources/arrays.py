"""Data sets of named arrays: a .npz, some .npy or IDX files, or a dict from a user's function."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from trainer.base.errors import UsageError
from trainer.data import map_arrays

from . import labels, naming, sample_weights
from .array_files import npz_members, open_array
from .cache import cached
from .columns import Column, Mapped, blocks, whole
from .parts import Part, RawDataset
from .request import Layout, Request, listed, notify

_INPUTS = ("x", "images", "image", "inputs", "input", "features", "data", "text", "texts")
_LABELS = ("y", "labels", "label", "targets", "target")
_WEIGHTS = ("w", "weight", "weights")
_ARGS = (*labels.ARGS, "weights")
_SUFFIXES = re.compile(r"([-.]idx\d?([-.]\w+)?|\.npy)?(\.(gz|xz|bz2))?$", re.IGNORECASE)
# Past this many values, the search for NaNs is remembered and not repeated at each start.
_QUICK_SCAN = 1 << 24


def read_npz(files: Sequence[Path], request: Request, like: Layout | None) -> RawDataset:
    request.accept("a .npz file", ("input_columns", "label_column"), _ARGS)
    if len(files) > 1:
        raise UsageError(f"Name one .npz file, not {listed([path.name for path in files])}.")
    return from_named(npz_members(files[0]), str(files[0]), request, like, files)


def read_files(files: Sequence[Path], request: Request, like: Layout | None) -> RawDataset:
    """Reads .npy or IDX files as the arrays that they are named after."""
    request.accept("array files", ("input_columns", "label_column"), _ARGS)
    if len(files) == 1:
        files = [files[0], *_label_file(files[0], request, like)]
    # The longest name wins, which is the compressed one where it lies beside an unpacked copy.
    named = {stem(path.name): path for path in sorted(files, key=lambda path: len(path.name))}
    openers = {name: partial(open_array, path) for name, path in named.items()}
    return from_named(openers, str(files[0].parent), request, like, files)


def stem(name: str) -> str:
    return _SUFFIXES.sub("", name, count=1)


def from_named(
    arrays: Mapping[str, Callable[[], Any]],
    place: str,
    request: Request,
    like: Layout | None,
    files: Sequence[Path] = (),
) -> RawDataset:
    """Sorts arrays such as `x_train` and `y_test` into splits, inputs and labels."""
    groups: dict[str, dict[str, str]] = {}
    names = [name for name in arrays if name != "class_names"]
    splits = {naming.split_of(name) for name in names}
    for name in names:
        split = naming.split_of(name) if len(splits - {None}) > 1 else "train"
        if split and groups.setdefault(split, {}).setdefault(_role(name), name) != name:
            raise UsageError(f"{place}: {name} and {groups[split][_role(name)]} mean the same.")
    if not groups:
        raise UsageError(f"{place} holds no arrays. Save x_train, y_train, x_test and y_test.")
    first = groups.get("train") or next(iter(groups.values()))
    weights = _weights_role(first, place, request, like)
    others = {role: name for role, name in first.items() if role != weights}
    inputs, label = _choose(others, place, request, like)
    parts, used = {}, set()
    for split, group in groups.items():
        needed = [*inputs, *([label] if label and like is None else [])]
        if missing := [role for role in needed if role not in group]:
            raise UsageError(
                f"{place} has {listed(group.values())} but no {missing[0]} for the {split} set. "
                "Add that array, or remove the others of its set."
            )
        own = {role: group[role] for role in (*inputs, label, weights) if role in group}
        columns = {role: arrays[name]() for role, name in own.items()}
        chosen = {role: columns[role] for role in inputs}
        parts[split] = make_part(
            chosen if len(inputs) > 1 else chosen[inputs[0]],
            columns.get(label or ""),
            f"{place}: {group[inputs[0]]}",
            f"{place}: {group.get(label or '')}",
            files,
            columns.get(weights or ""),
            f"{place}: {group.get(weights or '')}",
        )
        used |= set(own.values())
    if (unused := set(names) - used) and not (request.input_columns or request.unlabelled):
        notify(f"{place}: not used: {listed(sorted(unused))}.")
    weighty = sorted(name for name in unused if set(naming.words(name)) & set(_WEIGHTS))
    if weighty and not weights and like is None:
        notify(f"to use {weighty[0]} as sample weights, add --dataset_args=weights={weighty[0]}.")
    declared = _plain(arrays["class_names"]()) if "class_names" in arrays else np.arange(0)
    class_names = tuple(str(name) for name in whole(declared))
    layout = {"format": "arrays", "columns": inputs, "label": label}
    return RawDataset(parts, layout | ({"weights": weights} if weights else {}), class_names)


def make_part(
    inputs: Any,
    targets: Any,
    name: str,
    label_name: str,
    files: Sequence[Path] = (),
    weights: Any = None,
    weights_name: str = "",
) -> Part:
    """Checks that arrays agree in length and are finite, and gives images their channel axis."""
    checked = _by_name(inputs, name) | _by_name(targets, label_name)
    lengths = {what: column.shape[0] for what, column in checked.items()}
    if len(set(lengths.values())) > 1:
        told = " and ".join(f"{what} has {length:,} rows" for what, length in lengths.items())
        raise UsageError(f"{told}. Each needs one row an example.")
    for what, column in checked.items():
        if not math.prod(column.shape):
            raise UsageError(f"{what} is empty: its shape is {column.shape}. Fill or remove it.")
        _check_finite(column, what, files)
    sample_weights.check(weights, targets, min(lengths.values()), weights_name)
    return Part(
        map_arrays(lambda column: as_images(_plain(column)), inputs),
        map_arrays(_plain, targets),
        lambda row: f"{name if targets is None else label_name}[{row}]",
        weights=map_arrays(sample_weights.as_floats, weights),
    )


def _by_name(columns: Any, name: str) -> dict[str, Column]:
    if isinstance(columns, dict):
        return {f"{name} ({key})": column for key, column in columns.items()}
    return {} if columns is None else {name: columns}


def _weights_role(
    group: Mapping[str, str], place: str, request: Request, like: Layout | None
) -> str | None:
    """No name makes an array the weights: a flag does, or the training set's having used it."""
    before = (like or {}).get("weights")
    if "weights" not in request.dataset_args:
        return before
    wanted = _role(stem(str(request.dataset_args["weights"])))
    if wanted != before:
        wanted = naming.find(wanted, list(group), "--dataset_args=weights", place)
    if list(group) == [wanted]:
        raise UsageError(f"{place} has weights but no inputs. Add an array such as x_train.")
    return wanted


def _role(name: str) -> str:
    return naming.without_split(name) or "x"


def _choose(
    group: Mapping[str, str], place: str, request: Request, like: Layout | None
) -> tuple[list[str], str | None]:
    """The roles (names less their split) of the inputs and of the labels."""
    roles = list(group)
    before = like if like and like.get("format") == "arrays" else {}
    label = None
    if request.label_column and not request.unlabelled:
        wanted = _role(stem(Path(request.label_column).name))
        label = naming.find(wanted, roles, "--label_column", place)
    elif before.get("label") in roles:
        label = before["label"]
    elif len(roles) > 1:
        label = "arr_1" if roles == ["arr_0", "arr_1"] else _named_as(roles, _LABELS)
    others = [role for role in roles if role != label]
    if request.input_columns:
        wanted_inputs = [_role(stem(name)) for name in request.input_columns]
        inputs = [naming.find(name, others, "--input_columns", place) for name in wanted_inputs]
    elif before and set(before["columns"]) <= set(others):
        inputs = before["columns"]
    elif only := others[0] if len(others) == 1 else _named_as(others, _INPUTS):
        inputs = [only]
    else:
        raise UsageError(
            f"{place} has {listed(group.values())}. Say which are the inputs and the labels with "
            "--input_columns and --label_column, or call them x_train, y_train, x_test and y_test."
        )
    if label is None and like is None and not request.unlabelled and len(others) > len(inputs):
        raise UsageError(
            f"{place} has {listed(group.values())}. Name the labels with --label_column, or pass "
            "--label_column=none."
        )
    return inputs, None if request.unlabelled else label


def _named_as(roles: Sequence[str], usual: Sequence[str]) -> str | None:
    hits = [role for role in roles if role in usual]
    hits = hits or [role for role in roles if set(role.split("_")) & set(usual)]
    return hits[0] if len(hits) == 1 else None


def _label_file(path: Path, request: Request, like: Layout | None) -> list[Path]:
    """The labels that go with one file of inputs: the file named, or `y_train` for `x_train`."""
    if request.unlabelled:
        return []
    if request.label_column and like is None and Path(request.label_column).is_file():
        return [Path(request.label_column)]
    own = naming.words(stem(path.name))
    twins = [[label if word in _INPUTS else word for word in own] for label in _LABELS]
    beside = [other for other in sorted(path.parent.iterdir()) if stem(other.name) != other.name]
    beside = [other for other in beside if not naming.is_litter(other.name)]
    if request.label_column:
        wanted = _role(stem(Path(request.label_column).name))
        beside = [other for other in beside if _role(stem(other.name)) == wanted]
        same = [o for o in beside if naming.split_of(o.name) == naming.split_of(path.name)]
        return (same or (beside if like is None else []))[:1]
    return [other for other in beside if own != naming.words(stem(other.name)) in twins][:1]


def _check_finite(column: Column, name: str, files: Sequence[Path]) -> None:
    def scan(_: Path | None = None) -> dict[str, Any]:
        for start, rows in blocks(column):
            if not np.isfinite(rows).all():
                row, *rest = np.argwhere(~np.isfinite(rows))[0].tolist()
                raise UsageError(
                    f"{name}{[start + row, *rest]} is {rows[(row, *rest)]}. Fill in or remove "
                    "the values that are not finite."
                )
        return {}

    if column.dtype.kind != "f":
        return
    if files and math.prod(column.shape) > _QUICK_SCAN:
        cached("finite", files, name, scan)
    else:
        scan()


def _plain(column: Column) -> Column:
    return Mapped(column, _as_text) if column.dtype.kind in "US" else column


def _as_text(rows: np.ndarray) -> np.ndarray:
    try:
        return (np.char.decode(rows, "utf-8") if rows.dtype.kind == "S" else rows).astype(object)
    except UnicodeDecodeError as error:
        raise UsageError(
            f"The bytes {error.object[:40]!r} are not UTF-8 text. Save the array with dtype=str."
        ) from None


def as_images(column: Column) -> Column:
    shape = column.shape
    if column.dtype == np.uint8 and len(shape) == 3:
        return Mapped(column, _add_channel)
    if column.dtype == np.uint8 and len(shape) == 4 and shape[1] in (1, 3) and shape[3] > 4:
        return Mapped(column, channels_last)
    return column


def _add_channel(rows: np.ndarray) -> np.ndarray:
    return rows[..., None]


def channels_last(rows: np.ndarray) -> np.ndarray:
    out = np.empty((len(rows), *rows.shape[2:], rows.shape[1]), rows.dtype)
    for channel in range(rows.shape[1]):  # Several times faster than copying a transposed view.
        out[..., channel] = rows[:, channel]
    return out
