"""Has DuckDB cut a delimited file into cells.

DuckDB reads a copy in UTF-8. It tells no line numbers, and ends without an error at a quote that is
never closed, so every line of the copy is accounted for here.
"""

import glob
import itertools
import re
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

import duckdb
import numpy as np
import pyarrow.compute as pc

from trainer.base.errors import UsageError

from . import text_files
from .request import listed

SPACES, NONE = " ", ""
SAMPLE_ROWS = 1000
_FIRST_LINES, _FIRST_BYTES = 300, 1 << 18
_LEAST_BYTES, _BYTES_A_COLUMN, _BUFFERS = 16 << 20, 1 << 18, 4  # Of the memory that DuckDB needs.
_CELLS_A_BATCH, _LEAST_ROWS = 1 << 18, 256
_AHEAD = 4  # The blocks or batches that are read before they are needed.
# Each is the quote, and what escapes one inside a cell.
QUOTES = {"csv": ('"', '"'), "single": ("'", "'"), "plain": ("", ""), "backslash": ('"', "\\")}
_BLANK = "\0"  # No text has it. The copy has it on each empty line, which DuckDB would skip.
_READ = "from read_csv($path, auto_detect=false, header=false, null_padding=true, parallel=false"

Row = tuple[int, list[str]]  # The line that it starts on, and its cells.
Batch = tuple[np.ndarray, list[Any]]  # Each row's line, and an Arrow array for each column.
_Item = TypeVar("_Item")


@dataclass(frozen=True)
class Delimited:
    """A delimited file's copy, and how to cut it."""

    name: str  # What messages call it.
    path: Path
    lines: int
    longest: int  # The bytes of its longest block, which no line exceeds.
    has_quotes: bool
    separator: str = ","
    quotes: str = "csv"
    width: int = 1  # No row of the first lines has more cells.
    spaced: bool = False  # A space follows every separator.

    def batches(self) -> Iterator[Batch]:
        """Every row. One that has under `width` cells ends with nulls."""
        return _ahead(self._batches())

    def _batches(self) -> Iterator[Batch]:
        line = 1
        with self._database() as database:
            try:
                found = database.sql(f"{_READ}, {self._named})", params=self._options)
                for batch in found.to_arrow_reader(batch_rows(self.width)):
                    heights, columns = self._restored(batch.columns)
                    yield line + np.cumsum(heights) - heights, columns
                    line += int(heights.sum())
            except (duckdb.InvalidInputException, OSError) as error:
                raise self._flaw() or error from None
        if line <= self.lines:  # The last row may be the one, cut off at its quote.
            with self.path.open(encoding="utf-8") as file:
                last = next(itertools.islice(file, max(line - 2, 0), None))
            raise self._badly_quoted(max(line - last.count(self._options["quote"]) % 2, 1))

    def _database(self) -> Any:
        """It would keep as much of the file as its memory limit allows."""
        buffers = _BUFFERS * self._options["buffer_size"]
        return connection(memory_limit=f"{_LEAST_BYTES + _BYTES_A_COLUMN * self.width + buffers}B")

    @property
    def _options(self) -> dict[str, Any]:
        quote, escape = QUOTES[self.quotes if self.separator not in (SPACES, NONE) else "plain"]
        longest = max(self.longest, text_files.MAX_LINE if self.has_quotes else 0) + 2
        return {
            "path": glob.escape(str(self.path)),
            "delim": {SPACES: "\t", NONE: _BLANK * 2}.get(self.separator, self.separator),
            "quote": quote,
            "escape": escape,
            "comment": "",
            "hive_partitioning": False,
            "nullstr": _BLANK,
            "columns": dict.fromkeys(map(str, range(self.width)), "VARCHAR"),
            "max_line_size": longest,
            "buffer_size": longest,
        }

    @property
    def _named(self) -> str:
        return ", ".join(f"{name}=${name}" for name in self._options if name != "path")

    def _restored(self, columns: list[Any]) -> tuple[np.ndarray, list[Any]]:
        """The lines that each row takes, and the cells as they were written."""
        heights = np.ones(len(columns[0]), np.int64)
        for order, column in enumerate(columns):
            if self.has_quotes and _has_line_break(column):
                heights += pc.count_substring(column, "\n").fill_null(0).to_numpy()
                column = pc.replace_substring(column, _BLANK, "")
            columns[order] = pc.ascii_ltrim(column, " ") if self.spaced else column
        return heights, columns

    def _flaw(self) -> UsageError | None:
        """Reads the copy again, for the place of the first row that DuckDB cannot cut."""
        with self._database() as database:
            rejecting = (
                f"select count(*) {_READ}, {self._named}, store_rejects=true, rejects_limit=1)"
            )
            database.execute(rejecting, self._options).fetchall()
            found = "select line_byte_position, error_type, csv_line from reject_errors"
            if not (rejects := database.execute(found).fetchall()):
                return None
        place, kind, text = rejects[0]
        with self.path.open("rb") as file:
            sizes = itertools.accumulate(map(len, file))
            line = next(number for number, size in enumerate(sizes, 1) if size >= place)
        if kind != "TOO MANY COLUMNS":
            return self._badly_quoted(line)
        cells = text.strip("\n").split(self._options["delim"])
        return wrong_width(f"{self.name}, line {line:,}", cells, self.separator, None)

    def _badly_quoted(self, line: int) -> UsageError:
        return UsageError(
            f"{self.name}, line {line:,}: a quoted cell does not end where it should. Write a "
            'quote inside a cell as "". If quotes are ordinary text in this file, add '
            '--dataset_args=quotes=plain; if they are written \\", quotes=backslash.'
        )


def copied(
    name: str, blocks: Iterable[bytes], copy: Path, separator: str, quotes: str
) -> Delimited:
    """From blocks of whole lines in UTF-8."""
    table = Delimited(name, copy, 0, 0, False, separator, quotes)
    quote = QUOTES[quotes][0].encode()
    with copy.open("wb") as file:
        for block in _ahead(iter(blocks)):
            if separator == SPACES:
                rows = (line.removeprefix("# ").split() for line in block.decode().split("\n"))
                block = "\n".join(map("\t".join, rows)).encode()
            ends = np.flatnonzero(np.frombuffer(block, np.uint8) == ord("\n"))
            if ends[0] == 0 or (np.diff(ends) == 1).any():
                block = re.sub(rb"(?m)^(?=\n)", _BLANK.encode(), block)
            if not table.lines and separator != NONE:
                table = replace(table, width=_widest(block, table))
            file.write(block)
            table = replace(
                table,
                lines=table.lines + len(ends),
                longest=max(table.longest, len(block)),
                has_quotes=table.has_quotes or (bool(quote) and quote in block),
            )
    return table


def batch_rows(width: int) -> int:
    return max(_CELLS_A_BATCH // max(width, 1), _LEAST_ROWS)


def wrong_width(place: str, cells: list[str], separator: str, width: int | None) -> UsageError:
    """Without a `width`, the row is known only to be too long."""
    if width and len(cells) < width:
        remedy = "Complete or remove the line; a cell with a line break needs quotes."
    elif any(cell.startswith("'") for cell in cells):
        remedy = "If ' is the quote of this file, add --dataset_args=quotes=single."
    else:
        remedy = f"Put quotes around cells that contain {separator!r}."
    return UsageError(
        f"{place} has {len(cells)} cell{'' if len(cells) == 1 else 's'} "
        f"({listed([repr(cell[:24]) for cell in cells], 4)}), and the table has "
        f"{width or 'fewer'} columns. {remedy}"
    )


def connection(**config: Any) -> Any:
    return duckdb.connect(config={"threads": 1, "autoinstall_known_extensions": False, **config})


def start_of(block: bytes) -> list[str]:
    """The first lines that are not blank."""
    end = block.find(b"\n", _FIRST_BYTES) + 1 or len(block)
    lines = block[:end].splitlines(keepends=True)[:_FIRST_LINES]
    return [line.decode() for line in lines if line.strip()]


def _ahead(items: Iterator[_Item]) -> Iterator[_Item]:
    """Another thread makes the next few items while the caller works on this one."""
    with ThreadPoolExecutor(1, "table") as pool:
        coming = deque(pool.submit(next, items, None) for _ in range(_AHEAD))
        while (item := coming.popleft().result()) is not None:
            coming.append(pool.submit(next, items, None))
            yield item


def _widest(block: bytes, table: Delimited) -> int:
    """DuckDB must be told how many cells a row may have."""
    text = "".join(start_of(block))
    if (quote := QUOTES[table.quotes][0]) and table.separator != "\t":
        text = re.sub(f"{quote}[^{quote}]*{quote}", "", text)
    separator = "\t" if table.separator == SPACES else table.separator
    return max(line.count(separator) for line in text.split("\n")) + 2


def _has_line_break(column: Any) -> bool:
    data = column.buffers()[2]
    return data is not None and b"\n" in data.to_pybytes()
