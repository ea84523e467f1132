"""Folders of images: one a class, perhaps under train/, validation/ and test/."""

import os
import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from trainer.base.errors import UsageError

from . import labels, naming, picture_columns, pictures
from .cache import cached, progress
from .parts import RawDataset, RawSplit
from .picture_columns import Decoding, Pictures
from .request import Layout, Request, listed, notify

Inside = list[tuple[str, ...]]  # The parts of each file's path below the top folder.


def read(top: Path, files: Sequence[Path], request: Request, like: Layout | None) -> RawDataset:
    """Reads `files`, which lie under `top`."""
    request.accept("images", ("image_size",), (*picture_columns.ARGS, "labels", "splits"))
    if request.choice("labels", ("classes", "regression")) == "regression":
        raise UsageError("--dataset_args: labels=regression does not apply to folders of images.")
    inside = [path.parts[len(top.parts) :] for path in files]
    parts, decoding = {}, Decoding(request, like)
    for split, classes in splits_and_classes(top, inside, request).items():
        names, folders = ["/".join(inside[row]) for row in classes], [*classes.values()]
        if not request.unlabelled and like is None and not all(folders):
            loose = top / names[folders.index("")]
            if any(folders):
                raise UsageError(f"{loose} is in no class's folder. Move or remove it.")
            if split == "train":
                raise UsageError(
                    f"{loose.parent} has images but no folders of classes. Put each class in a "
                    "folder of its own, or pass --label_column=none."
                )
            notify(f"{loose.parent} has no folders of classes, so it is not used.")
            continue
        parts[split] = _part(top, names, [] if request.unlabelled else folders, decoding)
    return RawDataset(parts, {"format": "images", **decoding.layout})


def splits_and_classes(top: Path, inside: Inside, request: Request) -> dict[str, dict[int, str]]:
    """For each split, training first, the class of each file by its row, or "" if it has none."""
    folders = [parts[:-1] for parts in inside]
    depth, splits = _level_of_splits(top, folders, request) if request.splits_by_name else (0, {})
    # An archive of train/ is often unpacked into another train/.
    doubled = set(splits) - {own[0] for own in folders if splits and own[1:-1][:1] != own[:1]}
    found: dict[str, dict[int, str]] = {"train": {}}
    for row, own in enumerate(folders):
        split = splits[own[depth]] if splits else "train"
        if splits and depth == 0:
            own = own[2:] if own[0] in doubled else own[1:]
        found.setdefault(str(split), {})[row] = own[0] if own else ""
    return {split: classes for split, classes in found.items() if classes}


def _level_of_splits(
    top: Path, folders: Inside, request: Request
) -> tuple[int, dict[str, str | None]]:
    """Which folder of a path names its split, as in train/cat or cat/train, and what each names."""
    tops, seconds = ({"".join(own[depth : depth + 1]) for own in folders} for depth in (0, 1))
    is_nested, are_classes = seconds != {""}, request.choice("labels", ("classes",))
    for depth, names in enumerate((tops, seconds)):
        splits = naming.splits_of(names)
        named = set(splits.values()) - {None}
        is_whole = len(named) == len(names)
        if not is_nested:  # Classes may be called `train` and `truck`.
            return 0, splits if is_whole and "train" in named and not are_classes else {}
        if is_whole and ("train" in named or len(named) > 1):
            return depth, splits
        is_unclear = len(named) > 1 or (
            depth == 0 and named and ("train" in named or _shared(folders))
        )
        if is_unclear and not are_classes:
            raise UsageError(
                f"{top} has {listed(sorted(name or 'loose images' for name in names))}. Keep only "
                "train, validation and test there, or name the folders with --dataset and "
                "--test_dataset. If there are no splits, pass --dataset_args=labels=classes."
            )
    if len(tops) > 1 and (shared := _shared(folders)) and not (request.unlabelled or are_classes):
        raise UsageError(
            f"{top} has {listed(sorted(tops))}, and each of those has {listed(shared)} in it. If "
            "the outer folders are the classes, pass --dataset_args=labels=classes. If the inner "
            "ones are, name the outer with --dataset and --test_dataset."
        )
    return 0, {}


def _shared(folders: Inside) -> list[str]:
    """The names of the folders that every top folder has."""
    inner: dict[tuple[str, ...], set[str]] = {}
    for own in set(folders):
        inner.setdefault(own[:1], set()).update(own[1:2])
    return sorted(set.intersection(*inner.values()))


def _part(top: Path, names: list[str], folders: list[str], decoding: Decoding) -> RawSplit:
    root = top.absolute()

    def fetch(row: int) -> tuple[bytes, str]:
        try:
            return (root / names[row]).read_bytes(), where(row)
        except OSError as error:
            raise UsageError(f"{where(row)} cannot be read: {error.strerror}.") from None

    def where(row: int) -> str:
        return str(top / names[row])

    def build(_: Path) -> pictures.Survey:
        seen: pictures.Survey = {}
        with (
            ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as pool,
            progress(None, "Checking images", total=len(names)) as bar,
        ):
            for start in range(0, len(names), 1024):
                rows = range(start, min(start + 1024, len(names)))
                for one in pool.map(lambda row: pictures.survey(*fetch(row)), rows):
                    pictures.extend(seen, one)
                bar.update(len(rows))
        return seen

    if bad := next((name for name in names if re.search("[\udc80-\udcff]", name)), None):
        raise UsageError(f"{top}: the file name {bad!r} is not UTF-8. Rename it.")
    seen = cached("images", [top / name for name in names], str(root), build)[1]
    inputs, column = Pictures(len(names), fetch, decoding.of("", seen)), np.array(names, object)
    if not folders or not all(folders):
        return RawSplit(inputs, None, where, names=column)
    words = sorted(set(folders), key=labels.natural)
    codes = {word: code for code, word in enumerate(words)}
    return RawSplit(inputs, np.array([codes[name] for name in folders]), where, words, column)
