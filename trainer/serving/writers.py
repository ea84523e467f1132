"""Writes predictions as CSV, JSON lines or .npz. Nothing here needs TensorFlow."""

import csv
import io
import zipfile
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TextIO

import numpy as np

from trainer.base import files
from trainer.base.spreadsheets import inert
from trainer.serving.names import PROBABILITIES

Columns = dict[str, np.ndarray]  # one batch, with a row an example. Text is an object array.
SUFFIXES = (".csv", ".jsonl", ".npz")


def to_file(path: Path, batches: Iterable[Columns], class_names: Sequence[str]) -> None:
    suffix = path.suffix.lower()
    with files.replacing(path) as file:
        if suffix == ".npz":
            parts = list(batches)
            with zipfile.ZipFile(file, "w") as archive:
                for name in parts[0]:
                    whole = np.concatenate([part[name] for part in parts])
                    with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                        np.save(member, whole.astype(str) if whole.dtype == object else whole)
            return
        # A file's name need not be valid Unicode.
        text = io.TextIOWrapper(file, "utf-8", "backslashreplace", newline="", write_through=True)
        if suffix == ".csv":
            as_csv(text, batches, class_names)
        else:
            _as_json_lines(text, batches)
        text.detach()


def as_csv(stream: TextIO, batches: Iterable[Columns], class_names: Sequence[str]) -> None:
    writer = csv.writer(stream, lineterminator="\n")
    # Before Python 3.13, a lone carriage return is quoted only if it is part of the terminator.
    careful = csv.writer(stream, lineterminator="\n", quoting=csv.QUOTE_ALL)
    for number, batch in enumerate(batches):
        if number == 0:
            writer.writerow(
                inert(heading)
                for name, values in batch.items()
                for heading in _headings(
                    name, values[0].size if values.ndim > 1 else 1, class_names
                )
            )
        for row in np.hstack([_cells(values) for values in batch.values()]).tolist():
            (careful if "\r" in "".join(row) else writer).writerow(row)


def _as_json_lines(stream: TextIO, batches: Iterable[Columns]) -> None:
    for batch in batches:
        for row in zip(*batch.values(), strict=True):
            stream.write(files.to_json(dict(zip(batch, row, strict=True))) + "\n")


def _headings(name: str, width: int, class_names: Sequence[str]) -> list[str]:
    if name == PROBABILITIES and 1 < len(class_names) <= width:
        return [f"probability:{c}" for c in (*class_names, *range(len(class_names), width))]
    return [name] if width == 1 else [f"{name}:{index}" for index in range(width)]


def _cells(values: np.ndarray) -> np.ndarray:
    """Numbers get the fewest digits that read back as the same value."""
    flat = values.reshape(len(values), -1)
    if flat.dtype == object:
        return np.frompyfunc(inert, 1, 1)(flat)
    return flat.astype(str).astype(object)
