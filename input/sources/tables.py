"""CSV and TSV files, of text or of numbers."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from trainer.base.errors import UsageError

from . import labels, naming, table_columns, table_header, table_rows
from .assemble import describe
from .cache import cached
from .column_files import ColumnWriter, open_columns
from .columns import Column, Joined, whole
from .parts import Part, RawDataset
from .request import Layout, Request, listed, notify
from .table_scan import Scan

_ARGS = ("separator", "encoding", "header", "quotes", "decimal", "inputs", "dtype", *labels.ARGS)
_YES, _NO = ("true", "yes", "1"), ("false", "no", "0")


def read(files: Sequence[Path], request: Request, like: Layout | None) -> RawDataset:
    request.accept("a table", ("input_columns", "label_column"), _ARGS)
    groups, parts = naming.by_split(files), {}
    layout: Layout = {}
    for split in sorted(groups, key=lambda split: split != "train"):
        pieces = []
        for path in groups[split]:
            piece, own = _read_file(path, request, like if like is not None else layout or None)
            layout = layout or own
            pieces.append(piece)
        parts[split] = _joined(pieces)
    return RawDataset(parts, layout)


def _read_file(path: Path, request: Request, like: Layout | None) -> tuple[Part, Layout]:
    flags = [str(path), request.input_columns, request.label_column, dict(request.dataset_args)]
    folder, entry = cached(
        "table", [path], [flags, like], lambda to: _scan(path, request, like, to)
    )
    for note in entry["notes"]:
        notify(f"{path}: {note}.")
    columns, layout = open_columns(folder, entry["columns"]), entry["layout"]
    inputs: Any = columns.get("numbers")
    if inputs is None:
        trained = (like or {}).get("columns", ())
        names = trained if len(trained) == len(layout["columns"]) else layout["columns"]
        inputs = {name: columns[str(order)] for order, name in enumerate(names)}
        inputs = inputs if len(inputs) > 1 else columns["0"]

    def where(row: int) -> str:
        return f"{path}, line {columns['line'][np.array([row])][0]:,}"

    part = Part(inputs, columns.get("label"), where, entry["words"])
    return part, {**layout, "inputs": describe(inputs)}


def _scan(path: Path, request: Request, like: Layout | None, folder: Path) -> dict[str, Any]:
    dialect = table_rows.sniff(path, request)
    if like and _is_bare_text(path, dialect, request, like):
        dialect = replace(dialect, separator=table_rows.NONE)
    asked = request.choice("header", (*_YES, *_NO))
    expected = [*request.input_columns, *(like or {}).get("names", ())]
    expected += [request.label_column] if request.label_column and not request.unlabelled else []
    sample = table_rows.sample(path, dialect)
    header = None if asked is None else asked in _YES
    head = table_header.find(path, sample, header, expected, lenient=like is not None)
    columns = table_columns.choose(path, head, request, like)
    scan = Scan(path, dialect, head, columns, request, like)
    with ColumnWriter(folder) as writer:
        scan.write(writer)
    inputs = [columns.names[i] for i in columns.inputs]
    label = None if columns.label is None else columns.names[columns.label]
    notes = []
    if like is None:
        unused = [name for name in columns.names if name not in {label, *inputs}]
        rest = f"; not used: {listed(unused)}" if unused else ""
        kind = f"header on line {head.header[0]}" if head.header else "no header"
        notes.append(f"{kind}; inputs: {listed(inputs)}; label: {label or 'none'}{rest}")
    elif head.header and not like.get("header"):
        notes.append(f"header on line {head.header[0]}; inputs: {listed(inputs)}")
    if dialect.encoding == "cp1252" and "encoding" not in request.dataset_args:
        notes.append("it is not UTF-8, and is read as Windows-1252 (Latin-1)")
    if head.titles:
        notes.append(
            f"the text above line {(head.header or head.body[0])[0]} is skipped as a title"
        )
    if scan.spilled:
        notes.append(
            f"{len(scan.spilled):,} rows run on into unnamed columns, and are joined again "
            f"(lines {listed(scan.spilled, 3)})"
        )
    if scan.repeated_headers:
        notes.append(f"repeats of the header are skipped ({scan.repeated_headers:,})")
    layout = {
        "format": "table",
        "header": head.header is not None,
        "names": columns.names,
        "columns": inputs,
        "label": label,
        "label_words": scan.words is not None,
        "number_type": scan.dtype,
    }
    words = None if scan.words is None else list(scan.words)
    return {"columns": writer.written, "layout": layout, "words": words, "notes": notes}


def _is_bare_text(path: Path, dialect: table_rows.Dialect, request: Request, like: Layout) -> bool:
    """Whether new data for a model of text is a text a line, with its commas and quotes."""
    if like.get("inputs") != {"shape": [], "dtype": "text"} or "separator" in request.dataset_args:
        return False
    if {".csv", ".tsv"} & {suffix.lower() for suffix in path.suffixes}:
        return False
    rows = [cells for _, cells in table_rows.sample(path, replace(dialect, quotes="plain"))]
    cut = [{cell.strip(' "') for cell in cells} for cells in rows if len(cells) > 1]
    names = {*request.input_columns, *like.get("columns", ())} if like.get("header") else set()
    labelled = sum(not cells.isdisjoint(like.get("class_names", ())) for cells in cut)
    tabbed = dialect.separator == "\t" and len(cut) == len(rows)
    return not (tabbed or 2 * labelled > len(rows) or any(names & cells for cells in cut[:30]))


def _joined(parts: list[Part]) -> Part:
    if len(parts) == 1:
        return parts[0]
    first = parts[0]
    for part in parts:
        alike = (part.labels is None, part.words is None) == (
            first.labels is None,
            first.words is None,
        )
        if not alike or describe(part.inputs) != describe(first.inputs):
            raise UsageError(
                f"{part.where(0)}: the columns are not of the same kinds as in {first.where(0)}. "
                "Narrow the pattern, or make the files alike."
            )
    every: list[Any] = [part.inputs for part in parts]
    if isinstance(first.inputs, dict):
        inputs: Any = {name: Joined([one[name] for one in every]) for name in first.inputs}
        rows = next(iter(inputs.values()))
    else:
        inputs = rows = Joined(every)
    codes: dict[str, int] = {}
    targets: list[Column] = []
    for part in parts:
        if part.labels is not None:
            own = np.array([codes.setdefault(word, len(codes)) for word in part.words or ()])
            targets.append(own[whole(part.labels)] if part.words else part.labels)

    def where(row: int) -> str:
        file, own_row = rows.locate(row)
        return parts[file].where(own_row)

    return Part(inputs, Joined(targets) if targets else None, where, list(codes) or None)
