"""Opens a table of any format as its head and a stream of its rows."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from trainer.base.errors import UsageError

from . import packed, partitions, table_dialect, table_header, table_rows, text_files, workbooks
from .request import Layout, Request
from .table_header import Head
from .table_rows import SAMPLE_ROWS, Batch, Row, batch_rows

_SAMPLE_CELLS = 1 << 17
_JSON_NAN = re.compile(rb'((?<!\\)": ?)NaN(?=[,}])')  # Python writes it, though JSON has none.
# In a delimited file's batches, a row that is short ends with nulls.
Opened = tuple[Head, Iterable[Batch]]


def of_file(
    path: Path, kind: str | None, request: Request, like: Layout | None, copy: Path
) -> Opened:
    """`kind` is None for delimited text, which is written to `copy`, as a workbook's sheet is."""
    name = str(path)
    if kind == "Parquet":
        return of_arrow(name, partitions.added(_parquet(path), path, request))
    if kind == "JSON Lines":
        return of_arrow(name, partitions.added(_flat(_json_lines(path, request)), path, request))
    notes = []
    if kind == "Excel":
        sheet, blocks = workbooks.sheet_as_csv(path, request)
        table = table_rows.copied(f"{name}, sheet {sheet}", blocks, copy, ",", "csv")
    else:
        encoding = text_files.encoding_of(path, request.dataset_args.get("encoding"))
        if not encoding.startswith("utf") and "encoding" not in request.dataset_args:
            notes.append(f"it is not UTF-8, and is read as {encoding}")
        table = table_dialect.opened(path, encoding, request, copy)
        if like and _is_bare_text(path, table, request, like):
            table = replace(table, separator=table_rows.NONE, width=1, spaced=False)
    sample, batches = _with_sample(table.batches())
    head = table_header.find(table.name, sample, request, like)
    names = [cell.strip() for cell in head.header[1]] if head.header else []
    partitions.refuse(path, names, request)
    return replace(head, separator=table.separator, notes=head.notes + notes), batches


def _with_sample(batches: Iterator[Batch]) -> tuple[list[Row], Iterator[Batch]]:
    """The first rows that are not empty, which show the header and the types; and every batch."""
    read, sample = [], list[Row]()
    for batch in batches:
        read.append(batch)
        wanted = min(SAMPLE_ROWS, max(_SAMPLE_CELLS // len(batch[1]), 30))
        for start in range(0, len(batch[0]), wanted):
            rows = cells_of(batch, slice(start, start + wanted))
            sample += (row for row in rows if "".join(row[1]).strip())
            if len(sample) >= wanted:
                return sample[:wanted], chain(read, batches)
    return sample, iter(read)


def cells_of(batch: Batch, which: slice) -> list[Row]:
    """Some rows of a delimited file, each with as many cells as it has there."""
    columns = (column[which].to_pylist() for column in batch[1])
    rows = zip(batch[0][which].tolist(), *columns, strict=True)
    return [(line, [cell for cell in cells if cell is not None]) for line, *cells in rows]


def of_arrow(name: str, source: Any) -> Opened:
    """`source` is an Arrow table, or an iterable of record batches."""
    source = _flat(source) if isinstance(source, pa.Table) else source

    def batches() -> Iterator[Batch]:
        done = 0
        try:
            for batch in filter(len, source):
                names[:] = batch.schema.names
                yield np.arange(done + 1, done + len(batch) + 1), batch.columns
                done += len(batch)
        except (pa.ArrowException, OSError) as error:
            raise UsageError(f"{name} cannot be read ({error}). Correct the file.") from None

    names: list[str] = []
    if (first := next(every := batches(), None)) is None or not names:
        raise UsageError(f"{name} has no rows. Check where it comes from.")
    body, types = _rows_of(first, SAMPLE_ROWS), [str(column.type) for column in first[1]]
    return Head(name, (0, names), body, len(names), len(names), types=types), chain([first], every)


def _rows_of(batch: Batch, count: int) -> list[Row]:
    """The first rows of a batch, as a delimited file would have them."""

    def written(value: Any) -> str:
        if isinstance(value, bytes):
            return value.decode(errors="replace")
        return "" if value is None else str(value)

    lines, columns = batch
    rows = zip(lines.tolist(), *(column[:count].to_pylist() for column in columns), strict=False)
    return [(line, [*map(written, values)]) for line, *values in rows]


def of_frame(frame: Any) -> Any:
    """A pandas DataFrame less its index, or another library's table, as an Arrow table."""
    if not hasattr(frame, "iloc"):
        return pa.table(frame)
    columns = []
    for _, column in frame.items():
        try:
            columns.append(pa.array(column))
        except pa.ArrowException:  # Numbers and words together, as in a file.
            columns.append(pa.array(column.astype("string")))
    return pa.table(columns, names=[str(name) for name in frame.columns])


def _is_bare_text(path: Path, table: table_rows.Delimited, request: Request, like: Layout) -> bool:
    """Whether new data for a model of text is a text a line, with its commas and quotes."""
    if like.get("inputs") != {"shape": [], "dtype": "text"} or "separator" in request.dataset_args:
        return False
    if {".csv", ".tsv"} & {suffix.lower() for suffix in path.suffixes}:
        return False
    with table.path.open(encoding="utf-8") as file:
        lines = [line.strip("\0\n") for line in islice(file, SAMPLE_ROWS)]
    rows = [line.split(table.separator) for line in lines if line.strip()]
    cut = [{cell.strip(' "') for cell in cells} for cells in rows if len(cells) > 1]
    names = {*request.input_columns, *like.get("columns", ())} if like.get("header") else set()
    labelled = sum(not cells.isdisjoint(like.get("class_names", ())) for cells in cut)
    tabbed = table.separator == "\t" and len(cut) == len(rows)
    return not (tabbed or 2 * labelled > len(rows) or any(names & cells for cells in cut[:30]))


def _parquet(path: Path) -> Iterator[Any]:
    import pyarrow.parquet

    with pyarrow.parquet.ParquetFile(packed.plain(path)) as file:
        schema = file.schema_arrow
        names = [name for name in schema.names if not name.startswith("__index_level_")]
        yield from file.iter_batches(batch_rows(len(names)), columns=names)


def _json_lines(path: Path, request: Request) -> Any:
    import pyarrow.json

    encoding = text_files.encoding_of(path, request.dataset_args.get("encoding"))
    text = pa.BufferOutputStream()
    for _, block in text_files.blocks(path, encoding):
        text.write(_JSON_NAN.sub(rb"\1null", block) if b"NaN" in block else block)
    options = pyarrow.json.ReadOptions(block_size=2 * text_files.MAX_LINE)
    try:
        return pyarrow.json.read_json(pa.BufferReader(text.getvalue()), options)
    except pa.ArrowException as error:
        raise UsageError(
            f"{path} is not JSON Lines ({error}). Write one object a line, with one type for each "
            "key, and null for a gap."
        ) from None


def _flat(table: Any) -> list[Any]:
    """Its batches, with a column for each field of a struct."""
    while any(pa.types.is_struct(kind) for kind in table.schema.types):
        table = table.flatten()
    return table.combine_chunks().to_batches(batch_rows(table.num_columns))
