"""Tables: delimited text, Parquet, JSON Lines, Excel workbooks, and Arrow data in memory.

A part's inputs are the table's own values: a matrix, a column of text, or a dict by column name.
Where they are to become features, they are a dict of the matrix `numbers` and a `text:NAME` for
each other column, and the layout has `as_features`. `input/table_features.py` does the rest.
"""

import bisect
import itertools
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from trainer.base.errors import UsageError

from . import formats, labels, naming, packed
from .assemble import describe
from .cache import cached
from .column_files import open_columns
from .columns import Column, Mapped
from .parts import RawDataset, RawSplit
from .request import Layout, Request, notify

_ARGS = ("inputs", "dtype", "decimal", "categories", "dates", "unlabelled", "classes", *labels.ARGS)
_OWN_ARGS = {
    "delimited": ("separator", "encoding", "header", "quotes"),
    "JSON Lines": ("encoding",),
    "Excel": ("sheet", "header"),
    "Parquet": (),
}
Scanned = tuple[dict[str, Column], dict[str, Any]]  # The columns, and what `table_scan` found.


def read(files: Sequence[Path], request: Request, like: Layout | None) -> RawDataset:
    kinds = {path: formats.of_table(path, packed.head(path, 512)) for path in files}
    if set(kinds.values()) == {"Parquet"}:
        from . import nested_parquet

        if nested_parquet.is_asked_for(files[0], request, like):
            return nested_parquet.read(files, request, like)
    own = [key for kind in kinds.values() for key in _OWN_ARGS[kind or "delimited"]]
    request.accept(
        "a table", ("input_columns", "label_column"), (*_ARGS, *own, "splits", "partitions")
    )

    def scan(paths: Sequence[Path], like: Layout | None) -> Scanned:
        def build(folder: Path) -> dict[str, Any]:
            from . import table_formats, table_scan

            def opened(path: Path, like: Layout | None) -> table_formats.Opened:
                return table_formats.of_file(path, kinds[path], request, like, folder / "copy")

            entry = table_scan.scan(paths, opened, request, like, folder)
            (folder / "copy").unlink(missing_ok=True)
            return entry

        flags = [paths, request.input_columns, request.label_column, dict(request.dataset_args)]
        flags.append(dict(request.recorded_args))
        options = [*flags, request.table_inputs, like, _of_partitions(paths, request)]
        folder, entry = cached("columns", paths, options, build)
        return open_columns(folder, entry["columns"]), entry

    return _dataset(naming.by_split(files, request.splits_by_name), scan, request, like)


def _of_partitions(paths: Sequence[Path], request: Request) -> Any:
    """What decides which folders are columns. Other tables share one entry among all runs."""
    is_partitioned = any("=" in path.parent.name for path in paths)
    return request.dataset if is_partitioned else None


def from_arrow(
    tables: Mapping[str, Any], name: str, request: Request, like: Layout | None
) -> RawDataset:
    """Reads Arrow data as a CSV file with the same columns would be read.

    Args:
        tables: Under "train" and perhaps "validation" and "test", a `pyarrow.Table`, or an iterable
            of `pyarrow.RecordBatch` for data that should not be in memory at once. A column holds
            one number, bool, date, string or UTF-8 binary a row, and null where there is none.
        name: What messages call the data. They count its rows from 1.
        request: Chooses the columns, the labels and whether the inputs become features. A flag
            that tables have no use for is refused.
        like: None for training data, and else the layout of the training data.

    Returns:
        A data set whose layout has the format "table", so that `predict` takes any kind of table.
    """
    from . import table_formats, table_scan

    request.accept("a table", ("input_columns", "label_column"), _ARGS)

    def opened(split: str, _: Layout | None) -> table_formats.Opened:
        place = f"{name} ({split})" if len(tables) > 1 else name
        return table_formats.of_arrow(place, tables[split])

    def scan(split: str, like: Layout | None) -> Scanned:
        with tempfile.TemporaryDirectory() as folder:  # Its files stay open.
            entry = table_scan.scan([split], opened, request, like, Path(folder))
            return open_columns(Path(folder), entry["columns"]), entry

    return _dataset({split: split for split in tables}, scan, request, like)


def _dataset(
    sources: Mapping[str, Any], scan: Callable[..., Scanned], request: Request, like: Layout | None
) -> RawDataset:
    scanned: dict[str, Scanned] = {}
    layout: Layout = {}
    for split in sorted(sources, key=lambda split: split != "train"):
        _, entry = scanned[split] = scan(sources[split], layout or None if like is None else like)
        layout = layout or entry["layout"]
        for note in entry["notes"]:
            notify(note)
    gap = next((entry["gap"] for _, entry in scanned.values() if entry["gap"]), None)
    if gap and not layout["as_features"]:
        if like is not None or request.table_inputs == "raw":
            raise UsageError(f"{gap}. Fill it in, or train with --table_inputs=features.")
        layout["as_features"] = True
    if not layout["as_features"] and "dates" in request.dataset_args:
        raise UsageError("--dataset_args=dates is for --table_inputs=features. Add that.")
    args = request.dataset_args
    layout["feature_args"] = {"categories": request.names("categories")} | (
        {"dates": request.choice("dates", ("dmy", "mdy"))} if "dates" in args else {}
    )
    parts = {split: _part(*one, layout) for split, one in scanned.items()}
    parts = labels.without_withheld(parts) if like is None else parts
    return RawDataset(parts, layout | {"inputs": describe(next(iter(parts.values())).inputs)})


def _part(columns: dict[str, Column], entry: dict[str, Any], layout: Layout) -> RawSplit:
    def numbers(which: Any) -> Column:
        return Mapped(columns["numbers"], lambda rows: rows[:, which].astype(layout["number_type"]))

    def where(row: int) -> str:
        place = entry["places"][bisect.bisect(entry["ends"], row)]
        return f"{place} {columns['line'][np.array([row])][0]:,}"

    names = entry["inputs"]
    texts = {name: columns[f"text:{name}"] for name in names if f"text:{name}" in columns}
    inputs: Any
    if layout["as_features"]:
        inputs = {f"text:{name}": column for name, column in texts.items()}
        inputs |= {"numbers": columns["numbers"]} if "numbers" in columns else {}
    elif texts:
        order = itertools.count()
        inputs = {name: texts[name] if name in texts else numbers([next(order)]) for name in names}
        inputs = inputs if len(names) > 1 else inputs[names[0]]
    else:
        inputs = numbers(slice(None))
    targets = {name: columns[f"label:{order}"] for order, name in enumerate(entry["words"])}
    if len(targets) > 1:
        return RawSplit(inputs, targets, where, entry["words"])
    return RawSplit(inputs, next(iter(targets.values()), None), where, *entry["words"].values())
