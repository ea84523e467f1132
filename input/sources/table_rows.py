"""Has DuckDB find a delimited file's separator and quotes, and cut the file into cells.

DuckDB reads a copy in UTF-8. It tells no line numbers, and ends without an error at a quote that is
never closed, so every line of the copy is accounted for here.
"""

import contextlib
import itertools
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import duckdb
import numpy as np
import pyarrow.compute as pc

from trainer.base.errors import UsageError, suggest

from . import formats, text_files
from .request import Request, listed
from .table_numbers import is_number

# Where several fit equally the first wins, as commas are the likeliest to lie inside cells.
SEPARATORS = {"tab": "\t", "semicolon": ";", "pipe": "|", "comma": ","}
SPACES, NONE = " ", ""
SAMPLE_ROWS, MOST_TITLE_ROWS = 1000, 30
_SNIFFED_LINES, _SNIFFED_BYTES = 300, 1 << 18
_LEAST_BYTES, _BYTES_A_COLUMN, _BUFFERS = 16 << 20, 1 << 18, 4  # Of the memory that DuckDB needs.
_CELLS_A_BATCH, _LEAST_ROWS = 1 << 18, 256
# Each is the quote, and what escapes one inside a cell.
_QUOTES = {"csv": ('"', '"'), "single": ("'", "'"), "plain": ("", ""), "backslash": ('"', "\\")}
_EXCEL_HINT = re.compile(rb'"?sep=(.)"?[,;\t]*(?=\n)', re.IGNORECASE)
_BLANK = "\0"  # No text has it. The copy has it on each empty line, which DuckDB would skip.
_READ = "from read_csv($path, auto_detect=false, header=false, null_padding=true, parallel=false"

Row = tuple[int, list[str]]  # The line that it starts on, and its cells.
Batch = tuple[np.ndarray, list[Any]]  # Each row's line, and an Arrow array for each column.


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
        line = 1
        with self._database() as database:
            try:
                found = database.sql(f"{_READ}, {self._named})", params=self._options)
                for batch in found.to_arrow_reader(batch_rows(self.width)):
                    heights, columns = self._restored(batch.columns)
                    yield line + np.cumsum(heights) - heights, columns
                    line += int(heights.sum())
            except (duckdb.InvalidInputException, OSError):
                raise self._flaw() from None
        if line <= self.lines:  # The last row may be the one, cut off at its quote.
            with self.path.open(encoding="utf-8") as file:
                last = next(itertools.islice(file, max(line - 2, 0), None))
            raise self._badly_quoted(max(line - last.count(self._options["quote"]) % 2, 1))

    def _database(self) -> Any:
        """It would keep as much of the file as its memory limit allows."""
        buffers = _BUFFERS * self._options["buffer_size"]
        return _database(memory_limit=f"{_LEAST_BYTES + _BYTES_A_COLUMN * self.width + buffers}B")

    @property
    def _options(self) -> dict[str, Any]:
        quote, escape = _QUOTES[self.quotes if self.separator not in (SPACES, NONE) else "plain"]
        longest = max(self.longest, text_files.MAX_LINE if self.has_quotes else 0) + 2
        return {
            "path": str(self.path),
            "delim": {SPACES: "\t", NONE: _BLANK * 2}.get(self.separator, self.separator),
            "quote": quote,
            "escape": escape,
            "comment": "",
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

    def _flaw(self) -> UsageError:
        """Reads the copy again, for the place of the first row that DuckDB cannot cut."""
        with self._database() as database:
            rejecting = (
                f"select count(*) {_READ}, {self._named}, store_rejects=true, rejects_limit=1)"
            )
            database.execute(rejecting, self._options).fetchall()
            found = "select line_byte_position, error_type, csv_line from reject_errors"
            place, kind, text = database.execute(found).fetchall()[0]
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


def opened(path: Path, encoding: str, request: Request, copy: Path) -> Delimited:
    """Writes the file to `copy`. What the request leaves open is found from its first lines."""
    blocks = (block for _, block in text_files.blocks(path, encoding))
    first, separator = next(blocks, b"\n"), _asked_separator(request)
    if hint := _EXCEL_HINT.match(first):
        first, separator = first[hint.end() :], hint[1].decode() if separator is None else separator
    start = _start_of(first)
    if separator is None and _is_numbers_between_spaces(start):
        separator = SPACES
    quotes = request.choice("quotes", _QUOTES)
    if separator not in (SPACES, NONE):
        copy.write_text("".join(start), "utf-8")
        separator, found = _sniffed(copy, separator)
        separator = separator or ("\t" if formats.suffix(path) == "tsv" else ",")
        quotes = quotes or found
    table = copied(str(path), itertools.chain([first], blocks), copy, separator, quotes or "csv")
    table = replace(table, spaced=_is_spaced(start, separator))
    is_open = table.has_quotes and "quotes" not in request.dataset_args
    if is_open and separator == "\t" and _has_quotes_as_text(table):
        return replace(table, quotes="plain")
    return table


def copied(
    name: str, blocks: Iterable[bytes], copy: Path, separator: str, quotes: str
) -> Delimited:
    """From blocks of whole lines in UTF-8."""
    table, quote = (
        Delimited(name, copy, 0, 0, False, separator, quotes),
        _QUOTES[quotes][0].encode(),
    )
    with copy.open("wb") as file:
        for block in blocks:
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


def _database(**config: Any) -> Any:
    return duckdb.connect(config={"threads": 1, "autoinstall_known_extensions": False, **config})


def _start_of(block: bytes) -> list[str]:
    """The first lines that are not blank."""
    end = block.find(b"\n", _SNIFFED_BYTES) + 1 or len(block)
    lines = block[:end].splitlines(keepends=True)[:_SNIFFED_LINES]
    return [line.decode() for line in lines if line.strip()]


def _sniffed(path: Path, separator: str | None) -> tuple[str | None, str]:
    """The separator, if there are several columns, and the quotes.

    Left to choose, DuckDB cuts `1,5;2,5` at its commas. So it is asked about each separator.
    """
    query = (
        "select Delimiter, Quote, Escape, SkipRows, len(Columns) from sniff_csv($1, delim=$2, "
        "ignore_errors=$3, all_varchar=true, comment='', header=false)"
    )
    text = path.read_text("utf-8")
    candidates = [each for each in (separator or SEPARATORS.values()) if each in text]
    with _database() as database:
        for has_flaws in (False, True):  # The second goes by the first line, so not past a title.
            found = []
            for each in candidates:
                with contextlib.suppress(duckdb.InvalidInputException):
                    found += database.execute(query, [str(path), each, has_flaws]).fetchall()
            if fitting := [row for row in found if row[4] > 1 and row[3] <= MOST_TITLE_ROWS]:
                best, quote, escape, _, _ = min(fitting, key=lambda row: row[3])
                return best, "single" if quote == "'" else "backslash" if escape == "\\" else "csv"
    return separator, "csv"


def _widest(block: bytes, table: Delimited) -> int:
    """DuckDB must be told how many cells a row may have."""
    text = "".join(_start_of(block))
    if (quote := _QUOTES[table.quotes][0]) and table.separator != "\t":
        text = re.sub(f"{quote}[^{quote}]*{quote}", "", text)
    separator = "\t" if table.separator == SPACES else table.separator
    return max(line.count(separator) for line in text.split("\n")) + 2


def _has_line_break(column: Any) -> bool:
    data = column.buffers()[2]
    return data is not None and b"\n" in data.to_pybytes()


def _asked_separator(request: Request) -> str | None:
    if "separator" not in request.dataset_args:
        return None
    names = {**SEPARATORS, "space": SPACES, "none": NONE}
    text = str(request.dataset_args["separator"])
    separator = names.get(text.lower(), "\t" if text == "\\t" else text)
    if len(separator) > 1 or separator in ('"', "\n", "\r"):
        raise UsageError(
            f"--dataset_args: separator={text} is not one character or a name for one. "
            + suggest(text, names)
        )
    return separator


def _is_numbers_between_spaces(start: list[str]) -> bool:
    """As `numpy.savetxt` writes them. DuckDB knows no runs of spaces."""
    last = (start[1:] or start)[-20:]
    words = [word for line in last for word in line.split()]
    if any("\t" in line for line in last) or any(word.strip(",;|") != word for word in words):
        return False
    return len(words) >= 1.5 * len(last) and sum(map(is_number, words)) > 0.6 * len(words)


def _is_spaced(start: list[str], separator: str) -> bool:
    if separator not in (",", ";", "|"):
        return False
    unquoted = re.sub(r'("[^"]*")+', '"', "".join(start))
    following = re.findall(re.escape(separator) + r'([^"\n])', unquoted)
    return following.count(" ") > 0.9 * len(following)


def _has_quotes_as_text(table: Delimited) -> bool:
    """Whether each line of a tab-separated file is a whole row, which quotes would spoil.

    Many such files of texts have no quoting, and DuckDB would let a quote swallow their rows.
    """
    with table.path.open("rb") as file:
        tabs = (line.count(b"\t") for line in file if line.strip(b"\0 \t\n"))
        if len(set(itertools.dropwhile(lambda count: not count, tabs))) > 1:
            return False
    try:
        return sum(len(lines) for lines, _ in table.batches()) < table.lines
    except UsageError:
        return True
