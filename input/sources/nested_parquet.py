"""Parquet whose inputs are pictures or lists of numbers, as the Hugging Face Hub has them."""

import bisect
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from trainer.base.errors import UsageError

from .. import sequences
from . import (
    feature_choice,
    formats,
    labels,
    naming,
    packed,
    partitions,
    picture_columns,
    pictures,
    ragged,
)
from .cache import cached, progress
from .column_files import ColumnWriter, open_columns
from .columns import Column, OpenFile
from .parts import RawDataset, RawSplit
from .picture_columns import Decoding, Pictures
from .request import Layout, Request
from .table_header import TEXT_NAMES

_FORMAT, _PICTURES = "nested Parquet", "pictures"
_ROWS_A_BATCH = 256


def is_asked_for(path: Path, request: Request, like: Layout | None) -> bool:
    """A file with a column of text is a table, unless --input_columns names a nested one."""
    if like:
        return like.get("format") == _FORMAT
    types = _types(_opened(path))
    if wanted := {*map(naming.key, request.input_columns)}:
        return any(_is_nested(types[name]) for name in types if naming.key(name) in wanted)
    has_text = any(naming.key(name) in tier for name in types for tier in TEXT_NAMES)
    return not has_text and any(map(_is_nested, types.values()))


def read(files: Sequence[Path], request: Request, like: Layout | None) -> RawDataset:
    first = _opened(files[0])
    types = _types(first)
    if not (like or request.input_columns or any(map(_is_picture, types.values()))):
        formats.refuse_conversations(files[0], types.values())
    inputs, label = feature_choice.choose(
        types, lambda name: _is_picture(types[name]), files[0], request, like
    )
    pictured = any(_is_picture(types[name]) for name in inputs)
    if not (pictured or like or request.input_columns):
        partitions.refuse(files[0], [*types], request)
    request.accept(
        f"the columns of {files[0]}",
        ("input_columns", "label_column", *["image_size"] * pictured),
        (*labels.ARGS, *picture_columns.ARGS * pictured, "splits", "partitions"),
    )
    groups, decoding = naming.by_split(files, request.splits_by_name), Decoding(request, like)
    parts, varying, longest = {}, set[str](), max(request.length_buckets, default=0)
    for split in sorted(groups, key=lambda split: split != "train"):
        rows = _Rows(groups[split], [*inputs, *filter(None, [label])], longest)
        columns = {name: rows.column(name, decoding, len(inputs) == 1) for name in inputs}
        targets = rows.column(label, decoding, False) if label else None
        parts[split] = RawSplit(columns if inputs[1:] else columns[inputs[0]], targets, rows.where)
        varying |= {
            sequences.name_of("labels", None)
            if name == label
            else sequences.name_of("inputs", name if inputs[1:] else None)
            for name in rows.varying
        }
    layout = {"format": _FORMAT, "columns": inputs, "label": label} | decoding.layout
    stated = json.loads((first.schema_arrow.metadata or {}).get(b"huggingface", "{}"))
    names = stated.get("info", {}).get("features", {}).get(label, {}).get("names", ())
    raw = RawDataset(parts if like else labels.without_withheld(parts), layout, tuple(names))
    return ragged.alike(raw, longest, varying) if longest else raw


class _Rows:
    """These columns of some files, in the cache. Lists may vary in length up to `longest`."""

    def __init__(self, files: Sequence[Path], names: list[str], longest: int) -> None:
        self._files, self._names, self._longest = files, names, longest
        self._ends = np.cumsum([_opened(path).metadata.num_rows for path in files]).tolist()
        self._folder, self._entry = cached("nested", files, [names, longest], self._scan)
        self._columns = open_columns(self._folder, self._entry["columns"])
        self.varying: list[str] = self._entry["varying"]

    def where(self, row: int) -> str:
        file = bisect.bisect(self._ends, row)
        return f"{self._files[file]}, row {row - [0, *self._ends][file] + 1:,}"

    def column(self, name: str, decoding: Decoding, is_only: bool) -> Column:
        if name not in self._entry["seen"]:
            return self._columns[name]
        stored, places = OpenFile(self._folder / _PICTURES), self._columns[name]

        def fetch(row: int) -> tuple[bytes, str]:
            return stored.read(*places[np.array([row])][0].tolist()), self.where(row)

        how = decoding.of("" if is_only else name, self._entry["seen"][name])
        return Pictures(self._ends[-1], fetch, how)

    def _scan(self, folder: Path) -> dict[str, Any]:
        lengths: dict[str, set[int]] = {}
        for _, name, cells in self._cells():
            if _is_list(cells.type):
                lengths.setdefault(name, set()).update(pc.list_value_length(cells).to_pylist())
        varying = [name for name, found in lengths.items() if len(found) > 1]
        for name in varying:
            if not self._longest:
                raise UsageError(
                    f"{self._files[0]}: the lists of {name} have {min(lengths[name]):,} to "
                    f"{max(lengths[name]):,} items. Pass --length_buckets, to pad them with zeros."
                )
            if max(lengths[name]) > self._longest:
                raise sequences.too_long(f"A list of {name}", max(lengths[name]), self._longest)
        seen: dict[str, pictures.Survey] = {}
        with ColumnWriter(folder) as writer, (folder / _PICTURES).open("wb") as stored:
            for start, name, cells in progress(self._cells(), "Reading", unit=" blocks"):
                if _is_picture(cells.type):
                    for row, data in enumerate(cells.field("bytes").to_pylist(), start):
                        found = pictures.survey(data or b"", self.where(row))
                        pictures.extend(seen.setdefault(name, {}), found)
                        writer.add_rows(name, np.array([[stored.tell(), stored.write(data)]]))
                elif pa.types.is_string(cells.type) or pa.types.is_large_string(cells.type):
                    writer.add_texts(name, cells.cast(pa.string()))
                else:
                    writer.add_rows(name, self._numbers(start, name, cells, lengths.get(name)))
        return {"columns": writer.written, "seen": seen, "varying": varying}

    def _numbers(self, start: int, name: str, cells: Any, lengths: set[int] | None) -> np.ndarray:
        flat = (cells.flatten() if lengths else cells).to_numpy(zero_copy_only=False)
        if flat.dtype.kind not in "biuf" or not np.isfinite(flat).all():
            raise UsageError(
                f"{self.where(start)} or one of the next {len(cells):,}: {name} is not a picture, "
                "a text, a finite number or a flat list of those numbers. Correct it, or name "
                "other columns with --input_columns."
            )
        if not lengths:
            return flat
        rows = np.zeros((len(cells), max(lengths)), flat.dtype)
        rows[np.arange(max(lengths)) < pc.list_value_length(cells).to_numpy()[:, None]] = flat
        return rows

    def _cells(self) -> Iterator[tuple[int, str, Any]]:
        """Each batch's first row, with the name and the cells of each column in turn."""
        start, first = 0, _types(_opened(self._files[0]))
        for path in self._files:
            types = _types(file := _opened(path))
            if other := [n for n in self._names if n not in types or types[n] != first[n]]:
                raise UsageError(f"{path} has no {other[0]} like the other files. Make them alike.")
            for batch in file.iter_batches(_ROWS_A_BATCH, columns=self._names):
                for name in self._names:
                    if batch[name].null_count:
                        place = self.where(start + pc.index(batch[name].is_null(), True).as_py())
                        raise UsageError(f"{place}: {name} is null. Fill it in, or remove the row.")
                    yield start, name, batch[name]
                start += len(batch)


def _opened(path: Path) -> Any:
    try:
        return pq.ParquetFile(packed.plain(path))
    except (pa.ArrowException, OSError) as error:
        raise UsageError(f"{path} cannot be read ({error}). Correct the file.") from None


def _types(file: Any) -> dict[str, Any]:
    return {f.name: f.type for f in file.schema_arrow if not f.name.startswith("__index_level_")}


def _is_nested(kind: Any) -> bool:
    return _is_picture(kind) or _is_list(kind)


def _is_picture(kind: Any) -> bool:
    return pa.types.is_struct(kind) and kind.get_field_index("bytes") >= 0


def _is_list(kind: Any) -> bool:
    return isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType)
