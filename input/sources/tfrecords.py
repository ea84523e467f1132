"""TFRecord files of `tf.train.Example`.

One pass checks every record and caches its numbers and text. Encoded images stay where they are:
the cache has only their offsets.
"""

import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from trainer.base.errors import UsageError

from . import labels, naming, packed, pictures
from .arrays import as_images
from .assemble import describe
from .cache import cached, progress
from .column_files import ColumnWriter, open_columns
from .columns import Column, Mapped, OpenFile
from .parts import Part, RawDataset
from .record_files import features, records
from .request import Layout, Request, listed, notify

Features = dict[str, tuple[str, Any]]
_SIDES = (("height", "rows"), ("width", "cols"), ("depth", "channels"))


def read(files: Sequence[Path], request: Request, like: Layout | None) -> RawDataset:
    groups = naming.by_split(files)
    first, where = _first_example(groups["train"])
    before = like if like and like.get("format") == "tfrecord" else {}
    inputs, label = _choose(first, where, request, like, before)
    kinds = {name: _kind(name, first, where, request, before) for name in inputs}
    pictured = any(kind[0] == "picture" for kind in kinds.values())
    shaped = len(inputs) == 1 and kinds[inputs[0]][0] in ("raw", "float_list", "int64_list")
    request.accept(
        f"the features of {where}",
        ("input_columns", "label_column", *["image_size"] * pictured),
        (*labels.ARGS, *pictures.ARGS * pictured, *["shape"] * shaped),
    )
    layout = {"format": "tfrecord", "columns": inputs, "label": label, "features": dict(kinds)}
    if label:
        kind, values = first[label]
        size = [] if len(values) == 1 else [len(values)]
        kinds[label] = ["text" if kind == "bytes_list" else kind, size]
    parts, spec = {}, (like or {}).get("inputs")
    for split in sorted(groups, key=lambda split: split != "train"):
        parts[split] = _part(groups[split], kinds, label, request, spec)
        spec = spec or describe(parts[split].inputs)
    return RawDataset(parts, layout)


def _first_example(files: Sequence[Path]) -> tuple[Features, str]:
    for path in files:
        for _, record in records(packed.plain(path), path):
            return features(record, f"{path}, record 1"), f"{path}, record 1"
    raise UsageError(f"{listed(files)}: there are no records. Write the files again.")


def _choose(
    first: Features, where: str, request: Request, like: Layout | None, before: Layout
) -> tuple[list[str], str | None]:
    names = sorted(first)
    if request.label_column and not request.unlabelled and like is None:
        label: str | None = naming.find(request.label_column, names, "--label_column", where)
    else:
        known = [name for name in (request.label_column, before.get("label")) if name in names]
        label = known[0] if known else naming.obvious(names, naming.LABEL_NAMES)
    if label is None and like is None and not request.unlabelled:
        raise UsageError(
            f"{where} has {listed(names)}. Name the labels with --label_column, or pass "
            "--label_column=none."
        )
    if request.unlabelled and label in request.input_columns:
        label = None
    others = [name for name in names if name != label]
    if wanted := request.input_columns or before.get("columns"):
        inputs = [naming.find(name, others, "--input_columns", where) for name in wanted]
    else:
        inputs = [name for name in others if naming.key(name) not in naming.ID_NAMES]
        images = [name for name in inputs if _is_picture(first[name]) or _raw_shape(name, first)]
        inputs = images or inputs
        if not inputs:
            raise UsageError(f"{where} has only {listed(names)}. Name --input_columns.")
        if unused := [name for name in others if name not in inputs]:
            notify(f"the inputs are {listed(inputs)}; not used: {listed(unused)}.")
    return inputs, None if request.unlabelled else label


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


def _part(
    files: Sequence[Path],
    kinds: dict[str, list[Any]],
    label: str | None,
    request: Request,
    spec: Layout | None,
) -> Part:
    contents = [packed.plain(path).absolute() for path in files]
    folder, entry = cached("records", files, kinds, lambda to: _scan(files, contents, kinds, to))
    columns, starts = open_columns(folder, entry["columns"]), np.cumsum([0, *entry["counts"]])

    def where(row: int) -> str:
        file = int(np.searchsorted(starts, row, side="right")) - 1
        return f"{files[file]}, record {row - starts[file] + 1:,}"

    def decoded(name: str) -> Column:
        def fetch(row: int) -> tuple[bytes, str]:
            file, offset, size = columns[name][np.array([row])][0].tolist()
            # Opened for each image: a set may have more shards than a process has descriptors.
            return OpenFile(contents[file]).read(offset, size), str(files[file])

        own = spec["named"].get(name) if spec and "named" in spec else spec
        shape = pictures.shape_for(entry["seen"][name], request, own)
        return pictures.Pictures(int(starts[-1]), shape, fetch)

    def column(name: str) -> Column:
        if kinds[name][0] == "picture":
            return decoded(name)
        if kinds[name][0] == "int64_list" and len(kinds[name][1]) > 1 and name in entry["bytes"]:
            return as_images(Mapped(columns[name], lambda rows: rows.astype(np.uint8)))
        return as_images(columns[name])

    inputs = {name: column(name) for name in kinds if name != label}
    only = inputs if len(inputs) > 1 else next(iter(inputs.values()))
    return Part(only, columns[label] if label else None, where)


def _scan(
    files: Sequence[Path], contents: Sequence[Path], kinds: dict[str, list[Any]], folder: Path
) -> dict[str, Any]:
    counts = [0] * len(files)
    seen: dict[str, dict[str, Any]] = {name: {} for name in kinds}
    byte_valued = {name for name, (kind, shape) in kinds.items() if kind == "int64_list" and shape}
    total = sum(path.stat().st_size for path in contents)
    with (
        ColumnWriter(folder) as writer,
        progress(None, "Checking records", total=total, unit="B") as bar,
    ):
        for file, path in enumerate(files):
            for offset, record in records(contents[file], path):
                counts[file] += 1
                where = f"{path}, record {counts[file]:,}"
                example = features(record, where)
                for name, (kind, shape) in kinds.items():
                    value = _value(example, name, kind, shape, where)
                    if kind == "text":
                        writer.add_texts(name, [value])
                        continue
                    if kind == "picture":
                        pictures.survey(seen[name], pictures.inspect(value, where), where)
                        value = np.array([file, offset + record.index(value), len(value)])
                    elif name in byte_valued and (value >> 8).any():
                        byte_valued.remove(name)
                    writer.add_rows(name, value[None])
                bar.update(len(record) + 16)
    if not sum(counts):
        raise UsageError(f"{listed(files)}: there are no records. Write the files again.")
    return {"columns": writer.written, "counts": counts, "seen": seen, "bytes": [*byte_valued]}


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
