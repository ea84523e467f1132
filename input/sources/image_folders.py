"""Folders of images: one a class, perhaps under train/, validation/ and test/."""

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from trainer.base.errors import UsageError

from . import labels, naming, pictures
from .cache import cached, progress
from .column_files import ColumnWriter, open_columns
from .parts import Part, RawDataset
from .request import Layout, Request, listed, notify


def read(top: Path, files: Sequence[Path], request: Request, like: Layout | None) -> RawDataset:
    """Reads `files`, which lie under `top`."""
    request.accept("images", ("image_size",), (*pictures.ARGS, "labels"))
    if request.choice("labels", ("classes", "regression")) == "regression":
        raise UsageError("--dataset_args: labels=regression does not apply to folders of images.")
    inside = [path.parts[len(top.parts) :] for path in files]
    parts, spec = {}, (like or {}).get("inputs")
    for split, (depth, rows) in _splits(top, inside).items():
        folders = [inside[row][depth] if len(inside[row]) > depth + 1 else "" for row in rows]
        own = [files[row] for row in rows]
        if not request.unlabelled and like is None:
            if not any(folders) and split == "train":
                raise UsageError(
                    f"{own[0].parent} has images but no folders of classes. Put each class in a "
                    "folder of its own, or pass --label_column=none."
                )
            if not any(folders):
                notify(f"{own[0].parent} has no folders of classes, so it is not used.")
                continue
            if not all(folders):
                raise UsageError(
                    f"{own[folders.index('')]} is in no class's folder. Move or remove it."
                )
        names = ["/".join(inside[row]) for row in rows]
        parts[split] = part = _part(top, own, names, folders, request, spec)
        spec = spec or {"shape": part.inputs.shape[1:]}  # type: ignore[union-attr]
    return RawDataset(parts, {"format": "images"})


def _splits(top: Path, inside: list[tuple[str, ...]]) -> dict[str, tuple[int, list[int]]]:
    """Each split's files, training first, and how deep its class folders lie."""
    tops = {parts[0] if len(parts) > 1 else "" for parts in inside}
    splits = {name: naming.split_of(name) for name in tops}
    nested = any(len(parts) > 2 for parts in inside)
    # Classes may be called `train` and `truck`, so the names alone do not make splits.
    if "train" not in splits.values() or not (nested or None not in splits.values()):
        return {"train": (0, list(range(len(inside))))}
    if None in splits.values() or len(set(splits.values())) < len(splits):
        raise UsageError(
            f"{top} has {listed(sorted(name or 'loose images' for name in tops))}. Keep only "
            "train, validation and test there, or name the folders with --dataset and "
            "--test_dataset."
        )
    return {
        str(splits[name]): (1, [row for row, parts in enumerate(inside) if parts[0] == name])
        for name in sorted(tops, key=lambda name: (splits[name] != "train", name))
    }


def _part(
    top: Path,
    files: list[Path],
    names: list[str],
    folders: list[str],
    request: Request,
    spec: Layout | None,
) -> Part:
    def build(folder: Path) -> dict[str, Any]:
        seen: dict[str, Any] = {}
        with (
            ColumnWriter(folder) as writer,
            ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as pool,
            progress(None, "Checking images", total=len(files)) as bar,
        ):
            for start in range(0, len(files), 1024):
                some = files[start : start + 1024]
                for path, facts in zip(some, pool.map(_inspect, some), strict=True):
                    pictures.survey(seen, facts, str(path))
                writer.add_texts("names", names[start : start + 1024])
                bar.update(len(some))
        return {"columns": writer.written, "seen": seen}

    if bad := next((name for name in names if not name.isprintable() and _is_raw(name)), None):
        raise UsageError(f"{top}: the file name {bad!r} is not UTF-8. Rename it.")
    folder, entry = cached("images", files, os.path.abspath(top), build)
    column, root = open_columns(folder, entry["columns"])["names"], top.absolute()

    def where(row: int) -> str:
        return str(top / column[np.array([row])][0])

    def fetch(row: int) -> tuple[bytes, str]:
        path = root / column[np.array([row])][0]
        try:
            return path.read_bytes(), str(path)
        except OSError as error:
            raise UsageError(f"{path} can no longer be read: {error.strerror}.") from None

    inputs = pictures.Pictures(len(files), pictures.shape_for(entry["seen"], request, spec), fetch)
    if request.unlabelled or not all(folders):
        return Part(inputs, None, where, names=column)
    words = sorted(set(folders), key=labels.natural)
    codes = {word: code for code, word in enumerate(words)}
    return Part(inputs, np.array([codes[name] for name in folders]), where, words, column)


def _inspect(path: Path) -> tuple[int, int, bool]:
    return pictures.inspect(path.read_bytes(), str(path))


def _is_raw(name: str) -> bool:
    return any("\udc80" <= letter <= "\udcff" for letter in name)
