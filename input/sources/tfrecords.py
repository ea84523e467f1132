"""TFRecord files of `tf.train.Example`.

Every checksum is verified. The label is found by its name. The inputs are the images if there are
any, and else all other features but identifiers. Raw pixels take their shape from the features
`height`, `width` and `depth`, or from --dataset_args=shape. Other bytes are UTF-8 text.
"""

import functools
import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from trainer.base.errors import UsageError

from . import feature_choice, labels, naming, picture_columns, pictures, record_tables
from .columns import Column, Mapped, blocks
from .parts import RawDataset, RawSplit
from .picture_columns import Decoding
from .record_files import Features, Records, examples, features
from .request import Layout, Request, listed

_SIDES = (("height", "rows"), ("width", "cols"), ("depth", "channels"))


def read(files: Sequence[Path], request: Request, like: Layout | None) -> RawDataset:
    groups, request = naming.by_split(files, request.splits_by_name), request.without("splits")
    first, where = next(examples(groups["train"]))
    if _is_table(groups["train"], first, request, like):
        return record_tables.read(groups, request, like)
    before = like if like and like.get("format") == "tfrecord" else {}
    inputs, label = feature_choice.choose(
        sorted(first),
        lambda name: _is_picture(first[name]) or bool(_raw_shape(name, first)),
        where,
        request,
        None if like is None else before,
    )
    kinds = {name: _kind(name, first, where, request, before) for name in inputs}
    pictured = any(kind[0] == "picture" for kind in kinds.values())
    shaped = len(inputs) == 1 and kinds[inputs[0]][0] in ("raw", "float_list", "int64_list")
    request.accept(
        f"the features of {where}",
        ("input_columns", "label_column", *["image_size"] * pictured),
        (*labels.ARGS, *picture_columns.ARGS * pictured, *["shape"] * shaped),
    )
    layout = {"format": "tfrecord", "columns": inputs, "label": label, "features": dict(kinds)}
    if label:
        kind, values = first[label]
        size = [] if len(values) == 1 else [len(values)]
        kinds[label] = ["text" if kind == "bytes_list" else kind, size]
    parts, decoding = {}, Decoding(request, like)
    for split in sorted(groups, key=lambda split: split != "train"):
        own = Records(groups[split], kinds, functools.partial(_values, kinds))
        columns = {name: _as_input(own.column(name, decoding, len(inputs) == 1)) for name in inputs}
        targets = own.column(label, decoding, False) if label else None
        parts[split] = RawSplit(
            columns if len(inputs) > 1 else columns[inputs[0]], targets, own.where
        )
    return RawDataset(parts, layout | decoding.layout)


def _is_table(
    files: Sequence[Path], first: Features, request: Request, like: Layout | None
) -> bool:
    """Whether the records are rows of single values, which have gaps or are to become features."""

    def is_used(name: str) -> bool:
        if request.input_columns:
            return naming.key(name) in map(naming.key, request.input_columns)
        return naming.key(name) not in naming.ID_NAMES

    if like:
        return like.get("format") == "table"
    label = request.label_column or naming.obvious(first, naming.LABEL_NAMES)
    used = [name for name in first if is_used(name) or name == label]
    if "shape" in request.dataset_args or not all(_is_cell(name, first) for name in used):
        return False
    optional = (name for name in record_tables.survey(files)["optional"] if name != label)
    return request.table_inputs == "features" or any(map(is_used, optional))


def _is_cell(name: str, example: Features) -> bool:
    kind, values = example[name]
    is_binary = kind == "bytes_list" and any(b"\0" in value for value in values)
    return len(values) <= 1 and not (is_binary or _raw_shape(name, example))


def _kind(name: str, first: Features, where: str, request: Request, before: Layout) -> list[Any]:
    """How to read an input, and its shape."""
    kind, values = first[name]
    shape = None
    if "shape" in request.dataset_args:
        text = str(request.dataset_args["shape"])
        if not re.fullmatch(r"[(\[]?[1-9]\d*([x, ]+[1-9]\d*)*,?[)\]]?", text):
            raise UsageError(f"--dataset_args: shape={text} should look like shape=28x28x1.")
        shape = [int(size) for size in re.findall(r"\d+", text)]
    if _is_picture(first[name]):
        return ["picture", []]
    if not shape and name in before.get("features", ()):
        return before["features"][name]
    if kind != "bytes_list":
        return [kind, shape or [len(values)]]
    if shape := shape or _raw_shape(name, first):
        return ["raw", shape]
    if len(values) != 1 or b"\0" in values[0]:
        raise UsageError(
            f"{where}: {name} is neither one image nor one text. For raw uint8 pixels, add "
            "--dataset_args=shape=HxWxC; to leave it out, name the others with --input_columns."
        )
    return ["text", []]


def _is_picture(feature: tuple[str, Any]) -> bool:
    kind, values = feature
    return kind == "bytes_list" and len(values) == 1 and pictures.is_picture(values[0][:16])


def _raw_shape(name: str, example: Features) -> list[int] | None:
    """The height, width and depth that an example states, if they fit this feature's bytes."""
    stated = {
        naming.words(key)[-1]: values[0]
        for key, (kind, values) in example.items()
        if kind == "int64_list" and len(values) == 1 and naming.words(key)
    }
    shape = [next((stated[word] for word in side if word in stated), 1) for side in _SIDES]
    kind, values = example[name]
    fits = kind == "bytes_list" and len(values) == 1 and 1 < math.prod(shape) == len(values[0])
    return shape if fits else None


def _as_input(column: Column) -> Column:
    """Integers that have several axes and all fit a byte become bytes, as pixels are."""
    is_grid = column.dtype == np.int64 and len(column.shape) > 2
    if is_grid and not any((rows >> 8).any() for _, rows in blocks(column)):
        column = Mapped(column, lambda rows: rows.astype(np.uint8))
    return column


def _values(kinds: dict[str, list[Any]], record: bytes, where: str) -> dict[str, Any]:
    example = features(record, where)
    return {
        name: _value(example, name, kind, shape, where) for name, (kind, shape) in kinds.items()
    }


def _value(example: Features, name: str, kind: str, shape: list[int], where: str) -> Any:
    if name not in example:
        raise UsageError(f"{where} has no {name}, only {listed(sorted(example))}. Write it again.")
    own, values = example[name]
    numeric = kind in ("float_list", "int64_list")
    wanted = (kind, math.prod(shape)) if numeric else ("bytes_list", 1)
    if (own, len(values)) != wanted:
        raise UsageError(
            f"{where}: {name} is a {own} of {len(values):,}, not a {wanted[0]} of {wanted[1]:,}. "
            "Write every record with the same type and length."
        )
    if numeric:
        array = np.array(values, np.float32 if kind == "float_list" else np.int64)
        if not np.isfinite(array).all():
            index = np.isfinite(array).argmin()
            raise UsageError(
                f"{where}: {name}[{index}] is {array[index]}. Fill it in or remove it."
            )
        return array.reshape(shape)
    if kind == "raw":
        stated = _raw_shape(name, example)
        if len(values[0]) != math.prod(shape) or (stated and stated[:2] != shape[:2]):
            raise UsageError(
                f"{where}: {name} has {len(values[0]):,} bytes, which are not uint8 of shape "
                f"{tuple(shape)}. Write raw images in one size, or as PNG or JPEG."
            )
        return np.frombuffer(values[0], np.uint8).reshape(shape)
    try:
        return values[0].decode() if kind == "text" else values[0]
    except UnicodeDecodeError:
        raise UsageError(
            f"{where}: {name} is not UTF-8 text. For raw uint8 pixels, add "
            "--dataset_args=shape=HxWxC."
        ) from None
